import torch

from lightning_adv import FAB, PGD, Linf, Square
from tests.evaluation.problems import (
    WrappedModel,
    build_linear_problem,
    compute_distances,
    reverse_gradient,
    run_evaluation,
)

THREAT = Linf(0.1, None)


def test_later_attacks_run_on_remaining_examples():
    model, x, y = build_linear_problem(100)
    masked = WrappedModel(model, lambda x: torch.cat([x[:, :8], reverse_gradient(x[:, 8:])], 1))
    first = run_evaluation(masked, (x, y), THREAT, PGD())
    report = run_evaluation(masked, (x, y), THREAT, [PGD(), {"name": "Square", "steps": 200}], keep_examples=True)
    assert report.attack == "PGD(steps=10), Square(steps=200)"
    assert report.broken["PGD"] == first.broken["PGD"]
    assert report.broken["Square"] > 0
    assert torch.equal(model(report.examples).argmax(1) == y, report.robust)
    assert report.robust[compute_distances(model, x, y) > 0.1].all()


def test_list_of_black_box_attacks_needs_no_gradient():
    model, x, y = build_linear_problem()
    numpy_model = WrappedModel(model, lambda x: torch.from_numpy(x.numpy()))
    assert run_evaluation(numpy_model, (x, y), THREAT, [Square(steps=5), Square(steps=50)]).broken["Square"] > 0


def test_fab_gets_margin_objective():
    model, x, y = build_linear_problem()
    expected = (compute_distances(model, x, y) > 0.1).double().mean()
    assert run_evaluation(model, (x, y), THREAT, FAB(steps=20)).robust_accuracy < expected + 0.05
