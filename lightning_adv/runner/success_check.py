"""Deciding attack success in the model's own precision while the attack runs in a lower one."""

import copy
from typing import Self

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.maximization.base import Maximum
from lightning_adv.maximization.objective import where_rows

# Borderline points are rechecked after this many passes, so that the host does not wait for the device in each step.
_RECHECK_INTERVAL = 24


class SuccessChecker:
    """Reports success only where the margin under a backend exceeds `tolerance`.

    Args:
        bound: The batch.
        targeted: Whether `bound.y` holds the attack's targets instead of the true labels.
        tolerance: How far a margin under the backend may be from the true one, in logits. `None` if it is exact.
        recheck_borderline: Whether points with a margin within `tolerance` are kept and evaluated again eagerly.
    """

    def __init__(self, bound: BoundBatch, targeted: bool, tolerance: float | None, recheck_borderline: bool) -> None:
        self._bound = bound
        self._targeted = targeted
        self._tolerance = tolerance
        self._labels = bound.y
        self._rechecks = recheck_borderline and tolerance is not None
        if self._rechecks:
            self._rows = torch.arange(len(bound), device=bound.x.device)
            self._pending: list[tuple[Tensor, Tensor, Tensor]] = []
            self._is_certain = torch.zeros_like(self._rows, dtype=torch.bool)
            self._is_confirmed = torch.zeros_like(self._is_certain)
            self._confirmed_points = bound.x.clone()

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """Return a checker for a subset of the examples, which shares its records with this one."""
        subset = copy.copy(self)
        subset._labels = self._labels[rows]
        if self._rechecks:
            subset._rows = self._rows[rows]
        return subset

    def check_success(self, point: Tensor, logits: Tensor) -> Tensor:
        """Return the mask of examples on which the attack has certainly succeeded at `point`."""
        if self._tolerance is None:
            return self._bound.head.is_success(logits, self._labels, self._targeted)
        margins = self._bound.head.success_margin(logits, self._labels, self._targeted)
        if not self._rechecks:
            # A NaN margin ends the attack on that point, so that the caller evaluates the model there.
            return ~(margins <= self._tolerance)
        is_certain = margins > self._tolerance
        self._is_certain[self._rows] |= is_certain
        self._pending.append((self._rows, point.detach(), ~(margins < -self._tolerance)))
        if len(self._pending) == _RECHECK_INTERVAL:
            self._recheck_pending()
        return is_certain

    def finalize(self, maximum: Maximum) -> Tensor:
        """Return the attack's points, with a confirmed success in place of each point that is no certain one."""
        if not self._rechecks or maximum.score is None:  # Without a score, the attack keeps its last iterate.
            return maximum.point
        self._recheck_pending()
        return where_rows(self._is_confirmed & ~self._is_certain, self._confirmed_points, maximum.point)

    @torch.no_grad()
    def _recheck_pending(self) -> None:
        if not self._pending:
            return
        is_undecided = ~self._is_certain & ~self._is_confirmed
        all_rows, all_points, is_borderline = map(torch.cat, zip(*self._pending, strict=True))
        self._pending.clear()
        indices = (is_borderline & is_undecided[all_rows]).nonzero()[:, 0]
        batch_size = len(self._bound)
        for start in range(0, len(indices), batch_size):
            rows = all_rows[indices[start : start + batch_size]]
            points = all_points[indices[start : start + batch_size]]
            subset = self._bound[rows]
            successes = subset.head.is_success(subset.logits(points.clone()), subset.y, self._targeted).nonzero()[:, 0]
            # One success per example: writing several to one row could leave a mixture of them.
            last = rows.new_full((batch_size,), -1).scatter_reduce(0, rows[successes], successes, "amax")
            self._confirmed_points[last >= 0] = points[last[last >= 0]]
            self._is_confirmed |= last >= 0
