"""The recipe that runs the user's attacks unchanged."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from lightning_adv.attacks import PGD, Attack
from lightning_adv.evaluation.criteria import ObjectiveSpec
from lightning_adv.evaluation.recipes.base import Recipe, format_call
from lightning_adv.evaluation.recipes.regression import create_direction_objectives
from lightning_adv.evaluation.state import AttackRound, ChunkState, Stage
from lightning_adv.tasks.objectives import ObjectiveName, validate_objective
from lightning_adv.threats import L2, Linf, Threat


@dataclass(frozen=True)
class AttackList(Recipe):
    """Runs the first attack on every example, and each later one on the remaining examples.

    For regression with one output, each attack runs twice: once to raise the output and once to lower it.
    """

    attacks: tuple[Attack, ...]
    objective: ObjectiveName = "ce"

    is_adaptive: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not self.attacks:
            raise ValueError("attack is an empty list; at least 1 attack is required.")
        validate_objective(self.objective)
        self._set_fields(attacks=tuple(_set_keep_best(Attack.from_config(attack), True) for attack in self.attacks))

    def stages(self, pool: ChunkState) -> list[Stage]:
        rounds = [
            AttackRound(type(attack).__name__, attack, objective, recheck_borderline=True)
            for attack in self.attacks
            for objective in self._get_objectives(pool, attack)
        ]
        # Misclassified examples are attacked too, for the robust loss.
        rounds[0] = replace(rounds[0], rows=torch.arange(len(pool)), overwrite_best=True)
        return [[attack_round] for attack_round in rounds]

    @property
    def needs_gradient(self) -> bool:
        return any(attack.needs_gradient for attack in self.attacks)

    def validate_threat(self, threat: Threat) -> None:
        for attack in self.attacks:
            attack.validate_threat(threat)

    def describe(self) -> str:
        descriptions = []
        for attack in self.attacks:
            objective = attack.objective_for(self.objective)
            call = format_call(_set_keep_best(attack, None), "steps", "tries")
            descriptions.append(call if objective == "ce" else f"{call} on the {objective}")
        return ", ".join(descriptions)

    def _get_objectives(self, state: ChunkState, attack: Attack) -> list[ObjectiveSpec]:
        if state.diagnosis.task.name == "regression" and state.diagnosis.output_count == 1:
            return create_direction_objectives(1)
        return [attack.objective_for(self.objective)]


def create_transfer_recipe(threat: Threat, effort: float) -> AttackList:
    """Return the default attack on a surrogate model: MI-FGSM (Dong et al., 2018) where the threat model allows."""
    steps = max(round(20 * effort), 1)
    if isinstance(threat, Linf | L2):
        return AttackList((PGD(steps=steps, relative_step_size=2.5 / steps, momentum=1.0, random_start=False),))
    return AttackList((Attack.from_config(threat.validation_attack),))


def _set_keep_best(attack: Attack, value: bool | None) -> Attack:
    return replace(attack, keep_best=value) if isinstance(attack, PGD) else attack
