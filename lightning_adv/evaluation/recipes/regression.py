"""The default attacks for regression."""

from functools import partial

import torch
from torch import Tensor

from lightning_adv.attacks import PGD
from lightning_adv.evaluation.criteria import ObjectiveSpec
from lightning_adv.evaluation.state import AttackRound

_MAX_DIRECTION_COUNT = 8


def create_regression_rounds(output_count: int, effort: float, draws: int) -> list[AttackRound]:
    """Return rounds that move the outputs along fixed directions, and then maximize the squared error.

    Ascent on the squared error alone follows the sign of the residual, although the other side can be worse.
    """
    attack = PGD(steps=max(round(20 * effort), 1), draws=draws)
    rounds = [AttackRound("directed PGD", attack, objective) for objective in create_direction_objectives(output_count)]
    if output_count > 1:
        rounds.append(AttackRound("PGD", attack, "ce", start_count=8))
    return [
        *rounds,
        AttackRound("PGD", attack, "ce", warm_start=True),
        AttackRound(
            "fine steps", PGD(relative_step_size=0.05, draws=draws), "ce", warm_start=True, full_precision=True
        ),
    ]


def create_direction_objectives(output_count: int) -> list[ObjectiveSpec]:
    """Return objectives that raise and lower each output or, for many outputs, cosine combinations of them."""
    indices = range(min(output_count, _MAX_DIRECTION_COUNT))
    return [partial(_project_outputs, index, sign) for sign in (1, -1) for index in indices]


def _project_outputs(index: int, sign: int, outputs: Tensor, y: Tensor) -> Tensor:
    count = outputs.shape[1]
    if index < count <= _MAX_DIRECTION_COUNT:
        return sign * outputs[:, index]
    positions = torch.arange(count, device=outputs.device) + 0.5
    return sign * (outputs * torch.cos(positions * (index * torch.pi / count))).sum(1)
