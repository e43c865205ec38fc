"""The patch threat model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lightning_adv.threats.region import flatten_rows
from lightning_adv.threats.sparse import SparseRegion, SparseThreat, scale_count
from lightning_adv.utils.validation import validate_int


@dataclass(eq=False, kw_only=True)
class PatchRegion(SparseRegion):
    """The points that differ from the center only inside one box of `size`.

    A location is the index of the box's first corner. Shape: (batch_size, len(size)).
    """

    size: tuple[int, ...]
    groups_channels: bool = True

    def get_location_counts(self) -> list[int]:
        """Return the number of locations along each spatial dimension."""
        return [length - max(side, 1) + 1 for length, side in zip(self.center.shape[2:], self.size, strict=True)]

    def select_location(self, gain: Tensor) -> Tensor:
        """Return the location of the box with the largest sum of `gain`, which has the shape of a mask."""
        for dim, side in enumerate(self.size, 2):
            gain = gain.unfold(dim, max(side, 1), 1).sum(-1)
        return self._unravel_index(flatten_rows(gain).argmax(1))

    def find_location(self, point: Tensor) -> Tensor:
        """Return the location of a box that contains the perturbation of the allowed `point`."""
        return self.select_location(self.sum_channels((point != self.center).to(self.center.dtype)))

    def select_mask(self, gain: Tensor) -> Tensor:
        return self.create_mask(self.select_location(gain))

    def sample_mask(self, generator: torch.Generator) -> Tensor:
        noise = self.noise(generator, self.get_location_counts())
        return self.create_mask(self._unravel_index(flatten_rows(noise).argmax(1)))

    def create_mask(self, location: Tensor) -> Tensor:
        """Return the mask of the boxes at `location`."""
        mask = torch.ones((), dtype=torch.bool, device=location.device)
        for axis, side in enumerate(self.size):
            offsets = self.get_indices(-location, axis, self.center.shape[2 + axis])
            mask = mask & (offsets >= 0) & (offsets < side)
        return mask

    def get_indices(self, start: Tensor, axis: int, count: int) -> Tensor:
        """Return `start[:, axis] + arange(count)` along the spatial `axis`, shaped to broadcast over the batch."""
        shape = [count if index == axis else 1 for index in range(len(self.size))]
        return self.broadcast(start[:, axis]) + torch.arange(count, device=start.device).view(shape)

    def _unravel_index(self, index: Tensor) -> Tensor:
        # torch.unravel_index copies the shape to the device.
        coordinates = []
        for count in reversed(self.get_location_counts()):
            coordinates.append(index % count)
            index = index // count
        return torch.stack(coordinates[::-1], 1)


@dataclass(frozen=True, eq=False)
class PatchThreat(SparseThreat):
    """One axis-aligned patch may take any values within `bounds`. See `Threat` for the other arguments.

    Each example has its own patch, which covers all channels and may lie anywhere inside the image.

    Args:
        size: The side of a square patch, in pixels, for batches of shape (batch_size, channels, height, width). Or one
            length for each dimension after the channels, such as `(height, width)`, or `(length,)` for signals.

    Examples:
        >>> PatchThreat(2).around(torch.zeros(1, 1, 2, 3)).project(torch.tensor([[[[0.5, 0, 0], [0, 0, 1]]]]))
        tensor([[[[0., 0., 0.],
                  [0., 0., 1.]]]])
    """

    size: int | Sequence[int]

    region_type = PatchRegion

    def __post_init__(self) -> None:
        if isinstance(self.size, Sequence) and self.size:
            self._set_fields(size=tuple(validate_int(side, "size", 0) for side in self.size))
        else:
            self._set_fields(size=validate_int(self.size, "size", 0))
        super().__post_init__()

    def scaled(self, factor: float) -> Self:
        if isinstance(self.size, int):
            return replace(self, size=scale_count(self.size, factor))
        return replace(self, size=[scale_count(side, factor) for side in self.size])

    def create_region(self, center: Tensor, **fields: Any) -> PatchRegion:
        size = (self.size, self.size) if isinstance(self.size, int) else tuple(self.size)
        if center.ndim != 2 + len(size):
            raise ValueError(
                f"A patch of size={self.size} requires a batch of shape (batch_size, channels) + {len(size)} spatial "
                f"dimensions, not {tuple(center.shape)}."
            )
        if any(side > length for side, length in zip(size, center.shape[2:], strict=True)):
            raise ValueError(f"A patch of size={self.size} is larger than the image size {tuple(center.shape[2:])}.")
        return PatchRegion(center=center, size=size, **fields)
