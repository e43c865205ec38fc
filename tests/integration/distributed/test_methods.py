"""Each method under DDP and sharding, against its reference implementation."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy

from lightning_adv import PGD, Linf, methods
from lightning_adv.callbacks import AdversarialTraining, PoisonAudit, RobustEvaluation
from tests.helpers import PlainModule, assert_same_weights, build_loader, build_trainer
from tests.integration.distributed import helpers
from tests.integration.distributed.helpers import (
    SHARDED,
    STRATEGIES,
    DisableShuffle,
    ShardingMixin,
    build_distributed_trainer,
    build_labeled_loader,
    get_full_state_dict,
    get_memory_options,
    get_sharded_checkpoint_options,
    select_cases,
)
from tests.integration.distributed.ranks import LOOPBACK_ENVIRONMENT
from tests.methods import reference
from tests.methods.cases import CASES, TOLERANCE, AssertRanksAgree, build_training_callback

ALL_CASES = [(name, strategy) for name in CASES for strategy in STRATEGIES]
DEFAULT_CASES = [("TRADES", "fsdp/unit"), ("MART", "fsdp2"), ("DynamicAT", "fsdp2/unit"), ("Free", "fsdp")]
DEFAULT_CASES += [("Fast", "fsdp/unit"), ("AWP(MMA)", "fsdp2"), ("AWP(TRADES)", "fsdp2/unit"), ("AWP", "fsdp/unit")]
DEFAULT_CASES += [("DAJAT", "fsdp2"), *((name, "ddp") for name in CASES)]


class Module(ShardingMixin, reference.Module):
    pass


class StorageReplacingModule(Module):
    """Replaces the weights' storage in the first step, as FSDP2 may do when it pads a shard."""

    def training_step(self, batch, batch_idx):
        if self.global_step == 0:
            self.net._apply(torch.clone)
        return super().training_step(batch, batch_idx)


def fit(strategy, method, module_class=Module):
    replay = None if module_class is Module else False  # A dry run of the step must not replace storage.
    callback = build_training_callback(method, replay=replay, **get_memory_options(strategy))
    trainer = build_distributed_trainer(strategy, callback, max_epochs=reference.EPOCHS)
    trainer.fit(module_class(frozen=True))
    return {name.removeprefix("net."): value for name, value in get_full_state_dict(trainer).items()}


@pytest.mark.parametrize(("name", "strategy"), select_cases(ALL_CASES, DEFAULT_CASES))
def test_method_matches_reference(two_ranks, name, strategy):
    method, build_reference = CASES[name]
    expected = build_reference(frozen=True).fit(ranks=2).net
    results = two_ranks(fit, strategy, method)
    assert_same_weights(results[0], expected, TOLERANCE)
    if strategy == "ddp":
        assert_same_weights(*results, 0)


def test_awp_restores_weights_with_replaced_storage(two_ranks):
    method, build_reference = CASES["AWP"]
    assert_same_weights(fit("none", method, StorageReplacingModule), build_reference(frozen=True).fit().net, TOLERANCE)
    assert_same_weights(
        two_ranks(fit, "fsdp2", method, StorageReplacingModule)[0], build_reference(frozen=True).fit().net, TOLERANCE
    )


@pytest.mark.parametrize("name", select_cases(CASES, []))
def test_method_matches_reference_under_ddp_spawn(name, monkeypatch):
    for variable, value in LOOPBACK_ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    method, build_reference = CASES[name]
    evaluation = RobustEvaluation(Linf(reference.EPS))
    trainer = build_trainer(
        build_training_callback(method), evaluation, devices=2, strategy="ddp_spawn", max_epochs=reference.EPOCHS
    )
    module = reference.Module(frozen=True)
    loader = build_loader(*reference.build_dataset(7).tensors)
    trainer.fit(module, val_dataloaders=loader)
    assert_same_weights(module.net, build_reference(frozen=True).fit(ranks=2).net, TOLERANCE)
    (expected,) = build_trainer(RobustEvaluation(Linf(reference.EPS))).validate(module, loader, verbose=False)
    assert {key: trainer.callback_metrics[key].item() for key in expected} == pytest.approx(expected, nan_ok=True)


def fit_groups(strategy):
    method = methods.GroupDRO(3, 0.5, group_key=1)
    trainer = build_distributed_trainer(
        strategy,
        build_training_callback(method, **get_memory_options(strategy)),
        *[DisableShuffle()] * (strategy != "none"),
    )
    trainer.fit(helpers.Module(), build_labeled_loader())
    return get_full_state_dict(trainer)


