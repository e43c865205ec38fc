import math
from decimal import Decimal

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from lightning_adv import L2
from lightning_adv.linear import Lq, gdat, max_margin, robust_svm
from tests.linear.problems import compute_cosine_distance, generate_separable_data

LOSSES = {"exponential": lambda scores: (-scores).exp(), "logistic": lambda scores: F.softplus(-scores)}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("radius", "order", "dual"), [(0, 2, 2), (0.4, 1, math.inf), (0.4, 2, 2), (0.4, 3, 1.5), (0.4, math.inf, 1)]
)
def test_each_step_matches_autograd_on_adversarial_loss(loss, radius, order, dual):
    x, y = map(torch.tensor, generate_separable_data())
    history = gdat(x, y, Lq(radius, order=order), steps=12, step_size=0.3, loss=loss, record=range(12)).history
    w = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    for step in range(13):
        scores = y * (x @ w)
        robust = LOSSES[loss](scores - radius * w.norm(dual)).mean()
        torch.testing.assert_close(history.weights[step], w.detach(), rtol=0, atol=1e-12)
        assert history.log_robust_loss[step].exp().item() == pytest.approx(robust.item())
        assert history.log_clean_loss[step].exp().item() == pytest.approx(LOSSES[loss](scores).mean().item())
        assert history.margin[step].item() == pytest.approx((scores.min() / w.norm(dual)).item() if step else 0)
        w = w - 0.3 * torch.autograd.grad(robust, w)[0]


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_direction_converges_to_robust_svm(order):
    x, y = generate_separable_data(12, seed=1)
    threat = Lq(0.95 * max_margin(x, y, order).margin, order=order)
    run = gdat(x, y, threat, steps=30_000, step_size=0.5, record=[300, 3000])
    errors = 1 - run.history.alignment(robust_svm(x, y, threat).weights)
    assert errors[3] < errors[2] / 3 < errors[1] / 6
    assert errors[3] < 1e-3
    assert order == 2 or compute_cosine_distance(run.weights, max_margin(x, y).weights) > 0.05


@pytest.mark.parametrize(("order", "limit"), [(1, [2.5, 2.5, 0.5]), (math.inf, [2.0, 1.0, 0.0])])
def test_limit_for_single_example_is_its_perturbed_position(order, limit):
    x, y, threat = [[4.0, 3.0, 0.5]], [1], Lq(2, order=order)
    assert compute_cosine_distance(robust_svm(x, y, threat).weights.float(), limit) < 1e-6
    assert compute_cosine_distance(gdat(x, y, threat, steps=5000).weights.float(), limit) < 1e-3
    # The limit differs from both max-margin classifiers.
    assert all(compute_cosine_distance(max_margin(x, y, each).weights.float(), limit) > 0.01 for each in (2, order))


def test_auto_radius_grows_with_steps_and_converges_faster_than_standard_training():
    x, y = generate_separable_data(12, seed=1)
    best = max_margin(x, y)
    short, long = (gdat(x, y, Lq("auto", order=2), steps=steps, step_size=0.5) for steps in (1, 20_000))
    assert short.radius == 0
    assert 0.9 * best.margin < long.radius < best.margin
    standard = gdat(x, y, L2(0, bounds=None), steps=20_000, step_size=0.5)
    assert (
        compute_cosine_distance(long.weights, best.weights)
        < compute_cosine_distance(standard.weights, best.weights) / 3
    )


def test_default_step_size_is_scale_invariant_and_decreases_loss():
    x, y = generate_separable_data()
    small, large = (gdat(x * scale, y, Lq("auto", order=2), steps=500) for scale in (1e-6, 1e6))
    torch.testing.assert_close(small.weights * 1e-6, large.weights * 1e6)
    assert (large.history.log_robust_loss[1:].diff() < 0).all()


@pytest.mark.parametrize("loss", LOSSES)
def test_log_loss_is_exact_below_float_underflow(loss):
    run = gdat([[1.0], [-2.0]], [1, 0], L2(0.999, bounds=None), steps=2000, step_size=1e4, loss=loss)
    w = Decimal(run.weights.item())
    expected = (((-w).exp() + (-2 * w).exp()) / 2).ln()
    assert expected < -2000
    assert run.history.log_clean_loss[-1].item() == pytest.approx(float(expected), rel=1e-12)
    assert (run.history.log_clean_loss.diff() < 0).all()


def test_history_is_logarithmic_and_input_is_unchanged():
    x, y = generate_separable_data()
    inputs = torch.tensor(x)
    steps = gdat(inputs, y, L2(0.1, bounds=None), steps=10_000).history.steps
    assert (steps[0], steps[-1]) == (0, 10_000)
    assert len(steps) < 100
    np.testing.assert_array_equal(inputs, x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_size": 1e4}, "diverged by step"),
        ({"step_size": 0}, "above 0"),
        ({"steps": 1e3}, "steps must be"),
        ({"loss": "hinge"}, "'exponential' or 'logistic'"),
        ({"steps": 5, "record": [6]}, "step 6 of a run with steps=5"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        gdat([[1, 9], [1, -1]], [1, 1], L2(0.9, bounds=None), **options)
