import csv
import json
from pathlib import Path

import fsspec
import lightning as L
import numpy as np
import pytest
import torch
import wandb
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.utilities import CombinedLoader
from PIL import Image
from torch import nn
from torch.nn import functional as F

from lightning_adv import L2, PGD, Ensemble, Linf, Report, UnionThreat, evaluate
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.evaluation import checkpoint
from lightning_adv.utils.logging import logger
from tests.evaluation.problems import WrappedModel, reverse_gradient
from tests.helpers import PlainModule, build_batch_loader, build_loader, build_trainer, generate_images
from tests.wandb_files import read_run

THREAT = Linf(0.2, None)
QUICK = Ensemble(effort=0.05)


def build_problem(count=101):
    """Return a two-class linear module, its data, the clean margins, and the weights of the margin."""
    torch.manual_seed(0)
    module = PlainModule(nn.Linear(10, 2), lr=0)
    x = torch.randn(count, 10)
    logits = module(x).detach()
    y = logits.argmax(1)
    y[::7] = 1 - y[::7]
    return module, x, y, logits.diff()[:, 0] * (2 * y - 1), module.net.weight.diff(dim=0)[0].detach()


def approx_mean(values):
    return pytest.approx(values.float().mean().item())


def run_validation(callback, module, data, **options):
    trainer = build_trainer(callback, **options)
    trainer.validate(module, data, verbose=False)
    return {key: value.item() for key, value in trainer.callback_metrics.items()}


def run_test(callback, module, data):
    return build_trainer(callback).test(module, data, verbose=False)[0]


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
def test_metrics_match_closed_form_in_every_loop(stage):
    module, x, y, margins, weight = build_problem()
    trainer = build_trainer(RobustEvaluation(THREAT))
    getattr(trainer, stage)(module, *[build_loader(x, y, batch_size=20)] * (2 if stage == "fit" else 1))
    prefix = "test/" if stage == "test" else "val/"
    worst_margins = margins - 0.2 * weight.norm(1)
    assert {key: value.item() for key, value in trainer.callback_metrics.items()} == {
        prefix + "clean_acc": approx_mean(margins > 0),
        prefix + "robust_acc": approx_mean(worst_margins > 0),
        prefix + "robust_loss": approx_mean(F.softplus(-worst_margins)),
        prefix + "attack_success_rate": approx_mean(worst_margins[margins > 0] <= 0),
    }
    assert trainer.test_loop.inference_mode is trainer.validate_loop.inference_mode is True


@pytest.mark.parametrize("form", ["list", "dict", "union"])
def test_each_threat_and_loader_is_logged_by_name(form):
    module, x, y, margins, weight = build_problem()
    threats = [Linf(0.1, None), L2(0.6, None)]
    loaders = [build_loader(x[:40], y[:40]), build_loader(x[40:], y[40:])]
    threat_names = ["linf_0.1", "l2_0.6"]
    loader_names = ["dataloader_idx_0", "dataloader_idx_1"]
    if form == "dict":
        threat_names = ["small", "large"]
        loader_names = ["near", "far"]
        threats = dict(zip(threat_names, threats, strict=True))
        loaders = dict(zip(loader_names, loaders, strict=True))
    metrics = run_validation(RobustEvaluation(UnionThreat(threats) if form == "union" else threats), module, loaders)
    for loader_name, part in zip(loader_names, margins.split([40, 61]), strict=True):
        is_robust = [part > 0.1 * weight.norm(1), part > 0.6 * weight.norm(2)]
        assert [metrics[f"val/robust_acc/{name}/{loader_name}"] for name in threat_names] == [
            *map(approx_mean, is_robust)
        ]
        assert metrics[f"val/robust_acc/{loader_name}"] == approx_mean(is_robust[0] & is_robust[1])


class CombinedModule(PlainModule):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        for part in batch.values() if isinstance(batch, dict) else [batch]:
            if part is not None:
                self(part[0])


