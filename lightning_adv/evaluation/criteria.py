"""What an evaluation maximizes for each example, and what counts as attack success."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_adv.tasks.base import Task
from lightning_adv.tasks.classification import Multiclass
from lightning_adv.tasks.objectives import Loss, ObjectiveName
from lightning_adv.utils.rng import create_keyed_generator

TargetSpec = Tensor | int | Literal["random", "least_likely"]
"""One target class per example, one for all examples, or the rule that selects each example's."""

ObjectiveSpec = ObjectiveName | Callable[[Tensor, Tensor], Tensor]
"""The name of an objective, or a function from outputs and labels to values of shape (batch_size,)."""

# Bounds the state of a chunk for models with very many classes.
_MAX_RANKED_CLASSES = 1024


class AttackLoss(NamedTuple):
    """The attack maximizes `function(outputs, reference)`."""

    function: Loss
    reference: Any


class Criterion(ABC):
    """Reduces model outputs to one summary row per example, and derives scores and success from those rows.

    `summarize` and `build_loss` run on the model's device. The other methods take and return CPU tensors.
    """

    has_success: ClassVar[bool] = True
    """Whether an example is finished once it is attacked successfully. If not, its score is maximized."""

    is_targeted: ClassVar[bool] = False

    def __init__(self, task: Task, output_count: int) -> None:
        self.task = task
        self.output_count = output_count

    @property
    def ranked_class_count(self) -> int:
        """The number of incorrect classes per example that a round can target by rank."""
        return 0

    def summarize(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the rows that are kept in place of `outputs`. Shape: (batch_size, summary_size)."""
        return outputs

    def extract_labels(self, y: Tensor) -> Tensor:
        """Return the part of `y` that the CPU methods require."""
        return y.cpu()

    def select_classes(self, summary: Tensor, y: Tensor, indices: Tensor) -> Tensor:
        """Return each example's target classes, given its clean `summary`. Shape: (batch_size, class_count)."""
        return torch.empty(len(summary), 0, dtype=torch.long)

    def is_correct(self, summary: Tensor, y: Tensor) -> Tensor:
        """Return which predictions are correct. Shape: (batch_size,)."""
        return self.task.is_correct(summary, y)

    def is_successful(self, summary: Tensor, y: Tensor, classes: Tensor) -> Tensor:
        """Return which examples are attacked successfully. Shape: (batch_size,)."""
        return ~self.is_correct(summary, y)

    def compute_losses(self, summary: Tensor, y: Tensor) -> Tensor:
        """Return the task's loss. Shape: (batch_size,)."""
        return self.task.loss(summary, y)

    def get_statistics(self, summary: Tensor) -> dict[str, Tensor]:
        """Return the per-example statistics of a task whose metrics do not follow from success alone."""
        return {}

    def get_objective(self, objective: ObjectiveSpec) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the function that `objective` names or is."""
        return objective if callable(objective) else self.task.get_objective(objective, targeted=self.is_targeted)

    @abstractmethod
    def compute_margins(self, summary: Tensor, y: Tensor, classes: Tensor) -> Tensor:
        """Return the score in column 0, and the margin of each ranked class. Shape: (batch_size, 1 + rank count)."""

    @abstractmethod
    def build_loss(self, objective: ObjectiveSpec, y: Tensor, classes: Tensor, ranks: Tensor) -> AttackLoss:
        """Return the loss of a batch whose rows target these `ranks`. `classes` and `ranks` are on the CPU."""


class Misclassification(Criterion):
    """Success is any incorrect prediction. The score is the logit margin."""

    @property
    def ranked_class_count(self) -> int:
        incorrect_count = self.output_count - isinstance(self.task, Multiclass)
        return min(incorrect_count, _MAX_RANKED_CLASSES) if incorrect_count > 1 else 0

    def select_classes(self, summary: Tensor, y: Tensor, indices: Tensor) -> Tensor:
        return self.task.class_margins(summary, y).topk(self.ranked_class_count).indices

    def compute_margins(self, summary: Tensor, y: Tensor, classes: Tensor) -> Tensor:
        margins = self.task.class_margins(summary, y).nan_to_num()
        return torch.cat([margins.amax(1, keepdim=True), margins.gather(1, classes)], 1)

    def build_loss(self, objective: ObjectiveSpec, y: Tensor, classes: Tensor, ranks: Tensor) -> AttackLoss:
        reference = [self.task.to_hard_labels(y)]
        if ranks.any():
            targets = classes.gather(1, (ranks[:, None] - 1).clamp_min(0))
            reference += [targets.to(y.device), (ranks > 0).to(y.device)]
        return AttackLoss(partial(self._compute_objective, objective), tuple(reference))

    def _compute_objective(self, objective: ObjectiveSpec, logits: Tensor, reference: tuple[Tensor, ...]) -> Tensor:
        y, *targeting = reference
        values = self.get_objective(objective)(logits, y)
        if not targeting:
            return values
        targets, has_target = targeting
        margins = self.task.class_margins(logits, y).gather(1, targets)[:, 0]
        if objective == "dlr":
            margins = margins / self.task.dlr_scale(logits, True)
        return torch.where(has_target, margins, values)


class TargetedMisclassification(Criterion):
    """Success is a prediction of the example's target class. The score is that class's lead over all others."""

    is_targeted: ClassVar[bool] = True

    def __init__(self, task: Task, output_count: int, targets: TargetSpec, seed: int) -> None:
        super().__init__(task, output_count)
        if not isinstance(task, Multiclass):
            raise ValueError(f"targets= requires a multiclass model, but the task is {task.name!r}.")
        if not isinstance(targets, str):
            values = torch.as_tensor(targets)
            invalid = values[(values < 0) | (values >= output_count)]
            if len(invalid):
                raise ValueError(f"Target {invalid[0].item()} is outside [0, num_classes={output_count}).")
        self._targets = targets
        self._seed = seed

    def select_classes(self, summary: Tensor, y: Tensor, indices: Tensor) -> Tensor:
        labels = self.task.to_hard_labels(y)
        match self._targets:
            case Tensor():
                targets = self._look_up_targets(self._targets, labels, indices)
            case "least_likely":
                targets = summary.scatter(1, labels[:, None], torch.inf).argmin(1)
            case "random":
                targets = (labels + self._draw_offsets(indices)) % self.output_count
            case _:
                targets = torch.full_like(labels, self._targets)
        return targets[:, None]

    def is_successful(self, summary: Tensor, y: Tensor, classes: Tensor) -> Tensor:
        return self.task.is_correct(summary, classes[:, 0]) & (classes[:, 0] != self.task.to_hard_labels(y))

    def compute_margins(self, summary: Tensor, y: Tensor, classes: Tensor) -> Tensor:
        margins = -self.task.margin(summary, classes[:, 0]).nan_to_num()
        return margins.masked_fill(classes[:, 0] == self.task.to_hard_labels(y), -1e30)[:, None]

    def build_loss(self, objective: ObjectiveSpec, y: Tensor, classes: Tensor, ranks: Tensor) -> AttackLoss:
        return AttackLoss(self.get_objective(objective), classes[:, 0].to(y.device))

    def _draw_offsets(self, indices: Tensor) -> Tensor:
        """Return an offset in [1, num_classes) for each example, which depends only on its index and the seed."""
        generators = (create_keyed_generator("cpu", self._seed, "target", index) for index in indices.tolist())
        return torch.cat([torch.randint(1, self.output_count, (1,), generator=generator) for generator in generators])

    @staticmethod
    def _look_up_targets(targets: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        if indices.max() >= len(targets):
            raise ValueError(f"targets has {len(targets)} entries, but data has more examples.")
        selected = targets[indices]
        equal = indices[selected == labels]
        if len(equal):
            raise ValueError(f"targets[{equal[0].item()}] equals the example's label; a target must be incorrect.")
        return selected


class WorstCaseError(Criterion):
    """For dense and regression tasks, which have no success. A summary row is `[error, loss, *statistics]`."""

    has_success: ClassVar[bool] = False

    def __init__(self, task: Task, output_count: int) -> None:
        super().__init__(task, output_count)
        self._statistic_shapes: dict[str, torch.Size] = {}

    def summarize(self, outputs: Tensor, y: Tensor) -> Tensor:
        statistics = self.task.compute_statistics(outputs, y)
        self._statistic_shapes = {name: values.shape[1:] for name, values in statistics.items()}
        columns = [self.task.error(outputs, y), self.task.loss(outputs, y), *statistics.values()]
        return torch.cat([column.reshape(len(y), -1).to(outputs.dtype) for column in columns], 1)

    def extract_labels(self, y: Tensor) -> Tensor:
        return torch.empty(len(y), 0, dtype=torch.long)

    def is_correct(self, summary: Tensor, y: Tensor) -> Tensor:
        return torch.ones(len(summary), dtype=torch.bool)

    def compute_losses(self, summary: Tensor, y: Tensor) -> Tensor:
        return summary[:, 1]

    def compute_margins(self, summary: Tensor, y: Tensor, classes: Tensor) -> Tensor:
        return summary[:, :1].nan_to_num(torch.inf)

    def build_loss(self, objective: ObjectiveSpec, y: Tensor, classes: Tensor, ranks: Tensor) -> AttackLoss:
        return AttackLoss(self.get_objective(objective), y)

    def get_statistics(self, summary: Tensor) -> dict[str, Tensor]:
        shapes = self._statistic_shapes
        columns = summary[:, 2:].double().split([shape.numel() for shape in shapes.values()], 1)
        return {name: column.reshape(-1, *shapes[name]) for name, column in zip(shapes, columns, strict=True)}


def create_criterion(task: Task, output_count: int, targets: TargetSpec | None, seed: int) -> Criterion:
    """Return the criterion for `task`, which is targeted if `targets` is given."""
    if targets is not None:
        return TargetedMisclassification(task, output_count, targets, seed)
    if task.is_classification:
        return Misclassification(task, output_count)
    return WorstCaseError(task, output_count)
