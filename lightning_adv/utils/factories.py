"""Optimizers, schedulers and transforms as built-in types, which YAML and a weights-only checkpoint can store."""

from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from lightning_adv.utils.config import is_builtin

FactorySpec = str | dict[str, Any] | Callable[..., Any]
"""A class name, a dict of that `name` and keyword arguments, or a callable that builds the object."""

_UNSERIALIZABLE_NAME = "(a callable)"
_LENGTH_ARGUMENTS = {
    lr_scheduler.OneCycleLR: "total_steps",
    lr_scheduler.CosineAnnealingLR: "T_max",
    lr_scheduler.LinearLR: "total_iters",
    lr_scheduler.PolynomialLR: "total_iters",
    lr_scheduler.ConstantLR: "total_iters",
}


def serialize_spec(spec: FactorySpec, *libraries: ModuleType) -> dict[str, Any]:
    """Convert `spec` to built-in types. A callable that is not a class of `libraries` becomes a placeholder."""
    if isinstance(spec, str):
        return {"name": spec}
    if isinstance(spec, Mapping):
        config = dict(spec)
    else:
        factory = partial(spec)
        name = getattr(factory.func, "__name__", "")
        is_known = any(getattr(library, name, None) is factory.func for library in libraries)
        config = {"name": name if is_known else _UNSERIALIZABLE_NAME, **factory.keywords}
    if config.get("name") == _UNSERIALIZABLE_NAME or not _is_serializable(config):
        return {"name": _UNSERIALIZABLE_NAME}
    return config


def resolve_factory(spec: FactorySpec, library: ModuleType | tuple[ModuleType, ...], argument: str) -> partial[Any]:
    """Return the constructor for `spec`, looking names up in `library`. Errors refer to it as `argument`."""
    if callable(spec):
        return partial(spec)
    libraries = library if isinstance(library, tuple) else (library,)
    options = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = str(options.pop("name", None))
    if name == _UNSERIALIZABLE_NAME:
        raise ValueError(
            f"The {argument} was a callable, which a checkpoint cannot store. To use it, pass {argument}= again."
        )
    for module in libraries:
        for class_name, cls in vars(module).items():
            if isinstance(cls, type) and class_name.lower() == name.lower() and not name.startswith("_"):
                return partial(cls, **options)
    module_names = " or ".join(module.__name__ for module in libraries)
    raise ValueError(f"Unknown {argument} {name!r}. Pass the name of a class in {module_names}, or a callable.")


def build_scheduler(spec: FactorySpec, optimizer: Optimizer, get_run_length: Callable[[str], int]) -> dict[str, Any]:
    """Return Lightning's `lr_scheduler` configuration for `spec`.

    Args:
        spec: The scheduler. A dict may set `interval` to `"step"` or `"epoch"`; a scheduler with a length argument then
            spans the run unless that argument is given. `OneCycleLR` and `CosineAnnealingLR` default to `"step"`.
            `SequentialLR` and `ChainedScheduler` take specs as their `schedulers`, which span their segments likewise.
        optimizer: The optimizer to schedule.
        get_run_length: Returns the length of the run in units of an interval.
    """
    factory = resolve_factory(spec, lr_scheduler, "scheduler")
    interval = factory.keywords.pop("interval", None)
    if interval not in (None, "step", "epoch"):
        raise ValueError(f"The scheduler's interval must be 'step' or 'epoch', got {interval!r}.")
    if interval is None and factory.func in (lr_scheduler.OneCycleLR, lr_scheduler.CosineAnnealingLR):
        interval = "epoch" if "T_max" in factory.keywords else "step"
    if interval is None and "schedulers" not in factory.keywords:
        scheduler = factory(optimizer)
        interval = "step" if isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR) else "epoch"
    else:
        interval = interval or "epoch"
        scheduler = _build_segment(factory, optimizer, partial(get_run_length, interval))
    config = {"scheduler": scheduler, "interval": interval}
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        config["monitor"] = "val/robust_loss" if scheduler.mode == "min" else "val/robust_acc"
    return config


def _build_segment(factory: partial[Any], optimizer: Optimizer, get_length: Callable[[], int]) -> Any:
    """Build a scheduler that lasts for `get_length()` intervals, unless its arguments give a length."""
    options = factory.keywords
    if factory.func in _LENGTH_ARGUMENTS and not options.keys() & {_LENGTH_ARGUMENTS[factory.func], "epochs"}:
        return factory(optimizer, **{_LENGTH_ARGUMENTS[factory.func]: get_length()})
    if "schedulers" not in options:
        return factory(optimizer)
    children = [resolve_factory(spec, lr_scheduler, "scheduler") for spec in options["schedulers"]]
    if factory.func is lr_scheduler.ChainedScheduler:
        return factory(schedulers=[_build_segment(child, optimizer, get_length) for child in children])
    milestones = options.get("milestones", [])
    if len(milestones) != len(children) - 1:
        raise ValueError(f"{len(children)} schedulers need {len(children) - 1} milestones, got {milestones}.")

    def get_segment_length(start: int, end: int | None) -> int:
        return max((get_length() if end is None else end) - start, 1)

    schedulers = [
        _build_segment(child, optimizer, partial(get_segment_length, start, end))
        for child, start, end in zip(children, [0, *milestones], [*milestones, None], strict=True)
    ]
    return factory(optimizer, schedulers=schedulers)


def _is_serializable(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_serializable, value.values()))
    return all(map(_is_serializable, value)) if isinstance(value, list | tuple) else is_builtin(value)
