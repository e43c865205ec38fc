"""Free large-batch adversarial training (Zhu et al., 2020)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lightning_adv.attacks import PGD
from lightning_adv.methods.base import Method
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step
from lightning_adv.threats.scaled_norm import ScaledNorm
from lightning_adv.utils.validation import validate_int, validate_non_negative


@dataclass(frozen=True)
class FreeLB(Method):
    """Minimizes the mean loss over all iterates of a short PGD run, usually on token embeddings under `L2`.

    `training_step` receives the last iterate and should return the mean loss, since the added term replaces all but
    `1 / steps` of it. The gradient is the authors', but all iterates share one backward pass, as DDP and loss scaling
    require. The cost is therefore `steps - 1` attack steps plus `steps` training passes, in time and activation memory.

    Args:
        steps: The number of iterates, including the random start.
        relative_step_size: The step size, relative to the radius.
        noise: The largest norm of the uniform random start, relative to the radius. Tokens that a batch's
            `attention_mask` excludes get no noise.
    """

    steps: int = 3
    relative_step_size: float | str = 0.5
    noise: float | str = 1.0

    adds_loss: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_int(self.steps, "steps", 2)
        self._validate_fields(validate_non_negative, "relative_step_size", "noise")

    def check(self, setup: Setup) -> None:
        super().check(setup)
        setup.require_no_attack(self)

    def perturb(self, step: Step) -> Tensor:
        ascent = step.using(PGD(steps=1, relative_step_size=float(self.relative_step_size)))
        iterates = [self._sample_start(step)]
        for _ in range(self.steps - 1):
            iterates.append(ascent.worst_case(iterates[-1]))
        step.scratch["freelb"] = iterates[:-1]
        return iterates[-1]

    def extra_loss(self, step: Step, point: Tensor, logits: Tensor) -> Tensor:
        batch = step.batch
        all_logits = [logits, *(batch.logits(iterate.clone()) for iterate in step.scratch["freelb"])]
        losses = torch.stack([batch.head.mean_loss(iterate_logits, batch.y) for iterate_logits in all_logits])
        return losses.mean() - losses[0]

    def _sample_start(self, step: Step) -> Tensor:
        ball = step.ball
        norm = ScaledNorm(ball)
        mask = torch.ones_like(ball.center)
        attention_mask = step.batch.batch.get("attention_mask") if isinstance(step.batch.batch, Mapping) else None
        if isinstance(attention_mask, Tensor) and attention_mask.shape == mask.shape[:-1]:
            mask *= attention_mask[..., None].to(mask)
        mask_norms = norm.broadcast(mask.reshape(len(mask), -1).sum(1).clamp_min(1) ** (1 / ball.order))
        delta = (2 * ball.noise(step.generator) - 1) * mask * norm.max_delta * float(self.noise) / mask_norms
        return ball.as_input(ball.project(ball.center + delta))
