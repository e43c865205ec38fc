"""The metrics of `Margins` are independent of the strategy."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from lightning_adv import L2, methods
from lightning_adv.attacks import FMN
from lightning_adv.callbacks import Margins
from tests.integration.distributed.helpers import (
    SHARDED,
    STRATEGIES,
    DisableShuffle,
    Module,
    build_distributed_trainer,
    build_labeled_loader,
    build_network,
    get_memory_options,
    select_cases,
)
from tests.integration.distributed.test_evaluation import build_evaluation_loader
from tests.methods.cases import build_training_callback

THREAT = L2(0.5, bounds=None)


def build_tied_network():
    net = build_network()
    net[2].norm.bias = net[2].down.bias
    return net


def fit_with_margins(strategy, fsdp=None):
    reference = parameters_to_vector(build_tied_network().parameters()).detach()
    margins = Margins(THREAT, reference, attack=FMN(steps=5), every_n_steps=2, **get_memory_options(strategy))
    callbacks = (
        build_training_callback(methods.Madry(), **get_memory_options(strategy)),
        margins,
        *[DisableShuffle()] * (strategy != "none"),
    )
    trainer = build_distributed_trainer(strategy, *callbacks, fsdp=fsdp, num_sanity_val_steps=0)
    module = Module(build_tied_network())
    module.configure_optimizers = lambda: torch.optim.SGD(trainer.model.parameters(), 0.05)
    trainer.fit(module, build_labeled_loader(24, batch=12), build_evaluation_loader(7))
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


CASES = [(strategy, None) for strategy in STRATEGIES] + [("fsdp", {"use_orig_params": False})]


@pytest.mark.parametrize(("strategy", "fsdp"), select_cases(CASES, [("fsdp", None), ("fsdp2/unit", None)]))
def test_margins_during_fit_match_single_process(three_ranks, strategy, fsdp):
    expected = fit_with_margins("none")
    assert len(expected) == 8
    assert 0.999 < expected["val/alignment"] < 0.99999  # Parameters are in the module's order, and have changed.
    for actual in three_ranks(fit_with_margins, strategy, fsdp):
        assert actual == pytest.approx(expected, rel=1e-6)


def build_linear_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 3)).double()


def measure_linear_model(strategy):
    trainer = build_distributed_trainer(
        strategy, Margins(THREAT, build_linear_network()[1].weight.detach(), **get_memory_options(strategy))
    )
    return trainer.test(Module(build_linear_network()), build_evaluation_loader(7), verbose=False)[0]


@pytest.mark.parametrize("strategy", select_cases(SHARDED, ["fsdp2"]))
def test_margins_of_linear_model_are_exact(two_ranks, strategy):
    net = build_linear_network().requires_grad_(False)
    x, y = build_labeled_loader(7).dataset.tensors
    logit_gaps = net(x).gather(1, y[:, None]) - net(x)
    distances = logit_gaps / (net[1].weight[y][:, None] - net[1].weight).norm(dim=2)
    margins = distances.nan_to_num(torch.inf).amin(1)
    expected = {"margin_min": margins.min(), "margin_median": margins.median(), "alignment": torch.tensor(1)}
    expected["weight_norm"] = parameters_to_vector(net.parameters()).norm()
    for actual in two_ranks(measure_linear_model, strategy):
        assert actual == pytest.approx({f"test/{name}": value.item() for name, value in expected.items()}, rel=1e-6)
