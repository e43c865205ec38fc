"""The steppers of `PGD` and `Square` for sparse threat models."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_adv.attacks.random_search import RandomSearchStepper
from lightning_adv.maximization.base import Score
from lightning_adv.maximization.stepper import Stepper
from lightning_adv.threats.l0 import L0Region, select_largest
from lightning_adv.threats.region import compute_row_norms
from lightning_adv.threats.sparse import SparseRegion

if TYPE_CHECKING:
    from lightning_adv.attacks.pgd import PGD

# The gradient changes abruptly with the mask. Without momentum, the mask alternates between two choices.
_DEFAULT_MOMENTUM = 0.7


class SparsePGDStepper(Stepper):
    """Updates a dense perturbation, and applies it inside the mask that maximizes the linearized objective.

    One step of full size is exact on a linear objective.
    """

    region: SparseRegion

    def __init__(self, attack: PGD, region: SparseRegion, point: Tensor) -> None:
        super().__init__(region, point)
        self.attack = attack
        self.dense_point = point
        self.velocity = torch.zeros_like(point)

    def step(self, step_index: int, score: Score, gradient: Tensor) -> None:
        region = self.region
        gradient = gradient.nan_to_num()
        gradient = (gradient / region.broadcast(compute_row_norms(gradient, math.inf))).nan_to_num()
        self.velocity = gradient + (self.attack.momentum or _DEFAULT_MOMENTUM) * self.velocity
        step: Tensor | float
        if self.attack.step_size is None:
            step = (region.high - region.low) * self.attack.get_step_fraction(step_index)
        else:
            step = float(self.attack.step_size) / (1 if region.scale is None else region.scale)
        self.dense_point = region.clamp_to_bounds(self.dense_point + step * gradient.sign())
        corner = torch.where(self.velocity > 0, region.high, region.low)
        mask = self._select_mask(step_index, region.sum_channels(self.velocity * (corner - region.center)))
        self.point = torch.where(mask, self.dense_point, region.center)

    def _select_mask(self, step_index: int, gain: Tensor) -> Tensor:
        return self.region.select_mask(gain)


class L0SearchStepper(RandomSearchStepper):
    """Sets random pixels to the bounds, and restores as many of the changed ones as the budget `k` requires."""

    region: L0Region

    def _create_initial_point(self, generator: torch.Generator) -> Tensor:
        return self.region.sample(generator)

    def _propose_point(self, step_index: int) -> Tensor:
        region = self.region
        count = min(max(round(region.k * self._get_area(step_index)), 1), region.k)
        is_changed = region.sum_channels(self.accepted_point != region.center) > 0
        insertion_priority, retention_priority = self._sample_uniform((2, 1, *region.get_mask_shape()))
        if step_index % 2:
            # Convolutional networks respond to clusters, so every other query prefers neighbors of changed pixels.
            dims = range(1, is_changed.ndim)
            shifts = torch.randint(-1, 2, (len(dims),), generator=self.host_generator, device="cpu").tolist()
            insertion_priority = insertion_priority + (is_changed.roll(shifts, tuple(dims)) & ~is_changed)
        is_new = select_largest(insertion_priority, count)
        mask = region.select_mask(is_changed * (1 + retention_priority) + 2 * is_new)
        corner = region.select_corner(self._sample_uniform(region.center.shape[1:]))
        return torch.where(mask, torch.where(is_new, corner, self.accepted_point), region.center)
