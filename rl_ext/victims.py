"""A trained agent under attack: its differentiable outputs, and its interaction with an environment."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor
from torch.distributions import Categorical

from lightning_adv.rl_ext import sb3_compat
from lightning_adv.rl_ext.actions import add_exploration_noise, encode_actions, encode_output
from lightning_adv.rl_ext.divergences import Output
from lightning_adv.rl_ext.observations import ObservationObjective, Observations, get_batch_size, to_numpy
from lightning_adv.rl_ext.policies import compute_q_values, to_smooth_policy, validate_policy
from lightning_adv.utils.module_state import eval_mode


class Victim:
    """Runs a feed-forward actor-critic agent in `env`. A batch has one row per environment, unless stated otherwise."""

    def __init__(self, agent: BaseAlgorithm, env: VecEnv) -> None:
        self.agent = agent
        self.policy: Any = agent.policy
        self.env = env
        self.action_space = agent.action_space
        self.observations: Observations = None
        """The current clean observations, as tensors on the agent's device."""
        self._setup()

    def reset(self, seed: int) -> None:
        """Start new episodes in all environments."""
        self.env.seed(seed)
        self._observe(self.env.reset(), np.ones(self.env.num_envs, dtype=bool))

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Step the environments, and return their rewards, done flags and infos."""
        observations, rewards, dones, infos = self.env.step(actions)
        self._observe(observations, dones)
        return rewards, dones, infos

    def predict(self, observations: Observations) -> np.ndarray:
        """Return the deterministic actions. Call it once per step, since it advances a recurrent state."""
        return self.agent.predict(to_numpy(observations), deterministic=True)[0]

    def explore(self, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `actions` with exploration noise."""
        return add_exploration_noise(self.action_space, actions, rng)

    def compute_output(self, observations: Observations) -> Output:
        """Return the deterministic action or the action distribution, for one or several concatenated batches."""
        return to_smooth_policy(self.policy).action_output(observations)

    def compute_action(self, observations: Observations) -> Tensor:
        """Return the differentiable encoding of the deterministic action. Shape: (batch_size, encoded_size)."""
        return self.encode_output(self.compute_output(observations), relaxed=True)

    def encode_output(self, output: Output, relaxed: bool) -> Tensor:
        """Encode the deterministic action of `output`. If `relaxed`, discrete actions are probabilities."""
        return encode_output(self.action_space, output, self.policy.squash_output, relaxed)

    def extract_features(self, observations: Observations) -> Tensor:
        """Return the output of the actor's features extractor. Shape: (n_envs, features_dim)."""
        network = self._get_actor()
        return BaseModel.extract_features(network, observations, network.features_extractor).float()

    def create_value_objective(self, clean: Observations) -> ObservationObjective:
        """Return the agent's value estimate as a function of the perturbed observations: Q(clean, action), or V."""
        if hasattr(self.policy, "predict_values"):
            return lambda perturbed: self.policy.predict_values(perturbed).flatten()
        return lambda perturbed: compute_q_values(self.policy.critic, clean, self.compute_action(perturbed)).mean(1)

    def _setup(self) -> None:
        validate_policy(self.policy)

    def _get_actor(self) -> Any:
        return getattr(self.policy, "actor", self.policy)

    def _observe(self, observations: Any, episode_starts: np.ndarray) -> None:
        self.observations, _ = self.policy.obs_to_tensor(observations)


class QNetworkVictim(Victim):
    """Runs DQN or QR-DQN. The softmax of Q is the differentiable relaxation of its greedy action."""

    def compute_output(self, observations: Observations) -> Output:
        return Categorical(logits=self._compute_q_values(observations))

    def create_value_objective(self, clean: Observations) -> ObservationObjective:
        q_values = self._compute_q_values(clean)
        # Without the offset, rounding errors in the softmax would be multiplied by the full magnitude of Q.
        advantages = q_values - q_values.amax(1, keepdim=True)
        return lambda perturbed: (self.compute_action(perturbed) * advantages).sum(1)

    def _setup(self) -> None:
        pass

    def _get_actor(self) -> Any:
        return self.policy.quantile_net if isinstance(self.policy, QRDQNPolicy) else self.policy.q_net

    def _compute_q_values(self, observations: Observations) -> Tensor:
        values = self._get_actor()(observations)
        return values.mean(1) if isinstance(self.policy, QRDQNPolicy) else values


