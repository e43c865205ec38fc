"""Tables that compare reports on the same data, with confidence intervals and paired tests."""

import csv
import io
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
lazy from scipy.special import bdtr, stdtr

from lightning_adv.evaluation import report_text
from lightning_adv.evaluation.fingerprint import FILE_DIGEST_KEY, find_mismatches
from lightning_adv.evaluation.report import Report
from lightning_adv.utils.io import PathLike

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # Braces keep a row's first character from being read as an argument of the preceding \\.
    **{character: f"{{{character}}}" for character in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "--": "-{}-{}",
}
_FORMULA_PREFIXES = ("=", "+", "-", "@")


class ComparisonRow(NamedTuple):
    """The result of one report under one threat model.

    Attributes:
        name: The report's name.
        threat: The threat model, as text.
        attack: The attack or recipe, as text.
        class_name: The class that the row is restricted to, or `None` for all examples.
        examples: The number of examples.
        metrics: The values by metric name.
        intervals: The confidence intervals by metric name; `None` where a metric has none.
        baseline: The name of the first report with the same threat model, or `None` in that report's own row.
        difference: The tested metric minus the baseline's.
        p_value: The two-sided p-value of the paired test, not adjusted for multiple comparisons.
    """

    name: str
    threat: str
    attack: str
    class_name: str | None
    examples: int
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float] | None]
    baseline: str | None = None
    difference: float | None = None
    p_value: float | None = None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_reports`. Printing it gives the Markdown table.

    Attributes:
        rows: One row per report and threat model, and per class if requested.
        tested_metric: The metric of `difference` and `p_value`: `robust_acc`, or `robust_mse` for regression.
        confidence: The level of the intervals.
    """

    rows: list[ComparisonRow]
    tested_metric: str
    confidence: float

    def to_markdown(self) -> str:
        """Return a Markdown table."""
        header, *rows = ([_escape_markdown(cell) for cell in row] for row in self._format_cells())
        return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])

    def to_latex(self) -> str:
        """Return a LaTeX `tabular` that requires no package."""
        cells = self._format_cells()
        header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in cells)
        begin = rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}"
        return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])

    def to_csv(self) -> str:
        """Return CSV with unrounded numbers. Text that a spreadsheet would evaluate gets a leading apostrophe."""
        metrics = list(self.rows[0].metrics)
        metric_columns = [metric + suffix for metric in metrics for suffix in ("", "_lower", "_upper")]
        test_columns = ["baseline", f"{self.tested_metric}_difference", "p_value"]
        table: list[list[object]] = [["name", "threat", "attack", "class", "examples", *metric_columns, *test_columns]]
        for row in self.rows:
            cells: list[object] = [row.name, row.threat, row.attack, row.class_name, row.examples]
            for metric in metrics:
                cells += [row.metrics[metric], *(row.intervals[metric] or (None, None))]
            table.append([*cells, row.baseline, row.difference, row.p_value])
        buffer = io.StringIO()
        writer = csv.writer(buffer, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
        writer.writerows(map(_escape_formula, cells) for cells in table)
        return buffer.getvalue()

    def __str__(self) -> str:
        return self.to_markdown()

    def _format_cells(self) -> list[list[str]]:
        """Return the header and rows as text, without the columns that are empty in every row."""
        metrics = list(self.rows[0].metrics)
        level = f"{100 * self.confidence:g}% CI"
        names = [f"{report_text.format_metric_name(metric)} ({level})" for metric in metrics]
        table = [["report", "threat model", "attack", "class", "examples", *names, "baseline", "difference", "p"]]
        for row in self.rows:
            cells = [row.name, row.threat, row.attack, row.class_name or "", f"{row.examples:,}"]
            cells += [_format_estimate(metric, row.metrics[metric], row.intervals[metric]) for metric in metrics]
            table.append([*cells, *self._format_test(row)])
        columns = [column for column in zip(*table, strict=True) if any(column[1:])]
        return [[report_text.escape_text(cell) for cell in row] for row in zip(*columns, strict=True)]

    def _format_test(self, row: ComparisonRow) -> list[str]:
        if row.baseline is None or row.difference is None:
            return ["", "", ""]
        difference = report_text.format_metric(self.tested_metric, row.difference)
        p_value = "" if row.p_value is None else f"{row.p_value:.2g}"
        return [row.baseline, f"+{difference}" if row.difference > 0 else difference, p_value]


def compare_reports(
    reports: Mapping[str, Report | PathLike] | Sequence[PathLike],
    *,
    confidence: float = 0.95,
    per_class: bool = False,
    check_inputs: bool = True,
) -> Comparison:
    """Tabulate reports on the same examples, and test each against the first one with the same threat model.

    The paired test is McNemar's exact test for classification, and the paired t-test on per-example values for dense
    and regression tasks. Each member of a union gets a row of its own.

    Args:
        reports: Reports or their paths by name, or a sequence of paths, which are also the names.
        confidence: The level of the intervals.
        per_class: Whether to add a row per class.
        check_inputs: Whether to require equal inputs as well as equal labels. Pass `False` if the models received the
            same examples at different resolutions or with different tokenizers.

    Raises:
        ValueError: If the reports differ in task, examples or example order.
    """
    if isinstance(reports, str | os.PathLike) or not reports:
        raise ValueError(f"reports must be a non-empty mapping or sequence, got {reports!r}.")
    if not isinstance(reports, Mapping):
        if any(isinstance(report, Report) for report in reports):
            raise TypeError("reports must map names to Report objects, such as {'baseline': report}.")
        reports = {os.fspath(path): path for path in reports}
    loaded = {str(name): each if isinstance(each, Report) else Report.load(each) for name, each in reports.items()}
    _validate_same_data(loaded, check_inputs)
    tested_metric = "robust_acc" if "robust_acc" in next(iter(loaded.values())).metrics else "robust_mse"
    groups: dict[tuple[str, str, int | None], list[tuple[str, Report]]] = {}
    for name, report in loaded.items():
        for member in (report, *report.members.values()):
            threat = report_text.format_threat_model(member)
            # The text abbreviates a per-feature epsilon.
            epsilon = str(member.threat.get("eps"))
            subsets = _split_by_class(member) if per_class else {}
            for index, subset in [(None, member), *subsets.items()]:
                groups.setdefault((threat, epsilon, index), []).append((name, subset))
    rows = []
    for (threat, _, index), group in groups.items():
        baseline_name, baseline = group[0]
        for name, report in group:
            intervals = {metric: report.compute_interval(metric, confidence) for metric in report.metrics}
            class_name = None if index is None else report.get_class_name(index)
            row = ComparisonRow(name, threat, report.attack, class_name, report.count, report.metrics, intervals)
            if name != baseline_name:
                difference = report.metrics[tested_metric] - baseline.metrics[tested_metric]
                p_value = _compute_p_value(*(each.get_example_values(tested_metric) for each in (report, baseline)))
                row = row._replace(baseline=baseline_name, difference=difference, p_value=p_value)
            rows.append(row)
    return Comparison(rows, tested_metric, confidence)


def _validate_same_data(reports: dict[str, Report], check_inputs: bool) -> None:
    unverified = [name for name, report in reports.items() if report.fingerprints is None]
    if check_inputs and unverified:
        warnings.warn(f"{unverified} hold no input fingerprints, so only their labels are checked.", stacklevel=3)
    # A report with fingerprints is the reference if there is one.
    reference_name, *other_names = sorted(reports, key=unverified.__contains__)
    for name in other_names:
        if difference := _describe_difference(reports[reference_name], reports[name], check_inputs):
            raise ValueError(f"The reports {reference_name!r} and {name!r} are of different data sets: {difference}")


def _describe_difference(first: Report, second: Report, check_inputs: bool) -> str | None:
    if first.metrics.keys() != second.metrics.keys():
        return f"their tasks are {first.task!r} and {second.task!r}."
    if first.count != second.count:
        return f"they have {first.count:,} and {second.count:,} examples."
    if first.labels is not None and second.labels is not None:
        pairs = zip(first.labels.tolist(), second.labels.tolist(), strict=True)
        for index, (first_label, second_label) in enumerate(pairs):
            if first_label != second_label:
                return f"example {index} has the labels {first_label} and {second_label}. Is a loader shuffled?"
    digest = first.conditions.get(FILE_DIGEST_KEY)
    if digest is not None and digest == second.conditions.get(FILE_DIGEST_KEY):
        return None
    if check_inputs and first.fingerprints is not None and second.fingerprints is not None:
        indices = find_mismatches(first.fingerprints, second.fingerprints)
        if len(indices):
            return (
                f"{len(indices):,} of {first.count:,} inputs differ, starting at example {int(indices[0])}. "
                "If only their preprocessing differs, set check_inputs to false."
            )
    return None


def _split_by_class(report: Report) -> dict[int, Report]:
    """Return reports that hold the labels and attack results of one class each."""
    if report.labels is None:
        raise ValueError(f"per_class=True requires a classification task, got task={report.task!r}.")
    subsets = {}
    for index, *_ in report.per_class:
        mask = report.labels == index if report.labels.ndim == 1 else report.labels[:, index] == 1
        broken_by = [report.broken_by[row] for row in mask.nonzero()[:, 0].tolist()]
        subsets[index] = replace(report, labels=report.labels[mask], broken_by=broken_by)
    return subsets


def _compute_p_value(first: Tensor | None, second: Tensor | None) -> float | None:
    if first is None or second is None:
        return None
    if first.dtype == torch.bool:
        discordant_counts = int((first & ~second).sum()), int((second & ~first).sum())
        return min(1.0, 2 * float(bdtr(min(discordant_counts), sum(discordant_counts), 0.5)))
    differences = first.double() - second.double()
    differences = differences[~differences.isnan()]
    if len(differences) < 2:
        return None
    statistic = (differences.mean() / differences.std() * len(differences) ** 0.5).nan_to_num(0.0)
    return 2 * float(stdtr(len(differences) - 1, -abs(statistic.item())))


def _format_estimate(metric: str, value: float, interval: tuple[float, float] | None) -> str:
    text = report_text.format_metric(metric, value)
    if interval is None:
        return text
    lower, upper = (report_text.format_metric(metric, limit).removesuffix("%") for limit in interval)
    return f"{text} ({lower}, {upper})"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    return re.sub("|".join(map(re.escape, _LATEX_ESCAPES)), lambda match: _LATEX_ESCAPES[match[0]], text)


def _escape_formula(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = report_text.escape_text(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
