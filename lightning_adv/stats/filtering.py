"""The spectral filter that all robust estimators share: multiplicative weights on the outliers of projections."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor
lazy from scipy.special import chdtrc, chdtri

from lightning_adv.stats.multiplicative_weights import MultiplicativeWeights
from lightning_adv.stats.tails import find_smooth_tail_end

_MAX_ROUNDS = 50
_REMOVAL_LOSS = 1000.0  # exp(-1000) underflows to exactly 0.
_MAX_RELATIVE_DISTANCE = 1000


def standardize_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(rows - center) / scale`, `center` and `scale`, from the median and the median absolute deviation.

    Each feature's deviation ends within a factor of 2 of the others'. A feature with one value in most rows has no
    deviation and gets the scale of the widest feature.
    """
    center = _compute_quantile(rows.T, 0.5)
    deviations = (rows - center).abs_()
    spread = _compute_quantile(deviations.T, 0.5)
    max_spread = spread.max() or deviations.max() or 1
    scale = max_spread / torch.where(spread > 0, (max_spread / spread).log2().floor().clamp(max=500).exp2(), 1)
    return (rows - center).div_(scale).clamp_(-1e100, 1e100), center, scale


def compute_distance_losses(rows: Tensor) -> Tensor:
    """Return losses that remove the standardized rows whose squares would drown the others in rounding errors."""
    distances = rows.norm(dim=1)
    limit = _MAX_RELATIVE_DISTANCE * distances.median().clamp(min=1)
    return _REMOVAL_LOSS * (distances / limit - 1).clamp(min=0)


def run_filter(
    compute_losses: Callable[[Tensor], Tensor | None], initial_losses: Tensor, contamination: float
) -> tuple[Tensor, bool]:
    """Multiply the weights of the rows by `exp(-loss)` until `compute_losses(weights)` returns `None`.

    At most `2 * contamination * (1 - contamination)` of the total weight is removed.

    Returns:
        The weights in [0, 1], of shape (row_count,), and whether the filter stopped before it reached that limit.
    """
    weights = torch.ones_like(initial_losses)
    if contamination == 0:
        return weights, True
    learner = MultiplicativeWeights(len(weights), step_size=1.0)
    min_total_weight = len(weights) * (1 - 2 * contamination * (1 - contamination))
    losses: Tensor | None = initial_losses
    for _ in range(_MAX_ROUNDS):
        if losses is None:
            return weights, True
        # Rows with the largest losses have priority when the limit does not cover all.
        order = losses.nonzero()[:, 0]
        order = order[losses[order].argsort(descending=True)]
        removed_weight = (weights[order] * -torch.expm1(-losses[order])).cumsum(0)
        over_limit = order[removed_weight > (weights.sum() - min_total_weight).clamp(min=0)]
        learner.update(losses.clamp(max=_REMOVAL_LOSS).index_fill(0, over_limit, 0))
        weights = learner.log_weights.exp()
        if len(over_limit):
            break
        losses = compute_losses(weights)
    return weights, False


def compute_tail_losses(
    projections: Tensor, weights: Tensor, contamination: float, *, keep_smooth_tails: bool = True, leniency: float = 1
) -> Tensor | None:
    """Return a loss for each row in the tail of the axes with excess variance, or `None` if there is no such row.

    Args:
        projections: The rows' coordinates on uncorrelated axes. Shape: (axis_count, row_count).
        weights: The current weights. Shape: (row_count,).
        contamination: The largest expected fraction of outliers.
        keep_smooth_tails: Whether a heavy tail that continues the bulk without a gap or a bump counts as inliers.
        leniency: A factor on the distance from which rows can have a loss.
    """
    total_weight = weights.sum().item()
    in_bulk = weights >= weights.median() / 2
    deviations = projections - _compute_quantile(projections[:, in_bulk], 0.5)[:, None]
    offsets = deviations @ weights / total_weight
    squares = deviations.square()
    variances = squares @ weights / total_weight - offsets.square()
    # A level above the median, since outliers at the center of an axis shrink the median deviation.
    level = min(0.7, max(0.5, 1 - 1.25 * contamination))
    bulk_variances = _compute_quantile(squares[:, in_bulk], level) / NormalDist().inv_cdf((1 + level) / 2) ** 2

    # An excess has to exceed the sampling noise of the most extreme of this many Gaussian axes...
    noise = 1.5 * (math.sqrt(2 * math.log(len(variances))) + 2) / math.sqrt(total_weight)
    excess = (variances - bulk_variances) * (variances > bulk_variances * math.exp(noise))
    # ...and the bias that it can hide has to matter beside the sampling error.
    while contamination * excess.max() > 0.01 * bulk_variances.sum() / total_weight:
        selected = excess >= excess.max() / 2
        excess[selected] = 0
        scores = bulk_variances[selected].maximum(1e-12 * variances[selected]).reciprocal() @ squares[selected]
        axis_count = int(selected.sum())
        losses = (scores - leniency**2 * chdtri(axis_count, contamination / 4)).clamp(min=0)
        if keep_smooth_tails:
            # On a single axis the two tails can differ.
            positive = deviations[selected][0] > 0 if axis_count == 1 else torch.ones_like(in_bulk)
            for side in (positive, ~positive):
                if losses[side].any():
                    losses[side & (scores.sqrt() <= find_smooth_tail_end(scores[side & in_bulk].sqrt()))] = 0
        losses[_find_gaussian_tail(scores, losses, weights, axis_count)] = 0
        if weights @ -torch.expm1(-losses) > 1e-3 * contamination * min(total_weight, 1000):
            return losses
    return None


def _find_gaussian_tail(scores: Tensor, losses: Tensor, weights: Tensor, axis_count: int) -> Tensor:
    """Return the indices of rows with a loss below the score at which outliers outnumber chi-squared inliers."""
    order = losses.nonzero()[:, 0]
    order = order[scores[order].argsort(descending=True)]
    expected_inliers = weights.sum() * torch.from_numpy(chdtrc(axis_count, scores[order].numpy()))
    net_outliers = torch.cat([weights.new_zeros(1), weights[order].cumsum(0) - 2 * expected_inliers])
    # Of equal maxima the last, since rows without weight add nothing.
    return order[len(order) - int(net_outliers.flip(0).argmax()) :]


def _compute_quantile(values: Tensor, level: float) -> Tensor:
    """Return the lower `level` quantile of each row. NumPy's selection is several times faster than `kthvalue`."""
    rank = math.ceil(level * values.shape[1]) - 1
    array = np.array(values.numpy(), order="C")
    array.partition(rank)
    return torch.from_numpy(array[:, rank].copy())
