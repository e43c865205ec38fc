"""Instance-adaptive adversarial training (Balaji et al., 2019)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lightning_adv.methods.base import Method
from lightning_adv.methods.formulas import is_warming_up, validate_fraction
from lightning_adv.methods.radii import load_radii, store_radii
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step
from lightning_adv.utils.validation import validate_non_negative


@dataclass(frozen=True)
class InstanceAdaptive(Method):
    """Keeps a radius for each example, which grows while the attack fails and shrinks while it succeeds.

    Each batch takes three attacks: two select the radius, and the third generates the adversarial example.

    Args:
        gamma: The proposed increase or decrease of a radius, relative to the threat model's radius.
        smoothing: The weight of the proposal in the radius's exponential moving average.
        warmup: The fraction of the run in which the radius is the threat model's, or 0 for a misclassified example.
            The moving average starts from these radii.
    """

    gamma: float | str = 1.9 / 8
    smoothing: float | str = 0.1
    warmup: float | str = 1 / 11

    needs_indices: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._validate_fields(validate_non_negative, "gamma")
        self._validate_fields(validate_fraction, "smoothing", "warmup")

    def check(self, setup: Setup) -> None:
        setup.require_ball(self)
        if self.warmup:
            setup.require_end(self)

    def perturb(self, step: Step) -> Tensor:
        step.require_classification(self)
        is_correct = step.correct()
        radii = is_correct if is_warming_up(step, self.warmup) else self._update_radii(step, is_correct)
        store_radii(step, radii)
        return step.within(radii).worst_case()

    def _update_radii(self, step: Step, is_correct: Tensor) -> Tensor:
        radii = load_radii(step, default=1.0)
        larger = radii + float(self.gamma)
        is_robust_at_larger = step.correct(step.within(larger).worst_case())
        is_robust = step.correct(step.within(radii).worst_case())
        proposal = torch.where(is_robust_at_larger, larger, torch.where(is_robust, radii, radii - float(self.gamma)))
        return radii.lerp(proposal.clamp_min(0) * is_correct, float(self.smoothing))
