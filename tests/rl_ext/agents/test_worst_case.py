"""Worst-case updates, against the closed form for an actor and a critic that are linear."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import TQC
from stable_baselines3 import DDPG
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.nn.functional import mse_loss

from lightning_adv.rl_ext import SmoothDDPG, SmoothOffPolicyMixin, SmoothSAC, SmoothTD3, SmoothTD3Policy
from tests.rl_ext.helpers import GAINS, IMAGE, MIXED, VECTOR, RandomEnv, create_agent, flatten_weights

# Q increases with the action, so the worst perturbation opposes the actor's gains.
WORST_DELTA = -0.1 * torch.tensor(GAINS).sign()


def create_linear_agent(cls, n_envs=1, **settings):
    env = DummyVecEnv([lambda: RandomEnv(VECTOR, spaces.Box(-1, 1, (1,)))] * n_envs)
    defaults = {"smooth_coef": 0, "smooth_eps": 0.1, "smooth_ramp": (0, 0), "worst_case_fraction": 0.5}
    agent = create_agent(cls, env, policy_kwargs={"net_arch": []}, learning_rate=0.0, **defaults | settings)
    for name, parameter in agent.policy.named_parameters():
        if "mu" in name and name.endswith("weight"):
            parameter.data = torch.tensor([GAINS])
        elif "qf" in name and name.endswith("weight"):
            parameter.data = torch.tensor([[-0.9, 0.9, -0.9, 1.0]])
    return agent


def perturb_first_half(observations):
    return observations + WORST_DELTA * (torch.arange(len(observations)) < len(observations) // 2)[:, None]


@pytest.mark.parametrize("cls", [SmoothDDPG, SmoothTD3, SmoothSAC])
def test_actor_receives_worst_case_and_critic_receives_clean_observations(cls, monkeypatch):
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: self.loc)
    agent = create_linear_agent(cls, **({"ent_coef": 0.0} if cls is SmoothSAC else {})).learn(24)
    agent.policy_delay = 1
    agent.target_policy_noise = 0
    batch = agent.replay_buffer.sample(16)
    agent.replay_buffer.sample = lambda *_, **__: batch
    with torch.no_grad():
        next_actions = getattr(agent, "actor_target", agent.actor)(perturb_first_half(batch.next_observations))
        next_q = torch.cat(agent.critic_target(batch.next_observations, next_actions), 1).amin(1, keepdim=True)
    target = batch.rewards + agent.gamma * (1 - batch.dones) * next_q
    critic_loss = sum(mse_loss(q, target) for q in agent.critic(batch.observations, batch.actions))
    q_values = agent.critic(batch.observations, agent.actor(perturb_first_half(batch.observations)))
    actor_loss = -(torch.cat(q_values, 1).amin(1) if cls is SmoothSAC else q_values[0]).mean()
    weight = next(agent.actor.mu.parameters())
    (expected_gradient,) = torch.autograd.grad(actor_loss, weight)
    agent.train(1, 16)
    logged = agent.logger.name_to_value
    assert logged["train/critic_loss"] == pytest.approx(critic_loss.item() / (2 if cls is SmoothSAC else 1), rel=1e-5)
    assert logged["train/actor_loss"] == pytest.approx(actor_loss.item(), abs=1e-6)
    torch.testing.assert_close(weight.grad, expected_gradient)


@pytest.mark.parametrize(("n_envs", "fraction"), [(1, 0.5), (4, 0.5), (4, 0.25)])
def test_rollouts_act_on_worst_case_and_store_clean_observations(n_envs, fraction, monkeypatch):
    monkeypatch.setattr("lightning_adv.rl_ext.agents.worst_case._ROTATION_INTERVAL", 4)
    agent = create_linear_agent(SmoothDDPG, n_envs, worst_case_fraction=fraction, learning_starts=0).learn(17 * n_envs)
    buffer = agent.replay_buffer
    # The first step precedes the first update, which determines the radius.
    observations = torch.tensor(buffer.observations[1:17]).flatten(0, 1)
    actions = torch.tensor(buffer.actions[1:17]).flatten(0, 1)
    is_clean = torch.isclose(actions, agent.actor(observations), atol=1e-5)
    is_attacked = torch.isclose(actions, agent.actor(observations + WORST_DELTA), atol=1e-5)
    assert (is_clean ^ is_attacked).all()
    assert is_attacked.float().mean() == fraction
    np.testing.assert_array_equal(buffer.observations[1:8], buffer.next_observations[:7])


def test_radius_follows_ramp():
    agent = create_linear_agent(SmoothDDPG, smooth_ramp=(0.5, 1))
    agent.learn(40, lambda *_: agent.num_timesteps <= 30)
    torch.testing.assert_close(agent._worst_case.radius, torch.full((1, 3), 0.05))


def test_numeric_smooth_coef_disables_default_worst_case_update():
    def train(**settings):
        return flatten_weights(create_agent(SmoothDDPG, **settings).learn(32))

    assert torch.equal(train(smooth_coef=1.0), train(smooth_coef=1.0, worst_case_fraction=0))
    assert torch.equal(train(), train(worst_case_fraction=0.5))
    assert not torch.equal(train(), train(worst_case_fraction=0))


def test_stock_zip_loaded_with_zero_coefficient_trains_as_stock():
    create_agent(DDPG).learn(24).save("agent")
    expected = flatten_weights(DDPG.load("agent", RandomEnv()).learn(32))
    assert torch.equal(flatten_weights(SmoothDDPG.load("agent", RandomEnv(), smooth_coef=0).learn(32)), expected)


@pytest.mark.parametrize(
    ("cls", "space", "settings"),
    [
        (SmoothTD3, MIXED, {}),
        (SmoothDDPG, IMAGE, {}),
        (SmoothSAC, VECTOR, {"use_sde": True, "n_steps": 2}),
        (type("SmoothTQC", (SmoothOffPolicyMixin, TQC), {}), VECTOR, {}),
    ],
)
def test_worst_case_update_supports_other_spaces_and_algorithms(cls, space, settings):
    agent = create_agent(cls, RandomEnv(space), smooth_coef=0, worst_case_fraction=1, batch_size=3, **settings)
    # 3 updates, and the 2 rollout steps after the first of them.
    assert agent.learn(27).smooth_searches == 5
    assert flatten_weights(agent).isfinite().all()


def test_actor_that_bypasses_extract_features_raises():
    class BypassingPolicy(SmoothTD3Policy):
        def make_actor(self, features_extractor=None):
            actor = super().make_actor(features_extractor)
            actor.forward = actor.mu.forward
            return actor

    with pytest.raises(RuntimeError, match="worst_case_fraction had no effect"):
        create_agent(SmoothDDPG, policy=BypassingPolicy).learn(32)
