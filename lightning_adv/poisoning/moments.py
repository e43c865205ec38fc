"""Second moments of hidden features, in float64."""

import torch
from torch import Tensor


def center_rows(x: Tensor) -> Tensor:
    """Return `x` minus its column means."""
    return x.double() - x.mean(0, dtype=torch.float64)


def compute_within_class_scatter(features: Tensor, classes: dict[int, Tensor]) -> Tensor:
    """Return the sum of the classes' scatter matrices, without a copy of all features. Shape: (width, width)."""
    scatter = torch.zeros(features.shape[1], features.shape[1], dtype=torch.float64)
    for rows in classes.values():
        centered = center_rows(features[rows])
        scatter += centered.T @ centered
    return scatter


def whiten_rows(x: Tensor, covariance: Tensor) -> Tensor:
    """Return the rows of `x` in coordinates in which `covariance` is the identity."""
    return torch.linalg.solve_triangular(torch.linalg.cholesky(covariance).T, x, upper=True, left=False)
