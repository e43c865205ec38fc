import contextlib
import json
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_adv import Linf, Report, Threat
from tests.evaluation.reports import (
    THREAT,
    build_curve_report,
    build_dense_report,
    build_regression_report,
    build_report,
    build_union_report,
)

STORED = Path(__file__).parents[1] / "stored"


def save_and_parse(report):
    report.save("report.json")
    return json.loads(Path("report.json").read_text(), parse_constant=pytest.fail)


def load_content(content):
    Path("edited.json").write_text(json.dumps(content))
    return Report.load("edited.json")


@pytest.mark.parametrize(
    "report",
    [
        build_curve_report(conditions={"checkpoint": "a.ckpt"}, findings=["Zero gradient."]),
        build_union_report(targets=torch.arange(20) % 5),
        build_report(task="multilabel", labels=torch.eye(20, 5, dtype=torch.long)),
        build_regression_report(),
        build_dense_report(),
    ],
    ids=["curve", "union", "multilabel", "regression", "dense"],
)
def test_saved_report_is_strict_json_and_loads_unchanged(report):
    loaded = load_content(save_and_parse(report))
    assert str(loaded) == str(report)
    for name in {field.name for field in fields(Report)} - {"threat", "members"}:
        value = getattr(report, name)
        if isinstance(value, torch.Tensor) or name == "example_metrics":
            torch.testing.assert_close(getattr(loaded, name), value, rtol=0, atol=0, equal_nan=True)
        else:
            assert getattr(loaded, name) == value


def test_infinite_bound_round_trips_through_url():
    build_report().save("memory://reports/new/report.json")
    assert Threat.from_config(Report.load("memory://reports/new/report.json").threat) == THREAT
    assert not list(Path().iterdir())


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_report_resaved_on_windows_loads(encoding):
    content = save_and_parse(build_report())
    Path("windows.json").write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert str(Report.load("windows.json")) == str(build_report())


@pytest.mark.parametrize("name", ["report-1.json", "report-1-from-0.3.json"])
def test_format_1_loads_completely(name):
    stored = json.loads((STORED / name).read_text())
    content = save_and_parse(Report.load(STORED / name))
    for key in ("clean_interval", "robust_interval"):
        assert content.pop(key) == pytest.approx(stored.pop(key))
    assert {key: content[key] for key in stored} == stored | {"format": 2}
    assert isinstance(Threat.from_config(content["threat"]), Linf)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"format": 3}, "format=3 requires a later"),
        ({"broken_by": [None]}, "broken_by has 1 entries, but count=20"),
        ({"broken_by": [None] * 20}, r"broken_at\[0\]=0.0 contradicts broken_by\[0\]=None"),
        ({"robust_accuracy": 0.9}, "robust_accuracy=0.9 contradicts broken_by"),
        ({"labels": [0] * 19}, "labels has 19 entries"),
        ({"labels": [-1] * 20}, "labels must be"),
        ({"labels": [[0, 1]] * 19 + [[1]]}, "rows of one non-zero length"),
        ({"class_names": ["cat"]}, "class_names has 1 entries, but labels need 5"),
        ({"radii": [0.2, 0.1]}, "ascending"),
        ({"radii": []}, "broken_at must be null"),
        ({"broken_at": [0.123] * 20}, "broken_at must be"),
        ({"targets": [0]}, "targets has 1 entries"),
        ({"fingerprints": [0.5]}, "fingerprints has 1 entries"),
        ({"members": {"l2": {"count": 3}}}, r"members\['l2'\] has count=3"),
        ({"threat": {}}, "threat must be an object with a name"),
    ],
)
def test_load_rejects_inconsistent_content(edit, message):
    with pytest.raises(ValueError, match=rf"edited\.json.*{message}"):
        load_content(save_and_parse(build_curve_report()) | edit)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda values: st.lists(values, max_size=6) | st.dictionaries(st.sampled_from(["name", "eps", "threats"]), values),
    max_leaves=6,
)


@given(key=st.sampled_from(["threat", "conditions", "labels", "metrics", "example_metrics"]), value=JSON_VALUES)
def test_any_value_is_rejected_or_gives_printable_report(key, value):
    for report in (build_curve_report(), build_dense_report()):
        with contextlib.suppress(ValueError):
            report = load_content(save_and_parse(report) | {key: value})
        assert "examples under" in str(report)


@pytest.mark.parametrize(("text", "message"), [("", "not a valid JSON"), ("[1]", "JSON object"), ("{}", "'format'")])
def test_load_rejects_other_files(text, message):
    Path("other.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        Report.load("other.json")
