"""AutoAttack (Croce and Hein, 2020; under L1, 2021)."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from lightning_adv.attacks import APGD, FAB, Square
from lightning_adv.evaluation.recipes.base import Recipe
from lightning_adv.evaluation.state import AttackRound, ChunkState, Stage
from lightning_adv.tasks.objectives import ObjectiveName
from lightning_adv.threats import L1, NormBall, Threat

Version = Literal["standard", "plus", "rand"]
AttackName = Literal["apgd-ce", "apgd-dlr", "apgd-t", "fab", "fab-t", "square"]

_ATTACKS_BY_VERSION: dict[Version, tuple[AttackName, ...]] = {
    "standard": ("apgd-ce", "apgd-t", "fab-t", "square"),
    "plus": ("apgd-ce", "apgd-dlr", "fab", "square", "apgd-t", "fab-t"),
    "rand": ("apgd-ce", "apgd-dlr"),
}
_EOT_SAMPLES = 20
_RESTARTS = 5
_L1_APGD_TARGET_COUNT = 5


@dataclass(frozen=True)
class AutoAttack(Recipe):
    """AutoAttack. Each attack runs on the remaining examples, in the model's own precision.

    Args:
        version: `"standard"` is APGD-CE, APGD-T, FAB-T and Square. `"plus"` adds APGD-DLR and FAB, and gives the
            untargeted gradient attacks 5 restarts. `"rand"` is APGD-CE and APGD-DLR with 20 EOT samples; a model that
            is random in eval mode gets it in place of `"standard"`.
        attacks: Replaces the version's attacks, and keeps its settings: any of `"apgd-ce"`, `"apgd-dlr"`, `"apgd-t"`,
            `"fab"`, `"fab-t"` and `"square"`, in the order to run.
    """

    version: Version = "standard"
    attacks: tuple[AttackName, ...] | None = None

    def __post_init__(self) -> None:
        if self.version not in get_args(Version):
            raise ValueError(f"version must be one of {get_args(Version)}, not {self.version!r}.")
        if self.attacks is None:
            return
        if not self.attacks or not set(self.attacks) <= set(get_args(AttackName)):
            raise ValueError(f"attacks must be a non-empty list of {get_args(AttackName)}, not {self.attacks!r}.")
        self._set_fields(attacks=tuple(self.attacks))

    def validate_threat(self, threat: Threat) -> None:
        if not isinstance(threat, NormBall):
            raise ValueError(f"AutoAttack requires Linf, L2 or L1, not {type(threat).__name__}. Use attack='ensemble'.")

    def stages(self, pool: ChunkState) -> list[Stage]:
        diagnosis = pool.diagnosis
        if not diagnosis.task.is_classification:
            raise ValueError(
                f"AutoAttack requires a classifier, not task={diagnosis.task.name!r}. Use attack='ensemble'."
            )
        version = "rand" if diagnosis.uses_eot and self.version == "standard" else self.version
        names = self.attacks or _ATTACKS_BY_VERSION[version]
        if diagnosis.gradient_mode == "none":
            names = ("square",)
        rounds = [attack_round for name in names for attack_round in self._create_rounds(pool, name)]
        return [[replace(attack_round, full_precision=True)] for attack_round in rounds]

    def _create_rounds(self, state: ChunkState, name: AttackName) -> list[AttackRound]:
        draws = _EOT_SAMPLES if state.diagnosis.uses_eot or self.version == "rand" else 1
        is_sparse = isinstance(state.threat, L1) and self.version == "standard"
        restart_count = _RESTARTS if is_sparse or self.version == "plus" else 1
        ranks = state.target_ranks or range(1)
        match name:
            case "apgd-ce":
                return [_create_apgd_round("APGD-CE", "ce", draws, is_sparse)] * restart_count
            case "apgd-dlr":
                return [_create_apgd_round("APGD-DLR", "dlr", draws, is_sparse)] * restart_count
            case "apgd-t":
                attack_round = _create_apgd_round("APGD-T", "dlr", draws, is_sparse)
                ranks = ranks[:_L1_APGD_TARGET_COUNT] if is_sparse else ranks
                return [replace(attack_round, target_ranks=rank) for rank in ranks]
            case "fab":
                return [AttackRound("FAB", FAB(restarts=_RESTARTS if self.version == "plus" else 1))]
            case "fab-t":
                return [AttackRound("FAB-T", FAB(), target_ranks=rank) for rank in ranks]
            case "square":
                return [AttackRound("Square", Square(steps=5000, horizon=10_000, draws=draws))]


def _create_apgd_round(name: str, objective: ObjectiveName, draws: int, is_sparse: bool) -> AttackRound:
    if not is_sparse:
        return AttackRound(name, APGD(steps=100, draws=draws), objective)
    # The first entry only draws the random start, so that the next takes its initial sparsity from it.
    search = APGD(steps=30, stop_at_win=False, draws=draws)
    eps_schedule = ((3, APGD(steps=0)), (3, search), (2, search))
    return AttackRound(name, APGD(steps=40, draws=draws), objective, eps_schedule=eps_schedule)
