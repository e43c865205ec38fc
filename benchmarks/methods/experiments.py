"""The data, networks and runs of the comparison of methods."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from lightning_adv import Linf, Threat, optim
from lightning_adv.data import ImageData
from lightning_adv.recipes import get_run_length
from lightning_adv.threats import Spatial
from lightning_adv.utils import factories

FASHION = "fashion-mnist"
CIFAR = "cifar10"
TRAINING_IMAGES = {FASHION: 12_800, CIFAR: 32_000}
EPOCHS = {FASHION: 6, CIFAR: 3}
RADII = {FASHION: ("0.1", "0.2"), CIFAR: ("8/255", "4/255")}
ROTATIONS = "rotations"
ANGLES = range(-45, 46, 5)
BATCH_SIZE = 128
QUIET: Any = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
OPTIMIZER = {"name": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}
SCHEDULER = {"name": "OneCycleLR", "max_lr": 0.1}


def _configure_method(name: str, **settings: Any) -> dict[str, Any]:
    return {"method": {"name": name, **settings}}


METHODS = {
    "Madry": _configure_method("Madry"),
    "TRADES": _configure_method("TRADES"),
    "MART": _configure_method("MART"),
    "Fast": _configure_method("Fast", warmup=0),
    "clean": _configure_method("Madry", clean_fraction=1),
    "RandomFGSM": _configure_method("RandomFGSM"),
    "NFGSM": _configure_method("NFGSM"),
    "Free": _configure_method("Free", replays=6),
    "DynamicAT": _configure_method("DynamicAT"),
    "ATES": _configure_method("ATES"),
    "MMA": _configure_method("MMA"),
    "InstanceAdaptive": _configure_method("InstanceAdaptive"),
    "AWP": _configure_method("AWP"),
    "AWP(TRADES)": _configure_method("AWP", method={"name": "TRADES"}, gamma=0.005, warmup=0.05),
    "AdvProp": _configure_method("AdvProp"),
}
PEER = "torchattacks"
"""PGD-10 training that calls this library's attack in `training_step`."""
MAIN_METHODS = ("Madry", "TRADES", "MART", "Fast")
BETAS = {1: "TRADES 1", 3: "TRADES 3", 6: "TRADES", 12: "TRADES 12"}
ROTATION_SETTINGS = {
    "clean": METHODS["clean"],
    "average": {"attack": {"name": "WorstOf", "tries": 1}},
    "worst of 10": {"attack": {"name": "WorstOf", "tries": 10}},
}
SETTINGS = {name: _configure_method("TRADES", beta=beta) for beta, name in BETAS.items()} | METHODS | ROTATION_SETTINGS


@dataclass(frozen=True)
class Run:
    data: str
    method: str
    radius: str
    seed: int = 0

    @property
    def threat(self) -> Threat:
        return Spatial(degrees=30, shift=3) if self.radius == ROTATIONS else Linf(self.radius)

    @property
    def file_name(self) -> str:
        return f"{self.data}-{self.method}-{self.radius}-{self.seed}.pt".replace("/", "_").replace(" ", "_")


RADIUS_SWEEP = [Run(FASHION, "clean", "0.1"), *(Run(FASHION, "Madry", r) for r in ("0.05", "0.1", "0.15", "0.2"))]
BETA_SWEEP = [Run(FASHION, name, "0.1") for name in BETAS.values()]
ROTATION_RUNS = [Run(FASHION, method, ROTATIONS) for method in ROTATION_SETTINGS]
TABLES = [
    *(Run(FASHION, method, radius) for radius in RADII[FASHION] for method in ("Madry", "Fast")),
    *(Run(CIFAR, method, radius) for radius in RADII[CIFAR] for method in ("Madry", "Fast")),
    *(Run(FASHION, method, "0.1") for method in METHODS),
    *(Run(CIFAR, method, "8/255") for method in MAIN_METHODS),
    *(Run(FASHION, method, "0.1", seed) for seed in (1, 2) for method in MAIN_METHODS),
    *(Run(FASHION, method, "0.2", seed) for seed in (1, 2) for method in ("Madry", "Fast")),
    Run(FASHION, PEER, "0.1"),
]
RUNS = list(dict.fromkeys(TABLES + ROTATION_RUNS + BETA_SWEEP + RADIUS_SWEEP))


def build_strided_cnn(data: str, width: int = 32) -> nn.Module:
    """Build two convolutions of stride 2 with BatchNorm, and two linear layers."""
    channels, image_size = (1, 28) if data == FASHION else (3, 32)
    return nn.Sequential(
        nn.Conv2d(channels, width, 4, 2, 1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False),
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2 * width * (image_size // 4) ** 2, 4 * width),
        nn.ReLU(),
        nn.Linear(4 * width, 10),
    )


class ScheduledModule(L.LightningModule):
    """A plain classifier with the comparison's optimizer and schedule. `perturb(x, y)` is a peer's attack."""

    optimizer_spec: Any = OPTIMIZER
    scheduler_spec: Any = SCHEDULER

    def __init__(self, net: nn.Module, perturb: Any = None) -> None:
        super().__init__()
        self.net = net
        self.perturb = perturb

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        if self.perturb is not None:
            self.net.eval()
            x = self.perturb(x, y)
            self.net.train()
        return F.cross_entropy(self(x), y)

    def configure_optimizers(self) -> Any:
        optimizer = factories.resolve_factory(self.optimizer_spec, (torch.optim, optim), "optimizer")(self.parameters())
        scheduler = factories.build_scheduler(self.scheduler_spec, optimizer, partial(get_run_length, self.trainer))
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


class InMemoryDataset(Dataset[Any]):
    """Returns whole batches, so that loading time is negligible."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x = x
        self.y = y

    def __len__(self) -> int:
        return len(self.x)

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        rows = torch.tensor(indices, device=self.x.device)
        return self.x.index_select(0, rows), self.y[rows]


def build_loader(x: Tensor, y: Tensor, shuffle: bool = False, batch_size: int = BATCH_SIZE) -> DataLoader[Any]:
    return DataLoader(InMemoryDataset(x, y), batch_size, shuffle, collate_fn=tuple, drop_last=shuffle)


@cache
def load_images(data: str, split: str, root: Path, store: Path) -> tuple[Tensor, Tensor]:
    """Return a split's images and labels. CIFAR-10 is read from `root/cifar10/{train,test}/<class>` if that exists."""
    path = store / f"{data}-{split}.pt"
    if not path.exists():
        directory = root / data if data == CIFAR and (root / data / split).is_dir() else None
        source = ImageData("folder" if directory else data, str(directory or root), held_out=0, image_size=32)
        source.prepare_data()
        source.setup("fit")
        dataset = getattr(source, f"{split}_dataloader")().dataset
        # Image directories are sorted by class.
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
        x, y = zip(*(dataset[int(i)] for i in (order if data == CIFAR else order.sort().values)), strict=True)
        store.mkdir(parents=True, exist_ok=True)
        torch.save(((torch.stack(x) * 255).round().byte(), torch.tensor(y)), path)
    x, y = torch.load(path)
    return x / 255, y
