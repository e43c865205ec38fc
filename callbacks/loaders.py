"""The data loaders of an evaluation loop: their names, their part of a batch, and the indices of their examples."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from lightning_adv.callbacks import lightning_compat
from lightning_adv.utils import batches
from lightning_adv.utils.distributed import RankGroup


class EvaluationLoader(NamedTuple):
    """One data loader of the running loop.

    Attributes:
        suffix: What is appended to the names of its metrics.
        loader: The loader.
        path: Its position in the Trainer's collection of loaders.
        batch_count: How many of its batches the loop may use, or infinity if that is unknown.
    """

    suffix: str
    loader: Any
    path: batches.Path
    batch_count: float


class EvaluationLoaders(list[EvaluationLoader]):
    """The loaders of the running validation or test loop, in the order of `dataloader_idx`."""

    def __init__(self, trainer: Trainer, input_key: batches.Key | None = None) -> None:
        counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        collection = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        for index, (path, loader) in enumerate(_find_loaders(getattr(collection, "iterables", collection))):
            suffix = f"/dataloader_idx_{index}" if len(counts) > 1 else ""
            if isinstance(collection, Mapping) or any(isinstance(key, str) for key in path):
                suffix = "".join(f"/{key}" for key in path)
            self.append(EvaluationLoader(suffix, loader, path, counts[index]))
        self._mode = lightning_compat.get_combination_mode(trainer)
        self._input_key = input_key
        self._input_path: batches.Path | None = None
        if self._mode == "max_size_cycle" and len(counts) > 1 and math.inf in counts:
            raise ValueError(
                "CombinedLoader(mode='max_size_cycle') repeats examples, and a loader without __len__ does not tell "
                "which. Use mode='sequential' or mode='max_size'."
            )

    def split_batch(self, batch: Any, batch_idx: int, dataloader_idx: int) -> dict[int, Any]:
        """Return the batches of one step by loader index, without those that a `CombinedLoader` repeats.

        If `input_key` points into one loader of a combined batch, or the loaders yield bare tensors, the combined batch
        is returned whole under the index of the loader that holds the input.
        """
        if self._mode == "sequential":
            return {dataloader_idx: batch}
        parts = [batches.get_entry(batch, loader.path) for loader in self]
        if batch_idx == 0 and (self._input_key is not None or all(isinstance(part, Tensor) for part in parts)):
            with suppress(ValueError):  # `input_key` then refers to each loader's own batch.
                self._input_path = batches.find_input(batch, self._input_key)
        selected = {}
        for index, (loader, part) in enumerate(zip(self, parts, strict=True)):
            if part is None or batch_idx >= loader.batch_count:
                continue
            if self._input_path is None:
                selected[index] = part
            elif self.is_evaluated(index):
                selected[index] = batch
        return selected

    def is_evaluated(self, index: int) -> bool:
        """Return whether a loader supplies inputs, which is false if `input_key` points into another one."""
        path = self[index].path
        return self._input_path is None or self._input_path[: len(path)] == path

    def get_finished_indices(self, trainer: Trainer, batch_idx: int, dataloader_idx: int) -> list[int]:
        """Return the indices of the loaders that are known to have no batch after this step."""
        loop = trainer.test_loop if trainer.testing else trainer.validate_loop
        if trainer.state.fn == "fit":
            loop = trainer.fit_loop.epoch_loop.val_loop
        if loop.batch_progress.is_last_batch:
            return list(range(len(self)))
        if self._mode == "sequential":
            return list(range(dataloader_idx + (batch_idx + 1 >= self[dataloader_idx].batch_count)))
        return [index for index, loader in enumerate(self) if batch_idx + 1 >= loader.batch_count]


class ExampleIndexer:
    """Assigns each row of a loader's batches its index in the data of all ranks, and -1 to padding.

    `DistributedSampler` gives all ranks equally many items by repeating some. A rank receives at most one repeat, as
    its sampler's last item. That item is an example or, if the data set is prebatched, a whole batch.
    """

    def __init__(self, loader: Any, group: RankGroup) -> None:
        self._group = group
        self._batch_count = 0
        self._example_count = 0
        self._shards_batches = False
        self._padding: tuple[int, int, int] | None = None
        index_sampler = getattr(loader, "batch_sampler", None)
        if index_sampler is None:
            index_sampler = getattr(loader, "sampler", None)
        sampler = _find_distributed_sampler(index_sampler)
        if sampler is None:
            return
        self._shards_batches = len(sampler) * sampler.num_replicas == sampler.total_size and sampler is index_sampler
        item_count = len(sampler.dataset)  # type: ignore[arg-type]
        if sampler.total_size > item_count:
            # On every rank, so that all of them raise if the position is unknown.
            padding = (len(sampler) - 1, 0, 1) if self._shards_batches else _locate_last_item(index_sampler, sampler)
            if sampler.rank + sampler.total_size - sampler.num_replicas >= item_count:
                self._padding = padding

    def assign_indices(self, row_count: int) -> Tensor:
        """Return the indices of the next batch. Shape: (row_count,). Collective if the sampler shards whole batches."""
        is_example = torch.ones(row_count, dtype=torch.bool)
        if self._padding is not None and self._padding[0] == self._batch_count:
            _, position, item_count = self._padding
            if row_count % item_count:
                raise ValueError(
                    f"A batch of {item_count} data set items has {row_count} rows, so the rows that DistributedSampler "
                    "repeats as padding cannot be identified. Use batch_size=None, or evaluate on one device."
                )
            is_example.view(item_count, -1)[position] = False
        self._batch_count += 1
        count = int(is_example.sum())
        local_indices = torch.arange(count)
        if self._shards_batches:
            counts = self._group.gather(count)
            indices = self._example_count + sum(counts[: self._group.rank]) + local_indices
            self._example_count += sum(counts)
        else:
            indices = (self._example_count + local_indices) * self._group.size + self._group.rank
            self._example_count += count
        return torch.full((row_count,), -1).masked_scatter(is_example, indices)


def _find_loaders(collection: Any, path: batches.Path = ()) -> Iterator[tuple[batches.Path, Any]]:
    """Yield each loader with its path, in the order in which Lightning flattens the collection."""
    if type(collection) in (dict, OrderedDict, list, tuple) or hasattr(collection, "_fields"):
        for key, value in batches.get_entries(collection).items():
            yield from _find_loaders(value, (*path, key))
    else:
        yield path, collection


def _find_distributed_sampler(sampler: Any) -> DistributedSampler[Any] | None:
    """Return the `DistributedSampler` that `sampler` is, or holds under any attribute of nested samplers."""
    if isinstance(sampler, DistributedSampler):
        return sampler
    for value in getattr(sampler, "__dict__", {}).values():
        if isinstance(value, torch.utils.data.Sampler) and (found := _find_distributed_sampler(value)) is not None:
            return found
    return None


def _locate_last_item(index_sampler: Any, sampler: DistributedSampler[Any]) -> tuple[int, int, int] | None:
    """Return the batch index, position and batch size at which `index_sampler` yields the last item of `sampler`."""
    if type(index_sampler) is BatchSampler and index_sampler.sampler is sampler:
        batch_index, position = divmod(len(sampler) - 1, index_sampler.batch_size)
        return batch_index, position, position + 1
    index_batches = [list(batch) for batch in index_sampler]
    if index_batches != [list(batch) for batch in index_sampler]:
        raise ValueError(
            f"{type(index_sampler).__name__} yields another order each time, so the examples that DistributedSampler "
            "repeats as padding cannot be identified. Turn off its shuffling for evaluation."
        )
    *_, last_item = DistributedSampler.__iter__(sampler) if sampler is index_sampler else sampler
    for batch_index, batch in reversed(list(enumerate(index_batches))):
        if last_item in batch:
            return batch_index, batch.index(last_item), len(batch)
    return None
