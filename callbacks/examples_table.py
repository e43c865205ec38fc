"""Rows of the W&B table of adversarial examples."""

from typing import Any

from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.utils.images import is_image_batch, scale_for_display

COLUMNS = ("clean", "perturbation", "adversarial", "label", "clean prediction", "adversarial prediction")


def build_example_rows(
    bound: BoundBatch, x_adv: Tensor, clean_logits: Tensor, adversarial_logits: Tensor
) -> list[list[Any]]:
    """Return one row of `COLUMNS` per example. The image cells are `None` unless inputs are grayscale or RGB images."""
    task = bound.head
    classes = (task.to_hard_labels(bound.y), task.predict(clean_logits), task.predict(adversarial_logits))
    images: Any = [[None] * len(bound)] * 3
    if bound.threat is not None and is_image_batch(bound.x):
        clean, adversarial = (bound.threat.denormalise(x.float()) for x in (bound.x, x_adv))
        images = scale_for_display(clean, adversarial, bound.threat.bounds)
    class_cells = [map(_format_classes, column) for column in classes]
    return [list(row) for row in zip(*images, *class_cells, strict=True)]


def _format_classes(value: Tensor) -> int | str:
    """Return a class index, or the indices of the positive labels of a multilabel row."""
    return int(value) if value.numel() == 1 else str(value.nonzero()[:, 0].tolist())