@pytest.mark.parametrize("attack", [None, QUICK], ids=["PGD", "ensemble"])
@pytest.mark.parametrize("mode", ["sequential", "min_size", "max_size", "max_size_cycle"])
def test_combined_loader_counts_each_example_once_under_its_loader(mode, attack):
    module, x, y, margins, weight = build_problem(44)
    loaders = CombinedLoader({"short": build_loader(x[:13], y[:13]), "long": build_loader(x[13:], y[13:])}, mode)
    metrics = run_validation(RobustEvaluation(THREAT, attack), CombinedModule(module.net), loaders)
    is_robust = margins > 0.2 * weight.norm(1)
    assert metrics["val/robust_acc/short"] == approx_mean(is_robust[:13])
    assert metrics["val/robust_acc/long"] == approx_mean(is_robust[13 : 29 if mode == "min_size" else None])


@pytest.mark.parametrize("mode", ["max_size", "max_size_cycle"])
def test_input_key_selects_one_loader_of_combined_batch(mode):
    module, x, y, margins, _ = build_problem(44)
    loaders = CombinedLoader({"long": build_loader(x[13:], y[13:]), "short": build_loader(x[:13], y[:13])}, mode)
    callback = RobustEvaluation(THREAT, input_key=("short", 0), label_key=("short", 1))
    metrics = run_validation(callback, CombinedModule(module.net), loaders)
    assert metrics["val/clean_acc/short"] == approx_mean(margins[:13] > 0)
    assert all(key.endswith("/short") for key in metrics)


class NarrowRegionModule(PlainModule):
    """Predicts class 1 within 0.05 of `center`. Elsewhere the margin of class 0 falls as the input grows."""

    def __init__(self, center):
        super().__init__(nn.Linear(1, 1))
        self.center = center

    def forward(self, x):
        return torch.cat([torch.zeros_like(x), x - 5 + 9 * ((x - self.center).abs() < 0.05)], 1)


@pytest.mark.parametrize(("center", "expected"), [(0, 0), (0.5, 0), (2, 1)], ids=["clean", "iterate", "unreachable"])
def test_example_is_robust_only_if_correct_when_clean_and_at_every_iterate(center, expected):
    attack = PGD(steps=4, step_size=0.25, random_start=center == 0, keep_best=False)
    data = build_loader(torch.zeros(4, 1), torch.zeros(4).long())
    assert run_test(RobustEvaluation(Linf(1), attack), NarrowRegionModule(center), data)["test/robust_acc"] == expected


def test_zero_radius_gives_clean_accuracy():
    metrics = run_test(RobustEvaluation(Linf(0), QUICK), PlainModule(), build_loader())
    assert metrics["test/robust_acc"] == metrics["test/clean_acc"] > 0


def test_step_that_overwrites_its_batch_or_caches_tensor_changes_no_metric():
    class StatefulModule(PlainModule):
        scale = None

        def forward(self, x):
            self.scale = torch.ones(1) if self.scale is None else self.scale
            return self.net(x * self.scale)

        def on_test_start(self):
            self(generate_images()[0])

        def test_step(self, batch, batch_idx):
            self(batch[0])
            batch[0].zero_()
            batch[1].zero_()

    expected, actual = (
        run_test(RobustEvaluation(Linf(0.02), QUICK), cls(), build_loader()) for cls in (PlainModule, StatefulModule)
    )
    assert actual == expected


def test_monitors_and_loggers_receive_metrics_and_settings():
    saver = ModelCheckpoint(monitor="val/robust_acc", mode="max")
    stopper = EarlyStopping("val/robust_acc", 2, 2, mode="max")
    csv_logger = CSVLogger(".")
    callback = RobustEvaluation(Linf(0.01), PGD(steps=3))
    trainer = build_trainer(saver, stopper, callback, logger=csv_logger, enable_checkpointing=True, max_epochs=9)
    trainer.fit(PlainModule(), build_loader(), build_loader())
    rows = csv.DictReader(Path(csv_logger.log_dir, "metrics.csv").read_text().splitlines())
    logged = [float(row["val/robust_acc"]) for row in rows]
    assert len(logged) == 3
    assert saver.best_model_score == max(logged) > min(logged)
    assert "name: Linf" in Path(csv_logger.log_dir, "hparams.yaml").read_text()
    (metrics,) = trainer.test(PlainModule(), build_loader(), saver.best_model_path, weights_only=True)
    assert metrics["test/robust_acc"] == max(logged)
    assert callback.report.conditions["checkpoint"] == saver.best_model_path


