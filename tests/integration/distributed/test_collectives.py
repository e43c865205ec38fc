"""The attack's collectives, and unequal pass counts between ranks."""

import gc
import os
import weakref
from collections import Counter

import lightning as L
import pytest
import torch
from torch import nn

from benchmarks.traffic import record_collectives
from lightning_adv import PGD, Linf, methods
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from tests.helpers import assert_same_weights
from tests.integration.distributed.helpers import (
    SHARDED,
    Block,
    DisableShuffle,
    Module,
    build_distributed_trainer,
    build_labeled_loader,
    build_network,
    get_full_state_dict,
    get_memory_options,
    select_cases,
)
from tests.methods.cases import CASES, build_training_callback

METHODS_WITHOUT_COLLECTIVES = ["Madry", "TRADES", "MART", "DynamicAT", "ATES", "RandomFGSM", "NFGSM"]


class AllReduceBatchNorm(nn.BatchNorm1d):
    """All-reduces in train mode like SyncBatchNorm, which has no CPU kernels."""

    def forward(self, x):
        if self.training:
            torch.distributed.all_reduce(torch.zeros(13, dtype=torch.float32, device=x.device))
        return super().forward(x)


def build_batch_norm_network():
    return nn.Sequential(build_network(), AllReduceBatchNorm(3).double())


class CollectiveRecorder(L.Callback):
    """Records the collectives of each step from the third on, after DDP has rebuilt its buckets."""

    def __init__(self):
        self.counts = Counter()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx >= 2:
            self.context = record_collectives()
            self.latest = self.context.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx >= 2:
            self.context.__exit__(None, None, None)
            assert batch_idx == 2 or self.counts == Counter(self.latest)
            self.counts = Counter(self.latest)


def count_step_collectives(strategy, *callbacks, net=build_batch_norm_network):
    recorder = CollectiveRecorder()
    build_distributed_trainer(strategy, *callbacks, recorder).fit(Module(net()), build_labeled_loader(40))
    return recorder.counts


@pytest.mark.parametrize("name", select_cases(METHODS_WITHOUT_COLLECTIVES, ["ATES"]))
def test_attack_adds_no_collective_under_ddp(two_ranks, name):
    method = CASES[name][0]
    for baseline, actual in zip(
        two_ranks(count_step_collectives, "ddp"),
        two_ranks(count_step_collectives, "ddp", build_training_callback(method)),
        strict=True,
    ):
        assert (
            baseline["all_reduce", 8 * sum(weight.numel() for weight in build_batch_norm_network().parameters())] == 1
        )
        # An added loss term takes one more forward pass in train mode.
        assert actual == baseline + Counter({("all_reduce", 4 * 13): method.adds_loss})


@pytest.mark.parametrize("strategy", select_cases(["fsdp", "fsdp2"], ["fsdp2"]))
def test_model_within_memory_limit_is_gathered_once_per_batch(two_ranks, strategy):
    baseline = two_ranks(count_step_collectives, strategy)[0]
    actual = two_ranks(count_step_collectives, strategy, AdversarialTraining(Linf(0.1), PGD(steps=10)))[0]
    added = list((actual - baseline).elements())
    assert not baseline - actual
    assert [name for name, _ in added] == ["all_gather"] * 4
    # Each rank contributes half, and odd sizes are padded.
    assert (
        1
        <= sum(size for _, size in added)
        / (4 * sum(weight.numel() for weight in build_batch_norm_network().parameters()))
        < 1.2
    )


def fit_with_unequal_passes(strategy):
    """Rank 0 runs no attack pass, and higher ranks run increasingly many."""
    rank = int(os.environ["LOCAL_RANK"])
    attack = PGD(steps=3 * rank, restarts=1 + rank, stop_at_win=True)
    callbacks = [
        cls(Linf(0.1), attack, **get_memory_options(strategy)) for cls in (AdversarialTraining, RobustEvaluation)
    ]
    trainer = build_distributed_trainer(strategy, *callbacks, DisableShuffle())
    trainer.fit(Module(build_batch_norm_network()), build_labeled_loader(24, batch=12), build_labeled_loader(1))
    return get_full_state_dict(trainer)


