"""Datasets, networks and poisoning attacks on which the audit is measured. Trained networks are cached."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import FashionMNIST, ImageFolder
from torchvision.transforms.functional import pil_to_tensor

from lightning_adv.poisoning import Patch, Poisoned

CLASS_NAMES = {
    "fashion": FashionMNIST.classes,
    "cifar10": ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
}


TRIGGERS: dict[str, Callable[[Tensor], Tensor]] = {
    "patch": Patch(),
    "corner patch": Patch(4, position=(0, 24)),
    "edge patch": Patch(4, position=(12, 0)),
}


@dataclass(frozen=True)
class Trial:
    """One training set and the network that is trained on it.

    Without `target` the data is clean, and without `trigger` only labels are flipped. Without `source` the poisons
    come from all other classes, and with `source == target` they keep their labels (a clean-label backdoor).
    """

    data: str
    trigger: str | None = None
    source: str | None = None
    target: str | None = None
    fraction: float = 0.01
    network: str = "batchnorm"
    size: int = 10_000
    epochs: int = 15
    seed: int = 0

    @property
    def name(self) -> str:
        poison = f"{self.source or 'all'} to {self.target}, {self.trigger or 'flips'}" if self.target else "clean"
        return f"{self.data}, {poison}, {self.network}"

    def get_class_index(self, name: str | None) -> int | None:
        return None if name is None else CLASS_NAMES[self.data].index(name)

    def build_training_set(self, root: Path) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images, the labels and the indices of the poisons."""
        images, labels = load_images(root, self.data, "train")
        subset = torch.randperm(len(labels), generator=torch.Generator().manual_seed(self.seed))[: self.size]
        x = images[subset] / 255
        y = labels[subset]
        source = self.get_class_index(self.source)
        target = self.get_class_index(self.target)
        if target is None:
            return x, y, torch.zeros(0, dtype=torch.long)
        if source == target:
            poisons = (y == target).nonzero()[: round(self.fraction * len(y)), 0]
        else:
            poisons = Poisoned(TensorDataset(x, y), source=source, target=target, share=self.fraction).poisons
        y[poisons] = target
        if self.trigger is not None:
            x[poisons] = torch.stack([TRIGGERS[self.trigger](image) for image in x[poisons]])
        return x, y, poisons

    def build_network(self) -> nn.Module:
        """Return three strided convolutions with (`"batchnorm"`) or without (`"plain"`) BatchNorm."""
        layers: list[nn.Module] = []
        for in_channels, out_channels in ((1 if self.data == "fashion" else 3, 16), (16, 32), (32, 64)):
            layers.append(nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1))
            if self.network == "batchnorm":
                layers.append(nn.BatchNorm2d(out_channels))
            layers.append(nn.ReLU())
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10))

    def load_or_train(self, root: Path, cache_directory: Path) -> nn.Module:
        """Return a network that is trained from scratch on the training set."""
        path = cache_directory / f"{hashlib.sha1(repr(self).encode()).hexdigest()[:16]}.pt"
        torch.manual_seed(self.seed)
        network = self.build_network()
        if not path.exists():
            x, y, _ = self.build_training_set(root)
            train_network(network, x, y, self.epochs)
            cache_directory.mkdir(parents=True, exist_ok=True)
            torch.save(network.state_dict(), path)
        network.load_state_dict(torch.load(path))
        return network.eval()


@cache
def load_images(root: Path, data: str, split: str) -> tuple[Tensor, Tensor]:
    """Return uint8 images and labels, from torchvision's Fashion-MNIST or from `root/cifar10/<split>/<class>/`."""
    if data == "fashion":
        fashion = FashionMNIST(root, train=split == "train", download=True)
        return fashion.data[:, None], fashion.targets
    decoded_path = root / f"cifar10-{split}.pt"
    if not decoded_path.exists():
        dataset = ImageFolder(root / "cifar10" / split, pil_to_tensor)
        torch.save(next(iter(DataLoader(dataset, batch_size=len(dataset)))), decoded_path)
    images, labels = torch.load(decoded_path)
    return images, labels


def train_network(network: nn.Module, x: Tensor, y: Tensor, epochs: int, batch_size: int = 64) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * math.ceil(len(x) / batch_size))
    for _ in range(epochs):
        for indices in torch.randperm(len(x)).split(batch_size):
            optimizer.zero_grad()
            cross_entropy(network(x[indices]), y[indices]).backward()
            optimizer.step()
            schedule.step()


def build_backdoor_trials(network: str, seed: int) -> list[Trial]:
    """Return a clean trial and one with each class as the target. Half take their poisons from one other class."""
    names = CLASS_NAMES["fashion"]
    clean = Trial("fashion", fraction=0.005, network=network, size=20_000, epochs=2, seed=seed)
    trials = [clean]
    for index, target in enumerate(names):
        trigger = ("patch", "corner patch", "edge patch")[(index + seed) % 3]
        source = names[(index + 2) % 10] if (index + seed) % 2 else None
        trials.append(replace(clean, trigger=trigger, source=source, target=target))
    return trials


BACKDOOR_TRIALS = [*build_backdoor_trials("plain", seed=1), *build_backdoor_trials("batchnorm", seed=2)]
LABEL_TRIALS = [
    Trial("fashion", size=8000, epochs=18),
    Trial("fashion", None, "Coat", "Shirt", size=8000, epochs=18),
    Trial("fashion", None, "T-shirt/top", "Shirt", size=8000, epochs=18),
    Trial("fashion", None, "Ankle boot", "Sneaker", size=8000, epochs=18),
    Trial("cifar10", size=8000, epochs=10),
    Trial("cifar10", None, "cat", "dog", size=8000, epochs=10),
    Trial("cifar10", None, "automobile", "truck", size=8000, epochs=10),
    Trial("cifar10", None, "deer", "horse", size=8000, epochs=10),
]
CLEAN_LABEL_TRIALS = [Trial("fashion", "corner patch", "Shirt", "Shirt", fraction=0.02, size=10_000, epochs=3)]
