"""A linear classifier whose robust examples are known exactly."""

import torch
from torch import nn

from lightning_adv import PGD, Linf

EPS = 0.02
THREAT = Linf(EPS, None)


def build_problem(output_count=2):
    """Return a layer, inputs in [0, 1], and the layer's predictions. One output is a binary classifier."""
    layer = nn.Linear(20, output_count)
    layer.weight.data.normal_()
    layer.bias.data = -0.5 * layer.weight.data.sum(1)
    x = torch.rand(48, 20)
    return layer, x, predict(layer, x)


def predict(layer, x):
    logits = layer(x)
    return logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()


def compute_exact_robustness(layer, x):
    """Return which examples a layer with one or two outputs keeps under `THREAT`."""
    coefficients = torch.tensor([-1.0, 1.0])[-layer.out_features :]
    is_robust = (layer(x) @ coefficients).abs() > EPS * (coefficients @ layer.weight).abs().sum()
    assert 4 < is_robust.sum() < len(x) - 4
    return is_robust


def assert_attack_is_exact(model, layer, x, y):
    """Assert that PGD on `model`, which has the decisions of `layer`, misclassifies all that can be."""
    x_adv = PGD().perturb(model, x, y, THREAT)
    assert torch.equal(predict(layer, x_adv) == y, compute_exact_robustness(layer, x))
