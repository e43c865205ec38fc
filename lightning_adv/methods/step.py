"""The per-batch context that a training method receives."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.attacks import Attack
from lightning_adv.methods.auxiliary import AuxiliaryLayers
from lightning_adv.methods.weight_perturbation import WeightPerturbation
from lightning_adv.runner.attack_runner import AttackRunner
from lightning_adv.tasks.objectives import Loss
from lightning_adv.threats import NormBallRegion

_START_NOISE_STD = 0.001


@dataclass(eq=False)
class Step:
    """One training batch, with the attack and the run state that a method needs to perturb it."""

    batch: BoundBatch
    """The input `x`, the labels `y`, the task `head`, the threat model's `region`, and the model as `logits(x)`."""
    attack: Attack
    search: AttackRunner
    """Runs attacks on the selected backend."""
    generator: torch.Generator
    """Draw all random numbers from this generator, so that a resumed run is reproducible."""
    state: dict[str, Any]
    """Tensors and built-in values that persist across steps. Checkpoints store rank 0's."""
    sum_over_ranks: Callable[[Tensor], Tensor]
    """All-reduces a tensor. Every rank must call it equally often."""
    gather: Callable[[Any], list[Any]]
    """Returns each rank's value, in rank order. Every rank must call it equally often."""
    ranks: int
    """The world size."""
    number: int
    """The batch index within the epoch."""
    progress: float | None
    """The fraction of the run completed before this batch, or `None` if the run's length is unlimited."""
    indices: Tensor | None
    """The data set index of each example if the method sets `needs_indices`. Shape (batch_size,), on the CPU."""
    scratch: dict[str, Any]
    """Per-rank values that persist until the end of the epoch and are never saved."""
    displacement: WeightPerturbation
    """Applies weight perturbations that are undone after this step's backward pass."""
    precision: Callable[[], AbstractContextManager[None]]
    """Returns the Trainer's autocast context."""
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    """Functions to call after `perturb`. Put collectives here: pass counts in `perturb` may differ between ranks."""
    twins: AuxiliaryLayers = field(default_factory=AuxiliaryLayers)
    """Inside `twins.activate()`, the method's `twinned_layers` use their auxiliary tensors."""

    @property
    def ball(self) -> NormBallRegion:
        """`batch.region`, for a method that has called `Setup.require_ball`."""
        region = self.batch.region
        if not isinstance(region, NormBallRegion):
            raise ValueError(f"The method needs a norm ball, got threat={type(self.batch.threat).__name__}.")
        return region

    def maximize(self, loss: Loss, reference: Any, start: Tensor | None = None) -> Tensor:
        """Return the adversarial examples that maximize `loss(logits, reference)`, with the model in eval mode."""
        return self.search.maximize(self.batch, self.attack, loss, reference, self.generator, start)

    def worst_case(self, start: Tensor | None = None) -> Tensor:
        """Return the adversarial examples that maximize the task's loss, such as the cross-entropy."""
        return self.maximize(self.batch.head.loss, self.batch.y, start)

    def using(self, attack: Attack) -> Step:
        """Return a copy of this step with another attack."""
        return replace(self, attack=attack.for_training())

    def within(self, share: float | Tensor) -> Step:
        """Return a copy of this step with the radius multiplied by `share`, a scalar or of shape (batch_size,)."""
        ball = self.ball
        if isinstance(share, Tensor):
            share = share.to(ball.radius).view(-1, *[1] * (ball.center.ndim - 1))
        return replace(self, batch=self.batch.with_options(region=replace(ball, radius=ball.radius * share)))

    def correct(self, point: Tensor | None = None) -> Tensor:
        """Return whether each example is classified correctly at `point` (default: the clean input), in eval mode."""
        return self.batch.head.is_correct(self.batch.eval_logits(point), self.batch.y)

    def near_input(self) -> Tensor | None:
        """Return the input plus Gaussian noise of standard deviation 0.001, or `None` without a norm ball."""
        region = self.batch.region
        if not isinstance(region, NormBallRegion):
            return None
        # The noise grows where rounding to the model's input dtype would remove it.
        std = (region.center.abs() * torch.finfo(self.batch.input_dtype).eps * 4).clamp_min(_START_NOISE_STD)
        return region.center + std * region.noise(self.generator, normal=True)

    def require_classification(self, method: object) -> None:
        """Raise a `ValueError` for dense labels and regression. The task is unknown before the first batch."""
        if not self.batch.head.is_classification:
            raise ValueError(
                f"{type(method).__name__} needs a classification task with one prediction per example, got "
                f"task={self.batch.head.name!r}. Use Madry(), Fast(), TRADES(), SMART() or FreeLB(). For a step with a "
                "custom loss (task='step'), replay=False attacks the cross-entropy of forward() instead."
            )
