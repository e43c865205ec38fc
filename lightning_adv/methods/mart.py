"""Misclassification-aware adversarial training (Wang et al., 2020)."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from lightning_adv.methods.base import Method
from lightning_adv.methods.formulas import average_labeled, compute_class_probabilities
from lightning_adv.methods.step import Step
from lightning_adv.utils.validation import validate_non_negative

# The authors' constant, which keeps log(1 - p) finite at p = 1.
_STABILIZED_ONE = 1.0001


@dataclass(frozen=True)
class MART(Method):
    """Trains on adversarial examples, and adds a margin term and a KL term that emphasizes misclassified examples.

    The added term is the mean of `beta * KL(clean || adversarial) * (1 - p_true) - log(1 - p_wrong)`. `p_true` is the
    true class's probability on the clean input, and `p_wrong` the largest wrong-class probability on the adversarial
    example. The attack starts from small Gaussian noise, regardless of its `random_start`.

    Args:
        beta: The weight of the KL term.
    """

    beta: float | str = 5.0

    adds_loss: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._validate_fields(validate_non_negative, "beta")

    def perturb(self, step: Step) -> Tensor:
        step.require_classification(self)
        return step.worst_case(step.near_input())

    def extra_loss(self, step: Step, point: Tensor, logits: Tensor) -> Tensor:
        batch = step.batch
        task = batch.head
        clean_logits = batch.logits(batch.x.clone())
        _, wrong_probability = compute_class_probabilities(task, logits, batch.y)
        true_probability, _ = compute_class_probabilities(task, clean_logits, batch.y)
        divergence_term = float(self.beta) * task.divergence(logits, clean_logits) * (1 - true_probability)
        return average_labeled(task, divergence_term - (_STABILIZED_ONE - wrong_probability).log(), batch.y)
