"""Dataset indices of the examples in a training batch, obtained without changing the dataset."""

from collections import deque
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_adv.adapters.model import BoundBatch
from lightning_adv.callbacks import lightning_compat
from lightning_adv.utils import batches
from lightning_adv.utils.batches import Key


class _Proxy:
    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_wrapped"), name)

    def __len__(self) -> int:
        return len(self._wrapped)


class _RecordingSampler(_Proxy):
    """Batch sampler that queues the indices it yields. Workers prefetch, but their batches arrive in this order."""

    queue: deque[list[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self._record_indices(self.queue)

    def _record_indices(self, queue: deque[list[Any]]) -> Iterator[Any]:
        for indices in self._wrapped:
            queue.append(list(indices))
            yield indices


class IndexedLoader(_Proxy):
    """Copy of `original_loader` whose `latest_indices` are the dataset indices of the batch it yielded last."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._sampler = _RecordingSampler(loader.batch_sampler)
        super().__init__(lightning_compat.replace_batch_sampler(loader, self._sampler))
        self.original_loader = loader
        self.latest_indices: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        self._sampler.queue = deque()
        return self._track_indices(iter(self._wrapped), self._sampler.queue)

    def _track_indices(self, source: Iterator[Any], queue: deque[list[Any]]) -> Iterator[Any]:
        for batch in source:
            self.latest_indices = queue.popleft() if queue else []
            yield batch


def add_indices(loader: Any) -> Any:
    """Return `loader` as an `IndexedLoader`, or unchanged if its indices cannot be tracked."""
    return loader if _get_rejection_reason(loader) else IndexedLoader(loader)


class IndexReader:
    """Reads the indices of each batch from its loader or, with `index_key`, from the batch itself."""

    def __init__(self, index_key: Key | None, method_name: str) -> None:
        self._index_key = index_key
        self._method_name = method_name
        self._label_by_index: dict[int, int] = {}

    def validate_loader(self, loader: Any) -> None:
        """Raise `ValueError` if the indices of this loader's batches cannot be determined."""
        if self._index_key is None and not isinstance(loader, IndexedLoader):
            raise self._build_error(_get_rejection_reason(loader))

    def read_indices(self, bound: BoundBatch, loader: Any) -> Tensor:
        """Return the dataset index of each example, on the CPU. Shape: (batch_size,)."""
        self.validate_loader(loader)
        indices: list[Any]
        if self._index_key is None:
            indices = [index.item() if isinstance(index, Tensor) else index for index in loader.latest_indices]
        else:
            path = batches.find_entry(bound.batch, self._index_key, (), 0, "index")
            indices = batches.get_entry(bound.batch, path).tolist()
        if len(indices) != len(bound) or not all(isinstance(index, Integral) and int(index) >= 0 for index in indices):
            raise self._build_error(
                f"a batch of {len(bound)} came with {len(indices)} indices, starting with {indices[:3]}; each example "
                "needs one non-negative integer"
            )
        # A changed label is the only sign of a collate_fn that reorders, or of a dataset that ignores the index.
        # Soft labels are exempt, since MixUp changes them.
        if self._index_key is None and bound.y.ndim == 1:
            for index, label in zip(indices, bound.y.tolist(), strict=True):
                if self._label_by_index.setdefault(index, label) != label:
                    raise self._build_error(
                        f"index {index} came with the labels {self._label_by_index[index]} and {label}, so the dataset "
                        "or its collate_fn samples or reorders examples"
                    )
        return torch.tensor(indices, dtype=torch.long, device="cpu")

    def _build_error(self, reason: str | None) -> ValueError:
        return ValueError(
            f"{self._method_name} stores a value per example and needs dataset indices, but {reason}. Return the "
            "index with each example, as in `return x, y, index`, and pass index_key=2."
        )


def _get_rejection_reason(loader: Any) -> str | None:
    if not isinstance(loader, DataLoader):
        return f"the training data is a {type(loader).__name__} and not one DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "an iterable dataset has no indices"
    if loader.batch_sampler is None:
        return "with batch_size=None the dataset builds the batches itself"
    if not loader.in_order or hasattr(loader, "load_state_dict"):
        return "this loader can yield batches out of its sampler's order"
    return None
