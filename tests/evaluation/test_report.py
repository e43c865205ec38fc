import json

import pytest
import torch
import wandb
from scipy import stats

from lightning_adv import Linf
from tests.evaluation.reports import (
    CLASS_NAMES,
    build_curve_report,
    build_dense_report,
    build_regression_report,
    build_report,
    build_union_report,
)
from tests.wandb_files import read_run


def test_metrics_per_class_and_per_attack():
    report = build_report()
    assert report.metrics == {"clean_acc": 0.8, "robust_acc": 0.5}
    assert report.broken == {"PGD": 5, "Square": 1}
    accuracies = [(0, 0), (1, 0), (1, 0.5), (1, 1), (1, 1)]
    assert report.per_class == [(index, CLASS_NAMES[index], 4, *accuracies[index]) for index in range(5)]


def test_multilabel_examples_count_for_each_positive_label():
    report = build_report(labels=torch.tensor([[1, 0, 1], [1, 0, 0]]), broken_by=["PGD", None], class_names=None)
    assert report.per_class == [(0, "0", 2, 1, 0.5), (2, "2", 1, 1, 0)]


def test_classification_interval_is_clopper_pearson():
    lower, upper = build_report().clean_interval(0.9)
    assert (stats.binom.sf(15, 20, lower), stats.binom.cdf(16, 20, upper)) == pytest.approx((0.05, 0.05))


def test_regression_interval_is_student_t():
    errors = [3.0, 4.0, 5.0, 6.0]
    expected = stats.ttest_1samp(errors, 0).confidence_interval(0.9)
    assert build_regression_report(errors).compute_interval("robust_mse", 0.9) == pytest.approx(expected)


def test_regression_report_has_no_accuracy():
    report = build_regression_report()
    assert "robust MSE             3   95% interval 0 to 6.437" in str(report)
    with pytest.raises(ValueError, match="task='regression' has no metric 'robust_acc'"):
        _ = report.robust_accuracy
    with pytest.raises(ValueError, match="example_metrics"):
        _ = report.robust


def test_dense_report_gives_pixel_accuracy_and_miou():
    report = build_dense_report()
    assert (report.clean_accuracy, report.robust_accuracy, report.per_class) == (0.75, 0.375, [])
    assert "\nrobust mIoU       20.00%\n" in str(report)


def test_text_states_metrics_and_conditions():
    text = str(build_curve_report(conditions={"checkpoint": "s3://runs/best.ckpt"}, findings=["Zero gradient."]))
    for expected in (
        "20 examples under Linf(eps=8/255), attacked by Ensemble()",
        "robust accuracy   50.00%   95% interval 27.20% to 72.80%",
        "4/255    70.00%",
        "Note: Zero gradient.",
        "bounds=[-inf, 50], mean=[0.485, 0.456, 0.406], std=0.225",
        "checkpoint=s3://runs/best.ckpt",
        "seed 3",
        torch.__version__,
    ):
        assert expected in text


def test_text_states_union_members_targets_and_surrogate():
    report = build_union_report(targets=torch.zeros(20, dtype=torch.long), conditions={"surrogate": "VGG"})
    text = str(report)
    assert "[Linf(eps=8/255), L2(eps=0.5)]), targeted, transferred from VGG" in text
    assert "std=0.225" in text
    assert ["l2", "100.00%", "100.00%"] in [line.split() for line in text.splitlines()]


def test_text_escapes_control_characters():
    text = str(build_report(conditions={"checkpoint": "\x1b[2J.ckpt"}))
    assert "\ntwo\\nlines " in text
    assert "\x1b" not in text


def test_text_abbreviates_many_classes_and_per_feature_epsilon():
    threat = Linf(torch.full((300,), 0.5)).to_config()
    text = str(build_report(labels=torch.arange(40), broken_by=[None] * 40, class_names=None, threat=threat))
    assert "weakest of 40 classes" in text
    assert "Linf(eps=[0.5, ... 300 values])" in text
    assert len(text.splitlines()) < 20


def test_plot_shows_curve_and_does_not_parse_label_as_math():
    figure = build_curve_report().plot(label=CLASS_NAMES[0])
    figure.savefig("curve.png")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[0, 0.8], [4 / 255, 0.7], [8 / 255, 0.5]]


def test_plot_requires_curve():
    with pytest.raises(ValueError, match="curve=True"):
        build_report().plot()


def test_wandb_receives_summary_classes_and_curve(tmp_path):
    with wandb.init(dir=tmp_path):
        build_curve_report().to_wandb()
        build_regression_report().to_wandb(key="regression")
    run = read_run(tmp_path)
    assert run.summary["report/robust_accuracy"] == 0.5
    assert run.summary["regression/metrics"]["robust_mse"] == 3
    classes = json.loads(run.stored["report/classes.table.json"].read_text())
    curve = json.loads(run.stored["report/curve_table.table.json"].read_text())
    assert [row[1] for row in classes["data"]] == CLASS_NAMES
    assert [row[1] for row in curve["data"]] == [0.8, 0.7, 0.5]
