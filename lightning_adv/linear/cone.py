"""The conic program of all classifiers in `svm`, solved with Clarabel."""

import math
from typing import Any

import clarabel
import numpy as np
from scipy import sparse

from lightning_adv.linear.problem import Array

RESOLUTION = 1e-9
"""Margins below this fraction of the largest example norm count as 0."""


def maximize_margin(
    points: Array, dual: float, *, euclidean: float = 0, penalty: float = 0, radius: float = 0
) -> Array | None:
    """Maximize `min(points @ w) - radius * |w|_dual` subject to `euclidean * |w|_2 + penalty * |w|_dual <= 1`.

    Returns the optimal `w` up to a positive factor, or `None` if the maximum is 0. Unlike the usual form, which fixes
    the margin at 1, this one is feasible for any data, and its solution stays bounded for small margins.
    """
    scale = np.linalg.norm(points, axis=1).max()
    if scale == 0:
        return None
    points = points / scale
    # Constraint generation: start with the likely support vectors, and add the examples that violate the margin.
    batch_size = max(2 * points.shape[1], 100)
    scores = points @ points.mean(0)
    active = np.zeros(len(points), bool)
    while True:
        active[np.argsort(np.where(active, np.inf, scores))[:batch_size]] = True
        weights, margin = _solve_conic_program(points[active], dual, euclidean, penalty, radius / scale)
        if margin <= RESOLUTION:
            return None
        scores = points @ weights
        if scores.min() >= scores[active].min():
            return weights


def _solve_conic_program(
    points: Array, dual: float, euclidean: float, penalty: float, radius: float
) -> tuple[Array, float]:
    count, features = points.shape
    # The variables: the weights, a bound on their dual norm, the margin, and for most norms its term per weight.
    size = features + 2 + (0 if dual in (2, math.inf) else features)
    variables = sparse.eye_array(size, format="csr")
    w, norm, margin, norm_terms = (
        variables[rows] for rows in np.split(np.arange(size), [features, features + 1, features + 2])
    )
    scores = sparse.csr_array(points) @ w - (radius * norm + margin)[[0] * count]
    # Each block of rows, as a linear function of the variables, has to lie in its cones.
    blocks = [
        (sparse.vstack([-penalty * norm, euclidean * w]), [clarabel.SecondOrderConeT(features + 1)]),
        _build_non_negative_block(scores),
        *_build_norm_constraints(w, norm, norm_terms, dual),
    ]
    matrix = sparse.csc_matrix(-sparse.vstack([rows for rows, _ in blocks]))
    matrix.eliminate_zeros()
    offset = np.zeros(matrix.shape[0])
    offset[0] = 1
    cones = [cone for _, block_cones in blocks for cone in block_cones]
    problem = (sparse.csc_matrix((size, size)), -margin.toarray()[0], matrix, offset, cones)
    # Long steps can stall at the boundary of a power cone. Shorter steps are slower but converge.
    for step_fraction in (0.99, 0.8, 0.5):
        solution = clarabel.DefaultSolver(*problem, _create_settings(step_fraction)).solve()
        if solution.status in (clarabel.SolverStatus.Solved, clarabel.SolverStatus.AlmostSolved):
            return np.array(solution.x[:features]), solution.x[features + 1]
    raise RuntimeError(f"The solver stopped with {solution.status}. Standardize the features.")


def _build_norm_constraints(w: Any, norm: Any, norm_terms: Any, dual: float) -> list[tuple[Any, list[Any]]]:
    """Return the constraint blocks for `|w|_dual <= norm`."""
    features = w.shape[0]
    if dual == 2:
        return [(sparse.vstack([norm, w]), [clarabel.SecondOrderConeT(features + 1)])]
    repeated_norm = norm[[0] * features]
    if dual == math.inf:
        return [_build_non_negative_block(repeated_norm - w, repeated_norm + w)]
    total = _build_non_negative_block(norm - sparse.csr_array(norm_terms.sum(0)[None]))
    if dual == 1:
        return [total, _build_non_negative_block(norm_terms - w, norm_terms + w)]
    triples = sparse.vstack([norm_terms, repeated_norm, w], format="csr")[
        np.arange(3 * features).reshape(3, -1).T.ravel()
    ]
    return [total, (triples, [clarabel.PowerConeT(1 / dual)] * features)]


def _build_non_negative_block(*rows: Any) -> tuple[Any, list[Any]]:
    block = sparse.vstack(rows)
    return block, [clarabel.NonnegativeConeT(block.shape[0])]


def _create_settings(step_fraction: float) -> Any:
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.max_step_fraction = step_fraction
    # The direction's error can be the square root of the duality gap. The reduced tolerances define AlmostSolved.
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-12
    settings.reduced_tol_gap_abs = settings.reduced_tol_gap_rel = settings.reduced_tol_feas = 1e-6
    return settings
