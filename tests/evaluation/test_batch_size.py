import pytest
import torch
from torch import nn

from lightning_adv import PGD, Ensemble, Linf
from lightning_adv.evaluation.batch_size import select_accelerator_batch_size
from tests.evaluation.problems import WrappedModel, build_linear_problem, compute_distances, run_evaluation

THREAT = Linf(0.1, None)


def limit_memory(model, max_rows, error, failed_sizes):
    def allocate(x):
        if len(x) > max_rows:
            failed_sizes.append(len(x))
            raise error
        return x

    return WrappedModel(model, allocate)


@pytest.mark.parametrize("attack", [Ensemble(effort=0.1), PGD()], ids=["ensemble", "PGD"])
@pytest.mark.parametrize("max_rows", [5, 40])
def test_out_of_memory_error_halves_batch_size_without_changing_result(max_rows, attack):
    model, x, y = build_linear_problem(100)
    failed_sizes = []
    limited = limit_memory(model, max_rows, torch.OutOfMemoryError("out of memory"), failed_sizes)
    report = run_evaluation(limited, (x, y), THREAT, attack)
    assert 1 <= len(failed_sizes) <= 8
    assert report.findings == []
    assert report.broken_by == run_evaluation(model, (x, y), THREAT, attack).broken_by


def test_mps_allocation_failure_is_recognized():
    model, x, y = build_linear_problem(100)
    limited = limit_memory(model, 40, RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"), [])
    report = run_evaluation(limited, (x, y), THREAT, Ensemble(effort=0.1))
    assert torch.equal(report.robust, compute_distances(model, x, y) > 0.1)


@pytest.mark.parametrize(("max_rows", "error"), [(0, torch.OutOfMemoryError("failure")), (40, RuntimeError("failure"))])
def test_unrecoverable_error_is_raised(max_rows, error):
    model, x, y = build_linear_problem(100)
    with pytest.raises(type(error), match="failure"):
        run_evaluation(limit_memory(model, max_rows, error, []), (x, y), THREAT)


def test_batch_size_argument_limits_every_pass():
    model = nn.Linear(12, 5)
    x = torch.randn(50, 12)
    y = model(x).argmax(1)
    sizes = []
    model.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    run_evaluation(model, (x, y), THREAT, Ensemble(effort=0.1), batch_size=7)
    assert max(sizes) == 7


@pytest.mark.parametrize(("free_mib", "expected"), [(1, 1), (3000, 64), (3900, 128), (10**6, 4096)])
def test_accelerator_batch_size_follows_free_memory(free_mib, expected):
    assert select_accelerator_batch_size(free_mib << 20, example_bytes=10 << 20) == expected
