"""Settings that are functions of the remaining progress, and their JSON form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from lightning_adv.utils.validation import validate_non_negative

_INTERVAL_COUNT = 1000


@dataclass(frozen=True)
class TabulatedSchedule:
    """A loaded schedule: the nearest of `values`, which are evenly spaced over a remaining progress of 0 to 1."""

    values: list[Any]

    def __call__(self, progress_remaining: float) -> Any:
        return self.values[round(progress_remaining * (len(self.values) - 1))]


def is_auto(setting: Any) -> bool:
    return isinstance(setting, str) and setting == "auto"


def sample_schedule(setting: Any) -> list[Any]:
    """Return a constant's one value, or a schedule's values from the end of training to its start."""
    if callable(setting):
        return [setting(index / _INTERVAL_COUNT) for index in range(_INTERVAL_COUNT + 1)]
    return [setting]


def serialize_setting(setting: Any) -> Any:
    """Return `setting` as JSON values. A function is tabulated, since its bytecode depends on the Python version."""
    if callable(setting):
        return {"__schedule__": [serialize_setting(value) for value in sample_schedule(setting)]}
    if isinstance(setting, Mapping):
        return {key: serialize_setting(value) for key, value in setting.items()}
    if isinstance(setting, list | tuple):
        return [serialize_setting(value) for value in setting]
    return setting.tolist() if hasattr(setting, "tolist") else setting


def parse_setting(setting: Any, name: str) -> Any:
    """Invert `serialize_setting`, and read RL Baselines3 Zoo's `"lin_0.1"` as a linear decay from 0.1 to 0."""
    if isinstance(setting, dict) and "__schedule__" in setting:
        return TabulatedSchedule(setting["__schedule__"])
    if isinstance(setting, str) and setting.startswith("lin_"):
        return LinearSchedule(validate_non_negative(setting.removeprefix("lin_"), name), 0.0, 1.0)
    return setting
