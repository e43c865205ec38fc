import random
from dataclasses import dataclass

import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler

from lightning_adv.callbacks.loaders import ExampleIndexer
from lightning_adv.utils.distributed import RankGroup

VALUES = torch.arange(11)


class SortingBatchSampler(Sampler):
    """Regroups its sampler's items, as bucketing by length does."""

    def __init__(self, sampler, shuffle=False):
        self.sampler = sampler
        self.random = random.Random(0) if shuffle else None

    def __iter__(self):
        indices = sorted(self.sampler)
        if self.random is not None:
            self.random.shuffle(indices)
        return iter(BatchSampler(indices, 3, False))


class DistributedBatchSampler(DistributedSampler):
    def __iter__(self):
        return iter(BatchSampler(list(super().__iter__()), 3, False))

    def __len__(self):
        return -(-self.num_samples // 3)


@dataclass(frozen=True)
class SimulatedGroup(RankGroup):
    """Answers `gather` with prepared values, one list per call."""

    answers: object = None

    def gather(self, value):
        gathered = next(self.answers)
        assert gathered[self.rank] == value
        return gathered


def create_sampler(data, rank, cls=DistributedSampler, shuffle=False):
    return cls(data, num_replicas=3, rank=rank, shuffle=shuffle)


def collect_examples(loader, group):
    """Return the values that are not padding, by their assigned index."""
    indexer = ExampleIndexer(loader, group)
    pairs = [
        pair
        for batch in loader
        for pair in zip(indexer.assign_indices(len(batch)).tolist(), batch.tolist(), strict=True)
    ]
    return [(index, value) for index, value in pairs if index >= 0]


LOADERS = {
    "batch_size": lambda rank: DataLoader(VALUES, 3, sampler=create_sampler(VALUES, rank)),
    "shuffled": lambda rank: DataLoader(VALUES, 3, sampler=create_sampler(VALUES, rank, shuffle=True)),
    "wrapped sampler": lambda rank: DataLoader(
        VALUES, 3, sampler=create_sampler(range(11), rank, DistributedSamplerWrapper)
    ),
    "batch sampler as sampler": lambda rank: DataLoader(
        VALUES, None, sampler=BatchSampler(create_sampler(VALUES, rank), 3, False)
    ),
    "regrouped": lambda rank: DataLoader(VALUES, batch_sampler=SortingBatchSampler(create_sampler(VALUES, rank))),
    "subclass": lambda rank: DataLoader(VALUES, batch_sampler=create_sampler(VALUES, rank, DistributedBatchSampler)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_each_example_gets_exactly_one_index(name):
    examples = [pair for rank in range(3) for pair in collect_examples(LOADERS[name](rank), RankGroup(rank, 3))]
    indices, values = zip(*examples, strict=True)
    assert sorted(indices) == sorted(values) == VALUES.tolist()


def test_prebatched_data_keeps_its_order_and_drops_repeated_batches():
    batches = VALUES.split([3, 1, 2, 5])
    examples = []
    for rank in range(3):
        loader = DataLoader(batches, None, sampler=create_sampler(batches, rank))
        examples += collect_examples(loader, SimulatedGroup(rank, 3, answers=iter([[3, 1, 2], [5, 0, 0]])))
    assert sorted(examples) == [(value, value) for value in range(11)]


def test_padding_item_that_collates_to_several_rows_is_dropped():
    items = torch.arange(10).split(2)
    loaders = [DataLoader(items, 2, sampler=create_sampler(items, rank), collate_fn=torch.cat) for rank in range(3)]
    values = [value for rank, loader in enumerate(loaders) for _, value in collect_examples(loader, RankGroup(rank, 3))]
    assert sorted(values) == list(range(10))


def test_padding_in_unrepeatable_order_is_rejected():
    loader = DataLoader(VALUES, batch_sampler=SortingBatchSampler(create_sampler(VALUES, 0), shuffle=True))
    with pytest.raises(ValueError, match="SortingBatchSampler yields another order"):
        ExampleIndexer(loader, RankGroup(0, 3))
