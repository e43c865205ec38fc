"""Text formatting of reports, shared by the terminal output, the HTML page and comparison tables."""

import math
import reprlib
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_adv.evaluation.report import Report

_MAX_PRINTED_CLASSES = 20
_MAX_PRINTED_VALUES = 4
_INPUT_DOMAIN_KEYS = ("bounds", "mean", "std")
_METRIC_WORDS = {"acc": "accuracy", "miou": "mIoU", "mse": "MSE", "mae": "MAE"}


def format_report(report: Report) -> str:
    """Return the text that `print(report)` shows."""
    title = f"{report.count:,} examples under {format_threat_model(report)}, attacked by {report.attack}"
    sections = [[escape_text(title), *_format_metric_lines(report)]]
    if report.members:
        header = ["union member", *map(format_metric_name, report.metrics)]
        rows = [[name, *format_metrics(member)] for name, member in report.members.items()]
        sections.append(align_columns([header, *rows]))
    if report.labels is not None:
        sections.append(_format_class_lines(report))
    if report.radii:
        rows = [[format_epsilon(eps), f"{accuracy:.2%}"] for eps, accuracy in zip(*report.curve(), strict=True)]
        sections.append(align_columns([["epsilon", "robust"], *rows]))
    footer = [f"Note: {finding}" for finding in report.findings]
    footer.append(", ".join(f"{name}={value}" for name, value in format_conditions(report).items()))
    footer.append(format_provenance(report))
    sections.append([_wrap(escape_text(line)) for line in footer])
    return "\n\n".join("\n".join(lines) for lines in sections)


def format_threat_model(report: Report) -> str:
    """Return the threat model and the attacker's goal, such as `Linf(eps=8/255), targeted`."""
    parts = [format_value(report.threat)]
    if report.targets is not None:
        parts.append("targeted")
    if report.conditions.get("surrogate"):
        parts.append(f"transferred from {report.conditions['surrogate']}")
    return ", ".join(parts)


def format_conditions(report: Report) -> dict[str, str]:
    """Return the input domain, the task and `report.conditions` as text by name."""
    conditions = {**get_input_domain(report.threat), "task": report.task, **report.conditions}
    return {name: format_value(value) for name, value in conditions.items()}


def format_provenance(report: Report) -> str:
    """Return the seed, duration and library versions."""
    versions = (f"{name} {version}" for name, version in report.versions.items())
    return ", ".join([f"seed {report.seed}", f"{report.seconds:.1f} s", *versions])


def get_input_domain(threat: dict[str, Any]) -> dict[str, Any]:
    """Return `bounds`, `mean` and `std` of a threat config. The members of a union share theirs."""
    match threat.get("threats"):
        case [dict() as member, *_]:
            return get_input_domain(member)
    return {key: threat.get(key) for key in _INPUT_DOMAIN_KEYS}


def format_value(value: Any) -> str:
    """Return a JSON value as short text. A config becomes a constructor call without its input domain."""
    match value:
        case float():
            return f"{value:.6g}"
        case "Infinity" | "-Infinity":
            return str(float(value))
        case {"name": name, **options}:
            arguments = (
                f"{key}={format_epsilon(option) if key == 'eps' else format_value(option)}"
                for key, option in options.items()
                if option is not None and key not in (*_INPUT_DOMAIN_KEYS, "per")
            )
            return f"{name}({', '.join(arguments)})"
        case list() | tuple() if len(value) > _MAX_PRINTED_VALUES and not isinstance(value[0], dict):
            return f"[{format_value(value[0])}, ... {len(value):,} values]"
        case list() | tuple():
            return f"[{', '.join(map(format_value, value))}]"
        case dict():
            return reprlib.repr(value)
    return str(value)


def format_epsilon(eps: Any) -> str:
    """Return `eps` as text: as a fraction of 255 if it is one and has no short decimal form."""
    is_fraction = isinstance(eps, float) and 0 < eps < 1 and math.isclose(eps * 255, round(eps * 255), rel_tol=1e-9)
    return f"{round(eps * 255)}/255" if is_fraction and round(eps * 255) % 51 else format_value(eps)


def format_metric_name(metric: str) -> str:
    """Return the display name of a metric key: `robust accuracy` for `robust_acc`."""
    return " ".join(_METRIC_WORDS.get(word, word) for word in metric.split("_"))


def format_metric(metric: str, value: float) -> str:
    """Return an accuracy or mIoU as a percentage, and any other metric with four significant digits."""
    return f"{value:.2%}" if metric.endswith(("_acc", "_miou")) else f"{value:.4g}"


def format_metrics(report: Report) -> list[str]:
    """Return the values of `report.metrics` as text."""
    return [format_metric(metric, value) for metric, value in report.metrics.items()]


def format_interval(report: Report, metric: str) -> str:
    """Return the 95% confidence interval of `metric` as text, or an empty string if it has none."""
    interval = report.compute_interval(metric)
    return "" if interval is None else " to ".join(format_metric(metric, limit) for limit in interval)


def escape_text(text: str) -> str:
    """Return `text` with line breaks and other non-printable characters as escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line per row, with the first column left-aligned and the others right-aligned."""
    cells = [[escape_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]) for row in cells]


def _format_metric_lines(report: Report) -> list[str]:
    lines = []
    for metric, value in report.metrics.items():
        line = f"{escape_text(format_metric_name(metric)):16} {format_metric(metric, value):>7}"
        interval = format_interval(report, metric)
        lines.append(f"{line}   95% interval {interval}" if interval else line)
    label = "worst case from" if report.task_metrics else "attack successes"
    counts = ", ".join(f"{escape_text(name)} {count:,}" for name, count in report.broken.items())
    return [*lines, f"{label:16} {counts or 'none'}"]


def _format_class_lines(report: Report) -> list[str]:
    classes = report.per_class
    title = "class"
    if len(classes) > _MAX_PRINTED_CLASSES:
        title = f"weakest of {len(classes):,} classes"
        classes = sorted(classes, key=lambda row: row.robust_accuracy)[:10]
    rows = [
        [row.name, f"{row.examples:,}", f"{row.clean_accuracy:.2%}", f"{row.robust_accuracy:.2%}"] for row in classes
    ]
    return align_columns([[title, "examples", "clean", "robust"], *rows])


def _wrap(line: str) -> str:
    return textwrap.fill(line, 100, subsequent_indent="      ", break_long_words=False, break_on_hyphens=False)
