"""The Robust Sarsa attack of Zhang et al. (2020): it minimizes a smooth Q function fitted to the frozen policy."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

from lightning_adv.attacks import PGD
from lightning_adv.rl_ext.actions import encode_actions
from lightning_adv.rl_ext.adversaries.base import Adversary
from lightning_adv.rl_ext.observations import Observations
from lightning_adv.threats import Linf
from lightning_adv.utils.rng import create_keyed_generator
from lightning_adv.utils.validation import validate_int

DEFAULT_SARSA_STEPS = 20_000

_EPOCH_COUNT = 20
_UPDATES_PER_EPOCH = 50
_BATCH_SIZE = 256
_TRACE_DECAY = 0.8
_SMOOTHNESS_WEIGHT = 0.1
_ACTION_THREAT = Linf(0.1, bounds=None)
_ACTION_ATTACK = PGD(steps=1, relative_step_size=2.0, keep_best=False)
_MAX_GAMMA = 0.99
"""With a larger discount, one action's effect on the value is too small to be estimated from a short sample."""


class Transitions(NamedTuple):
    """Consecutive environment steps. Each tensor has the leading dimensions (step_count, n_envs)."""

    features: Tensor
    actions: Tensor
    rewards: Tensor
    dones: Tensor
    timeouts: Tensor


class SarsaAdversary(Adversary):
    """Minimizes a new Q function of the resulting action, fitted by Sarsa(lambda) with a smoothness penalty.

    Args:
        steps: The number of environment steps that Q is fitted on.
    """

    name = "sarsa"

    def __init__(self, steps: int = DEFAULT_SARSA_STEPS) -> None:
        self.steps = validate_int(steps, "sarsa_steps", 1)

    def fit(self, agent: BaseAlgorithm, env: VecEnv) -> None:
        generator = create_keyed_generator(agent.device, "sarsa", self.context.seed)
        transitions = self._collect_transitions(max(2, math.ceil(self.steps / env.num_envs)))
        self._critic = SarsaCritic(transitions, generator)
        with torch.enable_grad():
            self._critic.fit(transitions, min(agent.gamma, _MAX_GAMMA), generator)  # type: ignore[attr-defined]

    def perturb(self, observations: Observations, eps: Observations) -> Observations:
        victim = self.context.victim
        features = victim.extract_features(observations)
        return self.maximize(
            lambda perturbed: -self._critic(features, victim.compute_action(perturbed)), observations, eps
        )

    def get_settings(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def _collect_transitions(self, step_count: int) -> Transitions:
        victim = self.context.victim
        rng = self.context.start_training_episodes()
        steps = []
        for _ in range(step_count):
            features = victim.extract_features(victim.observations)
            actions = victim.explore(victim.predict(victim.observations), rng)
            rewards, dones, infos = victim.step(actions)
            timeouts = dones & np.array([info.get("TimeLimit.truncated", False) for info in infos])
            steps.append(
                (features, encode_actions(victim.action_space, actions), rewards.astype(np.float32), dones, timeouts)
            )
        fields = [torch.stack([torch.as_tensor(value) for value in field]) for field in zip(*steps, strict=True)]
        return Transitions(*(field.to(victim.policy.device) for field in fields))


class SarsaCritic(nn.Module):
    """Q as a function of the policy's features and an encoded action."""

    def __init__(self, transitions: Transitions, generator: torch.Generator) -> None:
        super().__init__()
        features = transitions.features.flatten(0, 1)
        self.mean = features.mean(0)
        self.std = features.std(0, correction=0).clamp_min(1e-3)
        input_size = features.shape[1] + transitions.actions.shape[2]
        linear = partial(_create_linear, generator=generator)
        self.network = nn.Sequential(linear(input_size, 128), nn.SiLU(), linear(128, 64), nn.SiLU(), linear(64, 1))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.network(torch.cat([(features - self.mean) / self.std, actions], -1)).squeeze(-1)

    def fit(self, transitions: Transitions, gamma: float, generator: torch.Generator) -> None:
        # Scaled so that Q is of order 1 for any reward scale and horizon.
        reward_rms = transitions.rewards.square().mean().sqrt().clamp_min(1e-8)
        rewards = transitions.rewards * max(1 - gamma, 0.1) / reward_rms
        # The next state is unknown after a timeout and after the last step.
        valid_indices = (~transitions.timeouts[:-1]).flatten().nonzero()[:, 0]
        if len(valid_indices) == 0:
            return
        features = transitions.features.flatten(0, 1)
        actions = transitions.actions.flatten(0, 1)
        optimizer = torch.optim.Adam(self.parameters(), lr=3e-3)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _EPOCH_COUNT)
        for _ in range(_EPOCH_COUNT):
            targets = self._compute_lambda_returns(transitions, rewards, gamma).flatten()
            shape = (_UPDATES_PER_EPOCH, _BATCH_SIZE)
            samples = torch.randint(len(valid_indices), shape, generator=generator, device=valid_indices.device)
            for indices in valid_indices[samples]:
                optimizer.zero_grad()
                self._compute_loss(features[indices], actions[indices], targets[indices], generator).backward()
                optimizer.step()
            scheduler.step()

    @torch.no_grad()
    def _compute_lambda_returns(self, transitions: Transitions, rewards: Tensor, gamma: float) -> Tensor:
        values = self(transitions.features, transitions.actions)
        discounts = gamma * ~transitions.dones
        td_errors = (rewards[:-1] + discounts[:-1] * values[1:] - values[:-1]) * ~transitions.timeouts[:-1]
        for t in reversed(range(len(td_errors) - 1)):
            td_errors[t] += _TRACE_DECAY * discounts[t] * td_errors[t + 1]
        return values[:-1] + td_errors

    def _compute_loss(self, features: Tensor, actions: Tensor, targets: Tensor, generator: torch.Generator) -> Tensor:
        values = self(features, actions)

        def compute_squared_change(perturbed_actions: Tensor) -> Tensor:
            return (self(features, perturbed_actions) - values).square()

        worst_actions = _ACTION_ATTACK.maximize(compute_squared_change, _ACTION_THREAT.around(actions), generator).point
        return ((values - targets).square() + _SMOOTHNESS_WEIGHT * compute_squared_change(worst_actions)).mean()


def _create_linear(in_features: int, out_features: int, generator: torch.Generator) -> nn.Module:
    """Return a linear layer initialized from `generator` instead of the global generator."""
    layer = nn.utils.skip_init(nn.Linear, in_features, out_features, device=generator.device)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -(in_features**-0.5), in_features**-0.5, generator=generator)
    return layer
