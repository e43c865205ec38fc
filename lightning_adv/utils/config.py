"""The base class of threats, attacks and methods: immutable values that serialize to built-in types."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

OMIT_DEFAULT = {"omit_default": True}
"""Metadata of a dataclass field that `to_config` includes only if it differs from its default."""


class UnknownConfigError(ValueError):
    """`from_config` received neither an instance nor a mapping with the name of a subclass."""


class Configurable:
    """A frozen dataclass that its fields define completely. `from_config` resolves subclasses by class name."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _default_name: ClassVar[str | None] = None
    """The subclass that `from_config` builds from a mapping without `"name"`."""

    def to_config(self) -> dict[str, Any]:
        """Return the class name and the fields, in types that JSON and a weights-only checkpoint can store."""
        config = {"name": type(self).__name__}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_omitted = field.metadata.get("omit_default") and value == field.default
            if field.init and not is_omitted:
                config[field.name] = _serialize_value(value)
        return config

    @classmethod
    def from_config(cls, config: Self | Mapping[str, Any]) -> Self:
        """Invert `to_config`. The name is case-insensitive, and an instance is returned unchanged."""
        if isinstance(config, cls):
            return config
        subclasses = {each.__name__: each for each in cls._list_subclasses() if not inspect.isabstract(each)}
        if isinstance(config, Mapping):
            for name, subclass in subclasses.items():
                if name.lower() == str(config.get("name", cls._default_name)).lower():
                    return subclass(**{key: value for key, value in config.items() if key != "name"})
        public_names = sorted(name for name in subclasses if not name.startswith("_"))
        raise UnknownConfigError(
            f"{config!r} is not a known {cls.__name__.lower()}. Pass an instance of {', '.join(public_names)}, "
            "or a mapping with one of these as its 'name'. A custom subclass must be imported first."
        )

    @classmethod
    def _list_subclasses(cls) -> list[type[Self]]:
        return [cls, *(subclass for child in cls.__subclasses__() for subclass in child._list_subclasses())]

    def _set_fields(self, **values: Any) -> None:
        """Assign validated fields of the frozen instance from `__post_init__`."""
        vars(self).update(values)


def to_builtin(value: Any) -> Any:
    """Recursively convert NumPy values and sequences to built-in types, and an enum member to its name."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, Sequence):
        return (tuple if isinstance(value, tuple) else list)(map(to_builtin, value))
    if isinstance(value, partial):
        return partial(value.func, *to_builtin(value.args), **to_builtin(value.keywords))
    return value.name if isinstance(value, Enum) else value


def is_builtin(value: Any) -> bool:
    """Return whether `value` is a number, a string, `None`, or a list or tuple of these."""
    if isinstance(value, list | tuple):
        return all(map(is_builtin, value))
    return value is None or type(value) in (bool, int, float, str)


def _serialize_value(value: Any) -> Any:
    if isinstance(value, Configurable):
        return value.to_config()
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, tuple | list):
        return [_serialize_value(item) for item in value]
    return to_builtin(value)
