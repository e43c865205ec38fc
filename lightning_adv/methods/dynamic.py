"""Dynamic adversarial training (Wang et al., 2019)."""

from dataclasses import dataclass, replace

from torch import Tensor

from lightning_adv.attacks import PGD
from lightning_adv.methods.base import Method
from lightning_adv.methods.formulas import compute_ramp, validate_fraction
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step
from lightning_adv.utils.validation import validate_non_negative


@dataclass(frozen=True)
class DynamicAT(Method):
    """Stops PGD on an example once its first-order stationary condition (FOSC) is below a decreasing tolerance.

    Args:
        tolerance: The initial tolerance, in units of the loss. It decreases linearly to 0.
        end: The fraction of the run at which the tolerance reaches 0.
    """

    tolerance: float | str = 0.5
    end: float | str = 5 / 6

    def __post_init__(self) -> None:
        self._validate_fields(validate_non_negative, "tolerance")
        self._validate_fields(validate_fraction, "end")

    def check(self, setup: Setup) -> None:
        setup.require_pgd(self)
        setup.require_end(self)

    def perturb(self, step: Step) -> Tensor:
        assert isinstance(step.attack, PGD)
        tolerance = float(self.tolerance) * (1 - compute_ramp(step.progress, 0, float(self.end)))
        return step.using(replace(step.attack, tolerance=tolerance)).worst_case()
