"""Worst-group accuracy."""

from typing import Any

import torch
from torch import Tensor

from lightning_adv.metrics.base import MeanOverExamples
from lightning_adv.stats.groups import validate_groups
from lightning_adv.tasks import Task, TaskName
from lightning_adv.utils.validation import validate_int


class WorstGroupAccuracy(MeanOverExamples):
    """The lowest accuracy of any group that has examples, over all batches and ranks.

    Examples:
        >>> logits = torch.tensor([[2.0, 0.0], [2.0, 0.0], [0.0, 2.0], [2.0, 0.0]])
        >>> WorstGroupAccuracy(num_groups=2)(logits, torch.tensor([0, 0, 1, 1]), torch.tensor([0, 0, 1, 1]))
        tensor(0.5000)
    """

    higher_is_better = True

    def __init__(self, num_groups: int, task: TaskName | Task | None = None, **kwargs: Any) -> None:
        super().__init__(task, torch.zeros(validate_int(num_groups, "num_groups", 1), dtype=torch.long), **kwargs)

    def update(  # type: ignore[override]
        self, logits: Tensor, target: Tensor, groups: Tensor, adversarial_logits: Tensor | None = None
    ) -> None:
        """Add a batch. With `adversarial_logits`, an example counts only if it is correct under both."""
        groups = validate_groups(groups, len(self.total), len(target))
        self._update(logits, logits if adversarial_logits is None else adversarial_logits, target, groups)

    def compute(self) -> Tensor:
        accuracies = super().compute()
        return accuracies[self.count > 0].min() if self.count.any() else accuracies[0]

    def _accumulate(self, task: Task, clean: Tensor, adversarial: Tensor, y: Tensor, groups: Tensor) -> None:
        is_robust = task.is_correct(clean, y) & task.is_correct(adversarial, y)
        self.total += groups[is_robust].bincount(minlength=len(self.total))
        self.count += groups.bincount(minlength=len(self.total))
