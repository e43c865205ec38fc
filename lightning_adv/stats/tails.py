"""Distinguishing a heavy tail of the inliers from outliers, by the fit of a generalized Pareto distribution."""

import math

import numpy as np
from torch import Tensor

_TAIL_FRACTION = 0.4
_MIN_TAIL_COUNT = 30
_GAP_COUNT = 10
_MIN_GAP_RATIO = 1.25
# A Gaussian tail has a shape of about -0.2 at this tail fraction, an exponential tail 0, and above 0.5 the variance
# is infinite. The limits allow for the estimate's standard error.
_MIN_SHAPE = -0.17
_MAX_SHAPE = 0.7


def find_smooth_tail_end(distances: Tensor) -> float:
    """Return the distance up to which `distances` have a smooth tail that is heavier than a Gaussian's, or 0.

    The candidates are the largest distance and the lower ends of the first gaps.
    """
    tail_count = int(_TAIL_FRACTION * len(distances))
    values = np.sort(distances.numpy())[-tail_count - 1 :]
    if tail_count < _MIN_TAIL_COUNT or values[0] <= 0:
        return 0.0
    gap_starts = np.flatnonzero(values[1:] > _MIN_GAP_RATIO * values[:-1])[:_GAP_COUNT]
    for end in (tail_count, *gap_starts[::-1].tolist()):
        if end >= _MIN_TAIL_COUNT and _fits_pareto(values[1 : end + 1] - values[0]):
            return float(values[end])
    return 0.0


def _fits_pareto(exceedances: np.ndarray) -> bool:
    """Fit the ascending `exceedances` by profile likelihood, and test the fit's shape, maximum and distribution."""
    count = len(exceedances)
    median = exceedances[count // 2]
    if median <= 0:
        return False
    # The likelihood is profiled over shape / scale, on a grid that spans shapes from about -0.3 to 1.
    ratios = (2 ** np.linspace(-0.31, 0.99, 33) - 1) / median
    ratios = ratios[ratios * exceedances[-1] > -1]
    logs = np.log1p(np.outer(ratios, exceedances))
    shapes = logs.mean(1)
    best = np.argmax(np.log(ratios / shapes) - shapes)
    log_survival = -np.maximum(logs[best] / shapes[best], 0.5 / count)
    terms = np.log(-np.expm1(log_survival)) + log_survival[::-1]
    anderson_darling = -count - (2 * np.arange(count) + 1) @ terms / count
    # The limit grows with the count, since real tails are only approximately Pareto.
    fits = anderson_darling < 1.5 + count / 1000 and log_survival[-1] > math.log(1e-3 / count)
    return bool(fits and _MIN_SHAPE <= shapes[best] <= _MAX_SHAPE)
