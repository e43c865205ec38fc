import sys
from pathlib import Path

import pytest

from lightning_adv.cli import main

USER_MODULE = '''
import lightning as L
import torch
from torch import nn


class Network(nn.Linear):
    """Predicts the brightest channel once trained."""

    def __init__(self, class_count: int = 3):
        super().__init__(3, class_count)

    def forward(self, x):
        return super().forward(x.mean((2, 3)))


def build_loader(count):
    x = torch.rand(count, 3, 1, 1, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(list(zip(x, x.flatten(1).argmax(1))), 8)


class Module(L.LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.net = Network()
        self.lr = lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch):
        pass

    def test_dataloader(self):
        return build_loader(5)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Data(L.LightningDataModule):
    def __init__(self, count: int = 16):
        super().__init__()
        self.count = count

    def train_dataloader(self):
        return build_loader(self.count)

    test_dataloader = train_dataloader
'''


@pytest.fixture
def run_cli(monkeypatch):
    """Run the command in a working directory that has the module `user_code`."""
    Path("user_code.py").write_text(USER_MODULE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lightning-adv", *map(str, arguments)])
        main()

    yield run
    sys.modules.pop("user_code", None)