@pytest.mark.parametrize("strategy", select_cases(SHARDED, ["fsdp/unit", "fsdp2"]))
def test_unequal_pass_counts_do_not_deadlock(three_ranks, strategy):
    assert_same_weights(
        three_ranks(fit_with_unequal_passes, strategy)[0], three_ranks(fit_with_unequal_passes, "ddp")[0], 1e-9
    )


def count_max_resident_blocks(strategy, method):
    """Return the largest number of blocks whose gathered weights are in memory at once before the step."""
    started_steps = []

    class StepFlagModule(Module):
        def training_step(self, batch, batch_idx):
            started_steps.append(True)
            return super().training_step(batch, batch_idx)

    module = StepFlagModule()
    storages = {}
    counts = []

    def record_storage(block, *_):
        if not started_steps:
            storages[block] = weakref.ref(block.up.weight.untyped_storage())
            gc.collect(0)
            counts.append(sum(storage() is not None for storage in storages.values()))

    for block in filter(lambda layer: isinstance(layer, Block), module.modules()):
        block.norm.register_forward_hook(lambda *_, block=block: record_storage(block))
    callback = build_training_callback(method, replay=False, **get_memory_options(strategy))
    build_distributed_trainer(strategy, callback).fit(module, build_labeled_loader(8))
    return max(counts)


@pytest.mark.parametrize("kind", select_cases(["fsdp", "fsdp2"], ["fsdp2"]))
@pytest.mark.parametrize("method", [methods.Madry(), methods.AWP()], ids=["Madry", "AWP"])
def test_model_beyond_memory_limit_is_never_fully_gathered(two_ranks, kind, method):
    assert two_ranks(count_max_resident_blocks, kind, method) == [3, 3]
    assert two_ranks(count_max_resident_blocks, f"{kind}/unit", method) == [2, 2]


class RankDependentLayer(nn.ModuleList):
    """Each rank selects a layer by its index, and applies it `1 + rank` times."""

    def forward(self, x):
        rank = int(os.environ["LOCAL_RANK"])
        for _ in range(1 + rank):
            x = x + self[rank % 2](x).tanh()
        return x


class PartlyShardedModule(Module):
    """Under FSDP2, `mix` is in no unit."""

    def __init__(self):
        super().__init__(
            nn.Sequential(build_network(), RankDependentLayer([nn.Linear(3, 3), nn.Linear(3, 3)])).double()
        )
        self.mix = nn.Parameter(torch.eye(3, dtype=torch.float64))

    def forward(self, x):
        return self.net(x) @ self.mix

    def training_step(self, batch, batch_idx):
        self.perturbed_weights = get_full_state_dict(self.trainer)
        raise InterruptedError


def get_awp_weights(strategy):
    torch.manual_seed(0)
    module = PartlyShardedModule()
    attack = PGD(steps=1 + int(os.environ["LOCAL_RANK"]), random_start=False)
    callback = AdversarialTraining(Linf(0.1), attack, methods.AWP(), replay=False, **get_memory_options(strategy))
    with pytest.raises(InterruptedError):
        build_distributed_trainer(strategy, callback, DisableShuffle()).fit(module, build_labeled_loader(12, batch=12))
    return module.perturbed_weights


def test_on_demand_awp_supports_ranks_that_use_different_weights(three_ranks):
    torch.manual_seed(0)
    start = PartlyShardedModule().state_dict()
    expected = three_ranks(get_awp_weights, "ddp")[0]
    for name in ("mix", "net.1.0.weight", "net.1.1.weight"):
        assert (expected[name] - start[name]).norm() / start[name].norm() == pytest.approx(0.01)
    assert_same_weights(three_ranks(get_awp_weights, "fsdp2/unit")[0], expected, 1e-12)
