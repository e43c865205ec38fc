import numpy as np
import pytest
import torch

from benchmarks.robust_statistics import (
    COVARIANCE_OUTLIERS,
    compute_covariance_error,
    generate_mixing_matrix,
    generate_rows,
    get_clean_rows,
)
from lightning_adv.stats import robust_covariance


@pytest.mark.parametrize("name", [name for name in COVARIANCE_OUTLIERS if not name.startswith("close")])
@pytest.mark.parametrize("feature_count", [10, 40])
def test_error_is_near_that_of_clean_rows(name, feature_count):
    rows = generate_rows(COVARIANCE_OUTLIERS[name], 2000, feature_count)
    mixing = generate_mixing_matrix(feature_count)
    x = 100 + rows @ mixing
    clean_error = compute_covariance_error(get_clean_rows(x).T.cov(), mixing)
    assert compute_covariance_error(robust_covariance(x).covariance, mixing) < 1.5 * clean_error


def test_non_finite_and_huge_rows_are_excluded_in_any_units():
    x = np.random.default_rng(0).normal(size=(500, 3)) * [1e-6, 1, 1e6]
    x[:3, 1] = np.nan, np.inf, 1e300
    result = robust_covariance(x)
    assert result.weights.tolist() == [0] * 3 + [1] * 497
    np.testing.assert_allclose(result.covariance, np.cov(x[3:].T))
    np.testing.assert_allclose(result.mean, x[3:].mean(0))


def test_result_has_input_dtype():
    assert robust_covariance(torch.randn(50, 2)).covariance.dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "contamination", "message"),
    [
        (lambda x: x[:7], 0.1, "Too few rows: 7 .* 3 features require at least 8"),
        (lambda x: torch.column_stack([x, x[:, 0] - 2 * x[:, 2]]), 0.1, r"Features \[0, 2, 3\].*rank is 3 for 4"),
        (lambda x: torch.column_stack([x, torch.ones(100)]), 0.1, r"Features \[3\] of x are constant"),
        (torch.zeros_like, 0.1, "rank is 0"),
        (torch.clone, 0.6, "contamination.*not 0.6"),
    ],
)
def test_invalid_arguments_are_rejected(change, contamination, message):
    with pytest.raises(ValueError, match=message):
        robust_covariance(change(torch.randn(100, 3)), contamination)
