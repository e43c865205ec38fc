"""Time `gdat` against its two bare matrix products, and the solvers on a large problem.

OMP_NUM_THREADS=1 python -m benchmarks.linear gdat
OMP_NUM_THREADS=1 python -m benchmarks.linear solvers
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.tables import format_row, format_table
from lightning_adv.linear import Lq, gdat, max_margin, mixed_norm_svm, robust_svm


def generate_separable_data(count: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Gaussian examples that a random hyperplane separates with a margin of 0.5."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, features))
    normal = rng.normal(size=features)
    y = np.sign(x @ normal)
    return x + 0.5 * np.outer(y, normal / np.linalg.norm(normal)), y


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def run_bare_products(x: np.ndarray, steps: int) -> None:
    weights = np.ones(x.shape[1])
    for _ in range(steps):
        x.T @ (x @ weights)


def time_gdat(orders: list[float], steps: int = 100_000) -> None:
    x, y = generate_separable_data(1000, 100)
    # Which memory layout is faster depends on the machine.
    baseline = min(measure_seconds(partial(run_bare_products, np.array(x, order=layout), steps)) for layout in "CF")
    print(f"{steps:,} steps on 1,000 x 100. The bare products take {baseline:.2f} s.")
    threats = [Lq(max_margin(x, y, order).margin / 2, order=order) for order in orders]
    print(format_table(["Loss", *(f"L{order:g}" for order in orders)]))
    for loss in ("exponential", "logistic"):
        times = [measure_seconds(partial(gdat, x, y, threat, steps=steps, loss=loss)) for threat in threats]
        print(format_row([loss, *(f"{seconds / baseline:.2f}" for seconds in times)]))


def time_solvers(orders: list[float], count: int, features: int) -> None:
    x, y = generate_separable_data(count, features)
    print(f"Seconds on {count:,} x {features:,}, at half the margin.")
    print(format_table(["Norm", "`max_margin`", "`robust_svm`", "`mixed_norm_svm`"]))
    for order in orders:
        start = time.perf_counter()
        threat = Lq(max_margin(x, y, order).margin / 2, order=order)
        max_margin_end = time.perf_counter()
        penalty = robust_svm(x, y, threat).penalty
        robust_seconds = time.perf_counter() - max_margin_end
        mixed_seconds = measure_seconds(partial(mixed_norm_svm, x, y, threat, penalty))
        print(
            format_row(
                [
                    f"L{order:g}",
                    *(f"{seconds:.2f}" for seconds in (max_margin_end - start, robust_seconds, mixed_seconds)),
                ]
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["gdat", "solvers"])
    parser.add_argument("--orders", type=float, nargs="+", default=[1, 2, 3, math.inf])
    parser.add_argument("--shape", type=int, nargs=2, default=[10_000, 100], help="for the solvers")
    args = parser.parse_args()
    if args.part == "gdat":
        time_gdat(args.orders)
    else:
        time_solvers(args.orders, *args.shape)
