"""Every private attribute of Stable-Baselines3 that this package reads, and every patch of an SB3 object.

The agents also override SB3's protected hooks, such as `_setup_model`. tests/rl_ext/test_sb3_compat.py checks all of
these against the installed version. Each patch is a context manager that removes it on exit.
"""

import copy
import math
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import Tensor
from torch.optim import Optimizer

from lightning_adv.utils.patching import patch_attribute


def get_progress_remaining(agent: BaseAlgorithm) -> float:
    """Return the remaining fraction of `learn`, from 1 to 0. The last rollout can overshoot, so it is clipped."""
    return min(max(agent._current_progress_remaining, 0.0), 1.0)


def get_total_timesteps(agent: BaseAlgorithm) -> int:
    """Return the timestep at which the current or latest `learn` call ends."""
    return agent._total_timesteps


def get_update_count(agent: BaseAlgorithm) -> int:
    return agent._n_updates


def increment_update_count(agent: BaseAlgorithm) -> None:
    agent._n_updates += 1


def update_learning_rate(agent: BaseAlgorithm, optimizer: Optimizer) -> None:
    agent._update_learning_rate(optimizer)


def get_extra_tensors(agent: BaseAlgorithm) -> list[Tensor]:
    """Return the tensors that are trained outside the policy, such as SAC's log entropy coefficient."""
    tensors = [getattr(agent, name) for name in agent._get_torch_save_params()[1]]
    return [tensor for tensor in tensors if tensor is not None]


def get_last_observations(agent: BaseAlgorithm) -> tuple[Any, Any]:
    """Return a raw observation and the latest one that the policy received.

    On-policy agents store the raw one at a reset under `VecNormalize`, and `None` without that wrapper.
    """
    return agent._last_original_obs, agent._last_obs


def request_env_reset(agent: BaseAlgorithm) -> None:
    """Make the next `learn` call reset the environment."""
    agent._last_obs = None


def wrap_env(env: VecEnv) -> VecEnv:
    """Return `env` as an agent would train on it, with channels-first images."""
    return BaseAlgorithm._wrap_env(env)


def predict_deterministic(policy: BasePolicy, observations: Any) -> Tensor:
    """Return the deterministic action as a differentiable tensor, before it is rescaled to the action space."""
    return policy._predict(observations, deterministic=True)


def replace_last_observations(agent: BaseAlgorithm, observations: Any) -> AbstractContextManager[None]:
    """Make an off-policy agent select its next action from `observations`."""
    return patch_attribute(agent, "_last_obs", observations)


def isolate_distribution(network: Any) -> AbstractContextManager[None]:
    """Give `network` a copy of its `action_dist`, which SB3 overwrites in place on every forward pass."""
    distribution = copy.copy(network.action_dist)
    if isinstance(distribution, StateDependentNoiseDistribution):
        # gSDE otherwise detaches the features that its standard deviation depends on.
        distribution.learn_features = True
    return patch_attribute(network, "action_dist", distribution)


def attach_shared_lstm(policy: Any) -> AbstractContextManager[None]:
    """Let gradients of a recurrent policy's value reach the observation. SB3 detaches a shared LSTM's output."""
    return patch_attribute(policy, "lstm_critic", policy.lstm_actor if policy.shared_lstm else policy.lstm_critic)


@contextmanager
def freeze_normalization(env: VecEnv) -> Iterator[None]:
    """Stop the `VecNormalize` in `env`, if any, from updating its statistics and from normalizing rewards."""
    wrapper = unwrap_vec_normalize(env)
    if wrapper is None:
        yield
        return
    with patch_attribute(wrapper, "training", False), patch_attribute(wrapper, "norm_reward", False):
        yield


@contextmanager
def fork_global_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, which SB3 samples from, and restore them on exit."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # torch.manual_seed would also reseed every accelerator.
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


def observe_calls(owner: Any, method_name: str, hook: Callable[[tuple, Any], None]) -> AbstractContextManager[None]:
    """Call `hook(args, result)` after each call of a method of `owner`."""
    method = getattr(owner, method_name)

    def call_and_observe(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        hook(args, result)
        return result

    return patch_attribute(owner, method_name, call_and_observe)


def map_actor_inputs(actor: Any, function: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Apply `function` to each batch of observations that an off-policy actor receives."""
    extract_features = actor.extract_features
    return patch_attribute(actor, "extract_features", lambda batch, *args: extract_features(function(batch), *args))


@contextmanager
def synchronize_on_policy_update(agent: Any, group: Any) -> Iterator[None]:
    """Make a stock on-policy `train` normalize advantages and test `target_kl` over all ranks of `group`.

    Its gradient clipping is disabled, since that has to follow the averaging of gradients.
    """
    normalize_advantage = getattr(agent, "normalize_advantage", False)
    target_kl = getattr(agent, "target_kl", None)
    get_batches = agent.rollout_buffer.get
    batch: Any = None

    def get_normalized_batches(*args: Any, **kwargs: Any) -> Iterator[Any]:
        nonlocal batch
        for batch in get_batches(*args, **kwargs):
            yield batch._replace(advantages=group.standardize(batch.advantages)) if normalize_advantage else batch

    def synchronize_early_stopping(_: tuple, result: tuple[Tensor, ...]) -> None:
        assert target_kl is not None
        log_ratio = result[1].detach() - batch.old_log_prob
        approximate_kl = group.mean((log_ratio.exp() - 1 - log_ratio).mean())
        agent.target_kl = -math.inf if approximate_kl > 1.5 * target_kl else math.inf

    with ExitStack() as stack:
        stack.enter_context(patch_attribute(agent, "max_grad_norm", math.inf))
        stack.enter_context(patch_attribute(agent.rollout_buffer, "get", get_normalized_batches))
        if normalize_advantage:
            stack.enter_context(patch_attribute(agent, "normalize_advantage", False))
            stack.enter_context(patch_attribute(agent, "_compute_objective_scale", lambda _: 1.0))
        if target_kl is not None:
            stack.enter_context(patch_attribute(agent, "target_kl", target_kl))
            stack.enter_context(observe_calls(agent.policy, "evaluate_actions", synchronize_early_stopping))
        yield
