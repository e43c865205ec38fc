"""Spaces, radii, ramps, subclassing and invalid settings."""

import gc
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import TQC, TRPO, MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, HerReplayBuffer
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.policies import ActorCriticPolicy

from lightning_adv import FGSM
from lightning_adv.rl_ext import (
    SmoothActorCriticPolicy,
    SmoothAgentMixin,
    SmoothDDPG,
    SmoothOffPolicyMixin,
    SmoothOnPolicyMixin,
    SmoothPPO,
    SmoothSAC,
    SmoothTD3,
    SmoothTRPO,
)
from tests.rl_ext.helpers import (
    DISCRETE_ACTIONS,
    IMAGE,
    MIXED,
    SMOOTH_CLASSES,
    STOCK_CLASSES,
    VECTOR,
    LinearExtractor,
    RandomEnv,
    create_agent,
    create_normalized_env,
    flatten_weights,
)


def compute_perturbation(agent, observations):
    """Return the perturbation that maximizes the sum of all continuous values."""
    if not isinstance(observations, dict):
        return agent.perturb(observations, lambda observations: observations.flatten(1).sum(1)) - observations
    perturbed = agent.perturb(
        observations, lambda observations: observations["position"].sum(1) + observations["camera"].sum((1, 2, 3))
    )
    return {key: perturbed[key] - observations[key] for key in perturbed}


@pytest.mark.parametrize("cls", SMOOTH_CLASSES)
def test_training_lowers_penalty(cls):
    observations = torch.rand(256, 3) * 2 - 1
    penalties = []
    for weight in (0, 300):
        agent = create_agent(cls, smooth_eps=0.3, smooth_coef=weight, learning_rate=0.005).learn(96)
        penalties.append(agent.actor_penalty(observations).value.item())
    assert penalties[1] < penalties[0] / 2


