import pytest
import torch
from torch.nn import functional as F

from lightning_adv.tasks import (
    AmbiguousTaskError,
    Dense,
    Multiclass,
    Multilabel,
    Regression,
    infer_task,
    infer_task_from_loss,
)


@pytest.mark.parametrize(
    ("shape", "y", "expected"),
    [
        ((2, 3), [0, 2], Multiclass()),
        ((2, 2), [[0.3, 0.7], [1.0, 0.0]], Multiclass()),
        ((2, 2), [[1, 1], [0, 1]], Multilabel()),
        ((3, 1), [0.0, 1.0, -100.0], Multilabel()),
        ((4, 1), [0.1, 0.9, 0.9, 0.1], Multilabel()),
        ((2, 1), [0.5, 2.5], Regression()),
        ((2, 2), [[2.0, -1.0], [0.5, 0.5]], Regression()),
        ((1, 1, 2, 2), [[[0.1, 2.0], [3.0, 4.0]]], Regression()),
        ((1, 3, 2, 2), [[[0, 1], [2, 0]]], Dense(2)),
        ((1, 1, 2), [[0, 1]], Dense(1)),
    ],
)
def test_task_is_inferred_from_shapes_and_values(shape, y, expected):
    assert infer_task(torch.zeros(shape), torch.tensor(y)) == expected


@pytest.mark.parametrize("shape", [(8, 1), (8, 3), (8, 1, 4, 4)])
def test_fractional_labels_require_task(shape):
    logits, y = torch.rand(2, *shape)
    with pytest.raises(AmbiguousTaskError, match="task='regression'"):
        infer_task(logits, y)
    assert infer_task(logits, y, "regression") == Regression()
    assert infer_task(logits, y, previous=Regression()) == Regression()


def test_multilabel_batch_after_multiclass_batches_is_rejected():
    logits = torch.randn(2, 2)
    with pytest.raises(AmbiguousTaskError, match="task='multilabel'"):
        infer_task(logits, torch.ones(2, 2), previous=Multiclass())
    assert infer_task(logits, torch.eye(2), previous=Multilabel()) == Multilabel()


def test_task_is_inferred_from_loss_function():
    functions = F.huber_loss, F.binary_cross_entropy, F.nll_loss, F.relu
    assert [infer_task_from_loss(function) for function in functions] == [
        "regression",
        "multilabel",
        "multiclass",
        None,
    ]
