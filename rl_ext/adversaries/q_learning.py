"""An adversary that approximates value iteration on the agent's worst-case Q function."""

import math
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

from lightning_adv.rl_ext.actions import encode_actions
from lightning_adv.rl_ext.adversaries.directed import TRAINING_MAXIMIZER, DirectedAdversary
from lightning_adv.rl_ext.observations import Observations

_ROLLOUT_COUNT = 20
_EPOCHS_PER_ROLLOUT = 3
_MAX_UPDATES_PER_EPOCH = 80
_STEPS_PER_UPDATE = 1000
_BATCH_SIZE = 512
_LEARNING_RATE = 5e-3
_GAMMA = 0.985
_TRACE_DECAY = 0.7
_EXPLORATION_RATE = 0.3


class Transitions(NamedTuple):
    """Consecutive steps, with the leading dimensions (step_count, n_envs)."""

    states: Tensor
    action_shifts: Tensor
    """Encoded actions minus the clean one, on the third dimension: the one taken, then others that were reachable."""
    rewards: Tensor
    dones: Tensor
    timeouts: Tensor


class QLearningAdversary(DirectedAdversary):
    """Learns the agent's Q under continued attack, and moves the action in the direction in which Q falls.

    Q(s, a) = V(s) + g(s) . (a - clean action) is fitted by Q(lambda) on all data so far. Its target takes the minimum
    over the actions that perturbations of the next observation produced. The director is -g.

    Args:
        steps: The number of environment steps to train for, per radius.
    """

    name = "q_learning"

    def fit(self, agent: BaseAlgorithm, env: VecEnv) -> None:
        victim = self.context.victim
        self.context.start_training_episodes()
        self._episode_counts = np.zeros(env.num_envs, dtype=int)
        state_size = self.compute_state(victim.observations, self.get_training_radius(self._episode_counts)).shape[1]
        action_size = victim.compute_action(victim.observations).shape[1]
        layers = create_mlp(state_size, 1 + action_size, [64, 64, 64], nn.SiLU)
        self._network = nn.Sequential(nn.BatchNorm1d(state_size, affine=False), *layers).eval().to(agent.device)
        optimizer = torch.optim.Adam(self._network.parameters(), fused=True)
        total_steps = self.steps * len(self.context.radii)
        rollout_count = min(_ROLLOUT_COUNT, math.ceil(total_steps / _BATCH_SIZE))
        rollout_length = max(math.ceil(total_steps / env.num_envs / rollout_count), 2)
        update_count = min(math.ceil(total_steps / _STEPS_PER_UPDATE), _MAX_UPDATES_PER_EPOCH)
        transitions = self._collect_transitions(rollout_length)
        self._set_input_statistics(transitions.states.flatten(0, 1))
        # Scaled so that Q is of order 1 for any reward scale.
        reward_scale = 0.05 / transitions.rewards.square().mean().sqrt().clamp_min(1e-8)
        # The last quarter of the epochs has no new data.
        epoch_count = (_EPOCHS_PER_ROLLOUT + 1) * rollout_count
        for epoch in range(epoch_count):
            if epoch % _EPOCHS_PER_ROLLOUT == 0 and 0 < epoch < _EPOCHS_PER_ROLLOUT * rollout_count:
                pairs = zip(transitions, self._collect_transitions(rollout_length), strict=True)
                transitions = Transitions(*map(torch.cat, pairs))
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 * (1 - epoch / epoch_count))
            self._regress(transitions, self._compute_targets(transitions, reward_scale), optimizer, update_count)

    def perturb(self, observations: Observations, eps: Observations) -> Observations:
        radius = self.context.layout.flatten(eps)
        directions = -self._network(self.compute_state(observations, radius))[:, 1:]
        return self.search(directions, observations, radius, self.context.maximizer).observations

    def _set_input_statistics(self, states: Tensor) -> None:
        normalization = self._network[0]
        variance, mean = torch.var_mean(states, 0, correction=0)
        normalization.running_mean = mean
        # A feature that is constant in the first rollout may vary later.
        normalization.running_var = torch.where(variance > 1e-8, variance, 1.0)

    def _collect_transitions(self, step_count: int) -> Transitions:
        victim = self.context.victim
        steps = []
        for _ in range(step_count):
            radius = self.get_training_radius(self._episode_counts)
            states = self.compute_state(victim.observations, radius)
            directions = -self._network(states)[:, 1:]
            is_random = torch.rand_like(directions[:, :1]) < _EXPLORATION_RATE
            directions = torch.where(is_random, torch.randn_like(directions), directions)
            result = self.search(directions, victim.observations, radius, TRAINING_MAXIMIZER)
            actions = victim.predict(result.observations)
            rewards, dones, infos = victim.step(actions)
            self._episode_counts += dones
            reachable = torch.cat(
                [states.new_tensor(encode_actions(victim.action_space, actions))[None], result.corner_actions]
            )
            shifts = (reachable - states[:, -directions.shape[1] :]).transpose(0, 1)
            timeouts = dones & np.array([info.get("TimeLimit.truncated", False) for info in infos])
            flags = (torch.as_tensor(flag, device=states.device) for flag in (dones, timeouts))
            steps.append((states, shifts, states.new_tensor(rewards), *flags))
        return Transitions(*map(torch.stack, zip(*steps, strict=True)))

    def _compute_targets(self, transitions: Transitions, reward_scale: Tensor) -> Tensor:
        """Return the lambda-returns of all steps but the last. Shape: (step_count - 1, n_envs)."""
        outputs = self._network(transitions.states.flatten(0, 1)).unflatten(0, transitions.rewards.shape)
        q_values = outputs[..., :1] + (transitions.action_shifts @ outputs[..., 1:, None]).squeeze(-1)
        discounts = _GAMMA * ~transitions.dones[:-1]
        errors = reward_scale * transitions.rewards[:-1] + discounts * q_values[1:].amin(-1) - q_values[:-1, :, 0]
        # The next state is unknown after a timeout.
        errors *= ~transitions.timeouts[:-1]
        # Each pass doubles the length of the traces. After 32 steps their weight is negligible.
        decays = _TRACE_DECAY * discounts
        for offset in (1, 2, 4, 8, 16):
            errors[:-offset] += decays[:-offset] * errors[offset:]
            decays[:-offset] = decays[:-offset] * decays[offset:]
        return q_values[:-1, :, 0] + errors

    @torch.enable_grad()
    def _regress(
        self, transitions: Transitions, targets: Tensor, optimizer: torch.optim.Optimizer, update_count: int
    ) -> None:
        states = transitions.states.flatten(0, 1)
        shifts = transitions.action_shifts[:, :, 0].flatten(0, 1)
        for indices in torch.randint(targets.numel(), (update_count, _BATCH_SIZE), device=targets.device):
            outputs = self._network(states[indices])
            q_values = outputs[:, 0] + (outputs[:, 1:] * shifts[indices]).sum(1)
            optimizer.zero_grad()
            nn.functional.mse_loss(q_values, targets.flatten()[indices]).backward()
            optimizer.step()
