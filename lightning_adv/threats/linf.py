"""The L-infinity threat model."""

import math
from functools import cached_property

import torch
from torch import Tensor

from lightning_adv.threats.norm_ball import NormBall, NormBallRegion

# Absorbs the rounding error of a radius such as 8/255, in grid levels.
_LEVEL_TOLERANCE = 1e-4


class LinfBall(NormBallRegion):
    """A box around each example."""

    order = math.inf

    @cached_property
    def lower(self) -> Tensor:
        """The smallest allowed value of each feature, with the shape of `center`."""
        radius = self._to_batch_units(self.radius)
        corner = self.center - radius
        return self._step_inward(corner, (self.center - corner).gt_(radius)).clamp_(self.low, self.center)

    @cached_property
    def upper(self) -> Tensor:
        """The largest allowed value of each feature."""
        radius = self._to_batch_units(self.radius)
        corner = self.center + radius
        return self._step_inward(corner, (corner - self.center).gt_(radius)).clamp_(self.center, self.high)

    def sample(self, generator: torch.Generator) -> Tensor:
        noise = self.noise(generator).mul_(2).sub_(1)
        return self.project(torch.addcmul(self.center, noise, self._to_batch_units(self.radius)))

    def project(self, point: Tensor) -> Tensor:
        return point.clamp(self.lower, self.upper)

    def direction(self, gradient: Tensor) -> Tensor:
        return self._to_batch_units(gradient.sign())

    def _round_levels(self, level_delta: Tensor, spacing: float) -> Tensor:
        radius = self.radius / spacing + _LEVEL_TOLERANCE
        # FAB and FMN also round points outside the box.
        limit = torch.where(level_delta.abs() <= radius + 0.01, radius.floor(), math.inf)
        return level_delta.round().clamp(-limit, limit)


class Linf(NormBall):
    """Every input value may change by up to `eps`. See `NormBall` for the arguments.

    Examples:
        >>> Linf("1/4").around(torch.tensor([[0.5, 0.875]])).project(torch.tensor([[0.0, 2.0]]))
        tensor([[0.2500, 1.0000]])
    """

    order = LinfBall.order
    region_type = LinfBall
