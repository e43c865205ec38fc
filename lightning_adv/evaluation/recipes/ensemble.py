"""The default recipe: many short attacks, each on the examples where it is likely to succeed."""

from dataclasses import dataclass, replace
from typing import Any, cast

from lightning_adv.attacks import PGD, Attack, Square
from lightning_adv.attacks.iterative import IterativeAttack
from lightning_adv.evaluation.recipes.allocation import allocate_rounds
from lightning_adv.evaluation.recipes.base import Recipe
from lightning_adv.evaluation.recipes.class_search import attack_unlikely_classes, measure_class_sensitivities
from lightning_adv.evaluation.recipes.dense import create_dense_rounds
from lightning_adv.evaluation.recipes.masked_input import create_masked_input_pgd
from lightning_adv.evaluation.recipes.regression import create_regression_rounds
from lightning_adv.evaluation.state import AttackRound, ChunkState, Stage
from lightning_adv.tasks.objectives import ObjectiveName
from lightning_adv.threats import NormBall, Threat
from lightning_adv.utils.validation import validate_non_negative

LEVELS = ((12, 1, 50), (20, 1, 120), (20, 3, 300), (30, 4, 700), (50, 4, 1500), (100, 2, 3000))
"""For each level: gradient steps, random starts, and queries of the Square attack."""

_EOT_SAMPLES = 8


@dataclass(frozen=True)
class Ensemble(Recipe):
    """The default evaluation: PGD toward each likely incorrect class, random restarts and the Square attack.

    The margin gains of a round predict those of the next round of its type. That round then runs on the examples whose
    remaining gap it has a fair chance to close, and always on the closest few. An attack that keeps succeeding keeps
    receiving examples, and one that gains nothing costs almost nothing.

    Dense and regression tasks, and threat models other than norm balls, have fixed sequences of attacks.

    Args:
        effort: The budget of model passes, as a multiple of the default.
    """

    effort: float = 1.0

    def __post_init__(self) -> None:
        self._set_fields(effort=validate_non_negative(self.effort, "effort"))
        if not self.effort:
            raise ValueError("effort must be above 0, not 0.")

    def stages(self, pool: ChunkState) -> list[Stage]:
        diagnosis = pool.diagnosis
        draws = _EOT_SAMPLES if diagnosis.uses_eot else 1
        if not isinstance(pool.threat, NormBall):
            rounds = self._create_threat_rounds(pool, pool.threat, draws)
        elif diagnosis.gradient_mode == "none":
            return self._create_black_box_stages(pool)
        elif diagnosis.task.name == "dense":
            rounds = create_dense_rounds(self.effort, draws)
        elif diagnosis.task.name == "regression":
            rounds = create_regression_rounds(diagnosis.output_count, self.effort, draws)
        elif diagnosis.uses_eot:
            # The gaps are too noisy to allocate by.
            rounds = [
                AttackRound("PGD", _create_pgd(20, draws=draws), "ce"),
                AttackRound("PGD", _create_pgd(20, draws=2 * draws, relative_step_size=0.1), warm_start=True),
            ]
        else:
            return self._create_adaptive_stages(pool)
        return [[attack_round] for attack_round in rounds]

    def _create_adaptive_stages(self, state: ChunkState) -> list[Stage]:
        stages: list[Stage] = [[AttackRound("PGD", _create_pgd(10), "ce")]]
        stages += [[AttackRound("targeted PGD", _create_pgd(3), target_ranks=rank)] for rank in state.target_ranks]
        if state.criterion.ranked_class_count > len(state.target_ranks):
            stages = [measure_class_sensitivities(state), *stages, attack_unlikely_classes(state, self.effort)]
        if state.diagnosis.has_masked_features:
            masked = AttackRound("masked-input PGD", create_masked_input_pgd(10))
            stages.append([masked])
            stages.append(allocate_rounds(state, masked, self.effort, target_count=len(state.target_ranks)))
        refinement = AttackRound(
            "fine steps", _create_pgd(8, relative_step_size=0.05), warm_start=True, full_precision=True
        )
        for level, (steps, start_count, query_count) in enumerate(LEVELS):
            restarts = AttackRound(
                "restarts", _create_pgd(steps), "dlr" if level % 2 else "ce", start_count=start_count
            )
            square = AttackRound("Square", _create_square(query_count), warm_start=True)
            stages.append(allocate_rounds(state, restarts, self.effort, target_count=len(state.target_ranks)))
            stages.append(allocate_rounds(state, square, self.effort))
            if level % 2:
                stages.append(allocate_rounds(state, refinement, self.effort, minimum_passes=2))
        return stages

    def _create_black_box_stages(self, state: ChunkState) -> list[Stage]:
        uses_eot = state.diagnosis.uses_eot
        objective: ObjectiveName = "margin" if state.criterion.has_success else "ce"
        stages: list[Stage] = [[AttackRound("Square", _create_square(1000, draws=4 if uses_eot else 1), objective)]]
        if state.criterion.has_success and not uses_eot:
            # Random search on the margin stays with the class that is closest at its start.
            stages += [
                [AttackRound("Square", _create_square(300), target_ranks=rank)] for rank in state.target_ranks[:3]
            ]
            targeted = AttackRound("Square", Square(steps=1500, horizon=1000))
            stages.append(allocate_rounds(state, targeted, self.effort, len(state.target_ranks), minimum_passes=1000))
            # A short size schedule leaves most queries to single values.
            square = AttackRound("Square", Square(steps=1500, horizon=300), warm_start=True)
            stages += [allocate_rounds(state, square, self.effort) for _ in range(2)]
        return stages

    def _create_threat_rounds(self, state: ChunkState, threat: Threat, draws: int) -> list[AttackRound]:
        """Return the rounds of the attacks that `threat` names for its own evaluation."""
        rounds = []
        for config, objective, target_count in threat.evaluation_attacks:
            attack = Attack.from_config(config)
            if attack.needs_gradient and state.diagnosis.gradient_mode == "none":
                continue
            if isinstance(attack, IterativeAttack):
                attack = replace(attack, steps=max(round(attack.steps * self.effort), 1), draws=draws)
            if not state.criterion.has_success:
                objective = "ce"
            for rank in state.target_ranks[:target_count] or range(1):
                name = f"targeted {type(attack).__name__}" if rank else type(attack).__name__
                rounds.append(AttackRound(name, attack, cast(ObjectiveName, objective), target_ranks=rank))
        return rounds


def _create_pgd(steps: int, **options: Any) -> PGD:
    return PGD(steps=steps, stop_at_win=True, **options)


def _create_square(query_count: int, **options: Any) -> Square:
    # A short run through the whole size schedule would spend most of its queries on single values.
    return Square(steps=query_count, horizon=4 * query_count, **options)
