"""Accuracy on the line: models trained on scikit-learn's digits, tested on MNIST as a natural shift.

python examples/accuracy_on_the_line.py --root data

Standard-trained baselines define the line. Adversarially trained ones are then measured against it.
"""

import argparse
import logging
import warnings
from itertools import product
from pathlib import Path

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split
from torchvision.datasets import MNIST

from lightning_adv import PGD, Linf
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.shift import accuracy_line

THREAT = Linf(0.1)
NETWORKS = {
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)),
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
    "cnn": lambda: nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(144, 10)),
}


class Digits(L.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor], batch_idx: int, dataloader_idx: int) -> None:
        pass

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-2)


def train_and_test(
    name: str, train: Subset, test_loaders: dict[str, DataLoader], adversarial: bool
) -> tuple[float, float]:
    """Train one model, and return its clean accuracy on the digits and on MNIST."""
    callbacks = [RobustEvaluation(THREAT, PGD(steps=10))] + [AdversarialTraining(THREAT)] * adversarial
    trainer_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_steps=200, callbacks=callbacks, enable_model_summary=False, **trainer_options)
    module = Digits(NETWORKS[name]())
    trainer.fit(module, DataLoader(train, batch_size=64, shuffle=True))
    trainer.test(module, test_loaders, verbose=False)
    accuracies = [
        trainer.callback_metrics[f"test/{metric}_acc/{test}"].item()
        for metric in ("clean", "robust")
        for test in test_loaders
    ]
    print(f"{name:7}{len(train):9}{adversarial!s:>13}", *(f"{accuracy:14.1%}" for accuracy in accuracies))
    return accuracies[0], accuracies[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="data", help="where torchvision stores MNIST")
    parser.add_argument("--out", type=Path, default=Path("outputs/accuracy-on-the-line.png"))
    args = parser.parse_args()
    L.seed_everything(0)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning.pytorch")

    digits = load_digits()
    mnist = MNIST(args.root, train=False, download=True)
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    train, held_out = random_split(TensorDataset(images, torch.tensor(digits.target)), [1000, 797])
    # MNIST's digits occupy the central 20 pixels, and scikit-learn's the whole 8 x 8 image.
    shifted = TensorDataset(F.adaptive_avg_pool2d(mnist.data[:, None, 4:24, 4:24] / 255, 8), mnist.targets)
    test_loaders = {"digits": DataLoader(held_out, 1000), "mnist": DataLoader(shifted, 1000)}

    print("model   examples  adversarial   clean digits    clean MNIST  robust digits   robust MNIST")
    baselines = [
        train_and_test(name, Subset(train, torch.randperm(1000)[:size].tolist()), test_loaders, adversarial=False)
        for name, size in product(NETWORKS, (20, 30, 50, 80, 130, 250, 500, 1000))
    ]
    robust = [train_and_test(name, train, test_loaders, adversarial=True) for name in NETWORKS]

    line = accuracy_line(*zip(*baselines, strict=True), sizes=(len(held_out), len(shifted)))
    print("slope {:.2f} (95% interval {:.2f} to {:.2f}),".format(line.slope, *line.slope_interval), end=" ")
    print(f"R^2 {line.r_squared:.2f}")
    for name, (source, shifted_accuracy) in zip(NETWORKS, robust, strict=True):
        low, high = line.interval(source, of="model")
        gain = 100 * line.effective_robustness(source, shifted_accuracy)
        print(f"adversarial {name}: {gain:+.1f} points at {shifted_accuracy:.1%}; baseline {low:.1%} to {high:.1%}")
    axes = line.plot({"adversarially trained": tuple(zip(*robust, strict=True))})
    axes.set(xlabel="accuracy on held-out digits (%, probit scale)", ylabel="accuracy on MNIST (%, probit scale)")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
