import random
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, TRPO
from stable_baselines3 import DDPG, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor

from lightning_adv.rl_ext import (
    Adversary,
    RandomAdversary,
    RobustnessCallback,
    SmoothDDPG,
    SmoothTRPO,
    evaluate_robustness,
    with_statistics,
)
from tests.rl_ext.helpers import (
    DISCRETE_ACTIONS,
    IMAGE,
    MIXED,
    SHORT_EVALUATION,
    VECTOR,
    RandomEnv,
    ZeroEnv,
    create_agent,
    create_linear_agent,
    create_normalized_env,
    create_offset_env,
    flatten_weights,
    shorten_sarsa_fit,
)


@pytest.fixture(autouse=True)
def _shorten_sarsa_fit(monkeypatch):
    shorten_sarsa_fit(monkeypatch)


class RadiusRecorder(Adversary):
    def perturb(self, observations, eps):
        self.eps = eps
        return observations


def test_clean_return_matches_sb3_with_frozen_statistics_and_raw_rewards():
    env = create_normalized_env()
    agent = create_agent(TRPO, env).learn(32)
    count = env.obs_rms.count
    report = evaluate_robustness(agent, env, 0, n_episodes=3, seed=5)
    assert (env.obs_rms.count, env.training, env.norm_reward) == (count, True, True)
    reference = with_statistics(agent, VecMonitor(create_offset_env()))
    reference.seed(5)
    expected, _ = evaluate_policy(agent, reference, 3)
    assert report.clean_return == report.worst_return[0] == pytest.approx(expected, abs=1e-6)
    assert agent.learn(32, reset_num_timesteps=False).num_timesteps == 64


def test_returns_and_episode_ends_come_from_monitor():
    class ClippedLifeWrapper(gym.Wrapper):
        """Clips rewards, and reports termination after half of each episode without resetting it."""

        def reset(self, **kwargs):
            if kwargs.get("seed") is None and self.unwrapped.episode_steps == 4:
                return self.observation_space.sample(), {}
            return super().reset(**kwargs)

        def step(self, action):
            observation, reward, _, truncated, info = super().step(action)
            return observation, np.sign(reward), self.unwrapped.episode_steps == 4, truncated, info

    agent = create_linear_agent()
    agent.policy.action_net.bias.data.fill_(0.25)
    report = evaluate_robustness(agent, ClippedLifeWrapper(Monitor(ZeroEnv())), 0, n_episodes=2)
    assert [(episode.reward, episode.length) for episode in report.episodes] == [(2.0, 8)] * 2


def test_success_rate_comes_from_final_info():
    class SuccessEnv(ZeroEnv):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"is_success": action[0] > -0.15}

    report = evaluate_robustness(create_linear_agent(), SuccessEnv(), [0.1, 0.2], attacks="critic", n_episodes=2)
    assert report.compute_success_rate() == report.compute_success_rate("critic", 0.1) == 1
    assert report.metrics()["worst_success_rate_0.2"] == 0
    assert "clean success rate 100%" in str(report)


def test_action_change_is_mean_difference_of_scaled_actions():
    class AlternatingEnv(ZeroEnv):
        def step(self, action):
            observation, *rest = super().step(action)
            return observation + self.episode_steps % 2 * np.float32([1, 0, 0]), *rest

    report = evaluate_robustness(create_linear_agent(), AlternatingEnv(), 0, n_episodes=2)
    assert report.action_change() == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("cls", "env_spaces"),
    [(SAC, (MIXED,)), (SmoothTRPO, (IMAGE, DISCRETE_ACTIONS[1])), (SmoothTRPO, (VECTOR, DISCRETE_ACTIONS[2]))],
)
def test_evaluation_is_reproducible_and_has_no_side_effects(cls, env_spaces):
    def get_global_state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            random.getstate(),
        )

    agent = create_agent(cls, RandomEnv(*env_spaces))
    weights = flatten_weights(agent)
    reports = []
    for _ in range(2):
        torch.rand(1)
        np.random.rand()
        global_state = get_global_state()
        reports.append(evaluate_robustness(agent, RandomEnv(*env_spaces), 0.3, **SHORT_EVALUATION))
        assert get_global_state() == global_state
    assert reports[0] == reports[1]
    assert torch.equal(flatten_weights(agent), weights)
    assert all(parameter.grad is None for parameter in agent.policy.parameters())


