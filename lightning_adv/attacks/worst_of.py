"""The worst case among random samples."""

from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import torch
from torch import Tensor

from lightning_adv.attacks.base import Attack
from lightning_adv.maximization.base import Maximum, Objective
from lightning_adv.maximization.objective import compute_score, select_better
from lightning_adv.threats import Region
from lightning_adv.utils.rng import create_default_generator
from lightning_adv.utils.validation import validate_int


@dataclass(frozen=True, kw_only=True)
class WorstOf(Attack):
    """Samples allowed points and keeps each example's worst (Engstrom et al., 2019). It applies to every threat.

    Args:
        tries: The number of samples. With 1 the model is not evaluated, which in training is plain data augmentation.
            Robust accuracy still requires a correct clean prediction, so it is below the mean accuracy on the samples,
            which `evaluate_corruptions` measures.

    Examples:
        >>> from lightning_adv import Linf
        >>> WorstOf(tries=200).maximize(lambda x: x[:, 0], Linf(0.5).around(torch.zeros(1, 1))).point.item() > 0.4
        True
    """

    tries: int = 10

    needs_gradient: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._set_fields(tries=validate_int(self.tries, "tries", 1))

    def maximize(
        self,
        objective: Objective,
        region: Region,
        generator: torch.Generator | None = None,
        start: Tensor | None = None,
    ) -> Maximum:
        generator = generator or create_default_generator(region.center)
        best: Maximum | None = None
        with torch.inference_mode(False), torch.no_grad():
            for member, sample_index in product(region.members, range(self.tries)):
                if sample_index == 0 and start is not None and hasattr(member, "project"):
                    point = member.as_input(member.project(start.to(member.center)))
                else:
                    point = member.as_input(member.sample(generator))
                if self.tries == 1 and member is region:
                    return Maximum(point, None)
                best = select_better(best, point, compute_score(objective, point))
        assert best is not None
        return best
