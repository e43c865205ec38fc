"""Checks for model properties that make an attack or a certificate overestimate robustness."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.info import ModelInfo
from lightning_adv.maximization.objective import NoGradientError, compute_score_and_gradient
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.rng import create_keyed_generator, seed_model_rng, use_model_rng
from lightning_adv.utils.torch_compat import force_eager

_RANDOM_PASS_COUNT = 6
# The relative difference from the exact gradient above which the BPDA gradient deserves its own attack.
_BPDA_DIFFERENCE = 0.1


class ZeroGradientError(NoGradientError):
    """The input gradient is zero although the output depends on the input."""


class RandomModelWarning(UserWarning):
    """The model returns different outputs for the same input in eval mode."""


class GradientDiagnosis(NamedTuple):
    """The result of `diagnose_gradient`."""

    kind: Literal["exact", "bpda", "both", "none"]
    """Which gradients are informative: the model's own, those of BPDA, each of the two, or neither."""
    has_zero_rows: bool
    """Whether the gradient is zero or NaN for some example."""


def diagnose_gradient(bound: BoundBatch) -> GradientDiagnosis:
    """Determine which input gradients an attack can follow.

    The result is `"none"` only if the output has no gradient. If computing it fails, the cause is raised.
    """
    try:
        exact = _compute_margin_gradient(bound)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        # Some step functions, such as floor division, raise in their backward pass.
        exact = None
        approximate = _try_bpda_gradient(bound)
        if approximate is None:
            raise
    else:
        approximate = _try_bpda_gradient(bound, reraise=exact is None)
    if approximate is None:
        return GradientDiagnosis("none", False) if exact is None else GradientDiagnosis("exact", _has_zero_rows(exact))
    if exact is None:
        return GradientDiagnosis("bpda", _has_zero_rows(approximate))
    if (approximate - exact).norm() > _BPDA_DIFFERENCE * exact.norm():
        return GradientDiagnosis("both", _has_zero_rows(approximate))
    return GradientDiagnosis("exact", _has_zero_rows(exact))


def validate_gradient(sample: BoundBatch) -> ModelInfo:
    """Return `sample.info` updated so that a gradient reaches the input, or raise `NoGradientError`."""
    with preserve_model_state(sample.adapter.model, sample.x.device), force_eager():
        try:
            has_gradient = _has_input_gradient(sample)
        except NoGradientError:
            # As with a linear probe on a frozen backbone.
            sample = replace(sample, info=replace(sample.info, restores_graph=True))
            has_gradient = _has_input_gradient(sample)
        if has_gradient and logits_differ(sample.logits(sample.x.clone()), sample.logits(sample.x.clone())):
            warnings.warn(
                "The model gives different outputs for the same input in eval mode. An attack with one sample per step "
                "is weak against that. Average over several (EOT), as in PGD(draws=8).",
                RandomModelWarning,
                stacklevel=2,
            )
    return replace(sample.info, needs_gradient_check=not has_gradient)


def is_random(bound: BoundBatch) -> bool:
    """Return whether repeated passes in eval mode give different logits."""
    with preserve_model_state(bound.adapter.model, bound.x.device), force_eager():
        logits = bound.logits(bound.x.clone())
        return any(logits_differ(logits, bound.logits(bound.x.clone())) for _ in range(_RANDOM_PASS_COUNT))


def accepts_other_batch_sizes(bound: BoundBatch) -> bool:
    """Return whether the model runs on one example and on a larger batch than `bound`."""
    if not bound.info.supports_any_batch_size:
        return False
    try:
        _compute_logits_in_other_batches(bound)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError, ValueError, IndexError:
        return False
    return True


def depends_on_batch(bound: BoundBatch) -> bool:
    """Return whether an example's logits change when it is alone or among other examples.

    The result is `False` for a random model, and requires `accepts_other_batch_sizes`.
    """
    logits = _compute_eager_logits(bound)
    alone, among_others = _compute_logits_in_other_batches(bound)
    differs = logits_differ_widely(logits, among_others) or logits_differ_widely(logits, torch.cat([alone, logits[1:]]))
    return differs and not is_random(bound)


