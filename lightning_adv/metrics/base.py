"""Base classes for metrics of the outputs on clean and on adversarial inputs."""

import warnings
from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_adv.adapters.outputs import arrange_logits, infer_layout, look_like_probabilities, select_output
from lightning_adv.tasks import Multilabel, Task, TaskName, infer_task
from lightning_adv.tasks.base import validate_task_name


class PairedBatch(NamedTuple):
    """The validated arguments of one `update`."""

    task: Task
    clean: Tensor
    adversarial: Tensor
    y: Tensor


class PairedMetric(Metric):
    """A metric of a model's outputs on clean and on adversarial inputs.

    Args:
        task: The task, if the shapes do not determine it.
        *settings: Any other values that decide what is counted.
        ignore_index: A label value to exclude, in addition to -100.
    """

    is_differentiable = False
    full_state_update = False

    def __init__(
        self, task: TaskName | Task | None, *settings: object, ignore_index: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.task = validate_task_name(task)
        self.ignore_index = ignore_index
        self._previous_task: Task | None = None
        prevent_state_sharing(self, task, ignore_index, *settings)

    def _read_batch(self, clean_output: Any, adversarial_output: Any, target: Tensor) -> PairedBatch:
        clean = select_output(clean_output)
        adversarial = select_output(adversarial_output)
        if clean.shape != adversarial.shape:
            raise ValueError(
                f"clean_logits has shape {tuple(clean.shape)} and adversarial_logits {tuple(adversarial.shape)}."
            )
        layout = infer_layout(clean, target, self.task)
        clean = arrange_logits(clean, layout)
        adversarial = arrange_logits(adversarial, layout)
        task_name = self.task or ("binary" if clean.shape[1] == 1 else None)
        task = self._previous_task = infer_task(clean, target, task_name, self._previous_task, self.ignore_index)
        is_binary = isinstance(task, Multilabel) or (clean.ndim > 2 and clean.shape[1] == 1)
        if is_binary and task is not self.task and look_like_probabilities(torch.cat([clean, adversarial])):
            warnings.warn(
                "All outputs lie in [0, 1]. They are read as logits, with a threshold of 0. If they are "
                "probabilities, the metric is wrong: pass the logits from before the sigmoid.",
                stacklevel=2,
            )
        y = task.validate_labels(target, clean, self.ignore_index)
        return PairedBatch(task, task.align_logits(clean, y), task.align_logits(adversarial, y), y)


class MeanOverExamples(PairedMetric):
    """A total divided by a count. Both are summed over batches and ranks, so batch sizes do not weight the result."""

    requires_classification = True
    total: Tensor
    count: Tensor

    def __init__(self, task: TaskName | Task | None, total: Tensor, *settings: object, **kwargs: Any) -> None:
        super().__init__(task, *settings, **kwargs)
        self.add_state("total", total, dist_reduce_fx="sum")
        self.add_state("count", torch.zeros_like(total, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, clean_logits: Tensor, adversarial_logits: Tensor, target: Tensor) -> None:
        """Add a batch: logits of shape (batch_size, num_classes) on clean and adversarial inputs, and the labels."""
        self._update(clean_logits, adversarial_logits, target)

    def compute(self) -> Tensor:
        """Return the metric. It is NaN where nothing has been counted."""
        return self.total / self.count

    def _update(self, clean_logits: Tensor, adversarial_logits: Tensor, target: Tensor, *columns: Tensor) -> None:
        """Call `_accumulate` on the examples that are not ignored. `columns` have one row per example."""
        if not len(target):
            return
        task, *tensors = self._read_batch(clean_logits, adversarial_logits, target)
        if self.requires_classification and not task.is_classification:
            raise ValueError(f"{type(self).__name__} does not support task={task.name!r}. Use RobustMetrics.")
        is_labeled = task.count_labels(tensors[-1]) > 0
        if is_labeled.any():
            self._accumulate(task, *(tensor[is_labeled] for tensor in (*tensors, *columns)))

    @abstractmethod
    def _accumulate(self, task: Task, *args: Any, **kwargs: Any) -> None:
        """Add `(clean, adversarial, y, *columns)` to `total` and `count`."""


def prevent_state_sharing(metric: Metric, *settings: object) -> None:
    """Let `metric` share its state in a `MetricCollection` only with metrics of the same class and `settings`."""
    # A collection permanently merges all metrics whose states have equal names and agree on the first batch.
    name = f"{type(metric).__name__}{settings}".replace(".", "_")
    metric.add_state(name, torch.tensor(0), dist_reduce_fx="sum")
