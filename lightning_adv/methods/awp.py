"""Adversarial weight perturbation (Wu et al., 2020)."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_adv.methods.base import Method, MethodWrapper
from lightning_adv.methods.formulas import is_warming_up, validate_fraction
from lightning_adv.methods.madry import Madry
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step
from lightning_adv.utils.validation import validate_non_negative


@dataclass(frozen=True)
class AWP(MethodWrapper):
    """Computes the gradient of `method` at weights perturbed by one normalized ascent step on its loss.

    That loss is the task's loss plus `method.extra_loss`. Only trainable tensors with more than one dimension are
    perturbed. They are restored after the backward pass, so the optimizer and checkpoints see the original weights.

    Args:
        method: Any other method.
        gamma: The norm of each tensor's perturbation, relative to the tensor's norm. The authors use 0.005 with TRADES.
        warmup: The fraction of the run without weight perturbation.
    """

    method: Method | dict[str, Any] = field(default_factory=Madry)
    gamma: float | str = 0.01
    warmup: float | str = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_fields(validate_non_negative, "gamma")
        self._validate_fields(validate_fraction, "warmup")
        self._set_fields(adds_loss=self.inner.adds_loss, replaces_input=self.inner.replaces_input)

    def check(self, setup: Setup) -> None:
        super().check(setup)
        setup.require_automatic_optimization(self, "restores the weights between the backward pass and the update")
        if self.warmup:
            setup.require_end(self)

    def perturb(self, step: Step) -> Tensor:
        return self.inner.perturb(step)

    def extra_loss(self, step: Step, point: Tensor, logits: Tensor) -> Tensor:
        return self.inner.extra_loss(step, point, logits)

    def before_step(self, step: Step, point: Tensor) -> None:
        super().before_step(step, point)
        if is_warming_up(step, self.warmup):
            return
        for weight, gradient in self._compute_gradients(step, point):
            delta = gradient * (float(self.gamma) * weight.detach().norm() / gradient.norm())
            step.displacement.add_delta(weight, delta.nan_to_num(0, 0, 0))

    def _compute_gradients(self, step: Step, point: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Run a pass in the mode of `training_step`, and restore the running statistics afterwards."""
        model = step.batch.adapter.model
        buffers = [(buffer, buffer.clone()) for buffer in (*model.buffers(), *step.twins.get_buffers())]
        compute_loss = partial(self._compute_loss, step, point)
        try:
            with step.precision(), torch.enable_grad():
                # Summing over ranks gives every rank the perturbation of the global batch.
                return step.displacement.compute_gradients(model, compute_loss, step.sum_over_ranks)
        finally:
            for buffer, original in buffers:
                buffer.data.copy_(original)

    def _compute_loss(self, step: Step, point: Tensor) -> Tensor:
        batch = step.batch
        logits = batch.logits((point if self.replaces_input else batch.x).clone())
        loss = batch.head.mean_loss(logits, batch.y)
        if self.adds_loss:
            loss = loss + self.extra_loss(step, point, logits)
        return loss * len(batch)  # The gradient of the mean could underflow in float16.
