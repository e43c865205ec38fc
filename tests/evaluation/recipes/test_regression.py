import itertools

import pytest
import torch
from torch import nn

from lightning_adv import L1, L2, PGD, Linf
from tests.evaluation.problems import run_evaluation


@pytest.mark.parametrize("attack", ["ensemble", PGD(steps=20)], ids=["ensemble", "PGD"])
@pytest.mark.parametrize(
    ("threat", "dual_order"),
    [(Linf(0.1, None), 1), (L2(0.3, None), 2), (L1(0.5, None), torch.inf)],
    ids=["Linf", "L2", "L1"],
)
def test_single_output_matches_closed_form(threat, dual_order, attack):
    model = nn.Linear(8, 1).requires_grad_(False)
    x = torch.randn(50, 8)
    residuals = 0.05 * torch.randn(50) * (torch.arange(50) > 5)
    report = run_evaluation(model, (x, model(x)[:, 0] + residuals), threat, attack, task="regression")
    errors = residuals.abs() + threat.eps * model.weight.norm(dual_order)
    expected = {
        "clean_mse": residuals.square().mean(),
        "clean_mae": residuals.abs().mean(),
        "robust_mse": errors.square().mean(),
        "robust_mae": errors.mean(),
    }
    assert report.metrics == pytest.approx({name: value.item() for name, value in expected.items()}, rel=0.01)
    torch.testing.assert_close(report.example_metrics["robust_mae"].float(), errors, rtol=0.01, atol=0)


@pytest.mark.parametrize("output_count", [3, 12])
def test_several_outputs_match_vertex_enumeration(output_count):
    model = nn.Linear(8, output_count).requires_grad_(False)
    x = torch.randn(40, 8)
    y = model(x) + 0.2 * torch.randn(40, output_count)
    vertices = 0.3 * torch.tensor(list(itertools.product([-1.0, 1.0], repeat=8)))
    expected = (model(x[:, None] + vertices) - y[:, None]).square().mean(2).amax(1).mean().item()
    report = run_evaluation(model, (x, y), Linf(0.3, None), task="regression", keep_examples=True)
    assert 0.99 * expected <= report.metrics["robust_mse"] <= 1.0001 * expected
    assert report.metrics["robust_mse"] == pytest.approx((model(report.examples) - y).square().mean().item())


@pytest.mark.parametrize("options", [{"attack": "autoattack"}, {"curve": True}, {"targets": 0}])
def test_classification_options_are_rejected(options):
    with pytest.raises(ValueError, match="regression"):
        run_evaluation(nn.Linear(8, 1), (torch.rand(5, 8), torch.randn(5)), Linf(0.1), task="regression", **options)
