"""Datasets with known poisons, for testing a defense. The wrapped dataset is never modified."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_adv.poisoning.triggers import Trigger
from lightning_adv.utils import batches
from lightning_adv.utils.rng import create_keyed_generator
from lightning_adv.utils.validation import validate_int


class Poisoned(Dataset[Any]):
    """`dataset` with a random fraction of its examples relabeled as `target`, and optionally given a `trigger`.

    With a trigger this is a backdoor attack, and without one a label-flipping attack.

    Args:
        dataset: A map-style dataset of tuples, dicts or dataclasses that hold an input tensor and a class index.
        trigger: Such as `Patch()` or `Blend()`. It is applied after the dataset's own transform.
        target: The label of the poisons.
        source: The class that they are taken from. By default every class but the target.
        share: Their fraction of the whole dataset.
        seed: The seed of the choice of examples.
        input_key: The index or key of the input in an item, if it is not first or under a common key.
        label_key: The same for the label.

    Attributes:
        poisons: Their indices, ascending.

    Examples:
        >>> data = torch.utils.data.TensorDataset(torch.zeros(10, 8, 8), torch.arange(10) % 2)
        >>> flipped = Poisoned(data, target=1, share=0.2)
        >>> [(int(data[i][1]), int(flipped[i][1])) for i in flipped.poisons]
        [(0, 1), (0, 1)]
    """

    def __init__(
        self,
        dataset: Any,
        trigger: Trigger | None = None,
        *,
        target: int,
        source: int | None = None,
        share: float = 0.01,
        seed: int = 0,
        input_key: batches.Key | None = None,
        label_key: batches.Key | None = None,
    ) -> None:
        self.dataset = dataset
        self.trigger = trigger
        self.target = validate_int(target, "target", 0)
        self.input_key = input_key
        self.label_key = label_key
        if source == target:
            raise ValueError(f"source and target are both {target}. They must differ.")
        if not 0 < share <= 1 or not (count := round(share * len(dataset))):
            raise ValueError(f"share must be at most 1 and cover one of the {len(dataset)} examples, not {share!r}.")
        self._poisons: set[int] = set()
        # In random order and only as far as needed, since reading an item may decode an image.
        for index in torch.randperm(len(dataset), generator=create_keyed_generator("cpu", "poison", seed)).tolist():
            label = int(torch.as_tensor(self._find_label(dataset[index])[1]))
            if label != target and source in (None, label):
                self._poisons.add(index)
                if len(self._poisons) == count:
                    break
        else:
            raise ValueError(
                f"share={share} asks for {count} poisons, and only {len(self._poisons)} examples can be taken from "
                f"source={source}. share is a fraction of the whole dataset, not of the class."
            )
        self.poisons = torch.tensor(sorted(self._poisons))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int | Tensor) -> Any:
        position = range(len(self))[int(index)]
        item = self.dataset[position]
        if position not in self._poisons:
            return item
        if self.trigger is not None:
            path = batches.find_input(item, self.input_key)
            item = batches.replace_entry(item, path, self.trigger(batches.get_entry(item, path)))
        path, label = self._find_label(item)
        return batches.replace_entry(item, path, _fill_label(label, self.target))

    def _find_label(self, item: Any) -> tuple[batches.Path, Any]:
        # Before collation, a label is often a Python number or an array.
        tensors = item
        for key, value in batches.get_entries(item).items():
            if isinstance(value, Real) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
                tensors = batches.replace_entry(tensors, (key,), torch.tensor(value))
        path = batches.find_label(tensors, self.label_key)
        if batches.get_entry(tensors, path).numel() != 1:
            raise ValueError("Poisoned requires one class index per example, not one-hot or multilabel targets.")
        return path, batches.get_entry(item, path)


def _fill_label(label: Any, target: int) -> Any:
    """Return `target` in the type and shape of `label`."""
    if isinstance(label, Tensor):
        return torch.full_like(label, target)
    return np.full_like(label, target) if isinstance(label, np.ndarray) else type(label)(target)
