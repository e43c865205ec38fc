"""Validation of labels. Each function reads from the device once."""

import torch
from torch import Tensor

from lightning_adv.tasks.base import IGNORED_LABEL


def mark_ignored_labels(y: Tensor, ignore_index: int | None) -> Tensor:
    """Return `y` in a signed dtype, with `IGNORED_LABEL` in place of `ignore_index`."""
    if not y.is_floating_point():
        y = y.long()
    return y if ignore_index is None else y.masked_fill(y == ignore_index, IGNORED_LABEL)


def validate_class_indices(y: Tensor, num_classes: int, ignore_index: int | None) -> Tensor:
    """Return `y` as int64 values that are in [0, `num_classes`) or equal to `IGNORED_LABEL`."""
    y = mark_ignored_labels(y, ignore_index)
    indices = y.long()
    invalid = (indices.clamp(0, num_classes - 1) != y) & (y != IGNORED_LABEL)
    if invalid.any():
        label = y[invalid][0].item()
        raise ValueError(
            f"Label {label} is no class index in [0, num_classes={num_classes}). "
            f"Pass ignore_index={label} to exclude it."
        )
    return indices


def validate_probabilities(y: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `y` as `dtype` values that are in [0, 1] or equal to `IGNORED_LABEL`."""
    y = y.to(dtype)
    if ((y.clamp(0, 1) != y) & (y != IGNORED_LABEL)).any():
        raise ValueError(
            f"Labels span [{y.min():.3g}, {y.max():.3g}], but with one label for each logit they must lie in [0, 1]. "
            "Map labels of -1 and +1 to 0 and 1, exclude a value with ignore_index=, or pass task='regression'."
        )
    return y


def create_shape_error(y: Tensor, logits: Tensor) -> ValueError:
    """Return the error for labels whose shape matches no task."""
    return ValueError(
        f"Labels of shape {tuple(y.shape)} do not fit logits of shape {tuple(logits.shape)}. Expected one class index "
        "per example or position, or one value per output. Pass label_key= if the label is another entry of the "
        "batch, or forward= if another method returns the logits."
    )
