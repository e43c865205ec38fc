import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import xlogy

from lightning_adv.stats import MultiplicativeWeights


@pytest.mark.parametrize("experts", [2, 10])
def test_regret_is_bounded_against_adaptive_adversary(experts):
    rounds = 1000
    learner_loss = 0.0
    totals = torch.zeros(experts)
    learner = MultiplicativeWeights.for_horizon(experts, rounds)
    for _ in range(rounds):
        losses = torch.zeros(experts).index_fill(0, learner.weights.topk(experts // 2).indices, 1)
        learner_loss += learner.weights[losses > 0].sum().item()
        totals += losses
        learner.update(losses)
        assert learner.regret <= learner.regret_bound
    assert learner.regret == pytest.approx(learner_loss - totals.min().item())
    assert learner.regret_bound == pytest.approx(math.sqrt(rounds * math.log(experts) / 2))
    assert learner.regret > learner.regret_bound / 4  # The bound is not trivially satisfied.


def test_weights_minimize_regularized_loss():
    losses = np.random.default_rng(0).random((5, 4))
    learner = MultiplicativeWeights(4, step_size=0.7)
    for row in losses:
        learner.update(row)
    solved = minimize(
        lambda w: 0.7 * w @ losses.sum(0) + xlogy(w, w).sum(),
        np.full(4, 0.25),
        bounds=[(1e-9, 1)] * 4,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-12,
    )
    np.testing.assert_allclose(learner.weights, solved.x, atol=1e-5)


def test_weight_recovers_after_underflow():
    learner = MultiplicativeWeights(2, step_size=1)
    learner.update([1e6, 0])
    assert learner.weights.tolist() == [0, 1]
    learner.update([0, 1e6])
    assert learner.weights.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("losses", "message"), [([1.0], "Expected 2"), ([0, math.nan], "NaN")])
def test_invalid_losses_are_rejected(losses, message):
    with pytest.raises(ValueError, match=message):
        MultiplicativeWeights(2, 0.1).update(losses)
