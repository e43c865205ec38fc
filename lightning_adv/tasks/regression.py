"""Regression with one or several outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_adv.tasks.base import Task
from lightning_adv.tasks.labels import create_shape_error


@dataclass(frozen=True)
class Regression(Task):
    """Real-valued targets under the mean squared error. Outputs and targets have shape (batch_size, output_count).

    There is no success criterion: an attack runs all its steps and keeps the input with the largest error.
    """

    name = "regression"

    def validate_labels(self, y: Tensor, logits: Tensor, ignore_index: int | None = None) -> Tensor:
        if ignore_index is not None:
            raise ValueError(f"ignore_index={ignore_index} requires class labels, but the task is regression.")
        if not y.isfinite().all():
            raise ValueError("Regression targets contain NaN or infinity. Fill or drop those examples.")
        return y.reshape(len(y), -1).to(logits.dtype)

    def align_logits(self, logits: Tensor, y: Tensor) -> Tensor:
        if logits.numel() != y.numel():
            raise create_shape_error(y, logits)
        return logits.flatten(1)

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return self.divergence(logits, y)

    def error(self, logits: Tensor, y: Tensor) -> Tensor:
        return self.loss(logits, y).nan_to_num(torch.inf, torch.inf)

    def compute_statistics(self, logits: Tensor, y: Tensor) -> dict[str, Tensor]:
        residuals = logits - y
        return {
            "squared_error": residuals.square().sum(1),
            "absolute_error": residuals.abs().sum(1),
            "count": self.count_labels(y) * y.shape[1],
        }
