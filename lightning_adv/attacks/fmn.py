"""The fast minimum-norm attack: projected ascent in a ball whose radius tracks the decision boundary."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from lightning_adv.attacks.base import Attack
from lightning_adv.maximization.base import Maximum, Objective, Score
from lightning_adv.maximization.loop import run_attack_loop
from lightning_adv.maximization.objective import compute_score, select_better, where_rows
from lightning_adv.maximization.stepper import Stepper
from lightning_adv.threats import NormBallRegion, Region
from lightning_adv.threats.region import flatten_rows
from lightning_adv.threats.scaled_norm import ScaledNorm
from lightning_adv.utils.validation import validate_int

# The initial and final values of two cosine schedules, as fractions of the current radius.
_STEP_FRACTIONS = (1.0, 0.01)
_RADIUS_CHANGES = (0.05, 0.001)


class Minimum(NamedTuple):
    """The result of `FMN.minimize`.

    Attributes:
        point: Each example's nearest adversarial example, or its input if none was found.
        distance: The norm of the perturbation, or infinity if none was found. Shape: (batch_size,).
    """

    point: Tensor
    distance: Tensor


@dataclass(frozen=True, kw_only=True)
class FMN(Attack):
    """The fast minimum-norm attack (Pintor et al., 2021) for `Linf`, `L2` and `L1`.

    Success is `Score.success` or, without that, a value above 0. The value should cross 0 at the decision boundary, as
    a logit margin does. Each distance belongs to an evaluated adversarial example, so it is an upper bound.

    Unlike in the paper, a step follows the norm's own ascent direction and is a fraction of the current radius, so no
    setting depends on the norm or on the scale of the data.

    Args:
        steps: The number of gradient steps.
        bisections: The number of final forward passes, which move each adversarial example toward its input.

    Examples:
        >>> from lightning_adv import L2
        >>> region = L2(1, bounds=None).around(torch.zeros(1, 2))
        >>> result = FMN().minimize(lambda x: 3 * x[:, 0] + 4 * x[:, 1] - 10, region)
        >>> round(result.distance.item(), 3)
        2.0
    """

    steps: int = 100
    bisections: int = 10

    region_types: ClassVar[tuple[type[Region], ...]] = (NormBallRegion,)

    def __post_init__(self) -> None:
        self._set_fields(
            steps=validate_int(self.steps, "steps", 1), bisections=validate_int(self.bisections, "bisections", 0)
        )

    def minimize(self, objective: Objective, region: Region, start: Tensor | None = None) -> Minimum:
        """Search for each example's nearest adversarial example.

        Args:
            objective: Decides success.
            region: Provides the norm, the bounds and the units. Its radius does not limit the search.
            start: The initial point, instead of the input. A known adversarial example helps where gradients vanish.
        """
        if not isinstance(region, NormBallRegion):
            raise ValueError(f"FMN.minimize requires the region of Linf, L2 or L1, not a {type(region).__name__}.")
        # Large enough for any data, and small enough that sums of squares stay finite.
        max_radius = region.center.new_full((), torch.finfo(region.center.dtype).max ** 0.25)
        with torch.inference_mode(False), torch.no_grad():
            stepper = FMNStepper(self, objective, region, start, max_radius)
            run_attack_loop(objective, stepper, stepper.pass_count)
            return stepper.nearest

    def maximize(
        self,
        objective: Objective,
        region: Region,
        generator: torch.Generator | None = None,
        start: Tensor | None = None,
    ) -> Maximum:
        """Run the search inside `region`. Returns the nearest adversarial example or, without one, the last iterate."""
        best: Maximum | None = None
        with torch.inference_mode(False), torch.no_grad():
            for member in self.get_member_regions(region):
                stepper = FMNStepper(self, objective, member, start, ScaledNorm(member).radius)
                point, score = run_attack_loop(objective, stepper, stepper.pass_count, scores_last=True)
                assert score is not None
                best = select_better(best, point, score)
        assert best is not None
        return best

    def shortened(self, steps: int) -> Self:
        return replace(self, steps=min(self.steps, steps), bisections=0)


class FMNStepper(Stepper):
    """Gradient steps within `max_radius`, one evaluation of the last iterate, and bisections. It ends on its result."""

    def __init__(
        self, attack: FMN, objective: Objective, region: NormBallRegion, start: Tensor | None, max_radius: Tensor
    ) -> None:
        super().__init__(region, region.center.clone())
        self.steps = attack.steps
        self.pass_count = attack.steps + 1 + attack.bisections
        self.norm = ScaledNorm(region)
        self.max_radius = max_radius
        self.radius = self.streak = self.failed_radius = self.point.new_zeros(len(self.point))
        self.nearest = Minimum(region.as_input(self.point), self.radius + math.inf)
        if start is not None:
            self._update_nearest(compute_score(objective, self.nearest.point))
            start = start.detach().to(self.point.dtype)
            self._project(start, torch.minimum(self.norm.compute_norm(start - region.center), max_radius))

    def needs_gradient(self, step_index: int) -> bool:
        return step_index < self.steps

    def step(self, step_index: int, score: Score, gradient: Tensor) -> None:
        previous_distance = self.nearest.distance
        success, distance = self._update_nearest(score)
        if step_index < self.steps:
            self._take_gradient_step(step_index / self.steps, score.value, gradient.nan_to_num(), success, distance)
            return
        nearest_point = self.nearest.point.to(self.point.dtype)
        if step_index == self.steps:
            self.last_iterate = self.point
            self.bisection_end = nearest_point
        else:
            self.failed_radius = torch.where(self.nearest.distance < previous_distance, self.failed_radius, self.radius)
        if step_index + 1 < self.pass_count:
            self._project(self.bisection_end, ((self.failed_radius + self.nearest.distance) / 2).nan_to_num(posinf=0))
        else:
            self.point = where_rows(self.nearest.distance.isinf(), self.last_iterate, nearest_point)

    def _update_nearest(self, score: Score) -> tuple[Tensor, Tensor]:
        """Record `point` where it is the nearest success so far. Returns its success mask and its distance."""
        point = self.region.as_input(self.point)
        success = score.value > 0 if score.success is None else score.success
        distance = self.norm.compute_norm(point - self.region.center)
        is_nearer = success & (distance < self.nearest.distance)
        self.nearest = Minimum(
            where_rows(is_nearer, point, self.nearest.point), where_rows(is_nearer, distance, self.nearest.distance)
        )
        return success, distance

    def _take_gradient_step(
        self, progress: float, value: Tensor, gradient: Tensor, success: Tensor, distance: Tensor
    ) -> None:
        norm = self.norm
        # The change grows with each consecutive equal outcome, to recover from a poor first estimate.
        self.streak = torch.where(success, self.streak.clamp_max(0) - 1, self.streak.clamp_min(0) + 1)
        radius_factor = (1 + _compute_cosine_schedule(*_RADIUS_CHANGES, progress)) ** self.streak
        direction = norm.with_radius(self.radius).direction(gradient).mul_(norm.relative_radius)
        slope = flatten_rows(gradient.mul_(direction)).sum(1)
        # Until the first success, aim for the zero of the linearized objective. With a zero slope, do not move.
        boundary_distance = distance + (value.abs() / slope).nan_to_num(0, 0, 0).to(distance.dtype)
        nearest_distance = self.nearest.distance
        radius = torch.where(nearest_distance.isinf(), boundary_distance, torch.minimum(self.radius, nearest_distance))
        radius = torch.minimum((radius * radius_factor).nan_to_num(), self.max_radius)
        step_size = norm.broadcast(radius * _compute_cosine_schedule(*_STEP_FRACTIONS, progress))
        self._project(torch.addcmul(self.point, direction, step_size), radius)

    def _project(self, point: Tensor, radius: Tensor) -> None:
        self.point = self.norm.with_radius(radius).project(point)
        self.radius = radius


def _compute_cosine_schedule(initial: float, final: float, progress: float) -> float:
    return final + (initial - final) * (1 + math.cos(math.pi * progress)) / 2
