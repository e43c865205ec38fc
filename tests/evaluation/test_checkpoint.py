from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn

from lightning_adv import L2, Ensemble, Linf
from lightning_adv.evaluation import checkpoint, chunking
from lightning_adv.evaluation.recipes import ensemble
from tests.evaluation.problems import WrappedModel, build_linear_problem, run_evaluation


@pytest.fixture(autouse=True)
def _save_small_chunks_after_every_stage(monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_EXAMPLES", 25)
    monkeypatch.setattr(ensemble, "LEVELS", [(6, 1, 10), (6, 2, 10)])
    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)


def evaluate_counting(model, data, interrupt_at=None, threat=None, **options):
    """Return the report and the number of forward passes. Pass number `interrupt_at` raises."""
    pass_count = 0

    def count_pass(*_):
        nonlocal pass_count
        pass_count += 1
        if pass_count == interrupt_at:
            raise KeyboardInterrupt

    with model.register_forward_hook(count_pass):
        report = run_evaluation(model, data, threat or Linf(0.1, None), Ensemble(effort=0.1), **options)
    return report, pass_count


def interrupt_evaluation(model, data, interrupt_at=70, **options):
    with pytest.raises(KeyboardInterrupt):
        evaluate_counting(model, data, interrupt_at, **{"resume": "progress"} | options)


@pytest.mark.parametrize(
    ("fraction", "resume"), [(0.1, "progress"), (0.5, "memory://bucket/progress"), (0.9, "progress")]
)
def test_interrupted_run_resumes_to_identical_result(fraction, resume):
    model, *data = build_linear_problem()
    options = {"keep_examples": True, "curve": [0.05]}
    expected, total_count = evaluate_counting(model, data, **options)
    interrupt_evaluation(model, data, int(fraction * total_count), resume=resume, **options)
    filesystem, directory = fsspec.url_to_fs(resume)
    assert filesystem.find(directory)
    resumed, remaining_count = evaluate_counting(model, data, resume=resume, **options)
    assert remaining_count < (1.1 - fraction) * total_count
    assert resumed.broken_by == expected.broken_by
    assert torch.equal(resumed.examples, expected.examples)
    assert resumed.curve() == expected.curve()
    assert not filesystem.find(directory)


def test_union_resumes_each_member():
    model, *data = build_linear_problem(20)
    threat = [Linf(0.1, None), L2(0.3, None)]
    expected, total_count = evaluate_counting(model, data, threat=threat)
    interrupt_evaluation(model, data, int(0.7 * total_count), threat=threat)
    resumed, remaining_count = evaluate_counting(model, data, threat=threat, resume="progress")
    assert remaining_count < 0.6 * total_count
    assert [each.broken_by for each in resumed.members.values()] == [
        each.broken_by for each in expected.members.values()
    ]


@pytest.mark.parametrize("changed", ["weights", "labels", "radius", "code", "unused weights"])
def test_progress_of_another_evaluation_is_ignored(changed):
    network, x, y = build_linear_problem(10)
    x = x.round()
    model = WrappedModel(network)
    model.unused = nn.Parameter(torch.zeros(1))
    interrupt_evaluation(model, (x, y))
    threat = Linf(0.2 if changed == "radius" else 0.1, None)
    if changed == "weights":
        model.model = build_linear_problem(seed=1)[0]
    if changed == "labels":
        y = y.roll(1)
    if changed == "code":  # The weights, the module tree and the clean logits are all unchanged.
        model.preprocess = lambda x: x.round() + 2 * (x - x.round())
    if changed == "unused weights":
        model.unused.data += 1
    resumed, resumed_count = evaluate_counting(model, (x, y), threat=threat, resume="progress")
    expected, expected_count = evaluate_counting(model, (x, y), threat=threat, resume="empty")
    assert resumed.broken_by == expected.broken_by
    assert resumed_count == expected_count


@pytest.mark.parametrize("corrupt", [lambda data: data[:-200] + bytes(8) + data[-192:] + b"0", lambda data: data[:10]])
def test_corrupt_file_is_reported_and_recomputed(corrupt):
    model, *data = build_linear_problem(10)
    interrupt_evaluation(model, data)
    for path in Path("progress").iterdir():
        path.write_bytes(corrupt(path.read_bytes()))
    with pytest.warns(UserWarning, match="checksum of progress/"):
        resumed, _ = evaluate_counting(model, data, resume="progress")
    assert resumed.broken_by == evaluate_counting(model, data)[0].broken_by


def test_only_own_files_are_deleted():
    model, *data = build_linear_problem(10)
    Path("existing").mkdir()
    Path("existing/model.pt").write_text("user data")
    for directory in ("existing", "new"):
        evaluate_counting(model, data, resume=directory)
    assert [path.as_posix() for path in sorted(Path().rglob("*"))] == ["existing", "existing/model.pt"]
    with pytest.raises(ValueError, match="is a file"):
        evaluate_counting(model, data, resume="existing/model.pt")
