"""`lightning-adv compare`."""

import argparse
import os
from collections.abc import Sequence

from lightning_adv.evaluation.comparison import Comparison, compare_reports
from lightning_adv.utils.io import write_text

_WRITERS = {"markdown": Comparison.to_markdown, "csv": Comparison.to_csv, "latex": Comparison.to_latex}
_FORMAT_BY_EXTENSION = {".csv": "csv", ".tex": "latex"}


def run_compare(arguments: Sequence[str]) -> None:
    """Tabulate reports on the same data, with confidence intervals and paired tests against the first report."""
    parser = argparse.ArgumentParser("lightning-adv compare", description=run_compare.__doc__)
    parser.add_argument("reports", nargs="+", help="Paths or fsspec URLs of JSON reports.")
    parser.add_argument("--names", nargs="+", help="One row name per report. The default is its path.")
    parser.add_argument("--format", choices=_WRITERS, help="The default follows --output's extension, or is markdown.")
    parser.add_argument("--output", help="The path of the table. The default is the standard output.")
    parser.add_argument("--confidence", type=float, default=0.95, help="The level of the intervals.")
    parser.add_argument("--per_class", action="store_true", help="Add a row per class.")
    parser.add_argument(
        "--check_inputs",
        choices=("true", "false"),
        default="true",
        help="Whether to require equal inputs as well as equal labels.",
    )
    options = parser.parse_args(arguments)
    names = options.names or options.reports
    if len(set(names)) != len(names) or len(names) != len(options.reports):
        parser.error(f"expected {len(options.reports)} distinct names, one per report, got {names}")
    if options.output and os.path.splitext(options.output)[1].lower() == ".json":
        parser.error(f"--output {options.output} has the extension of a report; use .md, .csv or .tex")
    comparison = compare_reports(
        dict(zip(names, options.reports, strict=True)),
        confidence=options.confidence,
        per_class=options.per_class,
        check_inputs=options.check_inputs == "true",
    )
    extension = os.path.splitext(options.output or "")[1].lower()
    table = _WRITERS[options.format or _FORMAT_BY_EXTENSION.get(extension, "markdown")](comparison)
    if options.output:
        write_text(options.output, table)
    else:
        print(table, end="")
