"""The base class of attacks that run in the attack loop."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lightning_adv.attacks.base import Attack
from lightning_adv.maximization.base import Maximum, Objective
from lightning_adv.maximization.loop import run_attack_loop
from lightning_adv.maximization.objective import select_better
from lightning_adv.maximization.stepper import Stepper
from lightning_adv.threats import NormBallRegion, Region
from lightning_adv.utils.rng import create_default_generator
from lightning_adv.utils.validation import validate_int

GeneratorFactory = Callable[[], torch.Generator]
"""Returns the attack's generator. Creating the default one reads from the device, so it is created on first use."""


@dataclass(frozen=True, kw_only=True)
class IterativeAttack(Attack):
    """An attack that updates one point per example in each step. A subclass implements `create_stepper`.

    Args:
        steps: The number of steps in each run.
        restarts: The number of runs. The best result is kept.
        stop_at_win: Whether an example stops at its first successful iterate and leaves the batch.
        draws: For a randomized model, the number of EOT samples that each value and gradient is averaged over (Athalye
            et al., 2018).
    """

    steps: int
    restarts: int = 1
    stop_at_win: bool = False
    draws: int = 1

    region_types: ClassVar[tuple[type[Region], ...]] = (NormBallRegion,)
    passes_per_step: ClassVar[int] = 1
    """The number of calls of `Stepper.step` that make up one of `steps`."""

    def __post_init__(self) -> None:
        for name, minimum in (("steps", 0), ("restarts", 1), ("draws", 1)):
            self._set_fields(**{name: validate_int(getattr(self, name), name, minimum)})

    @abstractmethod
    def create_stepper(
        self, region: Any, get_generator: GeneratorFactory, run_index: int, start: Tensor | None
    ) -> Stepper:
        """Return the stepper of one run in `region`, one of `region_types`. `start` is an allowed point or `None`."""

    @property
    def _keeps_best(self) -> bool:
        return True

    def shortened(self, steps: int) -> Self:
        # Without early stopping, since the step at which an example succeeds does not measure the attack's strength.
        return replace(self, steps=min(self.steps, steps), restarts=1, stop_at_win=False)

    def maximize(
        self,
        objective: Objective,
        region: Region,
        generator: torch.Generator | None = None,
        start: Tensor | None = None,
    ) -> Maximum:
        def get_generator() -> torch.Generator:
            nonlocal generator
            generator = generator or create_default_generator(region.center)
            return generator

        runs = list(product(self.get_member_regions(region), range(self.restarts)))
        best: Maximum | None = None
        with torch.inference_mode(False), torch.no_grad():
            for member, run_index in runs:
                point = None if run_index or start is None else member.project(start.detach().to(member.center.dtype))
                result = run_attack_loop(
                    objective,
                    self.create_stepper(member, get_generator, run_index, point),
                    self.steps * self.passes_per_step,
                    draws=self.draws,
                    keep_best=self._keeps_best,
                    scores_last=len(runs) > 1,
                    stop_at_win=self.stop_at_win,
                    won=best.score.success if self.stop_at_win and best and best.score else None,
                )
                best = result if result.score is None else select_better(best, result.point, result.score)
        assert best is not None
        return best
