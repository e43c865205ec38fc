"""The steppers of `PGD` and `Square` for `PatchThreat`."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_adv.attacks.random_search import RandomSearchStepper
from lightning_adv.attacks.sparse import SparsePGDStepper
from lightning_adv.maximization.base import Score
from lightning_adv.maximization.objective import where_rows
from lightning_adv.threats.patch import PatchRegion

if TYPE_CHECKING:
    from lightning_adv.attacks.pgd import PGD

# The fraction of a run that searches for a location. The rest refines the best patch.
_EXPLORATION_FRACTION = 0.6
_STEPS_PER_LOCATION = 2
# A pixel's gain is multiplied by this for each earlier location that covered it.
_VISIT_DISCOUNT = 0.7
# During refinement, one in this many queries shifts the patch.
_SHIFT_INTERVAL = 4


class PatchPGDStepper(SparsePGDStepper):
    """Tries locations in the order of their linearized gain, and then refines the best patch."""

    def __init__(self, attack: PGD, region: PatchRegion, point: Tensor) -> None:
        super().__init__(attack, region, point)
        self.exploration_steps = math.ceil(_EXPLORATION_FRACTION * attack.steps)
        self.best_point = point
        self.best_value = point.new_full(point.shape[:1], -math.inf)
        self.mask = self.best_mask = region.create_mask(region.find_location(point))
        self.visit_count = torch.zeros_like(self.mask, dtype=point.dtype)

    def step(self, step_index: int, score: Score, gradient: Tensor) -> None:
        is_better = score.value > self.best_value
        self.best_value = torch.where(is_better, score.value, self.best_value)
        self.best_point = where_rows(is_better, self.point, self.best_point)
        self.best_mask = where_rows(is_better, self.mask, self.best_mask)
        if step_index == self.exploration_steps:
            self.point = self.dense_point = self.best_point
            self.mask = self.best_mask
        else:
            super().step(step_index, score, gradient)

    def _select_mask(self, step_index: int, gain: Tensor) -> Tensor:
        if step_index < self.exploration_steps and step_index % _STEPS_PER_LOCATION == 0:
            self.mask = self.region.select_mask(gain * _VISIT_DISCOUNT**self.visit_count)
            self.visit_count = self.visit_count + self.mask
        return self.mask


class PatchSearchStepper(RandomSearchStepper):
    """Tries locations across the image, and then recolors squares of the patch or shifts it by one pixel.

    Attributes:
        location: The proposed location. Shape: (batch_size, len(size)).
        content: The proposed patch, from 0 at the lower bound to 1 at the upper. Shape: (batch_size, channels, *size).
    """

    region: PatchRegion

    def __init__(
        self, region: PatchRegion, generator: torch.Generator, start: Tensor | None, area: float, horizon: int
    ) -> None:
        super().__init__(region, generator, start, area, horizon)
        self.location = self.accepted_location = region.find_location(self.point)
        content = ((self.point - region.low) / (region.high - region.low)).nan_to_num()
        for axis, side in enumerate(region.size):
            content = content.take_along_dim(region.get_indices(self.location, axis, max(side, 1)), 2 + axis)
        self.content = self.accepted_content = content
        self.phases = self._sample_fractions(len(region.size))

    def _create_initial_point(self, generator: torch.Generator) -> Tensor:
        return self.region.sample(generator)

    def _accept(self, mask: Tensor) -> None:
        self.accepted_location = where_rows(mask, self.location, self.accepted_location)
        self.accepted_content = where_rows(mask, self.content, self.accepted_content)

    def _propose_point(self, step_index: int) -> Tensor:
        self.location = self.accepted_location.clone()
        self.content = self.accepted_content.clone()
        progress = min(step_index / self.horizon, 1)
        if progress < _EXPLORATION_FRACTION:
            self._relocate_patch(step_index)
        elif step_index % _SHIFT_INTERVAL == 0:
            self._shift_patch()
        else:
            self._recolor_window((1 - progress) / (1 - _EXPLORATION_FRACTION))
        return self._apply_patch()

    def _relocate_patch(self, step_index: int) -> None:
        counts = self.region.get_location_counts()
        for axis, count in enumerate(counts):
            # Multiples of independent irrational numbers cover the image more evenly than random draws.
            fraction = (self.phases[axis] + step_index * 2 ** ((axis + 1) / (len(counts) + 1))) % 1
            self.location[:, axis].fill_(int(fraction * count))
        if step_index % 2:
            self.content.copy_(self._sample_color())

    def _shift_patch(self) -> None:
        counts = self.region.get_location_counts()
        for axis, fraction in enumerate(self._sample_fractions(len(counts))):
            self.location[:, axis].add_(int(3 * fraction) - 1).clamp_(0, counts[axis] - 1)

    def _recolor_window(self, remaining_fraction: float) -> None:
        size = self.content.shape[2:]
        max_side = max(size) * self.area ** (1 / len(size)) * remaining_fraction
        side = max(round(max_side * self._sample_fractions(1)[0]), 1)
        window = self.content[self._sample_window(size, side)]
        color = self._sample_color()
        # A query that would change nothing takes the opposite color instead.
        is_unchanged = (window == color).all(tuple(range(1, window.ndim)), keepdim=True)
        window.copy_(torch.where(is_unchanged, 1 - color, color))

    def _sample_color(self) -> Tensor:
        return self._sample_uniform((self.content.shape[1], *[1] * len(self.region.size))).round()

    def _apply_patch(self) -> Tensor:
        region = self.region
        content = self.content
        for axis, side in enumerate(self.content.shape[2:]):
            offsets = region.get_indices(-self.location, axis, region.center.shape[2 + axis])
            content = content.take_along_dim(offsets.clamp(0, side - 1), 2 + axis)
        return torch.where(region.create_mask(self.location), region.low.lerp(region.high, content), region.center)
