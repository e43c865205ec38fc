"""Allocating an attack to the examples where its expected successes repay its model passes."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lightning_adv.attacks.iterative import IterativeAttack
from lightning_adv.evaluation.state import AttackRound, ChunkState

# An attempt runs if it promises this many successes per forward pass that it costs.
_MIN_SUCCESS_RATE = 4e-6
# That rate doubles after this many passes per remaining example, and grows with the cube of the passes spent.
_PASS_BUDGET = 170
# An attempt of more passes than this is expensive even for one example, so it runs only where it promises success.
_LONG_ATTEMPT_PASSES = 500
_SMALL_COUNT = 16


def allocate_rounds(
    state: ChunkState, template: AttackRound, effort: float, target_count: int = 0, minimum_passes: int = 24
) -> Iterator[AttackRound]:
    """Yield `template` for growing gaps, as long as the fitted gain distribution predicts enough successes.

    An attempt is one remaining example with one target rank. Rounds of one name share a gain distribution.

    Args:
        state: The chunk.
        template: The round, without rows.
        effort: Multiplies the budget.
        target_count: How many of each example's closest classes get an attempt, in addition to an untargeted one.
        minimum_passes: The forward passes per remaining example that go to the smallest gaps regardless of the gains.
    """
    rows, ranks = _list_attempts(state, target_count)
    target_gaps = state.get_gaps(rows, ranks)
    best_gaps = state.get_gaps(rows)
    # A class with fewer attempts than the example's closest is closer than its gap suggests. Indices break ties.
    gaps = (target_gaps.double() + best_gaps) / 2 + 1e-12 * (state.indices[rows] % 10_000)
    all_gaps = state.group.gather_sorted(gaps)
    if not len(all_gaps):
        return
    # Finished examples leave part of their budget, and a pass on a few examples costs as much as one on 32.
    budget_count = max(len(all_gaps) / (1 + target_count) + sum(state.group.gather(len(state))) / 32, 32)
    cost = _count_passes(template)
    history = state.recipe_state
    prior = history.get(template.name)
    gains = torch.empty(0)
    lower = -math.inf
    while True:
        multiplier = 1 + (history.get("passes", 0) / (effort * _PASS_BUDGET * budget_count)) ** 3
        moments = history.get(template.name)
        count = int((all_gaps <= _predict_max_gap(moments, _MIN_SUCCESS_RATE * multiplier * cost / effort)).sum())
        minimum_count = effort * minimum_passes * budget_count / cost / multiplier**0.5
        is_long = cost > _LONG_ATTEMPT_PASSES
        if is_long and count - len(gains) < min(multiplier / 2, _SMALL_COUNT):
            count = 0
        if lower == -math.inf and (count or moments is None or (not is_long and minimum_count >= 0.5)):
            # Gains shrink from round to round, so the closest third tests whether the distribution still holds.
            count = math.ceil(min(max(count / 3 if count > _SMALL_COUNT else count, minimum_count), len(all_gaps)))
        upper = all_gaps[count - 1].item() if count else -math.inf
        new_count = int(((lower < all_gaps) & (all_gaps <= upper)).sum())
        if not new_count or new_count < 0.1 * len(gains):
            return
        mask = (lower < gaps) & (gaps <= upper) & ~state.progress.is_broken[rows]
        yield replace(template, rows=rows[mask], target_ranks=ranks[mask])
        lower = upper
        new_gains = _compute_gains(state, rows[mask], ranks[mask], target_gaps[mask], best_gaps[mask])
        gains = torch.cat([gains, state.group.gather_sorted(new_gains)])
        history["passes"] = history.get("passes", 0) + new_count * cost
        history[template.name] = _update_moments(gains, prior)


def _list_attempts(state: ChunkState, target_count: int) -> tuple[Tensor, Tensor]:
    """Return the rows and ranks of each remaining example's untargeted attempt and those of its closest classes."""
    rows = state.remaining_rows
    closest = state.progress.margins[rows, 1:].topk(target_count).indices.sort().values + 1
    ranks = torch.cat([rows.new_zeros(len(rows), 1), closest], 1)
    return rows.repeat(1 + target_count), ranks.T.flatten()


def _count_passes(attack_round: AttackRound) -> int:
    """Return the cost of one attempt in forward passes. A gradient counts as two."""
    attack = attack_round.attack
    assert isinstance(attack, IterativeAttack)
    return attack.steps * attack.draws * attack_round.start_count * (1 + attack.needs_gradient)


def _predict_max_gap(moments: list[float] | None, probability: float) -> float:
    """Return the largest gap that one attempt closes with `probability`."""
    if moments is None or not moments[1]:
        return -math.inf
    mean, mean_square = moments
    # These are the moments of a gain that is exponential with `scale` in mean / scale of the attempts, and otherwise 0.
    scale = mean_square / (2 * mean)
    return scale * math.log(max(min(mean / scale, 1) / probability, 1))


def _compute_gains(state: ChunkState, rows: Tensor, ranks: Tensor, target_gaps: Tensor, best_gaps: Tensor) -> Tensor:
    """Return each attempt's gain over its example's earlier best gap. A success counts as twice the gap."""
    # A success ends all attempts of an example. Only the closest is kept, as the others would look like zero gains.
    closest_gaps = target_gaps.new_full((len(state),), math.inf).scatter_reduce(0, rows, target_gaps, "amin")[rows]
    is_broken = state.progress.is_broken[rows]
    gains = torch.where(is_broken, 2 * target_gaps, best_gaps - state.get_gaps(rows, ranks))
    return gains[~is_broken | (target_gaps == closest_gaps)]


def _update_moments(gains: Tensor, prior: list[float] | None) -> list[float]:
    """Return the mean and the mean square. Earlier stages keep a quarter of the weight, since large gains are rare."""
    moments = [gains.double().clamp(0, 1e30).pow(power).mean().item() for power in (1, 2)]
    return [(old + 3 * new) / 4 for old, new in zip(prior or moments, moments, strict=True)]
