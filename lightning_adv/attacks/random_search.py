"""The accept-or-reject loop that the gradient-free attacks share."""

import math
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_adv.maximization.base import Score
from lightning_adv.maximization.objective import where_rows
from lightning_adv.maximization.stepper import Stepper
from lightning_adv.utils.rng import create_keyed_generator

# The resampled area halves after each of these steps, for a horizon of 10,000.
_HALVING_STEPS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class RandomSearchStepper(Stepper):
    """Proposes a random change to each example's accepted point, and accepts it unless the objective decreases."""

    def __init__(
        self, region: Any, generator: torch.Generator, start: Tensor | None, area: float, horizon: int
    ) -> None:
        self.region = region
        self.area = area
        self.horizon = horizon
        # A run uses generators of its own, so the step at which it stops does not affect the next run. Windows are
        # drawn on the host and tensors on the device, so a step copies nothing between them.
        key = torch.rand(2, generator=generator, device=generator.device).tolist()
        self.host_generator = self.device_generator = create_keyed_generator("cpu", key)
        if generator.device.type != "cpu":
            self.device_generator = create_keyed_generator(generator.device, key)
        self._initialize()
        self.accepted_point = self.point = self._create_initial_point(generator) if start is None else start
        self.accepted_value = self.point.new_full(self.point.shape[:1], -math.inf)

    def _initialize(self) -> None:
        """Compute the constants of a run."""

    @abstractmethod
    def _create_initial_point(self, generator: torch.Generator) -> Tensor:
        """Return the first query of a run without a warm start."""

    @abstractmethod
    def _propose_point(self, step_index: int) -> Tensor:
        """Return a random neighbor of `accepted_point`."""

    def needs_gradient(self, step_index: int) -> bool:
        return False

    def step(self, step_index: int, score: Score, gradient: None) -> None:
        # Ties are accepted, so that the search can cross plateaus.
        is_accepted = score.value >= self.accepted_value
        self.accepted_value = torch.where(is_accepted, score.value, self.accepted_value)
        self._accept(is_accepted)
        self.point = self._propose_point(step_index)

    def _accept(self, mask: Tensor) -> None:
        """Continue from the last proposal for the examples in `mask`."""
        self.accepted_point = where_rows(mask, self.point, self.accepted_point)

    def _sample_fractions(self, count: int) -> list[float]:
        """Return `count` uniform numbers in [0, 1) on the host."""
        return torch.rand(count, generator=self.host_generator, device="cpu").tolist()

    def _sample_window(self, sizes: Sequence[int], side: int) -> tuple[Any, ...]:
        """Return the index of a random cube of `side` within the last dimensions, whose sizes are `sizes`."""
        fractions = self._sample_fractions(len(sizes))
        starts = [int(fraction * max(size - side + 1, 1)) for fraction, size in zip(fractions, sizes, strict=True)]
        return get_window_index(starts, side)

    def _sample_uniform(self, shape: Sequence[int]) -> Tensor:
        """Return uniform noise on the batch's device. All examples share it, so none depends on its batch."""
        return torch.rand(shape, generator=self.device_generator, device=self.region.center.device)

    def _get_area(self, step_index: int) -> float:
        """Return the fraction of the perturbation that the query after `step_index` resamples."""
        return self.area / 2 ** bisect_left(_HALVING_STEPS, step_index * 10_000 / self.horizon)

    def _get_window_side(self, sizes: Sequence[int], step_index: int) -> int:
        volume = self._get_area(step_index) * math.prod(sizes)
        return max(round(volume ** (1 / max(sum(size > 1 for size in sizes), 1))), 1)


def get_window_index(starts: Sequence[int], side: int) -> tuple[Any, ...]:
    """Return the index of the cube of `side` at `starts` within the last dimensions."""
    return ..., *(slice(start, start + side) for start in starts)
