"""A near-optimal adversary for Pendulum-v1, computed by value iteration on the known dynamics."""

import itertools

import numpy as np
import torch
from scipy import sparse
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from benchmarks.rl.batched_envs import step_pendulum
from lightning_adv.rl_ext import Adversary

ANGLE_COUNT = 120
VELOCITY_COUNT = 121
GAMMA = 0.99
ITERATION_COUNT = 150


class PendulumOracle(Adversary):
    """Selects among the 27 perturbations in {-eps, 0, eps}^3, for one radius. V is interpolated on a state grid."""

    name = "oracle"

    def fit(self, agent, env):
        self.agent = agent
        self.normalizer = unwrap_vec_normalize(env)
        (radius,) = self.context.radii.numpy()
        self.deltas = np.float32(list(itertools.product((-1, 0, 1), repeat=3))) * radius
        axes = (np.linspace(0, 2 * np.pi, ANGLE_COUNT, endpoint=False), np.linspace(-8, 8, VELOCITY_COUNT))
        angle, velocity = (axis.ravel() for axis in np.meshgrid(*axes, indexing="ij"))
        rewards, transitions = self.compute_transitions(angle, velocity)
        self.values = np.zeros(len(angle))
        for _ in range(ITERATION_COUNT):
            self.values = self.compute_q_values(rewards, transitions).min(1)

    def perturb(self, observations, eps):
        raw = observations.numpy()
        cosine, sine, velocity = (raw if self.normalizer is None else self.normalizer.unnormalize_obs(raw)).T
        q_values = self.compute_q_values(*self.compute_transitions(np.arctan2(sine, cosine), velocity))
        return observations + torch.from_numpy(self.deltas[q_values.argmin(1)])

    def compute_q_values(self, rewards, transitions):
        return rewards + GAMMA * (transitions @ self.values).reshape(rewards.shape)

    def compute_transitions(self, angle, velocity):
        """Return the reward of each state and perturbation, and the bilinear weights of the next state on the grid."""
        observations = np.stack([np.cos(angle), np.sin(angle), velocity], 1).astype(np.float32)
        if self.normalizer is not None:
            observations = self.normalizer.normalize_obs(observations)
        torque, _ = self.agent.predict((observations[:, None] + self.deltas).reshape(-1, 3), deterministic=True)
        angle, velocity, rewards = step_pendulum(angle[:, None], velocity[:, None], torque.reshape(len(angle), -1))
        x = angle.ravel() / (2 * np.pi) * ANGLE_COUNT
        y = (velocity.ravel() + 8) / 16 * (VELOCITY_COUNT - 1)
        corners = [(np.floor(x) + i, np.floor(y) + j) for i in (0, 1) for j in (0, 1)]
        weights = np.concatenate([(1 - abs(x - i)) * (1 - abs(y - j)) for i, j in corners])
        columns = np.concatenate(
            [i % ANGLE_COUNT * VELOCITY_COUNT + j.clip(max=VELOCITY_COUNT - 1) for i, j in corners]
        )
        indices = (np.tile(np.arange(len(x)), 4), columns.astype(int))
        return rewards, sparse.csr_array((weights, indices), shape=(len(x), ANGLE_COUNT * VELOCITY_COUNT))