def test_curve_in_test_matches_closed_form():
    module, x, y, margins, weight = build_problem()
    callback = RobustEvaluation(THREAT, PGD(steps=2), curve=[0.1])
    run_test(callback, module, build_loader(x, y))
    assert callback.report.curve()[1] == [approx_mean(margins > radius * weight.norm(1)) for radius in (0, 0.1, 0.2)]


def test_max_examples_limits_each_loop():
    module, x, y, margins, weight = build_problem()
    callback = RobustEvaluation(THREAT, test_attack=QUICK, max_examples=21)
    is_robust = margins[:21] > 0.2 * weight.norm(1)
    assert run_validation(callback, module, build_loader(x, y))["val/robust_acc"] == approx_mean(is_robust)
    assert run_test(callback, module, build_loader(x, y))["test/robust_acc"] == approx_mean(is_robust)
    assert torch.equal(callback.report.robust, is_robust)


@pytest.mark.parametrize(("saver_period", "expected_epochs"), [(2, [1, 3]), (1, [0, 1, 3])])
def test_every_n_epochs_skips_epochs_unless_monitor_lacks_metric(saver_period, expected_epochs):
    csv_logger = CSVLogger(".")
    saver = ModelCheckpoint(monitor="val/robust_acc", mode="max", every_n_epochs=saver_period)
    callback = RobustEvaluation(Linf(0.01), PGD(steps=1), every_n_epochs=2)
    trainer = build_trainer(callback, saver, logger=csv_logger, enable_checkpointing=True, max_epochs=5)
    trainer.fit(PlainModule(), build_loader(), build_loader())
    rows = csv.DictReader(Path(csv_logger.log_dir, "metrics.csv").read_text().splitlines())
    assert [int(row["epoch"]) for row in rows if row["val/robust_acc"]] == expected_epochs
    assert torch.load(saver.best_model_path)["epoch"] in expected_epochs


def test_every_n_epochs_rejects_ranking_by_stale_metric():
    saver = ModelCheckpoint(monitor="val/robust_acc", save_top_k=2)
    trainer = build_trainer(RobustEvaluation(Linf(0.01), every_n_epochs=2), saver, enable_checkpointing=True)
    with pytest.raises(ValueError, match="every_n_epochs=2"):
        trainer.fit(PlainModule(), build_loader(), build_loader())


def test_regression_metrics_match_closed_form():
    module = PlainModule(nn.Linear(10, 1))
    x = torch.randn(30, 10)
    residuals = 0.1 * torch.randn(30, 1)
    data = build_loader(x, module(x).detach() + residuals)
    errors = residuals.abs() + 0.2 * module.net.weight.detach().norm(1)
    callback = RobustEvaluation(THREAT, task="regression")
    assert run_validation(callback, module, data)["val/robust_mse"] == approx_mean(errors.square())
    assert run_test(callback, module, data)["test/robust_mae"] == approx_mean(errors)
    assert callback.report.metrics["clean_mae"] == approx_mean(residuals.abs())


def test_dense_metrics_equal_those_of_evaluate():
    module = PlainModule(nn.Conv2d(2, 3, 3, padding=1))
    x, _ = generate_images(9)
    y = module(x).argmax(1)
    y[:, :2] = 255
    metrics = run_test(RobustEvaluation(Linf(0.03), QUICK, ignore_index=255), module, build_loader(x, y, batch_size=4))
    expected = evaluate(module, (x, y), Linf(0.03), QUICK, ignore_index=255, progress=False).metrics
    assert {name: metrics[f"test/{name}"] for name in expected} == pytest.approx(expected)
    assert expected["robust_miou"] < expected["robust_acc"] < expected["clean_acc"] == 1


