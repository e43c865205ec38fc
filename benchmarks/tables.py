"""Markdown tables of benchmark results."""

from collections.abc import Iterable, Sequence


def format_row(cells: Iterable[object]) -> str:
    """Return one table row, for benchmarks that print rows as they are measured."""
    return "| " + " | ".join(map(str, cells)) + " |"


def format_table(columns: Sequence[str], rows: Iterable[Iterable[object]] = ()) -> str:
    """Return a table with a header of `columns`."""
    return "\n".join([format_row(columns), "|---" * len(columns) + "|", *map(format_row, rows)])
