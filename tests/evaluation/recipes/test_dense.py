import pytest
import torch
from torch import nn
from torchmetrics.functional.classification import multiclass_jaccard_index

from lightning_adv import PGD, Linf
from tests.evaluation.problems import compute_distances, run_evaluation


def test_pixelwise_linear_model_matches_closed_form():
    model = nn.Conv2d(6, 4, 1).requires_grad_(False)
    x = torch.randn(10, 6, 7, 5)
    y = model(x).argmax(1)
    y[:, 0] = 255
    y[3] = 255
    is_valid = y != 255
    pixel_model = nn.Sequential(nn.Linear(6, 4))
    pixel_model[0].load_state_dict({"weight": model.weight.flatten(1), "bias": model.bias})
    distances = compute_distances(pixel_model, x.movedim(1, -1)[is_valid], y[is_valid])
    report = run_evaluation(model, (x, y), Linf(0.15, None), ignore_index=255, keep_examples=True)
    expected = (distances > 0.15).double().mean().item()
    assert 0.2 < expected - 1e-6 <= report.metrics["robust_acc"] <= expected + 0.01
    assert report.metrics["clean_acc"] == report.metrics["clean_miou"] == 1
    labels = y[is_valid.any((1, 2))]
    miou = multiclass_jaccard_index(model(report.examples).argmax(1), labels, 4, ignore_index=255)
    assert report.metrics["robust_miou"] == pytest.approx(miou.item())


def test_default_is_stronger_than_cross_entropy_pgd():
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 5, padding=2, bias=False))
    model.requires_grad_(False)[2].weight.mul_(20)
    data = [(x, model(x).argmax(1)) for x in (torch.randn(4, 1, 8, 8), torch.randn(3, 1, 6, 10))]
    default, pgd = (run_evaluation(model, data, Linf(0.1, None), attack) for attack in ("ensemble", PGD(steps=50)))
    assert default.robust_accuracy < pgd.robust_accuracy - 0.02


def test_token_classifier_matches_closed_form():
    model = nn.Sequential(nn.Embedding(30, 6), nn.Linear(6, 2)).requires_grad_(False)
    ids = torch.randint(30, (8, 9))
    y = model(ids).argmax(2)
    y[:, 7:] = -100
    report = run_evaluation(model, (ids, y), Linf(0.2, None), embedding="0")
    is_robust = model(ids).diff()[:, :7].abs() > 0.2 * model[1].weight.diff(dim=0).norm(1)
    assert report.metrics["robust_acc"] == pytest.approx(is_robust.double().mean().item())
