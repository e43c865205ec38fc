"""The benchmark models: two with published weights, and others that are trained on first use."""

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import make_classification
from torch import Tensor, nn
from torchvision import datasets

from lightning_adv import FGSM, L1, L2, PGD, Linf, Threat
from lightning_adv.attacks import Attack

OUTPUT_DIRECTORY = Path("outputs/evaluation")
Data = tuple[Tensor, Tensor]


def _get_directory(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable, default))


def read_mnist(data: Path) -> Data:
    """Return MNIST's test split from `data/mnist/t10k-*.gz`."""
    files = sorted((data / "mnist").glob("t10k-*.gz"))
    if len(files) != 2:
        raise FileNotFoundError(f"{data / 'mnist'} must contain MNIST's two t10k-*.gz files. See CONTRIBUTING.md.")
    x, y = (torch.frombuffer(bytearray(gzip.decompress(file.read_bytes())), dtype=torch.uint8) for file in files)
    return x[16:].view(-1, 1, 28, 28) / 255, y[8:].long()


def load_published_weights(model: nn.Module, data: Path, name: str) -> nn.Module:
    arrays = np.load(data / "models" / f"{name}.npz")
    model.load_state_dict({key: torch.from_numpy(value) for key, value in arrays.items()})
    return model


@cache
def load_mnist(train: bool) -> Data:
    """Return MNIST's test split. Its last 8,000 images train the models here, and its first 2,000 evaluate them."""
    x, y = read_mnist(_get_directory("LIGHTNING_ADV_DATA", "data"))
    rows = slice(2000 if train else 0, None)
    return x[rows], y[rows]


@cache
def load_fashion_mnist(train: bool) -> Data:
    data = datasets.FashionMNIST(_get_directory("DATA_ROOT", "data"), train, download=True)
    return data.data[:20_000, None] / 255, data.targets[:20_000]


@cache
def load_cifar10(train: bool) -> Data:
    """Return CIFAR-10 from an `ImageFolder` directory, in a fixed random order."""
    data = datasets.ImageFolder(_get_directory("DATA_ROOT", "data") / "cifar10" / ("train" if train else "test"))
    rows = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[: 15_000 if train else 2000]
    images = torch.from_numpy(np.stack([data[row][0] for row in rows.tolist()]))
    return images.permute(0, 3, 1, 2).contiguous() / 255, torch.tensor(data.targets)[rows]


@cache
def generate_tabular_data(train: bool) -> Data:
    """Return synthetic rows of 36 features in [0, 1]."""
    x, y = make_classification(22_000, 36, n_informative=16, n_classes=10, class_sep=2.5, random_state=0)
    x = (x - x.min(0)) / (x.max(0) - x.min(0))
    rows = slice(2000, None) if train else slice(2000)
    return torch.tensor(x[rows], dtype=torch.float32), torch.tensor(y[rows])


def build_strided_cnn(channels: int = 1, side: int = 28) -> nn.Module:
    """Return Wong and Kolter's small network."""
    convolutions = nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(2 * side**2, 100), nn.ReLU(), nn.Linear(100, 10))


def build_pooled_cnn() -> nn.Module:
    blocks = [part for a, b in ((1, 16), (16, 32)) for part in (nn.Conv2d(a, b, 5), nn.ReLU(), nn.MaxPool2d(2))]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10))


