"""The L1 threat model."""

import torch
from torch import Tensor

from lightning_adv.threats.norm_ball import NormBall, NormBallRegion
from lightning_adv.threats.region import flatten_rows


class L1Ball(NormBallRegion):
    """An L1 ball around each example."""

    order = 1

    def sample(self, generator: torch.Generator) -> Tensor:
        uniform = self.noise(generator).mul_(2).sub_(1)
        laplace = uniform.sign() * -(1 - uniform.abs()).clamp_min(torch.finfo(uniform.dtype).eps).log()
        return self._sample_along(laplace, generator)

    def project(self, point: Tensor) -> Tensor:
        delta = self.compute_delta(point)
        magnitude = flatten_rows(delta).abs()
        limits = magnitude if self.low is None else torch.minimum(magnitude, self._compute_distance_to_bound(delta))
        budget = self.radius.reshape(-1, 1)
        shrunk = torch.minimum((magnitude - _compute_soft_threshold(magnitude, limits, budget)).clamp_min_(0), limits)
        # Rescale, since the rounding error of the cumulative sums could leave the result outside the ball.
        shrunk *= (budget / shrunk.sum(1, keepdim=True).clamp_min(torch.finfo(shrunk.dtype).tiny)).clamp_max(1)
        return self._add_delta(shrunk.view(delta.shape) * delta.sign())

    def direction(self, gradient: Tensor) -> Tensor:
        # A linear function is maximal where the whole radius goes to the steepest features, each up to its bound.
        # Only those features move, since the projection would undo a dense step.
        gradient = self._rescale_gradient(gradient)
        slope = flatten_rows(gradient).abs()
        if self.low is None:
            cutoff = slope.amax(1, keepdim=True)
        else:
            limits = self._compute_distance_to_bound(gradient)
            slope = slope * (limits > 0)
            sorted_slope, indices = slope.sort(1, descending=True)
            saturated_count = (limits.gather(1, indices).cumsum(1) < self.radius.reshape(-1, 1)).sum(1, keepdim=True)
            cutoff = sorted_slope.gather(1, saturated_count.clamp_max(slope.shape[1] - 1))
        sparse_gradient = (slope * (slope >= cutoff)).view(gradient.shape) * gradient.sign()
        return self._to_batch_units(self._to_unit_norm(sparse_gradient, 1))


def _compute_soft_threshold(magnitude: Tensor, limits: Tensor, budget: Tensor) -> Tensor:
    """For each row, return the smallest t >= 0 with `clip(magnitude - t, 0, limits).sum() <= budget`."""
    # As t decreases, a feature starts to contribute at t = magnitude and saturates at t = magnitude - limit.
    knots, indices = torch.cat([magnitude, magnitude - limits], 1).sort(1, descending=True)
    active_count = torch.where(indices < magnitude.shape[1], 1, -1).cumsum(1)
    totals = (active_count[:, :-1] * (knots[:, :-1] - knots[:, 1:])).cumsum(1)
    segment = (totals <= budget).sum(1, keepdim=True)
    residual = budget - torch.nn.functional.pad(totals, (1, 0)).gather(1, segment)
    return (knots.gather(1, segment) - residual / active_count.gather(1, segment).clamp_min(1)).clamp_min(0)


class L1(NormBall):
    """The absolute changes to one example may sum to `eps`. See `NormBall` for the arguments.

    Examples:
        >>> L1(1, bounds=None).around(torch.zeros(1, 3)).project(torch.tensor([[1.5, -1.0, 0.25]]))
        tensor([[ 0.7500, -0.2500,  0.0000]])
    """

    order = L1Ball.order
    region_type = L1Ball
