"""Fits with one feature of the Trainer or of FSDP each. The tests run them on CPUs and on GPUs."""

from dataclasses import dataclass, field

import lightning as L
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from lightning.pytorch.plugins import FSDPPrecision, MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn import functional as F

from lightning_adv import PGD, Linf, methods
from lightning_adv.callbacks import RobustEvaluation
from tests.helpers import run_reference_pgd
from tests.integration.distributed.helpers import (
    SHARDED,
    STRATEGIES,
    Block,
    DisableShuffle,
    Module,
    build_distributed_trainer,
    build_labeled_loader,
    build_network,
    get_accelerator,
    get_full_state_dict,
    get_memory_options,
)
from tests.methods.cases import build_training_callback
from tests.methods.reference import EPS, STEPS

FSDP = SHARDED[:2]
FSDP2 = SHARDED[2:]
METHODS = {
    "Madry": methods.Madry(),
    "TRADES": methods.TRADES(),
    "MMA": methods.MMA(),
    "ATES": methods.ATES(start=0, end=0.5, gap=0.1),
    "AWP": methods.AWP(methods.TRADES()),
}


@dataclass
class Feature:
    """`trainer` and `callback` also apply to a single process. `fsdp` and `fsdp2` are sharding options."""

    strategies: list = field(default_factory=lambda: STRATEGIES)
    trainer: dict = field(default_factory=dict)
    callback: object = L.Callback
    fsdp: dict = field(default_factory=dict)
    fsdp2: dict = field(default_factory=dict)


# Validation runs in the middle of an accumulation window.
ACCUMULATION = {"accumulate_grad_batches": 3, "val_check_interval": 2}
FEATURES = {
    "accumulation": Feature(trainer=ACCUMULATION),
    "clipping by value": Feature(trainer={"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}),
    "clipping by norm": Feature(["ddp", *FSDP2], {"gradient_clip_val": 0.05}),
    "checkpointing": Feature(),
    "checkpointing policy": Feature(FSDP, fsdp={"activation_checkpointing_policy": {Block}}),
    "compiled blocks": Feature(),
    "compiled module": Feature(["ddp", *FSDP]),
    "EMA": Feature(["ddp"], callback=lambda: EMAWeightAveraging(decay=0.5)),
    "SWA": Feature(["ddp"], callback=lambda: StochasticWeightAveraging(0.02, 1, annealing_epochs=1)),
    "Tuner": Feature(["ddp", *FSDP2]),
    "weights stay gathered": Feature(
        SHARDED, ACCUMULATION, fsdp={"sharding_strategy": "SHARD_GRAD_OP"}, fsdp2={"reshard_after_forward": False}
    ),
    "no sharding": Feature(FSDP, fsdp={"sharding_strategy": "NO_SHARD"}),
    "one unit": Feature(FSDP, fsdp={"auto_wrap_policy": None}),
    "flat parameters": Feature(FSDP, fsdp={"use_orig_params": False}),
    "tied and frozen weights": Feature(),
    "grouped units": Feature(FSDP2),
    "manual optimization": Feature(["ddp", *FSDP2]),
}


class FlatParameterModule(Module):
    def configure_optimizers(self):
        return torch.optim.SGD(self.trainer.model.parameters(), self.lr, momentum=0.9)


class GroupedUnitsModule(Module):
    """Two layers share a unit, and the LightningModule itself is the root."""

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for unit in (list(self.net[2:4]), self.net[4], self):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])


class ManualOptimizationModule(Module):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class ReferenceModule(Module):
    def training_step(self, batch, batch_idx):
        x, y = batch
        x = run_reference_pgd(lambda point: F.cross_entropy(self(point), y, reduction="sum"), x, EPS, STEPS)
        return F.cross_entropy(self(x), y)


