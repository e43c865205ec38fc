"""Hard-margin classifiers through the origin: the limits of gradient descent with and without adversarial training."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_adv.linear.cone import RESOLUTION, maximize_margin
from lightning_adv.linear.problem import Array, Data, Lq, compute_signed_points
from lightning_adv.threats import Threat
from lightning_adv.utils.validation import validate_non_negative


@dataclass(frozen=True)
class Solution:
    """A classifier `sign(x @ weights)`. Below, p is the order dual to the threat's q."""

    weights: Tensor
    """Scaled so that the tightest constraint holds with equality. Shape: (feature_count,), in float64."""
    margin: float
    """The distance, in the threat's norm, from the boundary to the nearest example."""
    penalty: float
    """The `penalty` with which `mixed_norm_svm` finds this direction."""


def max_margin(x: Data, y: Data, order: float = 2) -> Solution:
    """Return the max-margin classifier in the norm `order`: minimize `|w|_p` subject to `y * (x @ w) >= 1`.

    Its `margin` is the margin of the data: a robust linear classifier exists exactly for smaller radii.

    Examples:
        >>> round(max_margin([[3.0, 4.0]], [1], order=math.inf).margin, 6)
        4.0
    """
    return solve_max_margin(compute_signed_points(x, y), Lq(0, order=order))


def robust_svm(x: Data, y: Data, threat: Threat | Lq) -> Solution:
    """Return the robust SVM: minimize `|w|_2` subject to `y * (x @ w) - eps * |w|_p >= 1`.

    `gdat` converges to its direction. The L2 margin of the adversarial examples is `1 / |weights|_2`.

    Args:
        x: The examples, as a tensor or an array. Each is flattened.
        y: Their labels, -1 and +1 or 0 and 1.
        threat: `L1`, `L2` or `Linf` with `bounds=None`, or `Lq`. Its radius must be below the margin of the data.

    Examples:
        >>> from lightning_adv import Linf
        >>> robust_svm([[3.0, 0.5]], [1], Linf(1, bounds=None)).weights.abs().round(decimals=4).tolist()
        [0.5, 0.0]
    """
    points = compute_signed_points(x, y)
    ball = Lq.of(threat)
    weights = maximize_margin(points, ball.dual if ball.radius else 2, euclidean=1, radius=ball.radius)
    if weights is None or not _is_robust(ball.margin(points, weights), ball):
        raise _create_radius_error(ball, solve_max_margin(points, Lq(0, order=ball.order)).margin)
    weights /= (points @ weights).min() - ball.radius * ball.dual_norm(weights)
    return _create_solution(points, weights, ball, ball.radius * float(np.linalg.norm(weights)))


def mixed_norm_svm(x: Data, y: Data, threat: Threat | Lq, penalty: float | None = None) -> Solution:
    """Minimize `|w|_2 + penalty * |w|_p` subject to `y * (x @ w) >= 1`: a regularizer replaces the adversary.

    By default `penalty` is the one that gives the direction of `robust_svm`: the radius divided by the L2
    margin of the adversarial examples. Given a `penalty`, only the norm of `threat` matters.
    """
    points = compute_signed_points(x, y)
    ball = Lq.of(threat)
    penalty = robust_svm(x, y, ball).penalty if penalty is None else validate_non_negative(penalty, "penalty")
    weights = maximize_margin(
        points, ball.dual if penalty else 2, euclidean=1 / (1 + penalty), penalty=penalty / (1 + penalty)
    )
    return _create_solution(points, _rescale_to_unit_score(points, weights), ball, penalty)


def solve_max_margin(points: Array, ball: Lq) -> Solution:
    """Return `max_margin` for signed points. Raises unless the margin is above the radius of `ball`."""
    solution = _create_solution(
        points, _rescale_to_unit_score(points, maximize_margin(points, ball.dual, penalty=1)), ball, math.inf
    )
    if not _is_robust(solution.margin, ball):
        raise _create_radius_error(ball, solution.margin)
    return solution


def _is_robust(margin: float, ball: Lq) -> bool:
    return margin > ball.radius * (1 + RESOLUTION)


def _rescale_to_unit_score(points: Array, weights: Array | None) -> Array:
    if weights is None or (min_score := (points @ weights).min()) <= 0:
        raise ValueError(
            "The data is not separable: its margin is 0, as no hyperplane through the origin separates the classes. "
            "For an intercept, center the data or add a constant feature. Otherwise drop the examples that overlap."
        )
    return weights / min_score


def _create_radius_error(ball: Lq, margin: float) -> ValueError:
    return ValueError(
        f"The radius {ball.radius:.6g} is not below the data's L{ball.order:g} margin of {margin:.6g}, so no linear "
        "classifier is robust. Choose a smaller radius."
    )


def _create_solution(points: Array, weights: Array, ball: Lq, penalty: float) -> Solution:
    return Solution(torch.from_numpy(weights), ball.margin(points, weights), penalty)
