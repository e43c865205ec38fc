"""PGD for models that mask input features, as a threshold or a saturated unit on the input does."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_adv.attacks.iterative import GeneratorFactory
from lightning_adv.attacks.pgd import PGD, PGDStepper
from lightning_adv.maximization.base import Score
from lightning_adv.maximization.stepper import Stepper
from lightning_adv.threats import NormBallRegion


@dataclass(frozen=True, kw_only=True)
class _MaskedInputPGD(PGD):
    """Where a feature's gradient is zero, follows its last nonzero gradient or, without one, alternates directions.

    Plain PGD leaves such a feature where it started, although the threat model may reach values that unmask it.
    """

    def create_stepper(
        self, region: Any, get_generator: GeneratorFactory, run_index: int, start: Tensor | None
    ) -> Stepper:
        return _MaskedInputStepper(self, region, region.sample(get_generator()) if start is None else start)


class _MaskedInputStepper(PGDStepper):
    def __init__(self, attack: PGD, region: NormBallRegion, point: Tensor) -> None:
        super().__init__(attack, region, point)
        self.last_gradient = torch.zeros_like(point)

    def step(self, step_index: int, score: Score, gradient: Tensor) -> None:
        gradient = gradient.nan_to_num()
        self.last_gradient = torch.where(gradient == 0, self.last_gradient, gradient)
        probe = self.last_gradient.abs().flatten(1).mean(1).clamp_min(1e-30) * (-1) ** step_index
        super().step(
            step_index, score, torch.where(self.last_gradient == 0, self.region.broadcast(probe), self.last_gradient)
        )


def create_masked_input_pgd(steps: int) -> PGD:
    """Return the attack. Its class is private, so that it is not listed among the attacks that a config can name."""
    return _MaskedInputPGD(steps=steps, stop_at_win=True)
