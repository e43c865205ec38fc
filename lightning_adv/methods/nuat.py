"""Nuclear-norm adversarial training (Sriramanan et al., 2021)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lightning_adv.attacks import PGD
from lightning_adv.methods.base import Method
from lightning_adv.methods.formulas import compute_ramp
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step
from lightning_adv.utils.validation import validate_non_negative


@dataclass(frozen=True)
class NuAT(Method):
    """Trains on the clean batch, and adds the nuclear norm of the change in logits under a one-step attack.

    The added term is `w * nuclear_norm(adversarial_logits - clean_logits) / batch_size` over each rank's batch, where
    `w` rises linearly from 0 to `weight` over the run. The attack takes one step of the full radius from random signs.
    It maximizes the cross-entropy, plus the added term on every second batch.

    Args:
        weight: The final weight of the nuclear norm.
        noise: The norm of the random start, relative to the radius.
    """

    weight: float | str = 4.0
    noise: float | str = 0.5

    replaces_input: ClassVar[bool] = False
    adds_loss: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._validate_fields(validate_non_negative, "weight", "noise")

    def check(self, setup: Setup) -> None:
        super().check(setup)
        setup.require_no_attack(self)
        setup.require_end(self)

    def perturb(self, step: Step) -> Tensor:
        step.require_classification(self)
        batch = step.batch
        ball = step.ball
        direction = ball.direction((ball.noise(step.generator) - 0.5).sign())
        start = ball.as_input(ball.project(ball.center + float(self.noise) * ball.radius * direction))
        step = step.using(PGD(steps=1, relative_step_size=1.0))
        if step.number % 2 == 0:
            return step.worst_case(start)
        # An attack's objective must be per example. The nuclear norm's linearization at `start` is, and it has the same
        # gradient there.
        difference = (batch.eval_logits(start) - batch.eval_logits()).nan_to_num(0, 0, 0)
        left, _, right = torch.linalg.svd(difference, full_matrices=False)

        def compute_loss(logits: Tensor, reference: tuple[Tensor, Tensor]) -> Tensor:
            y, norm_gradient = reference
            return batch.head.loss(logits, y) + (norm_gradient * logits).sum(1)

        return step.maximize(compute_loss, (batch.y, self._get_weight(step) * left @ right), start)

    def extra_loss(self, step: Step, point: Tensor, logits: Tensor) -> Tensor:
        # The SVD raises on non-finite values, which are routine while a float16 loss scale adapts.
        difference = (step.batch.logits(point.clone()) - logits).nan_to_num(0, 0, 0)
        return self._get_weight(step) * torch.linalg.matrix_norm(difference, "nuc") / len(logits)

    def _get_weight(self, step: Step) -> float:
        return float(self.weight) * compute_ramp(step.progress, 0, 1)
