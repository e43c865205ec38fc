"""Compares the agents with reference implementations of the regularizer's formulas."""

from unittest import mock

import pytest
import torch
from gymnasium import spaces
from sb3_contrib import TRPO
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence
from torch.nn.functional import mse_loss

from lightning_adv.rl_ext import SmoothDDPG, SmoothPPO, SmoothSAC, SmoothTD3, SmoothTRPO, jeffreys
from tests.rl_ext.helpers import (
    DISCRETE_ACTIONS,
    SMOOTH_CLASSES,
    STOCK_CLASSES,
    TORQUES,
    VECTOR,
    LinearExtractor,
    RandomEnv,
    create_agent,
    flatten_weights,
)

SHIFT = torch.tensor([0.3, -0.3, 0.3])
FULL_BATCH = {"smooth_fraction": 1.0, "smooth_every": 1}


def fix_perturbation(cls):
    """Return a subclass of `cls` that adds `SHIFT` instead of searching."""
    return type("Shifted", (cls,), {"perturb": lambda self, observations, objective: observations + SHIFT})


def compute_symmetric_kl(p, q):
    if isinstance(p, list):
        return sum(compute_symmetric_kl(*pair) for pair in zip(p, q, strict=True))
    return ((kl_divergence(p, q) + kl_divergence(q, p)) / 2).reshape(p.batch_shape[0], -1).sum(1)


def compute_distribution(policy, observations):
    latent = policy.mlp_extractor.policy_net(observations)
    out = policy.action_net(latent)
    space = policy.action_space
    if policy.use_sde:
        return Normal(out, (latent**2 @ policy.log_std.exp() ** 2 + 1e-6).sqrt())
    if isinstance(space, spaces.Box):
        return Normal(out, policy.log_std.exp())
    if isinstance(space, spaces.MultiDiscrete):
        return [Categorical(logits=part) for part in out.split(space.nvec.tolist(), 1)]
    return Categorical(logits=out) if isinstance(space, spaces.Discrete) else Bernoulli(logits=out)


def compute_penalty(policy, observations):
    return compute_symmetric_kl(
        compute_distribution(policy, observations), compute_distribution(policy, observations + SHIFT)
    ).mean()


def collect_rollout(agent):
    """Scale up the policy's gain, fill its rollout buffer without an update, and return the buffer as one batch."""
    with torch.no_grad():
        agent.policy.action_net.weight.mul_(100)
    _, callback = agent._setup_learn(32)
    agent.collect_rollouts(agent.env, callback, agent.rollout_buffer, 32)
    return next(agent.rollout_buffer.get())


def compute_surrogate(policy, batch):
    actions = batch.actions.flatten() if isinstance(policy.action_space, spaces.Discrete) else batch.actions
    ratio = (policy.get_distribution(batch.observations).log_prob(actions) - batch.old_log_prob).exp()
    return (ratio * (batch.advantages - batch.advantages.mean()) / batch.advantages.std()).mean()


def flatten_gradients(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])


@pytest.mark.parametrize("cls", SMOOTH_CLASSES)
def test_zero_coefficient_reproduces_stock_weights(cls):
    assert torch.equal(
        flatten_weights(create_agent(cls, smooth_coef=0).learn(64)),
        flatten_weights(create_agent(STOCK_CLASSES[cls]).learn(64)),
    )


@pytest.mark.parametrize("cls", SMOOTH_CLASSES)
def test_search_does_not_affect_global_rng_or_batch_norm(cls):
    # At radius 0 all searches run, and the penalty's gradient is 0 only if dropout is disabled in it.
    policy_kwargs = {"features_extractor_class": LinearExtractor, "features_extractor_kwargs": {"stochastic": True}}
    critic = {"smooth_critic_coef": 1.0} if cls in (SmoothDDPG, SmoothTD3, SmoothSAC) else {}
    smooth = create_agent(cls, policy_kwargs=policy_kwargs, smooth_eps=0, **critic).learn(32)
    assert smooth.smooth_searches > 0
    if cls is SmoothTRPO:
        assert smooth.logger.name_to_value["smooth/actor_penalty"] == 0
    else:
        assert torch.equal(
            flatten_weights(smooth),
            flatten_weights(create_agent(STOCK_CLASSES[cls], policy_kwargs=policy_kwargs).learn(32)),
        )


@pytest.mark.parametrize("settings", [{}, {"use_sde": True, "sub_sampling_factor": 2}, {"normalize_advantage": False}])
def test_trpo_update_matches_stock_at_zero_penalty(settings):
    shared = {"features_extractor_class": LinearExtractor}
    smooth = create_agent(SmoothTRPO, policy_kwargs=shared, smooth_eps=0, **settings).learn(64)
    stock = create_agent(TRPO, policy_kwargs=shared, **settings).learn(64)
    torch.testing.assert_close(flatten_weights(smooth), flatten_weights(stock), atol=2e-4, rtol=0)
    for name, value in stock.logger.name_to_value.items():
        assert smooth.logger.name_to_value[name] == pytest.approx(value, rel=1e-2, abs=1e-4)


