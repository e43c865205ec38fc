"""Models and helpers for the tests of the backends and the runner."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import nn

from lightning_adv import PGD, Linf
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.backends import hardware, rules
from lightning_adv.backends.base import BackendConfig
from lightning_adv.backends.fusion import FusionBackend
from lightning_adv.runner.attack_runner import AttackRunner
from tests.helpers import generate_images

X, Y = generate_images()


class AttackResult(NamedTuple):
    backend: str
    loss_gain: float
    x_adv: torch.Tensor


class ConfigurableNet(nn.Module):
    """A convolution and two BatchNorm layers, which `connect(module, x)` combines into 64 features."""

    def __init__(self, connect):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.other_norm = nn.BatchNorm2d(4, affine=False)
        self.head = nn.Linear(64, 3)
        self.connect = connect
        self.flag = False
        for values in (*self.norm.parameters(), *self.norm.buffers(), *self.other_norm.buffers()):
            if values.ndim:
                nn.init.uniform_(values, 0.5, 2)
        self.eval()

    def forward(self, x):
        return self.head(self.connect(self, x).view(x.size(0), -1))


class Fused:
    """Runs any function of a tensor with one `FusionBackend`."""

    def __init__(self, dtype=torch.float32, int8_gradients=False):
        self.backend = FusionBackend(BackendConfig("fusion", dtype, int8_gradients))

    def __call__(self, function, x):
        return self.backend.compute_logits(SimpleNamespace(logits=function), x)


def enable_fusion_everywhere(monkeypatch):
    """Make the rules select fusion in bfloat16 for tiny models and on any processor."""
    monkeypatch.setattr(hardware, "has_native_bfloat16", lambda device: True)
    monkeypatch.setattr(hardware, "prefers_onednn", lambda device: torch.backends.mkldnn.is_available())
    monkeypatch.setattr(hardware, "prefers_onednn_for", lambda input, weight: hardware.prefers_onednn(input.device))
    monkeypatch.setattr(rules, "MIN_MULTIPLY_ADDS_PER_LAYER", 0)


def run_attack(model, threat=None, x=X, y=Y, runner=None, attack=None, **options):
    runner = runner or AttackRunner(**options)
    bound = ModelAdapter(model).bind((x, y), threat or Linf(0.1))
    generator = torch.Generator(x.device).manual_seed(0)
    x_adv = runner.maximize(bound, attack or PGD(), bound.head.loss, bound.y, generator)
    gain = bound.head.loss(bound.eval_logits(x_adv), bound.y) - bound.head.loss(bound.eval_logits(), bound.y)
    return AttackResult(str(runner.backend_config), gain.sum().item(), x_adv)


def compute_logits_and_gradient(forward, x=X):
    x = x.clone().requires_grad_()
    logits = forward(x).float()
    return logits, torch.autograd.grad(logits.sin().sum(), x)[0]
