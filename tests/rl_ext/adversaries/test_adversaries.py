"""The built-in adversaries against closed-form worst cases, and user-defined adversaries."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DDPG, DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from lightning_adv import PGD
from lightning_adv.rl_ext import Adversary, SarsaAdversary, evaluate_robustness
from tests.rl_ext.helpers import GAINS, ZeroEnv, create_agent, create_linear_agent, shorten_sarsa_fit


class DelayedRewardEnv(ZeroEnv):
    """An action earns its negative at once and three times its value one step later."""

    def reset(self, **kwargs):
        self.previous_action = 0.0
        return super().reset(**kwargs)

    def step(self, action):
        observation, value, *rest = super().step(action)
        reward = 3 * self.previous_action - value
        self.previous_action = value
        return observation + np.float32([0, 0, value]), reward, *rest


class ConstantAdversary(Adversary):
    def __init__(self, factor):
        self.factor = factor
        self.fit_count = 0

    def fit(self, agent, env):
        self.fit_count += 1

    def perturb(self, observations, eps):
        return observations.add_(self.factor * eps)


def test_attacks_reach_worst_case_of_linear_policy(monkeypatch):
    shorten_sarsa_fit(monkeypatch, 2, 40)
    env = DummyVecEnv([ZeroEnv] * 16)
    settings = {"n_episodes": 3, "sarsa_steps": 500, "learned_steps": 2000, "maximizer": PGD(steps=2)}
    report = evaluate_robustness(create_linear_agent(), env, [0, 0.1, 0.4], **settings)
    # Each of 8 steps loses eps times the L1 norm of the gains, which is 1.
    expected = pytest.approx({0: 0, 0.1: -0.8, 0.4: -3.2}, abs=1e-5)
    for attack in ("sarsa", "critic", "q_learning", "learned"):
        assert report.mean_return(attack) == expected
    assert report.worst_return == expected
    assert -1 < report.mean_return("random")[0.4] < 1
    # The divergence is symmetric, so each step gains or loses eps.
    for episode in report.episodes:
        if episode.attack == "divergence":
            assert episode.reward / episode.eps / 2 == pytest.approx(round(episode.reward / episode.eps / 2), abs=1e-4)
    assert report.action_change("divergence", 0.4) > report.action_change("random", 0.4) > report.action_change() == 0
    assert len(report.episodes) == 3 + 6 * 2 * 3
    assert report.settings["adversaries"]["learned"] == {"steps": 2000}


def test_sarsa_accounts_for_delayed_reward(monkeypatch):
    shorten_sarsa_fit(monkeypatch, 6, 25)
    agent = create_linear_agent((1.0, 0.0, 0.0))
    report = evaluate_robustness(
        agent, DummyVecEnv([DelayedRewardEnv] * 8), 0.1, attacks=SarsaAdversary(1000), n_episodes=1
    )
    assert report.worst_return[0.1] == pytest.approx(-0.1 * (3 * 7 - 8), abs=1e-5)


def test_sarsa_handles_constant_action_dimension_and_inference_mode(monkeypatch):
    shorten_sarsa_fit(monkeypatch, 2, 40)
    env = ZeroEnv(spaces.Box(np.float32([-1, 0]), np.float32([1, 0])))
    agent = create_agent(PPO, env, policy_kwargs={"net_arch": []})
    agent.policy.action_net.weight.data = torch.tensor([[1.0], [-9.0]]) * torch.tensor(GAINS)
    with torch.inference_mode():
        report = evaluate_robustness(agent, env, 0.1, attacks="sarsa", n_episodes=1, sarsa_steps=500)
    assert report.worst_return[0.1] == pytest.approx(-0.8, abs=1e-5)
    assert report.action_change() == 0


def test_critic_attack_minimizes_off_policy_q():
    agent = create_agent(DDPG, ZeroEnv(), policy_kwargs={"net_arch": []})
    agent.actor.mu[0].weight.data = torch.tensor([GAINS])
    agent.actor.mu[0].bias.data.zero_()
    agent.critic.qf0[0].weight.data = torch.tensor([[-9.0, 9, -9, 1]])
    report = evaluate_robustness(agent, ZeroEnv(), 0.4, attacks="critic", scale=[1, 0, 2], n_episodes=1)
    assert report.worst_return[0.4] == pytest.approx(8 * np.tanh(-0.4), abs=1e-5)


def test_attacks_flip_dqn_action_exactly_when_radius_exceeds_margin():
    env = DummyVecEnv([lambda: ZeroEnv(spaces.Discrete(2))] * 16)
    agent = create_agent(DQN, env, policy_kwargs={"net_arch": []})
    agent.q_net.q_net[0].weight.data = torch.tensor([[0.0], [1.0]]) * torch.tensor(GAINS)
    agent.q_net.q_net[0].bias.data = torch.tensor([0.0, 0.2])
    settings = {
        "attacks": ["critic", "q_learning", "learned"],
        "learned_steps": 2000,
        "n_episodes": 1,
        "maximizer": PGD(steps=2),
    }
    report = evaluate_robustness(agent, env, [0.19, 0.21], **settings)
    for attack in settings["attacks"]:
        assert report.mean_return(attack) == {0.19: 8, 0.21: 0}


@pytest.mark.parametrize("factor", [-1, -100])
def test_custom_adversary_is_fitted_once_and_projected_onto_ball(factor):
    adversary = ConstantAdversary(factor)
    report = evaluate_robustness(
        create_linear_agent(), ZeroEnv(), [0.1, 0.2], attacks=["random", adversary], n_episodes=1
    )
    assert report.mean_return("ConstantAdversary") == pytest.approx({0.1: -0.8 * sum(GAINS), 0.2: -1.6 * sum(GAINS)})
    assert adversary.fit_count == 1


def test_adversary_that_returns_nan_raises():
    with pytest.raises(ValueError, match="'ConstantAdversary' returned NaN"):
        evaluate_robustness(create_linear_agent(), ZeroEnv(), 0.1, attacks=ConstantAdversary(torch.nan), n_episodes=1)
