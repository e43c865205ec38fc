"""AdvProp's auxiliary BatchNorm in optimizer steps and checkpoints, under each strategy."""

import itertools
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_adv import methods
from tests.helpers import assert_same_weights
from tests.integration.distributed.features import FSDP, FSDP2, get_scaler_options
from tests.integration.distributed.helpers import (
    SHARDED,
    STRATEGIES,
    ShardingMixin,
    build_distributed_trainer,
    get_full_state_dict,
    get_memory_options,
    get_sharded_checkpoint_options,
    select_cases,
)
from tests.methods import reference
from tests.methods.cases import build_training_callback

ADAM = partial(torch.optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.1)
# Options of the Trainer, the module and the reference, and the strategies that support them.
VARIANTS = {
    "running statistics": ({}, {"frozen": False}, {}, STRATEGIES),
    "separate unit": ({}, {"units": (nn.BatchNorm2d,)}, {}, SHARDED),
    # Lightning cannot save a full checkpoint of flat parameters.
    "flat parameters": ({"fsdp": {"use_orig_params": False} | get_sharded_checkpoint_options("fsdp")}, {}, {}, FSDP),
    "frozen bias": ({}, {"fixed_bias": True}, {}, STRATEGIES),
    "accumulation": ({"accumulate_grad_batches": 2}, {"micro_batches": 2}, {}, STRATEGIES),
    "clipping by value": (
        {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
        {},
        {"clip": partial(nn.utils.clip_grad_value_, clip_value=0.02)},
        STRATEGIES,
    ),
    "clipping by norm": (
        {"gradient_clip_val": 0.5},
        {},
        {"clip": partial(nn.utils.clip_grad_norm_, max_norm=0.5)},
        ["ddp", *FSDP2],
    ),
    "foreach": ({}, {"optimizer": partial(ADAM, foreach=True)}, {"optimizer": ADAM}, STRATEGIES),
    "fused": ({}, {"optimizer": partial(ADAM, fused=True)}, {"optimizer": ADAM}, STRATEGIES),
}


class Module(ShardingMixin, reference.Module):
    def __init__(
        self,
        frozen=True,
        units=(nn.Conv2d,),
        fixed_bias=False,
        micro_batches=1,
        optimizer=reference.SGD,
        dtype=torch.float64,
    ):
        super().__init__(frozen)
        self.units = units
        self.micro_batches = micro_batches
        self.optimizer = optimizer
        self.net.to(dtype)[1].bias.requires_grad_(not fixed_bias)
        self.input_dtype = dtype

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0].to(self.input_dtype), batch[1]

    def configure_optimizers(self):
        return self.optimizer(self.trainer.model.parameters())

    def train_dataloader(self):
        loader = super().train_dataloader()
        return DataLoader(loader.dataset, loader.batch_size // self.micro_batches, sampler=loader.sampler)


def fit(strategy, options=(), module_options=(), path=None, method=None):
    """Return the main and auxiliary tensors. Saves a checkpoint after each epoch and after the fit."""
    callback = build_training_callback(method or methods.AdvProp(), **get_memory_options(strategy))
    module = Module(**dict(module_options))
    options = dict(options)
    if strategy in FSDP:
        options["fsdp"] = {"auto_wrap_policy": set(module.units)} | options.get("fsdp", {})
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    trainer = build_distributed_trainer(
        strategy, callback, saver, **{"max_epochs": reference.EPOCHS, "enable_checkpointing": True} | options
    )
    trainer.fit(module, ckpt_path=path, weights_only=True)
    trainer.save_checkpoint("after.ckpt")
    main = {name.removeprefix("net."): value for name, value in get_full_state_dict(trainer).items()}
    auxiliary = {key.removeprefix("twin/net.1."): value.cpu() for key, value in callback.state_dict()["method"].items()}
    return main, auxiliary


def fit_reference(ranks, frozen=True, fixed_bias=False, **options):
    expected = reference.AdvProp(frozen)
    expected.net[1].bias.requires_grad_(not fixed_bias)
    expected.fit(ranks, **options)
    return expected.net.state_dict(), expected.auxiliary.state_dict()


ALL_VARIANTS = [(name, strategy) for name, (*_, strategies) in VARIANTS.items() for strategy in strategies]
DEFAULT_VARIANTS = [("running statistics", "fsdp/unit"), ("separate unit", "fsdp"), ("accumulation", "fsdp2/unit")]
DEFAULT_VARIANTS += [("clipping by norm", "fsdp2"), ("frozen bias", "fsdp")]


@pytest.mark.parametrize(("name", "strategy"), select_cases(ALL_VARIANTS, DEFAULT_VARIANTS))
def test_main_and_auxiliary_tensors_match_reference(two_ranks, name, strategy):
    options, module_options, settings, _ = VARIANTS[name]
    frozen = module_options.get("frozen", True)
    fixed_bias = module_options.get("fixed_bias", False)
    expected, expected_auxiliary = fit_reference(2, frozen, fixed_bias, **settings)
    (main, auxiliary), (_, other_auxiliary) = two_ranks(fit, strategy, options, module_options)
    assert_same_weights(main, expected, 1e-8)
    if fixed_bias:
        del expected_auxiliary["bias"]
    assert_same_weights(auxiliary, expected_auxiliary, 1e-8)
    assert_same_weights(auxiliary, other_auxiliary, 0)


def fit_in_half_precision(strategy, scale):
    return fit(strategy, get_scaler_options(strategy, scale), {"dtype": torch.float32})


@pytest.mark.parametrize("strategy", select_cases(STRATEGIES, ["fsdp"]))
def test_loss_scaler_unscales_and_skips_auxiliary_gradients(two_ranks, strategy):
    _, expected = fit_reference(2)
    start = reference.build_network()[1].state_dict()
    auxiliary = two_ranks(fit_in_half_precision, strategy, 256)[0][1]
    for name in ("weight", "bias"):
        assert (auxiliary[name] - expected[name]).norm() < 0.1 * (start[name] - expected[name]).norm()
    # Every step overflows.
    for main, auxiliary in two_ranks(fit_in_half_precision, strategy, 2.0**60):
        assert auxiliary["weight"].tolist() == main["1.weight"].tolist() == start["weight"].tolist()


CHECKPOINT_CASES = [("ddp", True), *itertools.product(SHARDED, (True, False))]


@pytest.mark.parametrize(("strategy", "is_full"), select_cases(CHECKPOINT_CASES, [("fsdp", True), ("fsdp2", False)]))
def test_resumed_run_matches_uninterrupted_run(two_ranks, strategy, is_full):
    options = {} if is_full else {"fsdp": get_sharded_checkpoint_options(strategy)}
    module_options = {"optimizer": ADAM}
    two_ranks(fit, strategy, options | {"max_epochs": 1}, module_options)
    for path in ("after.ckpt", "epoch=0.ckpt"):
        for actual, expected in zip(
            two_ranks(fit, strategy, options, module_options, path)[0], fit_reference(2, optimizer=ADAM), strict=True
        ):
            assert_same_weights(actual, expected, 1e-8)


STRATEGY_CHANGES = [("ddp", "fsdp"), ("ddp", "fsdp2"), ("fsdp", "none"), ("fsdp2", "none")]


@pytest.mark.parametrize(("first_strategy", "second_strategy"), select_cases(STRATEGY_CHANGES, [("fsdp2", "none")]))
def test_full_checkpoint_resumes_with_different_strategy(two_ranks, first_strategy, second_strategy):
    two_ranks(fit, first_strategy, {"max_epochs": 1})
    resumed = (
        fit(second_strategy, path="epoch=0.ckpt")
        if second_strategy == "none"
        else two_ranks(fit, second_strategy, path="epoch=0.ckpt")[0]
    )
    for actual, expected in zip(resumed, fit_reference(2), strict=True):
        assert_same_weights(actual, expected, 1e-8)


@pytest.mark.parametrize("strategy", select_cases(["ddp", "fsdp", "fsdp2"], []))
def test_auxiliary_tensors_start_from_loaded_model_if_checkpoint_has_none(two_ranks, strategy):
    trained, _ = two_ranks(fit, strategy, {"max_epochs": 1}, method=methods.Madry())[0]
    # Clipping reduces the gradients to nothing, so the auxiliary tensors keep their initial values.
    options = {"max_epochs": 2, "gradient_clip_val": 1e-30, "gradient_clip_algorithm": "value"}
    _, auxiliary = two_ranks(fit, strategy, options, path="after.ckpt")[0]
    assert not torch.equal(trained["1.weight"], reference.build_network()[1].weight)
    assert_same_weights(auxiliary, {name: trained[f"1.{name}"] for name in auxiliary}, 1e-12)
