"""Projected gradient ascent."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from lightning_adv.attacks.iterative import GeneratorFactory, IterativeAttack
from lightning_adv.attacks.patch import PatchPGDStepper
from lightning_adv.attacks.sparse import SparsePGDStepper
from lightning_adv.maximization.base import Score
from lightning_adv.maximization.stepper import ProjectedStepper, Stepper
from lightning_adv.threats import NormBallRegion, Region
from lightning_adv.threats.patch import PatchRegion
from lightning_adv.threats.region import compute_row_norms, flatten_rows
from lightning_adv.threats.scaled_norm import ScaledNorm
from lightning_adv.threats.sparse import SparseRegion
from lightning_adv.utils.config import OMIT_DEFAULT
from lightning_adv.utils.validation import validate_non_negative

# The square of a longer step, summed over an example, can overflow float32.
_MAX_STEP_SIZE = 1e15


@dataclass(frozen=True, kw_only=True)
class PGD(IterativeAttack):
    """Projected gradient descent (Madry et al., 2018). See `IterativeAttack` for `stop_at_win` and `draws`.

    Under `L0` and `PatchThreat` it also selects the pixels or the location from the gradient, and the width of `bounds`
    takes the role of the radius in the step size.

    Args:
        steps: The number of gradient steps in each run.
        step_size: A constant step size, in the units of the radius.
        relative_step_size: A constant step size, as a fraction of the radius. Without either, the step size decays from
            twice the radius toward 0, which is a stronger attack. Training uses Madry's `2.5 / steps`.
        random_start: Whether the first run starts at a random allowed point instead of the input.
        restarts: The number of runs. All but the first start at random, and the best result is kept.
        keep_best: Whether to return each example's best iterate instead of its last. The default is the best, except in
            training, which takes the last as Madry et al. do and saves a forward pass.
        tolerance: After its first step, an example stops once the linearized objective can increase by at most this
            much within the radius. This is the first-order stationary condition of Wang et al. (2019).
        momentum: The decay of a running sum of L1-normalized gradients that replaces the gradient. With 1 this is
            MI-FGSM (Dong et al., 2018), whose adversarial examples transfer better to other models.

    Examples:
        >>> import torch
        >>> from lightning_adv import Linf
        >>> PGD(steps=5).maximize(lambda x: x[:, 0] - x[:, 1], Linf(0.25).around(torch.full((1, 2), 0.5))).point
        tensor([[0.7500, 0.2500]])
    """

    steps: int = 10
    step_size: float | str | None = None
    relative_step_size: float | None = None
    random_start: bool = True
    keep_best: bool | None = None
    tolerance: float | None = None
    momentum: float = field(default=0.0, metadata=OMIT_DEFAULT)

    region_types: ClassVar[tuple[type[Region], ...]] = (NormBallRegion, SparseRegion)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_size is not None and self.relative_step_size is not None:
            raise ValueError(
                f"Pass step_size={self.step_size} or relative_step_size={self.relative_step_size}, not both."
            )
        for name in ("step_size", "relative_step_size", "tolerance", "momentum"):
            if getattr(self, name) is not None:
                self._set_fields(**{name: validate_non_negative(getattr(self, name), name)})
        for name, maximum in (("step_size", _MAX_STEP_SIZE), ("relative_step_size", _MAX_STEP_SIZE), ("momentum", 1)):
            if (getattr(self, name) or 0) > maximum:
                raise ValueError(f"{name} must be at most {maximum:g}, not {getattr(self, name)}.")

    def create_stepper(
        self, region: Any, get_generator: GeneratorFactory, run_index: int, start: Tensor | None
    ) -> Stepper:
        if start is None:
            start = region.sample(get_generator()) if run_index or self.random_start else region.center.clone()
        if isinstance(region, SparseRegion):
            if self.tolerance is not None:
                raise ValueError(f"tolerance={self.tolerance} requires a norm ball, not a {type(region).__name__}.")
            if isinstance(region, PatchRegion):
                return PatchPGDStepper(self, region, start)
            return SparsePGDStepper(self, region, start)
        if self.momentum or self.tolerance is not None:
            return ExtendedPGDStepper(self, region, start)
        return PGDStepper(self, region, start)

    @property
    def _keeps_best(self) -> bool:
        return self.keep_best is not False

    def for_training(self) -> PGD:
        fraction = self.relative_step_size
        if fraction is None and self.step_size is None:
            fraction = self._get_training_step_fraction()
        return replace(self, relative_step_size=fraction, keep_best=bool(self.keep_best))

    def get_step_fraction(self, step_index: int) -> float:
        """Return the step size as a fraction of the radius. It applies unless `step_size` is set."""
        return 2 * (1 - step_index / self.steps) ** 2 if self.relative_step_size is None else self.relative_step_size

    def get_step_size(self, region: NormBallRegion, step_index: int) -> Tensor:
        """Return the step size in the units of the radius, as a tensor that broadcasts over the batch."""
        if self.step_size is not None:
            return region.radius.new_full((), float(self.step_size))
        return region.radius * self.get_step_fraction(step_index)

    def _get_training_step_fraction(self) -> float:
        return 2.5 / max(self.steps, 1)


@dataclass(frozen=True, kw_only=True)
class FGSM(PGD):
    """One step of the whole radius from the input (Goodfellow et al., 2015).

    `perturb` returns that step without evaluating it, as in the paper, unless `keep_best=True`.
    """

    steps: int = 1
    random_start: bool = False

    def perturb(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return adversarial examples after one forward and one backward pass. See `Attack.perturb`."""
        return PGD.perturb(self._single_pass_attack, *args, **kwargs)

    @cached_property
    def _single_pass_attack(self) -> FGSM:
        return replace(self, keep_best=False) if self.keep_best is None and self.steps == 1 else self

    def get_step_fraction(self, step_index: int) -> float:
        return 1.0 if self.relative_step_size is None else self.relative_step_size

    def _get_training_step_fraction(self) -> float:
        return 1.0


class PGDStepper(ProjectedStepper):
    """Plain PGD, which a backend can fuse with the model's passes."""

    region: NormBallRegion

    def __init__(self, attack: PGD, region: NormBallRegion, point: Tensor) -> None:
        super().__init__(region, point)
        self.attack = attack

    def get_step_size(self, step_index: int) -> Tensor:
        return self.attack.get_step_size(self.region, step_index)


class ExtendedPGDStepper(PGDStepper):
    """PGD with `momentum` or `tolerance`."""

    velocity: Tensor | float = 0.0

    def step(self, step_index: int, score: Score, gradient: Tensor) -> None:
        if self.attack.momentum:
            normalized = gradient / self.region.broadcast(compute_row_norms(gradient.nan_to_num(), 1))
            gradient = self.velocity = normalized.nan_to_num() + self.attack.momentum * self.velocity
        super().step(step_index, score, gradient)

    def check_convergence(self, step_index: int, gradient: Tensor) -> Tensor | None:
        if self.attack.tolerance is None or step_index == 0:
            return None
        norm = ScaledNorm(self.region)
        gradient = gradient.nan_to_num()
        dual_order = {1: math.inf, 2: 2, math.inf: 1}[norm.order]
        max_gain = norm.radius * compute_row_norms(gradient * norm.unit, dual_order)
        gain = flatten_rows(gradient * (self.point - self.region.center)).sum(1)
        return max_gain - gain <= self.attack.tolerance
