"""Rewrites the marked tables of docs/benchmarks/rl.md from returns.csv."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.rl.grid import ATTACKS, FIRST_TUNING_SEED, read_returns
from benchmarks.tables import format_table

PAGE_PATH = Path(__file__).parents[2] / "docs/benchmarks/rl.md"
MIN_BOOTSTRAP_SEEDS = 5


def format_mean(values: list[float]) -> str:
    """Return the mean over seeds, with a 95% bootstrap interval or, for few seeds, with the values themselves."""
    if len(values) < MIN_BOOTSTRAP_SEEDS:
        return f"{np.mean(values):.0f} ({', '.join(f'{value:.0f}' for value in values)})"
    means = np.random.default_rng(0).choice(values, (10_000, len(values))).mean(1)
    return "{:.0f} [{:.0f}, {:.0f}]".format(np.mean(values), *np.quantile(means, [0.025, 0.975]))


def create_tables() -> dict[str, str]:
    """Return the tables by marker. A row covers the seeds that the stock agent has finished too."""
    means = {run: {name: values.mean() for name, values in row.items()} for run, row in read_returns().items()}
    cells = defaultdict(list)
    for run in sorted(means, key=lambda run: (*run[:3], run.variant != "stock", *run[3:])):
        if run.seed < FIRST_TUNING_SEED and run._replace(variant="stock") in means:
            cells[run[:4]].append(run)
    summary_rows = []
    attack_rows = []
    for cell, runs in cells.items():
        # Variants are comparable only under the attacks that all of their agents have finished.
        peers = [run for other, other_runs in cells.items() if other[:3] == cell[:3] for run in other_runs]
        attacks = [name for name in ATTACKS if all(name in means[run] for run in peers)]
        worst = [min(means[run][name] for name in attacks) for run in runs]
        stock_worst = [min(means[run._replace(variant="stock")][name] for name in attacks) for run in runs]
        gain = "" if cell[3] == "stock" else format_mean(np.subtract(worst, stock_worst))
        clean = format_mean([means[run]["clean"] for run in runs])
        summary_rows.append([*cell, len(runs), clean, format_mean(worst), gain])
        attack_means = {name: f"{np.mean([means[run][name] for run in runs]):.0f}" for name in attacks}
        attack_rows.append([*cell, *(attack_means.get(name, "") for name in ATTACKS)])
    keys = ["Algorithm", "Task", "Hyperparameters", "Variant"]
    return {
        "summary": format_table([*keys, "Seeds", "Clean", "Worst attack", "Gain over stock"], summary_rows),
        "attacks": format_table([*keys, *ATTACKS], attack_rows),
    }


def write_page() -> None:
    text = PAGE_PATH.read_text()
    for name, table in create_tables().items():
        text = re.sub(f"(?s)<!-- {name} -->.*?<!-- end -->", f"<!-- {name} -->\n\n{table}\n\n<!-- end -->", text)
    PAGE_PATH.write_text(text)
