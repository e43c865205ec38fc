"""The Tukey median: a point that maximizes the smallest number of rows in a half-space that contains it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from scipy.optimize import linprog

from lightning_adv.stats.medians import coordinate_median
from lightning_adv.stats.sample import read_sample
from lightning_adv.utils.validation import validate_int

# In units of the data's spread. The deepest region can be the intersection of two lines, which no float represents.
_TOLERANCE = 1e-8


def tukey_median(x: Any) -> Tensor:
    """Return a point of maximal half-space depth among rows of one or two features, exact to 1e-8 of their spread.

    Rows with NaN or infinity are ignored.

    Examples:
        >>> tukey_median([[0, 0], [2, 0], [0, 2], [2, 2], [1, 1], [90, 70]]).round(decimals=6).tolist()
        [1.0, 1.0]
    """
    sample = read_sample(x)
    feature_count = sample.rows.shape[1]
    if feature_count > 2:
        raise ValueError(
            f"tukey_median supports one or two features, not {feature_count}: the general problem is NP-hard. "
            "Use approximate_tukey_median or robust_mean."
        )
    if feature_count == 1:
        return coordinate_median(x)
    return sample.convert_result(_search_standardized(sample.rows, _find_planar_median))


def approximate_tukey_median(x: Any, directions: int = 500, seed: int = 0) -> Tensor:
    """Return the deepest point along the coordinate axes and `directions` sampled directions.

    Its true depth may be lower. Half of the directions are uniform, and half point at sampled rows in order to cover
    clusters of outliers.
    """
    sample = read_sample(x)
    directions = validate_int(directions, "directions", 1)
    rng = np.random.default_rng(seed)

    def find_median(points: np.ndarray) -> np.ndarray:
        uniform = rng.normal(size=(directions - directions // 2, points.shape[1]))
        normals = np.vstack([np.eye(points.shape[1]), uniform, rng.choice(points, directions // 2)])
        normals = normals[normals.any(1)]
        normals /= np.hypot.reduce(normals, axis=1, keepdims=True, initial=0)
        return _bisect_depth(points, partial(_find_point_at_depth, points, normals))

    return sample.convert_result(_search_standardized(sample.rows, find_median))


def _search_standardized(rows: Tensor, find_median: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """Apply `find_median` to standardized rows: depth is affine invariant, but the solver's tolerances are not."""
    center = coordinate_median(rows)
    deviations = (rows - center).abs()
    spread = deviations.where(deviations > 0, torch.nan).nanmedian(0).values.nan_to_num(1.0)
    points = ((rows - center) / spread).clamp(-1e300, 1e300).numpy()
    return center + spread * torch.from_numpy(find_median(points))


def _bisect_depth(points: np.ndarray, find_point: Callable[[int], np.ndarray | None]) -> np.ndarray:
    """Return the result of `find_point` at the greatest feasible depth. Above half, only the origin is feasible."""
    best_point = np.zeros(points.shape[1])
    feasible_depth = 0
    infeasible_depth = len(points) // 2 + 2
    while infeasible_depth - feasible_depth > 1:
        depth = (feasible_depth + infeasible_depth) // 2
        if (point := find_point(depth)) is None:
            infeasible_depth = depth
        else:
            best_point = point
            feasible_depth = depth
    return best_point


def _find_point_at_depth(points: np.ndarray, normals: np.ndarray, depth: int) -> np.ndarray | None:
    """Return the Chebyshev center of the points with `depth` rows on each side along all `normals`, if any exist."""
    ranks = [depth - 1, len(points) - depth]
    blocks = np.array_split(normals, len(normals) // 64 + 1)
    lower, upper = np.vstack([np.partition(block @ points.T, ranks)[:, ranks] for block in blocks]).T
    if (lower > upper + _TOLERANCE).any():
        return None
    # The last variable is the distance to the nearest constraint.
    solution = linprog(
        c=[0] * points.shape[1] + [-1],
        A_ub=np.column_stack([np.vstack([normals, -normals]), np.ones(2 * len(normals))]),
        b_ub=np.concatenate([upper, -lower]).clip(-1e12, 1e12),
        bounds=(None, None),
        options={"primal_feasibility_tolerance": _TOLERANCE / 100},
    )
    if not solution.success:
        raise RuntimeError(f"The linear program for depth {depth} failed: {solution.message}")
    return solution.x[:-1] if solution.x[-1] > -_TOLERANCE / 4 else None


def _find_planar_median(points: np.ndarray) -> np.ndarray:
    """Use cutting planes: propose a point from the known normals, and add the normal that refutes its depth."""
    normals = list(np.eye(2))

    def find_point(depth: int) -> np.ndarray | None:
        while (point := _find_point_at_depth(points, np.array(normals), depth)) is not None:
            true_depth, normal = _compute_origin_depth(points - point)
            if true_depth >= depth:
                break
            normals.append(normal)
        return point

    return _bisect_depth(points, find_point)


def _compute_origin_depth(points: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the smallest number of points in a closed half-plane through the origin, and that half-plane's normal."""
    distances = np.hypot(*points.T)
    nonzero = distances > _TOLERANCE
    # Each point is excluded for an arc of normals. One angular sweep finds where most arcs overlap.
    arc_centers = np.arctan2(*-points[nonzero].T[::-1])
    arc_half_widths = np.arccos(_TOLERANCE / distances[nonzero])
    starts = (arc_centers - arc_half_widths) % (2 * np.pi)
    ends = (arc_centers + arc_half_widths) % (2 * np.pi)
    angles = np.concatenate([[0], ends, starts])
    changes = np.concatenate([[(starts > ends).sum()], -np.ones(len(ends)), np.ones(len(starts))])
    order = angles.argsort(kind="stable")
    angles = angles[order]
    excluded_counts = changes[order].cumsum()
    widths = np.diff(angles, append=2 * np.pi)
    best = np.lexsort((widths, excluded_counts))[-1]
    angle = angles[best] + widths[best] / 2
    return len(points) - int(excluded_counts[best]), np.array([np.cos(angle), np.sin(angle)])
