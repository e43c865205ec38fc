"""Reports of real evaluations, saved, loaded, rendered and compared."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.transforms import Normalize

from lightning_adv import L0, L2, PGD, Linf, Report, UnionThreat, compare_reports, evaluate
from tests.helpers import generate_images

THREAT = Linf(0.02)


def build_classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 3))


def run(model, data, threat=THREAT, **options):
    return evaluate(model, data, threat, PGD(steps=3), progress=False, **options)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("union", "L0(k=2"),
        ("targeted", ", targeted"),
        ("transfer", "transferred from Sequential"),
        ("multilabel", "multilabel"),
        ("dense", "robust mIoU"),
        ("regression", "robust MSE"),
    ],
)
def test_report_is_saved_rendered_and_compared(kind, expected):
    x, y = generate_images(12, shape=(3, 4, 4))
    model = nn.Conv2d(3, 3, 1) if kind == "dense" else build_classifier()
    labels = {"dense": x.argmax(1), "regression": torch.randn(12, 3), "multilabel": (x[:, :, 0, 0] > 0.5).float()}
    options = {
        "union": {"threat": UnionThreat([THREAT, L2(0.1), L0(2)])},
        "targeted": {"targets": "least_likely"},
        "transfer": {"surrogate": build_classifier()},
        "multilabel": {"curve": [0.01]},
    }
    report = run(model, (x, labels.get(kind, y)), keep_examples=True, **options.get(kind, {}))
    report.save("report.json")
    assert expected in str(report)
    assert str(Report.load("report.json")) == str(report)
    report.save_html("report.html", max_examples=2)
    page = Path("report.html").read_text(encoding="utf-8")
    assert expected in page
    assert page.count("<img") == 6
    row = compare_reports({"memory": report, "file": "report.json"}).rows[1]
    assert (row.baseline, row.difference, row.p_value) == ("memory", 0, 1)


def test_comparison_accepts_other_normalization_and_rejects_other_inputs():
    x, y = generate_images(12, shape=(3, 4, 4))
    model = build_classifier()
    reports = {
        "inside": run(nn.Sequential(Normalize(0.4, 0.2), model), (x, y)),
        "outside": run(model, ((x - 0.4) / 0.2, y), Linf(0.02, mean=0.4, std=0.2), batch_size=5),
    }
    assert compare_reports(reports).rows[1].baseline == "inside"
    with pytest.raises(ValueError, match="12 of 12 inputs differ"):
        compare_reports(reports | {"flipped": run(model, (x.flip(3), y))})
