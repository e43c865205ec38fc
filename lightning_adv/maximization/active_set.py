"""Tracking each example's result, and dropping finished examples from the batch."""

from typing import Any

import torch
from torch import Tensor

from lightning_adv.maximization.base import Maximum, Score
from lightning_adv.maximization.compaction import get_default_compaction
from lightning_adv.maximization.objective import select_better, select_maximum
from lightning_adv.maximization.stepper import Stepper


class ActiveSet:
    """The results of one run: the current ones of the examples in the batch, and the final ones of those dropped.

    Attributes:
        objective: The objective of the examples that remain in the batch.
    """

    def __init__(self, objective: Any, stepper: Stepper) -> None:
        self.objective = objective
        self._stepper = stepper
        self._compaction = getattr(objective, "compaction", None) or get_default_compaction(stepper.point.device)
        self._can_drop_rows = hasattr(objective, "__getitem__")
        self._result: Maximum | None = None
        self._finished: Tensor | None = None
        self._rows: Tensor | None = None
        self._dropped: list[tuple[Tensor, Maximum]] = []

    def record(self, candidate: Maximum, keep_best: bool) -> None:
        """Update the results of the unfinished examples with `candidate`, or with the better of the two."""
        if keep_best and candidate.score is not None:
            candidate = select_better(self._result, candidate.point, candidate.score, self._finished)
        elif self._finished is not None and self._result is not None:
            candidate = select_maximum(self._finished, self._result, candidate)
        self._result = candidate

    def finish(self, mask: Tensor | None) -> None:
        """Make the results of the examples in `mask` final."""
        if mask is not None:
            self._finished = mask if self._finished is None else self._finished | mask

    def compact(self, step_index: int) -> bool:
        """Drop finished examples as the compaction policy allows. Returns whether all examples are finished."""
        if self._finished is None or (step_index + 1) % self._compaction.interval:
            return False
        if not (self._can_drop_rows or self._finished.is_cpu):
            return False  # The host would wait for the accelerator with no rows to drop.
        batch_size = len(self._finished)
        active_count = batch_size - int(self._finished.sum())
        if active_count == batch_size:
            self._finished = None
        elif active_count and self._can_drop_rows:
            next_size = self._compaction.get_batch_size(active_count, batch_size)
            if next_size < batch_size:
                self._shrink(next_size)
        return not active_count

    def get_result(self) -> Maximum:
        """Return the results of all examples, in their original order."""
        assert self._result is not None
        if self._rows is None:
            return self._result
        rows, parts = zip(*self._dropped, (self._rows, self._result), strict=True)
        points, scores = zip(*parts, strict=True)
        score = None
        if self._result.score is not None:
            values, successes = zip(*scores, strict=True)
            score = Score(torch.cat(values), None if successes[0] is None else torch.cat(successes))
        return _select_rows(Maximum(torch.cat(points), score), torch.cat(rows).argsort())

    def _shrink(self, batch_size: int) -> None:
        """Keep the active examples, and as many finished ones as fill `batch_size`."""
        assert self._finished is not None
        assert self._result is not None
        order = self._finished.to(torch.uint8).argsort(stable=True)
        kept, dropped = order[:batch_size], order[batch_size:]
        rows = torch.arange(len(order), device=order.device) if self._rows is None else self._rows
        self._dropped.append((rows[dropped], _select_rows(self._result, dropped)))
        self._rows = rows[kept]
        self._result = _select_rows(self._result, kept)
        self._finished = self._finished[kept]
        self.objective = self.objective[kept]
        self._stepper.select_rows(kept)


def _select_rows(maximum: Maximum, rows: Tensor) -> Maximum:
    if maximum.score is None:
        return Maximum(maximum.point[rows], None)
    value, success = maximum.score
    return Maximum(maximum.point[rows], Score(value[rows], None if success is None else success[rows]))
