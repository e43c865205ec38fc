"""Validating a backend against eager execution."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.backends.base import Backend, BackendRejectedError
from lightning_adv.backends.eager import EAGER
from lightning_adv.backends.objective import AttackObjective
from lightning_adv.maximization.base import Maximizer
from lightning_adv.maximization.objective import compute_score
from lightning_adv.utils.rng import create_keyed_generator


class _Trial(NamedTuple):
    """A comparison of two attacks. A backend passes if its shortfall, as a fraction of the eager gain, is at most
    `tolerance`, or at most `noise_tolerance` and within two standard errors."""

    example_count: int
    max_steps: int
    tolerance: float
    noise_tolerance: float


# A backend that fails the short trial gets the long one.
_TRIALS = (_Trial(8, 3, 0.015, 0.015), _Trial(32, 20, 0.01, 0.03))


def validate_backend(backend: Backend, objective: AttackObjective, attack: Maximizer, start: Tensor | None) -> bool:
    """Attack a few examples with `backend` and eagerly, and compare the loss gained under the unchanged model.

    Returns:
        `False` if the eager attack gained nothing, which makes the comparison inconclusive.

    Raises:
        BackendRejectedError: If `backend` falls short.
    """
    for trial in _TRIALS:
        rows = slice(trial.example_count if objective.bound.info.supports_any_batch_size else None)
        sample = replace(objective[rows], backend=EAGER, criterion=None)
        sample_start = None if start is None else start[rows]
        clean_loss = compute_score(sample, sample.bound.x).value
        gains = []
        for candidate in (EAGER, backend):
            generator = create_keyed_generator(sample.bound.x.device)
            maximum = attack.shortened(trial.max_steps).maximize(
                replace(sample, backend=candidate).as_objective(), sample.bound.region, generator, sample_start
            )
            gains.append(compute_score(sample, maximum.point).value - clean_loss)
        eager_gains, backend_gains = torch.stack(gains).cpu()
        shortfalls = eager_gains - backend_gains
        gain = eager_gains.sum().item()
        noise = 2 * shortfalls.std(correction=0).item() * len(shortfalls) ** 0.5
        if shortfalls.sum().item() <= min(max(trial.tolerance * abs(gain), noise), trial.noise_tolerance * abs(gain)):
            return gain > 0
    raise BackendRejectedError(f"{backend.config} gained a loss of {backend_gains.sum():.4g}, and eager {gain:.4g}")


def measure_logit_error(backend: Backend, bound: BoundBatch, point: Tensor) -> float:
    """Return the largest absolute difference between the logits of `backend` and those of the model at `point`."""
    return (backend.compute_logits(bound, point.clone()) - bound.logits(point.clone())).abs().max().item()
