"""The types of per-example maximization."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from lightning_adv.threats import Region
from lightning_adv.utils.config import Configurable


class Score(NamedTuple):
    """An objective's value together with attack success. A successful point is preferred whatever its value.

    Attributes:
        value: The value to maximize. Shape: (batch_size,).
        success: Whether the attack has succeeded at this point. Shape: (batch_size,).
    """

    value: Tensor
    success: Tensor | None = None


Objective = Callable[[Tensor], Tensor | Score]
"""Maps a perturbed batch to one value per example. Examples must be independent of each other.

If `objective[rows]` returns the objective of a subset of the examples, finished examples are dropped from the batch.
"""


class Maximum(NamedTuple):
    """The result of a maximization, detached from the autograd graph.

    Attributes:
        point: Each example's maximizer, in the shape of the batch.
        score: The objective at `point`, or `None` if the algorithm did not need to evaluate it.
    """

    point: Tensor
    score: Score | None


@dataclass(frozen=True, kw_only=True)
class Maximizer(Configurable, ABC):
    """An algorithm that maximizes a per-example objective over a region. Instances hold settings only."""

    stays_inside: ClassVar[bool] = True
    """Whether every iterate lies in the region, and not only the result."""
    needs_gradient: ClassVar[bool] = True
    """Whether the algorithm uses the objective's gradient."""

    @abstractmethod
    def maximize(
        self,
        objective: Objective,
        region: Region,
        generator: torch.Generator | None = None,
        start: Tensor | None = None,
    ) -> Maximum:
        """Search `region` for each example's point with the largest `objective`.

        Args:
            objective: The function to maximize.
            region: The feasible set, from `threat.around(x)`.
            generator: The source of random starts, on the batch's device. The global generator is never advanced.
            start: The initial point of the first run, in the shape of the batch. It is projected onto `region`.
        """

    def objective_for(self, asked: Any) -> Any:
        """Return the name of the objective that is maximized on a classifier when `asked` is requested."""
        return asked

    def shortened(self, steps: int) -> Self:
        """Return a single run of at most `steps` steps, which is used to validate a backend."""
        return self
