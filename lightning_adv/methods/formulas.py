"""Formulas and validation that several methods share."""

from typing import Any

import torch
from torch import Tensor

from lightning_adv.backends.loss_scaling import get_half_dtypes
from lightning_adv.methods.step import Step
from lightning_adv.tasks.base import Task
from lightning_adv.utils.validation import parse_number

_TIE_BREAK_STD = 1e-4


def maximize_divergence(step: Step) -> Tensor:
    """Return the adversarial examples that maximize KL(clean || adversarial), or a regression's squared change.

    The divergence has zero gradient at the clean input, so the attack starts from `step.near_input()`.
    """
    batch = step.batch
    clean_logits = batch.eval_logits()
    start = step.near_input()
    if start is not None and (batch.input_dtype.itemsize == 2 or get_half_dtypes(batch.x)):
        # In 16 bits the logits at `start` often round to the clean logits, which would also give a zero gradient.
        noise = batch.region.noise(step.generator, clean_logits.shape[1:], normal=True)
        clean_logits = clean_logits + _TIE_BREAK_STD * noise.to(clean_logits)
    return step.maximize(batch.head.divergence, clean_logits, start)


def compute_class_probabilities(task: Task, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities of the true class and of the most likely wrong class, each of shape (batch_size,)."""
    true_log_probability = -task.loss(logits, task.to_hard_labels(y))
    return true_log_probability.exp(), (true_log_probability + task.margin(logits, y)).exp()


def average_labeled(task: Task, values: Tensor, y: Tensor) -> Tensor:
    """Return the mean of `values`, of shape (batch_size,), over the examples whose label is not ignored."""
    is_labeled = task.count_labels(y) > 0
    return torch.where(is_labeled, values, 0).sum() / is_labeled.sum().clamp_min(1)


def compute_ramp(progress: float | None, start: float, end: float) -> float:
    """Return 0 up to `start`, 1 from `end` on or if `progress` is `None`, and interpolate linearly in between."""
    if progress is None or progress >= end:
        return 1.0
    return 0.0 if progress <= start else (progress - start) / (end - start)


def is_warming_up(step: Step, warmup: float | str) -> bool:
    """Return whether less than the fraction `warmup` of the run is complete."""
    return step.progress is not None and step.progress < float(warmup)


def validate_fraction(value: Any, name: str) -> float:
    """Parse a number that must lie in [0, 1]."""
    number = parse_number(value, name)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be a fraction between 0 and 1, got {value!r}.")
    return number
