import json
from pathlib import Path

import torch
import wandb
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from PIL import Image

from lightning_adv import Linf, Report
from lightning_adv.callbacks import loggers
from tests.helpers import PlainModule, build_loader, build_trainer
from tests.wandb_files import read_run

LONG_NAMES = ["x" * 300 + "a", "x" * 300 + "b", "数" * 100, "../a:b"]


class TwoOptimizerModule(PlainModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()

    def validation_step(self, batch, batch_idx):
        self.log("reference", 1.0)

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), 0.01) for layer in (self.net[0], self.net[-1])]


class LoggingCallback(Callback):
    def setup(self, trainer, pl_module, stage):
        loggers.log_hyperparams(trainer, {"robustness": {"threat": Linf(0.25).to_config()}})

    def on_validation_epoch_end(self, trainer, pl_module):
        loggers.log_metrics(trainer, {"scalar": 2.0})
        loggers.log_table(trainer, "table", ["image"], [[torch.full((1, 2, 2), 0.5)]])

    def on_fit_end(self, trainer, pl_module):
        settings = {"threat": Linf(0.25).to_config(), "attack": "PGD()", "seed": 0, "findings": [], "seconds": 1.0}
        curve = {"radii": [0.25], "broken_at": torch.tensor([0.25])}
        report = Report(labels=torch.tensor([0]), broken_by=["PGD"], **settings, **curve)
        loggers.log_summary(trainer, {"best": 0.5})
        for name in LONG_NAMES:
            loggers.log_table(trainer, f"long/{name}", ["name"], [[name]])
            loggers.log_report(trainer, f"report/{name}", report)


def test_logging_uses_lightning_step_and_prefix_with_two_optimizers(tmp_path):
    csv_logger = CSVLogger(tmp_path)
    options = {"max_epochs": 2, "num_sanity_val_steps": 0, "log_every_n_steps": 1}
    trainer = build_trainer(
        LoggingCallback(), logger=[WandbLogger(save_dir=tmp_path, prefix="p"), csv_logger], **options
    )
    trainer.fit(TwoOptimizerModule(), build_loader(), build_loader())
    wandb.finish()
    run = read_run(tmp_path)

    def get_steps(key):
        return [row["trainer/global_step"] for row in run.history if any(name.startswith(key) for name in row)]

    assert trainer.global_step == 12
    assert get_steps("p-reference") == get_steps("p-scalar") == get_steps("p-table") == [2, 5]
    assert get_steps("p-report/") == [6] * len(LONG_NAMES)
    assert run.summary["p-best"] == 0.5
    hparams = yaml.safe_load(Path(csv_logger.log_dir, "hparams.yaml").read_text())
    assert hparams["robustness"]["threat"]["eps"] == run.config["robustness"]["threat"]["eps"] == 0.25
    tables = [json.loads(path.read_text()) for name, path in run.stored.items() if name.startswith("p-long/")]
    assert sorted(table["data"][0][0] for table in tables) == sorted(LONG_NAMES)
    (image_path,) = (path for name, path in run.stored.items() if name.endswith(".png"))
    with Image.open(image_path) as image:
        assert image.getpixel((0, 0)) == (128, 128, 128)
