"""Exact margins and robust accuracy of a linear model, with any number of classes and within a threat's bounds."""

import math
from typing import cast

import torch
from torch import Tensor

from lightning_adv.linear.problem import Data, Lq, to_finite_tensor, to_signs, validate_examples
from lightning_adv.stats.sample import as_tensor
from lightning_adv.threats import NormBall, NormBallRegion, Threat
from lightning_adv.threats.scaled_norm import ScaledNorm


def margins(x: Data, y: Data, threat: Threat | Lq, weights: Data, bias: Data | None = None) -> Tensor:
    """Return each example's signed distance to the decision boundary, in the norm and the units of `threat`.

    Perturbations stay within the threat's bounds, and the margin is infinite if no boundary lies within them. For a
    misclassified example it is minus the largest distance at which the label's logit equals a currently larger one.

    Args:
        x: The examples, as a tensor or an array.
        y: With one row of weights, -1 and +1 or 0 and 1. With more, class indices.
        threat: Defines the norm, the bounds and the units. Its radius does not limit the margins.
        weights: One per feature, or one row of them per class, as in `nn.Linear`.
        bias: One per row of weights.

    Examples:
        >>> from lightning_adv import Linf
        >>> margins([[0.5, 0.125]], [1], Linf(0.1, bounds=None), [1, 1], bias=-0.125).item()
        0.25
        >>> margins([[0.5, 0.125]], [1], Linf(0.1), [1, 1], bias=-0.125).item()  # the second feature stops at 0
        0.375
    """
    inputs, labels = validate_examples(x, y)
    rows, offsets, labels = _read_linear_model(inputs, labels, weights, bias)
    logits = inputs.flatten(1) @ rows.T + offsets
    logit_gaps = logits.gather(1, labels[:, None]) - logits
    region = None if isinstance(threat, Lq) else _create_region(x, threat)
    unit = torch.ones(1, 1) if region is None else ScaledNorm(region).unit.expand(inputs.shape).flatten(1)
    norm = Lq(0, order=cast(NormBall, threat).order)
    label_weights = rows[labels]
    nearest = torch.full_like(logit_gaps[:, 0], math.inf)
    for other_class, (row, logit_gap) in enumerate(zip(rows, logit_gaps.T, strict=True)):
        direction = (row - label_weights) * logit_gap.sign()[:, None]
        max_delta = None
        if region is not None and region.low is not None and region.high is not None:
            max_delta = (
                torch.where(direction > 0, region.high.flatten(1), region.low.flatten(1)) - inputs.flatten(1)
            ).abs()
            max_delta = torch.where(unit > 0, max_delta / unit, 0)
        distance = _compute_min_norm(logit_gap.abs(), direction.abs() * unit, max_delta, norm)
        distance = torch.where(logit_gap == 0, 0, distance * logit_gap.sign())
        nearest = torch.where(labels == other_class, nearest, torch.minimum(nearest, distance))
    return nearest


def robust_accuracy(x: Data, y: Data, threat: Threat | Lq, weights: Data, bias: Data | None = None) -> float:
    """Return the exact robust accuracy, where a tie counts as misclassified. The arguments are those of `margins`."""
    distances = margins(x, y, threat, weights, bias)
    radius = threat.radius if isinstance(threat, Lq) else ScaledNorm(_create_region(x, threat)).radius
    return (distances > radius).double().mean().item()


def _create_region(x: Data, threat: Threat) -> NormBallRegion:
    # In the dtype of x, since the bounds check tolerates that dtype's rounding.
    if not isinstance(threat, NormBall):
        raise TypeError(f"Expected a threat such as Linf(0.1), not {threat!r}.")
    batch = as_tensor(x).cpu()
    return threat.around(batch if batch.is_floating_point() else batch.double())


def _read_linear_model(x: Tensor, y: Tensor, weights: Data, bias: Data | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return a row of weights and a bias for each class, and each example's class index."""
    rows = to_finite_tensor(weights, "weights")
    features = x[0].numel()
    if rows.shape[-1:] != (features,) or rows.ndim > 2:
        raise ValueError(f"weights must have shape ({features},) or (classes, {features}), not {tuple(rows.shape)}.")
    rows = rows.reshape(-1, features)
    offsets = rows.new_zeros(len(rows)) if bias is None else to_finite_tensor(bias, "bias").flatten()
    if len(offsets) != len(rows):
        raise ValueError(f"bias must hold one value for each of the {len(rows)} rows of weights, not {len(offsets)}.")
    if len(rows) == 1:
        return torch.cat([0 * rows, rows]), torch.cat([0 * offsets, offsets]), (to_signs(y) > 0).long()
    if not ((y >= 0) & (y < len(rows)) & (y == y.round())).all():
        raise ValueError(f"With {len(rows)} rows of weights, labels must be integers from 0 to {len(rows) - 1}.")
    return rows, offsets, y.long()


def _compute_min_norm(gap: Tensor, slopes: Tensor, max_delta: Tensor | None, ball: Lq) -> Tensor:
    """Return for each row the smallest norm of a `delta` in [0, `max_delta`] with `slopes @ delta = gap`."""
    largest = slopes.amax(1).clamp_min(torch.finfo(slopes.dtype).tiny)
    gap = gap / largest
    slopes = slopes / largest[:, None]
    if max_delta is None:
        return gap / torch.linalg.vector_norm(slopes, ball.dual, dim=1)
    # Infinite bounds would turn the sums into NaN. No feature needs a larger delta than closes the gap alone.
    max_delta = torch.where(slopes > 0, torch.minimum(max_delta, 2 * gap[:, None] / slopes), 0)
    if ball.order == 1:
        # Greedy: the features with the largest slopes are moved to their bounds first.
        slopes, order = slopes.sort(1, descending=True)
        max_delta = max_delta.gather(1, order)
        gains = slopes * max_delta
        delta = ((gap[:, None] - (gains.cumsum(1) - gains)) / slopes).nan_to_num(0).clamp_min(0).minimum(max_delta)
    else:
        # The solution is min(speeds * t, max_delta). Its gain is concave in t: the minimum over k of the line on which
        # the first k features are at their bounds. So the required t is the maximum of those lines' solutions.
        speeds = torch.where(slopes > 0, slopes ** (ball.dual - 1), 0)
        order = (max_delta / speeds).nan_to_num(0).argsort(1)
        gains = (slopes * max_delta).gather(1, order)
        rates = (slopes * speeds).gather(1, order)
        times = (gap[:, None] - (gains.cumsum(1) - gains)) / rates.flip(1).cumsum(1).flip(1)
        delta = (speeds * times.nan_to_num(0, 0, 0).amax(1, keepdim=True)).minimum(max_delta)
    return torch.where(gains.sum(1) >= gap, torch.linalg.vector_norm(delta, ball.order, dim=1), math.inf)
