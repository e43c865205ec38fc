"""Trains one LightningModule on scikit-learn's digits, with and without the adversarial training callback."""

import argparse
import logging
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F

from lightning_adv import PGD, Linf
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.data import ImageData
from lightning_adv.networks import small_cnn

THREAT = Linf(2 / 16)  # Two of the digits' 16 gray levels per pixel.


class DigitClassifier(L.LightningModule):
    """A standard module with no attack code."""

    def __init__(self) -> None:
        super().__init__()
        self.net = small_cnn(image_size=8)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return F.cross_entropy(self(x), y)

    def test_step(self, batch: list[Tensor]) -> None:
        pass

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def train_and_test(data: ImageData, epochs: int, *callbacks: L.Callback) -> tuple[DigitClassifier, Any]:
    torch.manual_seed(0)
    module = DigitClassifier()
    trainer = L.Trainer(
        callbacks=[*callbacks, RobustEvaluation(THREAT, PGD(steps=50))],
        max_epochs=epochs,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(module, data.train_dataloader())
    return module.cpu(), trainer.test(module, data.test_dataloader(), verbose=False)[0]


def plot_examples(modules: dict[str, DigitClassifier], x: Tensor, y: Tensor, path: Path) -> None:
    rows = {"clean, with the label": (x, y)}
    for name, module in modules.items():
        x_adv = PGD(steps=50).perturb(module, x, y, THREAT)
        rows[f"adversarial, {name}"] = x_adv, module(x_adv).argmax(1)
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (name, (images, predictions)) in zip(figure.subplots(len(rows), len(x)), rows.items(), strict=True):
        axes[0].set_ylabel(name.replace(", ", ",\n"), rotation=0, ha="right", va="center")
        for axis, image, prediction, label in zip(axes, images, predictions.tolist(), y.tolist(), strict=True):
            axis.imshow(image[0], cmap="gray_r", vmin=0, vmax=1)
            axis.set(xticks=[], yticks=[])
            if prediction == label:
                axis.set_title(str(prediction))
            else:
                axis.set_title(f"{prediction} ✗", color="red")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--picture", type=Path, default=Path("outputs/demo.png"), help="the output image")
    args = parser.parse_args()
    for name in ("lightning.pytorch", "lightning.fabric", "lightning_utilities"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning.pytorch")
    data = ImageData("digits", batch_size=64, held_out=0.15)
    data.setup("fit")

    runs = {
        "without the callback": train_and_test(data, args.epochs),
        "with the callback": train_and_test(data, args.epochs, AdversarialTraining(THREAT)),
    }

    print(f"\n{'Test accuracy':<22}{'clean':>8}{'robust':>8}   (PGD-50, L-infinity epsilon {THREAT.eps})")
    for name, (_, metrics) in runs.items():
        print(f"{name:<22}{metrics['test/clean_acc']:>8.1%}{metrics['test/robust_acc']:>8.1%}")
    logging.disable(logging.INFO)
    x, y = next(iter(data.test_dataloader()))
    plot_examples({name: module for name, (module, _) in runs.items()}, x[:10], y[:10], args.picture)
    print(f"\nSaved the adversarial examples to {args.picture}")


if __name__ == "__main__":
    main()
