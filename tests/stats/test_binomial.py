import numpy as np
import pytest
from scipy.stats import binomtest

from lightning_adv.stats import binomial

SUCCESS_COUNTS = [0, 1, 70, 100]


def test_bound_and_interval_match_exact_binomial_test():
    one_sided = [binomtest(count, 100, alternative="greater").proportion_ci(0.999).low for count in SUCCESS_COUNTS]
    np.testing.assert_allclose(binomial.compute_lower_bound(SUCCESS_COUNTS, 100, 0.001), one_sided, atol=1e-9)
    two_sided = [binomtest(count, 100).proportion_ci(0.9) for count in SUCCESS_COUNTS]
    np.testing.assert_allclose(np.transpose(binomial.compute_interval(SUCCESS_COUNTS, 100, 0.9)), two_sided, atol=1e-9)


def test_confidence_in_percent_is_rejected():
    with pytest.raises(ValueError, match=r"such as 0\.95, not 95"):
        binomial.compute_interval(1, 2, 95)
