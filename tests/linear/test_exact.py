import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from lightning_adv import L1, L2, Linf
from lightning_adv.linear import Lq, margins, robust_accuracy


def solve_min_norm(x, direction, gap, order):
    """Return the smallest norm of a perturbation within [0, 1] whose product with `direction` is `gap`."""
    max_delta, slopes = np.where(direction > 0, 1 - x, x), abs(direction)
    if slopes @ max_delta < gap:
        return math.inf
    # The last variable bounds the norm of the others.
    constraints = [
        {"type": "ineq", "fun": lambda v: slopes @ v[:-1] - gap},
        {"type": "ineq", "fun": lambda v: v[-1] - (v[:-1] if order == math.inf else np.linalg.norm(v[:-1], order))},
    ]
    bounds = [(0, each) for each in [*max_delta, None]]
    return minimize(
        lambda v: v[-1], [*max_delta, 9], method="SLSQP", bounds=bounds, constraints=constraints, tol=1e-12
    ).fun


@given(seed=st.integers(0, 10**6), norm=st.sampled_from([L1, L2, Linf]))
def test_bounded_margins_match_slsqp(seed, norm):
    rng = np.random.default_rng(seed)
    x, weights, bias = rng.uniform(-0.2, 1.2, 5).clip(0, 1), rng.normal(size=(3, 5)), rng.normal(size=3) * 2
    weights[:, 0] = 1  # A feature with no effect on the prediction.
    logits, label = weights @ x + bias, seed % 3
    expected = min(
        np.sign(gap) * solve_min_norm(x, np.sign(gap) * (weights[other_class] - weights[label]), abs(gap), norm.order)
        for other_class, gap in enumerate(logits[label] - logits)
        if other_class != label
    )
    assert margins(x[None], [label], norm(0.1), weights, bias).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("order", "dual"), [(1, math.inf), (1.5, 3), (2, 2), (math.inf, 1)])
def test_unbounded_margin_is_score_over_dual_norm(order, dual):
    x, w, y = torch.randn(9, 4).double(), torch.randn(4).double(), torch.randint(2, (9,))
    expected = (2 * y - 1) * (x @ w + 0.5) / w.norm(dual)
    torch.testing.assert_close(margins(x, y, Lq(0, order=order), w, 0.5), expected)
    torch.testing.assert_close(margins(x.numpy(), 2 * y - 1, Lq(0, order=order), 1e200 * w, 0.5e200), expected)


@pytest.mark.parametrize("norm", [L1, L2, Linf])
def test_margins_are_invariant_to_infinite_bounds_and_normalization(norm):
    x, w, y = torch.rand(9, 2, 3), torch.randn(3, 6), torch.randint(3, (9,))
    torch.testing.assert_close(margins(x, y, norm(0, (-math.inf, math.inf)), w), margins(x, y, norm(0, None), w))
    mean, std = torch.tensor([0.4, 0.6]), torch.tensor([0.2, 0.3])
    normalized = (x - mean[:, None]) / std[:, None]
    parameters = w * std.repeat_interleave(3), w @ mean.repeat_interleave(3)
    actual = margins(normalized, y, norm(0, mean=mean, std=std), *parameters)
    torch.testing.assert_close(actual, margins(x, y, norm(0), w), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("eps", [0.0, 0.1, [0.3, 0.0, 0.05], np.linspace(0, 0.3, 200)])
def test_robust_accuracy_matches_corner_enumeration(eps):
    x, weights = torch.rand(200, 3).double(), torch.randn(4, 3).double()
    y = ((x - 0.5) @ weights.T + 0.05 * torch.randn(200, 4)).argmax(1)
    radius = torch.as_tensor(eps).reshape(200, 1) if np.size(eps) == 200 else torch.as_tensor(eps)
    corners = [(x + radius * torch.tensor(signs)).clamp(0, 1) for signs in itertools.product((-1, 1), repeat=3)]
    robust = torch.stack([((corner - 0.5) @ weights.T).argmax(1) == y for corner in corners]).all(0)
    assert 0 < robust.sum() < 200
    assert robust_accuracy(x, y, Linf(eps), weights, -0.5 * weights.sum(1)) == robust.double().mean()


def test_tie_is_misclassified_and_constant_model_has_infinite_margin():
    assert robust_accuracy([[1.0], [2.0]], [1, 1], Lq(1, order=2), [1.0]) == 0.5
    assert margins([[0.5]], [1], L2(0.1), [0.0]).item() == 0
    assert margins([[0.5], [0.5]], [1, 0], L2(0.1), [0.0], bias=1).tolist() == [math.inf, -math.inf]


@pytest.mark.parametrize(
    ("y", "weights", "bias", "message"),
    [
        ([1], [1, 2, 3], None, r"weights must have shape \(2,\)"),
        ([1], [1, math.nan], None, "weights contains NaN"),
        ([1], [1, 2], [1, 2], "one value for each of the 1 rows"),
        ([2], [[1, 2], [3, 4]], None, "integers from 0 to 1"),
    ],
)
def test_invalid_weights_or_labels_are_rejected(y, weights, bias, message):
    with pytest.raises(ValueError, match=message):
        margins([[0.5, 0.5]], y, L2(0.1), weights, bias)
