import json
import math
from pathlib import Path

import fsspec
import numpy as np
import pytest
from scipy import stats

from lightning_adv.rl_ext import Episode, RobustnessReport, evaluate_robustness
from tests.rl_ext.helpers import ZeroEnv, create_linear_agent

STORED_REPORT = Path(__file__).parents[1] / "stored/rl-report-0.3.json"


def test_report_is_saved_printed_and_plotted_at_local_paths_and_urls(tmp_path):
    report = evaluate_robustness(create_linear_agent(), ZeroEnv(), ["1/10", 0.2], attacks="critic", n_episodes=1)
    assert "-1.6" in str(report)
    for directory in ("new", f"memory://{tmp_path.name}"):
        report.save(f"{directory}/report.json")
        assert RobustnessReport.load(f"{directory}/report.json") == report
        points = report.plot(f"{directory}/curves.png").lines[0].get_xydata()
        np.testing.assert_allclose(points, [[0, 0], [0.1, -0.8], [0.2, -1.6]], atol=1e-5)
        with fsspec.open(f"{directory}/curves.png") as file:
            assert file.read(4) == b"\x89PNG"
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def test_interval_matches_scipy():
    returns = {"clean": [5.0], "noisy": [-4.0, 1.0, 9.0], "steady": [0.5, 1.0, 2.0]}
    episodes = [Episode(name, float(name != "clean"), 0, value, 1, 0.0) for name in returns for value in returns[name]]
    report = RobustnessReport(episodes, {"attacks": ["noisy", "steady"], "eps": [1.0]})
    noisy, steady = (stats.ttest_1samp(returns[name], 0).confidence_interval(0.9) for name in ("noisy", "steady"))
    assert report.compute_interval("noisy", 1.0, 0.9) == pytest.approx(noisy)
    assert report.compute_interval("worst", 1.0, 0.9) == pytest.approx((noisy.low, steady.high))
    assert report.compute_interval() == (-math.inf, math.inf)
    assert all(map(math.isfinite, report.metrics().values()))


def test_format_1_report_loads_completely():
    stored = json.loads(STORED_REPORT.read_text())
    report = RobustnessReport.load(STORED_REPORT)
    assert report.settings == stored["settings"]
    assert [episode._asdict() for episode in report.episodes] == [row | {"success": None} for row in stored["episodes"]]
    assert report.worst_attack == {0.1: "critic"}
    assert report.compute_success_rate() is None
    assert "-1541.7" in str(report)
    assert len(report.plot().lines) == 5


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text.replace('"format": 1', '"format": 3'), "later release"),
        (lambda text: text[:100], "not a valid JSON file"),
        (lambda text: "[" * 10**6, "nested too deeply"),
        (lambda text: "[]", "not a report"),
        (lambda text: text.replace('"eps": [0.1]', '"eps": [0.2]'), "no episode for attack='random' at eps=0.2"),
        (lambda text: text.replace("-1543.5770750045776", '"text"'), "not a report"),
    ],
)
def test_invalid_file_names_cause(corrupt, message):
    Path("report.json").write_text(corrupt(STORED_REPORT.read_text()))
    with pytest.raises(ValueError, match=message):
        RobustnessReport.load("report.json")
