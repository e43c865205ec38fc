"""The one attack loop. Each iterative attack supplies a `Stepper` for it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_adv.maximization.active_set import ActiveSet
from lightning_adv.maximization.base import Maximum, Objective, Score
from lightning_adv.maximization.objective import compute_eot_average, compute_score, compute_score_and_gradient
from lightning_adv.maximization.stepper import ProjectedStepper, Stepper

FusedStep = Callable[[Tensor, Tensor], tuple[Score, Tensor] | None]
"""Maps `(point, step_size)` to the score at `point` and the next iterate of a `ProjectedStepper`.

An objective offers one through a method `fuse_step(region)`, and either may return `None` for an unfused step.
"""


def run_attack_loop(
    objective: Objective,
    stepper: Stepper,
    step_count: int,
    *,
    draws: int = 1,
    keep_best: bool = False,
    scores_last: bool = False,
    stop_at_win: bool = False,
    won: Tensor | None = None,
) -> Maximum:
    """Run `stepper` for `step_count` steps, and return each example's best or last iterate. Call it under `no_grad`.

    Args:
        objective: The function to maximize.
        stepper: The update rule, with the initial point.
        step_count: The number of updates.
        draws: The number of EOT samples that each value and gradient is averaged over.
        keep_best: Whether to return the best iterate instead of the last. This costs one more forward pass.
        scores_last: Whether to evaluate the last iterate even without `keep_best`.
        stop_at_win: Whether an example stops at its first successful iterate.
        won: The mask of examples that stop after one evaluation, because an earlier run succeeded on them.
    """
    active = ActiveSet(objective, stepper)
    has_fixed_batch = draws == 1 and step_count > 0 and not stop_at_win and won is None
    fused_step = _get_fused_step(objective, stepper) if has_fixed_batch else None
    for step_index in range(step_count + 1):
        point = stepper.region.as_input(stepper.point)
        is_last = step_index == step_count
        if is_last and not (keep_best or scores_last):
            active.record(Maximum(point, None), keep_best=False)
            break
        if fused_step is not None and isinstance(stepper, ProjectedStepper):
            # The last evaluation takes a step too, which costs less than compiling a second graph.
            step_size = stepper.get_step_size(min(step_index, step_count - 1))
            if (result := fused_step(stepper.point, step_size)) is not None:
                score, stepper.point = result
                active.record(Maximum(point, score), keep_best)
                continue
            fused_step = None
        with_gradient = not is_last and stepper.needs_gradient(step_index)
        gradient = None
        if draws > 1:
            score, gradient = compute_eot_average(active.objective, point, draws, with_gradient)
        elif with_gradient:
            score, gradient = compute_score_and_gradient(active.objective, point)
        else:
            score = compute_score(active.objective, point)
        active.record(Maximum(point, score), keep_best)
        if is_last:
            break
        gradient = None if gradient is None else gradient.to(stepper.point.dtype)
        active.finish(stepper.check_convergence(step_index, gradient))
        active.finish(score.success if stop_at_win else None)
        active.finish(won if step_index == 0 else None)
        stepper.step(step_index, score, gradient)
        if active.compact(step_index):
            break
    return active.get_result()


def _get_fused_step(objective: Any, stepper: Stepper) -> FusedStep | None:
    if hasattr(objective, "fuse_step") and isinstance(stepper, ProjectedStepper) and stepper.is_fusible():
        return objective.fuse_step(stepper.region)
    return None
