"""Train SmoothTRPO on a MuJoCo task, attack it and save it. Requires `gymnasium[mujoco]`, but no display."""

import argparse
from pathlib import Path

from lightning.fabric import Fabric
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from lightning_adv.rl_ext import RobustnessCallback, SmoothTRPO, WandbLogging

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--task", default="Hopper-v5")
parser.add_argument("--steps", type=int, default=500_000)
parser.add_argument("--episodes", type=int, default=10, help="per attack and radius")
parser.add_argument("--devices", type=int, default=1, help="CPU processes, which share 16 environments")
parser.add_argument("--out", type=Path, default=Path("outputs/mujoco"), help="the output directory")
parser.add_argument("--wandb", metavar="PROJECT", help="log to this Weights & Biases project")
arguments = parser.parse_args()

fabric = Fabric(accelerator="cpu", devices=arguments.devices)
env = VecNormalize(make_vec_env(arguments.task, max(16 // arguments.devices, 1)))
agent = SmoothTRPO(
    "MlpPolicy", env, n_steps=128, batch_size=16 * env.num_envs, n_critic_updates=5, seed=0, fabric=fabric
)
# Under VecNormalize the radii are in standard deviations.
robustness = RobustnessCallback(arguments.task, [0.05, 0.1, 0.2], n_episodes=arguments.episodes, progress_bar=True)
wandb_callbacks = [WandbLogging(project=arguments.wandb)] if arguments.wandb else []
agent.learn(arguments.steps, callback=[*wandb_callbacks, robustness], progress_bar=True)

if fabric.is_global_zero:
    _, report = robustness.reports[-1]
    print(report)
    agent.save(arguments.out / "agent.zip")  # Includes the normalization statistics.
    report.save(arguments.out / "report.json")
    report.plot(arguments.out / "curves.png")
    print(f"Saved the agent, the report and the plot in {arguments.out}.")
