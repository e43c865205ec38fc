"""Counting a model's predictions on noisy copies of its inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.backends.base import Precision
from lightning_adv.backends.inference import Predictor
from lightning_adv.certificates.validation import reject_nan

_VALUES_PER_PASS = 1 << 17


class VoteCounter:
    """Counts the votes for the examples of one batch. Requires `preserve_model_state`."""

    def __init__(
        self, bound: BoundBatch, add_noise: Callable[[Tensor], Tensor], batch_size: int | None, precision: Precision
    ) -> None:
        self.bound = bound
        self.class_count = max(bound.info.class_count, 2)
        self._add_noise = add_noise
        self._batch_size = batch_size or min(max(_VALUES_PER_PASS // bound.x[0].numel(), 16), 4096)
        self._predictor = Predictor(precision, self._batch_size)

    def count_votes(self, sample_count: int, rows: Tensor | None = None) -> Tensor:
        """Return the votes of `sample_count` new noisy copies of each of `rows`, by default all, on the CPU.

        Shape: (row_count, class_count).
        """
        device = self.bound.x.device
        rows = torch.arange(len(self.bound), device=device) if rows is None else rows.to(device)
        total = len(rows) * sample_count
        votes = rows.new_zeros(len(rows) * self.class_count)
        for start in range(0, total, self._batch_size):
            positions = torch.arange(start, min(start + self._batch_size, total), device=device) // sample_count
            copies = self.bound[rows[positions]]
            logits = reject_nan(self._predictor.compute_logits(copies, self._add_noise(copies.x)))
            predictions = copies.head.predict(logits).reshape(len(copies)).long()
            votes.index_add_(0, positions * self.class_count + predictions, torch.ones_like(predictions))
        return votes.view(len(rows), self.class_count).cpu()
