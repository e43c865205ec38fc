"""The update rules that the attack loop runs."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from lightning_adv.maximization.base import Score
from lightning_adv.threats import NormBallRegion, Region


class Stepper(ABC):
    """The state of one run of an update rule. Every tensor attribute has one row per example.

    Attributes:
        region: The feasible set.
        point: The iterate to evaluate next, in the shape of the batch.
    """

    def __init__(self, region: Region, point: Tensor) -> None:
        self.region = region
        self.point = point

    @abstractmethod
    def step(self, step_index: int, score: Score, gradient: Any) -> None:
        """Update `point`, given the objective's score and gradient at it."""

    def needs_gradient(self, step_index: int) -> bool:
        """Return whether `step` receives a gradient at `step_index`. Otherwise it receives `None`."""
        return True

    def check_convergence(self, step_index: int, gradient: Any) -> Tensor | None:
        """Return the mask of examples that stop at `point`, or `None` if the rule never stops early."""
        return None

    def select_rows(self, rows: Tensor) -> None:
        """Continue with the examples at the indices `rows`."""
        for name, value in vars(self).items():
            if isinstance(value, Tensor | Region):
                vars(self)[name] = value[rows]


class ProjectedStepper(Stepper):
    """Projected gradient ascent with a step size schedule, which a backend can fuse with the model's passes.

    The fused step calls neither `step` nor `check_convergence`, so it is used only if a subclass overrides neither.
    """

    region: NormBallRegion

    @abstractmethod
    def get_step_size(self, step_index: int) -> Tensor:
        """Return the step size in the units of the radius, as a tensor that broadcasts over the batch."""

    def step(self, step_index: int, score: Score, gradient: Tensor) -> None:
        self.point = take_projected_step(self.region, self.point, gradient, self.get_step_size(step_index))

    @classmethod
    def is_fusible(cls) -> bool:
        """Return whether the update is exactly `take_projected_step`."""
        return cls.step is ProjectedStepper.step and cls.check_convergence is Stepper.check_convergence


def take_projected_step(region: NormBallRegion, point: Tensor, gradient: Tensor, step_size: Tensor) -> Tensor:
    """Move `point` by `step_size` in the norm's steepest ascent direction, and project the result onto `region`."""
    return region.project(torch.addcmul(point, region.direction(gradient), step_size))
