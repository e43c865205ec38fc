"""The learned adversary PA-AD (Sun et al., 2022), with a director that SB3's PPO trains."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from torch import Tensor

from lightning_adv.rl_ext.actions import encode_actions
from lightning_adv.rl_ext.adversaries.directed import TRAINING_MAXIMIZER, DirectedAdversary
from lightning_adv.rl_ext.observations import Observations

_ROLLOUT_SIZE = 1024
_MINIBATCH_COUNT = 4


class LearnedAdversary(DirectedAdversary):
    """Trains a director with SB3's PPO to minimize the agent's return.

    At each step the director outputs a direction in a Box action space, or a target action in a discrete one. The
    maximizer then finds the observation that moves the agent's action furthest that way.

    Args:
        steps: The number of environment steps to train for, per radius.
    """

    name = "learned"

    def fit(self, agent: BaseAlgorithm, env: VecEnv) -> None:
        total_steps = self.steps * len(self.context.radii)
        minibatch_steps = max(math.ceil(min(_ROLLOUT_SIZE, total_steps) / _MINIBATCH_COUNT / env.num_envs), 2)
        self._normalizer = VecNormalize(_DirectorEnv(self, env))
        self._director = PPO(
            "MlpPolicy",
            self._normalizer,
            learning_rate=lambda progress_remaining: 3e-3 * max(progress_remaining, 0),
            n_steps=_MINIBATCH_COUNT * minibatch_steps,
            batch_size=minibatch_steps * env.num_envs,
            n_epochs=5,
            gamma=0.98,
            gae_lambda=0.9,
            policy_kwargs={"optimizer_kwargs": {"eps": 1e-5, "fused": True}},
            device="cpu",
        )
        self._director.set_logger(Logger(None, []))
        with torch.enable_grad():
            self._director.learn(total_steps)

    def perturb(self, observations: Observations, eps: Observations) -> Observations:
        radius = self.context.layout.flatten(eps)
        state = self._normalizer.normalize_obs(self.compute_state(observations, radius).cpu().numpy())
        directions = self.encode_directions(self._director.predict(state, deterministic=True)[0])
        return self.search(directions, observations, radius, self.context.maximizer).observations

    def encode_directions(self, director_actions: np.ndarray) -> Tensor:
        """Return the director's actions as directions. A target action is +1 at its own encoding and -1 elsewhere."""
        victim = self.context.victim
        if not isinstance(victim.action_space, spaces.Box):
            director_actions = 2 * encode_actions(victim.action_space, director_actions) - 1
        return torch.as_tensor(director_actions, dtype=torch.float32, device=victim.policy.device)


class _DirectorEnv(VecEnvWrapper):
    """The victim in its environment as the director's task, with negated rewards."""

    def __init__(self, adversary: LearnedAdversary, env: VecEnv) -> None:
        self._adversary = adversary
        self._victim = adversary.context.victim
        self._episode_counts = np.zeros(env.num_envs, dtype=int)
        adversary.context.start_training_episodes()
        self._update_state()
        action_space = self._victim.action_space
        if isinstance(action_space, spaces.Box):
            # Only the direction matters. The bounds are wide so that PPO's clipping does not change it.
            action_space = spaces.Box(-10.0, 10.0, (math.prod(action_space.shape),))
        super().__init__(env, spaces.Box(-np.inf, np.inf, self._state.shape[1:]), action_space)

    def reset(self) -> np.ndarray:
        return self._state

    def step_async(self, actions: np.ndarray) -> None:
        self._directions = self._adversary.encode_directions(actions)

    @torch.no_grad()
    def step_wait(self) -> Any:
        victim = self._victim
        result = self._adversary.search(self._directions, victim.observations, self._radius, TRAINING_MAXIMIZER)
        rewards, dones, infos = victim.step(victim.predict(result.observations))
        director_infos: list[dict[str, Any]] = [{} for _ in infos]
        for index in np.flatnonzero(dones):
            # At a timeout PPO bootstraps from the state before the last step, since the victim has already been reset.
            director_infos[index]["terminal_observation"] = self._state[index]
            director_infos[index]["TimeLimit.truncated"] = infos[index].get("TimeLimit.truncated", False)
        self._episode_counts += dones
        self._update_state()
        return self._state, -rewards, dones, director_infos

    def _update_state(self) -> None:
        self._radius = self._adversary.get_training_radius(self._episode_counts)
        self._state = self._adversary.compute_state(self._victim.observations, self._radius).cpu().numpy()
