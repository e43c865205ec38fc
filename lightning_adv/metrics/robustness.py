"""Accuracy and loss under attack."""

from typing import Any, Literal

import torch
from torch import Tensor

from lightning_adv.metrics.base import MeanOverExamples
from lightning_adv.tasks import IGNORED_LABEL, Task, TaskName
from lightning_adv.utils.validation import validate_int


class RobustAccuracy(MeanOverExamples):
    """The fraction of examples that are classified correctly on both the clean and the adversarial input.

    Args:
        task: The task, if the shapes do not determine it. A multilabel example is correct if all its labels are.
        num_classes: Required unless `average` is `"micro"`.
        average: `"micro"` for all examples together, `"none"` for one value per true class (per label, if
            multilabel), or `"macro"` for the mean of those values over the classes that occur.
        **kwargs: `ignore_index`, and the arguments of `torchmetrics.Metric`.

    Examples:
        >>> clean = torch.tensor([[2.0, 0.0], [2.0, 0.0], [0.0, 2.0], [2.0, 0.0]])
        >>> adversarial = torch.tensor([[1.0, 0.0], [0.0, 1.0], [0.0, 1.0], [0.0, 1.0]])
        >>> RobustAccuracy()(clean, adversarial, torch.tensor([0, 0, 1, 1]))
        tensor(0.5000)
    """

    higher_is_better = True

    def __init__(
        self,
        task: TaskName | Task | None = None,
        num_classes: int | None = None,
        average: Literal["micro", "macro", "none"] | None = "micro",
        **kwargs: Any,
    ) -> None:
        if average not in ("micro", "macro", "none", None):
            raise ValueError(f"average must be 'micro', 'macro' or 'none', not {average!r}.")
        shape = () if average == "micro" else (validate_int(num_classes, f"With average={average!r}, num_classes", 2),)
        super().__init__(task, torch.zeros(shape, dtype=torch.long), **kwargs)
        self.average = average

    def compute(self) -> Tensor:
        accuracy = super().compute()
        return accuracy.nanmean() if self.average == "macro" else accuracy

    def _accumulate(self, task: Task, clean: Tensor, adversarial: Tensor, y: Tensor) -> None:
        is_robust = task.is_correct(clean, y) & task.is_correct(adversarial, y)
        if self.average == "micro":
            self.total += is_robust.sum()
            self.count += len(y)
            return
        num_classes = len(self.total)
        if max(clean.shape[1], 2) != num_classes:
            raise ValueError(f"num_classes={num_classes}, but the model returns {clean.shape[1]} logits.")
        labels = task.to_hard_labels(y)
        if labels.numel() > len(labels):
            matches = (task.predict(clean) == labels) & (task.predict(adversarial) == labels)
            self.total += (matches & ~(clean + adversarial).isnan()).sum(0)
            self.count += (labels != IGNORED_LABEL).sum(0)
        else:
            classes = labels.flatten().long()
            self.total += classes[is_robust].bincount(minlength=num_classes)
            self.count += classes.bincount(minlength=num_classes)


class CleanAccuracy(RobustAccuracy):
    """The accuracy on clean inputs. It takes the arguments of `RobustAccuracy`, so that both fit in one collection."""

    def _accumulate(self, task: Task, clean: Tensor, adversarial: Tensor, y: Tensor) -> None:
        super()._accumulate(task, clean, clean, y)


class AttackSuccessRate(MeanOverExamples):
    """Among the examples that are correct on the clean input, the fraction that is misclassified under attack."""

    higher_is_better = False

    def __init__(self, task: TaskName | Task | None = None, **kwargs: Any) -> None:
        super().__init__(task, torch.tensor(0), **kwargs)

    def _accumulate(self, task: Task, clean: Tensor, adversarial: Tensor, y: Tensor) -> None:
        is_correct = task.is_correct(clean, y)
        self.total += (is_correct & ~task.is_correct(adversarial, y)).sum()
        self.count += is_correct.sum()


class RobustLoss(MeanOverExamples):
    """The mean over examples of the larger of the clean and the adversarial loss."""

    higher_is_better = False
    requires_classification = False

    def __init__(self, task: TaskName | Task | None = None, **kwargs: Any) -> None:
        super().__init__(task, torch.tensor(0.0), **kwargs)

    def _accumulate(self, task: Task, clean: Tensor, adversarial: Tensor, y: Tensor) -> None:
        self.total += torch.maximum(task.loss(clean, y), task.loss(adversarial, y)).sum()
        self.count += len(y)
