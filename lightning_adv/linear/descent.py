"""Gradient descent on the exact adversarial loss of a linear model."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from lightning_adv.linear.problem import Array, Data, Lq, compute_signed_points, to_finite_tensor
from lightning_adv.linear.svm import solve_max_margin
from lightning_adv.threats import Threat
from lightning_adv.utils.validation import validate_int, validate_non_negative

Loss = Literal["exponential", "logistic"]


@dataclass(frozen=True)
class History:
    """One row for each recorded step. Losses are natural logarithms, since they can underflow float64."""

    steps: Tensor
    weights: Tensor
    log_clean_loss: Tensor
    log_robust_loss: Tensor
    margin: Tensor
    """The smallest signed distance of an example to the decision boundary, in the threat's norm."""

    def alignment(self, reference: Data) -> Tensor:
        """Return the cosine between each row of `weights` and `reference`."""
        return compute_alignment(self.weights, to_finite_tensor(reference, "reference"))


@dataclass(frozen=True)
class Descent:
    """The result of `gdat`: the final weights, their history, and the radius and step size that were used."""

    weights: Tensor
    history: History
    radius: float
    step_size: float


def gdat(
    x: Data,
    y: Data,
    threat: Threat | Lq,
    *,
    steps: int = 10_000,
    step_size: float | None = None,
    loss: Loss = "exponential",
    record: Iterable[int] | None = None,
) -> Descent:
    """Gradient descent based adversarial training (Li, Fang, Xu and Zhao, 2020) of `sign(x @ weights)`.

    Runs full-batch gradient descent from zero on the mean worst-case loss, in float64.

    Args:
        x: The examples, as a tensor or an array. Each is flattened.
        y: Their labels, -1 and +1 or 0 and 1.
        threat: `L1`, `L2` or `Linf` with `bounds=None`, or `Lq`. Its radius must be below the margin of the data.
            Radius 0 is standard training, and `Lq("auto", order=2)` chooses the radius for `steps`.
        steps: The number of steps.
        step_size: By default 1 over the largest squared L2 norm of an adversarial example, which is stable.
        loss: `exp(-score)` or `log(1 + exp(-score))`.
        record: The steps to keep in the history, beside the first and the last. By default about 20 per decade.

    Examples:
        >>> x, y = [[1.0, 1.0], [-1.0, 2.0]], [1, -1]
        >>> [round(gdat(x, y, Lq(eps, order=2)).history.margin[-1].item(), 2) for eps in (0, 0.95)]  # at best 1
        [0.97, 0.99]
    """
    points = compute_signed_points(x, y)
    ball = Lq.of(threat)
    steps = validate_int(steps, "steps", 1)
    if loss not in ("exponential", "logistic"):
        raise ValueError(f"loss must be 'exponential' or 'logistic', not {loss!r}.")
    if step_size is not None and (step_size := validate_non_negative(step_size, "step_size")) == 0:
        raise ValueError("step_size must be above 0, not 0.")
    recorded = _select_recorded_steps(record, steps)
    is_auto = ball.eps == "auto"
    best = solve_max_margin(points, Lq(0, order=ball.order) if is_auto else ball)
    radius = best.margin if is_auto else ball.radius
    if step_size is None:
        max_l2_perturbation = radius * points.shape[1] ** max(0.5 - 1 / ball.order, 0)
        step_size = float(np.linalg.norm(points, axis=1).max() + max_l2_perturbation) ** -2
    if is_auto:
        radius *= _choose_margin_fraction(steps * step_size / best.weights.square().sum().item())
    ball = Lq(radius, order=ball.order)
    with np.errstate(all="ignore"):
        path = np.stack(list(_run_descent(points, ball, step_size, loss, recorded)))
    history = _build_history(points, ball, loss, recorded, path)
    return Descent(history.weights[-1].clone(), history, radius, step_size)


def compute_alignment(weights: Tensor, reference: Tensor) -> Tensor:
    """Return the cosine between `reference` and the last dimension of `weights`. It is 0 for weights of 0."""
    if reference.numel() != weights.shape[-1] or not reference.any():
        raise ValueError(
            f"The reference must hold {weights.shape[-1]} weights, not all 0. It has shape {tuple(reference.shape)}."
        )
    lengths = weights.norm(dim=-1) * reference.norm()
    return (weights @ reference.flatten() / lengths).nan_to_num(0).clamp(-1, 1)


