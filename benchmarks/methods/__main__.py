"""Trains every method at equal epochs, evaluates it, and writes tables and plots: python -m benchmarks.methods

Weights are kept in --store and metrics in --results. Existing ones are not recomputed.
"""

import argparse
import logging
import warnings
from pathlib import Path

import torch

from benchmarks.methods import report, stages
from benchmarks.methods.experiments import RUNS, build_strided_cnn, load_images
from benchmarks.methods.results import Results

STAGES = ("train", "evaluate", "report")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default="data", help="the torchvision data directory")
    parser.add_argument("--store", type=Path, default="outputs/methods")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.csv"))
    parser.add_argument("--page", type=Path, default="docs/benchmarks/methods.md")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--methods", nargs="+", choices=sorted({run.method for run in RUNS}), help="the default is all")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    results = Results(args.results)
    for run in (run for run in RUNS if not args.methods or run.method in args.methods):
        path = args.store / run.file_name
        pending = {
            name: measure
            for name, measure in stages.get_measurements(run).items()
            if (run, name) not in results.metrics
        }
        if pending and "train" in args.stages and not path.exists():
            net, seconds = stages.train_network(run, *load_images(run.data, "train", args.root, args.store))
            results.add(run, "seconds", seconds)
            torch.save(net.state_dict(), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        if pending and "evaluate" in args.stages and path.exists():
            net = build_strided_cnn(run.data).eval()
            x, y = load_images(run.data, "test", args.root, args.store)
            net.load_state_dict(torch.load(path))
            for name, measure in pending.items():
                count = None if name.endswith("all") else stages.SUBSET_SIZE
                torch.manual_seed(0)
                results.add(run, name, measure(net, x[:count], y[:count]))
    if "report" in args.stages:
        report.write_report(results, args.page)


if __name__ == "__main__":
    main()
