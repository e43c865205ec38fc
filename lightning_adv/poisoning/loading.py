"""Loading the examples of a dataset by index, regardless of the order of its DataLoader."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

_INDEX_CONTAINERS = (Sequence, np.ndarray, Tensor)
_LOADER_OPTIONS = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")


@dataclass(frozen=True)
class ExampleSource:
    """A dataset, the indices that are trained on, and the settings of its DataLoader."""

    dataset: Any
    indices: Tensor
    batch_size: int = 128
    loader_options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_data(cls, data: Any) -> ExampleSource:
        """Read a dataset, `(x, y)` or a DataLoader, whose shuffling, weights, shards and `drop_last` are ignored."""
        if isinstance(data, tuple) and data and all(isinstance(entry, Tensor | np.ndarray) for entry in data):
            data = TensorDataset(*map(torch.as_tensor, data))
        loader = data if isinstance(data, DataLoader) else None
        dataset: Any = data if loader is None else loader.dataset
        indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexable or isinstance(dataset, IterableDataset) or getattr(loader, "batch_sampler", 0) is None:
            raise ValueError(
                f"The audit identifies examples by their index, and this {type(dataset).__name__} has no indices. "
                "Pass a map-style dataset with one example per index, or a DataLoader that batches one."
            )
        if loader is None:
            return cls(dataset, torch.arange(len(dataset)))
        explicit = _get_explicit_indices(loader.batch_sampler)
        indices = torch.arange(len(dataset)) if explicit is None else torch.tensor(sorted(set(map(int, explicit))))
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        return cls(dataset, indices, loader.batch_size or cls.batch_size, options)

    def create_loader(self, indices: Tensor) -> DataLoader[Any]:
        """Return a DataLoader of the examples at `indices`, in that order."""
        # Without a generator, the loader would draw its seed from the global one.
        return DataLoader(
            self.dataset, self.batch_size, sampler=indices.tolist(), generator=torch.Generator(), **self.loader_options
        )


def _get_explicit_indices(batch_sampler: Any) -> Iterable[Any] | None:
    """Return the indices of a sampler that lists them. Any other sampler is assumed to cover the whole dataset."""
    if isinstance(batch_sampler, _INDEX_CONTAINERS):
        return chain.from_iterable(batch_sampler)
    sampler = getattr(batch_sampler, "sampler", None)
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # Lightning wraps it under DDP.
    if isinstance(sampler, SubsetRandomSampler):
        return sampler.indices
    return sampler if isinstance(sampler, _INDEX_CONTAINERS) else None
