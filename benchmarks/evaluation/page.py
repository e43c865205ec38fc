"""Print the table of docs/benchmarks/evaluation.md, and with --plot draw the curve of the evaluation guide.

python -m benchmarks.evaluation.page [--plot]
"""

import argparse

import torch
from matplotlib.figure import Figure

from benchmarks.evaluation.cases import CASES, load_model
from benchmarks.evaluation.compare import read_results
from benchmarks.tables import format_table
from lightning_adv import Linf, evaluate

COLUMNS = (
    "Model",
    "Threat model",
    "Examples",
    "PGD-20",
    "AutoAttack",
    "Ensemble",
    "AutoAttack, s",
    "Ensemble, s",
    "Speedup",
)
CURVE_LABELS = {"mnist-pgd": "PGD-7 at 0.3", "one-step": "one step at 0.3", "mnist-certified": "certified at 0.1"}


def format_results() -> str:
    results = read_results()
    rows = []
    for name, case in CASES.items():
        threat = f"{type(case.threat).__name__} {case.threat.eps:.3g}"
        for count in sorted(count for key, count, tool in results if (key, tool) == (name, "pyautoattack")):
            measurements = [results[name, count, tool] for tool in ("PGD-20", "pyautoattack", "ensemble")]
            accuracies = [f"{100 * robust_count / count:.1f}" for robust_count, _ in measurements]
            _, reference_seconds, seconds = (seconds for _, seconds in measurements)
            times = [f"{reference_seconds:.3g}", f"{seconds:.3g}", f"{reference_seconds / seconds:.1f}x"]
            rows.append([name, threat, f"{count:,}", *accuracies, *times])
    return format_table(COLUMNS, rows)


def plot_curves() -> None:
    axes = Figure(figsize=(5.5, 3.5), layout="constrained").subplots()
    for name, label in CURVE_LABELS.items():
        evaluate(load_model(name), CASES[name].data(False), Linf(0.4), max_examples=100, curve=True).plot(axes, label)
    axes.set_title("Three MNIST models by how they were trained, 100 images", fontsize=10)
    axes.figure.savefig("docs/images/robust-accuracy-curve.png", dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", action="store_true")
    torch.set_num_threads(1)
    print(format_results())
    if parser.parse_args().plot:
        plot_curves()


if __name__ == "__main__":
    main()
