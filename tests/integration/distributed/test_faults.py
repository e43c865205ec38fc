"""One rank fails in the second epoch. All ranks must exit, and a new run must resume from the last checkpoint."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from fsspec.implementations.local import LocalFileOpener
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_adv import Linf, methods
from lightning_adv.callbacks import RobustEvaluation
from tests.helpers import assert_same_weights
from tests.integration.distributed.helpers import (
    DisableShuffle,
    Module,
    build_distributed_trainer,
    build_labeled_loader,
    get_full_state_dict,
    get_memory_options,
    select_cases,
)
from tests.integration.distributed.ranks import LOOPBACK_ENVIRONMENT, TIMEOUT_SECONDS, RankPool
from tests.methods.cases import build_training_callback

FAULTS = [
    (strategy, fault, phase, rank)
    for strategy, fault in itertools.product(["ddp", "fsdp", "fsdp2/unit"], ["SIGTERM", "SIGKILL", "raise"])
    for phase, rank in [("attack", 0), ("attack", 1), ("evaluation", 1), ("save", 0)]
]
DEFAULT_FAULTS = [("ddp", "SIGTERM", "attack", 1), ("ddp", "SIGKILL", "save", 0), ("fsdp", "SIGTERM", "save", 0)]
DEFAULT_FAULTS += [("fsdp2/unit", "SIGKILL", "attack", 1), ("fsdp2/unit", "raise", "attack", 0)]


class FaultInjector(L.Callback):
    def __init__(self, fault, phase, rank):
        self.fault = fault
        self.phase = phase
        self.rank = rank
        self.is_armed = False

    def on_train_start(self, trainer, module):
        def inject_in_forward(layer, inputs):
            if not layer.training and torch.is_grad_enabled():
                self.inject_fault("attack" if trainer.training else "evaluation")

        def write(file, content):
            file.f.write(content[: len(content) // 2])
            file.f.flush()
            self.inject_fault("save")
            file.f.write(content[len(content) // 2 :])

        module.net[0].register_forward_pre_hook(inject_in_forward)
        LocalFileOpener.write = write

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.is_armed |= (trainer.current_epoch, batch_idx, trainer.global_rank) == (1, 1, self.rank)

    def inject_fault(self, phase):
        if self.is_armed and phase == self.phase:
            self.is_armed = False
            Path("injected").touch()
            if self.fault == "raise":
                raise KeyError("injected on one rank")
            os.kill(os.getpid(), getattr(signal, self.fault))


def fit(strategy, *callbacks, path=None, **checkpoint_options):
    library_callbacks = (
        build_training_callback(methods.MMA(bisections=2), **get_memory_options(strategy)),
        RobustEvaluation(Linf(0.01), **get_memory_options(strategy)),
    )
    saver = ModelCheckpoint(
        ".", "model", enable_version_counter=False, **checkpoint_options
    )  # Each save replaces the only file.
    options = {"enable_checkpointing": True, "max_epochs": 3, "num_sanity_val_steps": 0}
    trainer = build_distributed_trainer(strategy, *library_callbacks, DisableShuffle(), saver, *callbacks, **options)
    trainer.fit(Module(), build_labeled_loader(24), build_labeled_loader(4), ckpt_path=path, weights_only=True)
    return get_full_state_dict(trainer)


@pytest.fixture(scope="module")
def expected_weights(two_ranks, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("undisturbed"))
        return two_ranks(fit, "ddp")[0]


def assert_training_resumes(ranks, strategy, expected_weights):
    assert Path("injected").exists()
    assert torch.load("model.ckpt", weights_only=True)["epoch"] < 2
    assert_same_weights(ranks(fit, strategy, path="model.ckpt")[0], expected_weights)


@pytest.mark.parametrize(("strategy", "fault", "phase", "rank"), select_cases(FAULTS, DEFAULT_FAULTS))
def test_all_ranks_exit_and_training_resumes(two_ranks, expected_weights, strategy, fault, phase, rank):
    codes = RankPool(2).collect_exit_codes(fit, strategy, FaultInjector(fault, phase, rank))
    assert None not in codes, "a rank timed out"
    if fault == "SIGTERM":
        assert codes == [0, 0], "Lightning ends a run on SIGTERM without an error"
    else:
        assert codes[rank] == (1 if fault == "raise" else -signal.SIGKILL)
        assert codes[1 - rank] != 0
    assert_training_resumes(two_ranks, strategy, expected_weights)


def fit_with_save_on_sigterm(strategy):
    fit(strategy, FaultInjector("SIGTERM", "attack", 1), save_on_exception=True)


@pytest.mark.parametrize("strategy", select_cases(["ddp", "fsdp", "fsdp2"], ["fsdp2"]))
def test_sigterm_allows_collective_mid_epoch_checkpoint(two_ranks, expected_weights, strategy):
    assert RankPool(2).collect_exit_codes(fit_with_save_on_sigterm, strategy) == [0, 0]
    saved = torch.load("model.ckpt", weights_only=True)
    assert (saved["epoch"], saved["global_step"]) == (1, 5)
    assert saved["callbacks"]["AdversarialTraining"]["method"]["radius_shares"].isfinite().tolist() == [True] * 24
    resumed = two_ranks(fit, strategy, path="model.ckpt")[0]
    assert torch.load("model.ckpt", weights_only=True)["global_step"] == 9
    # Only approximately equal, since Lightning restarts the loader at its first batch.
    assert_same_weights(resumed, expected_weights, 0.1)


@pytest.mark.parametrize(
    "case", select_cases([("SIGTERM", "attack", 0), ("SIGKILL", "save", 0), ("raise", "attack", 1)], [])
)
def test_launched_script_exits_and_training_resumes(two_ranks, expected_weights, request, case):
    Path("script.py").write_text(f"from {__name__} import FaultInjector, fit\nfit('ddp', FaultInjector{case})")
    environment = os.environ | LOOPBACK_ENVIRONMENT | {"PYTHONPATH": str(request.config.rootpath), "RANKS": "2"}
    # The ranks share the pipe, so this returns only when both have exited.
    subprocess.run([sys.executable, "script.py"], env=environment, capture_output=True, timeout=TIMEOUT_SECONDS)
    assert_training_resumes(two_ranks, "ddp", expected_weights)
