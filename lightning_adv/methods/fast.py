"""Two-step adversarial training with a guard against catastrophic overfitting."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lightning_adv.attacks import PGD
from lightning_adv.methods.base import Method
from lightning_adv.methods.formulas import compute_ramp, validate_fraction
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step
from lightning_adv.utils.logging import logger
from lightning_adv.utils.validation import validate_int

_REFERENCE_ATTACK = PGD(steps=10)
_CHECK_INTERVAL = 50
_CHECK_SIZE = 64
# The step count doubles if the misses exceed this fraction of the checked examples, plus an allowance for chance.
_MAX_MISS_RATE = 0.15
_MISS_ALLOWANCE = 2
# The ratio of the perturbation's root mean square to the inputs' standard deviation above which the radius warms up.
_WARMUP_THRESHOLD = 0.4
_MAX_WARMUP_BATCHES = 1000


@dataclass(frozen=True, kw_only=True)
class _TaperedPGD(PGD):
    """Step sizes decrease from 1.25 to 0.75 times their mean, so that a step cannot exactly undo an earlier one."""

    def get_step_fraction(self, step_index: int) -> float:
        return super().get_step_fraction(step_index) * (1.25 - 0.5 * step_index / max(self.steps - 1, 1))


@dataclass(frozen=True)
class Fast(Method):
    """PGD training with a random start and two steps, of 1.25 and 0.75 times the radius.

    Args:
        steps: The initial number of steps.
        guard: Whether to detect catastrophic overfitting. Every 50 batches, PGD-10 attacks up to 64 examples. If it
            succeeds on many where the short attack fails, the step count doubles, up to 10, for the rest of the run.
        warmup: A large radius can collapse an untrained network to a constant prediction. If perturbations would exceed
            0.4 standard deviations of the inputs, the radius starts lower (at 0 from 0.8 on) and reaches its full size
            after this fraction of the run or 1,000 batches, whichever comes first. Smaller radii are unaffected.
    """

    steps: int = 2
    guard: bool = True
    warmup: float | str = 0.5

    def __post_init__(self) -> None:
        validate_int(self.steps, "steps", 1)
        self._validate_fields(validate_fraction, "warmup")

    def check(self, setup: Setup) -> None:
        setup.require_no_attack(self)

    def perturb(self, step: Step) -> Tensor:
        step = self._apply_warmup(step)
        step_count = step.state.get("fast_steps", self.steps)
        x_adv = step.using(_TaperedPGD(steps=step_count, relative_step_size=min(2.5 / step_count, 1))).worst_case()
        if self.guard and step_count < _REFERENCE_ATTACK.steps and step.number % _CHECK_INTERVAL == 0:
            step.afterwards.append(partial(_update_step_count, step, step_count, _find_misses(step, x_adv)))
        return x_adv

    def _apply_warmup(self, step: Step) -> Step:
        batch_count = step.state.get("fast_batches", 0)
        step.state["fast_batches"] = batch_count + 1
        ramp = max(compute_ramp(step.progress or 0.0, 0, float(self.warmup)), batch_count / _MAX_WARMUP_BATCHES)
        if ramp >= 1:
            return step
        ball = step.ball
        perturbation_power = (ball.radius * ball.direction(torch.ones_like(ball.center))).square().mean()
        input_variance = ball.center.var(0, correction=0).mean()
        relative_size = (perturbation_power / input_variance).sqrt().nan_to_num(0)
        initial_reduction = (relative_size / _WARMUP_THRESHOLD - 1).clamp(0, 1)
        return step.within(1 - (1 - ramp) * initial_reduction)


def _find_misses(step: Step, x_adv: Tensor) -> Tensor:
    """Return a mask of the checked examples on which the reference attack succeeds and `x_adv` does not."""
    batch = step.batch.take_first(_CHECK_SIZE)
    check = replace(step.using(_REFERENCE_ATTACK), batch=batch)
    x_adv = x_adv[: len(batch)]
    x_reference = check.worst_case()
    if batch.head.is_classification:
        return check.correct(x_adv) & ~check.correct(x_reference)
    # Without a success criterion, a miss is less than half of the reference attack's increase in loss.
    clean, short, reference = (batch.head.loss(batch.eval_logits(x), batch.y) for x in (batch.x, x_adv, x_reference))
    return short - clean < (reference - clean) / 2


def _update_step_count(step: Step, step_count: int, is_missed: Tensor) -> None:
    new_counts = step.sum_over_ranks(torch.stack([is_missed, torch.ones_like(is_missed)]).sum(1)).tolist()
    old_counts = step.state.get("fast_missed", (0, 0))
    # Earlier checks contribute with exponentially decaying weight, which reduces the variance for small batches.
    miss_count, check_count = (new + old / 2 for new, old in zip(new_counts, old_counts, strict=True))
    step.state["fast_missed"] = [miss_count, check_count]
    if miss_count > _MAX_MISS_RATE * check_count + _MISS_ALLOWANCE:
        step.state.update(fast_steps=min(2 * step_count, _REFERENCE_ATTACK.steps), fast_missed=[0, 0])
        logger.info(
            f"PGD-10 succeeds on {miss_count / check_count:.0%} of examples where Fast's attack fails, which indicates "
            f"catastrophic overfitting. Continuing with steps={step.state['fast_steps']}."
        )
