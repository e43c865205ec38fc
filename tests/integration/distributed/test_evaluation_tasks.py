"""Prebatched data, dense and regression tasks and `max_examples` give the results of one process under DDP."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_adv import PGD, Ensemble, Linf
from lightning_adv.callbacks import RobustEvaluation
from tests.helpers import generate_images
from tests.integration.distributed.helpers import Module, build_distributed_trainer, build_labeled_loader


def run_test(strategy, case):
    """Return the logged metrics, and the report's per-example results and fingerprints."""
    torch.manual_seed(0)
    x = generate_images(7)[0].double()
    options = {"attack": Ensemble(effort=0.2)}
    if case == "dense":
        module = Module(nn.Conv2d(2, 3, 3, padding=1).double())
        y = module(x).argmax(1).masked_fill(x[:, 0] < 0.2, 255)
        loader = DataLoader(TensorDataset(x, y), 2)
        options["ignore_index"] = 255
    elif case == "regression":
        module = Module(nn.Sequential(nn.Flatten(), nn.Linear(72, 2)).double())
        loader = DataLoader(TensorDataset(x, torch.randn(7, 2).double()), 2)
        options["task"] = "regression"
    else:
        module = Module()
        x, y = build_labeled_loader(13).dataset.tensors
        loader = DataLoader(list(zip(x.split([5, 2, 6]), y.split([5, 2, 6]), strict=True)), batch_size=None)
        options = {
            "attack": PGD(steps=1, relative_step_size=0.1),
            "max_examples": 9 if case == "max_examples" else None,
        }
    callback = RobustEvaluation(Linf(0.02), **options)
    (metrics,) = build_distributed_trainer(strategy, callback).test(module, loader, verbose=False)
    return metrics, callback.report.broken_by, callback.report.fingerprints.tolist()


@pytest.mark.parametrize(("case", "count"), [("prebatched", 13), ("max_examples", 9), ("dense", 7), ("regression", 7)])
def test_results_match_single_process(two_ranks, case, count):
    expected_metrics, expected_broken_by, expected_fingerprints = run_test("none", case)
    assert len(expected_broken_by) == count
    for metrics, broken_by, fingerprints in two_ranks(run_test, "ddp", case):
        assert metrics == pytest.approx(expected_metrics, rel=1e-6)
        assert fingerprints == pytest.approx(expected_fingerprints)
        if case != "regression":  # Several rounds reach the same optimum there, and rounding decides between them.
            assert broken_by == expected_broken_by