@pytest.mark.parametrize("strategy", select_cases(SHARDED, ["fsdp2/unit"]))
def test_group_dro_matches_single_process(two_ranks, strategy):
    assert_same_weights(two_ranks(fit_groups, strategy)[0], fit_groups("none"))


@pytest.mark.skipif(not helpers.RUNS_FULL_MATRIX, reason="spawning is slow: make matrix")
def test_group_dro_matches_single_process_under_ddp_spawn(monkeypatch):
    for variable, value in LOOPBACK_ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    trainer = build_trainer(
        build_training_callback(methods.GroupDRO(3, 0.5, group_key=1)),
        DisableShuffle(),
        devices=2,
        strategy="ddp_spawn",
    )
    module = helpers.Module()
    trainer.fit(module, build_labeled_loader(batch=4))
    assert_same_weights(module, fit_groups("none"))


def build_epoch_checkpoint():
    return ModelCheckpoint(".", "{epoch}", save_top_k=-1)


@pytest.mark.parametrize(
    ("strategy", "is_full"),
    select_cases(
        [("ddp", True), *((item, is_full) for item in SHARDED[::2] for is_full in (True, False))],
        [("ddp", True), ("fsdp2", False)],
    ),
)
def test_radii_are_merged_and_resume_on_three_ranks(two_ranks, three_ranks, strategy, is_full):
    options = None if is_full else get_sharded_checkpoint_options(strategy)
    expected = two_ranks(fit_mma, strategy, None, options)[0]
    resumed = three_ranks(fit_mma, strategy, "epoch=0.ckpt", options)
    assert_same_weights(resumed[0][0], expected[0], TOLERANCE)
    assert len(expected[1].unique()) > 5
    if strategy == "ddp":
        assert_same_weights(fit_mma("none", "epoch=0.ckpt", None)[0], expected[0], TOLERANCE)
    for _, radii in resumed:
        torch.testing.assert_close(radii, expected[1])


def fit_mma(strategy, path, options):
    callback = build_training_callback(methods.MMA())
    trainer = build_distributed_trainer(
        strategy,
        callback,
        DisableShuffle(),
        build_epoch_checkpoint(),
        fsdp=options,
        enable_checkpointing=True,
        max_epochs=2,
    )
    trainer.fit(helpers.Module(), build_labeled_loader(24, batch=12), ckpt_path=path, weights_only=True)
    return get_full_state_dict(trainer), callback.state_dict()["method"]["radius_shares"]


def test_spawned_ranks_with_padding_and_batch_norm_share_all_state(monkeypatch, request):
    for variable, value in (LOOPBACK_ENVIRONMENT | {"PYTHONPATH": str(request.config.rootpath)}).items():
        monkeypatch.setenv(variable, value)
    callback = build_training_callback(methods.AWP(methods.AdvProp(methods.InstanceAdaptive(warmup=0))))
    options = {"devices": 2, "strategy": "ddp_spawn", "enable_checkpointing": True, "precision": "64-true"}
    build_trainer(callback, AssertRanksAgree(), build_epoch_checkpoint(), **options).fit(reference.Module(count=23))
    state = torch.load("epoch=0.ckpt", weights_only=True)["callbacks"]["AdversarialTraining"]["method"]
    assert state["radius_shares"].isfinite().tolist() == [True] * 23


def assert_unsupported_sharding_raises():
    with pytest.raises(ValueError, match="PoisonAudit does not support ModelParallelStrategy"):
        build_distributed_trainer("fsdp2", PoisonAudit(0.1)).fit(Module())
    with pytest.raises(ValueError, match=r"tensor parallelism.*data_parallel_size=2"):
        build_trainer(build_training_callback(methods.Madry()), devices=2, strategy=ModelParallelStrategy(1, 2)).fit(
            Module()
        )


def test_unsupported_sharding_raises_on_every_rank(two_ranks):
    two_ranks(assert_unsupported_sharding_raises)


@pytest.mark.parametrize(
    "callback", [AdversarialTraining(Linf(0.1)), RobustEvaluation(Linf(0.1), PGD())], ids=["fit", "val"]
)
def test_deepspeed_is_rejected(callback):
    # Lightning's class cannot be instantiated without DeepSpeed and a GPU.
    strategy = type(L.pytorch.strategies.DeepSpeedStrategy.__name__, (SingleDeviceStrategy,), {})()
    with pytest.raises(ValueError, match=r"does not support DeepSpeedStrategy.*FSDPStrategy"):
        build_trainer(callback, strategy=strategy).fit(PlainModule(), build_loader(), build_loader())
