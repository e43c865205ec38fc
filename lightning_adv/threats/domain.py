"""The valid inputs of a threat model: their bounds, normalization and pixel grid."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_adv.threats.values import broadcast_values

# The largest distance from the pixel grid that counts as rounding error, in grid levels.
_GRID_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class PixelGrid:
    """The `max_level + 1` evenly spaced values that an integer image format can store."""

    max_level: int
    spacing: float
    """The distance between adjacent levels, before normalization."""
    origin: Tensor
    """The value of level 0, in the batch's units."""
    extent: Tensor
    """The distance from level 0 to `max_level`, in the batch's units."""

    def to_levels(self, x: Tensor) -> Tensor:
        """Convert from the batch's units to fractional levels."""
        return (x - self.origin) / self.extent * self.max_level

    def from_levels(self, levels: Tensor) -> Tensor:
        """Convert from levels to the batch's units."""
        return levels / self.max_level * self.extent + self.origin


class InputDomain:
    """A threat's `bounds`, `mean`, `std` and `bits` as tensors for batches with the device, dtype and shape of `x`."""

    def __init__(self, x: Tensor, bounds: Any, mean: Any, std: Any, bits: int | None) -> None:
        self.bounds = bounds
        self.mean = None if mean is None else broadcast_values(mean, x, "mean")
        self.std = None if std is None else broadcast_values(std, x, "std")
        self.unnormalized_bounds = [broadcast_values(bound, x, "bounds") for bound in bounds or ()]
        self.normalized_bounds = [self.normalize(bound) for bound in self.unnormalized_bounds]
        self.grid = None
        if bits is not None:
            low, high = self.normalized_bounds
            max_level = 2**bits - 1
            self.grid = PixelGrid(max_level, (bounds[1] - bounds[0]) / max_level, low, high - low)

    def normalize(self, x: Tensor) -> Tensor:
        """Return `(x - mean) / std`."""
        return x if self.mean is None or self.std is None else (x - self.mean) / self.std

    def denormalize(self, x: Tensor) -> Tensor:
        """Invert `normalize`."""
        return x if self.mean is None or self.std is None else x * self.std + self.mean

    def validate_batch(self, x: Tensor, tolerance: float, check_bounds: bool) -> None:
        """Raise unless `x` is finite and, with `check_bounds`, within the bounds and on the grid.

        `tolerance` is relative. This reads from the device once.
        """
        unnormalized = self.denormalize(x)
        statistics = list(torch.aminmax(unnormalized))
        has_scalar_bounds = all(isinstance(bound, float) for bound in self.bounds or ())
        if not has_scalar_bounds:
            is_valid = _is_within(unnormalized, unnormalized, self.unnormalized_bounds, tolerance)
            statistics.append(is_valid.all().type_as(x))
        elif self.grid is not None:
            levels = self.grid.to_levels(x)
            statistics.append((levels - levels.round()).abs().amax())
        values = torch.stack(statistics).tolist()
        minimum, maximum = values[:2]
        if not math.isfinite(minimum) or not math.isfinite(maximum):
            raise ValueError("Inputs contain NaN or infinity. Replace or drop those values before the attack.")
        if self.bounds is None or not check_bounds:
            return
        if not (_is_within(minimum, maximum, self.bounds, tolerance) if has_scalar_bounds else values[2]):
            hint = "If the batch is normalized, pass mean= and std=."
            if self.std is not None:
                hint = "That is after undoing mean= and std=: check that they are the ones that normalized the batch."
            raise ValueError(
                f"Input range [{minimum:.6g}, {maximum:.6g}] is outside the threat's bounds {self.bounds}. {hint} "
                "For another range pass bounds=(low, high), and for unbounded inputs bounds=None."
            )
        if self.grid is not None and values[2] > max(_GRID_TOLERANCE, tolerance * self.grid.max_level):
            raise ValueError(
                f"bits={self.grid.max_level.bit_length()} requires inputs on the grid of {self.grid.max_level + 1} "
                f"levels in bounds={self.bounds}, but an input is {values[2]:.2g} levels away from it. "
                "Resize and augment images before converting them to floating point, or omit bits=."
            )


def _is_within(minimum: Any, maximum: Any, bounds: Any, tolerance: float) -> Any:
    low, high = bounds
    return (minimum >= low - tolerance * (1 + abs(low))) & (maximum <= high + tolerance * (1 + abs(high)))
