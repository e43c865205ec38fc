"""Robust accuracy against training time for the recipes and for PGD-10 with torchattacks.

    python -m benchmarks.methods.recipes

Each finished run is appended to --results and is not repeated, so the command can be interrupted and resumed.
Training time is the process time of one thread on a CPU, and wall time on a GPU.
"""

import argparse
import csv
import itertools
import logging
import time
import warnings
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import lightning as L
import torch
import torchattacks
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.methods import experiments
from benchmarks.methods.experiments import CIFAR, FASHION, QUIET, ScheduledModule
from benchmarks.tables import format_table
from lightning_adv import AdversarialClassifier, Linf, evaluate
from lightning_adv.networks import build_network
from lightning_adv.recipes import RECIPES

THREATS = {FASHION: Linf(0.1), CIFAR: Linf(8 / 255)}
NETWORKS = "narrow_cnn", "small_cnn", "preact_resnet"
BASELINE = "PGD-10, SGD"
TUNED_BASELINE = "PGD-10, recipe's optimizer"
# Each variant's run lengths, as multiples of the baseline's epochs.
RELATIVE_LENGTHS = {BASELINE: [1], "fast": [1 / 8, 1 / 4, 1 / 2, 2], TUNED_BASELINE: [1 / 4], "best": [2]}


class Run(NamedTuple):
    data: str
    network: str
    images: int
    device: str
    variant: str
    epochs: int
    seed: int


class BaselineModule(ScheduledModule):
    """PGD-10 training as a user of torchattacks would write it."""

    def __init__(self, net: nn.Module, eps: float, is_tuned: bool) -> None:
        super().__init__(net)
        self.eps = eps
        self.label_smoothing = 0.0
        if is_tuned:
            self.optimizer_spec = RECIPES["fast"].optimizer
            self.scheduler_spec = RECIPES["fast"].scheduler
            self.label_smoothing = RECIPES["fast"].label_smoothing

    def on_train_start(self) -> None:
        self.attack = torchattacks.PGD(self.net, self.eps, self.eps / 4, steps=10)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return F.cross_entropy(self.net(self.attack(x, y)), y, label_smoothing=self.label_smoothing)


def augment_batch(batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Shift each image by up to 4 pixels, and flip it horizontally with probability 0.5."""
    x, y = batch
    size = x.shape[-1]
    rows, columns = torch.randint(9, (2, len(x)), device=x.device)
    windows = F.pad(x, [4] * 4).unfold(2, size, 1).unfold(3, size, 1)
    x = windows[torch.arange(len(x), device=x.device), :, rows, columns]
    return torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, x.flip(3), x), y


def train_network(run: Run, x: Tensor, y: Tensor) -> tuple[nn.Module, float]:
    """Return the trained network and the training time in seconds."""
    L.seed_everything(run.seed, verbose=False)
    if run.network == "narrow_cnn":
        net = experiments.build_strided_cnn(run.data, width=16)
    else:
        options = {"image_size": x.shape[-1]} if run.network == "small_cnn" else {}
        net = build_network({"name": run.network, "channels": x.shape[1], **options})
    threat = THREATS[run.data]
    module: L.LightningModule
    if run.variant in RECIPES:
        module = AdversarialClassifier(net, threat, recipe=run.variant, seed=run.seed)
    else:
        module = BaselineModule(net, threat.eps, is_tuned=run.variant == TUNED_BASELINE)
    dataset = experiments.InMemoryDataset(x.to(run.device), y.to(run.device))
    collate: Any = augment_batch if run.data == CIFAR else tuple
    loader = DataLoader(dataset, experiments.BATCH_SIZE, shuffle=True, collate_fn=collate, drop_last=True)
    trainer = L.Trainer(max_epochs=run.epochs, accelerator=run.device, devices=1, **QUIET)
    clock = time.process_time if run.device == "cpu" else time.perf_counter
    start = clock()
    trainer.fit(module, loader)  # Ends by moving the model to the CPU, which waits for the device.
    return net, clock() - start


def read_results(path: Path) -> dict[Run, list[float]]:
    """Return each run's seconds, clean accuracy and robust accuracy."""
    if not path.exists():
        path.write_text(",".join([*Run._fields, "seconds", "clean", "robust"]) + "\n")
    _, *rows = csv.reader(path.read_text().splitlines())
    return {
        Run(data, network, int(images), device, variant, int(epochs), int(seed)): list(map(float, values))
        for data, network, images, device, variant, epochs, seed, *values in rows
    }


def report_results(results: dict[Run, list[float]], plot_path: Path) -> None:
    """Print the means over seeds, and plot one panel per setting."""
    by_seed = defaultdict(list)
    for run, values in sorted(results.items()):
        by_seed[run._replace(seed=0)].append(values)
    means = {run: [mean(column) for column in zip(*rows, strict=True)] for run, rows in by_seed.items()}
    rows = [[*run[:-1], len(by_seed[run]), *(f"{value:.1f}" for value in values)] for run, values in means.items()]
    print(format_table([*Run._fields[:-1], "seeds", "seconds", "clean", "robust"], rows))
    settings = list(dict.fromkeys(run[:4] for run in means))
    figure = Figure((6, 3.6 * len(settings)), layout="constrained")
    for axes, setting in zip(figure.subplots(len(settings), squeeze=False)[:, 0], settings, strict=True):
        for variant in RELATIVE_LENGTHS:
            points = [values for run, values in means.items() if run[:4] == setting and run.variant == variant]
            if points:
                axes.plot([point[0] for point in points], [point[2] for point in points], "o-", label=variant)
        title = "{}, {}, {:,} images, {}".format(*setting)
        axes.set(title=title, xscale="log", xlabel="Training time, s", ylabel="Robust accuracy, %")
        axes.legend(loc="upper left")
    figure.savefig(plot_path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", choices=list(THREATS), default=list(THREATS))
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--variants", nargs="+", choices=list(RELATIVE_LENGTHS), default=list(RELATIVE_LENGTHS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=8, help="of the baseline")
    parser.add_argument("--images", type=int, help="training images; the default is all")
    parser.add_argument("--test-images", type=int, default=1000)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--root", type=Path, default="data", help="the torchvision data directory")
    parser.add_argument("--store", type=Path, default="outputs/methods", help="the cache of decoded images")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("recipes.csv"))
    parser.add_argument("--plot", type=Path, default="docs/images/methods-recipes.png")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for seed, data, network, variant in itertools.product(range(args.seeds), args.data, args.networks, args.variants):
        x, y = (tensor[: args.images] for tensor in experiments.load_images(data, "train", args.root, args.store))
        test_data = tuple(
            tensor[: args.test_images] for tensor in experiments.load_images(data, "test", args.root, args.store)
        )
        for length in RELATIVE_LENGTHS[variant]:
            run = Run(data, network, len(x), args.device, variant, max(round(length * args.epochs), 1), seed)
            if run in read_results(args.results):
                continue
            net, seconds = train_network(run, x, y)
            report = evaluate(net.to(args.device), test_data, THREATS[data], progress=False)
            values = seconds, 100 * report.clean_accuracy, 100 * report.robust_accuracy
            with args.results.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow([*run, *(round(value, 2) for value in values)])
    report_results(read_results(args.results), args.plot)


if __name__ == "__main__":
    main()
