"""Auto-PGD, which reduces each example's step size when its progress stalls."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_adv.attacks.iterative import GeneratorFactory, IterativeAttack
from lightning_adv.maximization.base import Score
from lightning_adv.maximization.objective import where_rows
from lightning_adv.maximization.stepper import Stepper, take_projected_step
from lightning_adv.threats import NormBallRegion
from lightning_adv.threats.region import flatten_rows
from lightning_adv.threats.scaled_norm import ScaledNorm


@dataclass(frozen=True, kw_only=True)
class APGD(IterativeAttack):
    """Auto-PGD (Croce and Hein, 2020; for `L1`, 2021). It has no step size to tune. See `IterativeAttack`.

    Examples:
        >>> from lightning_adv import L2
        >>> result = APGD().maximize(lambda x: 3 * x[:, 0] + 4 * x[:, 1], L2(1, bounds=None).around(torch.zeros(1, 2)))
        >>> round(result.score.value.item(), 3)
        5.0
    """

    steps: int = 100
    stop_at_win: bool = True

    def create_stepper(
        self, region: NormBallRegion, get_generator: GeneratorFactory, run_index: int, start: Tensor | None
    ) -> Stepper:
        if start is not None:
            point = start
        elif region.order == math.inf:
            point = region.sample(get_generator())
        else:
            # The noise is far outside the ball, so its projection lies on the surface.
            noise = ScaledNorm(region).max_delta * region.noise(get_generator(), normal=True)
            point = region.project(region.center + noise)
        if region.order == 1:
            return L1APGDStepper(region, point, self.steps, is_warm_start=start is not None)
        return APGDStepper(region, point, self.steps)


class BacktrackingStepper(Stepper):
    """Tracks each example's best iterate and its step size, as a fraction of the radius."""

    region: NormBallRegion

    def __init__(self, region: NormBallRegion, point: Tensor, step_fraction: float) -> None:
        super().__init__(region, point)
        self.step_fraction = point.new_full(point.shape[:1], step_fraction)
        self.best_point = point
        self.best_gradient = torch.zeros_like(point)
        self.best_value = torch.full_like(self.step_fraction, -math.inf)

    def _update_best(self, value: Tensor, gradient: Tensor) -> None:
        is_better = value > self.best_value
        self.best_point = where_rows(is_better, self.point, self.best_point)
        self.best_gradient = where_rows(is_better, gradient, self.best_gradient)
        self.best_value = where_rows(is_better, value, self.best_value)

    def _restore_best(self, mask: Tensor, gradient: Tensor) -> Tensor:
        """Move the examples in `mask` to their best iterates, and return the gradient at the new `point`."""
        self.point = where_rows(mask, self.best_point, self.point)
        return where_rows(mask, self.best_gradient, gradient)


class APGDStepper(BacktrackingStepper):
    """Steps with momentum. At each checkpoint, an example that oscillates or has stalled halves its step size."""

    def __init__(self, region: NormBallRegion, point: Tensor, steps: int) -> None:
        super().__init__(region, point, 2.0)
        self.interval = self.checkpoint = max(int(0.22 * steps), 1)
        self.interval_decrement = max(int(0.03 * steps), 1)
        self.min_interval = max(int(0.06 * steps), 1)
        self.previous_point = point
        self.previous_value = self.checkpoint_value = self.best_value
        self.increase_count = torch.zeros_like(self.step_fraction)
        self.was_halved = torch.ones_like(self.step_fraction, dtype=torch.bool)

    def step(self, step_index: int, score: Score, gradient: Tensor) -> None:
        self._update_best(score.value, gradient)
        if step_index:
            self.increase_count += score.value > self.previous_value
        self.previous_value = score.value
        if step_index == self.checkpoint:
            has_stalled = ~self.was_halved & (self.best_value <= self.checkpoint_value)
            self.was_halved = has_stalled | (self.increase_count <= 0.75 * self.interval)
            self.step_fraction = torch.where(self.was_halved, self.step_fraction / 2, self.step_fraction)
            gradient = self._restore_best(self.was_halved, gradient)
            self.increase_count = torch.zeros_like(self.increase_count)
            self.checkpoint_value = self.best_value
            self.interval = max(self.interval - self.interval_decrement, self.min_interval)
            self.checkpoint += self.interval
        region = self.region
        point = take_projected_step(region, self.point, gradient, region.radius * region.broadcast(self.step_fraction))
        if step_index:
            point = region.project(self.point.lerp(point, 0.75).add_(self.point - self.previous_point, alpha=0.25))
        self.previous_point = self.point
        self.point = point


class L1APGDStepper(BacktrackingStepper):
    """Steps along the signs of the steepest features. Their number follows the sparsity of the best iterate."""

    def __init__(self, region: NormBallRegion, point: Tensor, steps: int, is_warm_start: bool) -> None:
        super().__init__(region, point, 1.0)
        self.interval = max(int(0.04 * steps), 1)
        if is_warm_start:
            self.changed_count = self._count_changed_features()
            self.update_count = self.changed_count / 1.5
        else:
            self.changed_count = torch.full_like(self.step_fraction, point[0].numel())
            self.update_count = torch.full_like(self.step_fraction, 0.2 * point[0].numel())

    def step(self, step_index: int, score: Score, gradient: Tensor) -> None:
        self._update_best(score.value, gradient)
        if step_index and step_index % self.interval == 0:
            changed_count = self._count_changed_features()
            is_sparser = changed_count < 0.95 * self.changed_count
            self.step_fraction = torch.where(is_sparser, 1, (self.step_fraction / 1.5).clamp_min(0.1))
            self.changed_count = changed_count
            self.update_count = changed_count / 1.5
            gradient = self._restore_best(is_sparser, gradient)
        norm = ScaledNorm(self.region)
        slope = flatten_rows(gradient.nan_to_num() * norm.unit)
        cutoff_rank = (self.update_count.ceil().long() - 1).clamp(0, slope.shape[1] - 1)
        cutoff = slope.abs().sort(1, descending=True).values.gather(1, cutoff_rank[:, None])
        signs = slope.sign() * (slope.abs() >= cutoff)
        direction = (signs / signs.abs().sum(1, keepdim=True).clamp_min(1)).view(gradient.shape)
        step_size = norm.max_delta * norm.broadcast(self.step_fraction)
        self.point = self.region.project(torch.addcmul(self.point, direction, step_size))

    def _count_changed_features(self) -> Tensor:
        return flatten_rows(self.best_point != self.region.center).sum(1).to(self.step_fraction.dtype)
