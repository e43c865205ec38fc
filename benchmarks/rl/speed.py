"""The CPU time of `learn()` relative to stock SB3, and peak memory over a long run.

python -m benchmarks.rl.speed TRPO      # or PPO, DDPG, TD3, SAC, memory
"""

import argparse
import resource
import statistics
import time

import torch
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.rl.grid import ON_POLICY_ALGORITHMS, VARIANTS
from benchmarks.rl.training import STOCK_CLASSES
from lightning_adv import rl_ext

# Pendulum's steps are cheap, so the environment hides little of the overhead.
TASK = "Pendulum-v1"


def compare_time(algorithm: str, net_arch: list[int], round_count: int) -> None:
    """Time the variants in alternating rounds, so that a change in the machine's load affects all of them."""
    smooth_class = getattr(rl_ext, f"Smooth{algorithm}")
    variants = {"stock": (STOCK_CLASSES[algorithm], {}), "smooth": (smooth_class, {"smooth_ramp": (0, 0)})}
    if algorithm in ON_POLICY_ALGORITHMS:
        n_envs = 8
        steps = 2048
        settings = {"n_steps": 256}
    else:
        # With two environments, every rollout step has a worst-case search.
        n_envs = 2
        steps = 40
        settings = {"learning_starts": 0}
        variants["penalty-only"] = (smooth_class, {"smooth_ramp": (0, 0), **VARIANTS["penalty-only"]})
    settings |= {"policy_kwargs": {"net_arch": net_arch}, "seed": 0, "device": "cpu"}
    agents = {
        name: cls("MlpPolicy", make_vec_env(TASK, n_envs), **settings, **arguments).learn(steps)
        for name, (cls, arguments) in variants.items()
    }
    times = {name: [] for name in agents}
    for _ in range(round_count):
        for name, agent in agents.items():
            start = time.process_time()
            agent.learn(steps, reset_num_timesteps=False)
            times[name].append(time.process_time() - start)
    stock_times = times.pop("stock")
    print(f"{algorithm} {net_arch}: stock takes {1000 * statistics.median(stock_times) / steps:.3f} ms per step")
    for name, variant_times in times.items():
        low, median, high = statistics.quantiles(a / b for a, b in zip(variant_times, stock_times, strict=True))
        print(f"  {name}: {median:.2f}x (quartiles {low:.2f} to {high:.2f})")


def measure_memory() -> None:
    settings = {"policy_kwargs": {"net_arch": [64, 64]}, "device": "cpu"}
    ddpg = rl_ext.SmoothDDPG("MlpPolicy", TASK, buffer_size=1000, smooth_critic_coef=0.1, **settings)
    trpo = rl_ext.SmoothTRPO("MlpPolicy", make_vec_env(TASK, 16), n_steps=32, n_critic_updates=1, **settings)
    for agent, steps in ((ddpg, 2000), (trpo, 20_480)):
        peaks = []
        for _ in range(5):
            agent.learn(steps, reset_num_timesteps=False)
            peaks.append(round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, 1))
        print(f"{type(agent).__name__}: peak MiB after each {steps} steps: {peaks}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=[*STOCK_CLASSES, "memory"])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.benchmark == "memory":
        measure_memory()
    else:
        for layers in ([64, 64], [400, 300]):
            compare_time(arguments.benchmark, layers, arguments.rounds)
