"""Principal components of weighted rows, and the outlier scores that derive from them."""

from typing import Any

import torch
from torch import Tensor

from lightning_adv.stats.sample import read_sample
from lightning_adv.utils.validation import validate_non_negative


def compute_principal_axes(rows: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted mean, the variances in ascending order, and the matching axes as columns.

    There are min(row_count, feature_count) axes.
    """
    fractions = torch.full_like(rows[:, 0], 1 / len(rows)) if weights is None else weights / weights.sum()
    mean = fractions @ rows
    scaled = (rows - mean).mul_(fractions.sqrt()[:, None])
    if len(rows) < rows.shape[1]:
        _, singular_values, axes = torch.linalg.svd(scaled, full_matrices=False)
        return mean, singular_values.square().flip(0), axes.T.flip(1)
    variances, axes = torch.linalg.eigh(scaled.T @ scaled)
    return mean, variances.clamp(min=0), axes


def que_scores(x: Any, alpha: float = 4.0) -> Tensor:
    """Return quantum entropy outlier scores (Dong, Hopkins and Li, 2019). Shape: (row_count,).

    A score is the row's squared distance from the mean, with the principal axes weighted by
    `softmax(alpha * variance / largest variance)`. Rows with NaN or infinity score infinity.

    Args:
        x: Rows that are whitened by the covariance of clean data. Shape: (row_count, feature_count).
        alpha: 0 weights all axes equally. A large value selects the top axis, which gives the spectral signature.
    """
    sample = read_sample(x, min_rows=2)
    mean, variances, axes = compute_principal_axes(sample.rows)
    axis_weights = (validate_non_negative(alpha, "alpha") * variances / (variances[-1] or 1)).softmax(0)
    return sample.scatter_result(((sample.rows - mean) @ axes).square() @ axis_weights, torch.inf)
