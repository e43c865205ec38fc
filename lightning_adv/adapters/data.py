"""Turns the `data` argument of an entry point into batches on the model's device."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.utils import batches


def iterate_batches(data: Any, batch_size: int = 256) -> Iterator[Any]:
    """Yield the batches of a loader or other iterable. A dataset, or tensors such as `(x, y)`, use `batch_size`."""
    data = _convert_arrays(data)
    if _is_dataset(data):
        # Without its own generator, a loader draws its seed from the global one.
        data = DataLoader(data, batch_size, generator=torch.Generator())
    elif (row_count := _count_rows(data)) is not None:
        data = _split_batch(data, row_count, batch_size)
    if not isinstance(data, Iterable) or isinstance(data, Tensor):
        raise TypeError(f"Expected a loader, a data set or tensors such as (x, y), not a {type(data).__name__}.")
    is_empty = True
    for batch in data:
        is_empty = False
        yield batch
    if is_empty:
        raise ValueError("data is empty: it yielded 0 batches, and at least 1 is required.")


def count_examples(data: Any) -> int | None:
    """Return the number of examples that `iterate_batches` will yield, or `None` if it is unknown."""
    if isinstance(data, DataLoader):
        data = data.sampler if data.batch_size else None
    elif not _is_dataset(data):
        return _count_rows(_convert_arrays(data))
    try:
        return len(data)
    except TypeError:
        return None


def get_class_names(data: Any) -> list[str] | None:
    """Return the `classes` attribute of the dataset behind a loader or subset, as torchvision's datasets have it."""
    if isinstance(names := getattr(data, "classes", None), list | tuple):
        return [str(name) for name in names]
    return get_class_names(data.dataset) if hasattr(data, "dataset") else None


def move_to_model_device(adapter: ModelAdapter, batch: Any) -> Any:
    """Return `batch` on the device of the model's weights."""
    if not batches.get_entry(batch, batches.find_input(batch, adapter.input_key)).numel():
        raise ValueError("A batch is empty: it has 0 input values, and at least 1 is required.")
    weight = next(chain(adapter.model.parameters(), adapter.model.buffers()), None)
    return batch if weight is None else batches.map_tensors(batch, lambda tensor: tensor.to(weight.device))


def _is_dataset(data: Any) -> bool:
    """Return whether `data` yields single examples: a `Dataset`, a duck-typed one, or a list of labeled examples."""
    if isinstance(data, list):
        first = next(iter(data), None)
        return isinstance(first, tuple | list) and len(first) > 1 and _is_scalar(first[1])
    return isinstance(data, Dataset) or (hasattr(data, "__getitem__") and not isinstance(data, Iterable))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _convert_arrays(data: Any) -> Any:
    if isinstance(data, tuple) and any(isinstance(entry, np.ndarray) for entry in data):
        return tuple(map(torch.as_tensor, data))
    return data


def _count_rows(data: Any) -> int | None:
    entries = batches.get_entries(data).values()
    return next((len(entry) for entry in entries if isinstance(entry, Tensor) and entry.ndim), None)


def _split_batch(batch: Any, row_count: int, batch_size: int) -> Iterator[Any]:
    if row_count <= batch_size:
        yield batch
        return
    for start in range(0, row_count, batch_size):
        yield batches.select_rows(batch, row_count, slice(start, start + batch_size))
