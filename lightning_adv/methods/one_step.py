"""Adversarial training with one gradient step from a random start."""

from dataclasses import dataclass

from torch import Tensor

from lightning_adv.attacks import PGD
from lightning_adv.methods.base import Method
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step
from lightning_adv.utils.validation import validate_non_negative


@dataclass(frozen=True)
class RandomFGSM(Method):
    """FGSM with a uniform random start (FGSM-RS; Wong et al., 2020). It has no guard against catastrophic overfitting.

    Args:
        relative_step_size: The step size, relative to the radius.
    """

    relative_step_size: float | str = 1.25

    def __post_init__(self) -> None:
        self._validate_fields(validate_non_negative, "relative_step_size")

    def check(self, setup: Setup) -> None:
        setup.require_no_attack(self)

    def perturb(self, step: Step) -> Tensor:
        return step.using(PGD(steps=1, relative_step_size=float(self.relative_step_size))).worst_case()


@dataclass(frozen=True)
class NFGSM(Method):
    """N-FGSM (de Jorge et al., 2022): FGSM from strong noise without projection, so perturbations exceed the radius.

    Args:
        noise: The radius of the noise, relative to the threat model's radius.
        relative_step_size: The step size, in the same unit.
    """

    noise: float | str = 2.0
    relative_step_size: float | str = 1.0

    def __post_init__(self) -> None:
        self._validate_fields(validate_non_negative, "noise", "relative_step_size")

    def check(self, setup: Setup) -> None:
        setup.require_no_attack(self)

    def perturb(self, step: Step) -> Tensor:
        step_size = float(self.relative_step_size)
        # Projection onto a ball that contains both the noise and the step only enforces the input bounds.
        outer_radius = float(self.noise) + step_size
        attack = PGD(steps=1, relative_step_size=step_size / outer_radius if step_size else 0.0)
        start = step.within(float(self.noise)).ball.sample(step.generator)
        return step.within(outer_radius).using(attack).worst_case(start)
