import numpy as np
import pytest
import torch

from benchmarks.robust_statistics import (
    REGRESSION_OUTLIERS,
    fit_least_squares,
    fit_robust_regression,
    generate_regression,
    get_clean_rows,
)
from lightning_adv.stats import robust_regression


@pytest.mark.parametrize("name", [name for name in REGRESSION_OUTLIERS if not name.startswith("close")])
@pytest.mark.parametrize("feature_count", [10, 50])
def test_error_is_near_that_of_clean_rows(name, feature_count):
    x, y, expected = generate_regression(name, 2000, feature_count)
    clean_error = (fit_least_squares(get_clean_rows(x), get_clean_rows(y)) - expected).norm()
    assert (fit_robust_regression(x, y) - expected).norm() < 1.2 * clean_error


def test_non_finite_and_huge_rows_are_excluded_in_any_units():
    x, y, _ = generate_regression("none", 500, 3)
    x = (x + 50) * torch.tensor([1e-3, 1, 1e3])
    expected = fit_least_squares(x[4:], y[4:])
    x[:2, 0] = x.new_tensor([torch.nan, 1e300])
    y[2:4] = x.new_tensor([torch.inf, -1e300])
    result = robust_regression(x.numpy(), y.tolist())
    assert result.weights[:4].sum() == 0
    np.testing.assert_allclose([*result.coefficients, result.intercept], expected, rtol=1e-6)


def test_rare_indicator_keeps_its_coefficient():
    x = torch.column_stack([torch.randn(2000, 3), torch.rand(2000) < 0.05])
    y = x @ torch.tensor([1.0, 2.0, 3.0, 10.0]) + 0.1 * torch.randn(2000)
    y[:200] += 30
    assert robust_regression(x, y).coefficients.tolist() == pytest.approx([1, 2, 3, 10], abs=0.05)


def test_noise_free_inliers_are_fitted_exactly():
    x = torch.randn(300, 2, dtype=torch.float64)
    y = 2 * x[:, 0] - 1
    y[:30] = 40
    result = robust_regression(x, y[:, None])
    assert [*result.coefficients.tolist(), result.intercept.item()] == pytest.approx([2, 0, -1], abs=1e-6)
    assert result.converged


@pytest.mark.parametrize(
    ("change", "contamination", "message"),
    [
        (lambda x, y: (x[:7], y[:7]), 0.1, "Too few rows: 7 .* 3 features require at least 8"),
        (lambda x, y: (x[:, [0, 1, 0]], y), 0.1, r"Features \[0, 2\].*rank is 2 for 3"),
        (lambda x, y: (x, y[1:]), 0.1, r"not \(100, 3\) and \(99,\)"),
        (lambda x, y: (x[:, 0], y), 0.1, r"x\[:, None\]"),
        (lambda x, y: (x, y), 0.5, "contamination.*not 0.5"),
    ],
)
def test_invalid_arguments_are_rejected(change, contamination, message):
    with pytest.raises(ValueError, match=message):
        robust_regression(*change(torch.randn(100, 3), torch.randn(100)), contamination)