@pytest.mark.parametrize("frame_count", [1, 2])
def test_raw_units_divides_radius_by_agent_std(frame_count):
    normalized_env = create_normalized_env()
    env = VecFrameStack(normalized_env, frame_count)
    agent = create_agent(PPO, env).learn(32)
    recorder = RadiusRecorder()
    evaluate_robustness(agent, env, 0.5, attacks=recorder, n_episodes=1, scale=2, raw_units=True)
    np.testing.assert_allclose(recorder.eps[0], np.tile(normalized_env.obs_rms.var**-0.5, frame_count), rtol=1e-5)


@pytest.mark.parametrize(("scale", "perturbs_goal"), [(1, False), ({"desired_goal": 1, "observation": 1}, True)])
def test_her_goal_is_attacked_only_on_request(scale, perturbs_goal):
    env = BitFlippingEnv(4, continuous=True, image_obs_space=True)
    agent = create_agent(SAC, env, replay_buffer_class=HerReplayBuffer)
    recorder = RadiusRecorder()
    report = evaluate_robustness(agent, env, 0.1, attacks=recorder, n_episodes=1, scale=scale)
    assert recorder.eps["observation"].all()
    assert recorder.eps["desired_goal"].any() == perturbs_goal
    assert report.compute_success_rate() is not None


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("cls", [TRPO, DDPG, SmoothTRPO, SmoothDDPG])
def test_missing_or_untrained_statistics_raise_before_first_step(cls, reloaded):
    env = create_normalized_env()
    agent = create_agent(cls, env).learn(32)
    if reloaded:
        agent.save("agent")
        agent = cls.load("agent")
    for invalid_env in (create_normalized_env(), create_offset_env(), create_normalized_env(norm_obs=False)):
        with pytest.raises(ValueError, match="statistics"):
            evaluate_robustness(agent, invalid_env, 0.1)
        assert invalid_env.get_attr("total_steps") == [0]
    assert evaluate_robustness(agent, env, 0, n_episodes=1).settings["normalised"]


def test_statistics_for_unnormalized_agent_raise():
    env = create_normalized_env()
    create_agent(TRPO, env).learn(32)
    with pytest.raises(ValueError, match="runs without VecNormalize"):
        evaluate_robustness(create_agent(TRPO, create_offset_env()).learn(32), env)


def test_loaded_stock_agent_with_reward_normalization_is_evaluated_on_raw_observations():
    env = create_normalized_env(norm_obs=False)
    create_agent(PPO, env).learn(32).save("agent")
    expected = evaluate_robustness(PPO.load("agent"), env, 0, n_episodes=1)
    with mock.patch("lightning_adv.rl_ext.normalization.logger") as logger:
        assert evaluate_robustness(PPO.load("agent"), create_offset_env(), 0, n_episodes=1) == expected
    assert "only for norm_obs=False" in logger.warning.call_args.args[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eps": [0.1, -0.1]}, "at least 0"),
        ({"eps": []}, "at least one radius"),
        ({"eps": 1e300}, "eps .* must be finite in float32"),
        ({"attacks": ["mad"]}, "attacks must be names among"),
        ({"attacks": RandomAdversary}, "Adversary instances"),
        ({"attacks": []}, "non-empty"),
        ({"attacks": ["random", RandomAdversary()]}, "distinct names"),
        ({"scale": [1, 1]}, "does not broadcast"),
        ({"n_episodes": 0}, "n_episodes"),
        ({"learned_steps": 0}, "learned_steps"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate_robustness(create_linear_agent(), ZeroEnv(), **arguments)


def test_unsupported_agent_raises():
    with pytest.raises(TypeError, match="ARSPolicy is not supported"):
        evaluate_robustness(create_agent(ARS), RandomEnv())


@pytest.mark.parametrize("create_env", [create_offset_env, create_normalized_env])
def test_callback_updates_statistics_and_does_not_affect_training(create_env):
    settings = SHORT_EVALUATION | {"attacks": ["critic", "learned"]}
    callback = RobustnessCallback(create_env(), 0.1, every=32, **settings)
    agent = create_agent(SmoothTRPO, create_normalized_env()).learn(64, callback=callback)
    assert [timestep for timestep, _ in callback.reports] == [32, 64]
    expected = evaluate_robustness(agent, with_statistics(agent, create_offset_env()), 0.1, **settings)
    assert callback.reports[-1][1] == expected
    reference = create_agent(SmoothTRPO, create_normalized_env()).learn(64)
    assert torch.equal(flatten_weights(agent), flatten_weights(reference))


def test_callback_rejects_training_env():
    env = RandomEnv()
    with pytest.raises(ValueError, match="another environment"):
        create_agent(PPO, env).learn(32, callback=RobustnessCallback(env))
    assert env.total_steps == 0
