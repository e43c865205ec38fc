"""Models whose robust accuracy has a closed form."""

import math

import torch
from torch import nn

from lightning_adv import evaluate


def run_evaluation(model, data, threat, attack="ensemble", **options):
    return evaluate(model, data, threat, attack, progress=False, **options)


def build_linear_problem(count=60, shape=(12,), class_count=5, seed=0):
    """Return a linear model, inputs, and its predictions as labels, of which every seventh is made incorrect."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), class_count))
    x = torch.randn(count, *shape)
    y = model(x).argmax(1)
    y[::7] = (y[::7] + 1) % class_count
    return model, x, y


def compute_distances(model, x, y, order=math.inf):
    """Return each example's distance to the decision boundary of a linear model, negative if it is misclassified."""
    logits = model(x).detach().double()
    weight = model[-1].weight.detach().double()
    dual_order = {1: math.inf, 2: 2, math.inf: 1}[order]
    slopes = torch.cdist(weight[y], weight, dual_order, compute_mode="donot_use_mm_for_euclid_dist")
    return ((logits.gather(1, y[:, None]) - logits) / slopes).nan_to_num(math.inf).amin(1)


def assert_matches_distances(report, distances, eps, tolerance):
    assert report.robust[distances > eps + tolerance].all()
    assert not report.robust[distances < eps - tolerance].any()


def reverse_gradient(x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


class WrappedModel(nn.Module):
    def __init__(self, model, preprocess=lambda x: x, postprocess=lambda logits: logits):
        super().__init__()
        self.model = model
        self.preprocess = preprocess
        self.postprocess = postprocess

    def forward(self, x):
        return self.postprocess(self.model(self.preprocess(x)))
