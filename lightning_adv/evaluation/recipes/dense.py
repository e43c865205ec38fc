"""The default attacks for segmentation and token classification."""

from functools import partial

import torch
from torch import Tensor

from lightning_adv.attacks import APGD, PGD
from lightning_adv.evaluation.state import AttackRound
from lightning_adv.tasks import IGNORED_LABEL
from lightning_adv.tasks.classification import split_logits


def create_dense_rounds(effort: float, draws: int) -> list[AttackRound]:
    """Return rounds that maximize each example's error rate, through surrogates that focus ever more on the boundary.

    The mean cross-entropy spends the perturbation on positions that are already misclassified or out of reach.
    """
    steps = max(round(20 * effort), 2)
    rounds = [
        AttackRound("masked PGD", PGD(steps=steps, draws=draws), "ce"),
        AttackRound("boundary PGD", PGD(steps=steps, draws=draws), partial(compute_smooth_error, 0.5)),
    ]
    for temperature, step_size in ((0.3, 0.3), (0.15, 0.1)):
        attack = PGD(steps=steps, relative_step_size=step_size, draws=draws)
        rounds.append(AttackRound("boundary PGD", attack, partial(compute_smooth_error, temperature), warm_start=True))
    objective = partial(compute_smooth_error, 0.1)
    return [*rounds, AttackRound("boundary APGD", APGD(steps=steps, draws=draws), objective, warm_start=True)]


def compute_smooth_error(temperature: float, logits: Tensor, y: Tensor) -> Tensor:
    """Return the error rate, with the gradient of the mean of sigmoid(margin / scale). Shape: (batch_size,).

    Args:
        temperature: The scale as a fraction of the mean margin of the example's correct positions. The gradient then
            does not depend on the scale of the logits.
        logits: Shape: (batch_size, num_classes, *positions).
        y: Shape: (batch_size, *positions).
    """
    label_logits, other_logits = split_logits(logits, y)
    margins = (other_logits.max(1).values - label_logits[:, 0]).flatten(1)
    is_labeled = (y != IGNORED_LABEL).flatten(1)
    is_correct = is_labeled & (margins < 0)
    correct_counts = is_correct.sum(1)
    mean_gaps = -margins.detach().where(is_correct, 0).sum(1) / correct_counts.clamp_min(1)
    scales = temperature * mean_gaps.clamp_min(1e-6)
    surrogate = torch.sigmoid(margins / scales[:, None]).where(is_labeled, 0).mean(1)
    return 1 - correct_counts / is_labeled.sum(1).clamp_min(1) + (surrogate - surrogate.detach())
