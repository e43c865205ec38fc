"""Small modules, synthetic data and a Trainer without output."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def build_trainer(*callbacks, package=L, **options):
    return package.Trainer(callbacks=list(callbacks), **QUIET | {"accelerator": "cpu", "max_epochs": 1} | options)


def generate_images(count=24, classes=3, shape=(2, 6, 6), seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(count, *shape, generator=generator), torch.randint(classes, (count,), generator=generator)


def build_loader(*tensors, batch_size=8):
    return DataLoader(TensorDataset(*(tensors or generate_images())), batch_size)


def build_batch_loader(*items):
    """Return a loader that yields each of `items` unchanged."""
    return DataLoader(list(items), batch_size=None, collate_fn=lambda batch: batch)


def build_conv_net(classes=3, dropout=0.0):
    torch.manual_seed(1)
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(dropout), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(64, classes))


class PlainModule(L.LightningModule):
    """A typical user module, with no dependency on this library."""

    def __init__(self, net=None, lr=0.1):
        super().__init__()
        self.net = build_conv_net() if net is None else net
        self.lr = lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch[0])

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


def run_reference_pgd(loss, x, eps, steps, start=None):
    """L-infinity PGD, implemented independently of the library."""
    point = x if start is None else start
    for _ in range(steps):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(point), point)
        point = torch.clamp(point + 2.5 * eps / steps * gradient.sign(), x - eps, x + eps).clamp(0, 1)
    return point.detach()


def copy_state_dict(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_same_weights(first, second, atol=1e-6):
    first, second = (value if isinstance(value, dict) else value.state_dict() for value in (first, second))
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=atol)
