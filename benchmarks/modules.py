"""Augmentation inside `training_step`, and the cost of checking a step.

python -m benchmarks.modules augmentation --root data
python -m benchmarks.modules overhead
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import FashionMNIST
from torchvision.models import resnet18

from benchmarks.tables import format_row, format_table
from lightning_adv import PGD, Linf, evaluate
from lightning_adv.callbacks import AdversarialTraining
from lightning_adv.callbacks.step_validation import StepMonitor

THREAT = Linf(0.1)
TRAIN_COUNT = 6400
TEST_COUNT = 2000
EPOCH_COUNT = 3
MAX_SHIFT = 2
REPEAT_COUNT = 10
# Whether the step augments, and the callback's `replay`.
PLACEMENTS = {
    "Before the step": (False, None),
    "Inside the step": (True, None),
    "Inside the step, `replay=False`": (True, False),
}


def build_cnn() -> nn.Module:
    layers = [nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32 * 7 * 7, 10))


def build_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def augment_images(x: Tensor) -> Tensor:
    """Flip each image with probability 0.5, and crop the batch at a random offset after zero padding."""
    x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(-1), x)
    top, left = torch.randint(2 * MAX_SHIFT + 1, (2,)).tolist()
    return F.pad(x, [MAX_SHIFT] * 4)[..., top : top + 28, left : left + 28]


class Classifier(L.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters())
        step_count = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=step_count)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class AugmentsBeforeStep(Classifier):
    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return augment_images(batch[0]), batch[1]


class AugmentsInsideStep(Classifier):
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return super().training_step((augment_images(batch[0]), batch[1]), batch_idx)


class StepTimer(L.Callback):
    """Records the CPU time of each batch, and the time that the step check adds, in seconds."""

    def __init__(self, training: AdversarialTraining) -> None:
        self.batch_durations: list[float] = []
        self.check_durations: list[float] = []
        self._training = training
        self._start_time = 0.0

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._start_time = time.process_time()

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.batch_durations.append(time.process_time() - self._start_time)
        # The check costs less than whole batches vary, so the step alone is timed with and without it.
        observer = self._training._components.observer
        for _ in range(REPEAT_COUNT):
            durations = []
            for is_enabled in (False, True):
                observer.is_enabled = is_enabled
                start_time = time.process_time()
                StepMonitor(observer).run_step(pl_module.training_step, observer.bind_forward(), batch, [batch_idx])
                durations.append(time.process_time() - start_time)
            self.check_durations.append(durations[1] - durations[0])


def build_trainer(*callbacks: L.Callback, max_epochs: int = 1) -> L.Trainer:
    return L.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        max_epochs=max_epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def load_images(root: str, is_train: bool, count: int) -> tuple[Tensor, Tensor]:
    dataset = FashionMNIST(root, is_train, download=True)
    return dataset.data[:count, None] / 255, dataset.targets[:count]


def measure_augmentation(root: str, seeds: list[int]) -> None:
    """Print the accuracies for each placement of the augmentation. A seed gives all placements the same draws."""
    train_data = TensorDataset(*load_images(root, True, TRAIN_COUNT))
    test_data = load_images(root, False, TEST_COUNT)
    print(format_table(["Augmentation", "Clean, mean", "Robust, mean", "Robust, by seed"]), flush=True)
    for name, (is_inside, replay) in PLACEMENTS.items():
        reports = []
        for seed in seeds:
            L.seed_everything(seed, verbose=False)
            module = (AugmentsInsideStep if is_inside else AugmentsBeforeStep)(build_cnn())
            callback = AdversarialTraining(THREAT, PGD(steps=3), replay=replay, precision="full", seed=seed)
            build_trainer(callback, max_epochs=EPOCH_COUNT).fit(module, DataLoader(train_data, 64, shuffle=True))
            reports.append(evaluate(module.network, test_data, THREAT, PGD(steps=20), progress=False))
        clean = [100 * report.clean_accuracy for report in reports]
        robust = [100 * report.robust_accuracy for report in reports]
        means = [f"{statistics.mean(values):.1f}" for values in (clean, robust)]
        print(format_row([name, *means, ", ".join(f"{value:.1f}" for value in robust)]), flush=True)


def measure_overhead() -> None:
    """Print the median CPU time of a PGD-10 training batch of a plain module, and of the step check in it."""
    cases: list[tuple[str, Callable[[], nn.Module], tuple[int, ...]]] = [
        ("MLP, 0.1M parameters", build_mlp, (128, 1, 28, 28)),
        ("CNN, 3 layers", build_cnn, (64, 1, 28, 28)),
        ("ResNet-18", lambda: resnet18(num_classes=10), (8, 3, 32, 32)),
    ]
    print(format_table(["Model", "Batch shape", "Batch, ms", "Check, ms", "Overhead"]), flush=True)
    for name, build_network, shape in cases:
        batch = torch.rand(shape), torch.randint(10, shape[:1])
        training = AdversarialTraining(THREAT)
        timer = StepTimer(training)
        loader = DataLoader([batch] * 4, batch_size=None)  # type: ignore[arg-type, var-annotated]
        build_trainer(training, timer).fit(Classifier(build_network()), loader)
        total = 1000 * statistics.median(timer.batch_durations[1:])
        check = 1000 * statistics.median(timer.check_durations)
        cells = [name, " x ".join(map(str, shape)), f"{total:.0f}", f"{check:.2f}", f"{check / (total - check):.1%}"]
        print(format_row(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["augmentation", "overhead"])
    parser.add_argument("--root", default="data", help="the directory in which torchvision keeps Fashion-MNIST")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    if args.benchmark == "augmentation":
        measure_augmentation(args.root, args.seeds)
    else:
        measure_overhead()


if __name__ == "__main__":
    main()
