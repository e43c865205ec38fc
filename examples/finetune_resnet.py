"""Adversarial fine-tuning of a pretrained timm model on a directory with one subdirectory of images per class.

    pip install timm "lightning-adv[wandb]"
    python examples/finetune_resnet.py path/to/images --epochs 10

It logs to W&B, keeps the checkpoint with the best robust accuracy, and tests that checkpoint with the ensemble.
After an interruption, or with more --epochs, the same command resumes from the last checkpoint.
"""

import argparse
from pathlib import Path
from typing import Any

import lightning as L
import timm
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from torch import Tensor
from torchvision.transforms import Normalize

from lightning_adv import Ensemble, Linf, Report
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.data import ImageData


class TimmClassifier(L.LightningModule):
    """A standard module with no attack code."""

    def __init__(self, name: str, class_count: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = timm.create_model(name, pretrained=True, num_classes=class_count)
        self.normalize = Normalize(self.net.pretrained_cfg["mean"], self.net.pretrained_cfg["std"])

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self.normalize(x))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        x, y = batch
        return torch.nn.functional.cross_entropy(self(x), y)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """Lightning runs the loop only if this method exists. RobustEvaluation computes the metrics."""

    test_step = validation_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-4)


def main(args: list[str] | None = None) -> Report:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("image_directory")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--eps", default="4/255")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--effort", type=float, default=1, help="the attack budget of the final evaluation")
    parser.add_argument("--output", type=Path, default="outputs/finetune")
    options = parser.parse_args(args)
    L.seed_everything(0)

    # ImageData records its split in the checkpoint, so images added before resuming never leak into the test split.
    data = ImageData("folder", options.image_directory, batch_size=32, held_out=0.15, image_size=options.image_size)
    data.setup("fit")

    threat = Linf(options.eps)
    report_path = options.output / "report.json"
    evaluation = RobustEvaluation(threat, test_attack=Ensemble(options.effort), report_path=report_path)
    best = ModelCheckpoint(options.output, "best", monitor="val/robust_acc", mode="max", enable_version_counter=False)
    last = ModelCheckpoint(options.output, "last", enable_version_counter=False)
    options.output.mkdir(parents=True, exist_ok=True)
    trainer = L.Trainer(
        callbacks=[AdversarialTraining(threat, warmup_epochs=1), evaluation, best, last],
        logger=WandbLogger(project="lightning-adv", save_dir=options.output),
        max_epochs=options.epochs,
    )
    module = TimmClassifier(options.model, len(data.classes))
    last_path = options.output / "last.ckpt"
    trainer.fit(module, datamodule=data, ckpt_path=last_path if last_path.exists() else None, weights_only=True)
    trainer.test(module, datamodule=data, ckpt_path=best.best_model_path, weights_only=True)
    if trainer.is_global_zero:
        print(evaluation.report)
        evaluation.report.save_html(options.output / "report.html")
    return evaluation.report


if __name__ == "__main__":
    main()
