"""Mean estimation with outliers and with heavy tails."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_adv.stats.filtering import compute_distance_losses, compute_tail_losses, run_filter, standardize_rows
from lightning_adv.stats.sample import read_sample, validate_contamination
from lightning_adv.stats.spectrum import compute_principal_axes
from lightning_adv.utils.rng import create_keyed_generator

_MIN_BUCKET_COUNT = 40
# The expected fractions of buckets that hold an outlier, and that an extreme inlier dominates.
_CORRUPTED_BUCKET_FRACTION = 0.1
_EXTREME_BUCKET_FRACTION = 0.1


@dataclass(frozen=True)
class RobustMean:
    """The result of `robust_mean` and `heavy_tailed_mean`.

    Attributes:
        mean: The weighted mean of the rows. Shape: (feature_count,).
        weights: From 1 (inlier) to 0 (outlier). Shape: (row_count,).
        converged: False if the filter removed far more weight than `contamination`: there are more outliers than
            that, or the inliers are not unimodal. Then only rows twice as far out have lost weight.
    """

    mean: Tensor
    weights: Tensor
    converged: bool


def robust_mean(x: Any, contamination: float = 0.1) -> RobustMean:
    """Estimate the mean of rows of which a fraction may be arbitrary outliers, by spectral filtering.

    Outliers that move the mean also inflate the covariance. Each round finds the principal axes with more variance
    than the bulk of the rows explains, and downweights the rows far out on them. A heavy tail that continues the bulk
    smoothly is kept. The data need not be isotropic, and features may have different units.

    Args:
        x: A tensor, an array or lists of shape (row_count, feature_count). Rows with NaN or infinity get weight 0.
        contamination: The largest expected fraction of outliers. At most `2 * contamination * (1 - contamination)` of
            the finite rows' weight is removed.

    Examples:
        >>> x = 50 + torch.randn(1000, 20, generator=torch.Generator().manual_seed(0))
        >>> x[:100] = 0
        >>> result = robust_mean(x, contamination=0.1)
        >>> round(x.mean().item()), round(result.mean.mean().item()), result.weights[:100].sum().item()
        (45, 50, 0.0)
    """
    validate_contamination(contamination)
    sample = read_sample(x, min_rows=3)
    rows, _, _ = standardize_rows(sample.rows)

    def compute_losses(weights: Tensor, leniency: float = 1) -> Tensor | None:
        _, _, axes = compute_principal_axes(rows, weights)
        return compute_tail_losses(axes.T @ rows.T, weights, contamination, leniency=leniency)

    distance_losses = compute_distance_losses(rows)
    weights, converged = run_filter(compute_losses, distance_losses, contamination)
    # A tail that looks the same after each truncation uses up far more weight than the outliers can have.
    converged &= bool(1 - weights.mean() <= 1.3 * contamination)
    if not converged:
        weights, _ = run_filter(partial(compute_losses, leniency=2), distance_losses, contamination)
    mean = (weights / weights.sum()) @ sample.rows
    return RobustMean(sample.convert_result(mean), sample.scatter_result(weights), converged)


def heavy_tailed_mean(x: Any, contamination: float = 0.0, *, seed: int = 0) -> RobustMean:
    """Estimate the mean of a heavy-tailed distribution: average random buckets of rows, and filter the averages.

    Large errors are much rarer than with the sample mean. The distribution needs only a finite covariance.

    Args:
        x: A tensor, an array or lists of shape (row_count, feature_count). Rows with NaN or infinity get weight 0.
        contamination: The largest expected fraction of outliers. Buckets are so small that most contain none.
        seed: The seed of the assignment of rows to buckets.

    Returns:
        The mean, and for each row the weight of its bucket.
    """
    validate_contamination(contamination)
    sample = read_sample(x, min_rows=3)
    row_count = len(sample.rows)
    outlier_count = contamination * row_count
    bucket_count = min(row_count, max(_MIN_BUCKET_COUNT, math.ceil(outlier_count / _CORRUPTED_BUCKET_FRACTION)))
    buckets = torch.randperm(row_count, generator=create_keyed_generator("cpu", "buckets", seed)) % bucket_count
    sizes = buckets.bincount()[buckets]
    bucket_means = torch.zeros_like(sample.rows[:bucket_count]).index_add_(0, buckets, sample.rows / sizes[:, None])
    result = robust_mean(bucket_means, min(outlier_count / bucket_count + _EXTREME_BUCKET_FRACTION, 0.49))
    weights = result.weights[buckets]
    mean = (weights / weights.sum()) @ sample.rows
    return RobustMean(sample.convert_result(mean), sample.scatter_result(weights), result.converged)
