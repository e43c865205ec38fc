"""The JSON format of a `Report`.

Format 1 holds an untargeted classification result. Format 2 adds the keys of `_FORMAT_2_DEFAULTS`.
"""

import json
import math
import reprlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from lightning_adv.evaluation.report import Report

CLEAN = "clean"
"""The entry of `Report.broken_by` for an example that is misclassified without an attack."""

_FORMAT = 2
_FORMAT_2_DEFAULTS: dict[str, Any] = {
    "task": "multiclass",
    "conditions": {},
    "metrics": {},
    "example_metrics": {},
    "members": {},
    "targets": None,
    "fingerprints": None,
}
_CLASSIFICATION_TASKS = ("multiclass", "binary", "multilabel")
_NON_FINITE = ("NaN", "Infinity", "-Infinity")

Predicate = Callable[[Any], bool]


def serialize_report(report: Report) -> str:
    """Return `report` as strict JSON with one line per key. Non-finite numbers are written as strings."""
    content = json.loads(json.dumps(_to_dict(report), default=Tensor.tolist), parse_constant=str)
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def deserialize_report(cls: type[Report], content: Any) -> Report:
    """Build a report from parsed JSON. Raises a `ValueError` that names the first invalid key."""
    if not isinstance(content, dict):
        raise ValueError(f"expected a JSON object, got {reprlib.repr(content)}.")
    format_version = _read(content, "format", lambda value: _is_index(value) and value > 0, "a positive integer")
    if format_version > _FORMAT:
        raise ValueError(f"format={format_version} requires a later lightning-adv; this one reads up to {_FORMAT}.")
    if format_version == 1:
        content = content | _FORMAT_2_DEFAULTS
    count = _read(content, "count", lambda value: _is_index(value) and value > 0, "a positive integer")
    fields = _read_settings(content)
    fields["broken_by"] = _read_column(content, "broken_by", _optional(_is_string), "attack names or null")
    if fields["task"] in _CLASSIFICATION_TASKS:
        fields |= _read_labels(content) | _read_curve(content)
    else:
        fields |= _read_task_metrics(content)
    if _read(content, "fingerprints", _optional(_list_of(_is_number)), "a list of numbers or null") is not None:
        fields["fingerprints"] = _to_tensor(_read_column(content, "fingerprints", _is_number, "numbers"))
    members = _read(content, "members", _dict_of(_is_dict), "an object of reports")
    for name, member in members.items():
        if member.get("count") != count:
            raise ValueError(f"members[{name!r}] has count={reprlib.repr(member.get('count'))}, but count={count}.")
    report = cls(**fields, members={name: deserialize_report(cls, member) for name, member in members.items()})
    _validate_accuracies(report, content)
    return report


def _to_dict(report: Report) -> dict[str, Any]:
    content = {"format": _FORMAT, **report.summary()}
    content["per_class"] = [row._asdict() for row in report.per_class]
    content["curve"] = None
    content["broken_at"] = None
    if report.broken_at is not None:
        content["curve"] = dict(zip(("radii", "accuracies"), report.curve(), strict=True))
        content["broken_at"] = [radius if radius < math.inf else None for radius in report.broken_at.tolist()]
    names = ("class_names", "radii", "labels", "broken_by", "targets", "example_metrics", "fingerprints")
    content |= {name: getattr(report, name) for name in names}
    content["members"] = {name: _to_dict(member) for name, member in report.members.items()}
    return content


def _read_settings(content: dict[str, Any]) -> dict[str, Any]:
    tasks = (*_CLASSIFICATION_TASKS, "dense", "regression")
    schema: dict[str, tuple[Predicate, str]] = {
        "task": (tasks.__contains__, f"one of {tasks}"),
        "threat": (lambda value: _is_dict(value) and _is_string(value.get("name")), "an object with a name"),
        "attack": (_is_string, "a string"),
        "seed": (lambda value: type(value) is int, "an integer"),
        "seconds": (lambda value: _is_finite(value) and value >= 0, "a non-negative number"),
        "findings": (_list_of(_is_string), "a list of strings"),
        "versions": (_dict_of(_is_string), "an object of strings"),
        "conditions": (_is_dict, "an object"),
        "class_names": (_optional(_list_of(_is_string)), "a list of strings or null"),
    }
    return {key: _read(content, key, *rule) for key, rule in schema.items()}


