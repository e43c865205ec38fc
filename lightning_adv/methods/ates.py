"""Adversarial training with early stopping of the attack (Sitawarin et al., 2020)."""

from dataclasses import dataclass, replace

from torch import Tensor

from lightning_adv.attacks import PGD
from lightning_adv.maximization.base import Score
from lightning_adv.methods.base import Method
from lightning_adv.methods.formulas import compute_class_probabilities, compute_ramp, validate_fraction
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step


@dataclass(frozen=True)
class ATES(Method):
    """Stops PGD on an example once a wrong class leads by a probability gap, which rises linearly from 0.

    Args:
        gap: The final gap. At 1, no example stops early.
        start: The fraction of the run at which the gap starts to rise.
        end: The fraction of the run at which it reaches `gap`.
    """

    gap: float | str = 0.4
    start: float | str = 0.3
    end: float | str = 0.7

    def __post_init__(self) -> None:
        self._validate_fields(validate_fraction, "gap", "start", "end")
        if float(self.start) > float(self.end):
            raise ValueError(f"start={self.start} must not exceed end={self.end}.")

    def check(self, setup: Setup) -> None:
        setup.require_pgd(self)
        if self.end:
            setup.require_end(self)

    def perturb(self, step: Step) -> Tensor:
        assert isinstance(step.attack, PGD)
        step.require_classification(self)
        task = step.batch.head
        gap = float(self.gap) * compute_ramp(step.progress, float(self.start), float(self.end))

        def compute_score(logits: Tensor, y: Tensor) -> Score:
            true_probability, wrong_probability = compute_class_probabilities(task, logits.detach(), y)
            return Score(task.loss(logits, y), wrong_probability - true_probability > gap)

        return step.using(replace(step.attack, stop_at_win=True)).maximize(compute_score, step.batch.y)