@pytest.mark.parametrize(
    ("cls", "env", "settings"),
    [
        (SmoothTRPO, RandomEnv(MIXED), {"sub_sampling_factor": 2}),
        (SmoothTRPO, RandomEnv(IMAGE, DISCRETE_ACTIONS[0]), {}),
        (SmoothPPO, RandomEnv(MIXED, DISCRETE_ACTIONS[1]), {"n_epochs": 1}),
        (SmoothPPO, RandomEnv(VECTOR, DISCRETE_ACTIONS[2]), {}),
        (SmoothPPO, RandomEnv(), {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (SmoothDDPG, RandomEnv(IMAGE), {"smooth_critic_coef": 1.0, "learning_starts": 30}),
        (SmoothTD3, RandomEnv(MIXED), {"smooth_critic_coef": 1.0, "learning_starts": 30}),
        (SmoothSAC, RandomEnv(), {"use_sde": True}),
        (SmoothDDPG, create_normalized_env(), {}),
        (
            SmoothSAC,
            BitFlippingEnv(4, continuous=True, image_obs_space=True),
            {"replay_buffer_class": HerReplayBuffer, "learning_starts": 30},
        ),
    ],
)
def test_defaults_penalize_every_space_type(cls, env, settings):
    agent = create_agent(cls, env, **settings).learn(32, log_interval=None)
    assert agent.logger.name_to_value["smooth/actor_penalty"] > 0
    assert agent.logger.name_to_value["smooth/actor_weight"] > 0
    assert flatten_weights(agent).isfinite().all()


def test_dict_perturbs_only_continuous_parts_and_clips_pixels():
    agent = create_agent(SmoothPPO, RandomEnv(MIXED), smooth_eps={"position": [0.1, 0, 0.2], "camera": "8/255"})
    batch = agent.policy.obs_to_tensor(agent.env.reset())[0]
    delta = compute_perturbation(agent, batch)
    torch.testing.assert_close(delta["position"], torch.tensor([[0.1, 0, 0.2]]))
    torch.testing.assert_close(delta["camera"], (255.0 - batch["camera"]).clamp_max(8))
    assert not delta["gear"].any()
    assert not delta["count"].any()


def test_auto_radius_is_in_standard_deviations_with_and_without_vec_normalize():
    observations = torch.randn(4096, 3) * torch.tensor([0.01, 1.0, 100.0])
    torch.testing.assert_close(
        compute_perturbation(create_agent(SmoothTRPO), observations)[0], 0.2 * observations.std(0), rtol=1e-2, atol=0
    )
    torch.testing.assert_close(
        compute_perturbation(create_agent(SmoothTRPO, create_normalized_env()), observations)[0],
        torch.full((3,), 0.2),
        rtol=1e-3,
        atol=0,
    )


def test_schedules_follow_progress():
    recorded = []

    class RecordingTRPO(SmoothTRPO):
        def perturb(self, observations, objective):
            perturbed = super().perturb(observations, objective)
            recorded.append([(perturbed - observations).abs().max().item(), self.smooth_weight(0, observations)])
            return perturbed

    create_agent(
        RecordingTRPO, smooth_eps=lambda remaining: 1 - remaining, smooth_coef=lambda remaining: 1 + remaining
    ).learn(80)
    np.testing.assert_allclose(recorded, [[0.4, 1.6], [0.8, 1.2], [1, 1]], rtol=1e-5)


def test_critic_search_differentiates_shared_extractor():
    policy_kwargs = {"features_extractor_class": LinearExtractor, "share_features_extractor": True}
    agent = create_agent(SmoothDDPG, policy_kwargs=policy_kwargs, smooth_eps=0.1, smooth_fraction=1)
    observations = torch.randn(32, 3)
    delta = agent.critic_penalty(observations, torch.zeros(32, 2)).perturbed - observations
    torch.testing.assert_close(delta.abs(), torch.full((32, 3), 0.1))


def test_overridden_divergence_is_used_in_training():
    class ZeroDivergencePolicy(SmoothActorCriticPolicy):
        def divergence(self, clean, perturbed):
            return 0 * super().divergence(clean, perturbed)

    stock = flatten_weights(create_agent(PPO).learn(32))
    assert torch.equal(
        flatten_weights(create_agent(SmoothPPO, policy=ZeroDivergencePolicy, smooth_coef=100).learn(32)), stock
    )
    assert not torch.equal(flatten_weights(create_agent(SmoothPPO, smooth_coef=100).learn(32)), stock)


def test_policy_without_mixin_is_regularized():
    class Custom(ActorCriticPolicy):
        pass

    assert torch.equal(
        flatten_weights(create_agent(SmoothPPO, policy=Custom).learn(32)),
        flatten_weights(create_agent(SmoothPPO).learn(32)),
    )


@pytest.mark.parametrize(
    ("mixin", "stock", "settings"),
    [(SmoothOnPolicyMixin, A2C, {}), (SmoothOffPolicyMixin, TQC, {"learning_starts": 24, "buffer_size": 99})],
)
def test_mixins_apply_to_other_algorithms(mixin, stock, settings):
    cls = type("Custom", (mixin, stock), {})
    expected = flatten_weights(create_agent(stock, **settings).learn(30))
    assert torch.equal(flatten_weights(create_agent(cls, smooth_coef=0, **settings).learn(30)), expected)
    assert not torch.equal(flatten_weights(create_agent(cls, **settings).learn(30)), expected)


@pytest.mark.parametrize("bases", [(SmoothAgentMixin, A2C), (A2C, SmoothOnPolicyMixin)])
def test_base_order_that_ignores_penalty_raises(bases):
    with pytest.raises(TypeError, match="ignores the penalty"):
        type("Custom", bases, {})


def test_mixin_without_recorded_batch_raises():
    with pytest.raises(RuntimeError, match="no batch to penalize"):
        create_agent(type("Custom", (SmoothOnPolicyMixin, TRPO), {})).learn(32)


@pytest.mark.parametrize("cls", SMOOTH_CLASSES)
def test_stock_agent_rejects_smooth_policy(cls):
    agent = create_agent(STOCK_CLASSES[cls], policy=cls.policy_aliases["MlpPolicy"])
    before = flatten_weights(agent)
    with pytest.raises(TypeError, match="ignores its smoothness penalty"):
        agent.learn(32)
    assert torch.equal(flatten_weights(agent), before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"smooth_eps": -0.1}, "smooth_eps must be finite and at least 0"),
        ({"smooth_eps": [0.1, float("nan"), 0.1]}, "smooth_eps must be finite"),
        ({"smooth_eps": [0.1, 0.1]}, r"shape \(2,\).*shape \(3,\)"),
        ({"smooth_eps": {"position": 0.1}}, "not a Dict"),
        ({"smooth_eps": {"gear": 0.1}, "env": RandomEnv(MIXED)}, "continuous keys are"),
        ({"smooth_eps": lambda remaining: remaining - 0.1}, "smooth_eps must be finite and at least 0"),
        ({"smooth_coef": -1}, "smooth_coef must be finite and at least 0"),
        ({"smooth_coef": "automatic"}, "smooth_coef must be a number"),
        ({"smooth_critic_coef": lambda remaining: -remaining}, "smooth_critic_coef must be"),
        ({"smooth_strength": -1}, "smooth_strength"),
        ({"smooth_floor": 0}, "smooth_floor must be above 0"),
        ({"smooth_ramp": 0.5}, "smooth_ramp must be .* two ascending fractions"),
        ({"smooth_ramp": (0.5, 0.2)}, "smooth_ramp must be .* two ascending fractions"),
        ({"smooth_fraction": 0}, "smooth_fraction"),
        ({"smooth_eps": 1e300}, "smooth_eps must be finite in float32"),
        ({"smooth_eps": "lin_x"}, "smooth_eps must be a number"),
        ({"worst_case_fraction": 1.5}, "worst_case_fraction must be at most 1"),
        ({"worst_case_fraction": -0.5}, "worst_case_fraction must be finite"),
        ({"smooth_every": 0}, "smooth_every"),
        ({"smooth_attack": FGSM()}, "random_start=True"),
        ({"env": RandomEnv(spaces.Discrete(4))}, "nothing continuous"),
        ({"env": RandomEnv(spaces.Box(0, 9, (2,), np.int64))}, "nothing continuous"),
    ],
)
def test_invalid_setting_raises_at_construction(settings, message):
    with pytest.raises(ValueError, match=message):
        create_agent(SmoothDDPG, **settings)