class CompiledModule(Module):
    graphs = 0

    def apply_compile(self, compiles_module):
        torch.compiler.reset()
        for block in () if compiles_module else filter(lambda layer: isinstance(layer, Block), self.modules()):
            block.branch = torch.compile(block.branch, backend=self.compile_graph)
        return torch.compile(self, backend=self.compile_graph) if compiles_module else self

    def compile_graph(self, graph, inputs):
        self.graphs += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def on_train_epoch_start(self):
        self.graphs_before_epoch = self.graphs

    def on_train_end(self):
        assert 0 < self.graphs_before_epoch == self.graphs, "nothing was compiled, or the second epoch recompiled"


def fit_with_feature(strategy, name, method=None):
    """Return the weights after two epochs. `method=None` trains `ReferenceModule` without this library's callbacks."""
    feature = FEATURES[name]
    net = build_network(recompute=name == "checkpointing")
    if name == "tied and frozen weights":
        net[2].norm.bias = net[2].down.bias
        net[3].requires_grad_(False)
    callbacks = [feature.callback()]
    module = ReferenceModule(net)
    if method is not None:
        evaluation = RobustEvaluation(Linf(EPS), PGD(steps=2), **get_memory_options(strategy))
        callbacks += [
            build_training_callback(METHODS[method], **get_memory_options(strategy)),
            evaluation,
            DisableShuffle(),
        ]
        module = {
            "flat parameters": FlatParameterModule,
            "manual optimization": ManualOptimizationModule,
            "grouped units": GroupedUnitsModule,
        }.get(name, Module)(net)
        module.sharding = feature.fsdp2
        if name.startswith("compiled"):
            module = CompiledModule(net).apply_compile(compiles_module=name == "compiled module")
    options = {"max_epochs": 2, "num_sanity_val_steps": 0} | feature.trainer
    trainer = build_distributed_trainer(
        strategy, *callbacks, fsdp=feature.fsdp if strategy in FSDP else None, **options
    )
    if name == "Tuner" and method is not None:
        finder = Tuner(trainer).lr_find(
            module, build_labeled_loader(), num_training=3, update_attr=False, early_stop_threshold=None
        )
        assert len(finder.results["loss"]) == 3
    trainer.fit(module, build_labeled_loader(), build_labeled_loader(16))
    return get_full_state_dict(trainer)


class RecordingModule(Module):
    def on_train_start(self):
        self.batches = []

    def training_step(self, batch, batch_idx):
        self.batches.append((batch[0].detach().cpu(), batch[1].cpu()))
        return super().training_step(batch, batch_idx)


class ReplayModule(Module):
    def training_step(self, batch, batch_idx):
        return super().training_step([item.to(self.device) for item in self.batches[batch_idx]], batch_idx)


def get_scaler_options(strategy, scale):
    """Return Trainer options for 16-mixed, which Lightning enables only on GPUs."""
    if strategy not in FSDP:
        return {
            "plugins": [MixedPrecision("16-mixed", get_accelerator(), torch.amp.GradScaler(get_accelerator(), scale))]
        }
    plugin = FSDPPrecision("16-mixed")
    plugin.scaler = ShardedGradScaler(get_accelerator(), scale)
    return {"plugins": [plugin]}


def fit_in_precision(strategy, precision):
    """Return the trained weights, the batches of each step, and the weights from replaying them without a callback."""

    def fit(module, *callbacks):
        # The scale is low enough for no step to be skipped.
        options = get_scaler_options(strategy, 256) if precision == "16-mixed" else {"precision": precision}
        if precision == "policy":
            options = {}
            module.sharding = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
        trainer = build_distributed_trainer(strategy, DisableShuffle(), *callbacks, **options)
        trainer.fit(module, build_labeled_loader(dtype=torch.float32))
        return get_full_state_dict(trainer)

    recorder = RecordingModule(build_network(torch.float32))
    actual = fit(recorder, build_training_callback(methods.Madry(), **get_memory_options(strategy)))
    replay_module = ReplayModule(build_network(torch.float32))
    replay_module.batches = recorder.batches
    return actual, recorder.batches, fit(replay_module)
