"""The default evaluation against AutoAttack's reference implementation, on one thread.

    python -m benchmarks.evaluation.compare [CASE[:EXAMPLES] ...] [--tools ...]

Rows that are already in `results.csv` are not measured again; delete them to repeat a measurement. With
`--device cuda`, wall-clock times are printed and not stored.
"""

import argparse
import csv
import math
import time
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.evaluation.cases import CASES, load_model
from lightning_adv import PGD, Threat, evaluate
from lightning_adv.evaluation.config import AttackSpec

RESULTS_PATH = Path(__file__).with_name("results.csv")
COLUMNS = ("case", "examples", "tool", "robust", "seconds")
DEFAULT_EXAMPLE_COUNT = 500
EXAMPLE_COUNTS = {
    "tabular": 1000,
    "defenseless": 1000,
    "mnist-trades": 100,
    "l1": 100,
    "residual-linf": 200,
    "residual-l2": 200,
    "residual-l1": 80,
    "tabular-l2": 60,
}


def run_pyautoattack(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> int:
    """Return the number of robust examples."""
    from pyautoattack import AutoAttack

    if x.ndim == 2:  # It accepts only images.
        side = math.isqrt(x.shape[1])
        model = nn.Sequential(nn.Flatten(), model)
        x = x.view(-1, 1, side, side)
    attack = AutoAttack(model, norm=type(threat).__name__, eps=threat.eps, seed=0, device=x.device)
    x_adv, _ = attack.run_standard_evaluation(x, y, batch_size=len(x) if x.is_cuda else 250)
    return int((model(x_adv).argmax(1) == y).sum())


def run_evaluate(attack: AttackSpec, model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> int:
    """Return the number of robust examples."""
    return int(evaluate(model, (x, y), threat, attack, progress=False).robust.sum())


TOOLS = {
    "pyautoattack": run_pyautoattack,
    "ensemble": partial(run_evaluate, "ensemble"),
    "autoattack": partial(run_evaluate, "autoattack"),
    "PGD-20": partial(run_evaluate, PGD(steps=20)),
}


def read_results() -> dict[tuple[str, int, str], tuple[int, float]]:
    """Return the robust count and the seconds by case, number of examples and tool."""
    rows = csv.DictReader(RESULTS_PATH.read_text().splitlines()) if RESULTS_PATH.exists() else []
    return {
        (row["case"], int(row["examples"]), row["tool"]): (int(row["robust"]), float(row["seconds"])) for row in rows
    }


def measure_case(name: str, count: int, tool: str) -> None:
    """Add one row to the results, with the processor time."""
    model = load_model(name)
    x, y = CASES[name].data(False)
    start = time.process_time()
    robust_count = TOOLS[tool](model, x[:count], y[:count], CASES[name].threat)
    results = read_results() | {(name, count, tool): (robust_count, round(time.process_time() - start, 2))}
    with RESULTS_PATH.open("w", newline="") as file:
        rows = [key + value for key, value in sorted(results.items())]
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])


def print_result(name: str, tool: str, robust_count: int, count: int, seconds: float) -> None:
    print(f"{name:16} {tool:13} {robust_count:5} of {count:5} robust {seconds:8.1f} s", flush=True)


def compare_wall_clock(name: str, model: nn.Module, x: Tensor, y: Tensor, threat: Threat, tools: list[str]) -> None:
    """Print each tool's result and wall-clock time, for a model on a GPU."""
    for tool in tools:
        start = time.perf_counter()
        robust_count = TOOLS[tool](model, x, y, threat)
        print_result(name, tool, robust_count, len(x), time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=["pyautoattack", "ensemble", "PGD-20"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for case in arguments.cases:
        name, _, given_count = case.partition(":")
        count = int(given_count or EXAMPLE_COUNTS.get(name, DEFAULT_EXAMPLE_COUNT))
        if arguments.device == "cuda":
            x, y = (tensor[:count].cuda() for tensor in CASES[name].data(False))
            compare_wall_clock(name, load_model(name).cuda(), x, y, CASES[name].threat, arguments.tools)
            continue
        for tool in arguments.tools:
            if (name, count, tool) not in read_results():
                measure_case(name, count, tool)
            robust_count, seconds = read_results()[name, count, tool]
            print_result(name, tool, robust_count, count, seconds)


if __name__ == "__main__":
    main()
