import numpy as np
import pytest
import torch

from benchmarks.robust_statistics import MEAN_OUTLIERS, generate_rows, get_clean_rows
from lightning_adv.stats import coordinate_median, heavy_tailed_mean, robust_mean

TRUE_MEAN = 100


def generate_data(name, row_count, feature_count):
    return TRUE_MEAN + 7 * generate_rows(MEAN_OUTLIERS[name], row_count, feature_count)


def compute_error(estimate):
    return (estimate - TRUE_MEAN).norm().item()


@pytest.mark.parametrize("name", [name for name in MEAN_OUTLIERS if not name.startswith("close")])
@pytest.mark.parametrize("shape", [(2000, 20), (1000, 100)])
def test_error_with_separated_outliers_is_near_that_of_clean_rows(name, shape):
    x = generate_data(name, *shape)
    assert compute_error(robust_mean(x).mean) < 1.2 * compute_error(get_clean_rows(x).mean(0))


def test_more_features_than_rows():
    x = generate_data("cluster at 2 sqrt(d)", 200, 1000)
    assert compute_error(robust_mean(x).mean) < 1.05 * compute_error(get_clean_rows(x).mean(0))


@pytest.mark.parametrize("name", [name for name in MEAN_OUTLIERS if name.startswith("close")])
def test_error_with_close_outliers_is_at_most_that_of_sample_mean(name):
    x = generate_data(name, 3000, 20)
    assert compute_error(robust_mean(x).mean) < 1.05 * compute_error(x.mean(0))


def test_coordinate_median_error_grows_with_square_root_of_dimension():
    low, high = (compute_error(coordinate_median(generate_data("cluster at 2 sqrt(d)", 3000, d))) for d in (10, 160))
    assert high / low == pytest.approx(4, rel=0.2)


@pytest.mark.parametrize("scale", [1e-200, 1e-3, 1e200])
def test_estimate_is_equivariant_under_translation_and_scaling(scale):
    x = generate_data("cluster at 6", 500, 10)
    torch.testing.assert_close(robust_mean((x - 1000) * scale).mean / scale + 1000, robust_mean(x).mean)


@pytest.mark.parametrize("largest_unit", [100, 1e12])
def test_outliers_are_removed_when_features_have_different_units(largest_unit):
    units = torch.tensor([largest_unit, 1, 1e-3], dtype=torch.float64)
    x = torch.randn(1000, 3, dtype=torch.float64)
    x[:50, 1] = 40
    x[50:80, 2] = 40
    result = robust_mean(x * units)
    assert result.weights[:80].sum() == 0
    torch.testing.assert_close(result.mean / units, x[80:].mean(0), rtol=0, atol=0.03)


def test_clean_correlated_rows_keep_their_weight():
    result = robust_mean(torch.randn(2000, 30) @ torch.randn(30, 30))
    assert result.converged
    assert result.weights.mean() > 0.99


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e308])
def test_non_finite_and_huge_rows_get_zero_weight(value):
    x = torch.randn(300, 5, dtype=torch.float64)
    x[:20, 2] = value
    result = robust_mean(x)
    assert result.weights[:20].sum() == 0
    torch.testing.assert_close(result.mean, x[20:].mean(0), atol=0.02, rtol=0)


def test_outliers_at_every_order_of_magnitude_are_removed():
    x = torch.randn(1000, 5, dtype=torch.float64)
    x[:100, 0] += torch.logspace(1, 300, 100, dtype=torch.float64)
    torch.testing.assert_close(robust_mean(x).mean, x[100:].mean(0), atol=0.02, rtol=0)


def test_weight_limit_is_enforced_and_reported():
    x = torch.randn(1000, 5)
    x[:200] += 8
    result = robust_mean(x, contamination=0.05)
    assert not result.converged
    assert 0.905 <= result.weights.mean() + 1e-6 < 0.91
    assert robust_mean(x, contamination=0.3).mean.norm() < 0.2


@pytest.mark.parametrize("row_count", [1000, 20_000])
@pytest.mark.parametrize(("distribution", "parameter"), [("exponential", 1), ("lognormal", 0), ("pareto", 3)])
def test_skewed_tail_is_kept_with_and_without_distant_outliers(distribution, parameter, row_count):
    x = getattr(np.random.default_rng(0), distribution)(parameter, size=(row_count, 1))
    assert robust_mean(x).mean.item() == pytest.approx(x.mean(), rel=0.01)
    x[: row_count // 10] += 200
    assert robust_mean(x).mean.item() == pytest.approx(x[row_count // 10 :].mean(), rel=0.01)


def test_outliers_are_removed_from_multivariate_skewed_data():
    x = torch.empty(4000, 20).exponential_()
    x[:400] += 2
    assert (robust_mean(x).mean - 1).norm() < 0.2 * (x.mean(0) - 1).norm()


def test_identical_rows():
    x = torch.full((50, 3), 7.0)
    assert robust_mean(x).mean.tolist() == [7, 7, 7]
    x[:4] = 9
    assert robust_mean(x).mean.tolist() == [7, 7, 7]


def test_zero_contamination_gives_sample_mean():
    assert robust_mean([[1], [2], [600]], contamination=0).mean.item() == pytest.approx(201)


def test_heavy_tailed_mean_has_smaller_worst_error_than_sample_mean():
    samples = np.random.default_rng(0).standard_t(2.1, (60, 1000, 5))
    errors = [heavy_tailed_mean(x).mean.norm().item() for x in samples]
    assert max(errors) < 0.6 * np.linalg.norm(samples.mean(1), axis=1).max()


def test_heavy_tailed_mean_of_sorted_skewed_rows_with_outliers():
    x = np.sort(np.random.default_rng(0).exponential(size=(5000, 1)), 0)
    assert heavy_tailed_mean(x).mean.item() == pytest.approx(1, abs=0.04)
    x[::50] = 1e4
    x[1] = np.nan
    result = heavy_tailed_mean(x, contamination=0.02)
    assert result.mean.item() == pytest.approx(1, abs=0.05)
    assert result.weights[::50].sum() == result.weights[1] == 0


@pytest.mark.parametrize("estimate", [robust_mean, heavy_tailed_mean])
@pytest.mark.parametrize(
    ("x", "contamination", "message"),
    [
        (np.ones((9, 2)), 0.5, "contamination.*not 0.5"),
        (np.ones((9, 2)), -0.1, "contamination"),
        (np.ones((9, 2)), np.nan, "contamination"),
        (np.ones((2, 2)), 0.1, "Too few rows"),
        (np.full((9, 2), np.nan), 0.1, "0 of 9"),
        (np.ones(9), 0.1, "rows, features"),
    ],
)
def test_invalid_arguments_are_rejected(estimate, x, contamination, message):
    with pytest.raises(ValueError, match=message):
        estimate(x, contamination)
