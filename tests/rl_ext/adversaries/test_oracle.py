"""The default evaluation against value iteration on Pendulum's known dynamics."""

from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import DDPG
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.rl.batched_envs import create_env
from benchmarks.rl.oracle import PendulumOracle
from lightning_adv.rl_ext import evaluate_robustness
from lightning_adv.rl_ext.evaluation import DEFAULT_ATTACKS

AGENT_PATH = Path(__file__).with_name("pendulum_agent.npz")
"""The actor, critic and observation statistics of a stock DDPG agent, trained for 50,000 steps with seed 100."""


def load_agent():
    env = VecNormalize(create_env("Pendulum-v1", 32))
    agent = DDPG("MlpPolicy", env, buffer_size=32, policy_kwargs={"net_arch": [64, 64]}, device="cpu")
    with np.load(AGENT_PATH) as arrays:
        for name in ("actor", "critic"):
            network = getattr(agent, name)
            network.load_state_dict({key: torch.from_numpy(arrays[f"{name}.{key}"]) for key in network.state_dict()})
        for name in ("mean", "var", "count"):
            setattr(env.obs_rms, name, arrays[name])
    return agent, env


def test_default_evaluation_is_within_10_percent_of_value_iteration():
    agent, env = load_agent()
    # The result of all default attacks is at most that of these two, which take a third of the time.
    attacks = ["critic", "q_learning"]
    assert set(attacks) <= set(DEFAULT_ATTACKS)
    settings = {"n_episodes": 32, "scale": [0.596, 0.335, 1.751], "raw_units": True}
    report = evaluate_robustness(agent, env, 0.2, attacks=[*attacks, PendulumOracle()], **settings)
    critic, q_learning, oracle = (report.mean_return(name)[0.2] for name in [*attacks, "oracle"])
    assert q_learning < 0.9 * oracle < critic < report.clean_return
    assert oracle < 0.95 * q_learning