def logits_differ(first: Tensor, second: Tensor) -> bool:
    """Return whether the logits of two identical passes differ by more than rounding."""
    return not torch.allclose(first, second, rtol=1e-2, atol=1e-3, equal_nan=True)


def logits_differ_widely(first: Tensor, second: Tensor) -> bool:
    """Return whether two sets of logits differ by more than half precision does between batch sizes."""
    first = first.nan_to_num(0, 0, 0)
    second = second.nan_to_num(0, 0, 0)
    return bool((first - second).abs().max() > 0.05 * first.abs().max() + 1e-4)


def _compute_eager_logits(bound: BoundBatch, x: Tensor | None = None) -> Tensor:
    with force_eager():
        return bound.eval_logits(x)


def _compute_logits_in_other_batches(bound: BoundBatch) -> tuple[Tensor, Tensor]:
    """Return the logits of the first example alone, and of all examples next to rescaled copies."""
    count = len(bound)
    extended = bound[torch.arange(2 * count + 1) % count]
    among_others = _compute_eager_logits(extended, torch.cat([bound.x, extended.x[count:] / 4]))
    return _compute_eager_logits(bound[:1]), among_others[:count]


def _has_input_gradient(sample: BoundBatch) -> bool:
    """Raise `NoGradientError` if the model masks its gradient. Return `False` if its output is constant."""
    logits: list[Tensor] = []

    def project_logits(x: Tensor) -> Tensor:
        logits.append(sample.logits(x))
        return _project_randomly(logits[-1])

    def has_gradient_at(x: Tensor) -> bool:
        return bool(compute_score_and_gradient(project_logits, x)[1].nan_to_num(0).any())

    if has_gradient_at(sample.x):
        return True
    low, high = torch.stack(sample.x.aminmax()).tolist()
    generator = create_keyed_generator(sample.x.device)
    if has_gradient_at(torch.empty_like(sample.x).uniform_(low, max(high, low + 1), generator=generator)):
        return True
    if torch.equal(*logits) or not torch.cat(logits).isfinite().all():
        return False
    raise ZeroGradientError(
        "The gradient at the input is zero although the output depends on it, so the attack cannot move and would "
        "overestimate robustness. Look in the forward pass for rounding, a threshold or a sign, and give it a "
        "straight-through gradient: x + (x.round() - x).detach()."
    )


def _compute_margin_gradient(bound: BoundBatch) -> Tensor | None:
    """Return the margin's input gradient with NaN as 0, or `None` if there is none. Shape: (batch_size, -1)."""
    with preserve_model_state(bound.adapter.model, bound.x.device), force_eager():
        try:
            _has_input_gradient(bound)
            seed_model_rng()  # A random model draws the same numbers with and without BPDA.
            with use_model_rng():
                gradient = compute_score_and_gradient(partial(_compute_margin, bound), bound.x)[1]
        except NoGradientError, NotImplementedError:  # The latter is an operator without a derivative.
            return None
    return gradient.reshape(len(bound), -1).float().nan_to_num(0)


def _try_bpda_gradient(bound: BoundBatch, reraise: bool = False) -> Tensor | None:
    """Return the BPDA gradient. Its failure matters only if the exact gradient has not already given a result."""
    try:
        return _compute_margin_gradient(bound.with_options(bpda=True))
    except (RuntimeError, TypeError, ValueError) as error:
        if reraise or isinstance(error, torch.OutOfMemoryError):
            raise
        return None


def _compute_margin(bound: BoundBatch, x: Tensor) -> Tensor:
    """Other tasks use a projection, because their objectives are flat where the prediction is all wrong or exact."""
    logits = bound.logits(x)
    return bound.head.margin(logits, bound.y) if bound.head.is_classification else _project_randomly(logits)


def _project_randomly(logits: Tensor) -> Tensor:
    weights = torch.empty_like(logits).normal_(generator=create_keyed_generator(logits.device))
    return (logits * weights).flatten(1).sum(1)


def _has_zero_rows(gradient: Tensor) -> bool:
    return not gradient.any(1).all()
