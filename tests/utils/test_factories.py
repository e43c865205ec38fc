import math

import pytest
import torch
from torch.optim import lr_scheduler

from lightning_adv.utils.factories import build_scheduler, serialize_spec

RUN_LENGTHS = {"step": 6, "epoch": 3}
WARMUP = {"name": "LinearLR", "start_factor": 0.5}


def record_learning_rates(spec):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    config = build_scheduler(spec, optimizer, RUN_LENGTHS.get)
    learning_rates = []
    for _ in range(RUN_LENGTHS[config["interval"]]):
        learning_rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        config["scheduler"].step()
    return learning_rates


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (
            {
                "name": "SequentialLR",
                "interval": "step",
                "milestones": [2],
                "schedulers": [WARMUP, "CosineAnnealingLR"],
            },
            [0.5, 0.75, *((1 + math.cos(math.pi * step / 4)) / 2 for step in range(4))],
        ),
        (
            {
                "name": "ChainedScheduler",
                "schedulers": [WARMUP | {"total_iters": 1}, {"name": "MultiStepLR", "milestones": [2]}],
            },
            [0.5, 1, 0.1],
        ),
        ({"name": "PolynomialLR", "interval": "step"}, [1 - step / 6 for step in range(6)]),
        ({"name": "CosineAnnealingLR", "interval": "epoch"}, [1, 0.75, 0.25]),
        ({"name": "CosineAnnealingLR", "T_max": 2}, [1, 0.5, 0]),
        ("PolynomialLR", [1, 0.8, 0.6]),
    ],
)
def test_serialized_scheduler_follows_formula(spec, expected):
    assert record_learning_rates(serialize_spec(spec, lr_scheduler)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "LinearLR", "interval": "batch"}, "'step' or 'epoch', got 'batch'"),
        ({"name": "SequentialLR", "schedulers": [WARMUP, WARMUP]}, r"need 1 milestones, got \[\]"),
        ({"name": "ChainedScheduler", "schedulers": ["Cosine"]}, "Unknown scheduler 'Cosine'"),
    ],
)
def test_invalid_scheduler_raises(spec, message):
    with pytest.raises(ValueError, match=message):
        record_learning_rates(spec)
