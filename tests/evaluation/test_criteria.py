import pytest
import torch
from scipy.optimize import linprog

from lightning_adv import PGD, Ensemble, Linf
from lightning_adv.evaluation import AutoAttack
from tests.evaluation.problems import build_linear_problem, compute_distances, run_evaluation
from tests.helpers import build_loader

MODEL, X, Y = build_linear_problem(40, class_count=4)


def solve_target_margins(targets, eps):
    """Return the largest lead of each target class over all others within the L-inf ball, by linear programming."""
    weight = MODEL[1].weight.detach()
    margins = []
    for logits, target in zip(MODEL(X).detach(), targets, strict=True):
        others = torch.arange(4) != target
        constraints = torch.cat([weight[others] - weight[target], torch.ones(3, 1)], 1)
        bounds = [(-eps, eps)] * 12 + [(None, None)]
        margins.append(
            -linprog([0] * 12 + [-1], constraints.numpy(), (logits[target] - logits[others]).numpy(), bounds=bounds).fun
        )
    return torch.tensor(margins)


@pytest.mark.parametrize(
    ("attack", "tolerance"),
    [(Ensemble(effort=0.2), 0.005), (AutoAttack(attacks=["apgd-t"]), 0.02), (PGD(steps=20), 0.1)],
)
def test_targeted_evaluation_matches_linear_program(attack, tolerance):
    targets = (Y + 2) % 4
    report = run_evaluation(
        MODEL, (X, Y), Linf(0.3, None), attack, targets=targets, objective="margin", keep_examples=True
    )
    margins = solve_target_margins(targets, 0.3)
    is_reached = report.correct & ~report.robust
    assert torch.equal(report.targets, targets)
    assert is_reached.sum() > 5
    assert is_reached[report.correct & (margins > tolerance)].all()
    assert torch.equal(MODEL(report.examples).argmax(1)[is_reached], targets[is_reached])
    assert report.robust.sum() > (compute_distances(MODEL, X, Y) > 0.3).sum() + 5


def test_example_of_the_target_class_is_never_a_success():
    report = run_evaluation(MODEL, (X, Y), Linf(10, None), PGD(), targets=2)
    assert torch.equal(report.robust, report.correct & (Y == 2))


def test_least_likely_target_is_smallest_incorrect_logit():
    report = run_evaluation(MODEL, (X, Y), Linf(0.1, None), PGD(steps=1), targets="least_likely")
    ranking = MODEL(X).argsort(1)
    assert torch.equal(report.targets, torch.where(ranking[:, 0] == Y, ranking[:, 1], ranking[:, 0]))


def test_random_targets_are_incorrect_and_depend_only_on_seed():
    def get_targets(data, seed):
        return run_evaluation(MODEL, data, Linf(0.1, None), PGD(steps=1), targets="random", seed=seed).targets

    targets = get_targets((X, Y), 0)
    assert set(((targets - Y) % 4).tolist()) == {1, 2, 3}
    assert torch.equal(targets, get_targets(build_loader(X, Y), 0))
    assert not torch.equal(targets, get_targets((X, Y), 1))
