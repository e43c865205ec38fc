"""Evaluating an objective and its gradient, and comparing the results."""

import torch
from torch import Tensor

from lightning_adv.maximization.base import Maximum, Objective, Score

# From this many elements on, a CPU copies whole rows faster than it selects element by element.
_ROW_COPY_THRESHOLD = 1 << 14


class NoGradientError(RuntimeError):
    """The objective's value is not connected to its input in the autograd graph."""


def compute_score(objective: Objective, point: Tensor) -> Score:
    """Return the objective's score at `point`."""
    # The objective receives a copy, because some models modify their input in place.
    return _validate_score(objective(point.clone()), point)


def compute_score_and_gradient(objective: Objective, point: Tensor) -> tuple[Score, Tensor]:
    """Return the detached score at `point` and each example's input gradient, in the shape of `point`."""
    with torch.enable_grad():
        point = point.detach().requires_grad_()
        value, success = _validate_score(objective(point.clone()), point)
        # A mean would shrink each example's gradient with the batch size, until it underflows in float16.
        gradient = torch.autograd.grad(value.sum(), point, allow_unused=True)[0] if value.requires_grad else None
    if gradient is None:
        raise NoGradientError(
            "No gradient reaches the input, so the attack cannot take a step. Look in the model's forward pass for "
            "torch.no_grad(), .detach() or a conversion to NumPy. To freeze layers, use requires_grad_(False)."
        )
    return Score(value.detach(), success), gradient


def compute_eot_average(
    objective: Objective, point: Tensor, sample_count: int, with_gradient: bool
) -> tuple[Score, Tensor | None]:
    """Return the mean score and gradient of a random objective. Success is required in all `sample_count` samples."""

    def draw_sample() -> tuple[Score, Tensor | None]:
        if with_gradient:
            return compute_score_and_gradient(objective, point)
        return compute_score(objective, point), None

    (value, success), gradient = draw_sample()
    for count in range(2, sample_count + 1):
        sample, sample_gradient = draw_sample()
        value = value + (sample.value - value) / count
        if success is not None and sample.success is not None:
            success = success & sample.success
        if gradient is not None and sample_gradient is not None:
            gradient = gradient.lerp(sample_gradient, 1 / count)
    return Score(value, success), gradient


def select_better(best: Maximum | None, point: Tensor, score: Score, frozen: Tensor | None = None) -> Maximum:
    """Return each example's better candidate: a success first, then the larger value, with NaN as the smallest.

    The examples in the mask `frozen` keep `best`.
    """
    if best is None or best.score is None:
        return Maximum(point, score)
    is_better = (score.value > best.score.value) | best.score.value.isnan()
    if score.success is not None and best.score.success is not None:
        is_better = torch.where(score.success == best.score.success, is_better, score.success)
    return select_maximum(is_better if frozen is None else is_better & ~frozen, Maximum(point, score), best)


def select_maximum(mask: Tensor, first: Maximum, second: Maximum) -> Maximum:
    """Return `first` for the examples in `mask`, and `second` for the others."""
    point = where_rows(mask, first.point, second.point)
    if first.score is None or second.score is None:
        return Maximum(point, None)
    success = None
    if first.score.success is not None and second.score.success is not None:
        success = torch.where(mask, first.score.success, second.score.success)
    return Maximum(point, Score(torch.where(mask, first.score.value, second.score.value), success))


def where_rows(mask: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """`torch.where` with one condition per example. The result may alias `first` or `second`."""
    is_large = first.numel() >= _ROW_COPY_THRESHOLD
    if is_large and mask.is_cpu and (first.shape, first.dtype) == (second.shape, second.dtype):
        rows = mask.nonzero()[:, 0]
        if len(rows) in (0, len(mask)):
            return first if len(rows) else second
        return second.index_copy(0, rows, first.index_select(0, rows))
    return torch.where(mask.view(-1, *[1] * (first.ndim - 1)), first, second)


def _validate_score(output: Tensor | Score, point: Tensor) -> Score:
    score = output if isinstance(output, Score) else Score(output)
    if score.value.shape != point.shape[:1]:
        raise ValueError(
            f"The objective must return one value per example, shape ({len(point)},), not "
            f"{tuple(score.value.shape)}. Use reduction='none' in a loss."
        )
    return score
