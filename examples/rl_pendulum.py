"""Train DDPG and SmoothDDPG on Pendulum with the same hyperparameters, then attack both. A few minutes on one core."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from stable_baselines3 import DDPG
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from lightning_adv import PGD
from lightning_adv.rl_ext import SmoothDDPG, evaluate_robustness

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="pendulum.png")
arguments = parser.parse_args()

# The typical standard deviations of the angle's cosine, its sine and the angular velocity.
OBSERVATION_STD = [0.596, 0.335, 1.751]

figure = Figure(figsize=(9, 3.8), layout="constrained")
for algorithm, axes in zip((DDPG, SmoothDDPG), figure.subplots(1, 2, sharey=True), strict=True):
    agent = algorithm(
        "MlpPolicy",
        VecNormalize(make_vec_env("Pendulum-v1", 8), norm_reward=False),
        gamma=0.98,
        tau=0.02,
        learning_rate=2e-3,
        learning_starts=arguments.steps // 8,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        policy_kwargs={"net_arch": [64, 64], "optimizer_kwargs": {"fused": True}},
        seed=arguments.seed,
        device="cpu",
    )
    agent.learn(arguments.steps, progress_bar=True)
    # Each agent has its own normalization statistics, so raw units give both the same threat model.
    report = evaluate_robustness(
        agent,
        "Pendulum-v1",
        [0.1, 0.2],
        n_episodes=16,
        scale=OBSERVATION_STD,
        raw_units=True,
        maximizer=PGD(steps=3),
        progress_bar=True,
    )
    print(report)
    report.plot(ax=axes)
figure.savefig(arguments.plot)
print(f"Saved the plot in {arguments.plot}.")
