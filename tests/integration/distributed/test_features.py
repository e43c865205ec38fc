"""The Trainer's features under each strategy."""

from functools import cache

import pytest
import torch
from torch.nn import functional as F

from tests.helpers import assert_same_weights, run_reference_pgd
from tests.integration.distributed.features import FEATURES, FSDP2, METHODS, fit_in_precision, fit_with_feature
from tests.integration.distributed.helpers import STRATEGIES, build_labeled_loader, build_network, select_cases
from tests.methods.reference import EPS, STEPS

ALL_FEATURE_CASES = [(name, strategy) for name, feature in FEATURES.items() for strategy in feature.strategies]
DEFAULT_FEATURE_CASES = [("accumulation", "ddp"), ("accumulation", "fsdp"), ("accumulation", "fsdp2/unit")]
DEFAULT_FEATURE_CASES += [
    ("clipping by norm", "fsdp2"),
    ("checkpointing", "fsdp2/unit"),
    ("checkpointing policy", "fsdp"),
]
DEFAULT_FEATURE_CASES += [
    ("EMA", "ddp"),
    ("Tuner", "fsdp2"),
    ("weights stay gathered", "fsdp"),
    ("flat parameters", "fsdp/unit"),
]
METHOD_CASES = [
    (name, strategy, method)
    for name, strategy in ALL_FEATURE_CASES
    for method in METHODS
    if strategy != "ddp" and name != "manual optimization" and method != "Madry"
]
PRECISIONS = [
    (item, strategy) for item in ("bf16-mixed", "16-mixed", "bf16-true", "16-true") for strategy in STRATEGIES
]
PRECISIONS += [("policy", strategy) for strategy in FSDP2] + [("64-true", "ddp"), ("32-true", "fsdp")]


@pytest.mark.parametrize(("name", "strategy"), select_cases(ALL_FEATURE_CASES, DEFAULT_FEATURE_CASES))
def test_two_ranks_match_single_process_reference(two_ranks, name, strategy):
    assert_same_weights(two_ranks(fit_with_feature, strategy, name, "Madry")[0], fit_with_feature("none", name), 1e-9)


@cache
def fit_under_ddp(ranks, name, method):
    return ranks(fit_with_feature, "ddp", name, method)[0]


@pytest.mark.parametrize(
    ("name", "strategy", "method"), select_cases(METHOD_CASES, [("weights stay gathered", "fsdp", "AWP")])
)
def test_sharded_method_matches_ddp(two_ranks, name, strategy, method):
    assert_same_weights(
        two_ranks(fit_with_feature, strategy, name, method)[0], fit_under_ddp(two_ranks, name, method), 1e-9
    )


@pytest.mark.parametrize(
    ("precision", "strategy"),
    select_cases(
        PRECISIONS, [("16-mixed", "ddp"), ("bf16-mixed", "fsdp"), ("bf16-true", "fsdp2/unit"), ("policy", "fsdp2")]
    ),
)
def test_attack_is_strong_and_changes_only_the_batch_in_each_precision(two_ranks, precision, strategy):
    (actual, batches, replayed), _ = two_ranks(fit_in_precision, strategy, precision)
    assert_same_weights(actual, replayed, 0)
    net = build_network(torch.float32)
    x, y = build_labeled_loader(dtype=torch.float32).dataset[0:8:2]
    assert (actual["net.1.weight"].float() - net[1].weight).abs().max() > 0.01
    point = batches[0][0].float()
    assert (point - x).abs().max() <= EPS + torch.finfo(batches[0][0].dtype).eps / 2 + 1e-7

    def compute_loss_increase(point):
        return F.cross_entropy(net(point), y) - F.cross_entropy(net(x), y)

    assert compute_loss_increase(point) > 0.9 * compute_loss_increase(
        run_reference_pgd(compute_loss_increase, x, EPS, STEPS)
    )
