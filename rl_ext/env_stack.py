"""Records the wrappers of an agent's training environment, and applies them to another environment."""

import warnings
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
)

from lightning_adv.rl_ext import normalization

WrapperStack = list[dict[str, Any]]
"""The name and settings of each wrapper as JSON values, innermost first."""

_REBUILT_NAMES = {"VecNormalize", "VecFrameStack", "VecTransposeImage"}
_IGNORED_NAMES = {
    *("VecMonitor", "VecCheckNan", "VecVideoRecorder"),
    *("Monitor", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"),
}
"""Wrappers that change neither observations nor episodes."""


def to_vec_env(env: GymEnv) -> VecEnv:
    return env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])


def with_statistics(agent: BaseAlgorithm, env: GymEnv) -> VecEnv:
    """Wrap `env` in a frozen `VecNormalize` that has a copy of the agent's statistics and returns raw rewards.

    A `VecFrameStack` or `VecTransposeImage` of the training environment is added too, in the order of training.

    Args:
        agent: An agent whose environment has a `VecNormalize`, or a smooth agent that was saved with one.
        env: An environment or `VecEnv` without a `VecNormalize`.
    """
    if normalization.get_agent_statistics(agent) is None:
        raise ValueError(f"This agent holds no normalization statistics. {normalization.STOCK_AGENT_HINT}")
    env = to_vec_env(env)
    if unwrap_vec_normalize(env) is not None:
        raise ValueError("env is already normalized. Pass it without its VecNormalize.")
    return _add_missing_wrappers(agent, env)


def create_env(agent: BaseAlgorithm, env_id: str, n_envs: int, seed: int) -> VecEnv:
    """Create `n_envs` copies of a Gymnasium environment with the agent's wrappers and statistics."""
    env = _add_missing_wrappers(agent, make_vec_env(env_id, n_envs, seed=seed))
    present = {wrapper["name"] for wrapper in _describe_wrappers(env)}
    if missing := [wrapper["name"] for wrapper in get_agent_wrappers(agent) if wrapper["name"] not in present]:
        warnings.warn(
            f"The agent was trained with {', '.join(missing)}, which cannot be rebuilt from env={env_id!r}. "
            f"If that affects the return, pass an environment instead. {format_wrapper_order(agent)}",
            stacklevel=4,
        )
    return env


def get_agent_wrappers(agent: BaseAlgorithm) -> WrapperStack:
    """Return the wrappers of the agent's environment, or else those that a smooth agent was saved with."""
    env = agent.get_env()
    stored = getattr(agent, "smooth_wrappers", None) or []
    wrappers = stored if env is None else _describe_wrappers(env)
    if normalization.get_agent_statistics(agent) is None or {"name": "VecNormalize"} in wrappers:
        return wrappers
    # Zips before format 3 record the statistics but not the wrappers.
    return stored or [{"name": "VecNormalize"}]


def format_wrapper_order(agent: BaseAlgorithm) -> str:
    """Return a sentence that names the agent's wrappers in their order, for error messages."""
    expression = "env"
    for wrapper in get_agent_wrappers(agent):
        arguments = f", n_stack={wrapper['n_stack']}" if "n_stack" in wrapper else ""
        expression = f"{wrapper['name']}({expression}{arguments})"
    if expression == "env":
        return "Apply the wrappers that the agent was trained with, in the same order."
    return f"The order of wrappers in training was {expression}."


def _add_missing_wrappers(agent: BaseAlgorithm, env: VecEnv) -> VecEnv:
    expected = [wrapper for wrapper in get_agent_wrappers(agent) if wrapper["name"] in _REBUILT_NAMES]
    present = [wrapper for wrapper in _describe_wrappers(env) if wrapper["name"] in _REBUILT_NAMES]
    if expected == [{"name": "VecNormalize"}] and agent.get_env() is None:
        # The zip may be too old to record the wrappers inside its VecNormalize, so those of env are kept.
        present = []
    if present != expected[: len(present)]:
        names = ", ".join(wrapper["name"] for wrapper in present)
        raise ValueError(f"env has {names} in another position. Pass it unwrapped. {format_wrapper_order(agent)}")
    for wrapper in expected[len(present) :]:
        if wrapper["name"] == "VecFrameStack":
            env = VecFrameStack(env, wrapper["n_stack"], wrapper["channels_order"])
        elif wrapper["name"] == "VecTransposeImage":
            env = VecTransposeImage(env)
        elif (statistics := normalization.get_agent_statistics(agent)) is not None:
            env = normalization.create_frozen_wrapper(statistics, env)
    return env


def _describe_wrappers(env: Any) -> WrapperStack:
    wrappers: WrapperStack = []
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecFrameStack):
            order = _get_channels_order(env.stacked_obs)
            wrappers.append({"name": "VecFrameStack", "n_stack": env.stacked_obs.n_stack, "channels_order": order})
        elif isinstance(env, VecNormalize):
            if env.norm_obs:
                wrappers.append({"name": "VecNormalize"})
        # SB3 adds an outermost VecTransposeImage by itself.
        elif not isinstance(env, VecTransposeImage) or (wrappers and not env.skip):
            wrappers.append({"name": type(env).__name__})
        env = env.venv
    env = env.envs[0] if isinstance(env, DummyVecEnv) else None
    while isinstance(env, gym.Wrapper):
        wrappers.append({"name": type(env).__name__})
        env = env.env
    return [wrapper for wrapper in reversed(wrappers) if wrapper["name"] not in _IGNORED_NAMES]


def _get_channels_order(stacked: Any) -> Any:
    if hasattr(stacked, "sub_stacked_observations"):
        return {key: _get_channels_order(part) for key, part in stacked.sub_stacked_observations.items()}
    return "first" if stacked.channels_first else "last"
