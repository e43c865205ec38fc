"""The success rate of a backdoor trigger."""

from typing import Any

import torch
from torch import Tensor

from lightning_adv.metrics.base import MeanOverExamples
from lightning_adv.tasks import Task
from lightning_adv.utils.validation import validate_int


class BackdoorSuccessRate(MeanOverExamples):
    """Among the correctly classified examples of other classes, the fraction that the trigger turns into `target`.

    Update it with the logits on the clean inputs, the logits on the same inputs with the trigger, and the true
    labels. Errors that the model also makes without the trigger, as between similar classes, are not counted.

    Args:
        target: The target class of the backdoor.
        source: Count only the examples of this class.

    Examples:
        >>> clean = torch.tensor([[2.0, 0.0], [2.0, 0.0], [0.0, 2.0]])
        >>> triggered = torch.tensor([[0.0, 2.0], [2.0, 0.0], [0.0, 2.0]])
        >>> BackdoorSuccessRate(target=1)(clean, triggered, torch.tensor([0, 0, 1]))
        tensor(0.5000)
    """

    higher_is_better = False

    def __init__(self, target: int, source: int | None = None, **kwargs: Any) -> None:
        super().__init__(None, torch.tensor(0), target, source, **kwargs)
        self.target = validate_int(target, "target", 0)
        self.source = source

    def _accumulate(self, task: Task, clean: Tensor, triggered: Tensor, y: Tensor) -> None:
        labels = task.to_hard_labels(y).flatten()
        if len(labels) != len(y):
            raise ValueError("BackdoorSuccessRate requires one class per example, not multilabel targets.")
        if self.target >= max(clean.shape[1], 2):
            raise ValueError(f"target={self.target} is no class of a model with {clean.shape[1]} outputs.")
        is_counted = task.is_correct(clean, y) & (labels != self.target)
        if self.source is not None:
            is_counted &= labels == self.source
        self.total += (is_counted & (task.predict(triggered).flatten() == self.target)).sum()
        self.count += is_counted.sum()
