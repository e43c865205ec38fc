"""Creates, trains and caches the agents of the RL benchmark."""

from pathlib import Path

import numpy as np
import torch
from sb3_contrib import TRPO
from stable_baselines3 import DDPG, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.rl.batched_envs import create_env
from benchmarks.rl.grid import ON_POLICY_ALGORITHMS, VARIANTS, Run
from lightning_adv import rl_ext

STOCK_CLASSES = {cls.__name__: cls for cls in (TRPO, PPO, DDPG, TD3, SAC)}


def get_total_timesteps(run: Run) -> int:
    if run.algorithm in ON_POLICY_ALGORITHMS:
        return 500_000
    return {"Pendulum-v1": 40_000, "InvertedPendulum-v5": 60_000}.get(run.task, 100_000)


def create_agent(run: Run, **overrides: object) -> BaseAlgorithm:
    """Create the untrained agent of `run`. All variants of an algorithm have the same SB3 hyperparameters."""
    is_on_policy = run.algorithm in ON_POLICY_ALGORITHMS
    if run.hyperparameters == "sb3":
        env = VecNormalize(create_env(run.task, 8 if is_on_policy else 1), norm_reward=is_on_policy)
        settings = {"n_steps": 256} if is_on_policy else {}
    elif is_on_policy:
        settings = get_on_policy_settings(run)
        env = VecNormalize(create_env(run.task, 16), gamma=settings["gamma"])
    else:
        env = VecNormalize(create_env(run.task, 8), norm_reward=False)
        settings = get_off_policy_settings(run, env.action_space.shape)
    cls = STOCK_CLASSES[run.algorithm] if run.variant == "stock" else getattr(rl_ext, f"Smooth{run.algorithm}")
    return cls("MlpPolicy", env, seed=run.seed, device="cpu", **settings | (VARIANTS[run.variant] or {}) | overrides)


def get_on_policy_settings(run: Run) -> dict:
    policy_kwargs = {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}
    settings = {"n_steps": 128, "batch_size": 256, "gamma": 0.99, "policy_kwargs": policy_kwargs}
    if run.algorithm == "TRPO":
        settings |= {"n_critic_updates": 5, "cg_max_steps": 10}
    else:
        settings |= {"n_epochs": 5, "learning_rate": 1e-3}
    if run.task == "Swimmer-v5":
        # Its gait has a delayed reward, and is learned only with a long horizon.
        settings |= {"gamma": 0.9999, "gae_lambda": 0.99}
    if run.task == "Ant-v5":
        # With a standard deviation of 1 in eight joints, the control cost dominates the whole run.
        policy_kwargs["log_std_init"] = -1.0
    return settings


def get_off_policy_settings(run: Run, action_shape: tuple[int, ...]) -> dict:
    noise = NormalActionNoise(np.zeros(action_shape), np.full(action_shape, 0.1))
    return {
        "batch_size": 256,
        "learning_rate": 2e-3,
        "gamma": 0.98,
        "tau": 0.02,
        "learning_starts": 5000,
        "buffer_size": 100_000,
        "action_noise": None if run.algorithm == "SAC" else noise,
        "policy_kwargs": {"net_arch": [64, 64], "optimizer_kwargs": {"fused": True}},
    }


def train_agent(run: Run, cache_directory: Path) -> Path:
    """Train the agent of `run` unless it is cached, and return the directory of its files."""
    torch.distributions.Distribution.set_default_validate_args(False)
    directory = cache_directory / "-".join(map(str, run))
    if not (directory / "statistics.pkl").exists():
        directory.mkdir(parents=True, exist_ok=True)
        agent = create_agent(run).learn(get_total_timesteps(run), log_interval=None)
        agent.save(directory / "agent.zip")
        agent.get_env().save(directory / "statistics.pkl")
    return directory


def load_agent(run: Run, cache_directory: Path, n_envs: int) -> tuple[BaseAlgorithm, VecNormalize]:
    """Return the trained agent of `run`, and new environments with its statistics."""
    directory = train_agent(run, cache_directory)
    # The stock class also loads smooth agents, so all variants are evaluated by the same code.
    agent = STOCK_CLASSES[run.algorithm].load(directory / "agent.zip", device="cpu")
    return agent, VecNormalize.load(directory / "statistics.pkl", create_env(run.task, n_envs))
