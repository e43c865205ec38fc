"""The runs of the RL benchmark, and the CSV file of their episode returns."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_adv.rl_ext.evaluation import DEFAULT_ATTACKS

RETURNS_PATH = Path(__file__).with_name("returns.csv")

ATTACKS = (*DEFAULT_ATTACKS, "oracle")
"""The oracle applies to Pendulum only."""

TASKS = {
    "DDPG": ["Pendulum-v1", "InvertedPendulum-v5", "HalfCheetah-v5", "Hopper-v5"],
    "TRPO": ["Swimmer-v5", "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5"],
    "PPO": ["HalfCheetah-v5", "Hopper-v5"],
    "TD3": ["Pendulum-v1", "InvertedPendulum-v5"],
    "SAC": ["Pendulum-v1", "InvertedPendulum-v5"],
}
ON_POLICY_ALGORITHMS = ("TRPO", "PPO")
RADII = {
    "Pendulum-v1": 0.2,
    "InvertedPendulum-v5": 0.2,
    "Swimmer-v5": 0.3,
    "HalfCheetah-v5": 0.15,
    "Hopper-v5": 0.075,
    "Walker2d-v5": 0.15,
    "Ant-v5": 0.075,
}
"""In multiples of the task's entry in units.json. Each at least halves a stock agent's return or doubles its cost."""

VARIANTS = {
    "stock": None,
    "smooth": {},
    "penalty-only": {"worst_case_fraction": 0.0, "smooth_strength": 0.1},
    "worst-case": {"worst_case_fraction": 0.5, "smooth_strength": 0.01},
}
"""The smooth agent's arguments. `"smooth"` is the package's default."""

FIRST_TUNING_SEED = 100
"""Seeds from this one on are for choosing defaults, and the tables omit them."""


class Run(NamedTuple):
    algorithm: str
    task: str
    hyperparameters: str
    """`"tuned"` for those in training.py, or `"sb3"` for the defaults of the stock class."""
    variant: str
    seed: int


def list_runs(seeds: list[int] | None = None) -> list[Run]:
    """Return the grid seed by seed, so that an interrupted benchmark has the same seeds in most cells."""
    alternatives = {"DDPG": ["penalty-only"], "TD3": ["worst-case"], "SAC": ["worst-case"]}
    return [
        Run(algorithm, task, hyperparameters, variant, seed)
        for seed in seeds or range(8)
        for hyperparameters in ("tuned", "sb3")
        for algorithm, tasks in TASKS.items()
        if seeds or seed < 5 or algorithm == "TRPO"
        for task in tasks
        for variant in ("stock", "smooth", *alternatives.get(algorithm, ()))
    ]


def read_returns() -> dict[Run, dict[str, np.ndarray]]:
    """Return the episode returns of each finished run, by attack."""
    returns = defaultdict(dict)
    with RETURNS_PATH.open() as file:
        for row in csv.DictReader(file):
            run = Run(row["algorithm"], row["task"], row["hyperparameters"], row["variant"], int(row["seed"]))
            returns[run][row["attack"]] = np.array(row["returns"].split(), dtype=float)
    return dict(returns)
