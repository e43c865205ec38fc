"""The allowed set of a threat model for one batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lightning_adv.threats.domain import PixelGrid

_PRIME = 2**23 - 15


def flatten_rows(batch: Tensor) -> Tensor:
    """Reshape (batch_size, ...) to (batch_size, feature_count)."""
    return batch.reshape(batch.shape[0], -1)


def compute_row_norms(batch: Tensor, order: float) -> Tensor:
    """Return the p-norm of each example. Shape: (batch_size,)."""
    rows = flatten_rows(batch)
    # On a CPU, vector_norm takes ten times as long for the infinity norm.
    return rows.abs().amax(1) if order == math.inf else torch.linalg.vector_norm(rows, order, dim=1)


@dataclass(eq=False, kw_only=True)
class Region(ABC):
    """The result of `Threat.around`. A subclass implements `sample`, which is all that `WorstOf` requires.

    A point has the shape and units of the batch and at least single precision.
    """

    center: Tensor
    """The clean batch."""
    low: Tensor | None
    """The lower bound of each value, with the shape of `center`. `None` for unbounded inputs."""
    high: Tensor | None
    scale: Tensor | None
    """The normalization's `std`, which converts a perturbation from the batch's units to those of the radius."""
    dtype: torch.dtype
    """The original dtype of the batch."""
    grid: PixelGrid | None = None
    noise_keys: Tensor | None = None
    """One integer per example. If set, an example's noise depends on its key and not on its row in the batch."""

    @abstractmethod
    def sample(self, generator: torch.Generator) -> Tensor:
        """Return a random allowed point for each example."""

    @property
    def members(self) -> tuple[Region, ...]:
        """The regions of a union. Any other region is its own single member."""
        return (self,)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """Return the region of the examples in `rows`."""
        return replace(
            self,
            center=self.center[rows],
            low=None if self.low is None else self.low[rows],
            high=None if self.high is None else self.high[rows],
            noise_keys=None if self.noise_keys is None else self.noise_keys[rows],
        )

    def noise(self, generator: torch.Generator, shape: Sequence[int] | None = None, normal: bool = False) -> Tensor:
        """Return uniform noise in [0, 1), or standard normal noise. Shape: (batch_size, *shape), or as `center`."""
        shape = self.center.shape[1:] if shape is None else shape
        if self.noise_keys is None:
            noise = self.center.new_empty(self.center.shape[0], *shape)
            return noise.normal_(generator=generator) if normal else noise.uniform_(generator=generator)
        # The values of a random affine function modulo a prime are uniform and pairwise independent.
        offset, slope = torch.randint(_PRIME, (2, *shape), generator=generator, device=self.center.device)
        keys = self.noise_keys.view(-1, *[1] * len(shape)) % _PRIME
        noise = ((offset + keys * slope) % _PRIME).to(self.center.dtype).add_(0.5).div_(_PRIME)
        # The inverse normal distribution function. torch.special.ndtri has no MPS kernel.
        return noise.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2)) if normal else noise

    def as_input(self, point: Tensor) -> Tensor:
        """Round an allowed point to the pixel grid, if any, and to the batch's dtype, so that it stays allowed."""
        if self.grid is not None:
            level_delta = self._round_levels(self.compute_delta(point) / self.grid.spacing, self.grid.spacing)
            rounded = self.grid.from_levels(self.grid.to_levels(self.center).round_().add_(level_delta))
            return torch.where(level_delta == 0, self.center, self.clamp_to_bounds(rounded)).to(self.dtype)
        return point if point.dtype == self.dtype else self._cast(point)

    def broadcast(self, values: Tensor) -> Tensor:
        """Reshape one value per example, (batch_size,), to broadcast over the batch."""
        return values.reshape(-1, *[1] * (self.center.ndim - 1))

    def clamp_to_bounds(self, point: Tensor) -> Tensor:
        """Clamp `point` to the valid input range."""
        return point if self.low is None else point.clamp(self.low, self.high)

    def compute_delta(self, point: Tensor) -> Tensor:
        """Return the perturbation `point - center` in the units before normalization."""
        delta = point - self.center
        return delta if self.scale is None else delta.mul_(self.scale)

    def _round_levels(self, level_delta: Tensor, spacing: float) -> Tensor:
        """Round a perturbation, in grid levels that are `spacing` apart, to integers."""
        return level_delta.round()

    def _cast(self, point: Tensor) -> Tensor:
        """Cast an allowed point to the batch's lower-precision dtype."""
        maximum = torch.finfo(self.dtype).max
        return self._round_inward(point.clamp(-maximum, maximum).to(self.dtype), point - self.center)

    def _round_inward(self, point: Tensor, delta: Tensor) -> Tensor:
        """Correct each value that rounding carried further from the center than `delta`."""
        return self._step_inward(point, (point - self.center).abs_().gt_(delta.abs()).to(point.dtype))

    def _step_inward(self, point: Tensor, mask: Tensor) -> Tensor:
        """Move the values where the floating-point `mask` is 1 to the next representable number toward the center."""
        # On a CPU, torch.where branches on each value and takes twenty times as long as lerp.
        return point.lerp(torch.nextafter(point, self.center.to(point.dtype)), mask)