def _choose_margin_fraction(horizon: float) -> float:
    """Return the radius that maximizes the weight norm after `horizon` steps of size 1, at a margin of 1."""
    # With the gap g below the margin, their norm reaches log(1 + horizon * g^2) / g, which peaks near this g.
    return max(1 - 2 / math.sqrt(horizon), 0)


def _select_recorded_steps(record: Iterable[int] | None, steps: int) -> list[int]:
    if record is None:
        record = [round(10 ** (i / 20)) for i in range(int(20 * math.log10(steps)))]
    selected = sorted({0, steps, *(validate_int(step, "A step in record", 0) for step in record)})
    if selected[-1] > steps:
        raise ValueError(f"record asks for step {selected[-1]} of a run with steps={steps}.")
    return selected


def _run_descent(points: Array, ball: Lq, step_size: float, loss: Loss, recorded: list[int]) -> Iterator[Array]:
    """Yield the weights at each recorded step. A step takes microseconds, so it uses NumPy and preallocated arrays."""
    count, features = points.shape
    # With the dual norm as one more weight, one product gives the adversarial scores and one the gradient.
    matrix = np.asfortranarray(np.column_stack([-points, np.full(count, ball.radius)]))
    transposed = matrix.T
    state = np.zeros(features + 1)
    gradient = np.empty(features + 1)
    slopes = np.empty(count)
    weights = state[:-1]
    weight_gradient = gradient[:-1]
    add_penalty_gradient = _get_penalty_gradient(ball)
    rate = step_size / count
    logistic = loss == "logistic"
    norms = {1: lambda w: np.add.reduce(np.abs(w)), 2: lambda w: math.sqrt(w.dot(w)), math.inf: _compute_max_norm}
    dual_norm = norms.get(ball.dual, ball.dual_norm)
    if logistic:
        matrix *= -1
        rate = -rate
    for start, stop in zip([0, *recorded], recorded, strict=False):
        for _ in range(stop - start):
            np.exp(matrix.dot(state, slopes), slopes)
            if logistic:
                slopes += 1
                np.reciprocal(slopes, slopes)
            transposed.dot(slopes, gradient)
            # At zero weights, 0 is a subgradient of the dual norm.
            if weight_norm := state[-1]:
                add_penalty_gradient(weight_gradient, weights, weight_norm, gradient[-1])
            weight_gradient *= rate
            weights -= weight_gradient
            if ball.eps:
                state[-1] = dual_norm(weights)
        if not math.isfinite(weights.dot(weights)):
            raise ValueError(f"Descent diverged by step {stop} with step_size={step_size:g}. Lower it or omit it.")
        yield weights.copy()


def _compute_max_norm(weights: Array) -> float:
    return abs(weights[np.abs(weights).argmax()])


def _get_penalty_gradient(ball: Lq) -> Callable[[Array, Array, float, float], None]:
    """Return a function that adds in place `factor` times the gradient of the weights' dual norm, which is `norm`."""
    power = ball.dual - 1

    def add_linf(total: Array, weights: Array, norm: float, factor: float) -> None:
        total += np.sign(weights) * factor

    def add_l2(total: Array, weights: Array, norm: float, factor: float) -> None:
        total += weights * (factor / norm)

    def add_l1(total: Array, weights: Array, norm: float, factor: float) -> None:
        top = np.abs(weights).argmax()
        total[top] += factor * weights[top] / norm

    def add_lq(total: Array, weights: Array, norm: float, factor: float) -> None:
        total += np.copysign((np.abs(weights) / norm) ** power, weights) * factor

    return {1: add_l1, 2: add_l2, math.inf: add_linf}.get(ball.order, add_lq)


def _build_history(points: Array, ball: Lq, loss: Loss, recorded: list[int], path: Array) -> History:
    rows = []
    for weights in path:
        scores = points @ weights
        adversarial_scores = scores - ball.radius * ball.dual_norm(weights)
        rows.append(
            (_compute_log_loss(scores, loss), _compute_log_loss(adversarial_scores, loss), ball.margin(points, weights))
        )
    return History(torch.tensor(recorded), torch.from_numpy(path), *torch.tensor(rows, dtype=torch.float64).T)


def _compute_log_loss(scores: Array, loss: Loss) -> float:
    terms = -scores
    if loss == "logistic":
        # Above a score of 40 the two losses are equal in float64.
        terms = np.where(scores > 40, terms, np.log(np.logaddexp(0, np.maximum(terms, -40))))
    return float(logsumexp(terms)) - math.log(len(scores))