class SteepSigmoid(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(500 * (x - 0.5))


def build_saturated_cnn() -> nn.Module:
    """Return a network that almost binarizes its input, so that most input gradients are exactly 0."""
    return nn.Sequential(SteepSigmoid(), build_strided_cnn())


def build_batch_norm_cnn() -> nn.Module:
    sizes = (3, 32), (32, 64), (64, 64)
    blocks = [part for a, b in sizes for part in (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1024, 10))


def build_trades_cnn() -> nn.Module:
    def build_block(a: int, b: int) -> list[nn.Module]:
        return [nn.Conv2d(a, b, 3), nn.ReLU(), nn.Conv2d(b, b, 3), nn.ReLU(), nn.MaxPool2d(2)]

    head = nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    return nn.Sequential(*build_block(1, 32), *build_block(32, 64), nn.Flatten(), *head)


def build_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(36, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


class ResidualBlock(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def build_residual_cnn() -> nn.Module:
    block = ResidualBlock(nn.BatchNorm2d(24), nn.SiLU(), nn.Conv2d(24, 24, 3, padding=1))
    return nn.Sequential(nn.Conv2d(1, 24, 6, 4, 1), block, nn.SiLU(), nn.Flatten(), nn.Linear(24 * 49, 10))


def build_segmentation_cnn() -> nn.Module:
    """Return a dilated network with logits at the input's resolution, for 10 classes and the background."""
    layers: list[nn.Module] = [nn.Conv2d(1, 24, 4, 2, 1), nn.ReLU()]
    for dilation in (1, 2, 4):
        layers += [nn.Conv2d(24, 24, 3, padding=dilation, dilation=dilation), nn.BatchNorm2d(24), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(24, 11, 1), nn.Upsample(scale_factor=2, mode="bilinear"))


def load_segmentation_data(train: bool) -> Data:
    """Return Fashion-MNIST with one label per pixel: the image's class, or 10 for the background."""
    x, y = load_fashion_mnist(train)
    return x[:8000], torch.where(x[:8000, 0] > 0.1, y[:8000, None, None], 10)


@dataclass
class Case:
    """A model, its threat model and its training. With `epochs=0`, published weights are loaded."""

    network: Callable[[], nn.Module]
    data: Callable[[bool], Data]
    threat: Threat
    epochs: int = 0
    attack: Attack | None = None


CASES = {
    "mnist-trades": Case(build_trades_cnn, load_mnist, Linf(0.3)),
    "mnist-certified": Case(build_strided_cnn, load_mnist, Linf(0.1)),
    "one-step": Case(build_pooled_cnn, load_mnist, Linf(0.3), 20, FGSM(random_start=True, relative_step_size=1.25)),
    "fgsm": Case(build_strided_cnn, load_mnist, Linf(0.2), 12, FGSM()),
    "saturated": Case(build_saturated_cnn, load_mnist, Linf(0.3), 3),
    "undefended": Case(build_strided_cnn, load_fashion_mnist, Linf(0.02), 2),
    "defenseless": Case(build_strided_cnn, load_fashion_mnist, Linf(0.2), 2),
    "l2": Case(build_strided_cnn, load_fashion_mnist, L2(1.0), 2, PGD(steps=3)),
    "cifar10": Case(build_batch_norm_cnn, load_cifar10, Linf(8 / 255), 3, PGD(steps=2)),
    "tabular": Case(build_mlp, generate_tabular_data, Linf(0.04), 4, PGD(steps=3)),
    "tabular-l2": Case(build_mlp, generate_tabular_data, L2(0.15), 1, PGD(steps=3)),
    "mnist-pgd": Case(build_pooled_cnn, load_mnist, Linf(0.3), 10, PGD(steps=7)),
    "l1": Case(build_strided_cnn, load_fashion_mnist, L1(8.0), 2, PGD(steps=5)),
    # The ensemble's constants were not tuned on the following models.
    "residual-linf": Case(build_residual_cnn, load_fashion_mnist, Linf(0.1), 1, PGD(steps=3)),
    "residual-l2": Case(build_residual_cnn, load_fashion_mnist, L2(1.5), 1, PGD(steps=3)),
    "residual-l1": Case(build_residual_cnn, load_fashion_mnist, L1(12.0), 1, PGD(steps=3)),
}

DENSE_CASES = {
    "segmentation": Case(build_segmentation_cnn, load_segmentation_data, Linf(4 / 255), 2),
    "segmentation-fgsm": Case(build_segmentation_cnn, load_segmentation_data, Linf(16 / 255), 2, FGSM()),
}


def load_model(name: str) -> nn.Module:
    """Return the case's model in eval mode."""
    case = (CASES | DENSE_CASES)[name]
    path = OUTPUT_DIRECTORY / f"{name}.pt"
    torch.manual_seed(0)
    model = case.network()
    if not case.epochs:
        load_published_weights(model, _get_directory("LIGHTNING_ADV_DATA", "data"), name)
    elif path.exists():
        model.load_state_dict(torch.load(path))
    else:
        train_model(model, case)
        OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path)
    return model.eval()


def train_model(model: nn.Module, case: Case) -> None:
    x, y = case.data(True)
    batches = [rows for _ in range(case.epochs) for rows in torch.randperm(len(x)).split(100)]
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    for step, rows in enumerate(batches):
        inputs = x[rows]
        if case.attack is not None:
            threat = case.threat.scaled(min(3 * (step + 1) / len(batches), 1))
            inputs = case.attack.for_training().perturb(model, inputs, y[rows], threat)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), y[rows]).backward()
        optimizer.step()
        schedule.step()
