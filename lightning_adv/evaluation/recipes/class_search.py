"""Finding the closest class of a model with many classes, where it need not be among the most likely ones."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_adv.attacks import PGD, WorstOf
from lightning_adv.evaluation.state import TARGET_CLASS_COUNT, AttackRound, ChunkState

_NOISE_SAMPLES = 32
# A class counts as sensitive if noise moves its margin this many times as far as the median class's.
_SENSITIVITY_THRESHOLD = 1.45
# Covers the sampling error of that ratio.
_SENSITIVITY_FACTOR = 1.4
# The gain of any other class is at most this multiple of the mean gain, plus this many standard deviations.
_GAIN_FACTOR = 1.15
_GAIN_DEVIATIONS = 3
_FIRST_CANDIDATE_COUNT = 32


def measure_class_sensitivities(state: ChunkState) -> Iterator[AttackRound]:
    """Estimate how strongly each class's margin reacts to the input."""
    initial = state.squared_margin_changes.clone()
    yield AttackRound("random noise", WorstOf(tries=1), start_count=_NOISE_SAMPLES)
    changes = (state.squared_margin_changes - initial)[:, 1:].sqrt()
    state.recipe_state["sensitivities"] = (changes / changes.median(1, keepdim=True).values).nan_to_num(0, 0)


def attack_unlikely_classes(state: ChunkState, effort: float) -> Iterator[AttackRound]:
    """Attack the classes beyond the most likely ones whose gap an optimistic gain would close.

    Candidates are taken in groups of doubling size. After the first group, an example continues only if that group
    improved its margin or produced a success on any example.
    """
    bounds = _predict_margin_bounds(state)
    rows = state.remaining_rows
    count = math.ceil(_FIRST_CANDIDATE_COUNT * effort)
    while True:
        values, columns = bounds[rows].topk(min(count, bounds.shape[1]))
        is_candidate = values > 0
        attempt_rows = rows[:, None].expand_as(columns)[is_candidate]
        if not any(state.group.gather(bool(len(attempt_rows)))):
            return
        bounds[attempt_rows, columns[is_candidate]] = -math.inf
        gaps = state.get_gaps(rows)
        attack = PGD(steps=2, random_start=False, stop_at_win=True)
        yield AttackRound("targeted PGD", attack, rows=attempt_rows, target_ranks=columns[is_candidate] + 1)
        is_broken = state.progress.is_broken[rows]
        has_success = any(state.group.gather(bool(is_broken.any())))
        rows = rows[~is_broken & (has_success | (state.get_gaps(rows) < gaps))]
        count *= 2


def _predict_margin_bounds(state: ChunkState) -> Tensor:
    """Return an optimistic margin for each class that is not yet attacked. Shape: (row_count, ranked class count)."""
    clean_margins = state.clean_margins[:, 1:]
    if not len(state):
        return clean_margins
    gains = (state.progress.margins[:, 1:] - clean_margins)[:, :TARGET_CLASS_COUNT]
    deviation, mean = torch.std_mean(gains, 1, keepdim=True)
    sensitivities = state.recipe_state["sensitivities"]
    sensitive_gains = _SENSITIVITY_FACTOR * mean * sensitivities * (sensitivities > _SENSITIVITY_THRESHOLD)
    bounds = clean_margins + torch.maximum(_GAIN_FACTOR * mean + _GAIN_DEVIATIONS * deviation, sensitive_gains)
    bounds[:, :TARGET_CLASS_COUNT] = -math.inf
    return bounds
