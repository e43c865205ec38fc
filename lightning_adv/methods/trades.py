"""TRADES (Zhang et al., 2019)."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from lightning_adv.methods.base import Method
from lightning_adv.methods.formulas import maximize_divergence
from lightning_adv.methods.step import Step
from lightning_adv.utils.validation import validate_non_negative


@dataclass(frozen=True)
class TRADES(Method):
    """Trains on the clean batch, and adds `beta` times the mean worst-case KL(clean || adversarial).

    Gradients flow through both distributions. For regression, the mean squared difference replaces KL. The attack
    starts from small Gaussian noise, regardless of its `random_start`.

    Args:
        beta: The weight of the KL term.
    """

    beta: float | str = 6.0

    replaces_input: ClassVar[bool] = False
    adds_loss: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._validate_fields(validate_non_negative, "beta")

    def perturb(self, step: Step) -> Tensor:
        return maximize_divergence(step)

    def extra_loss(self, step: Step, point: Tensor, logits: Tensor) -> Tensor:
        return float(self.beta) * step.batch.head.divergence(step.batch.logits(point.clone()), logits).mean()