def _read_labels(content: dict[str, Any]) -> dict[str, Any]:
    is_binary_row = _list_of(lambda value: _is_index(value) and value <= 1)
    labels = _read_column(
        content, "labels", lambda value: _is_index(value) or is_binary_row(value), "class indices or rows of 0 and 1"
    )
    widths = {len(label) if isinstance(label, list) else None for label in labels}
    if len(widths) > 1 or 0 in widths:
        raise ValueError(f"labels must be all indices or all rows of one non-zero length, got lengths {widths}.")
    fields: dict[str, Any] = {"labels": torch.tensor(labels)}
    (width,) = widths
    class_count = width or max(labels) + 1
    if width:
        fields["task"] = "multilabel"
    if _read(content, "targets", _optional(_list_of(_is_index)), "a list of class indices or null") is not None:
        fields["targets"] = torch.tensor(_read_column(content, "targets", _is_index, "class indices"))
        class_count = max(class_count, max(content["targets"]) + 1)
    if content["class_names"] is not None and len(content["class_names"]) < class_count:
        raise ValueError(f"class_names has {len(content['class_names'])} entries, but labels need {class_count}.")
    return fields


def _read_curve(content: dict[str, Any]) -> dict[str, Any]:
    radii = _read(content, "radii", _list_of(lambda value: _is_finite(value) and value > 0), "a list of numbers > 0")
    if radii != sorted(set(radii)):
        raise ValueError(f"radii must be strictly ascending, got {reprlib.repr(radii)}.")
    if not radii:
        _read(content, "broken_at", lambda value: value is None, "null, since radii is empty")
        return {}
    allowed = {0, *radii}
    is_radius = _optional(lambda value: _is_finite(value) and value in allowed)
    broken_at = _read_column(content, "broken_at", is_radius, "0, values of radii or null")
    for index, (radius, name) in enumerate(zip(broken_at, content["broken_by"], strict=True)):
        if (radius == 0) != (name == CLEAN) or (radius is None and name is not None):
            raise ValueError(f"broken_at[{index}]={radius} contradicts broken_by[{index}]={name!r}.")
    return {"radii": radii, "broken_at": _to_tensor([math.inf if radius is None else radius for radius in broken_at])}


def _read_task_metrics(content: dict[str, Any]) -> dict[str, Any]:
    metrics = _read(content, "metrics", lambda value: _dict_of(_is_number)(value) and value, "an object of numbers")
    columns = _read(content, "example_metrics", _is_dict, "an object") | {"count": content["count"]}
    return {
        "labels": None,
        "task_metrics": {name: float(value) for name, value in metrics.items()},
        "example_metrics": {
            name: _to_tensor(_read_column(columns, name, _is_number, "numbers")) for name in content["example_metrics"]
        },
    }


def _validate_accuracies(report: Report, content: dict[str, Any]) -> None:
    """Compare the stored accuracies with those that the per-example results imply."""
    if report.task_metrics:
        return
    for key in ("clean_accuracy", "robust_accuracy"):
        stored = _read(content, key, _is_finite, "a number")
        if not math.isclose(stored, getattr(report, key), abs_tol=1e-9):
            raise ValueError(f"{key}={stored} contradicts broken_by, which gives {getattr(report, key)}.")


def _read(content: dict[str, Any], key: str, is_valid: Predicate, expected: str) -> Any:
    if key not in content:
        raise ValueError(f"the key {key!r} is missing.")
    if not is_valid(content[key]):
        raise ValueError(f"{key} must be {expected}, got {reprlib.repr(content[key])}.")
    return content[key]


def _read_column(content: dict[str, Any], key: str, is_valid: Predicate, expected: str) -> list[Any]:
    """Read a list with one entry per example."""
    column = _read(content, key, _list_of(is_valid), f"a list of {expected}")
    if len(column) != content["count"]:
        raise ValueError(f"{key} has {len(column)} entries, but count={content['count']}.")
    return column


def _to_tensor(values: list[Any]) -> Tensor:
    return torch.tensor([float(value) for value in values], dtype=torch.float64)


def _is_string(value: Any) -> bool:
    return isinstance(value, str)


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict)


def _is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e308


def _is_number(value: Any) -> bool:
    return _is_finite(value) or value in _NON_FINITE


def _optional(is_valid: Predicate) -> Predicate:
    return lambda value: value is None or is_valid(value)


def _list_of(is_valid: Predicate) -> Predicate:
    return lambda value: isinstance(value, list) and all(map(is_valid, value))


def _dict_of(is_valid: Predicate) -> Predicate:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))
