import csv
import io
from pathlib import Path

import pytest
import torch
from scipy import stats

from lightning_adv import L2, Linf
from lightning_adv.evaluation import compare_reports
from lightning_adv.evaluation.fingerprint import compute_fingerprints, find_mismatches
from tests.evaluation.reports import build_dense_report, build_regression_report, build_report, build_union_report


def build_improved_report(**fields):
    """Compared with `build_report`, 8 more examples are robust and 1 fewer is."""
    return build_report(broken_by=["clean"] * 2 + [None] * 17 + ["PGD"], **fields)


def test_classification_uses_exact_mcnemar_test():
    comparison = compare_reports({"base": build_report(), "new": build_improved_report(), "same": build_report()})
    base, new, same = comparison.rows
    assert (base.baseline, base.p_value) == (None, None)
    assert (new.baseline, new.difference) == ("base", pytest.approx(0.35))
    assert new.p_value == pytest.approx(2 * (1 + 9) / 2**9)
    assert (same.difference, same.p_value) == (0, 1)
    assert new.intervals["robust_acc"] == pytest.approx(stats.binomtest(17, 20).proportion_ci())


def test_regression_uses_paired_t_test():
    errors = [0.5, 1.0, 2.75, 4.0]
    reports = {"base": build_regression_report(), "new": build_regression_report(errors)}
    _, new, same = compare_reports(reports | {"same": reports["base"]}).rows
    assert new.p_value == pytest.approx(stats.ttest_rel(errors, [1, 2, 3, 6]).pvalue)
    assert (new.difference, same.p_value) == (-0.9375, 1)


def test_dense_table_has_miou_without_interval():
    comparison = compare_reports({"a": build_dense_report(), "b": build_dense_report()}, check_inputs=False)
    assert "| 60.00% | 20.00% | a | 0.00% | 1 |" in comparison.to_markdown()


def test_rows_are_tested_within_their_threat_model():
    rows = compare_reports({"union": build_union_report(), "l2": build_report(threat=L2(0.5).to_config())}).rows
    assert [(row.name, row.baseline) for row in rows] == [("union", None)] * 3 + [("l2", "union")]
    assert (rows[-1].threat, rows[-1].difference) == ("L2(eps=0.5)", -0.5)


def test_markdown_table():
    assert compare_reports({"a|b": build_report(), "<i>_": build_improved_report()}).to_markdown().splitlines() == [
        "| report | threat model | attack | examples | clean accuracy (95% CI) | robust accuracy (95% CI) "
        "| baseline | difference | p |",
        "| --- " * 9 + "|",
        r"| a\|b | Linf(eps=8/255) | Ensemble() | 20 | 80.00% (56.34, 94.27) | 50.00% (27.20, 72.80) |  |  |  |",
        r"| \<i\>\_ | Linf(eps=8/255) | Ensemble() | 20 | 90.00% (68.30, 98.77) | 85.00% (62.11, 96.79) "
        r"| a\|b | +35.00% | 0.039 |",
    ]


def test_csv_keeps_numbers_numeric_and_formulas_text():
    reports = {'=HYPERLINK("x")': build_improved_report(), " @a,b\r\n": build_report()}
    text = compare_reports(reports, per_class=True).to_csv()
    rows = list(csv.DictReader(io.StringIO(text), quoting=csv.QUOTE_STRINGS))
    assert [row["name"] for row in rows[:2]] == ['\'=HYPERLINK("x")', "' @a,b\\r\\n"]
    assert (rows[1]["robust_acc"], rows[1]["robust_acc_difference"]) == (0.5, pytest.approx(-0.35))
    assert [(row["class"], row["robust_acc"]) for row in rows[4:6]] == [("'=1+1", 1), ("'=1+1", 0)]


def test_latex_escapes_names():
    lines = compare_reports({r"[1]\input{x}&50%_#~^": build_report()}, per_class=True).to_latex().splitlines()
    assert lines[0] == r"\begin{tabular}{lllllll}"
    assert lines[4].startswith(r"{[}1{]}\textbackslash{}input\{x\}\&50\%\_\#\textasciitilde{}\textasciicircum{} & ")
    assert r" & \$a\_\{b\$ & 4 & 0.00\% " in lines[5]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (build_report(labels=torch.zeros(3).long(), broken_by=[None] * 3), "20 and 3 examples"),
        (build_report(labels=torch.arange(20) % 5), "example 1 has the labels 0 and 1"),
        (build_report(fingerprints=torch.ones(20).double()), "19 of 20 inputs differ, starting at example 1"),
        (build_regression_report(), "'multiclass' and 'regression'"),
    ],
    ids=["count", "labels", "inputs", "task"],
)
def test_reports_of_different_data_are_rejected(other, message):
    with pytest.raises(ValueError, match=f"'a' and 'b' are of different data sets.*{message}"):
        compare_reports({"a": build_report(), "b": other})


def test_format_1_reports_are_compared_by_labels():
    path = Path(__file__).parents[1] / "stored/report-1.json"
    with pytest.warns(UserWarning, match="only their labels are checked"):
        assert compare_reports([path]).rows[0].name == str(path)


@pytest.mark.parametrize("shape", [(4,), (3, 32, 32), (3, 224, 224)])
def test_fingerprints_ignore_normalization_and_detect_changed_inputs(shape):
    x = torch.rand(4, *shape)
    expected = compute_fingerprints(x, Linf(0.1))
    normalized = compute_fingerprints((x - 0.45) / 0.225, Linf(0.1, mean=0.45, std=0.225))
    assert find_mismatches(expected, normalized).tolist() == []
    x[1] = x[1].flip(-1)
    x[3] += 0.05 * torch.randn(shape)
    assert find_mismatches(expected, compute_fingerprints(x, Linf(0.1))).tolist() == [1, 3]
