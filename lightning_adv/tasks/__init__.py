"""Prediction tasks: per-example losses, success criteria and statistics."""

from lightning_adv.tasks.base import IGNORED_LABEL, Task, TaskName, summarize_statistics
from lightning_adv.tasks.classification import Multiclass, Multilabel
from lightning_adv.tasks.dense import Dense
from lightning_adv.tasks.inference import AmbiguousTaskError, infer_task, infer_task_from_loss
from lightning_adv.tasks.regression import Regression

__all__ = [
    "IGNORED_LABEL",
    "AmbiguousTaskError",
    "Dense",
    "Multiclass",
    "Multilabel",
    "Regression",
    "Task",
    "TaskName",
    "infer_task",
    "infer_task_from_loss",
    "summarize_statistics",
]
