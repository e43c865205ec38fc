"""One forward pass over a dataset that collects the pooled hidden features and the label of each example."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, count, pairwise
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.poisoning.layers import compute_layer_features, select_layer_calls, validate_layer_names
from lightning_adv.poisoning.loading import ExampleSource
from lightning_adv.utils.batches import map_tensors
from lightning_adv.utils.distributed import RankGroup
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.rng import private_rng

# Gathering stages its payload in device memory.
_ROWS_PER_GATHER = 1 << 14


@dataclass(frozen=True)
class Features:
    """The hidden features of a dataset, on the CPU.

    Attributes:
        values: The layers' features, concatenated. Shape: (example_count, width).
        layers: Each layer's name and columns.
        labels: The class indices. Shape: (example_count,).
    """

    values: Tensor
    layers: list[tuple[str, slice]]
    labels: Tensor


@dataclass(frozen=True)
class FeatureExtractor:
    """Extracts `Features` from `source`. See `audit` for `layer` and `prepare`."""

    adapter: ModelAdapter
    source: ExampleSource
    layer: str | Sequence[str] | None
    prepare: Callable[[Any], Any] | None

    def extract(self, indices: Tensor, progress: bool | None = False) -> Features:
        """Return the features of the examples at `indices`."""
        model = self.adapter.model
        names = validate_layer_names(model, self.layer)
        device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
        prepare = self.prepare or (lambda batch: map_tensors(batch, lambda tensor: tensor.to(device)))
        loader = self.source.create_loader(indices)
        disable = None if progress is None else not progress
        labels = torch.empty(len(indices), dtype=torch.long)
        start = 0
        with preserve_model_state(model, device):
            for batch in tqdm(_iterate_with_private_rng(loader), "Audit", len(loader), disable=disable):
                bound = self.adapter.bind(prepare(batch))
                stop = min(start + self.source.batch_size, len(indices))
                if len(bound) != stop - start:
                    raise ValueError(
                        f"collate_fn drops or adds examples: it returned {len(bound)} for {stop - start} indices."
                    )
                labels[start:stop] = _get_class_indices(bound)
                run_forward = partial(_run_forward, bound)
                if start == 0:
                    calls = select_layer_calls(model, run_forward, len(bound), names)
                outputs = compute_layer_features(model, run_forward, calls)
                if start == 0:
                    ends = list(accumulate((output.shape[1] for output in outputs), initial=0))
                    values = torch.empty(len(indices), ends[-1], dtype=torch.float32)
                values[start:stop] = torch.cat(outputs, 1)
                start = stop
        layers = [(call.name, slice(*columns)) for call, columns in zip(calls, pairwise(ends), strict=True)]
        return Features(values, layers, labels)

    def extract_all(self, ranks: RankGroup, progress: bool | None) -> Features:
        """Return the features of all examples on every rank. Each rank passes its own shard through the model."""
        shards = torch.arange(len(self.source.indices)).tensor_split(ranks.size)
        local = self.extract(self.source.indices[shards[ranks.rank]], progress)
        if ranks.size == 1:
            return local
        values = local.values.new_empty(len(self.source.indices), local.values.shape[1])
        chunk_count = len(values) // _ROWS_PER_GATHER + 1
        for index, local_chunk in enumerate(local.values.tensor_split(chunk_count)):
            # A copy, since pickling a view serializes its whole storage.
            for shard, chunk in zip(shards, ranks.gather(local_chunk.clone()), strict=True):
                values[shard.tensor_split(chunk_count)[index]] = chunk
        return Features(values, local.layers, torch.cat(ranks.gather(local.labels)))


def _iterate_with_private_rng(loader: Iterable[Any]) -> Iterator[Any]:
    """Yield the batches without letting random augmentation advance the global generator."""
    iterator = iter(loader)
    for batch_index in count():
        with private_rng("audit", batch_index):
            batch = next(iterator, None)
        if batch is None:
            return
        yield batch


def _run_forward(bound: BoundBatch) -> None:
    bound.compute_outputs(bound.x.clone())  # A copy, since a model may modify its input in place.


def _get_class_indices(bound: BoundBatch) -> Tensor:
    labels = bound.head.to_hard_labels(bound.y)
    if not bound.head.is_classification or labels.numel() != len(bound):
        raise ValueError(
            f"The audit requires one class per example, not {bound.head.name} targets of shape {tuple(bound.y.shape)}."
        )
    return labels.flatten()
