"""A standard SB3 script with a custom features extractor and VecNormalize, run with PPO and with SmoothPPO.

In your script the change is `from lightning_adv.rl_ext import SmoothPPO as PPO`. Requires `gymnasium[mujoco]`.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from lightning_adv import PGD
from lightning_adv.rl_ext import SmoothPPO, evaluate_robustness

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--task", default="HalfCheetah-v5")
parser.add_argument("--steps", type=int, default=200_000)
parser.add_argument("--episodes", type=int, default=5, help="per attack and radius")
parser.add_argument("--out", type=Path, default=Path("outputs/existing-script"), help="the output directory")
arguments = parser.parse_args()


class Encoder(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, features_dim=64)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 64), nn.LayerNorm(64), nn.Tanh())

    def forward(self, observations):
        return self.layers(observations)


def train_agent(algorithm, output_directory):
    """The existing script, which does not refer to lightning-adv."""
    env = VecNormalize(make_vec_env(arguments.task, 16))
    policy_kwargs = {"features_extractor_class": Encoder, "net_arch": [64], "log_std_init": -1}
    settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 5, "learning_rate": 1e-3}
    agent = algorithm("MlpPolicy", env, policy_kwargs=policy_kwargs, seed=0, device="cpu", **settings)
    agent.learn(arguments.steps, progress_bar=True).save(output_directory / "agent.zip")
    env.save(output_directory / "statistics.pkl")


figure = Figure(figsize=(9, 3.8), layout="constrained")
for algorithm, axes in zip((PPO, SmoothPPO), figure.subplots(1, 2, sharey=True), strict=True):
    output_directory = arguments.out / algorithm.__name__
    output_directory.mkdir(parents=True, exist_ok=True)
    train_agent(algorithm, output_directory)

    agent = algorithm.load(output_directory / "agent.zip", device="cpu")
    env = VecNormalize.load(output_directory / "statistics.pkl", make_vec_env(arguments.task, 32))
    # Under VecNormalize the radii are in standard deviations.
    report = evaluate_robustness(agent, env, [0.1, 0.2], n_episodes=arguments.episodes, maximizer=PGD(steps=5))
    print(report)
    report.save(output_directory / "report.json")
    report.plot(ax=axes)
figure.savefig(arguments.out / "curves.png")
print(f"Saved the agents, the reports and the plot in {arguments.out}.")
