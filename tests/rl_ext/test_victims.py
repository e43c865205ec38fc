"""Evaluation of Q-learning, recurrent and maskable agents."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from lightning_adv.rl_ext import evaluate_robustness
from tests.rl_ext.helpers import (
    DISCRETE_ACTIONS,
    SHORT_EVALUATION,
    TORQUES,
    VECTOR,
    RandomEnv,
    create_agent,
    shorten_sarsa_fit,
)


@pytest.fixture(autouse=True)
def _shorten_sarsa_fit(monkeypatch):
    shorten_sarsa_fit(monkeypatch)


class MaskedEnv(RandomEnv):
    """Masks one choice of each action dimension, a different one at each step, and asserts that it is not taken."""

    def get_choice_counts(self):
        space = self.action_space
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", [2, 2]))

    def action_masks(self):
        return np.concatenate([np.arange(count) != self.episode_steps % count for count in self.get_choice_counts()])

    def step(self, action):
        assert (np.ravel(action) != self.episode_steps % self.get_choice_counts()).all()
        return super().step(action)


@pytest.mark.parametrize(
    ("cls", "action_space", "policy_kwargs"),
    [
        (DQN, DISCRETE_ACTIONS[0], {}),
        (QRDQN, DISCRETE_ACTIONS[0], {"n_quantiles": 4}),
        (RecurrentPPO, TORQUES, {"lstm_hidden_size": 4}),
        (RecurrentPPO, TORQUES, {"lstm_hidden_size": 4, "shared_lstm": True, "enable_critic_lstm": False}),
        (RecurrentPPO, DISCRETE_ACTIONS[1], {"lstm_hidden_size": 4, "n_lstm_layers": 2}),
    ],
)
def test_clean_returns_match_sb3_and_all_attacks_run(cls, action_space, policy_kwargs):
    env = VecMonitor(DummyVecEnv([lambda: RandomEnv(VECTOR, action_space)] * 2))
    agent = create_agent(cls, env, "MlpLstmPolicy" if cls is RecurrentPPO else None, policy_kwargs)
    for parameter in agent.policy.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    env.seed(0)
    expected, _ = evaluate_policy(agent, env, 4, return_episode_rewards=True)
    report = evaluate_robustness(agent, env, 2.0, **SHORT_EVALUATION | {"n_episodes": 4})
    assert [episode.reward for episode in report.episodes if episode.attack == "clean"] == pytest.approx(expected)
    for attack in report.settings["attacks"]:
        assert [episode.reward for episode in report.episodes if episode.attack == attack] != pytest.approx(expected)


@pytest.mark.parametrize("action_space", DISCRETE_ACTIONS)
def test_no_attack_or_exploration_takes_masked_action(action_space):
    env = DummyVecEnv([lambda: MaskedEnv(VECTOR, action_space)] * 2)
    report = evaluate_robustness(create_agent(MaskablePPO, env), env, 1.0, **SHORT_EVALUATION | {"sarsa_steps": 100})
    assert [episode.length for episode in report.episodes] == [8] * 7


def test_maskable_agent_rejects_env_without_masks():
    agent = create_agent(MaskablePPO, MaskedEnv(VECTOR, DISCRETE_ACTIONS[0]))
    with pytest.raises(ValueError, match="action_masks"):
        evaluate_robustness(agent, RandomEnv(VECTOR, DISCRETE_ACTIONS[0]))
