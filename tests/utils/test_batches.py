from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch

from lightning_adv.utils import batches

X = torch.rand(4, 3)
Y = torch.arange(4)
Pair = namedtuple("Pair", ["label", "image"])


@dataclass(frozen=True)
class Example:
    first: torch.Tensor
    second: torch.Tensor


@pytest.mark.parametrize(
    "batch",
    [(X, Y), [X, Y, "name"], Pair(Y, X), Example(X, Y), {"image": X, "mask": Y}, {"x": X, "mask": -Y, "label": Y}],
)
def test_entries_are_found_and_replaced_in_a_copy(batch):
    path = batches.find_input(batch)
    assert batches.get_entry(batch, batches.find_label(batch)) is Y
    replaced = batches.replace_entry(batch, path, None)
    assert type(replaced) is type(batch)
    assert batches.get_entry(replaced, path) is None
    assert batches.get_entry(batch, path) is X


def test_select_rows_splits_tensors_and_lists_but_not_constants():
    subset = batches.select_rows({"y": Y, "names": list("abcd"), "mean": X[0]}, 4, torch.tensor([3, 1]))
    assert subset["y"].tolist() == [3, 1]
    assert subset["names"] == ["d", "b"]
    assert torch.equal(subset["mean"], X[0])


def test_ambiguous_input_lists_entries():
    with pytest.raises(ValueError, match=r"'x': Tensor, 'image': Tensor.*input_key="):
        batches.find_input({"x": X, "image": X})
