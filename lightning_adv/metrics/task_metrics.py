"""The clean and robust metrics of any task."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_adv.maximization.objective import where_rows
from lightning_adv.metrics.base import PairedMetric
from lightning_adv.tasks import Task, TaskName, summarize_statistics
from lightning_adv.utils.validation import validate_int

_PREFIXES = ("clean", "robust")


class RobustMetrics(PairedMetric):
    """A dictionary of clean and robust metrics: `acc`, `acc` and `miou` for dense labels, or `mse` and `mae`.

    The robust metrics take each example's clean or adversarial output, whichever has the larger error.

    Args:
        task: `"multiclass"`, `"binary"`, `"multilabel"`, `"dense"` or `"regression"`.
        num_classes: Required for `"dense"`. A binary mask has 2.
        **kwargs: `ignore_index`, and the arguments of `torchmetrics.Metric`.

    Examples:
        >>> metric = RobustMetrics("regression")
        >>> metric.update(torch.tensor([1.0, 2.0]), torch.tensor([3.0, 2.0]), torch.tensor([1.0, 1.0]))
        >>> {name: value.item() for name, value in metric.compute().items()}
        {'clean_mse': 0.5, 'clean_mae': 0.5, 'robust_mse': 2.5, 'robust_mae': 1.5}
    """

    def __init__(self, task: TaskName | Task, num_classes: int | None = None, **kwargs: Any) -> None:
        super().__init__(task, num_classes, **kwargs)
        self.num_classes = num_classes
        task_name = task.name if isinstance(task, Task) else task
        # The states exist from the start, because a rank without data also takes part in the reduction.
        defaults = {"correct": torch.tensor(0), "count": torch.tensor(0)}
        if task_name == "regression":
            defaults = {
                "squared_error": torch.tensor(0.0),
                "absolute_error": torch.tensor(0.0),
                "count": torch.tensor(0),
            }
        elif task_name == "dense":
            zeros = torch.zeros(validate_int(num_classes, "With task='dense', num_classes", 2), dtype=torch.long)
            defaults |= {"intersection": zeros, "union": zeros}
        self._statistic_names = tuple(defaults)
        for prefix in _PREFIXES:
            for name, default in defaults.items():
                self.add_state(f"{prefix}_{name}", default.clone(), dist_reduce_fx="sum")

    def update(self, clean_logits: Tensor, adversarial_logits: Tensor, target: Tensor) -> None:
        """Add a batch: the model's outputs on clean and on adversarial inputs, and the labels."""
        if not len(target):
            return
        task, clean, adversarial, y = self._read_batch(clean_logits, adversarial_logits, target)
        if "union" in self._statistic_names and clean.shape[1] != self.num_classes:
            raise ValueError(f"num_classes={self.num_classes}, but the model returns {clean.shape[1]} classes.")
        worst = where_rows(task.error(clean, y) > task.error(adversarial, y), clean, adversarial)
        self._add_statistics("clean", task.compute_statistics(clean.detach(), y))
        self._add_statistics("robust", task.compute_statistics(worst.detach(), y))

    def compute(self) -> dict[str, Tensor]:
        """Return the metrics by name, such as `clean_miou` and `robust_miou`."""
        metrics: dict[str, Tensor] = {}
        for prefix in _PREFIXES:
            statistics = {name: getattr(self, f"{prefix}_{name}") for name in self._statistic_names}
            metrics |= {f"{prefix}_{name}": value for name, value in summarize_statistics(statistics).items()}
        return metrics

    def _add_statistics(self, prefix: str, statistics: Mapping[str, Tensor]) -> None:
        for name in self._statistic_names:
            state = getattr(self, f"{prefix}_{name}")
            state += statistics[name].sum(0).to(state)