def test_unsupported_distribution_raises_at_construction():
    class LaplaceDistribution(DiagGaussianDistribution):
        def proba_distribution(self, mean_actions, log_std):
            self.distribution = torch.distributions.Laplace(mean_actions, log_std.exp())
            return self

    class Custom(ActorCriticPolicy):
        def _build(self, lr_schedule):
            self.action_dist = LaplaceDistribution(2)
            super()._build(lr_schedule)

    with pytest.raises(TypeError, match="Laplace is not supported"):
        create_agent(SmoothPPO, policy=Custom)


@pytest.mark.parametrize(
    "corrupt",
    [lambda d: d * float("nan"), lambda d: d + float("inf"), lambda d: (0 * d).sqrt()],
    ids=["nan", "inf", "gradient"],
)
@pytest.mark.parametrize("cls", [SmoothTRPO, SmoothPPO, SmoothDDPG])
def test_non_finite_penalty_is_skipped(cls, corrupt):
    class NonFinitePolicy(cls.policy_aliases["MlpPolicy"]):
        def divergence(self, clean, perturbed):
            return corrupt(super().divergence(clean, perturbed))

    with pytest.warns(RuntimeWarning, match="not finite"):
        agent = create_agent(cls, policy=NonFinitePolicy, smooth_coef=1.0).learn(32)
    assert agent.smooth_skipped > 0
    torch.testing.assert_close(
        flatten_weights(agent), flatten_weights(create_agent(STOCK_CLASSES[cls]).learn(32)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("cls", [SmoothTRPO, SmoothDDPG])
def test_training_does_not_leak_tensors(cls):
    agent = create_agent(cls)
    counts = []
    for _ in range(2):
        agent.learn(64, reset_num_timesteps=False)
        gc.collect()
        counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
    assert counts[1] <= counts[0]


def test_policy_kwargs_argument_is_not_modified():
    policy_kwargs = {"net_arch": [8]}
    SmoothDDPG("MlpPolicy", RandomEnv(), buffer_size=10, policy_kwargs=policy_kwargs)
    assert policy_kwargs == {"net_arch": [8]}


def test_policy_instance_raises():
    with pytest.raises(TypeError, match="policy class, not a ActorCriticPolicy instance"):
        SmoothPPO(create_agent(PPO).policy, RandomEnv())


@pytest.mark.parametrize("bases", [(SmoothOffPolicyMixin, DQN), (SmoothOnPolicyMixin, MaskablePPO)])
def test_evaluation_only_algorithm_raises_at_construction(bases):
    with pytest.raises(TypeError, match="can only be evaluated"):
        create_agent(type("Custom", bases, {}), RandomEnv(VECTOR, DISCRETE_ACTIONS[0]))


def record_ramp(agent, total_timesteps, **kwargs):
    """Return the ramp factor at each rollout step, read from the public weight."""
    factors = []

    def record_factor(*_):
        factors.append(agent.smooth_weight(0.0, None) * agent.smooth_floor / agent.smooth_strength)
        return True

    with mock.patch.object(agent, "_compute_objective_scale", return_value=1.0):
        agent.learn(total_timesteps, record_factor, **kwargs)
    return factors


@pytest.mark.parametrize(("gamma", "start", "end"), [(0.5, 20, 50), (0.75, 40, 100), (0.99, 64, 160), (1.0, 64, 160)])
def test_auto_ramp_spans_10_to_25_horizons_and_ends_by_half_of_training(gamma, start, end):
    agent = create_agent(SmoothPPO, gamma=gamma)
    with mock.patch.object(agent, "train"):
        factors = record_ramp(agent, 320)
    assert factors[::32] == pytest.approx(np.interp(np.arange(0, 320, 32), [start, end], [0, 1]))


@pytest.mark.parametrize("reset_num_timesteps", [False, True])
@pytest.mark.parametrize("cls", [SmoothPPO, SmoothDDPG])
def test_ramp_stays_complete_in_later_learn_calls(cls, reset_num_timesteps):
    agent = create_agent(cls, smooth_ramp=(0.8, 0.9)).learn(32)
    agent.save("agent")
    for continued in (agent, cls.load("agent", env=RandomEnv())):
        assert record_ramp(continued, 40, reset_num_timesteps=reset_num_timesteps) == pytest.approx(
            [1] * (64 if cls is SmoothPPO else 40)
        )


def test_interrupted_ramp_continues_from_value_reached():
    agent = create_agent(SmoothPPO, smooth_ramp=(0, 1))
    agent.learn(128, lambda *_: agent.num_timesteps <= 64)
    assert record_ramp(agent, 128)[32::32] == pytest.approx([0.5, 0.5, 0.75])


def test_loaded_stock_agent_starts_ramp_at_zero():
    create_agent(PPO).learn(32).save("agent")
    agent = SmoothPPO.load("agent", env=RandomEnv(), smooth_ramp=(0, 1))
    assert record_ramp(agent, 128)[32::32] == pytest.approx([0.25, 0.5, 0.75])


@pytest.mark.parametrize(
    ("settings", "perturbs_goal"),
    [
        ({}, False),
        ({"smooth_eps": 0.1}, False),
        ({"smooth_perturb_goal": True}, True),
        ({"smooth_eps": {"desired_goal": 0.1, "observation": 0.1}}, True),
    ],
)
def test_her_goal_is_perturbed_only_on_request(settings, perturbs_goal):
    env = BitFlippingEnv(4, continuous=True, image_obs_space=True)
    agent = create_agent(SmoothSAC, env, replay_buffer_class=HerReplayBuffer, **settings)
    batch = {key: 100 * torch.rand(4, *space.shape) for key, space in agent.observation_space.items()}
    perturbed = agent.perturb(batch, lambda parts: sum(part.flatten(1).sum(1) for part in parts.values()))
    assert (perturbed["observation"] > batch["observation"]).all()
    assert torch.equal(perturbed["desired_goal"], batch["desired_goal"]) != perturbs_goal
