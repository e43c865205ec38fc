"""The base class of recipes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from lightning_adv.evaluation.state import ChunkState, Stage
from lightning_adv.threats import Threat
from lightning_adv.utils.config import Configurable


@dataclass(frozen=True)
class Recipe(Configurable, ABC):
    """Selects the attacks of an evaluation. It holds only settings, reads the state, and never calls the model."""

    is_adaptive: ClassVar[bool] = True
    """Whether it adapts to gradient masking and randomness, and treats all ranks' examples as one set."""

    @abstractmethod
    def stages(self, pool: ChunkState) -> list[Stage]:
        """Return the stages for the chunk `pool`, in order. Each is an iterable of `AttackRound`s.

        A run can be saved between two stages, so the list must not depend on the chunk's progress: a stage that does
        is a generator. All ranks must yield the same number of rounds.
        """

    @property
    def needs_gradient(self) -> bool:
        """Whether a model without an input gradient is an error."""
        return False

    def validate_threat(self, threat: Threat) -> None:
        """Raise a `ValueError` if the recipe cannot search `threat`."""

    def describe(self) -> str:
        """Return a short description for the log and the report."""
        return format_call(self)


def format_call(settings: Any, *required_names: str) -> str:
    """Return the constructor call of a `Configurable`, without default arguments other than `required_names`."""
    arguments = settings.to_config()
    class_name = arguments.pop("name")
    for field in fields(settings):
        if field.name not in required_names and arguments.get(field.name) == field.default:
            arguments.pop(field.name, None)
    return f"{class_name}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"
