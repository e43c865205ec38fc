"""Covariance estimation with outliers, by filtering whitened second moments."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_adv.stats.filtering import compute_distance_losses, compute_tail_losses, run_filter, standardize_rows
from lightning_adv.stats.sample import read_sample, validate_contamination
from lightning_adv.stats.spectrum import compute_principal_axes

_POWER_ITERATIONS = 8
_MIN_RELATIVE_VARIANCE = 1e-13


@dataclass(frozen=True)
class RobustCovariance:
    """The result of `robust_covariance`.

    Attributes:
        covariance: The weighted covariance of the rows. Shape: (feature_count, feature_count).
        mean: Their weighted mean. Shape: (feature_count,).
        weights: From 1 (inlier) to 0 (outlier). Shape: (row_count,).
        converged: False if the filter reached its limit on the removed weight: there are more outliers than
            `contamination`, or the inliers are not unimodal.
    """

    covariance: Tensor
    mean: Tensor
    weights: Tensor
    converged: bool


def robust_covariance(x: Any, contamination: float = 0.1) -> RobustCovariance:
    """Estimate the covariance of rows of which a fraction may be arbitrary outliers.

    Each round whitens the rows by the current estimate and filters three statistics: the principal coordinates, the
    norm, and the quadratic form with the largest variance. A round costs O(row_count * feature_count ** 2).

    Args:
        x: A tensor, an array or lists of shape (row_count, feature_count), with at least twice as many rows as
            features. Rows with NaN or infinity get weight 0.
        contamination: The largest expected fraction of outliers. At most `2 * contamination * (1 - contamination)` of
            the finite rows' weight is removed.

    Raises:
        ValueError: There are too few rows, or features are constant or collinear.

    Examples:
        >>> x = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0))
        >>> x[:200] = 10
        >>> robust_covariance(x).covariance.round().abs().tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    validate_contamination(contamination)
    sample = read_sample(x)
    validate_row_count(*sample.rows.shape)
    rows, _, _ = standardize_rows(sample.rows)

    def compute_losses(weights: Tensor) -> Tensor | None:
        whitened = whiten_rows(rows, weights)
        losses = compute_leverage_losses(whitened, weights, contamination)
        if losses is None:
            return compute_tail_losses(_compute_quadratic_scores(whitened, weights)[None], weights, contamination)
        return losses

    weights, converged = run_filter(compute_losses, compute_distance_losses(rows), contamination)
    validate_full_rank(rows, weights)
    mean = (weights / weights.sum()) @ sample.rows
    scaled = (sample.rows - mean) * (weights / (weights.sum() - 1)).sqrt()[:, None]
    covariance = sample.convert_result(scaled.T @ scaled)
    return RobustCovariance(covariance, sample.convert_result(mean), sample.scatter_result(weights), converged)


def whiten_rows(rows: Tensor, weights: Tensor) -> Tensor:
    """Return the principal coordinates of the rows, scaled to unit variance. Shape: (axis_count, row_count)."""
    mean, variances, axes = compute_principal_axes(rows, weights)
    nonzero = variances > _MIN_RELATIVE_VARIANCE * variances[-1]
    transform = (axes[:, nonzero] / variances[nonzero].sqrt()).T
    # Removed rows can be so large that their fourth powers overflow.
    return (transform @ rows.T).sub_((transform @ mean)[:, None]).clamp_(-1e20, 1e20)


def compute_leverage_losses(whitened: Tensor, weights: Tensor, contamination: float) -> Tensor | None:
    """Return the losses of the outliers in the whitened coordinates or, if there are none, in the whitened norm."""
    if len(whitened) == 0:
        return None
    losses = compute_tail_losses(whitened, weights, contamination)
    if losses is None:
        # The cube root of a chi-squared variable is nearly Gaussian. A tight cluster of outliers has a small norm.
        return compute_tail_losses(whitened.square().sum(0, keepdim=True) ** (1 / 3), weights, contamination)
    return losses


def validate_row_count(row_count: int, feature_count: int) -> None:
    """Raise unless there are enough finite rows to whiten `feature_count` features after filtering."""
    if row_count < 2 * (feature_count + 1):
        raise ValueError(
            f"Too few rows: {row_count} are free of NaN and infinity, and {feature_count} features require at least "
            f"{2 * (feature_count + 1)}."
        )


def validate_full_rank(rows: Tensor, weights: Tensor) -> None:
    """Raise if the features of the weighted rows are linearly dependent, up to float32 rounding."""
    centered = (rows - weights @ rows / weights.sum()) * weights.sqrt()[:, None]
    centered /= centered.norm(dim=0).clamp(min=1e-9)
    variances, axes = torch.linalg.eigh(centered.T @ centered)
    null_space = axes[:, variances < 1e-11]
    if null_space.numel():
        features = (null_space.norm(dim=1) > 1e-3).nonzero()[:, 0].tolist()
        raise ValueError(
            f"Features {features} of x are constant or collinear among the inliers: the rank is "
            f"{len(axes) - null_space.shape[1]} for {len(axes)} features. Remove the redundant features."
        )


def _compute_quadratic_scores(whitened: Tensor, weights: Tensor) -> Tensor:
    """Return each row's `z.T @ A @ z` for the traceless `A` that maximizes its variance. Shape: (row_count,).

    Power iteration applies the fourth-moment operator through the rows, so no (d^2, d^2) matrix is formed.
    """
    squared_norms = whitened.square().sum(0)
    scores = squared_norms
    for _ in range(_POWER_ITERATIONS):
        coefficients = weights * (scores - weights @ scores / weights.sum())
        coefficients /= coefficients.norm().clamp(min=1e-100)
        form = (whitened * coefficients) @ whitened.T
        form.diagonal().sub_(form.diagonal().mean())
        # Without its own term, since single rows would dominate when there are fewer than d^2 of them.
        own_terms = coefficients * squared_norms.square() * (1 - 1 / max(len(whitened), 1))
        scores = ((form @ whitened) * whitened).sum(0) - own_terms
    deviations = scores - scores.median()
    # asinh shortens the chi-squared tail of the inliers to about a Gaussian's.
    return (deviations / deviations.abs().median().clamp(min=1e-100)).asinh()
