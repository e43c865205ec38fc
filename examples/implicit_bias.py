"""The experiments of Li, Fang, Xu and Zhao (ICLR 2020): what adversarial training does to the margin.

python examples/implicit_bias.py linear
python examples/implicit_bias.py networks --data data

Plots go to --out. The metrics of each finished network are stored there too, so an interrupted run resumes.
"""

import argparse
import json
import logging
import math
import warnings
from pathlib import Path

import lightning as L
import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset
from torchvision.datasets import MNIST

from lightning_adv import L2, PGD, Linf
from lightning_adv.attacks import FMN
from lightning_adv.callbacks import AdversarialTraining, Margins
from lightning_adv.linear import Lq, gdat, max_margin, robust_svm

RADII = (0.0, 0.1, 0.15, 0.2)


def run_linear_experiment(output_directory: Path, steps: int) -> None:
    """Four points at a margin of 1, and then the limit under each norm on six points in five dimensions."""
    x = torch.tensor([[-0.5, 1.0], [-0.5, -1.0], [-0.75, -1.0], [2.0, 1.0]])
    y = torch.tensor([1, -1, -1, 1])
    svm = max_margin(x, y)
    figure, axes = create_axes(1, ["log10 of the clean loss", "L2 margin (at best 1)", "1 - cosine with the SVM"])
    for label, radius, step_size in [("plain descent, step 1", 0, 1.0), ("GDAT, radius 0.95, step 0.1", 0.95, 0.1)]:
        history = gdat(x, y, L2(radius, bounds=None), steps=steps, step_size=step_size).history
        curves = history.log_clean_loss / math.log(10), history.margin, 1 - history.alignment(svm.weights)
        for axis, curve in zip(axes[0], curves, strict=True):
            axis.plot(history.steps[1:], curve[1:], label=label)
        print_curves(label, history.steps, *curves)
    axes[0, 2].set_yscale("log")
    save_figure(figure, output_directory / "implicit-bias-linear.png")

    # With features of unequal strength the limits differ: Linf zeroes weak features, and L1 equalizes strong ones.
    x = torch.tensor([2.0, 1.2, 0.5, 0.0, 0.0]) + 0.3 * torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
    y = torch.ones(6)
    orders = (1, 2, math.inf)
    figure, axes = create_axes(1, [f"1 - cosine, L{order:g} adversary" for order in orders])
    for axis, order in zip(axes[0], orders, strict=True):
        margin = max_margin(x, y, order).margin
        for fraction in (0.5, 0.95):
            threat = Lq(fraction * margin, order=order)
            history = gdat(x, y, threat, steps=steps, step_size=0.1).history
            limits = robust_svm(x, y, threat), max_margin(x, y)
            robust, standard = (1 - history.alignment(limit.weights) for limit in limits)
            (line,) = axis.loglog(history.steps[1:], robust[1:], label=f"{fraction} x margin: robust SVM")
            axis.loglog(history.steps[1:], standard[1:], ":", color=line.get_color(), label="plain SVM")
            print_curves(f"L{order:g}, {fraction} of the margin", history.steps, robust, standard)
    save_figure(figure, output_directory / "implicit-bias-limits.png")