def test_adapter_options_default_to_those_of_training_callback():
    class TwoFunctionModule(PlainModule):
        def forward(self, x):
            return -self.net(x)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            pass

    module, x, y, margins, _ = build_problem()
    callbacks = AdversarialTraining(THREAT, PGD(steps=1), forward="net"), RobustEvaluation(THREAT, PGD(steps=1))
    trainer = build_trainer(*callbacks)
    trainer.fit(TwoFunctionModule(module.net, lr=0), build_loader(x, y), build_loader(x, y))
    assert trainer.callback_metrics["val/clean_acc"].item() == approx_mean(margins > 0)


def test_named_callbacks_log_separately_and_remove_their_patches():
    trainer = build_trainer(RobustEvaluation(Linf(0), QUICK), RobustEvaluation(Linf(1), QUICK, name="large"))
    module = PlainModule()
    (metrics,) = trainer.test(module, build_loader())
    assert metrics["test/robust_acc"] > metrics["test/large/robust_acc"] == 0
    assert trainer.test_loop.inference_mode
    assert not any(vars(each).keys() & {"forward", "test_step"} for each in (trainer.strategy, *module.modules()))


def test_missing_validation_step_is_rejected():
    class TrainingOnlyModule(PlainModule):
        validation_step = L.LightningModule.validation_step

    with pytest.warns(UserWarning, match="Skipping val loop"), pytest.raises(ValueError, match="no validation_step"):
        build_trainer(RobustEvaluation(Linf(0.1))).fit(TrainingOnlyModule(), build_loader(), build_loader())
    build_trainer(RobustEvaluation(Linf(0.1))).fit(TrainingOnlyModule(), build_loader())


@pytest.mark.parametrize("log_examples", [0, 3])
def test_wandb_receives_settings_best_metric_and_images_only_on_request(tmp_path, log_examples):
    threat = Linf(0.1, mean=0.5, std=0.25)
    x, y = generate_images(shape=(1, 6, 6))
    module = PlainModule(nn.Sequential(nn.Flatten(), nn.Linear(36, 3)))
    data = build_batch_loader(((x - 0.5) / 0.25, y))
    callback = RobustEvaluation(threat, log_examples=log_examples) if log_examples else RobustEvaluation(threat)
    build_trainer(callback, logger=WandbLogger(save_dir=tmp_path, offline=True), max_epochs=3).fit(module, data, data)
    wandb.finish()
    run = read_run(tmp_path)
    assert run.config["robust_evaluation"]["threats"]["threat"].items() >= {"name": "Linf", "eps": 0.1}.items()
    scalars = [row for row in run.history if "val/robust_acc" in row]
    assert run.summary["val/best_robust_acc"] == max(row["val/robust_acc"] for row in scalars)
    if not log_examples:
        assert not list(tmp_path.rglob("*.png"))
        return
    tables = [row for row in run.history if "val/examples.path" in row]
    assert [row["trainer/global_step"] for row in tables] == [row["trainer/global_step"] for row in scalars]
    table = json.loads(run.stored["val/examples.table.json"].read_text())
    predictions = module(next(iter(data))[0]).argmax(1)
    assert [row[3:5] for row in table["data"]] == torch.stack([y, predictions], 1)[:3].tolist()
    images = [
        np.asarray(Image.open(run.stored[cell["path"]]).convert("L")).astype(int) for cell in table["data"][0][:3]
    ]
    clean, perturbation, adversarial = images
    assert np.abs(clean - x[0, 0].numpy() * 255).max() <= 0.51
    assert np.abs(adversarial - clean).max() == 26
    assert np.abs((perturbation - 127.5) / 5 - (adversarial - clean)).max() <= 1.1


