from pathlib import Path

import pytest
import torch

from tests.evaluation.reports import build_report


@pytest.fixture(autouse=True)
def _save_reports():
    build_report().save("a.json")
    build_report(broken_by=[None] * 20).save("b.json")


def test_table_is_printed_as_markdown(run_cli, capsys):
    run_cli("compare", "a.json", "b.json", "--names", "Madry", "TRADES")
    assert capsys.readouterr().out.endswith("| Madry | +50.00% | 0.002 |\n")


@pytest.mark.parametrize(("path", "start"), [("t.md", "| report"), ("t.CSV", '"name"'), ("t.tex", r"\begin{tabular}")])
def test_format_follows_output_extension(run_cli, path, start):
    run_cli("compare", "a.json", "b.json", "--output", path)
    assert Path(path).read_text().startswith(start)


def test_input_check_can_be_disabled(run_cli, capsys):
    build_report(fingerprints=torch.zeros(20)).save("resized.json")
    with pytest.raises(ValueError, match="20 of 20 inputs differ"):
        run_cli("compare", "a.json", "resized.json")
    run_cli("compare", "a.json", "resized.json", "--check_inputs", "false", "--format", "csv")
    assert len(capsys.readouterr().out.splitlines()) == 3


@pytest.mark.parametrize(
    ("options", "message"), [(["--names", "Madry"], "2 distinct names"), (["--output", "b.json"], "of a report")]
)
def test_invalid_options_are_rejected(run_cli, capsys, options, message):
    with pytest.raises(SystemExit):
        run_cli("compare", "a.json", "b.json", *options)
    assert message in capsys.readouterr().err
