"""The fast adaptive boundary attack: steps onto the linearized decision boundary, biased toward the input."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_adv.attacks.iterative import GeneratorFactory, IterativeAttack
from lightning_adv.maximization.base import Maximum, Objective, Score
from lightning_adv.maximization.objective import compute_score, select_better, where_rows
from lightning_adv.maximization.stepper import Stepper
from lightning_adv.tasks.objectives import ObjectiveName
from lightning_adv.threats import NormBallRegion, Region
from lightning_adv.threats.region import flatten_rows
from lightning_adv.threats.scaled_norm import ScaledNorm

# The paper's eta, alpha_max and beta.
_OVERSHOOT = 1.05
_MAX_INPUT_BIAS = 0.1
_BACKWARD_STEP = 0.9


@dataclass(frozen=True, kw_only=True)
class FAB(IterativeAttack):
    """FAB (Croce and Hein, 2020) as AutoAttack runs it: a search within the radius. For distances, use `FMN`.

    The objective must cross 0 at the decision boundary, as a logit margin does. Iterates leave the allowed set, and
    only those inside it can succeed. Each step costs a gradient and one more forward pass. See `IterativeAttack`.
    """

    steps: int = 100
    stop_at_win: bool = True

    stays_inside: ClassVar[bool] = False
    passes_per_step: ClassVar[int] = 2

    def maximize(
        self,
        objective: Objective,
        region: Region,
        generator: torch.Generator | None = None,
        start: Tensor | None = None,
    ) -> Maximum:
        best: Maximum | None = None
        with torch.inference_mode(False), torch.no_grad():
            for member in self.get_member_regions(region):
                restricted = partial(_compute_score_within_radius, objective, ScaledNorm(member))
                point = super().maximize(restricted, member, generator, start).point
                point = member.as_input(member.project(point.to(member.center.dtype)))
                best = select_better(best, point, compute_score(objective, point))
        assert best is not None
        return best

    def objective_for(self, asked: ObjectiveName) -> ObjectiveName:
        # The cross-entropy's log-odds cross 0 before the decision boundary, so FAB would converge without success.
        return "margin" if asked == "ce" else asked

    def create_stepper(
        self, region: NormBallRegion, get_generator: GeneratorFactory, run_index: int, start: Tensor | None
    ) -> Stepper:
        if start is None:
            start = region.sample(get_generator()) if run_index else region.center.clone()
        return FABStepper(region, start)


def _compute_score_within_radius(objective: Objective, norm: ScaledNorm, point: Tensor) -> Score:
    value, success = compute_score(objective, point)
    is_inside = norm.compute_norm(point.detach() - norm.region.center) <= norm.radius
    return Score(value, is_inside & (value > 0 if success is None else success))


class FABStepper(Stepper):
    """Even passes step along the gradient. Odd passes pull an iterate beyond the boundary back toward the input."""

    region: NormBallRegion

    def needs_gradient(self, step_index: int) -> bool:
        return step_index % 2 == 0

    def step(self, step_index: int, score: Score, gradient: Tensor) -> None:
        center = self.region.center
        if step_index % 2:
            self.point = where_rows(score.value > 0, center.lerp(self.point, _BACKWARD_STEP), self.point)
            return
        norm = ScaledNorm(self.region)
        gradient = gradient.nan_to_num()
        center_value = score.value + flatten_rows(gradient * (center - self.point)).sum(1)
        point_delta = _project_onto_boundary(norm, self.point, score.value, gradient)
        center_delta = _project_onto_boundary(norm, center, center_value, gradient)
        point_distance = norm.compute_norm(point_delta)
        bias = (point_distance / (point_distance + norm.compute_norm(center_delta))).nan_to_num()
        bias = norm.broadcast(bias.clamp_max(_MAX_INPUT_BIAS))
        point = (self.point + _OVERSHOOT * point_delta).lerp(center + _OVERSHOOT * center_delta, bias)
        self.point = self.region.clamp_to_bounds(point)


def _project_onto_boundary(norm: ScaledNorm, point: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
    """Return the smallest change of `point` that takes a linear function to 0, or as close as the bounds allow."""
    region = norm.region
    info = torch.finfo(point.dtype)
    direction = gradient * norm.unit * -norm.broadcast(value).sign()
    limits = torch.full_like(point, info.max**0.25)
    if region.low is not None and region.high is not None:
        limits = torch.minimum(limits, (torch.where(direction > 0, region.high, region.low) - point).abs() / norm.unit)
    limits = flatten_rows(limits.nan_to_num())
    slope = flatten_rows(direction.abs())
    required_gain = value.abs().to(point.dtype)[:, None]
    if norm.order == 1:
        # The steepest features move first, each up to its bound.
        slope, indices = slope.sort(1, descending=True)
        limits = limits.gather(1, indices)
        saturated_gain = F.pad((slope * limits).cumsum(1)[:, :-1], (1, 0))
        magnitude = torch.minimum((required_gain - saturated_gain).clamp_min(0) / slope.clamp_min(info.tiny), limits)
        magnitude = magnitude.scatter(1, indices, magnitude)
    else:
        # Each feature moves by factor * weight until it reaches its bound.
        weight = slope if norm.order == 2 else (slope > 0).to(slope.dtype)
        indices = (limits / weight.clamp_min(info.tiny)).argsort(1)
        saturated_gain = F.pad((slope * limits).gather(1, indices).cumsum(1)[:, :-1], (1, 0))
        rate = (slope * weight).gather(1, indices).flip(1).cumsum(1).flip(1)
        # The gain is concave in the factor, so the solution is the largest among those of its linear pieces.
        factors = torch.where(rate > 0, (required_gain - saturated_gain) / rate.clamp_min(info.tiny), 0)
        magnitude = torch.minimum(factors.amax(1, keepdim=True) * weight, limits)
    return (magnitude.view(point.shape) * direction.sign() * norm.unit).nan_to_num()