def test_default_attack_is_pgd_in_validation_and_ensemble_in_test(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    module, x, y, margins, weight = build_problem()
    module.net = WrappedModel(module.net, reverse_gradient)
    callback = RobustEvaluation(THREAT, report_path="report.json")
    data = build_loader(x, y)
    validation_accuracy = run_validation(callback, module, data)["val/robust_acc"]
    test_accuracy = run_test(callback, module, data)["test/robust_acc"]
    assert test_accuracy == approx_mean(margins > 0.2 * weight.norm(1))
    assert validation_accuracy > test_accuracy + 0.1
    assert Report.load("report.json").broken_by == callback.report.broken_by
    for text in (
        "val/robust_acc comes from PGD(steps=20)",
        "test/robust_acc comes from Ensemble()",
        "gradient masking",
    ):
        assert text in caplog.text


def test_reports_of_union_members_and_loaders_agree_with_metrics():
    module, x, y, margins, weight = build_problem()
    threats = {"a": Linf(0.1, None), "b": L2(0.6, None)}
    callback = RobustEvaluation(
        threats, test_attack={"name": "ensemble", "effort": 0.05}, report_path="memory://out/r.json"
    )
    trainer = build_trainer(callback)
    trainer.test(module, {"near": build_loader(x[:40], y[:40]), "far": build_loader(x[40:], y[40:])})
    assert list(callback.reports) == ["near", "a/near", "b/near", "far", "a/far", "b/far"]
    assert callback.report is callback.reports["near"]
    for name, report in callback.reports.items():
        assert trainer.callback_metrics[f"test/robust_acc/{name}"].item() == pytest.approx(report.robust_accuracy)
        assert Report.load(f"memory://out/r-{name.replace('/', '-')}.json").broken_by == report.broken_by
    assert torch.equal(callback.reports["a/far"].robust, margins[40:] > 0.1 * weight.norm(1))
    assert torch.equal(callback.reports["far"].robust, margins[40:] > max(0.1 * weight.norm(1), 0.6 * weight.norm(2)))
    fsspec.filesystem("memory").rm("/out", recursive=True)


def test_nan_logit_is_misclassification_in_validation_and_error_in_test():
    module, x, y, *_ = build_problem()
    module.net = WrappedModel(module.net, postprocess=lambda logits: logits * torch.nan)
    assert run_validation(RobustEvaluation(THREAT), module, build_loader(x, y))["val/robust_acc"] == 0
    with pytest.raises(ValueError, match="NaN logit"):
        run_test(RobustEvaluation(THREAT), module, build_loader(x, y))


def test_interrupted_test_resumes(monkeypatch):
    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    module, x, y, *_ = build_problem()
    passes = []

    def count_pass(*_):
        passes.append(None)
        assert len(passes) != 400, "interrupted"

    def run_resumable_test():
        return run_test(RobustEvaluation(THREAT, resume="progress"), module, build_loader(x, y))

    module.net.register_forward_hook(count_pass)
    with pytest.raises(AssertionError, match="interrupted"):
        run_resumable_test()
    resumed = run_resumable_test()
    resumed_count = len(passes) - 400
    assert resumed == run_resumable_test()
    assert resumed_count < len(passes) - 400 - resumed_count - 200


class WeightSwap(L.Callback):
    """Replaces the weights for the duration of the loop, as weight averaging does."""

    def on_test_epoch_start(self, trainer, pl_module):
        for weight in pl_module.parameters():
            weight.data.neg_()

    on_test_epoch_end = on_test_epoch_start


def test_full_evaluation_uses_weights_of_the_step():
    module, x, y, margins, weight = build_problem()
    (metrics,) = build_trainer(WeightSwap(), RobustEvaluation(THREAT, QUICK)).test(module, build_loader(x, 1 - y))
    assert metrics["test/robust_acc"] == approx_mean(margins > 0.2 * weight.norm(1))


def test_per_batch_model_state_is_rejected():
    module, x, y, *_ = build_problem()
    module.on_test_batch_start = lambda batch, index, *_: module.net.bias.data.fill_(index)
    with pytest.raises(ValueError, match="changed since their batch arrived"):
        run_test(RobustEvaluation(THREAT), module, build_loader(x, y))


def test_empty_test_data_is_rejected():
    with pytest.warns(UserWarning, match="Total length"), pytest.raises(ValueError, match="test data is empty"):
        run_test(RobustEvaluation(Linf(0.1)), PlainModule(), build_loader(*generate_images(0)))


def test_unwritable_report_path_is_rejected_before_evaluation():
    Path("file").touch()
    module = PlainModule()
    module.net.register_forward_hook(lambda *_: pytest.fail("The model was called."))
    with pytest.raises(OSError, match="file"):
        run_test(RobustEvaluation(Linf(0.1), report_path="file/report.json"), module, build_loader())