@pytest.mark.parametrize(
    ("actions", "sde"), [(TORQUES, False), (TORQUES, True), *((a, False) for a in DISCRETE_ACTIONS)]
)
def test_trpo_gradient_is_surrogate_minus_penalty(actions, sde):
    agent = create_agent(fix_perturbation(SmoothTRPO), RandomEnv(VECTOR, actions), smooth_coef=3.0, use_sde=sde)
    batch = collect_rollout(agent)
    objective = compute_surrogate(agent.policy, batch) - 3 * compute_penalty(agent.policy, batch.observations)
    expected = flatten_gradients(torch.autograd.grad(objective, list(agent.policy.parameters()), allow_unused=True))
    with mock.patch.object(agent, "_compute_full_step", wraps=agent._compute_full_step) as spy:
        agent.train()
    torch.testing.assert_close(spy.call_args.args[0], expected, atol=1e-5, rtol=1e-3)


def test_auto_weight_is_gradient_of_logarithm():
    agent = create_agent(fix_perturbation(SmoothTRPO), smooth_strength=2.0, smooth_floor=0.3, smooth_ramp=(0, 0))
    batch = collect_rollout(agent)
    policy = agent.policy
    objective = compute_surrogate(policy, batch) - 2 * (compute_penalty(policy, batch.observations) + 0.3).log()
    expected = flatten_gradients(torch.autograd.grad(objective, list(policy.parameters()), allow_unused=True))
    with mock.patch.object(agent, "_compute_full_step", wraps=agent._compute_full_step) as spy:
        agent.train()
    torch.testing.assert_close(spy.call_args.args[0], expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("cls", SMOOTH_CLASSES)
def test_stopping_before_ramp_warns_and_keeps_stock_weights(cls):
    def continue_until_step_40(variables, _):
        return variables["self"].num_timesteps < 40

    with pytest.warns(UserWarning, match="stopped before 20%"):
        smooth = create_agent(cls, gamma=0.9999).learn(1000, continue_until_step_40)
    assert torch.equal(
        flatten_weights(smooth),
        flatten_weights(create_agent(STOCK_CLASSES[cls], gamma=0.9999).learn(1000, continue_until_step_40)),
    )


def test_auto_weight_follows_ramp():
    agent = create_agent(SmoothTRPO, smooth_strength=2.0, smooth_floor=1, smooth_ramp=(0.25, 0.75))
    weights = {}
    agent.learn(320, lambda *_: weights.update({agent._n_updates: agent.smooth_weight(1.0, None)}) or True)
    assert list(weights.values()) == pytest.approx([0, 0, 0, 0.1, 0.3, 0.5, 0.7, 0.9, 1, 1])


def test_trpo_line_search_includes_penalty():
    agent = create_agent(fix_perturbation(SmoothTRPO), smooth_coef=1000.0)
    collect_rollout(agent)
    # These advantages oppose the direction that lowers the penalty, so the surrogate alone would reject every step.
    trial = create_agent(fix_perturbation(SmoothTRPO), smooth_coef=1000.0)
    collect_rollout(trial)
    trial.train()
    buffer = agent.rollout_buffer
    new_log_prob = trial.policy.get_distribution(torch.tensor(buffer.observations)).log_prob(
        torch.tensor(buffer.actions)
    )
    buffer.advantages = buffer.log_probs - new_log_prob.detach().numpy()[:, None]
    batch = next(buffer.get())
    before = compute_surrogate(agent.policy, batch).item(), compute_penalty(agent.policy, batch.observations).item()
    old = compute_distribution(agent.policy, batch.observations)
    agent.train()
    after = compute_surrogate(agent.policy, batch).item(), compute_penalty(agent.policy, batch.observations).item()
    assert after[0] < before[0]
    assert after[0] - 1000 * after[1] > before[0] - 1000 * before[1]
    assert agent.logger.name_to_value["train/policy_objective"] == pytest.approx(after[0] - 1000 * after[1], rel=1e-3)
    assert kl_divergence(compute_distribution(agent.policy, batch.observations), old).mean() < agent.target_kl


def test_ppo_clips_sum_of_loss_and_penalty_gradients():
    agent = create_agent(fix_perturbation(SmoothPPO), smooth_coef=3.0, n_epochs=1, batch_size=32)
    batch = collect_rollout(agent)
    policy = agent.policy
    value_loss = mse_loss(policy.predict_values(batch.observations).flatten(), batch.returns)
    loss = -compute_surrogate(policy, batch) + 0.5 * value_loss + 3 * compute_penalty(policy, batch.observations)
    expected = flatten_gradients(torch.autograd.grad(loss, list(policy.parameters())))
    assert expected.norm() > agent.max_grad_norm
    agent.train()
    actual = flatten_gradients(parameter.grad for parameter in policy.parameters())
    torch.testing.assert_close(actual, expected * agent.max_grad_norm / expected.norm(), atol=1e-6, rtol=1e-3)


def run_update(cls, shared, **settings):
    """Update at learning rate 0 on a fixed batch. Return the agent, the batch and each optimizer's latest gradient."""
    policy_kwargs = {"features_extractor_class": LinearExtractor, "share_features_extractor": shared}
    agent = create_agent(cls, policy_kwargs=policy_kwargs, learning_rate=0.0, **settings).learn(24)
    agent.policy_delay = 1
    batch = agent.replay_buffer.sample(16)
    gradients = {}
    agent.replay_buffer.sample = lambda *_, **__: batch
    for name in ("actor", "critic"):
        parameters = list(getattr(agent, name).parameters())

        def record_gradient(*_, name=name, parameters=parameters):
            gradients[name] = flatten_gradients(torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)

        getattr(agent, name).optimizer.register_step_post_hook(record_gradient)
    agent.train(1, 16)
    return agent, batch, gradients


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("cls", [SmoothDDPG, SmoothTD3, SmoothSAC])
def test_off_policy_gradients_are_stock_plus_penalty(cls, shared):
    *_, stock = run_update(STOCK_CLASSES[cls], shared)
    agent, batch, smooth = run_update(
        fix_perturbation(cls), shared, smooth_coef=3.0, smooth_critic_coef=5.0, **FULL_BATCH
    )
    actor = agent.actor
    critic = agent.critic
    observations = batch.observations

    def compute_gaussian(observations):
        latent = actor.latent_pi(actor.features_extractor(observations))
        return Normal(actor.mu(latent), actor.log_std(latent).exp())

    def compute_q(observations):
        features = critic.features_extractor(observations)
        inputs = torch.cat([features.detach() if shared else features, batch.actions], 1)
        return torch.cat([network(inputs) for network in critic.q_networks], 1)

    if cls is SmoothSAC:
        distance = compute_symmetric_kl(compute_gaussian(observations), compute_gaussian(observations + SHIFT))
    else:
        distance = ((actor(observations) - actor(observations + SHIFT)) ** 2).sum(1)
    penalties = {
        "actor": 3 * distance.mean(),
        "critic": 5 * ((compute_q(observations) - compute_q(observations + SHIFT)) ** 2).sum(1).mean(),
    }
    for name, penalty in penalties.items():
        extra = flatten_gradients(
            torch.autograd.grad(penalty, list(getattr(agent, name).parameters()), materialize_grads=True)
        )
        assert extra.abs().max() > 1e-3
        torch.testing.assert_close(smooth[name], stock[name] + extra, atol=1e-5, rtol=1e-4)


def test_smooth_every_multiplies_weight():
    *_, stock = run_update(STOCK_CLASSES[SmoothDDPG], False)
    *_, every_step = run_update(fix_perturbation(SmoothDDPG), False, smooth_coef=1.0, smooth_every=1)
    agent, _, every_third = run_update(fix_perturbation(SmoothDDPG), False, smooth_coef=1.0, smooth_every=3)
    torch.testing.assert_close(every_third["actor"] - stock["actor"], 3 * (every_step["actor"] - stock["actor"]))
    for _ in range(2):
        agent.train(1, 16)
        torch.testing.assert_close(every_third["actor"], stock["actor"])
    agent.train(1, 16)
    torch.testing.assert_close(every_third["actor"] - stock["actor"], 3 * (every_step["actor"] - stock["actor"]))


def test_search_finds_worst_corner_of_linear_actor():
    linear = {"net_arch": []}
    agent = create_agent(
        SmoothTRPO, RandomEnv(VECTOR, spaces.Box(-1, 1, (1,))), policy_kwargs=linear, smooth_eps=[0.1, 0.2, 0]
    )
    agent.policy.action_net.weight.data = torch.tensor([[2.0, -1.0, 5.0]])
    # With a standard deviation of 1 the divergence is half the squared shift of the mean.
    assert agent.actor_penalty(torch.randn(64, 3)).value.item() == pytest.approx((2 * 0.1 + 0.2) ** 2 / 2, rel=1e-4)


def test_auto_weight_is_proportional_to_q_scale():
    actual = []
    for factor in (1, 50):
        agent = create_agent(SmoothDDPG, smooth_ramp=(0, 0))
        agent.critic.qf0[-1].weight.data *= factor
        actual.append(agent.smooth_weight(0.1, torch.ones(4, 3)))
    assert 0 < actual[1] == pytest.approx(50 * actual[0], rel=1e-4)


def test_jeffreys_is_accurate_in_float32():
    near = Normal(torch.zeros(1, 1), 1.0), Normal(torch.full((1, 1), 1e-4), 1.0)
    assert jeffreys(*near).item() == pytest.approx(0.5e-8, rel=1e-4)
    far = Categorical(logits=torch.tensor([[0.0, -200.0]])), Categorical(logits=torch.tensor([[-200.0, 0.0]]))
    assert jeffreys(*far).item() == pytest.approx(200)
