"""Distances in a region's norm and units, for searches in which the radius is unknown."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_adv.threats.norm_ball import NormBallRegion
from lightning_adv.threats.region import compute_row_norms, flatten_rows


class ScaledNorm:
    """Measures a perturbation by the smallest radius at which the region contains it.

    With one radius per feature, all radii scale in proportion and the norm is the largest of them.

    Examples:
        >>> from lightning_adv import Linf
        >>> region = Linf(0.1, mean=0.5, std=0.25).around(torch.zeros(1, 2))
        >>> ScaledNorm(region).compute_norm(torch.tensor([[1.0, -2.0]]))
        tensor([0.5000])
    """

    def __init__(self, region: NormBallRegion) -> None:
        self.region = region
        self.order = region.order
        self.radius = flatten_rows(region.radius).amax(1)
        """The largest radius of each example. Shape: (batch_size,) or (1,)."""
        max_radius = self.broadcast(self.radius)
        self.relative_radius = torch.where(max_radius > 0, region.radius / max_radius, 1)
        """Each feature's radius as a fraction of `radius`."""
        self.unit = self.relative_radius if region.scale is None else self.relative_radius / region.scale
        """The change of each feature, in the batch's units, in a perturbation of norm 1 along that feature."""

    @cached_property
    def max_delta(self) -> Tensor:
        """The change of each feature, in the batch's units, when the whole radius is spent on it."""
        return self.unit * self.broadcast(self.radius)

    def compute_norm(self, delta: Tensor) -> Tensor:
        """Return the norm of each example's perturbation, which is in the batch's units. Shape: (batch_size,)."""
        return compute_row_norms(delta / torch.where(self.unit > 0, self.unit, torch.inf), self.order)

    def with_radius(self, radius: Tensor) -> NormBallRegion:
        """Return the region with another radius for each example. Shape of `radius`: (batch_size,)."""
        return replace(self.region, radius=self.broadcast(radius) * self.relative_radius)

    def broadcast(self, values: Tensor) -> Tensor:
        """Reshape one value per example to broadcast over the batch."""
        return self.region.broadcast(values)