class MaskableVictim(Victim):
    """Runs MaskablePPO with the environment's action masks."""

    def predict(self, observations: Observations) -> np.ndarray:
        agent: Any = self.agent
        return agent.predict(to_numpy(observations), deterministic=True, action_masks=self._masks)[0]

    def explore(self, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noisy_actions = super().explore(actions, rng)
        if self._masks is not None:
            is_invalid = (encode_actions(self.action_space, noisy_actions) > self._masks).any(1)
            noisy_actions[is_invalid] = actions[is_invalid]
        return noisy_actions

    def compute_output(self, observations: Observations) -> Output:
        repeats = get_batch_size(observations) // self.env.num_envs
        masks = None if self._masks is None else np.tile(self._masks, (repeats, 1))
        distribution = self.policy.get_distribution(observations, masks)
        return distribution.distributions if hasattr(distribution, "distributions") else distribution.distribution

    def _setup(self) -> None:
        self._uses_masks = is_masking_supported(self.env)
        training_env = self.agent.get_env()
        if not self._uses_masks and (training_env is None or is_masking_supported(training_env)):
            raise ValueError("MaskablePPO requires an env with action_masks(). Wrap it in sb3_contrib's ActionMasker.")
        if isinstance(self.action_space, spaces.MultiBinary):
            # MaskablePPO has two logits and two mask entries for each binary action.
            self.action_space = spaces.MultiDiscrete(np.full(self.action_space.shape, 2))

    def _observe(self, observations: Any, episode_starts: np.ndarray) -> None:
        super()._observe(observations, episode_starts)
        self._masks = get_action_masks(self.env).reshape(self.env.num_envs, -1) if self._uses_masks else None


class RecurrentVictim(Victim):
    """Runs RecurrentPPO. Its LSTM states follow the perturbed observations, and are reset with each episode."""

    _states: RNNStates

    def predict(self, observations: Observations) -> np.ndarray:
        # predict() resets the training flags, and eval_mode restores the one that cuDNN's backward pass requires.
        with eval_mode(self.policy):
            actions, _ = self.agent.predict(
                to_numpy(observations),
                state=tuple(state.cpu().numpy() for state in self._states.pi),
                episode_start=self._episode_starts.cpu().numpy(),
                deterministic=True,
            )
            *_, self._states = self.policy(observations, self._states, self._episode_starts, deterministic=True)
        return actions

    def compute_output(self, observations: Observations) -> Output:
        repeats = get_batch_size(observations) // self.env.num_envs
        states = tuple(state.repeat(1, repeats, 1) for state in self._states.pi)
        distribution, _ = self.policy.get_distribution(observations, states, self._episode_starts.repeat(repeats))
        return distribution.distribution

    def create_value_objective(self, clean: Observations) -> ObservationObjective:
        def compute_value(perturbed: Observations) -> Tensor:
            with sb3_compat.attach_shared_lstm(self.policy):
                return self.policy.predict_values(perturbed, self._states.vf, self._episode_starts).flatten()

        return compute_value

    def _setup(self) -> None:
        layer_count, _, hidden_size = self.policy.lstm_hidden_state_shape
        zeros = torch.zeros(layer_count, self.env.num_envs, hidden_size, device=self.policy.device)
        self._states = RNNStates((zeros, zeros), (zeros, zeros))

    def _observe(self, observations: Any, episode_starts: np.ndarray) -> None:
        super()._observe(observations, episode_starts)
        self._episode_starts = torch.as_tensor(episode_starts, dtype=torch.float32, device=self.policy.device)


def create_victim(agent: BaseAlgorithm, env: VecEnv) -> Victim:
    """Return the `Victim` for the agent's type of policy. Raises a `TypeError` if it is not supported."""
    if isinstance(agent.policy, DQNPolicy | QRDQNPolicy):
        return QNetworkVictim(agent, env)
    if isinstance(agent.policy, MaskableActorCriticPolicy):
        return MaskableVictim(agent, env)
    if isinstance(agent.policy, RecurrentActorCriticPolicy):
        return RecurrentVictim(agent, env)
    return Victim(agent, env)
