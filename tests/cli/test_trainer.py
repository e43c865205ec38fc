import csv
import sys
from pathlib import Path

import fsspec
import pytest
import torch
import yaml

from lightning_adv import AdversarialClassifier, Linf, Report

CONFIGS = Path(__file__).parents[2] / "examples/configs"
DIGITS = ["--config", CONFIGS / "digits.yaml"]
SHORT_RUN = ["--trainer.max_epochs=1", "--trainer.limit_val_batches=1", "--trainer.accelerator=cpu"]
CSV_LOGGER = ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=."]
CUSTOM_CONFIG = """
model:
  class_path: user_code.Module
  init_args: {lr: 0.5}
trainer:
  callbacks:
    - class_path: lightning_adv.callbacks.AdversarialTraining
      init_args: {threat: {name: Linf, eps: 2/255}}
    - class_path: lightning_adv.callbacks.RobustEvaluation
      init_args: {threat: {name: Linf, eps: 4/255}, attack: {name: PGD, steps: 2}}
"""


@pytest.fixture
def run(run_cli):
    """Run a short subcommand and return its log directory."""

    def run_subcommand(*arguments):
        run_cli(*arguments, *SHORT_RUN, *CSV_LOGGER)
        return max(Path("lightning_logs").iterdir())

    return run_subcommand


def read_last_metrics(log_directory):
    return list(csv.DictReader((log_directory / "metrics.csv").read_text().splitlines()))[-1]


def test_fit_then_validate_and_test_with_other_epsilon(run, capsys):
    log_directory = run("fit", *DIGITS)
    checkpoint = log_directory / "checkpoints/best.ckpt"
    assert AdversarialClassifier.load_from_checkpoint(checkpoint, weights_only=True).threat == Linf(0.125)

    metrics = read_last_metrics(run("validate", "--config", log_directory / "config.yaml", "--ckpt_path", checkpoint))
    (state,) = (value for key, value in torch.load(checkpoint)["callbacks"].items() if "ModelCheckpoint" in key)
    assert float(metrics["val/robust_acc"]) == state["best_model_score"] < float(metrics["val/clean_acc"])

    options = ["--model.threat.eps=0.01", "--model.test_attack={name: PGD}", "--trainer.limit_test_batches=1"]
    outputs = ["--report=memory://cli/report.json", "--html=report.html", "--curve=[1/200]", "--resume=progress"]
    metrics = read_last_metrics(run("test", *DIGITS, "--ckpt_path", checkpoint, *options, *outputs))
    report = Report.load("memory://cli/report.json")
    assert (report.radii, report.conditions["checkpoint"]) == ([0.005, 0.01], str(checkpoint))
    assert float(metrics["test/robust_acc"]) == pytest.approx(report.robust_accuracy)
    assert report.robust_accuracy > 0.3
    assert str(report) in capsys.readouterr().out
    assert f"{report.robust_accuracy:.2%}" in Path("report.html").read_text()


@pytest.mark.parametrize(
    "threat", ["{name: linf, eps: 8/255}", "{class_path: lightning_adv.Linf, init_args: {eps: 8/255, bounds: [0, 1]}}"]
)
def test_yaml_with_byte_order_mark_and_crlf(run, threat):
    lines = ["model:", "  model: {name: small_cnn, image_size: 8}", f"  threat: {threat}"]
    lines += ["  method: {name: trades, beta: 1e0}", "  optimizer: {name: sgd, lr: 1e-3}", "trainer: {max_steps: 1}"]
    Path("run.yaml").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    (checkpoint,) = run("fit", "--config", "run.yaml").rglob("*.ckpt")
    module = AdversarialClassifier.load_from_checkpoint(checkpoint)
    assert module.threat == Linf(8 / 255)
    assert (module.hparams.method["name"], module.hparams.method["beta"]) == ("TRADES", 1)
    assert module.configure_optimizers().defaults["lr"] == 0.001


@pytest.mark.filterwarnings("ignore:`ModelCheckpoint.* could not find the monitored key")  # One step, no validation.
def test_cifar10_config_runs(run):
    small = ["--data.name=digits", "--data.num_workers=0", "--data.batch_size=2", "--model.model.channels=1"]
    short = ["--trainer.max_steps=1", "--model.eval_attack={name: FGSM}", "--model.attack.steps=1"]
    log_directory = run("fit", "--config", CONFIGS / "cifar10.yaml", *small, *short)
    assert "eps: 8/255" in (log_directory / "config.yaml").read_text()


