"""Clopper-Pearson confidence bounds on a binomial proportion."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.special import betaincinv

Probabilities = NDArray[np.float64]


def compute_lower_bound(successes: ArrayLike, trials: int, alpha: float) -> Probabilities:
    """Return, for each count, a bound that exceeds the true proportion with probability at most `alpha`."""
    successes = np.asarray(successes)
    return np.where(successes > 0, betaincinv(np.maximum(successes, 1), trials - successes + 1, alpha), 0.0)


def compute_interval(successes: ArrayLike, trials: int, confidence: float) -> tuple[Probabilities, Probabilities]:
    """Return the lower and upper end of the two-sided interval for each count."""
    alpha = (1 - validate_confidence(confidence)) / 2
    failures = trials - np.asarray(successes)
    return compute_lower_bound(successes, trials, alpha), 1 - compute_lower_bound(failures, trials, alpha)


def validate_confidence(confidence: float) -> float:
    """Return `confidence` if it lies in (0, 1)."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, such as 0.95, not {confidence!r}.")
    return confidence
