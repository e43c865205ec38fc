"""Linearly separable data, and the cosine distance between classifiers."""

import numpy as np
import torch


def generate_separable_data(count=30, features=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, features))
    normal = rng.normal(size=features)
    y = np.sign(x @ normal)
    return x + np.outer(y, normal / np.linalg.norm(normal)), y


def compute_cosine_distance(first, second):
    first = torch.as_tensor(first).flatten()
    second = torch.as_tensor(second).flatten()
    return 1 - (first @ second / first.norm() / second.norm()).item()
