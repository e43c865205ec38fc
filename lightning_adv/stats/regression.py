"""Linear regression with outliers in the inputs and in the targets."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_adv.stats.covariance import (
    compute_leverage_losses,
    validate_full_rank,
    validate_row_count,
    whiten_rows,
)
from lightning_adv.stats.filtering import compute_distance_losses, compute_tail_losses, run_filter, standardize_rows
from lightning_adv.stats.sample import as_tensor, read_sample, validate_contamination

# Relative to the spread of y. Smaller residuals are rounding errors, and their distribution means nothing.
_EXACT_FIT_TOLERANCE = 1e-6


@dataclass(frozen=True)
class RobustRegression:
    """The result of `robust_regression`: the model `x @ coefficients + intercept`.

    Attributes:
        coefficients: Shape: (feature_count,).
        intercept: A scalar tensor.
        weights: From 1 (inlier) to 0 (outlier). Shape: (row_count,).
        converged: False if the gradient filter reached its limit on the removed weight: there are more outliers than
            `contamination`, or the noise is far from Gaussian.
    """

    coefficients: Tensor
    intercept: Tensor
    weights: Tensor
    converged: bool


def robust_regression(x: Any, y: Any, contamination: float = 0.1) -> RobustRegression:
    """Fit a linear model to rows of which a fraction may have arbitrary values in `x` and in `y`.

    Weighted least squares alternates with filtering the per-example gradients (SEVER, Diakonikolas et al., 2019).
    Leverage points are filtered first, because a fit passes through them and their gradients vanish.

    Args:
        x: A tensor, an array or lists of shape (row_count, feature_count), with at least twice as many rows as
            features and without a constant column.
        y: The targets. Shape: (row_count,). Rows with NaN or infinity in `x` or `y` get weight 0.
        contamination: The largest expected fraction of outliers. Each of the two filters removes at most
            `2 * contamination * (1 - contamination)` of the finite rows' weight.

    Raises:
        ValueError: There are too few rows, or features are constant or collinear.

    Examples:
        >>> x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
        >>> y = x @ torch.tensor([2.0, -1.0]) + 3
        >>> x[:50] = 20
        >>> result = robust_regression(x, y)
        >>> result.coefficients.round(decimals=3).tolist(), result.intercept.round(decimals=3).item()
        ([2.0, -1.0], 3.0)
    """
    validate_contamination(contamination)
    x = as_tensor(x)
    y = as_tensor(y)
    if x.ndim != 2 or x.shape[1] == 0 or y.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"x must have shape (rows, features) and y shape (rows,), not {tuple(x.shape)} and {tuple(y.shape)}. "
            "Use x[:, None] for one feature."
        )
    sample = read_sample(torch.column_stack([x, y.to(x.device)]))
    validate_row_count(len(sample.rows), x.shape[1])
    rows, center, scale = standardize_rows(sample.rows)
    leverage_weights = _filter_leverage_points(rows, contamination)
    validate_full_rank(rows[:, :-1], leverage_weights)
    design = torch.column_stack([rows[:, :-1], torch.ones_like(rows[:, 0])])
    targets = rows[:, -1]

    def compute_losses(weights: Tensor) -> Tensor | None:
        return _compute_gradient_losses(design, targets, weights * leverage_weights, contamination)

    weights, converged = run_filter(compute_losses, torch.zeros_like(targets), contamination)
    weights *= leverage_weights
    solution, _ = _solve_least_squares(design, targets, weights)
    coefficients = solution[:-1] * scale[-1] / scale[:-1]
    intercept = center[-1] + solution[-1] * scale[-1] - center[:-1] @ coefficients
    return RobustRegression(
        sample.convert_result(coefficients), sample.convert_result(intercept), sample.scatter_result(weights), converged
    )


def _filter_leverage_points(rows: Tensor, contamination: float) -> Tensor:
    """Return weights without the outliers in x, for standardized rows whose last column is y."""
    # A feature with one value in most rows, such as an indicator, would lose every row with another value.
    inputs = rows[:, :-1]
    inputs = inputs[:, 2 * inputs.count_nonzero(0) > len(rows)]

    def compute_losses(weights: Tensor) -> Tensor | None:
        if inputs.shape[1] == 0:
            return None
        return compute_leverage_losses(whiten_rows(inputs, weights), weights, contamination)

    return run_filter(compute_losses, compute_distance_losses(rows), contamination)[0]


def _solve_least_squares(design: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted least-squares solution, and the matrix that whitens the rows of `design`."""
    weighted = design.T * weights
    variances, axes = torch.linalg.eigh(weighted @ design)
    whitening = axes * torch.where(variances > 1e-15 * variances[-1], variances.rsqrt(), 0)
    return whitening @ (weighted @ targets @ whitening), whitening


def _compute_gradient_losses(design: Tensor, targets: Tensor, weights: Tensor, contamination: float) -> Tensor | None:
    """Return the losses of the outliers among the per-example gradients `residual * design row` at the current fit."""
    solution, whitening = _solve_least_squares(design, targets, weights)
    residuals = (targets - design @ solution).masked_fill_(weights == 0, 0)
    if (weights * residuals.square()).sum() < _EXACT_FIT_TOLERANCE**2 * weights.sum():
        return None
    # The residual is the gradient of the intercept. Trimming a heavy tail of the noise does not bias the slopes.
    losses = compute_tail_losses(residuals[None], weights, contamination, keep_smooth_tails=False)
    if losses is not None:
        return losses
    gradients = design * residuals[:, None]
    _, axes = torch.linalg.eigh(whitening.T @ ((gradients.T * weights) @ gradients) @ whitening)
    scores = gradients @ (whitening @ axes[:, -1])
    # A product of two Gaussians has exponential tails, which the square root shortens.
    return compute_tail_losses((scores.sign() * scores.abs().sqrt())[None], weights, contamination)
