"""Sequential sampling for randomized smoothing, and the radius that the votes certify."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from lightning_adv.stats.binomial import compute_lower_bound

Counts = NDArray[np.int64]
Radii = NDArray[np.float64]

_FIRST_STAGE_SIZE = 64
# The fraction of alpha that all interim tests spend together. It widens the final interval by about 0.1%.
_INTERIM_ALPHA_FRACTION = 0.01


@dataclass(frozen=True)
class SamplingPlan:
    """Tests the votes after 64, 128, 256, ... samples, and stops an example once more samples would change nothing.

    The probabilities that the tests overstate a radius sum to `alpha`, so stopping at any of them is sound.

    Attributes:
        radii: An example stops when none of these lies between its certified radius and an upper bound on it. With
            `None`, only an example that cannot be certified at all stops early, and the final test has all of `alpha`.
    """

    sigma: float
    samples: int
    alpha: float
    radii: tuple[float, ...] | None

    def validate_radius(self, radius: float) -> None:
        """Raise if not even a unanimous vote would certify `radius`."""
        max_radius = self._compute_radius(np.array(self.samples), self.samples, self._final_alpha)
        if max_radius <= radius:
            error_rate = math.erfc(radius / self.sigma / math.sqrt(2)) / 2
            min_samples = math.floor(math.log(self._final_alpha) / math.log1p(-max(error_rate, 1e-30))) + 1
            raise ValueError(
                f"With sigma={self.sigma:g}, {self.samples:,} samples certify a radius of {max(max_radius, 0):.4g} at "
                f"most, so nothing can be certified at {radius:g}. Use a larger sigma"
                + (f" or at least {min_samples:,} samples." if min_samples < 1e9 else ".")
            )

    def certify_examples(
        self, count_votes: Callable[[Counts, int], Counts], example_count: int
    ) -> tuple[Radii, Counts]:
        """Return each example's certified radius, or 0, and the number of samples that it used.

        `count_votes(rows, sample_count)` returns for each row how many of that many new samples vote for its class.
        """
        stages = [_FIRST_STAGE_SIZE << k for k in range(((self.samples - 1) // _FIRST_STAGE_SIZE).bit_length())]
        interim_alpha = self.alpha * _INTERIM_ALPHA_FRACTION / max(len(stages), 1)
        requested = np.array(self.radii or [0.0])
        certified = np.zeros(example_count)
        votes = np.zeros(example_count, np.int64)
        sample_counts = np.zeros(example_count, np.int64)
        rows = np.arange(example_count)
        for previous_count, count in pairwise([0, *stages, self.samples]):
            votes[rows] += count_votes(rows, count - previous_count)
            sample_counts[rows] = count
            if count == self.samples or self.radii is not None:
                alpha = self._final_alpha if count == self.samples else interim_alpha
                certified[rows] = np.maximum(certified[rows], self._compute_radius(votes[rows], count, alpha))
            plausible = -self._compute_radius(count - votes[rows], count, interim_alpha)
            attainable = self._compute_radius(votes[rows] + self.samples - count, self.samples, self._final_alpha)
            upper_bound = np.minimum(plausible, attainable)
            rows = rows[((certified[rows, None] <= requested) & (requested < upper_bound[:, None])).any(1)]
            if not len(rows):
                break
        return certified, sample_counts

    @property
    def _final_alpha(self) -> float:
        return self.alpha if self.radii is None else self.alpha * (1 - _INTERIM_ALPHA_FRACTION)

    def _compute_radius(self, votes: Counts, sample_count: int, alpha: float) -> Radii:
        return self.sigma * ndtri(compute_lower_bound(votes, sample_count, alpha))
