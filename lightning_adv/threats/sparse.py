"""The base classes of threat models in which a few positions may take any valid value."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_adv.threats.base import EvaluationAttack, Threat
from lightning_adv.threats.region import Region
from lightning_adv.threats.values import is_all_true


@dataclass(eq=False, kw_only=True)
class SparseRegion(Region):
    """The points that differ from the center only inside an allowed mask. A subclass implements `select_mask`.

    A mask has the shape of the batch, with size 1 in dimension 1 if the channels of a pixel change together.
    """

    low: Tensor
    high: Tensor
    groups_channels: bool

    @abstractmethod
    def select_mask(self, gain: Tensor) -> Tensor:
        """Return the allowed boolean mask with the largest sum of `gain`, which has the shape of a mask."""

    def sum_channels(self, values: Tensor) -> Tensor:
        """Reduce `values`, in the shape of the batch, to the shape of a mask."""
        return values.sum(1, keepdim=True) if self.groups_channels else values

    def get_mask_shape(self) -> tuple[int, ...]:
        """Return the shape of one example's mask."""
        return (1, *self.center.shape[2:]) if self.groups_channels else self.center.shape[1:]

    def sample_mask(self, generator: torch.Generator) -> Tensor:
        """Return a uniformly random allowed mask for each example."""
        return self.select_mask(self.noise(generator, self.get_mask_shape()))

    def sample(self, generator: torch.Generator) -> Tensor:
        return torch.where(self.sample_mask(generator), self.select_corner(self.noise(generator)), self.center)

    def select_corner(self, noise: Tensor) -> Tensor:
        """Map uniform `noise` to one of each value's bounds, with a probability proportional to the distance to it."""
        return torch.where(self.low.lerp(self.high, noise.to(self.low.dtype)) >= self.center, self.high, self.low)

    def project(self, point: Tensor) -> Tensor:
        """Return the nearest allowed point, by Euclidean distance before normalization."""
        clamped = self.clamp_to_bounds(point)
        delta = self.compute_delta(clamped)
        # The decrease in squared distance to `point` when a value moves from the center to `clamped`.
        gain = self.sum_channels(delta * (2 * self.compute_delta(point) - delta))
        return torch.where(self.select_mask(gain), clamped, self.center)


@dataclass(frozen=True, eq=False)
class SparseThreat(Threat):
    """A threat model that limits where an input changes, and leaves how much it changes to `bounds`."""

    training_attack: ClassVar[dict[str, Any]] = {"name": "PGD"}
    validation_attack: ClassVar[dict[str, Any]] = {"name": "PGD", "steps": 20}
    evaluation_attacks: ClassVar[tuple[EvaluationAttack, ...]] = (
        EvaluationAttack({"name": "PGD", "steps": 10, "stop_at_win": True}),
        EvaluationAttack({"name": "PGD", "steps": 2, "stop_at_win": True}, target_count=9),
        # On robust models the gradient says little about large changes, and random search finds most examples.
        EvaluationAttack({"name": "Square", "steps": 900}),
        EvaluationAttack({"name": "PGD", "steps": 50, "stop_at_win": True}),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        bounds: Any = self.bounds or [math.inf]
        if not all(is_all_true(abs(bound) <= torch.finfo(torch.float32).max / 2) for bound in bounds):
            raise ValueError(
                f"{type(self).__name__} lets a changed value take any value in bounds, so they must be finite in "
                f"float32, not bounds={self.bounds}."
            )


def scale_count(count: int, factor: float) -> int:
    """Return `count * factor` rounded down, with a tolerance for the rounding error of `factor`."""
    return math.floor(count * factor + 1e-9)
