"""A loss on a model's logits as the objective of an attack."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self

from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.backends.base import Backend
from lightning_adv.backends.eager import EAGER
from lightning_adv.backends.loss_scaling import forward_with_loss_scaling, needs_loss_scaling
from lightning_adv.maximization.base import Objective, Score
from lightning_adv.maximization.loop import FusedStep
from lightning_adv.tasks.objectives import Loss
from lightning_adv.threats import NormBallRegion
from lightning_adv.utils import batches


class SuccessCriterion(Protocol):
    """Decides attack success for the examples of a batch."""

    def check_success(self, point: Tensor, logits: Tensor) -> Tensor:
        """Return the mask of examples on which the attack has succeeded at `point`."""

    def __getitem__(self, rows: slice | Tensor) -> Self: ...


@dataclass
class AttackObjective:
    """`loss(logits, reference)` as a function of the perturbed input.

    Attributes:
        bound: The batch.
        loss: Maps the logits and `reference` to one value per example, or to a `Score`.
        reference: A tensor with one row per example, such as the labels, or a tuple of such tensors.
        backend: Computes the logits.
        criterion: Decides success, unless `loss` returns a `Score`.
    """

    bound: BoundBatch
    loss: Loss
    reference: Any
    backend: Backend = EAGER
    criterion: SuccessCriterion | None = None

    def __call__(self, point: Tensor) -> Tensor | Score:
        if point.requires_grad and self._needs_loss_scaling:
            logits = forward_with_loss_scaling(partial(self.backend.compute_logits, self.bound), point)
        else:
            logits = self.backend.compute_logits(self.bound, point)
        return self._add_success(self.loss(logits, self.reference), point, logits)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        reference = batches.map_tensors(self.reference, lambda tensor: tensor[rows])
        criterion = None if self.criterion is None else self.criterion[rows]
        return replace(self, bound=self.bound[rows], reference=reference, criterion=criterion)

    def as_objective(self) -> Objective:
        """Return this objective, without row selection if the model needs its whole batch."""
        return self if self.bound.info.supports_any_batch_size else self.__call__

    def fuse_step(self, region: NormBallRegion) -> FusedStep | None:
        """Return the backend's compiled step of projected ascent in `region`, if it has one."""
        compiled_step = self.backend.compile_step(self.bound, self.loss, self.reference, region)
        if compiled_step is None:
            return None

        def run_step(point: Tensor, step_size: Tensor) -> tuple[Score, Tensor] | None:
            if (outputs := compiled_step(point, step_size)) is None:
                return None
            logits, output, next_point = outputs
            return self._add_success(output, region.as_input(point), logits), next_point

        return run_step

    @cached_property
    def _needs_loss_scaling(self) -> bool:
        return needs_loss_scaling(self.bound)

    def _add_success(self, output: Tensor | Score, point: Tensor, logits: Tensor) -> Score:
        if isinstance(output, Score):
            return output
        return Score(output, None if self.criterion is None else self.criterion.check_success(point, logits.detach()))
