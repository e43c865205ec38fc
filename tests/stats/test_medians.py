import numpy as np
import pytest

from lightning_adv.stats import approximate_tukey_median, coordinate_median, median, tukey_median


@pytest.mark.parametrize("rows", [1, 6, 7])
def test_medians_match_numpy_on_finite_rows(rows):
    x = np.random.default_rng(0).normal(size=(rows, 3))
    with_non_finite = np.vstack([x, [np.nan, 9, 9], [np.inf, 9, 9]])
    np.testing.assert_allclose(coordinate_median(with_non_finite), np.median(x, 0))
    assert (
        median(with_non_finite[:, 0]).item()
        == tukey_median(with_non_finite[:, :1]).item()
        == pytest.approx(np.median(x[:, 0]))
    )


def test_object_and_big_endian_arrays_are_accepted():
    rows = [[1.5, True], [2.5, True], [9, False]]
    for x in (np.array(rows, object), np.array(rows, ">f4"), [*rows, [None, 0]]):
        assert coordinate_median(x).tolist() == [2.5, 1]


def compute_depth(x, point):
    """Return the half-space depth by brute force, over the normals on either side of each row."""
    offsets = x - point
    angles = np.arctan2(offsets[:, 1], offsets[:, 0])[:, None] + np.pi / 2 * np.array([1, -1])
    angles = np.concatenate([angles.ravel() + 1e-4, angles.ravel() - 1e-4])
    return (offsets @ [np.cos(angles), np.sin(angles)] >= -1e-6).sum(0).min()


def compute_max_depth(x):
    """Return the maximal depth, which is attained at a row or at an intersection of two lines through rows."""
    homogeneous = np.column_stack([x, np.ones(len(x))])
    lines = np.cross(*homogeneous[np.array(np.triu_indices(len(x), 1))])
    crossings = np.cross(*lines[np.array(np.triu_indices(len(lines), 1))])
    crossings = crossings[abs(crossings[:, 2]) > 1e-9]
    return max(compute_depth(x, point) for point in [*x, *(crossings[:, :2] / crossings[:, 2:])])


@pytest.mark.parametrize("seed", range(12))
def test_planar_median_has_maximal_depth(seed):
    rng = np.random.default_rng(seed)
    shape = (3 + seed % 7, 2)
    x = rng.integers(4, size=shape).astype(float) if seed % 2 else rng.exponential(size=shape)
    assert compute_depth(x, tukey_median(x).numpy()) == compute_max_depth(x)


def test_degenerate_planar_data():
    assert tukey_median([[3, 4]] * 5).tolist() == pytest.approx([3, 4])
    assert tukey_median([[t, 2 * t] for t in (0, 1, 2, 5, 90)]).tolist() == pytest.approx([2, 4], abs=1e-6)


@pytest.mark.parametrize("distance", [50, 1e200])
@pytest.mark.parametrize(("estimator", "features"), [(tukey_median, 2), (approximate_tukey_median, 3)])
def test_distant_outliers_barely_move_tukey_median(estimator, features, distance):
    x = np.random.default_rng(0).normal(size=(500, features))
    x[:50] += distance
    assert np.linalg.norm(estimator(x + 1000).numpy() - 1000) < 0.35


def test_approximate_tukey_median_has_lower_error_than_coordinate_median():
    x = np.random.default_rng(0).normal(size=(2000, 16))
    x[:300] += 10
    assert approximate_tukey_median(x, directions=100).norm() < 0.6 * coordinate_median(x).norm()


def test_exact_tukey_median_rejects_three_features():
    with pytest.raises(ValueError, match="approximate_tukey_median"):
        tukey_median(np.eye(3))
