"""Grouping batches into chunks, which bound the memory of an evaluation."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch, concatenate_bound_batches
from lightning_adv.utils import batches
from lightning_adv.utils.distributed import RankGroup

MAX_CHUNK_EXAMPLES = 8192
MAX_CHUNK_VALUES = 1 << 26


class IndexedBatch(NamedTuple):
    """A batch, and its examples' ascending indices in the data of all ranks. Padding rows have index -1."""

    bound: BoundBatch
    indices: Tensor

    def select_rows(self, rows: slice | Tensor) -> IndexedBatch:
        """Return the examples in `rows`."""
        return IndexedBatch(self.bound[rows], self.indices[rows])

    def drop_padding(self) -> list[IndexedBatch]:
        """Return zero or one batches. A batch that the model accepts only whole keeps its padding rows."""
        is_example = self.indices >= 0
        if not is_example.any():
            return []
        if is_example.all() or not self.bound.info.supports_any_batch_size:
            return [self]
        return [self.select_rows(is_example)]


class ChunkBuilder:
    """Buffers one rank's batches, and yields its part of each chunk once every rank has its part.

    A chunk is a range of example indices, so its content depends on neither the batch size nor the number of ranks.
    Every method is collective.
    """

    def __init__(self, group: RankGroup) -> None:
        self._group = group
        self._pending: list[IndexedBatch] = []
        self._next_index = 0
        self._chunk_start = 0
        self._chunk_size = 0

    def add_batch(self, batch: IndexedBatch) -> Iterator[list[IndexedBatch]]:
        """Buffer `batch`, and yield the chunks that it completes."""
        # `replace` drops the cached region, which is several times the size of the inputs.
        self._pending += IndexedBatch(replace(batch.bound), batch.indices).drop_padding()
        self._next_index = max(self._next_index, int(batch.indices.max()) + 1)
        yield from self._pop_chunks(self._synchronize(self._next_index, batch.bound.x[0].numel()))

    def flush(self) -> Iterator[list[IndexedBatch]]:
        """Yield the remaining chunks. A rank whose data ends early joins the other ranks' collectives here."""
        while (end := self._synchronize(math.inf, 0)) < math.inf:
            yield from self._pop_chunks(end)
        while any(self._group.gather(bool(self._pending))):
            yield self._pop_chunk()

    def _synchronize(self, next_index: float, example_size: int) -> float:
        """Return the index below which every rank has received all its examples."""
        next_indices, example_sizes = zip(*self._group.gather((next_index, example_size)), strict=True)
        if not self._chunk_size:
            self._chunk_size = min(max(MAX_CHUNK_VALUES // max(*example_sizes, 1), 1), MAX_CHUNK_EXAMPLES)
        return min(next_indices)

    def _pop_chunks(self, end: float) -> Iterator[list[IndexedBatch]]:
        while self._chunk_start + self._chunk_size <= end:
            yield self._pop_chunk()

    def _pop_chunk(self) -> list[IndexedBatch]:
        self._chunk_start += self._chunk_size
        pending = self._pending
        self._pending = []
        by_layout: dict[Hashable, list[IndexedBatch]] = defaultdict(list)
        for batch in pending:
            row_count = int((batch.indices < self._chunk_start).sum())
            if not row_count:
                self._pending.append(batch)
            elif not batch.bound.info.supports_any_batch_size:
                by_layout[object()].append(batch)
            else:
                if row_count < len(batch.bound):
                    self._pending.append(batch.select_rows(slice(row_count, None)))
                    batch = batch.select_rows(slice(row_count))
                by_layout[batches.get_layout(batch.bound.batch, row_count)].append(batch)
        return [_concatenate_batches(parts) for parts in by_layout.values()]


def gather_first_examples(group: RankGroup, chunk: list[IndexedBatch], count: int) -> BoundBatch | None:
    """Return the examples with an index below `count` on every rank, given each rank's first `chunk`. Collective.

    Returns `None` if the batches cannot be split or concatenated.
    """
    local = None
    if chunk and chunk[0].bound.info.supports_any_batch_size and chunk[0].indices[0] < count:
        bound, indices = chunk[0].select_rows(chunk[0].indices < count)
        local = batches.map_tensors((bound.batch, bound.x, bound.y), Tensor.cpu), indices
    gathered = [part for part in group.gather(local) if part is not None]
    if not chunk or len({batches.get_layout(tensors[0], len(indices)) for tensors, indices in gathered}) != 1:
        return None
    template = chunk[0].bound
    parts = []
    for tensors, indices in gathered:
        batch, x, y = batches.map_tensors(tensors, lambda tensor: tensor.to(template.x.device))
        parts.append(IndexedBatch(replace(template, batch=batch, x=x, y=y), indices))
    bound, indices = _concatenate_batches(parts)
    return bound[indices.argsort()]


def _concatenate_batches(parts: list[IndexedBatch]) -> IndexedBatch:
    bounds, indices = zip(*parts, strict=True)
    return IndexedBatch(concatenate_bound_batches(list(bounds)), torch.cat(indices))
