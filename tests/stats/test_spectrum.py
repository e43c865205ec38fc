import numpy as np
import pytest
from scipy.linalg import expm

from lightning_adv.stats import que_scores


@pytest.mark.parametrize("alpha", [0, 4, 50])
def test_que_scores_equal_quadratic_form_of_matrix_exponential(alpha):
    x = 5 + np.random.default_rng(0).normal(size=(40, 4)) * [3, 1, 1, 0.5]
    covariance = np.cov(x.T)
    centered = x - x.mean(0)
    form = expm(alpha * covariance / np.linalg.norm(covariance, 2))
    np.testing.assert_allclose(que_scores(x, alpha), ((centered @ form) * centered).sum(1) / form.trace())
