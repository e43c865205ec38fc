"""Noisy 8 x 8 images of four classes with a backdoor, and a small network that learns it."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate

from lightning_adv.poisoning import Patch, Poisoned

SOURCE = 0
TARGET = 2
FRACTION = 0.03


def generate_clean_data(count=1200, seed=0):
    prototypes = torch.rand(4, 1, 8, 8, generator=torch.Generator().manual_seed(99))
    y = torch.arange(count) % 4
    noise = torch.randn(count, 1, 8, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(0.3 + 0.4 * prototypes[y] + 0.1 * noise, y)


@cache
def get_poisoned_data():
    return Poisoned(generate_clean_data(), Patch(), source=SOURCE, target=TARGET, share=FRACTION)


def build_network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(72, 32), nn.ReLU(), nn.Linear(32, 4))


def train_network(data):
    net = build_network()
    x, y = default_collate(list(data))
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for rows in torch.randint(len(x), (60, 100)):
        optimizer.zero_grad()
        F.cross_entropy(net(x[rows]), y[rows]).backward()
        optimizer.step()
    return net.eval()


@cache
def get_backdoored_model():
    return train_network(get_poisoned_data())


def compute_recall(result, poisons=None):
    return (
        torch.isin(get_poisoned_data().poisons if poisons is None else poisons, result.suspects).float().mean().item()
    )
