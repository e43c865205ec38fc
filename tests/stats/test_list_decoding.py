import pytest
import torch

from benchmarks.robust_statistics import LIST_OUTLIERS, generate_minority
from lightning_adv.stats import list_decodable_mean


@pytest.mark.parametrize("name", LIST_OUTLIERS)
def test_one_of_few_candidates_is_near_inlier_mean(name):
    x = generate_minority(name, 1000, 30)
    candidates = list_decodable_mean(x + 100, inlier_fraction=0.2).candidates - 100
    assert len(candidates) <= 10
    assert candidates.norm(dim=1).min() < 1.5 * x[:200].mean(0).norm()


def test_non_finite_rows_count_as_outliers():
    x = torch.randn(400, 3, dtype=torch.float64)
    x[:200] = torch.nan
    x[200:300] *= 1e300
    result = list_decodable_mean(x, inlier_fraction=0.25)
    assert sorted(result.indices[0].tolist()) == list(range(300, 400))
    torch.testing.assert_close(result.candidates[0], x[300:].mean(0), atol=0.05, rtol=0)


def test_identical_rows():
    assert list_decodable_mean(torch.ones(20, 2), inlier_fraction=1).candidates.tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("inlier_fraction", "message"), [(0, "not 0"), (1.5, "not 1.5"), (0.02, "0.02 of 100 rows is 2 inliers")]
)
def test_invalid_inlier_fraction_is_rejected(inlier_fraction, message):
    with pytest.raises(ValueError, match=message):
        list_decodable_mean(torch.randn(100, 2), inlier_fraction)
