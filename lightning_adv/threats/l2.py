"""The L2 threat model."""

import torch
from torch import Tensor

from lightning_adv.threats.norm_ball import NormBall, NormBallRegion
from lightning_adv.threats.region import flatten_rows

_MAX_NEWTON_STEPS = 24


class L2Ball(NormBallRegion):
    """A Euclidean ball around each example."""

    order = 2

    def sample(self, generator: torch.Generator) -> Tensor:
        return self._sample_along(self.noise(generator, normal=True), generator)

    def project(self, point: Tensor) -> Tensor:
        # The nearest point is clip(t * delta) for the largest t <= 1 that fits. Its squared norm is concave and
        # piecewise linear in factor = t^2.
        delta = self.compute_delta(point)
        squares = flatten_rows(delta).square()
        budget = self.radius.flatten().square()
        factor = (budget / squares.sum(1).clamp_min(torch.finfo(delta.dtype).tiny)).clamp_max(1)
        if self.low is not None:
            limits = self._compute_distance_to_bound(delta).square_()
            # Newton's method is faster on a CPU, but it reads a value from the device to stop.
            if delta.is_cpu and not torch.compiler.is_compiling():
                factor = _solve_by_newton(squares, limits, budget, factor)
            else:
                factor = _solve_by_sorting(squares, limits, budget)
        return self._add_delta(delta * self.broadcast(factor.sqrt()))

    def direction(self, gradient: Tensor) -> Tensor:
        return self._to_batch_units(self._to_unit_norm(self._rescale_gradient(gradient), 2))


def _solve_by_newton(squares: Tensor, limits: Tensor, budget: Tensor, factor: Tensor) -> Tensor:
    """For each row, return the largest `factor <= 1` with `minimum(factor * squares, limits).sum() <= budget`."""
    info = torch.finfo(squares.dtype)
    # On a concave function, steps from a feasible factor stay feasible and end on the exact solution.
    for _ in range(_MAX_NEWTON_STEPS):
        scaled = squares * factor[:, None]
        residual = (budget - torch.minimum(scaled, limits).sum(1)).clamp_min(0)
        slope = scaled.lt_(limits).mul_(squares).sum(1)
        previous_factor = factor
        factor = (factor + residual / slope.clamp_min(info.tiny)).clamp_max(1)
        if (factor <= previous_factor * (1 + 16 * info.eps)).all():
            break
    return factor


def _solve_by_sorting(squares: Tensor, limits: Tensor, budget: Tensor) -> Tensor:
    """Return the solution of `_solve_by_newton` with a fixed number of operations."""
    tiny = torch.finfo(squares.dtype).tiny
    indices = (limits / squares.clamp_min(tiny)).argsort(1)
    clipped_sum = torch.nn.functional.pad(limits.gather(1, indices).cumsum(1), (1, 0))
    slope = torch.nn.functional.pad(squares.gather(1, indices).flip(1).cumsum(1).flip(1), (0, 1))
    # A concave function is the minimum of its linear pieces, so it reaches the budget when the last piece does.
    return ((budget[:, None] - clipped_sum) / slope.clamp_min(tiny)).amax(1).clamp(0, 1)


class L2(NormBall):
    """Each example may move by a Euclidean distance of up to `eps`. See `NormBall` for the arguments.

    Examples:
        >>> L2(5, bounds=None).around(torch.zeros(1, 2).double()).project(torch.tensor([[6.0, 8.0]])).tolist()
        [[3.0, 4.0]]
    """

    order = L2Ball.order
    region_type = L2Ball
