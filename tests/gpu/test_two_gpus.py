"""The checks of tests/integration/distributed, on GPUs and with Lightning's own FSDPStrategy."""

import pytest
from torch import nn

from lightning_adv import methods
from tests.helpers import assert_same_weights
from tests.integration.distributed import test_collectives, test_evaluation, test_features
from tests.integration.distributed.features import fit_with_feature
from tests.integration.distributed.helpers import (
    SHARDED,
    STRATEGIES,
    DisableShuffle,
    Module,
    build_distributed_trainer,
    build_labeled_loader,
    build_network,
    get_full_state_dict,
    get_memory_options,
)
from tests.methods.cases import build_training_callback


@pytest.mark.parametrize(("name", "strategy"), test_features.ALL_FEATURE_CASES)
def test_trainer_feature_matches_the_cpu_reference(two_gpus, name, strategy):
    assert_same_weights(two_gpus(fit_with_feature, strategy, name, "Madry")[0], fit_with_feature("none", name), 1e-8)


@pytest.mark.parametrize("method", ["TRADES", "MMA", "AWP"])
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_sharded_method_matches_ddp(two_gpus, strategy, method):
    actual, expected = (two_gpus(fit_with_feature, name, "accumulation", method)[0] for name in (strategy, "ddp"))
    assert_same_weights(actual, expected, 1e-8)


@pytest.mark.parametrize(("precision", "strategy"), test_features.PRECISIONS)
def test_attack_is_strong_in_each_precision(two_gpus, precision, strategy):
    test_features.test_attack_is_strong_and_changes_only_the_batch_in_each_precision(two_gpus, precision, strategy)


@pytest.mark.parametrize("strategy", SHARDED)
def test_unequal_pass_counts_do_not_deadlock(two_gpus, strategy):
    assert_same_weights(
        two_gpus(test_collectives.fit_with_unequal_passes, strategy)[0],
        two_gpus(test_collectives.fit_with_unequal_passes, "ddp")[0],
        1e-8,
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_full_evaluation_matches_one_gpu(two_gpus, device, monkeypatch, strategy):
    monkeypatch.setenv("ACCELERATOR", device)
    expected = test_evaluation.run_full_evaluation("none")
    test_evaluation.assert_same_results(two_gpus(test_evaluation.run_full_evaluation, strategy), expected)


def fit_with_batch_norm(strategy):
    is_distributed = strategy != "none"
    norm = nn.BatchNorm1d(3).double()
    # Converted here, since ModelParallelStrategy ignores sync_batchnorm=.
    module = Module(
        nn.Sequential(build_network(), nn.SyncBatchNorm.convert_sync_batchnorm(norm) if is_distributed else norm)
    )
    trainer = build_distributed_trainer(
        strategy,
        build_training_callback(methods.ATES(), **get_memory_options(strategy)),
        *[DisableShuffle()] * is_distributed,
        max_epochs=2,
    )
    trainer.fit(module, build_labeled_loader())
    return get_full_state_dict(trainer)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sync_batch_norm_matches_one_process(two_gpus, device, strategy):
    if device != "cuda":
        pytest.skip("SyncBatchNorm has no kernels for a CPU")
    assert_same_weights(two_gpus(fit_with_batch_norm, strategy)[0], fit_with_batch_norm("none"), 1e-7)
