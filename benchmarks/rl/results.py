"""Computes the rows that are missing from returns.csv, then rewrites the tables of docs/benchmarks/rl.md.

    python -m benchmarks.rl.results
    python -m benchmarks.rl.results --where algorithm=DDPG task=Pendulum-v1 hyperparameters=tuned

It can be interrupted at any time, and resumes after the last finished agent. Delete rows of returns.csv to evaluate
again, and the cache directory as well to train again.
"""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.rl.grid import ATTACKS, RADII, RETURNS_PATH, Run, list_runs, read_returns
from benchmarks.rl.oracle import PendulumOracle
from benchmarks.rl.page import write_page
from benchmarks.rl.training import load_agent
from lightning_adv import PGD
from lightning_adv.rl_ext import evaluate_robustness

UNITS_PATH = Path(__file__).with_name("units.json")
EPISODE_COUNT = 20
ENV_COUNT = 32
MAXIMIZER = PGD(steps=3, relative_step_size=1.0)


def get_unit(run: Run, cache_directory: Path) -> list[float]:
    """Return the task's raw unit of radius. It is set once, to the observation standard deviations of a stock agent."""
    units = json.loads(UNITS_PATH.read_text())
    if run.task not in units:
        _, env = load_agent(run._replace(hyperparameters="tuned", variant="stock", seed=0), cache_directory, 1)
        units[run.task] = np.sqrt(env.obs_rms.var).round(4).tolist()
        UNITS_PATH.write_text(json.dumps(units, indent=2) + "\n")
    return units[run.task]


def append_returns(run: Run, attacks: list[str], cache_directory: Path) -> None:
    """Evaluate the agent of `run` under those of `attacks` that have no row yet, and append their rows."""
    finished = read_returns().get(run, {})
    attacks = [name for name in attacks if name not in finished and (name != "oracle" or run.task == "Pendulum-v1")]
    if not attacks:
        return
    agent, env = load_agent(run, cache_directory, ENV_COUNT)
    report = evaluate_robustness(
        agent,
        env,
        RADII[run.task],
        n_episodes=EPISODE_COUNT,
        attacks=[PendulumOracle() if name == "oracle" else name for name in attacks],
        scale=get_unit(run, cache_directory),
        raw_units=True,
        maximizer=MAXIMIZER,
        seed=1000 * (run.seed + 1),
    )
    env.close()
    returns = defaultdict(list)
    for episode in report.episodes:
        returns[episode.attack, episode.eps].append(f"{episode.reward:.1f}")
    with RETURNS_PATH.open("a", newline="") as file:
        rows = [
            [*run, attack, eps, " ".join(values)] for (attack, eps), values in returns.items() if attack not in finished
        ]
        csv.writer(file, lineterminator="\n").writerows(rows)
    print(*run, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--where", nargs="*", default=[], metavar="FIELD=A,B", help=f"filters on {Run._fields}")
    parser.add_argument("--seeds", nargs="+", type=int, help="instead of the grid's; 100 and above are for tuning")
    parser.add_argument("--attacks", nargs="+", default=ATTACKS, choices=ATTACKS)
    parser.add_argument("--cache", type=Path, default=Path("outputs/rl"), help="the directory of trained agents")
    arguments = parser.parse_args()
    filters = dict(condition.split("=") for condition in arguments.where)
    for run in list_runs(arguments.seeds):
        if all(str(getattr(run, field)) in values.split(",") for field, values in filters.items()):
            append_returns(run, arguments.attacks, arguments.cache)
    write_page()


if __name__ == "__main__":
    main()
