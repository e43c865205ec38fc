import io

import numpy as np
import pytest
from scipy.special import expit, logit, ndtr, ndtri
from scipy.stats import binomtest

from lightning_adv.shift import accuracy_line

SOURCE = np.linspace(0.55, 0.97, 8)


@pytest.mark.parametrize(("scale", "link", "inverse_link"), [("probit", ndtri, ndtr), ("logit", logit, expit)])
def test_exact_line_is_recovered(scale, link, inverse_link):
    line = accuracy_line(SOURCE, inverse_link(0.8 * link(SOURCE) - 0.5), scale=scale)
    assert (line.slope, line.intercept, line.r_squared) == pytest.approx((0.8, -0.5, 1))
    assert line.effective_robustness(0.5, 0.6) == pytest.approx(0.6 - inverse_link(-0.5))


def test_intervals_have_nominal_coverage():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(250):
        *noise, extra = rng.normal(0, 0.1, len(SOURCE) + 1)
        line = accuracy_line(SOURCE, ndtr(0.8 * ndtri(SOURCE) - 0.5 + noise), confidence=0.8)
        intervals = line.slope_interval, line.intercept_interval, line.interval(ndtr(2)), line.interval(0.5, of="model")
        truths = 0.8, -0.5, ndtr(1.1), ndtr(extra - 0.5)
        covered.append([low < truth < high for (low, high), truth in zip(intervals, truths, strict=True)])
    np.testing.assert_allclose(np.mean(covered, 0), 0.8, atol=0.07)


def test_accuracies_0_and_1_are_offset_by_half_an_example():
    line = accuracy_line([0.5, 0.8, 1], [0, 0.5, 0.7], sizes=(100, 10))
    assert line.slope == pytest.approx(np.polyfit(ndtri([0.5, 0.8, 0.995]), ndtri([0.05, 0.5, 0.7]), 1)[0])


def test_plot_does_not_interpret_names():
    axes = accuracy_line(SOURCE, SOURCE**2, sizes=(100, 100)).plot({r"_$\odd$": (0.8, 1.0)})
    axes.figure.savefig(io.BytesIO(), dpi=30)
    assert axes.get_legend().get_texts()[1].get_text() == r"_$\odd$"
    np.testing.assert_allclose(axes.containers[0][0].get_xydata().T, ndtri([SOURCE, SOURCE**2]))


def test_error_bars_span_clopper_pearson_intervals():
    source, shifted = [0.5, 0.8, 0.9], [0.3, 0.5, 0.6]
    horizontal, vertical = accuracy_line(source, shifted, sizes=(100, 20)).plot().containers[0][2]
    for bars, axis, accuracies, size in ((horizontal, 0, source, 100), (vertical, 1, shifted, 20)):
        expected = [binomtest(round(accuracy * size), size).proportion_ci() for accuracy in accuracies]
        np.testing.assert_allclose(ndtr(np.array(bars.get_segments())[:, :, axis]), expected)


@pytest.mark.parametrize(
    ("source", "shifted", "options", "message"),
    [
        (SOURCE * 100, SOURCE, {}, "percentages"),
        (SOURCE, SOURCE * np.nan, {}, "not nan"),
        (SOURCE[:2], SOURCE[:2], {}, "at least 3"),
        (SOURCE, SOURCE[1:], {}, "one length"),
        (SOURCE * 0, SOURCE, {}, "no slope"),
        (SOURCE, SOURCE, {"scale": "log"}, "probit"),
        (SOURCE, SOURCE, {"confidence": 95}, "confidence"),
    ],
)
def test_invalid_arguments_are_rejected(source, shifted, options, message):
    with pytest.raises(ValueError, match=message):
        accuracy_line(source, shifted, **options)
