"""The attack state of one chunk, and the rounds that change it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_adv.attacks import Attack
from lightning_adv.evaluation.chunking import IndexedBatch
from lightning_adv.evaluation.criteria import Criterion, ObjectiveSpec
from lightning_adv.evaluation.diagnostics import Diagnosis
from lightning_adv.evaluation.report import CLEAN
from lightning_adv.threats import Threat
from lightning_adv.utils.distributed import RankGroup

TARGET_CLASS_COUNT = 9
"""The number of incorrect classes that every example is attacked toward: the most likely ones on the clean input."""


@dataclass(frozen=True, eq=False)
class AttackRound:
    """One attack on some rows of a chunk.

    Args:
        name: The attack's name in `Report.broken_by`.
        attack: The attack.
        objective: What a row with target rank 0 maximizes. Other rows maximize their target class's margin, which
            `"dlr"` normalizes.
        rows: Row indices in the chunk, which may repeat. `None` selects the remaining examples.
        target_ranks: One rank, or one for each of `rows`. Rank 0 is untargeted, and rank k targets the k-th most
            likely incorrect class on the clean input.
        start_count: The number of random starts for each row, which run in one batch.
        warm_start: Whether to start from each example's best adversarial example. `rows` must not repeat.
        full_precision: Whether to rule out reduced precision.
        eps_schedule: Pairs of a multiple of `eps` and an attack, which run before `attack`. Each starts the next.
        overwrite_best: Whether the result replaces an earlier one regardless of its margin, unless that would discard
            a success.
        recheck_borderline: Whether iterates too close to the decision boundary for reduced precision are rechecked in
            the model's own. The final iterate always is.
    """

    name: str
    attack: Attack
    objective: ObjectiveSpec = "margin"
    rows: Tensor | None = None
    target_ranks: Tensor | int = 0
    start_count: int = 1
    warm_start: bool = False
    full_precision: bool = False
    eps_schedule: tuple[tuple[float, Attack], ...] = ()
    overwrite_best: bool = False
    recheck_borderline: bool = False


Stage = Iterable[AttackRound]
"""Consecutive rounds. A generator sees the result of each round in the state before it yields the next."""


@dataclass
class ChunkProgress:
    """The part of a chunk's state that a checkpoint stores. Only `x_adv` is on the model's device."""

    x_adv: list[Tensor]
    """For each batch, the worst input found for each example."""
    summary: Tensor
    """The criterion's summary of the model's outputs at `x_adv`. Shape: (row_count, summary_size)."""
    margins: Tensor
    """The largest margin found for each target rank. Shape: (row_count, 1 + ranked class count)."""
    is_broken: Tensor
    """Which examples are misclassified when clean or attacked successfully. Shape: (row_count,)."""
    name_indices: Tensor
    """The index in `names` of the first successful round or, without one, of the best. Shape: (row_count,)."""
    names: list[str] = field(default_factory=lambda: [CLEAN])
    stage_count: int = 0
    round_count: int = 0
    recipe_state: dict[bool, dict[str, Any]] = field(default_factory=dict)
    """What the recipe keeps between stages, separately for the passes with and without BPDA."""


class ChunkState:
    """Attack state of one rank's part of a chunk. `batches` groups examples by shape; row indices span all batches.

    Attributes:
        indices: Each row's index in the data of all ranks, or -1 for padding. Shape: (row_count,).
        classes: Each row's target classes in the order of their ranks. Shape: (row_count, class_count).
        clean_summary: The criterion's summary of the outputs on the clean inputs. Shape: (row_count, summary_size).
        squared_margin_changes: The squared differences from the clean margins, summed over all results since the
            state was created. Not saved. Shape: (row_count, 1 + ranked class count).
        use_bpda: Whether the current stage uses BPDA gradients.
    """

    def __init__(
        self,
        batches: list[IndexedBatch],
        clean_summary: Tensor,
        threat: Threat,
        criterion: Criterion,
        diagnosis: Diagnosis,
        group: RankGroup,
    ) -> None:
        self.threat = threat
        self.criterion = criterion
        self.diagnosis = diagnosis
        self.group = group
        self.use_bpda = False
        self.batches = [replace(batch.bound, threat=threat) for batch in batches]
        self.offsets = torch.tensor([0, *map(len, self.batches)]).cumsum(0)
        self.clean_summary = clean_summary
        if batches:
            self.indices = torch.cat([batch.indices for batch in batches])
            self.y = torch.cat([criterion.extract_labels(bound.y) for bound in self.batches])
            self.classes = criterion.select_classes(clean_summary, self.y, self.indices)
            self.clean_margins = criterion.compute_margins(clean_summary, self.y, self.classes)
            is_broken = ~criterion.is_correct(clean_summary, self.y)
        else:
            self.indices = self.y = self.classes = torch.empty(0, dtype=torch.long)
            self.clean_margins = torch.empty(0, 1 + criterion.ranked_class_count)
            is_broken = torch.empty(0, dtype=torch.bool)
        # One sample of a random model at the clean input is too noisy to serve as the margin to exceed.
        margins = self.clean_margins - (torch.inf if diagnosis.uses_eot else 0)
        self.squared_margin_changes = torch.zeros_like(self.clean_margins)
        x_adv = [bound.x.clone() for bound in self.batches]
        self.progress = ChunkProgress(x_adv, clean_summary.clone(), margins, is_broken, torch.zeros_like(self.indices))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def remaining_rows(self) -> Tensor:
        """The rows that are correct and not yet attacked successfully."""
        return (~self.progress.is_broken).nonzero()[:, 0]

    @property
    def target_ranks(self) -> range:
        """The ranks of the most likely incorrect classes. Empty if the task has no choice of classes."""
        return range(1, min(self.criterion.ranked_class_count, TARGET_CLASS_COUNT) + 1)

    @property
    def recipe_state(self) -> dict[str, Any]:
        """Built-in values that a recipe keeps between its stages."""
        return self.progress.recipe_state.setdefault(self.use_bpda, {})

    def get_gaps(self, rows: Tensor, ranks: Tensor | int = 0) -> Tensor:
        """Return the distance in logits from each row's best margin toward `ranks` to success."""
        return -self.progress.margins[rows, ranks].clamp_max(0)

    def get_attack_names(self) -> list[str | None]:
        """Return `Report.broken_by` for these rows."""
        progress = self.progress
        is_named = progress.is_broken if self.criterion.has_success else progress.name_indices > 0
        indices = progress.name_indices.masked_fill(~is_named, -1).tolist()
        return [None if index < 0 else progress.names[index] for index in indices]

    def record_attack(
        self, attack_round: AttackRound, batch_index: int, rows: Tensor, x_adv: Tensor, summary: Tensor
    ) -> None:
        """Merge the results of `attack_round` on `rows`, which belong to one batch and may repeat."""
        progress = self.progress
        margins = self.criterion.compute_margins(summary, self.y[rows], self.classes[rows])
        success = self.criterion.is_successful(summary, self.y[rows], self.classes[rows])
        if self.diagnosis.uses_eot:
            success = torch.zeros_like(success)  # Decided once, by `record_final_sample`.
        is_remaining = ~progress.is_broken[rows]
        if attack_round.overwrite_best and self.criterion.has_success:
            improves = is_remaining | success
        else:
            scores = torch.where(success, torch.inf, margins[:, 0])
            best_scores = progress.margins[:, 0].scatter_reduce(0, rows, scores, "amax")
            improves = is_remaining & (scores == best_scores[rows])
        # One result per row: an indexed write with repeated rows could mix several inputs.
        best = rows.new_full((len(self),), -1).scatter_reduce(0, rows[improves], improves.nonzero()[:, 0], "amax")
        best = best[best >= 0]
        progress.x_adv[batch_index][rows[best] - self.offsets[batch_index]] = x_adv[best]
        progress.summary[rows[best]] = summary[best]
        exceeds_best = success | (margins[:, 0] > progress.margins[rows, 0])
        self._set_name(rows[is_remaining & exceeds_best], attack_round.name)
        progress.is_broken[rows[success]] = True
        self.squared_margin_changes.index_add_(0, rows, (margins - self.clean_margins[rows]).square())
        progress.margins.scatter_reduce_(0, rows[:, None].expand_as(margins), margins, "amax")

    def record_final_sample(self, summary: Tensor) -> None:
        """Decide a random model's remaining examples by `summary`, one new sample of its outputs at `x_adv`."""
        rows = self.remaining_rows
        if not len(rows):
            return
        self.progress.summary[rows] = summary[rows]
        successful_rows = rows[self.criterion.is_successful(summary[rows], self.y[rows], self.classes[rows])]
        self.progress.is_broken[successful_rows] = True
        self._set_name(successful_rows, "averaged attack")

    def _set_name(self, rows: Tensor, name: str) -> None:
        if name not in self.progress.names:
            self.progress.names.append(name)
        self.progress.name_indices[rows] = self.progress.names.index(name)
