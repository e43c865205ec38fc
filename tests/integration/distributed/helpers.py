"""A small network, and Trainers for each distributed strategy. The strategy "none" is a single process."""

import os
from contextlib import nullcontext
from types import MappingProxyType
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.plugins import FSDPPrecision
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import PlainModule, build_trainer, generate_images
from tests.integration.distributed.ranks import is_sharing_gpu

# The suffix "/unit" sets gathered_gib=0, so that the attack gathers units on demand.
SHARDED = ["fsdp", "fsdp/unit", "fsdp2", "fsdp2/unit"]
STRATEGIES = ["ddp", *SHARDED]


RUNS_FULL_MATRIX = bool(os.environ.get("LIGHTNING_ADV_MATRIX"))


def select_cases(all_cases, default_cases):
    """Return `all_cases` under `make matrix`, and otherwise the subset `default_cases`."""
    all_cases = list(all_cases)
    default_cases = list(default_cases)
    assert all(case in all_cases for case in default_cases)
    return all_cases if RUNS_FULL_MATRIX else default_cases


def get_accelerator():
    return os.environ.get("ACCELERATOR", "cpu")


def get_world_size():
    return int(os.environ.get("RANKS", 1))


def get_memory_options(strategy):
    return {"gathered_gib": 0} if strategy.endswith("/unit") else {}


def get_sharded_checkpoint_options(strategy):
    """Return the strategy's options for checkpoints with one file per rank."""
    return {"save_distributed_checkpoint": True} if strategy.startswith("fsdp2") else {"state_dict_type": "sharded"}


class Block(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        self.norm = nn.LayerNorm(11)
        self.up = nn.Linear(11, 7)
        self.down = nn.Linear(7, 11)
        self.recompute = recompute

    def forward(self, x):
        return x + (checkpoint(self.branch, x, use_reentrant=False) if self.recompute else self.branch(x))

    def branch(self, x):
        return self.down(self.up(self.norm(x)).tanh())


def build_network(dtype=torch.float64, recompute=False):
    """Layer sizes shard unevenly over 2 or 3 ranks, and examples are independent of their batch."""
    torch.manual_seed(1)
    blocks = [Block(recompute) for _ in range(3)]
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 11), *blocks, nn.Linear(11, 3)).to(dtype)


def build_labeled_loader(count=32, dtype=torch.float64, batch=8):
    """`batch` is the global batch size. Most labels are the untrained network's predictions."""
    x, y = generate_images(count)
    y = torch.where(torch.arange(count) % 6 == 5, y, build_network(torch.float32)(x).argmax(1))
    return DataLoader(TensorDataset(x.to(dtype), y), max(batch // get_world_size(), 1))


class ShardingMixin:
    """Under ModelParallelStrategy, each layer of a type in `units` becomes a unit, and the root holds the rest."""

    units = (Block, nn.Conv2d)
    sharding = MappingProxyType({})

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy) and not hasattr(self.net, "reshard"):
            for layer in [*(layer for layer in self.net.modules() if isinstance(layer, self.units)), self.net]:
                fully_shard(layer, mesh=self.device_mesh["data_parallel"], **self.sharding)


class Module(ShardingMixin, PlainModule):
    def __init__(self, net=None, **sharding):
        super().__init__(build_network() if net is None else net, lr=0.05)
        self.sharding = sharding


class CpuFSDP(FSDPStrategy):
    """Lightning's strategy requires CUDA, and passes FSDP a device index, which a CPU lacks."""

    def _setup_model(self, model):
        init = FullyShardedDataParallel.__init__
        FullyShardedDataParallel.__init__ = lambda *a, **options: init(*a, **options | {"device_id": self.root_device})
        try:
            return super()._setup_model(model)
        finally:
            FullyShardedDataParallel.__init__ = init

    def optimizer_state(self, optimizer):
        # FSDP gathers each of Adam's moments into one buffer, and relies on cpu() to copy it, as it does on a GPU.
        with mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):
            return super().optimizer_state(optimizer)


class PassThroughPrecision(FSDPPrecision):
    """Leaves a float64 model unchanged. FSDPPrecision has no such setting."""

    mixed_precision_config = None

    def convert_module(self, module):
        return module

    def convert_input(self, data):
        return data

    def forward_context(self):
        return nullcontext()

    module_init_context = forward_context


def build_distributed_trainer(strategy, *callbacks, fsdp=None, **options):
    """Return a Trainer on all ranks. `fsdp` holds options for either FSDP strategy."""
    base_name = strategy.split("/")[0]
    if base_name == "fsdp":
        if not options.keys() & {"precision", "plugins"}:
            options["plugins"] = [PassThroughPrecision("32-true")]
        settings = {"auto_wrap_policy": set(ShardingMixin.units)} | (fsdp or {})
        options["strategy"] = (FSDPStrategy if get_accelerator() == "cuda" else CpuFSDP)(**settings)
    elif base_name == "fsdp2":
        options["strategy"] = ModelParallelStrategy(
            get_world_size(), 1, **{"save_distributed_checkpoint": False} | (fsdp or {})
        )
    elif base_name == "ddp":
        options["strategy"] = DDPStrategy()
    if is_sharing_gpu():
        options["strategy"].parallel_devices = [torch.device("cuda", 0)] * get_world_size()
        options["devices"] = 1
    return build_trainer(*callbacks, **{"devices": get_world_size(), "accelerator": get_accelerator()} | options)


def get_full_state_dict(trainer: L.Trainer):
    """Return the unsharded `state_dict`, on the CPU."""
    if isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy):
        state = get_model_state_dict(trainer.strategy.model, options=StateDictOptions(full_state_dict=True))
    else:
        state = trainer.lightning_module.state_dict()
    return {name: value.detach().cpu().clone() for name, value in state.items()}


class DisableShuffle(L.Callback):
    """Lightning's sampler would shuffle differently for each world size."""

    def on_train_epoch_start(self, trainer, module):
        trainer.train_dataloader.sampler.shuffle = False
