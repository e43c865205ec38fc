"""SmoothTRPO's throughput on two ranks relative to one, and the collectives of one update.

    python -m benchmarks.rl.scaling

Each rank has one thread and the tuned hyperparameters of training.py, so two ranks collect twice the data per update.
"""

import argparse
import statistics
import time
from unittest import mock

import torch
from lightning.fabric import Fabric
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import ConvertCallback
from torch import distributed

from benchmarks.rl.grid import Run
from benchmarks.rl.training import create_agent


def measure_throughput(agent: BaseAlgorithm, update_count: int) -> float:
    """Return timesteps per second."""
    steps = update_count * agent.n_steps * agent.n_envs * agent.ranks.size
    start = time.perf_counter()
    agent.learn(steps, reset_num_timesteps=False)
    return steps / (time.perf_counter() - start)


def record_collectives(agent: BaseAlgorithm) -> list[int]:
    """Return the size in bytes of each collective in one rollout and its update."""
    callback = ConvertCallback(None)
    callback.init_callback(agent)
    with (
        mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as all_reduce,
        mock.patch.object(distributed, "broadcast", wraps=distributed.broadcast) as broadcast,
    ):
        agent.collect_rollouts(agent.env, callback, agent.rollout_buffer, agent.n_steps)
        agent.train()
    return [call.args[0].nbytes for call in all_reduce.call_args_list + broadcast.call_args_list]


def compare_throughput(fabric: Fabric, task: str, round_count: int, update_count: int) -> None:
    """Time one rank and all ranks in alternating rounds, after a warm-up round."""
    run = Run("TRPO", task, "tuned", "smooth", 0)
    single_agent = create_agent(run, smooth_ramp=(0, 0))
    distributed_agent = create_agent(run, smooth_ramp=(0, 0), fabric=fabric)
    rates = []
    for _ in range(1 + round_count):
        single_rate = measure_throughput(single_agent, update_count) if fabric.is_global_zero else 1.0
        fabric.barrier()
        rates.append((single_rate, measure_throughput(distributed_agent, update_count)))
    single_rate, distributed_rate = map(statistics.median, zip(*rates[1:], strict=True))
    speedups = sorted(after / before for before, after in rates[1:])
    sizes = record_collectives(distributed_agent)
    fabric.print(
        f"{task}: {single_rate:.0f} steps per second on one rank, {distributed_rate:.0f} on {fabric.world_size}: "
        f"{statistics.median(speedups):.2f}x ({speedups[0]:.2f} to {speedups[-1]:.2f}). "
        f"An update has {len(sizes)} collectives of {sum(sizes)} bytes in total."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", default=["HalfCheetah-v5", "Hopper-v5", "Ant-v5"])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--updates", type=int, default=5, help="per round")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cpu_fabric = Fabric(accelerator="cpu", devices=arguments.devices, strategy="ddp")
    for name in arguments.tasks:
        compare_throughput(cpu_fabric, name, arguments.rounds, arguments.updates)
