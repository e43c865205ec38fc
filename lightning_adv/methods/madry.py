"""PGD adversarial training (Madry et al., 2018)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_adv.methods.base import Method
from lightning_adv.methods.formulas import validate_fraction
from lightning_adv.methods.step import Step
from lightning_adv.tasks.objectives import ObjectiveName, validate_objective


@dataclass(frozen=True)
class Madry(Method):
    """Replaces the inputs of `training_step` with the adversarial examples that maximize the loss.

    Args:
        clean_fraction: The fraction of each batch, selected at random, that is not attacked.
        objective: The attack's objective: `"ce"` (the task's loss), `"margin"` or `"dlr"`.
    """

    clean_fraction: float | str = 0.0
    objective: ObjectiveName = "ce"

    def __post_init__(self) -> None:
        validate_objective(self.objective)
        self._validate_fields(validate_fraction, "clean_fraction")

    def perturb(self, step: Step) -> Tensor:
        batch = step.batch
        loss = batch.head.get_objective(self.objective, saturating=True)
        if not self.clean_fraction:
            return step.maximize(loss, batch.y)
        uniform = torch.rand(len(batch) + 1, generator=step.generator, device=batch.x.device)
        # Stochastic rounding makes the expected fraction exact for any batch size, including 1.
        clean_count = int(float(self.clean_fraction) * len(batch) + uniform[-1].item())
        rows = uniform[:-1].argsort()[clean_count:]
        if not len(rows):
            return batch.x
        return batch.x.index_copy(0, rows, replace(step, batch=batch[rows]).maximize(loss, batch.y[rows]))
