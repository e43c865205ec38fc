"""The tables and plots of docs/benchmarks/methods.md."""

import re
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.methods import experiments
from benchmarks.methods.experiments import CIFAR, FASHION, MAIN_METHODS, METHODS, PEER, RADII, ROTATIONS, Run
from benchmarks.methods.results import Results
from benchmarks.tables import format_table

_DATASET_NAMES = {FASHION: "Fashion-MNIST", CIFAR: "CIFAR-10"}
_ATTACK_COLUMNS = {
    "clean": "Clean",
    "fgsm": "FGSM",
    "pgd": "PGD-20",
    "cw": "CW-inf",
    "full": "Full",
    "seconds": "Seconds",
}
_ROTATION_COLUMNS = {"clean all": "Upright", "average all": "Average", "worst of 10": "Worst of 10"}
_ROTATION_COLUMNS |= {"worst of 100": "Worst of 100", "seconds": "Seconds"}


def write_report(results: Results, page: Path) -> None:
    """Replace the table that follows each `<!-- name -->` in `page`, and draw the plots into `docs/images/`."""
    tables = {
        FASHION: _format_comparison(results, FASHION, "0.1", METHODS, _ATTACK_COLUMNS),
        CIFAR: _format_comparison(results, CIFAR, "8/255", MAIN_METHODS, _ATTACK_COLUMNS),
        ROTATIONS: _format_comparison(results, FASHION, ROTATIONS, experiments.ROTATION_SETTINGS, _ROTATION_COLUMNS),
        "fast": _format_fast_table(results),
    }
    text = page.read_text(encoding="utf-8")
    for name, table in tables.items():
        text = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", rf"\g<1>{table}\n", text)
    page.write_text(text, encoding="utf-8")
    for name, figure in {"trade-off": _plot_trade_off(results), "rotations": _plot_rotations(results)}.items():
        figure.savefig(page.parents[1] / f"images/methods-{name}.png", dpi=100)


def _format_cell(values: list[float], metric: str = "") -> str:
    """Format the mean over seeds, plus or minus half their range."""
    if not values:
        return ""
    if metric == "seconds":
        return f"{mean(values):.0f}"
    return f"{mean(values):.1f}" + f" ± {(max(values) - min(values)) / 2:.1f}" * (len(values) > 1)


def _format_comparison(
    results: Results, data: str, radius: str, methods: Iterable[str], metrics: dict[str, str]
) -> str:
    rows = [
        [method, *(_format_cell(results.get_seed_values(data, method, radius, metric), metric) for metric in metrics)]
        for method in methods
    ]
    return format_table(["Training", *metrics.values()], rows)


def _format_fast_table(results: Results) -> str:
    metrics = ("clean all", "pgd all", "full", "seconds")
    rows = []
    for data, radii in RADII.items():
        for radius in radii:
            for method in ("Madry", PEER, "Fast"):
                values = [results.get_seed_values(data, method, radius, metric) for metric in metrics]
                if any(values):
                    rows.append(
                        [
                            _DATASET_NAMES[data],
                            radius,
                            method,
                            len(values[0]),
                            *map(_format_cell, values, metrics, strict=True),
                        ]
                    )
    return format_table(["Data", "Radius", "Training", "Seeds", "Clean", "PGD-20", "Full", "Seconds"], rows)


def _plot_trade_off(results: Results) -> Figure:
    def plot_curve(axes: Any, runs: dict[str, Run], robust: str, label: str, **style: Any) -> None:
        def get_metric_name(run: Run) -> str:
            return "pgd all" if run.radius == "0.1" else robust

        keys = {name: ((run, "clean all"), (run, get_metric_name(run))) for name, run in runs.items()}
        points = {name: [results.metrics.get(key, float("nan")) for key in pair] for name, pair in keys.items()}
        axes.plot(*zip(*points.values(), strict=True), marker="o", label=label, **style)
        for name, point in points.items():
            axes.annotate(name, point, (5, 5), textcoords="offset points", fontsize=9)

    figure = Figure((10, 4), layout="constrained")
    by_beta, by_radius = figure.subplots(1, 2)
    betas = {f"β = {beta}": run for beta, run in zip(experiments.BETAS, experiments.BETA_SWEEP, strict=True)}
    radii = {"0" if run.method == "clean" else run.radius: run for run in experiments.RADIUS_SWEEP}
    plot_curve(by_beta, betas, "pgd all", "TRADES")
    plot_curve(by_beta, {"": Run(FASHION, "Madry", "0.1")}, "pgd all", "Madry", linestyle="")
    plot_curve(by_radius, radii, "pgd at 0.1 all", "Attacked at 0.1")
    plot_curve(by_radius, dict(list(radii.items())[1:]), "pgd all", "Attacked at the training radius")
    for axes, title in ((by_beta, "TRADES' weight, at radius 0.1"), (by_radius, "Madry's training radius")):
        axes.set(title=title, xlabel="Clean accuracy, %", ylabel="Accuracy under PGD-20, %")
        axes.margins(0.12)
        axes.legend()
    return figure


def _plot_rotations(results: Results) -> Figure:
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(-30, 30, color="0.93")
    for run in experiments.ROTATION_RUNS:
        accuracies = [results.metrics.get((run, f"angle {degrees}"), float("nan")) for degrees in experiments.ANGLES]
        axes.plot(experiments.ANGLES, accuracies, label=run.method)
    axes.set(xlabel="Angle, degrees (shaded: threat model)", ylabel="Accuracy, %", ylim=(0, 100))
    axes.legend(title="Training", loc="lower center")
    return figure
