import pytest
import torch
from torch import nn

from benchmarks.evaluation import cases
from lightning_adv import L1, L2, PGD, Ensemble, Linf
from lightning_adv.certificates import verify
from tests.evaluation.problems import WrappedModel, build_linear_problem, compute_distances, run_evaluation


@pytest.mark.parametrize("threat", [Linf(0.1, None), L2(0.3, None), L1(0.6, None)], ids=["Linf", "L2", "L1"])
def test_linear_model_matches_closed_form(threat):
    model, x, y = build_linear_problem(40, class_count=4)
    report = run_evaluation(model, (x, y), threat, keep_examples=True)
    distances = compute_distances(model, x, y, threat.order)
    assert 0.2 < report.robust_accuracy < report.clean_accuracy - 0.1
    assert torch.equal(report.robust, distances > threat.eps)
    assert torch.equal(report.correct, distances > 0)
    assert torch.equal(model(report.examples).argmax(1) == y, report.robust)
    assert (report.examples - x).double().norm(threat.order, dim=1).max() <= threat.eps * (1 + 1e-6)
    assert report.findings == []


@pytest.mark.parametrize("has_sensitive_classes", [False, True])
def test_closest_of_1000_classes_is_found_beyond_the_most_likely(has_sensitive_classes):
    model = nn.Sequential(nn.Linear(64, 1000)).requires_grad_(False)
    weight = model[0].weight.normal_()
    x = 0.5 * weight[10:50] + 0.3 * torch.randn(40, 64)
    if has_sensitive_classes:
        weight[:5] *= 4
        model[0].bias[:5] = -70
    else:
        weight *= torch.rand(1000, 1) + 0.5
        model[0].bias.copy_(-0.25 * weight.square().sum(1))
    y = model(x).argmax(1)
    distances = compute_distances(model, x, y)
    eps = 1.001 * distances.median().item()
    report = run_evaluation(model, (x, y), Linf(eps, None))
    assert torch.equal(report.robust, distances > eps)


@pytest.mark.parametrize(
    "preprocess", [lambda x: (x - 0.5).relu(), lambda x: x.clamp(0.45, 0.55), lambda x: (x * 16).round() / 16]
)
def test_masked_or_quantized_input_matches_closed_form(preprocess):
    layer = nn.Linear(200, 4).requires_grad_(False)
    layer.bias.copy_(-layer.weight @ preprocess(torch.rand(500, 200)).mean(0))
    x = torch.rand(40, 200) + 0.15 * layer.weight[torch.arange(40) % 4].sign() * torch.rand(40, 1)
    model = WrappedModel(layer, preprocess)
    y = model(x).argmax(1)
    # `preprocess` is monotone in each feature, so each class's worst case is a vertex.
    vertices = x[:, None] + 0.03 * (layer.weight - layer.weight[y][:, None]).sign()
    expected = (model(vertices).argmax(2) == y[:, None]).all(1)
    assert 5 < expected.sum() < 35
    report = run_evaluation(model, (x, y), Linf(0.03, None), Ensemble(effort=0.2))
    assert torch.equal(report.robust, expected)
    assert "Square" not in report.broken


def test_ensemble_is_within_one_example_of_verifier_and_stronger_than_pgd():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 6))
    for layer in model[::2]:
        nn.init.normal_(layer.weight)
    x = torch.rand(120, 6)
    data = x, model(x).argmax(1)
    exact = verify(model, data, Linf(0.15), attack=None)
    assert torch.equal(exact.robust, ~exact.broken)
    ensemble, pgd = (run_evaluation(model, data, Linf(0.15), attack).robust for attack in ("ensemble", PGD(steps=20)))
    assert exact.robust.sum() > 10
    assert ensemble[exact.robust].all()
    assert ensemble.sum() <= exact.robust.sum() + 1 < pgd.sum()


def test_certified_model_stays_above_its_proven_accuracy(data_dir, monkeypatch):
    monkeypatch.setenv("LIGHTNING_ADV_DATA", str(data_dir))
    x, y = (tensor[:300] for tensor in cases.load_mnist(False))
    model = cases.load_model("mnist-certified")
    report = run_evaluation(model, (x, y), Linf(0.1), keep_examples=True)
    assert 0.942 <= report.robust_accuracy < report.clean_accuracy
    assert torch.equal(model(report.examples).argmax(1) == y, report.robust)
    assert (report.examples - x).abs().max() <= 0.1 + 1e-7
    assert 0 <= report.examples.min() <= report.examples.max() <= 1
