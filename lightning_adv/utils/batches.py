"""Locates entries in a nested batch, and builds modified batches without changing the original."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

Path = tuple[int | str, ...]
Key = int | str | Path
"""An index or a name in a batch, or a tuple of those that leads into nested containers."""

INPUT_NAMES = (
    *("x", "input", "inputs", "image", "images", "img", "features", "data"),
    *("pixel_values", "input_ids", "input_values", "input_features"),
)
LABEL_NAMES = ("y", "label", "labels", "target", "targets")
# In a batch that has a label entry, a mask is an auxiliary input instead.
_MASK_NAMES = ("mask", "masks", "segmentation")


def get_entries(batch: Any) -> dict[int | str, Any]:
    """Return a container's entries by name, or by index if it has no names. Anything else has no entries."""
    if isinstance(batch, tuple | list):
        return dict(zip(batch._fields, batch, strict=True) if hasattr(batch, "_fields") else enumerate(batch))
    if isinstance(batch, Mapping):
        return dict(batch)
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return {}


def find_input(batch: Any, key: Key | None = None) -> Path:
    """Return the path of the input: `key`, a conventional name, or index 0."""
    return find_entry(batch, key, INPUT_NAMES, 0, "input")


def find_label(batch: Any, key: Key | None = None) -> Path:
    """Return the path of the label: `key`, a conventional name, or index 1."""
    has_label_name = not isinstance(batch, Mapping) or any(str(name).lower() in LABEL_NAMES for name in batch)
    return find_entry(batch, key, LABEL_NAMES if has_label_name else _MASK_NAMES, 1, "label")


def find_entry(batch: Any, key: Key | None, names: tuple[str, ...], index: int, role: str) -> Path:
    """Return the path of a tensor: `key`, else one of `names`, else `index`. `role` names it in the error."""
    if key is None and type(batch) in (tuple, list) and index < len(batch) and isinstance(batch[index], Tensor):
        return (index,)
    entries = get_entries(batch)
    nested_key: Path | None = None
    if isinstance(key, tuple | list):
        nested_key = key[1:] or None
        key = key[0]
    ordered_keys = list(entries) if isinstance(batch, tuple | list) or dataclasses.is_dataclass(batch) else []
    if key is None:
        matches = [name for name in entries if str(name).lower() in names] or ordered_keys[index : index + 1]
    elif isinstance(key, int) and -len(ordered_keys) <= key < len(ordered_keys):
        matches = [ordered_keys[key]]
    else:
        matches = [key] if key in entries else []
    if len(matches) == 1:
        value = entries[matches[0]]
        if isinstance(value, Tensor) and nested_key is None:
            return (matches[0],)
        if isinstance(value, Mapping) or nested_key is not None:
            return (matches[0], *find_entry(value, nested_key, names, index, role))
    contents = ", ".join(f"{name!r}: {type(value).__name__}" for name, value in entries.items())
    raise ValueError(
        f"Cannot tell which tensor is the {role} in a batch of type {type(batch).__name__} ({contents})"
        + ("" if key is None else f" with {role}_key={key!r}")
        + f". Batches are tuples, dicts or dataclasses of tensors. Select the {role} with {role}_key=, "
        "which takes an index, a name, or a tuple of those for a nested batch."
    )


def get_entry(batch: Any, path: Path) -> Any:
    """Return the entry at `path`."""
    for key in path:
        batch = batch[key] if type(batch) in (tuple, list, dict) else get_entries(batch)[key]
    return batch


def replace_entry(batch: Any, path: Path, value: Any) -> Any:
    """Return a batch of the same type with `value` at `path`."""
    if not path:
        return value
    return _replace_entries(batch, {path[0]: replace_entry(get_entry(batch, path[:1]), path[1:], value)})


def map_tensors(batch: Any, transform: Callable[[Tensor], Tensor]) -> Any:
    """Return a batch of the same type with `transform` applied to each tensor."""
    if isinstance(batch, Tensor):
        return transform(batch)
    return _replace_entries(batch, {key: map_tensors(value, transform) for key, value in get_entries(batch).items()})


def cast_floats(batch: Any, dtype: torch.dtype | None) -> Any:
    """Return `batch` with its floating-point tensors cast to `dtype`, or unchanged if `dtype` is `None`."""
    if dtype is None:
        return batch
    return map_tensors(batch, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def select_rows(batch: Any, batch_size: int, rows: slice | Tensor) -> Any:
    """Return the examples at `rows`, of a batch with `batch_size` examples."""
    if not _is_column(batch, batch_size):
        entries = get_entries(batch)
        return _replace_entries(batch, {key: select_rows(value, batch_size, rows) for key, value in entries.items()})
    if isinstance(batch, Tensor) or isinstance(rows, slice):
        return batch[rows]
    return type(batch)(batch[row] for row in torch.arange(batch_size)[rows.cpu()].tolist())


def concatenate(parts: Sequence[Any], batch_size: int) -> Any:
    """Join batches whose `get_layout` is equal. `batch_size` is the number of examples in the first."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if _is_column(first, batch_size):
        return torch.cat(list(parts)) if isinstance(first, Tensor) else type(first)(chain(*parts))
    joined = {key: concatenate([get_entries(part)[key] for part in parts], batch_size) for key in get_entries(first)}
    return _replace_entries(first, joined)


def get_layout(batch: Any, batch_size: int) -> Hashable:
    """Return a value that is equal for batches that can be concatenated."""
    if _is_column(batch, batch_size):
        return (batch.shape[1:], batch.dtype) if isinstance(batch, Tensor) else list
    if entries := get_entries(batch):
        return tuple((key, get_layout(value, batch_size)) for key, value in entries.items())
    return batch if isinstance(batch, Hashable) and not isinstance(batch, Tensor) else object()


def _is_column(value: Any, batch_size: int) -> bool:
    """Return whether `value` is a tensor with one row per example, or a plain list with one item per example."""
    if isinstance(value, Tensor):
        return value.shape[:1] == (batch_size,)
    return type(value) in (list, tuple) and len(value) == batch_size and not _contains_column(value, batch_size)


def _contains_column(value: Any, batch_size: int) -> bool:
    if isinstance(value, Tensor):
        return _is_column(value, batch_size)
    return any(_contains_column(entry, batch_size) for entry in get_entries(value).values())


def _replace_entries(batch: Any, replacements: dict[int | str, Any]) -> Any:
    if not replacements:
        return batch
    if isinstance(batch, tuple | list):
        values = list((get_entries(batch) | replacements).values())
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    result = copy.copy(batch)
    for key, value in replacements.items():
        if isinstance(batch, Mapping):
            result[key] = value
        else:
            object.__setattr__(result, str(key), value)
    return result
