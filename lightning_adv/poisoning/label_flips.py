"""Finding mislabeled examples from hidden features, also when the model has memorized their labels.

A linear discriminant on the features has too few parameters to memorize. Natural confusion between two classes is
roughly symmetric along it, so an excess in one direction reveals flips even where single examples are ambiguous. A
two-component mixture estimates their number, and detects flips in both directions.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_adv.poisoning.moments import whiten_rows

_EM_ITERATIONS = 30
_MAD_TO_STD = 1.4826
# Added to the covariance of the standardized features. The last layer needs more, since it encodes the given labels.
_EARLY_RIDGE = 0.1
_FULL_RIDGE = 1.0
_MIN_LOG_LIKELIHOOD_RATIO = 10
_MIN_LOG_LIKELIHOOD_RATIO_PER_EXAMPLE = 0.015
_MIN_ASYMMETRY_Z_SCORE = 2.5
_CONFIDENT_POSTERIOR = 0.99
# As multiples of the largest expected number of poisons.
_MIN_FLIP_COUNT = 0.4
_MAX_SUSPECT_COUNT = 4.5


@dataclass(frozen=True)
class LabelFlip:
    """Evidence that many examples of class `source` have the label `label`.

    Attributes:
        source: The class that the examples resemble.
        label: Their label in the dataset.
        estimated_count: The estimated number of such examples.
    """

    source: int
    label: int
    estimated_count: int


class _Discriminant:
    """Linear discriminant analysis on the first `width` features. Classes are numbered by position in `classes`."""

    def __init__(self, features: Tensor, classes: list[Tensor], scatter: Tensor, width: int, ridge: float) -> None:
        self._features = features[:, :width]
        self._classes = classes
        covariance = scatter[:width, :width] / sum(map(len, classes))
        self._means = torch.stack([self._features[rows].mean(0, dtype=torch.float64) for rows in classes])
        variances = covariance.diag() + self._means.var(0)
        variances = variances.clamp(min=1e-6 * variances.mean() + 1e-30)
        self._whitening = whiten_rows(torch.eye(width, dtype=torch.float64), covariance + ridge * variances.diag())
        # Entry [a, b] is the median or the deviation of class a in the score of class a against class b.
        self.medians = torch.empty(len(classes), len(classes))
        self.stds = torch.empty_like(self.medians)
        self.scores = [self._compute_scores(index) for index in range(len(classes))]
        for index, scores in enumerate(self.scores):
            self.medians[index] = -scores.median(0).values
            self.stds[index] = _MAD_TO_STD * (scores + self.medians[index]).abs().median(0).values
        self.stds = self.stds.maximum(1e-3 * self.medians.abs() + 1e-10)

    def _compute_scores(self, index: int) -> Tensor:
        """Return each class's log-likelihood ratio against class `index`, for that class's rows."""
        whitened = (self._features[self._classes[index]] - self._means[index]) @ self._whitening
        offsets = (self._means - self._means[index]) @ self._whitening
        # Leave-one-out: without the row itself, the mean of its class is farther away.
        own_terms = whitened.square().sum(1, keepdim=True) / (len(whitened) - 1)
        return (whitened @ offsets.T - offsets.square().sum(1) / 2 + own_terms).float()

    def get_scaled_scores(self, index: int, source: int) -> Tensor:
        """Return the scores of class `source` for the rows of class `index`, in units of their deviation."""
        return self.scores[index][:, source] / self.stds[index, source]

    def estimate_flips(self, min_count: float) -> tuple[Tensor, Tensor]:
        """Return the significant flip counts, indexed [label, source], and the rows that are clearly mislabeled."""
        sizes = torch.tensor([len(rows) for rows in self._classes])[:, None]
        mixture_counts = torch.empty_like(self.medians)
        ratios = torch.empty_like(self.medians)
        overlaps = torch.empty_like(self.medians)
        confident_rows = []
        for index, (rows, scores) in enumerate(zip(self._classes, self.scores, strict=True)):
            posteriors, ratios[index] = self._fit_mixtures(index)
            mixture_counts[index] = posteriors.sum(0)
            # Half of the flipped examples exceed the median of their true class.
            overlaps[index] = 2 * (scores > self.medians[:, index]).float().mean(0)
            is_typical = scores > self.medians[:, index] - 2 * self.stds[:, index]
            confident_rows.append(rows[((posteriors > _CONFIDENT_POSTERIOR) & is_typical).any(1)])
        excess_counts = (overlaps - overlaps.T) * sizes
        excess_stds = (2 * (overlaps / sizes + (overlaps / sizes).T)).sqrt() * sizes
        is_asymmetric = excess_counts > (_MIN_ASYMMETRY_Z_SCORE * excess_stds).clamp(min=min_count)
        min_ratios = (_MIN_LOG_LIKELIHOOD_RATIO_PER_EXAMPLE * sizes).clamp(min=_MIN_LOG_LIKELIHOOD_RATIO)
        is_mixture = (ratios > min_ratios) & (mixture_counts > min_count)
        counts = excess_counts.maximum(mixture_counts) * (is_asymmetric | (is_mixture & is_mixture.T))
        return counts, torch.cat(confident_rows)

    def _fit_mixtures(self, index: int) -> tuple[Tensor, Tensor]:
        """Fit the scores of class `index` as a Gaussian plus a fraction of each other class, by EM.

        Returns:
            The posterior of each source class, of shape (row_count, class_count), and for each source the
            log-likelihood ratio against one Gaussian.
        """
        z = (self.scores[index] - self.medians[:, index]) / self.stds[:, index]
        source_log_density = -z.square() / 2
        posteriors = torch.full_like(z, 0.05)
        for _ in range(_EM_ITERATIONS):
            fraction = posteriors.mean(0).clamp(1e-9, 0.5)
            weights = (1 - posteriors) / (1 - posteriors).sum(0).clamp(min=1e-9)
            mean = (weights * z).sum(0)
            squares = (z - mean).square()
            variance = (weights * squares).sum(0).clamp(min=1e-6)
            own_log_joint = (-fraction).log1p() - (squares / variance + variance.log()) / 2
            log_odds = fraction.log() + source_log_density - own_log_joint
            posteriors = log_odds.sigmoid()
        log_likelihood = (own_log_joint + torch.nn.functional.softplus(log_odds)).sum(0)
        ratios = log_likelihood + len(z) * (1 + z.var(0, correction=0).clamp(min=1e-6).log()) / 2
        # Between classes that the features do not separate, a second component only fits the distribution's shape.
        separated = (mean < -0.5 * variance.sqrt()) & (torch.arange(len(mean)) != index)
        return posteriors * separated, ratios * separated


def find_label_flips(
    features: Tensor, layers: list[tuple[str, slice]], classes: dict[int, Tensor], scatter: Tensor, max_poisons: float
) -> tuple[list[LabelFlip], Tensor]:
    """Return the frequent flips, the largest first, and the rows that may be mislabeled, the likeliest first.

    The arguments are those of `find_signatures`.
    """
    labels = list(classes)
    class_rows = list(classes.values())
    full = _Discriminant(features, class_rows, scatter, features.shape[1], _FULL_RIDGE)
    early = _Discriminant(features, class_rows, scatter, layers[-1][1].start or features.shape[1], _EARLY_RIDGE)
    early_counts, early_rows = early.estimate_flips(_MIN_FLIP_COUNT * max_poisons)
    full_counts, full_rows = full.estimate_flips(_MIN_FLIP_COUNT * max_poisons)
    counts = early_counts.maximum(full_counts).round().long()
    flips = []
    suspects = []
    priorities = []
    for index, source in sorted(counts.nonzero().tolist(), key=lambda pair: -counts[*pair]):
        count = int(counts[index, source])
        scores = early.get_scaled_scores(index, source) + full.get_scaled_scores(index, source)
        # The more the classes overlap, the more suspects it takes to cover the flips.
        source_minimum = early.medians[source, index] - 2 * early.stds[source, index]
        overlap_count = int((early.scores[index][:, source] > source_minimum).sum())
        suspect_count = min(max(overlap_count, math.ceil(1.5 * count)), 4 * count, len(scores) // 2)
        flips.append(LabelFlip(labels[source], labels[index], count))
        suspects.append(class_rows[index][scores.topk(suspect_count).indices])
        priorities.append(torch.arange(suspect_count) / count)
    # The limit truncates all flips at the same multiple of their estimated counts.
    confident_rows = torch.cat([early_rows, full_rows])
    order = torch.cat([*priorities, torch.ones(len(confident_rows))]).argsort(stable=True)
    unique_rows = list(dict.fromkeys(torch.cat([*suspects, confident_rows])[order].tolist()))
    return flips, torch.tensor(unique_rows[: int(_MAX_SUSPECT_COUNT * max_poisons)], dtype=torch.long)
