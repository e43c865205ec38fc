"""Linear classifiers and their closed-form distances to the decision boundary."""

import math

import torch
from torch import nn


def build_linear_problem(example_count, shape=(12,), class_count=2):
    """Return a linear model, inputs in [0, 1] and the model's own predictions as labels."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), class_count))
    x = torch.rand(example_count, *shape)
    return model, x, model(x).argmax(1)


def compute_boundary_distances(model, x, y, order):
    """Return each example's signed distance to the decision boundary, without bounds."""
    logits = model(x).detach().double()
    weight = model[-1].weight.detach().double()
    slopes = (weight[y][:, None] - weight).norm({1: math.inf, 2: 2, math.inf: 1}[order], dim=2)
    return ((logits.gather(1, y[:, None]) - logits) / slopes).nan_to_num(math.inf).amin(1).float()
