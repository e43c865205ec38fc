import math

import pytest
import torch
from sklearn import metrics as reference
from torchmetrics import MetricCollection

from lightning_adv.metrics import AttackSuccessRate, CleanAccuracy, RobustAccuracy, RobustLoss, RobustMetrics


def compute_in_uneven_batches(metric, *columns):
    for rows in (slice(0, 1), slice(1, 1), slice(1, 40), slice(40, None)):
        metric.update(*(column[rows] for column in columns))
    return metric.compute()


def test_multiclass_metrics_match_scikit_learn():
    clean = torch.randn(50, 3)
    adversarial = clean + torch.randn(50, 3)
    y = torch.randint(3, (50,))
    predictions = torch.where(clean.argmax(1) == y, adversarial.argmax(1), clean.argmax(1))
    metrics = {"clean": CleanAccuracy(), "robust": RobustAccuracy(), "success": AttackSuccessRate()}
    metrics |= {average: RobustAccuracy(num_classes=3, average=average) for average in ("none", "macro")}
    results = compute_in_uneven_batches(MetricCollection(metrics), clean, adversarial, y)
    assert results["clean"] == pytest.approx(reference.accuracy_score(y, clean.argmax(1)))
    assert results["robust"] == pytest.approx(reference.accuracy_score(y, predictions))
    assert results["robust"] < reference.accuracy_score(y, adversarial.argmax(1))
    assert results["success"] == pytest.approx(1 - results["robust"] / results["clean"])
    assert results["none"].tolist() == pytest.approx(reference.recall_score(y, predictions, average=None))
    assert results["macro"] == pytest.approx(reference.recall_score(y, predictions, average="macro"))
    loss = compute_in_uneven_batches(RobustLoss(), clean, clean, y)
    assert loss == pytest.approx(reference.log_loss(y, clean.double().softmax(1)))
    summary = compute_in_uneven_batches(RobustMetrics("multiclass"), clean, adversarial, y)
    assert summary == {"clean_acc": results["clean"], "robust_acc": results["robust"]}


def test_collection_does_not_merge_metrics_that_agree_on_first_batch():
    metrics = MetricCollection([CleanAccuracy(), RobustAccuracy()])
    logits = torch.tensor([[1.0, 0]])
    y = torch.tensor([0])
    metrics.update(logits, logits, y)
    metrics.update(logits, -logits, y)
    assert metrics.compute() == {"CleanAccuracy": 1, "RobustAccuracy": 0.5}


def test_multilabel_accuracy_matches_scikit_learn():
    logits = torch.randn(50, 3)
    y = torch.randint(2, (50, 3))
    y[0] = 1
    accuracy = compute_in_uneven_batches(RobustAccuracy(), logits, logits, y)
    assert accuracy == pytest.approx(reference.accuracy_score(y, logits > 0))
    per_label = compute_in_uneven_batches(RobustAccuracy(num_classes=3, average="none"), logits, logits, y)
    torch.testing.assert_close(per_label, ((logits > 0) == y).float().mean(0))


def test_binary_per_class_accuracy_matches_scikit_learn():
    logits = torch.randn(50)
    y = torch.randint(2, (50,))
    per_class = compute_in_uneven_batches(RobustAccuracy(num_classes=2, average="none"), logits, logits, y)
    assert per_class.tolist() == pytest.approx(reference.recall_score(y, logits > 0, average=None))


def test_ignored_examples_are_not_counted():
    logits = torch.randn(50, 3)
    y = torch.randint(-1, 3, (50,))
    accuracy = compute_in_uneven_batches(RobustAccuracy(ignore_index=-1), logits, logits, y)
    assert accuracy == pytest.approx(reference.accuracy_score(y[y >= 0], logits.argmax(1)[y >= 0]))


def test_dense_metrics_match_scikit_learn():
    y = torch.randint(3, (50, 4, 6))
    adversarial = torch.randn(50, 5, 4, 6)
    adversarial[:, 4] = -9  # A class that occurs neither in the labels nor in the predictions.
    clean = adversarial.scatter(1, y[:, None], 9.0)
    y[:, 0] = 255
    results = compute_in_uneven_batches(RobustMetrics("dense", 5, ignore_index=255), clean, adversarial, y)
    pixels = y[y != 255], adversarial.argmax(1)[y != 255]
    assert (results["clean_acc"], results["clean_miou"]) == (1, 1)
    assert results["robust_acc"] == pytest.approx(reference.accuracy_score(*pixels))
    assert results["robust_miou"] == pytest.approx(reference.jaccard_score(*pixels, average="macro"))


def test_regression_metrics_match_scikit_learn():
    y, residuals = torch.randn(2, 50, 3)
    factors = 2 * torch.rand(50, 1)
    results = compute_in_uneven_batches(RobustMetrics("regression"), y + residuals, y + factors * residuals, y)
    worst = y + factors.clamp_min(1) * residuals
    assert results["clean_mse"] == pytest.approx(reference.mean_squared_error(y, y + residuals), rel=1e-5)
    assert results["robust_mse"] == pytest.approx(reference.mean_squared_error(y, worst), rel=1e-5)
    assert results["robust_mae"] == pytest.approx(reference.mean_absolute_error(y, worst), rel=1e-5)


@pytest.mark.parametrize("output_count", [1, 3])
def test_nan_logit_is_never_robust(output_count):
    clean = torch.tensor([[-1.0, -2, -3]])[:, :output_count]
    assert RobustAccuracy()(clean, clean * math.nan, torch.tensor([0])) == 0


def test_probabilities_cause_warning():
    with pytest.warns(UserWarning, match="read as logits"):
        RobustAccuracy()(torch.rand(16), torch.rand(16), torch.ones(16))


def test_accuracy_rejects_dense_labels():
    logits = torch.randn(2, 3, 4, 4)
    with pytest.raises(ValueError, match="Use RobustMetrics"):
        RobustAccuracy()(logits, logits, logits.argmax(1))


def test_dense_metrics_require_num_classes():
    with pytest.raises(ValueError, match="num_classes"):
        RobustMetrics("dense")
