"""The base class of attacks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_adv.backends.base import BackendName, Precision
from lightning_adv.maximization.base import Maximizer
from lightning_adv.runner.perturb import perturb
from lightning_adv.tasks.base import TaskName
from lightning_adv.tasks.objectives import ObjectiveName
from lightning_adv.threats import Region, Threat


@dataclass(frozen=True, kw_only=True)
class Attack(Maximizer):
    """An algorithm that maximizes an objective over a threat model. Instances hold settings only."""

    region_types: ClassVar[tuple[type[Region], ...]] = (Region,)
    """The regions that the attack can search."""

    _default_name = "PGD"

    def for_training(self) -> Attack:
        """Return this attack with the training defaults for the settings that were left unset."""
        return self

    def validate_threat(self, threat: Threat) -> None:
        """Raise a `ValueError` unless this attack can search every member of `threat`."""
        for member in threat.members:
            if not issubclass(member.region_type, self.region_types):
                raise ValueError(
                    f"{type(self).__name__} cannot attack {type(member).__name__}. "
                    f"Use {member.training_attack['name']}(), which is that threat's default attack."
                )

    def get_member_regions(self, region: Region) -> tuple[Any, ...]:
        """Return `region.members`. Raises a `ValueError` unless this attack can search all of them."""
        members = region.members
        for member in members:
            if not isinstance(member, self.region_types):
                expected = " or ".join(region_type.__name__ for region_type in self.region_types)
                raise ValueError(
                    f"{type(self).__name__} requires a {expected}, not a {type(member).__name__}. "
                    "WorstOf() applies to every threat."
                )
        return members

    def perturb(
        self,
        model: Callable[[Tensor], Any],
        x: Tensor,
        y: Tensor,
        threat: Threat,
        *,
        objective: ObjectiveName = "ce",
        targeted: bool = False,
        embedding: str | None = None,
        task: TaskName | None = None,
        ignore_index: int | None = None,
        precision: Precision = "auto",
        backend: BackendName = "auto",
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return adversarial examples with the shape and dtype of `x`. The model runs in eval mode and is not modified.

        Args:
            model: Maps a batch of inputs to logits.
            x: The inputs. Shape: (batch_size, ...).
            y: Their labels or, with `targeted`, the target labels.
            threat: The threat model.
            objective: `"ce"` for cross-entropy, `"margin"` for Carlini and Wagner's margin, or `"dlr"`.
            targeted: Whether to make the model predict `y` instead of anything but `y`.
            embedding: For token ids, the name of the layer whose output is perturbed. The result is then that output.
            task: The meaning of the logits, if the shapes do not determine it.
            ignore_index: A label that is excluded from the loss, in addition to -100.
            precision: `"full"` keeps the attack in the model's own precision.
            backend: `"auto"`, `"eager"` or `"compile"`: how the model is executed during the attack.
            generator: The source of random starts. By default they are derived from `torch.manual_seed` and the batch,
                so the same call returns the same result. Use `restarts=` for several starts.

        Examples:
            >>> from lightning_adv import PGD, Linf
            >>> x, y = torch.rand(8, 4), torch.randint(3, (8,))
            >>> x_adv = PGD(steps=10).perturb(torch.nn.Linear(4, 3), x, y, Linf(0.1))
            >>> round((x_adv - x).abs().max().item(), 6)
            0.1
        """
        self.validate_threat(threat)
        return perturb(
            self,
            model,
            x,
            y,
            threat,
            objective=objective,
            targeted=targeted,
            embedding=embedding,
            task=task,
            ignore_index=ignore_index,
            precision=precision,
            backend=backend,
            generator=generator,
        )
