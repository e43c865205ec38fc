"""Inference of the task from the outputs, the labels and the loss function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_adv.tasks.base import IGNORED_LABEL, Task, TaskName, validate_task_name
from lightning_adv.tasks.classification import Multiclass, Multilabel
from lightning_adv.tasks.dense import Dense
from lightning_adv.tasks.labels import mark_ignored_labels
from lightning_adv.tasks.regression import Regression

_LOSS_NAMES: dict[TaskName, tuple[str, ...]] = {
    "multiclass": ("cross_entropy", "nll_loss", "multi_margin_loss"),
    "multilabel": ("binary_cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"),
    "regression": ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
}
_SUM_TOLERANCE = 1e-2


class AmbiguousTaskError(ValueError):
    """The outputs and labels fit more than one task, so `task=` is required."""


def infer_task(
    logits: Tensor,
    y: Tensor,
    task: TaskName | Task | None = None,
    previous: Task | None = None,
    ignore_index: int | None = None,
) -> Task:
    """Return the task that `task` names, or the one that the shapes and label values imply.

    Args:
        logits: Outputs of shape (batch_size, num_classes, *positions). Only the shape is used.
        y: The labels as the data provides them.
        task: The user's choice, if any. A classification name selects `Dense` if `logits` has positions.
        previous: The task of earlier batches. It is kept, unless `y` contradicts it.
        ignore_index: A label value to disregard.
    """
    if isinstance(task, Task):
        return task
    validate_task_name(task)
    has_label_per_output = y.numel() == logits.numel()
    if previous is not None:
        if isinstance(previous, Multiclass) and task is None and has_label_per_output and not sums_to_one(y):
            raise AmbiguousTaskError(
                "The label rows do not sum to 1, as in a multilabel task, but earlier batches had one class per "
                "example. Pass task='multilabel' or task='multiclass'."
            )
        return previous
    if task is None and has_label_per_output:
        task = _infer_from_values(mark_ignored_labels(y, ignore_index).reshape(logits.shape))
    if task == "regression":
        return Regression()
    if logits.ndim > 2:
        return Dense(logits.ndim - 2)
    if task == "dense":
        raise ValueError(
            f"task='dense' requires one label per position, but the logits have shape {tuple(logits.shape)} and the "
            f"labels have shape {tuple(y.shape)}."
        )
    if task == "multiclass" and logits.shape[1] == 1:
        raise ValueError("task='multiclass' requires at least two logits, but the model returns 1. Use task='binary'.")
    if task in (None, "multiclass") and logits.shape[1] > 1:
        return Multiclass()
    if task == "binary" and logits.shape[1] == 2 and y.numel() == len(logits):
        return Multiclass()
    return Multilabel()


def infer_task_from_loss(loss_function: Callable[..., Any]) -> TaskName | None:
    """Return the task that a loss of `torch.nn.functional` implies, or `None` for any other function."""
    function_name = getattr(loss_function, "__name__", None)
    return next((task for task, names in _LOSS_NAMES.items() if function_name in names), None)


def sums_to_one(values: Tensor, dim: int = 1) -> bool:
    """Return whether `values` holds probability distributions over two or more classes along `dim`."""
    if values.ndim < 2 or values.shape[dim] < 2:
        return False
    return bool(((values.float().sum(dim) - 1).abs() < _SUM_TOLERANCE).all() & (values >= 0).all())


def _infer_from_values(y: Tensor) -> TaskName:
    """Infer the task from labels that have the shape of the outputs."""
    if sums_to_one(y):
        return "multiclass"
    values = y[y != IGNORED_LABEL]
    # Integer labels and labels of -1 and +1 are classes. `validate_labels` rejects those that are not 0 or 1.
    if not y.is_floating_point() or ((values == 0) | (values.abs() == 1)).all():
        return "multilabel"
    if not ((values >= 0) & (values <= 1)).all():
        return "regression"
    # Label smoothing and MixUp move binary labels by one common amount.
    offsets = values.minimum(1 - values)
    offsets = offsets[offsets > 0]
    if y.shape[1] == 1 and len(offsets) >= 4 and offsets.max() - offsets.min() < 1e-5 and offsets.max() < 0.5:
        return "binary"
    raise AmbiguousTaskError(
        f"Labels in [{values.min():.3g}, {values.max():.3g}] that are not all 0 or 1 can be regression targets or soft "
        "labels. Pass task='regression', task='binary', task='multilabel' or task='multiclass'."
    )