class Network(L.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        self.layers = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 1))
        # From torch's smaller default weights, the larger radii drive the network to a constant.
        for layer in self.layers[1::2]:
            nn.init.kaiming_normal_(layer.weight)
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.03, momentum=0.9)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)[:, 0]

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        return F.binary_cross_entropy_with_logits(self(x), y)

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        x, y = batch
        # As a softplus, since binary cross-entropy rounds to 0 long before the loss gets there.
        self.log("val/clean_loss", F.softplus((1 - 2 * y) * self(x)).mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer  # One instance, so that the momentum persists across fits.


def train_network(data: TensorDataset, width: int, radius: float, steps: int) -> list[dict[str, float]]:
    """Train one network, and measure it on its training images each time that the steps have doubled."""
    L.seed_everything(0, verbose=False)
    network = Network(width)
    rows = []
    completed_steps = 0
    shuffled = DataLoader(data, batch_size=None, sampler=BatchSampler(RandomSampler(data), 128, drop_last=False))
    trainer_options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    for stop in sorted({max(steps >> halvings, 1) for halvings in range(7)}):
        callbacks = [AdversarialTraining(Linf(radius), PGD(steps=5), seed=stop)] if radius else []
        L.Trainer(callbacks=callbacks, max_steps=stop - completed_steps, limit_val_batches=0, **trainer_options).fit(
            network, shuffled
        )
        validator = L.Trainer(callbacks=[Margins(Linf(radius), attack=FMN(steps=20, bisections=4))], **trainer_options)
        rows.append({"step": stop, **validator.validate(network, DataLoader(data, 256), verbose=False)[0]})
        completed_steps = stop
    return rows


def run_network_experiment(output_directory: Path, data_directory: Path, widths: list[int], steps: int) -> None:
    """The first 1,024 twos and nines of MNIST's test split serve as the training set."""
    mnist = MNIST(data_directory, train=False, download=True)
    indices = ((mnist.targets == 2) | (mnist.targets == 9)).nonzero()[:1024, 0]
    data = TensorDataset(mnist.data[indices] / 255, (mnist.targets[indices] == 9).float())
    metric_labels = {
        "clean_loss": "clean loss",
        "margin_min": "smallest Linf margin",
        "margin_median": "median Linf margin",
    }
    figure, axes = create_axes(len(metric_labels), [f"width {width}" for width in widths], sharey="row")
    for column, width in zip(axes.T, widths, strict=True):
        for radius in RADII:
            file = output_directory / f"width-{width}-radius-{radius}-steps-{steps}.json"
            if not file.exists():
                file.write_text(json.dumps(train_network(data, width, radius, steps)))
            rows = json.loads(file.read_text())
            print(
                f"width {width}, radius {radius}:", *(f"{name} {rows[-1]['val/' + name]:.3g}" for name in metric_labels)
            )
            for axis, name in zip(column, metric_labels, strict=True):
                curve = [row[f"val/{name}"] for row in rows]
                axis.plot([row["step"] for row in rows], curve, ".-", label=f"Linf {radius}" if radius else "plain")
    for axis, label in zip(axes[:, 0], metric_labels.values(), strict=True):
        axis.set_ylabel(label)
    axes[0, 0].set_yscale("log")
    save_figure(figure, output_directory / "implicit-bias-networks.png")


def create_axes(rows: int, titles: list[str], **options):
    size = (3.4 * len(titles), 2.5 * rows + 0.9)
    figure, axes = plt.subplots(
        rows, len(titles), figsize=size, squeeze=False, sharex=True, layout="constrained", **options
    )
    for top, bottom, title in zip(axes[0], axes[-1], titles, strict=True):
        top.set_title(title)
        bottom.set(xlabel="steps", xscale="log")
    for axis in axes.flat:
        axis.grid(alpha=0.3)
    return figure, axes


def save_figure(figure, path: Path) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)
    print(f"Wrote {path}")


def print_curves(label: str, steps: Tensor, *curves: Tensor) -> None:
    print(label)
    for step, *values in zip(steps.tolist(), *curves, strict=True):
        if step >= 1000 and math.log10(step).is_integer():
            print(f"{step:>12,}", *(f"{value:10.4g}" for value in values))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=["linear", "networks"])
    parser.add_argument("--out", type=Path, default=Path("outputs/implicit-bias"))
    parser.add_argument("--data", type=Path, default=Path("data"), help="where torchvision stores or downloads MNIST")
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256, 512])
    parser.add_argument("--steps", type=int, help="by default 100,000 for linear and 1,024 for networks")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", ".*(does not have many workers|have no `val_dataloader`)")
    if args.experiment == "linear":
        run_linear_experiment(args.out, args.steps or 100_000)
    else:
        run_network_experiment(args.out, args.data, args.widths, args.steps or 1024)
