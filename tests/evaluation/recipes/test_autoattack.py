from collections import Counter

import pytest
import torch

from lightning_adv import L1, L2, Linf
from lightning_adv.evaluation import AutoAttack
from lightning_adv.evaluation.evaluator import Evaluator
from tests.evaluation.problems import build_linear_problem, compute_distances, run_evaluation


@pytest.mark.parametrize("threat", [Linf(0.1, None), L2(0.3, None), L1(0.6, None)], ids=["Linf", "L2", "L1"])
def test_linear_model_matches_closed_form(threat):
    model, x, y = build_linear_problem(40, class_count=4)
    attack = AutoAttack(attacks=["apgd-t"])
    report = run_evaluation(model, (x, y), threat, attack, keep_examples=True)
    assert torch.equal(report.robust, compute_distances(model, x, y, threat.order) > threat.eps)
    assert torch.equal(model(report.examples).argmax(1) == y, report.robust)
    assert (report.examples - x).double().norm(threat.order, dim=1).max() <= threat.eps * (1 + 1e-6)


@pytest.mark.parametrize(
    ("threat", "recipe", "expected"),
    [
        (Linf(0.1, None), "AutoAttack", {"APGD-CE": 100, "APGD-T": 900, "FAB-T": 900, "Square": 5000}),
        (L2(0.1, None), AutoAttack(), {"APGD-CE": 100, "APGD-T": 900, "FAB-T": 900, "Square": 5000}),
        (L1(0.1, None), AutoAttack(), {"APGD-CE": 500, "APGD-T": 500, "FAB-T": 900, "Square": 5000}),
        (
            Linf(0.1, None),
            AutoAttack("plus"),
            {"APGD-CE": 500, "APGD-DLR": 500, "FAB": 500, "Square": 5000, "APGD-T": 900, "FAB-T": 900},
        ),
        (Linf(0.1, None), AutoAttack("rand"), {"APGD-CE": 2000, "APGD-DLR": 2000}),
        (Linf(0.1, None), AutoAttack(attacks=["square", "apgd-dlr"]), {"Square": 5000, "APGD-DLR": 100}),
    ],
)
def test_iteration_counts_match_published_recipe(monkeypatch, threat, recipe, expected):
    step_counts = Counter()

    def count_steps(evaluator, name, state, attack_round):
        for attack in (attack_round.attack, *(attack for _, attack in attack_round.eps_schedule)):
            step_counts[attack_round.name] += attack.steps * attack.restarts * attack.draws

    monkeypatch.setattr(Evaluator, "_run_round", count_steps)
    model, x, y = build_linear_problem(class_count=20)
    run_evaluation(model, (x, y), threat, recipe)
    assert list(step_counts.items()) == list(expected.items())


def test_random_model_gets_rand_version(monkeypatch):
    rounds = []
    monkeypatch.setattr(Evaluator, "_run_round", lambda _, __, ___, attack_round: rounds.append(attack_round))
    model, x, y = build_linear_problem()
    run_evaluation(lambda x: model(x + torch.randn_like(x)), (x, y), Linf(0.1, None), "autoattack")
    assert [(each.name, each.attack.draws) for each in rounds] == [("APGD-CE", 20), ("APGD-DLR", 20)]


@pytest.mark.parametrize("options", [{"version": "custom"}, {"attacks": []}, {"attacks": ["pgd"]}, {"attacks": "fab"}])
def test_invalid_setting_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        AutoAttack(**options)
