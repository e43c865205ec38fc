import sys
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from lightning_adv import AdversarialClassifier, methods, networks
from lightning_adv.cli import main
from lightning_adv.data import ImageData
from lightning_adv.recipes import RECIPES
from tests.helpers import build_trainer

CONFIGS = Path(__file__).parents[2] / "examples/configs"
METHOD_CONFIGS = sorted((CONFIGS / "methods").glob("*.yaml"))
SMALL_RUN_OPTIONS = ["--data.name=digits", "--data.num_workers=0", "--data.batch_size=16", "--data.held_out=0.05"]
SMALL_RUN_OPTIONS += ["--trainer.logger=false"]
SMALL_RUN_OPTIONS += ["--trainer.num_sanity_val_steps=0", "--trainer.enable_progress_bar=false"]


@pytest.fixture
def fit(monkeypatch):
    def run_command(configs, *options):
        config_options = [f"--config={path}" for path in configs]
        monkeypatch.setattr(sys, "argv", ["lightning-adv", "fit", *config_options, *SMALL_RUN_OPTIONS, *options])
        main()
        return torch.load("checkpoints/best.ckpt", weights_only=True)

    return run_command


def read_method_config(path):
    model = yaml.safe_load(path.read_text())["model"]
    return model["method"] if "method" in model else RECIPES[model["recipe"]].method.to_config()


def test_every_method_has_example_config():
    names = {config.get("method", config)["name"] for config in map(read_method_config, METHOD_CONFIGS)}
    # GroupDRO needs groups, and SMART and FreeLB are for text. `ImageData` provides neither.
    assert set(methods.__all__) - names == {"Method", "Setup", "Step", "GroupDRO", "SMART", "FreeLB"}


@pytest.mark.parametrize("path", METHOD_CONFIGS, ids=lambda path: path.stem)
def test_example_config_trains_and_saves_best_checkpoint(fit, path, monkeypatch):
    small = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 10))
    monkeypatch.setitem(networks._BUILDERS, "cifar_resnet18", lambda: small)
    options = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=3", "--trainer.limit_val_batches=1"]
    checkpoint = fit([path], *options)
    assert checkpoint["hyper_parameters"]["method"]["name"] == read_method_config(path)["name"]
    assert checkpoint["global_step"] >= 3
    (optimizer,) = checkpoint["optimizer_states"]
    assert all(0 < state["momentum_buffer"].norm() < torch.inf for state in optimizer["state"].values())


def test_best_checkpoint_holds_validated_average(fit):
    checkpoint = fit(
        [CONFIGS / "digits.yaml", CONFIGS / "averaging.yaml"],
        "--model.method={name: Fast}",
        "--model.threat.eps=1/16",
        "--trainer.max_epochs=1",
    )
    states = {key.partition("{")[0]: state for key, state in checkpoint["callbacks"].items()}
    validated = {}
    for weights in ("state_dict", "current_model_state"):
        module = AdversarialClassifier.load_from_checkpoint("checkpoints/best.ckpt")
        module.load_state_dict(checkpoint[weights])
        (metrics,) = build_trainer().validate(module, ImageData("digits", batch_size=16, held_out=0.05), verbose=False)
        validated[weights] = metrics["val/robust_acc"]
    assert validated["state_dict"] == states["ModelCheckpoint"]["best_model_score"] != validated["current_model_state"]
    assert validated["state_dict"] == states["EarlyStopping"]["best_score"]