def test_argument_overrides_one_key_of_config_at_url(run_cli, capsys):
    fsspec.filesystem("memory").pipe("/cli/run.yaml", (CONFIGS / "cifar10.yaml").read_bytes())
    overrides = ["--model.threat.eps=4/255", "--model.attack.steps=3", "--model.optimizer.lr=0.5"]
    with pytest.raises(SystemExit):
        run_cli("fit", "--config", "memory://cli/run.yaml", *overrides, "--print_config")
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert model["threat"] == {"name": "Linf", "eps": "4/255"}
    assert model["attack"] == {"name": "PGD", "steps": 3, "step_size": "2/255"}
    assert model["optimizer"] == {"name": "SGD", "lr": 0.5, "momentum": 0.9, "weight_decay": 5e-4}


def test_custom_module_and_data_module_from_working_directory(run):
    Path("run.yaml").write_text(CUSTOM_CONFIG)
    log_directory = run("fit", "-c", "run.yaml", "--data=user_code.Data", "--data.count=24")
    (checkpoint,) = log_directory.rglob("*.ckpt")
    assert torch.load(checkpoint)["optimizer_states"][0]["param_groups"][0]["lr"] == 0.5
    run("test", "-c", log_directory / "config.yaml", "--ckpt_path", checkpoint, "--report=report.json")
    report = Report.load("report.json")
    assert (report.count, report.threat["eps"]) == (24, 4 / 255)


def test_custom_module_without_data_uses_its_own_loader(run):
    Path("run.yaml").write_text(CUSTOM_CONFIG)
    run("test", "-c", "run.yaml", "--pretrained=true", "--report=report.json")
    assert Report.load("report.json").count == 5


def test_custom_module_requires_evaluation_callback_for_test(run):
    with pytest.raises(ValueError, match=r"requires a callback.*RobustEvaluation"):
        run("test", "--model", "user_code.Module", "--pretrained=true")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--model.model={class_path: broken.Network}", "No module named 'missing_dependency'"),
        ("--data=broken.Data", "No module named 'missing_dependency'"),
        ("--model.model.class_path=user_code.Netwrk", "cannot import name 'Netwrk'"),
    ],
)
def test_failed_import_raises_original_error(run, argument, message):
    Path("broken.py").write_text("import missing_dependency")
    with pytest.raises(ImportError, match=message):
        run("fit", *DIGITS, argument)


@pytest.mark.parametrize("subcommand", ["validate", "test"])
def test_untrained_weights_are_rejected(run, subcommand):
    with pytest.raises(ValueError, match="without --ckpt_path would score untrained weights"):
        run(subcommand, *DIGITS)


def test_truncated_checkpoint_is_named(run):
    Path("cut.ckpt").write_bytes((CONFIGS.parents[1] / "tests/stored/classifier-0.3.ckpt").read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"cut\.ckpt is truncated"):
        run("test", *DIGITS, "--ckpt_path=cut.ckpt")


def test_normalized_threat_with_unnormalized_images_is_rejected(run):
    with pytest.raises(ValueError, match="not normalized"):
        run("fit", *DIGITS, "--model.threat.mean=0.5", "--model.threat.std=0.2")
    Path("run.yaml").write_text(CUSTOM_CONFIG.replace("eps: 4/255", "eps: 4/255, mean: 0.5, std: 0.2"))
    with pytest.raises(ValueError, match="not normalized"):
        run("fit", "-c", "run.yaml", "--data.name=digits")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer:\n  max_epochs: 1\ntrainer:\n  devices: 1", "'trainer' twice, in lines 1 and 3"),
        ("model:\n\tthreat: {}", r"(?s)run\.yaml is not valid YAML.*line 2"),
        ("- " * 1000, "nested too deeply"),
        ("model:\n  threat: {name: Linf, eps: 0,03}", "',03' in line 2"),
        ("# größe", "must be saved as UTF-8"),
        ("data: {root: photos}", "data.root='photos' requires data.name"),
    ],
    ids=["repeated_key", "tab", "nesting", "decimal_comma", "encoding", "root_without_name"],
)
def test_malformed_config_is_named(run, text, message):
    Path("run.yaml").write_text(text, encoding="cp1252")
    with pytest.raises(ValueError, match=message):
        run("fit", "-c", "run.yaml")


@pytest.mark.parametrize(("text", "has_traceback"), [("a: [", False), ("data: failing.Data", True)])
def test_traceback_is_printed_only_for_errors_outside_library(run, capsys, text, has_traceback):
    Path("failing.py").write_text("raise ValueError('run.yaml')")
    Path("run.yaml").write_text(text)
    with pytest.raises(ValueError, match=r"run\.yaml") as error:
        run("fit", "-c", "run.yaml")
    sys.excepthook(error.type, error.value, error.tb)
    output = capsys.readouterr().err
    assert "run.yaml" in output
    assert ("Traceback" in output) == has_traceback
