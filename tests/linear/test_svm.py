import math

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize
from sklearn.svm import LinearSVC

from lightning_adv import L2, Linf
from lightning_adv.linear import Lq, gdat, max_margin, mixed_norm_svm, robust_svm
from tests.linear.problems import compute_cosine_distance, generate_separable_data

ORDERS = [1, 1.5, 2, 4, math.inf]


def test_l2_classifiers_match_sklearn_hard_margin_svm():
    x, y = generate_separable_data(400, 5)  # More examples than the solver starts with.
    svm = LinearSVC(C=1e4, loss="hinge", fit_intercept=False, tol=1e-10, max_iter=10**6, random_state=0)
    expected, solution = svm.fit(x, y).coef_[0], max_margin(x, y)
    np.testing.assert_allclose(solution.weights, expected, atol=1e-6)
    assert solution.margin == pytest.approx(1 / np.linalg.norm(expected))
    for fraction, solver in [(0, robust_svm), (0.95, robust_svm), (0.95, mixed_norm_svm)]:
        assert (
            compute_cosine_distance(solver(x, y, L2(fraction * solution.margin, bounds=None)).weights, expected) < 1e-10
        )


@pytest.mark.parametrize("shape", [(300, 5), (6, 40)])
def test_l1_and_linf_margins_match_linear_programs(shape):
    x, y = generate_separable_data(*shape)
    points, (count, features) = x * y[:, None], shape
    least_l1 = linprog(np.ones(2 * features), np.c_[-points, points], -np.ones(count)).fun
    assert max_margin(x, y, math.inf).margin == pytest.approx(1 / least_l1)
    in_cube = linprog(
        [0] * features + [-1],
        np.c_[-points, np.ones(count)],
        np.zeros(count),
        bounds=[(-1, 1)] * features + [(0, None)],
    )
    assert max_margin(x, y, 1).margin == pytest.approx(-in_cube.fun)


@pytest.mark.parametrize("order", ORDERS)
def test_margin_of_single_example_is_its_norm(order):
    assert max_margin([[3.0, -4.0, 1.0]], [-1], order).margin == pytest.approx(np.linalg.norm([3, 4, 1], order))


def test_robust_svm_matches_slsqp():
    x, y = generate_separable_data()
    constraint = {"type": "ineq", "fun": lambda w: y * (x @ w) - 0.5 * np.linalg.norm(w, 1.5) - 1}
    expected = minimize(lambda w: w @ w, y @ x, constraints=constraint, method="SLSQP", tol=1e-12).x
    np.testing.assert_allclose(robust_svm(x, y, Lq(0.5, order=3)).weights, expected, atol=1e-5)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_mixed_norm_svm_has_robust_svm_direction(order, scale):
    x, y = generate_separable_data()
    x = x * scale
    threat = Lq(0.8 * max_margin(x, y, order).margin, order=order)
    robust, mixed = robust_svm(x, y, threat), mixed_norm_svm(x, y, threat)
    assert compute_cosine_distance(robust.weights, mixed.weights) < 1e-9
    assert (y * (x @ mixed.weights.numpy())).min() == pytest.approx(1)
    assert robust.margin > threat.eps


def test_penalty_interpolates_between_l2_and_linf_max_margin():
    x, y, threat = [[3.0, 1.0]], [1], Linf(0, bounds=None)
    np.testing.assert_allclose(mixed_norm_svm(x, y, threat, penalty=0).weights, [0.3, 0.1], atol=1e-6)
    np.testing.assert_allclose(mixed_norm_svm(x, y, threat, penalty=100).weights, [1 / 3, 0], atol=1e-6)


def test_input_types_and_label_encodings_give_same_weights():
    x, y = generate_separable_data()
    expected = max_margin(x, y).weights
    images = torch.tensor(x, dtype=torch.float32, requires_grad=True).view(-1, 2, 2)
    for inputs, labels in [(x, y > 0), (x[::-1], y[::-1, None]), (images, torch.tensor(y > 0).long())]:
        torch.testing.assert_close(max_margin(inputs, labels).weights, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("function", [gdat, robust_svm, mixed_norm_svm])
@pytest.mark.parametrize(
    ("x", "y", "threat", "message"),
    [
        ([[1, 0], [2, 0]], [1, -1], L2(0.1, None), "not separable: its margin is 0"),
        ([[0, 0]], [1], Lq(0, order=3), "not separable"),
        ([[3, 4]], [1], L2(5, None), "radius 5 is not below the data's L2 margin of 5,"),
        ([[3, 4]], [1], Linf(4.5, None), "radius 4.5 is not below the data's Linf margin of 4,"),
        ([[1], [2], [3]], [-1, 0, 1], L2(0.1, None), "3 classes"),
        ([[1], [-1]], [2, 9], L2(0.1, None), "Pass y == 9"),
        ([[math.inf]], [1], L2(0.1, None), "x contains NaN or infinity"),
        ([[1]], [math.nan], L2(0.1, None), "y contains NaN"),
        ([[1]], ["cat"], L2(0.1, None), "y must be a dense array of numbers"),
        ([1, 2], [1, 1], L2(0.1, None), r"shape \(examples, features\)"),
        ([[1]], [1, 1], L2(0.1, None), "one label for each of the 1 examples"),
        ([[1]], [1], L2(0.1), "Pass bounds=None"),
        ([[1, 1]], [1], Linf([0.1, 0.2], None), "one eps for all"),
        ([[1]], [1], L2(0.1, None, mean=0, std=2), "without mean= and std="),
    ],
)
def test_invalid_data_or_threat_is_rejected(function, x, y, threat, message):
    with pytest.raises(ValueError, match=message):
        function(x, y, threat)


def test_invalid_lq_arguments_are_rejected():
    with pytest.raises(ValueError, match="at least 1"):
        Lq(0.1, order=0.5)
    with pytest.raises(ValueError, match="Only gdat can choose"):
        robust_svm([[1]], [1], Lq("auto", order=2))
    with pytest.raises(TypeError, match="Expected a threat"):
        robust_svm([[1]], [1], 0.1)
