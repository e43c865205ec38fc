"""The per-example loss, success criterion and statistics of a prediction task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, Literal, get_args

import torch
from torch import Tensor

TaskName = Literal["multiclass", "binary", "multilabel", "dense", "regression"]

IGNORED_LABEL = -100
"""The label that losses and metrics exclude, as in `torch.nn.functional.cross_entropy`."""


class Task(ABC):
    """Interprets a model's outputs and labels.

    `logits` has shape (batch_size, num_classes, *positions), where only dense tasks have positions. `y` is what
    `validate_labels` returns. Results have shape (batch_size,) unless a method states otherwise. A subclass has to
    define only `loss`; it then has no success criterion, and attacks maximize its loss.
    """

    name: ClassVar[str] = "custom"
    """The value of `task=` that selects this task."""
    is_classification: ClassVar[bool] = False
    """Whether each example is either correct or misclassified as a whole."""

    @abstractmethod
    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the training loss: cross-entropy, or the mean squared error for regression."""

    def validate_labels(self, y: Tensor, logits: Tensor, ignore_index: int | None = None) -> Tensor:
        """Return `y` in the task's format, with `IGNORED_LABEL` in place of `ignore_index`.

        Only the dtype and the first two sizes of `logits` are used.
        """
        return y

    def align_logits(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return a model's outputs in the shape that matches `y`, or raise if they cannot match."""
        return logits

    def to_hard_labels(self, y: Tensor) -> Tensor:
        """Return the most likely labels under the soft labels `y`, in the shape of `predict`."""
        return y

    def predict(self, logits: Tensor) -> Tensor:
        """Return the predicted labels, or the predicted values for regression."""
        return logits

    def count_labels(self, y: Tensor) -> Tensor:
        """Return the number of labels that are not ignored. It is at most 1, except in dense tasks."""
        return torch.ones(len(y), dtype=torch.long, device=y.device)

    def smoothed_loss(self, logits: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        """Return `loss` against labels that are mixed with the uniform distribution, at weight `label_smoothing`."""
        if label_smoothing:
            raise ValueError(f"label_smoothing={label_smoothing} requires class labels, but task={self.name!r}.")
        return self.loss(logits, y)

    def mean_loss(self, logits: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """Return the scalar mean of the loss over all labels of the batch that are not ignored."""
        counts = self.count_labels(y)
        return (self.smoothed_loss(logits, y, label_smoothing) * counts).sum() / counts.sum().clamp_min(1)

    def unsaturated_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return a surrogate of `loss` for attacks, whose gradient does not vanish for confident predictions."""
        return self.loss(logits, y)

    def margin(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the Carlini-Wagner margin in logits: negative if correct, positive if misclassified."""
        return self.unsaturated_loss(logits, y)

    def class_margins(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the margin of each incorrect class. Shape: (batch_size, num_classes)."""
        raise NotImplementedError(f"task={self.name!r} has no per-class margins.")

    def dlr_scale(self, logits: Tensor, targeted: bool = False) -> Tensor | float:
        """Return the denominator of the DLR loss, which makes it invariant to the scale of the logits."""
        return 1.0

    def dlr(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the difference of logits ratio (Croce and Hein, 2020), or the margin below three classes."""
        return self.margin(logits, y) / self.dlr_scale(logits)

    def targeted_dlr(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the DLR loss to minimize toward `y`. The untargeted form is constant wherever `y` ranks third."""
        return self.margin(logits, y) / self.dlr_scale(logits, targeted=True)

    def get_objective(
        self, name: str, saturating: bool = False, targeted: bool = False
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the function of `(logits, y)` that an attack maximizes.

        Args:
            name: `"ce"`, `"margin"` or `"dlr"`.
            saturating: Whether `"ce"` is `loss` instead of `unsaturated_loss`.
            targeted: Whether the attack moves the prediction toward `y` instead of away from it.
        """
        objective = {
            "ce": self.loss if saturating else self.unsaturated_loss,
            "margin": self.margin,
            "dlr": self.targeted_dlr if targeted else self.dlr,
        }[name]
        if not targeted:
            return objective
        if not self.is_classification:
            objective = self.loss
        return lambda logits, y: -objective(logits, y)

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        """Return KL(reference || logits) between the predicted distributions, or the mean squared difference."""
        return (logits - reference).square().flatten(1).mean(1)

    def is_correct(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return `False` where an untargeted attack has nothing left to gain, as for a misclassified example."""
        return torch.ones(len(logits), dtype=torch.bool, device=logits.device)

    def is_success(self, logits: Tensor, y: Tensor, targeted: bool = False) -> Tensor:
        """Return whether the attack has reached its goal. With `targeted`, `y` holds the target labels."""
        return self.success_margin(logits, y, targeted) > 0

    def success_margin(self, logits: Tensor, y: Tensor, targeted: bool = False) -> Tensor:
        """Return the signed distance from `is_success` in logits: positive on success, -inf if unreachable."""
        return logits.new_full((len(logits),), -torch.inf)

    def error(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the value that ranks adversarial examples: the error rate, or the mean squared error."""
        return self.loss(logits, y)

    def compute_statistics(self, logits: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Return additive per-example statistics for `summarize_statistics`. Their first dimension is the batch."""
        raise NotImplementedError(f"task={self.name!r} defines no statistics.")


def summarize_statistics(statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Reduce `Task.compute_statistics` of any number of examples to scalar metrics.

    Returns:
        `acc` for classification, `acc` and `miou` for dense labels, or `mse` and `mae` for regression. `miou` is the
        mean over the classes that occur in the labels or predictions. A metric is NaN if no label was counted.
    """
    count = statistics["count"].sum()
    if "squared_error" in statistics:
        return {"mse": statistics["squared_error"].sum() / count, "mae": statistics["absolute_error"].sum() / count}
    metrics = {"acc": statistics["correct"].sum() / count}
    if "union" in statistics:
        intersection = torch.atleast_2d(statistics["intersection"]).sum(0)
        union = torch.atleast_2d(statistics["union"]).sum(0)
        metrics["miou"] = (intersection / union).nanmean()
    return metrics


def validate_task_name[T: TaskName | Task | None](task: T) -> T:
    """Return `task` if it is a task name, a `Task` or `None`."""
    if task is not None and not isinstance(task, Task) and task not in get_args(TaskName):
        raise ValueError(f"task must be one of {get_args(TaskName)} or None, not {task!r}.")
    return task
