"""The peak memory of an evaluation by data set size, with one process per size.

python -m benchmarks.evaluation.memory [EXAMPLES ...]
"""

import argparse
import multiprocessing
import resource
import time

import torch

from benchmarks.evaluation.cases import CASES, load_model
from lightning_adv import evaluate


def _get_peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_memory(count: int, name: str) -> None:
    torch.set_num_threads(1)
    model = load_model(name)
    x, y = CASES[name].data(False)
    index_batches = (torch.arange(first, first + 250) % len(x) for first in range(0, count, 250))
    initial_mib = _get_peak_mib()
    start = time.process_time()
    report = evaluate(model, ((x[rows], y[rows]) for rows in index_batches), CASES[name].threat, progress=False)
    seconds = time.process_time() - start
    print(f"{count:8,} examples {report.robust_accuracy:7.2%} {seconds:7.1f} s", end=" ")
    print(f"peak {_get_peak_mib():,.0f} MiB, {initial_mib:,.0f} before", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="*", type=int, default=[10_000, 100_000])
    parser.add_argument("--case", choices=CASES, default="defenseless")
    arguments = parser.parse_args()
    for count in arguments.examples:
        process = multiprocessing.get_context("spawn").Process(target=measure_memory, args=(count, arguments.case))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
