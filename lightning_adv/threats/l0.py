"""The L0 threat model."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from lightning_adv.threats.region import flatten_rows
from lightning_adv.threats.sparse import SparseRegion, SparseThreat, scale_count
from lightning_adv.utils.validation import validate_int


@dataclass(eq=False, kw_only=True)
class L0Region(SparseRegion):
    """The points that differ from the center in at most `k` pixels or features."""

    k: int

    def select_mask(self, gain: Tensor) -> Tensor:
        return select_largest(gain, self.k)


def select_largest(values: Tensor, count: int) -> Tensor:
    """Return the mask of each example's `count` largest values."""
    rows = flatten_rows(values)
    indices = rows.topk(count, dim=1, sorted=False).indices
    return torch.zeros_like(rows, dtype=torch.bool).scatter_(1, indices, True).view(values.shape)


@dataclass(frozen=True, eq=False)
class L0(SparseThreat):
    """Up to `k` pixels or features may take any value within `bounds`. See `Threat` for the other arguments.

    Args:
        k: The maximum number of changed pixels or features in an example.
        unit: What `k` counts. A `"pixel"` is all channels (dimension 1) at one position, and a `"feature"` is one
            value. In a batch of shape (batch_size, feature_count) they are the same.

    Examples:
        >>> L0(1).around(torch.zeros(1, 3)).project(torch.tensor([[0.5, 2.0, 0.25]]))
        tensor([[0., 1., 0.]])
    """

    k: int
    unit: Literal["pixel", "feature"] = field(default="pixel", kw_only=True)

    region_type = L0Region

    def __post_init__(self) -> None:
        self._set_fields(k=validate_int(self.k, "k", 0))
        if self.unit not in ("pixel", "feature"):
            raise ValueError(f"unit must be 'pixel' or 'feature', not {self.unit!r}.")
        super().__post_init__()

    def scaled(self, factor: float) -> Self:
        return replace(self, k=scale_count(self.k, factor))

    def create_region(self, center: Tensor, **fields: Any) -> L0Region:
        if center.ndim < 2:
            raise ValueError(
                f"L0 requires a batch of shape (batch_size, feature_count, ...), not {tuple(center.shape)}."
            )
        region = L0Region(center=center, k=self.k, groups_channels=self.unit == "pixel" and center.ndim > 2, **fields)
        count = math.prod(region.get_mask_shape())
        if self.k > count:
            unit = "pixels" if region.groups_channels else "features"
            raise ValueError(f"k={self.k} exceeds the {count} {unit} of an example of shape {tuple(center.shape[1:])}.")
        return region
