"""The smoothness-inducing adversarial regularizer of SMART (Jiang et al., 2020)."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from lightning_adv.methods.base import Method
from lightning_adv.methods.formulas import maximize_divergence
from lightning_adv.methods.step import Step
from lightning_adv.utils.validation import validate_non_negative


@dataclass(frozen=True)
class SMART(Method):
    """Trains on the clean batch, and adds the symmetric KL divergence between clean and adversarial outputs.

    The added term is `weight * (KL(clean || adversarial) + KL(adversarial || clean))`, each with its first argument
    detached. For regression it has the gradient of the mean squared difference between the outputs. Neither the term
    nor the attack uses labels, so examples whose label is `ignore_index` are regularized too.

    The attack maximizes KL(clean || adversarial) from small Gaussian noise. The authors use `attack=PGD(steps=1)`.

    Args:
        weight: The weight of the regularizer.
    """

    weight: float | str = 1.0

    replaces_input: ClassVar[bool] = False
    adds_loss: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._validate_fields(validate_non_negative, "weight")

    def perturb(self, step: Step) -> Tensor:
        return maximize_divergence(step)

    def extra_loss(self, step: Step, point: Tensor, logits: Tensor) -> Tensor:
        divergence = step.batch.head.divergence
        adversarial_logits = step.batch.logits(point.clone())
        symmetric = divergence(adversarial_logits, logits.detach()) + divergence(logits, adversarial_logits.detach())
        return float(self.weight) * symmetric.mean()
