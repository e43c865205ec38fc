"""Mean estimation when most rows are outliers."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_adv.stats.mean import robust_mean
from lightning_adv.stats.sample import read_sample
from lightning_adv.stats.spectrum import compute_principal_axes
from lightning_adv.utils.rng import create_keyed_generator

_MIN_INLIER_COUNT = 6
_START_COUNT = 32
_MEAN_SHIFT_STEPS = 5
_NEIGHBORHOOD_CONTAMINATION = 0.25
_MAX_OVERLAP = 0.9


@dataclass(frozen=True)
class ListDecodedMean:
    """The result of `list_decodable_mean`.

    Attributes:
        candidates: Candidate means, that of the densest cluster first. Shape: (candidate_count, feature_count).
        indices: The rows that each candidate was estimated from. Shape: (candidate_count, inlier_count).
    """

    candidates: Tensor
    indices: Tensor


def list_decodable_mean(x: Any, inlier_fraction: float, *, seed: int = 0) -> ListDecodedMean:
    """Return at most `2 / inlier_fraction` candidates, one of which is near the mean of the inliers.

    Outliers that are the majority can imitate the inliers, so no single estimate is possible. Each round finds the
    densest cluster of the remaining rows in their top principal components, estimates its mean with `robust_mean`, and
    removes half as many rows as there are inliers. Distances are Euclidean, so features should have similar scales.

    Args:
        x: A tensor, an array or lists of shape (row_count, feature_count). Rows with NaN or infinity are outliers.
        inlier_fraction: A lower bound, in (0, 1], on the fraction of rows that are inliers.
        seed: The seed of the rows from which the search starts.

    Examples:
        >>> x = torch.randn(1000, 5, generator=torch.Generator().manual_seed(0))
        >>> x[250:] += 20 * (1 + torch.arange(750)[:, None] % 3)
        >>> bool(list_decodable_mean(x, inlier_fraction=0.25).candidates.norm(dim=1).min() < 0.3)
        True
    """
    if not 0 < inlier_fraction <= 1:
        raise ValueError(f"inlier_fraction must be in (0, 1], not {inlier_fraction!r}.")
    sample = read_sample(x)
    inlier_count = math.ceil(inlier_fraction * len(sample.finite))
    if not _MIN_INLIER_COUNT <= inlier_count <= len(sample.rows):
        raise ValueError(
            f"Too few rows: inlier_fraction={inlier_fraction} of {len(sample.finite)} rows is {inlier_count} inliers, "
            f"which must be at least {_MIN_INLIER_COUNT} and at most the {len(sample.rows)} finite rows."
        )
    rows = sample.rows - sample.rows.median(0).values
    rows = rows.div_(rows.abs().amax(1).median() or 1).clamp_(-1e100, 1e100)
    generator = create_keyed_generator("cpu", "list decoding", seed)
    core_count = math.ceil(inlier_count / 2)
    axis_count = math.ceil(2 / inlier_fraction)
    remaining = rows
    neighborhoods: list[Tensor] = []
    while len(remaining) >= core_count:
        starts = remaining[torch.randperm(len(remaining), generator=generator)[:_START_COUNT]]
        distances = torch.cdist(starts, remaining, compute_mode="donot_use_mm_for_euclid_dist")
        densest_start = starts[distances.kthvalue(core_count, dim=1).values.argmin()]
        core = _find_cluster(remaining, densest_start, core_count, axis_count)
        neighborhood = _find_cluster(rows, remaining[core].mean(0), inlier_count, axis_count)
        remaining = remaining[~torch.isin(torch.arange(len(remaining)), core)]
        if all(torch.isin(neighborhood, other).sum() < _MAX_OVERLAP * inlier_count for other in neighborhoods):
            neighborhoods.append(neighborhood)
    means = [robust_mean(sample.rows[indices], _NEIGHBORHOOD_CONTAMINATION).mean for indices in neighborhoods]
    indices = sample.finite.nonzero()[:, 0][torch.stack(neighborhoods)]
    return ListDecodedMean(sample.convert_result(torch.stack(means)), indices.to(sample.device))


def _find_cluster(rows: Tensor, center: Tensor, count: int, axis_count: int) -> Tensor:
    """Return the indices of the `count` rows around the mode that mean shift reaches from `center`.

    Distances are measured in the top principal components. Distant outliers determine those at first, so the rows
    are repeatedly halved around the center and projected again.
    """
    indices = torch.arange(len(rows))
    while len(indices) > count:
        nearby = rows[indices]
        axes = compute_principal_axes(nearby)[2][:, -axis_count:]
        coordinates = nearby @ axes
        for _ in range(_MEAN_SHIFT_STEPS):
            order = (coordinates - center @ axes).norm(dim=1).argsort()
            center = nearby[order[:count]].mean(0)
        indices = indices[order[: max(count, len(indices) // 2)]]
    return indices
