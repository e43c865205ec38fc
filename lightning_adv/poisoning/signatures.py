"""Spectral signatures: finding a group of examples that is separated from the rest of its class.

A trigger adds variance to its target class in a direction in which the other classes have little. So each class is
whitened by the covariance of the others, which its own poisons cannot affect. Several sets of outliers then start a
local search for a two-way split of the class with a wide gap.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_adv.poisoning.moments import center_rows, whiten_rows
from lightning_adv.stats.spectrum import que_scores

_MIN_GROUP_SIZE = 5
_SPLIT_ITERATIONS = 15
_SINGLE_FEATURE_STARTS = 4
# More suspects than group members, since a few remaining poisons suffice to learn the backdoor again.
_SUSPECT_FACTOR = 1.5
# Clean classes have natural subgroups (sandals with and without heels), which are usually large.
_THRESHOLD = 3.1
_LARGE_GROUP_THRESHOLD = 4.0
# The further starts also find small natural subgroups, which QUE scores do not lead to.
_FURTHER_START_THRESHOLD = 3.7


@dataclass(frozen=True)
class Signature:
    """The most separated group of one class.

    Attributes:
        layer: The layer whose scores started the search that found it.
        size: The number of examples in it, including those of other groups that exceed their threshold.
        separation: The distance from its mean to that of the rest, divided by the sum of their standard deviations.
        threshold: The separation from which a group of that size counts as poisoned.
        suspect_count: The number of suspects in the class.
    """

    layer: str
    size: int
    separation: float
    threshold: float
    suspect_count: int

    @property
    def strength(self) -> float:
        """The separation as a multiple of the threshold."""
        return self.separation / self.threshold

    @property
    def poisoned(self) -> bool:
        """Whether the class has suspects."""
        return self.suspect_count > 0


class _Split(NamedTuple):
    layer: str
    group: Tensor
    projections: Tensor
    separation: float
    threshold: float


def find_signatures(
    features: Tensor,
    layers: list[tuple[str, slice]],
    classes: dict[int, Tensor],
    scatter: Tensor,
    max_poisons: float,
    labels: list[int],
) -> dict[int, tuple[Signature, Tensor]]:
    """Return the signature of each of `labels` and its rows' scores, in standard deviations of the rest of the class.

    Args:
        features: The layers' features, concatenated. Shape: (example_count, width).
        layers: Each layer's name and columns.
        classes: The row indices of each of at least two classes. These rows must be finite.
        scatter: Their within-class scatter matrix.
        max_poisons: The largest expected number of poisons in the dataset.
        labels: The classes to search.
    """
    count = sum(map(len, classes.values()))
    scale = torch.ones(len(scatter), dtype=torch.float64)
    for _, columns in layers:
        scale[columns] = (scatter.diag()[columns].mean() / count).sqrt() or 1
    scatter = scatter / scale.outer(scale)
    # With few examples per feature, the smallest variances are sampling noise.
    ridge = (1e-4 + (len(scale) / count) ** 2) * torch.eye(len(scale), dtype=torch.float64)
    results = {}
    for label in labels:
        x = center_rows(features[classes[label]]) / scale
        class_scatter = x.T @ x
        other_covariance = (scatter - class_scatter) / (count - len(x)) + ridge
        search = _SplitSearch(x, class_scatter / len(x), other_covariance, layers, max_poisons)
        results[label] = search.find_signature()
    return results


class _SplitSearch:
    """The search in one class. `x` holds its centered features, and groups are boolean masks over its rows."""

    def __init__(
        self,
        x: Tensor,
        class_covariance: Tensor,
        other_covariance: Tensor,
        layers: list[tuple[str, slice]],
        max_poisons: float,
    ) -> None:
        self._x = x
        self._layers = layers
        self._max_poisons = max_poisons
        self._whitened = whiten_rows(x, other_covariance + class_covariance).float()
        self._squared_norms = self._whitened.square().sum(1)
        self._whitened_layers = [
            (name, whiten_rows(x[:, columns], other_covariance[columns, columns])) for name, columns in layers
        ]

    def find_signature(self) -> tuple[Signature, Tensor]:
        """Return the class's signature and the score of each row."""
        all_rows = torch.ones(len(self._x), dtype=torch.bool)
        splits = [self._refine_split(*start) for start in self._get_que_starts(all_rows, 2, 10)]
        further_starts = list(self._get_single_feature_starts())
        # A natural subgroup dominates the scores, and can hide the poisons on either of its sides.
        natural_splits = [split for split in splits if split.threshold == _LARGE_GROUP_THRESHOLD]
        if natural_splits:
            group = max(natural_splits, key=lambda split: split.separation).group
            for side in (group, ~group):
                further_starts += self._get_que_starts(side, 10)
        splits += [self._refine_split(*start, _FURTHER_START_THRESHOLD) for start in further_starts]
        best = max(splits, key=lambda split: split.separation / split.threshold)
        size = int(best.group.sum())
        scores = _standardize_by_rest(best.projections, size)
        if best.separation < best.threshold:
            return Signature(best.layer, size, best.separation, best.threshold, 0), scores

        # The most separated group is often only a part of the poisons, so the search also starts from larger sets.
        for factor in (2, 3):
            splits.append(self._refine_split(best.layer, _select_top(scores, min(factor * size, len(scores) // 2))))
        members = torch.zeros_like(all_rows)
        for split in splits:
            if split.separation >= split.threshold:
                members |= split.group
                scores = scores.maximum(_standardize_by_rest(split.projections, int(split.group.sum())))
        size = min(int(members.sum()), len(scores) // 2)
        suspect_count = min(math.ceil(_SUSPECT_FACTOR * size), len(scores) // 2)
        # Poisons that remain in the rest turn the discriminant away from similar poisons, so they are counted in.
        wider_projections = self._project_rows(_select_top(scores, suspect_count))
        scores = scores.maximum(_standardize_by_rest(wider_projections, size))
        return Signature(best.layer, size, best.separation, best.threshold, suspect_count), scores

    def _get_start_size(self, divisor: int) -> int:
        return int(min(max(self._max_poisons / divisor, _MIN_GROUP_SIZE), len(self._x) / 4))

    def _get_que_starts(self, rows: Tensor, *divisors: int) -> Iterator[tuple[str, Tensor]]:
        """Yield for each layer the `max_poisons / divisor` of `rows` with the highest QUE scores."""
        for name, whitened in self._whitened_layers:
            scores = torch.zeros_like(whitened[:, 0]).masked_scatter(rows, que_scores(whitened[rows]))
            for size in sorted({self._get_start_size(divisor) for divisor in divisors}):
                yield name, _select_top(scores, size)

    def _get_single_feature_starts(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the extreme rows of the features in which a group of the expected size is most separated."""
        count, width = self._x.shape
        size = self._get_start_size(4)
        standardized = (self._x / self._x.std(0).clamp(min=1e-6)).float().T
        signed = torch.cat([standardized, -standardized])
        top = signed.topk(size).values
        rest_std = (1 - top.square().sum(1) / count).clamp(min=1e-6).sqrt()
        separations = top.mean(1) / (top.std(1) + rest_std)
        for index in separations.argsort(descending=True)[:_SINGLE_FEATURE_STARTS].tolist():
            name = next(name for name, columns in self._layers if index % width < columns.stop)
            yield name, _select_top(signed[index], size)

    def _refine_split(self, layer: str, group: Tensor, small_group_threshold: float = _THRESHOLD) -> _Split:
        """Alternate Fisher's discriminant with a cut halfway between the medians of `group` and the rest."""
        min_size = max(_MIN_GROUP_SIZE, self._max_poisons / 20)
        projections = self._project_rows(group)
        for _ in range(_SPLIT_ITERATIONS - 1):
            new_group = projections > (projections[group].median() + projections[~group].median()) / 2
            if new_group.equal(group) or not min_size <= new_group.sum() <= len(group) / 2:
                break
            group = new_group
            projections = self._project_rows(group)
        inside = projections[group]
        rest = projections[~group]
        spread = (inside.std() + rest.std()).clamp(min=_compute_min_spread(projections))
        is_large = len(inside) > min(_SUSPECT_FACTOR * self._max_poisons, len(group) / 4)
        threshold = _LARGE_GROUP_THRESHOLD if is_large else small_group_threshold
        return _Split(layer, group, projections, ((inside.mean() - rest.mean()) / spread).item(), threshold)

    def _project_rows(self, group: Tensor) -> Tensor:
        """Project each row on the direction from the rest's mean to the group's."""
        contrast = group.float() / group.sum() - (~group).float() / (~group).sum()
        # Without the row's own contribution to that direction, or any small group would appear separated.
        return self._whitened @ (contrast @ self._whitened) - contrast * self._squared_norms


def _standardize_by_rest(projections: Tensor, group_size: int) -> Tensor:
    rest = projections[~_select_top(projections, group_size)]
    return (projections - rest.mean()) / rest.std().clamp(min=_compute_min_spread(projections))


def _select_top(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).index_fill(0, scores.topk(count).indices, True)


def _compute_min_spread(projections: Tensor) -> Tensor:
    """Return a lower limit on standard deviations that keeps ratios finite for duplicate examples."""
    return 1e-3 * projections.std() + 1e-20
