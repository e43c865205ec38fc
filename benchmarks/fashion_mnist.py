"""The effect of the default backend on robustness: python -m benchmarks.fashion_mnist --root data

Trains a small CNN on all of Fashion-MNIST at L-infinity 0.1 for three epochs, with the default backend and
eagerly, and attacks all test images with PGD-50 eagerly. Each run adds a row to a CSV file, and is not repeated.
"""

import argparse
import csv
import statistics
from pathlib import Path
from typing import Any

import lightning as L
from torch import nn

from benchmarks.tables import format_row, format_table
from lightning_adv import PGD, AdversarialClassifier, Linf
from lightning_adv.callbacks import RobustEvaluation
from lightning_adv.data import ImageData
from lightning_adv.methods import Madry

THREAT = Linf(0.1)
TRAININGS: dict[str, dict[str, Any]] = {
    "default": {},
    "eager": {"precision": "full"},
    "clean": {"method": Madry(clean_fraction=1)},
}
RUNS = [("clean", 0)] + [(training, seed) for seed in range(3) for training in ("default", "eager")]


def build_network() -> nn.Module:
    convolutions = [nn.Conv2d(1, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU()]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))


def train_and_test(training: str, seed: int, root: str) -> list[float]:
    L.seed_everything(seed)
    options: dict[str, Any] = {"seed": seed, "scheduler": {"name": "OneCycleLR", "max_lr": 3e-3}} | TRAININGS[training]
    module = AdversarialClassifier(build_network(), THREAT, **options)
    evaluation = RobustEvaluation(THREAT, PGD(steps=50), precision="full")
    trainer = L.Trainer(callbacks=[evaluation], max_epochs=3, logger=False, enable_checkpointing=False)
    data = ImageData("fashion-mnist", root, held_out=0)
    trainer.fit(module, data)
    (metrics,) = trainer.test(module, data)
    return [round(100 * metrics[f"test/{name}_acc"], 2) for name in ("clean", "robust")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="data", help="torchvision's data directory")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".csv"))
    args = parser.parse_args()
    if not args.results.exists():
        args.results.write_text("training,seed,clean,robust\n")

    def read_rows() -> list[dict[str, str]]:
        return list(csv.DictReader(args.results.read_text().splitlines()))

    for training, seed in RUNS:
        if (training, str(seed)) not in {(row["training"], row["seed"]) for row in read_rows()}:
            row = [training, seed, *train_and_test(training, seed, args.root)]
            with args.results.open("a") as file:
                print(*row, sep=",", file=file)
    print(format_table(["Training", "Clean", "PGD-50"]))
    for training in TRAININGS:
        accuracies = [
            [float(cell) for cell in list(row.values())[2:]] for row in read_rows() if row["training"] == training
        ]
        print(format_row([training, *(f"{statistics.mean(column):.2f}" for column in zip(*accuracies, strict=True))]))


if __name__ == "__main__":
    main()
