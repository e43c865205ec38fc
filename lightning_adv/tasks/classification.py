"""Tasks in which each example is correct or misclassified as a whole."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_adv.tasks.base import IGNORED_LABEL, Task
from lightning_adv.tasks.labels import (
    create_shape_error,
    mark_ignored_labels,
    validate_class_indices,
    validate_probabilities,
)

# Below this value, softplus equals the exponential in float32.
_SOFTPLUS_THRESHOLD = -15


class Classification(Task):
    """Base class for logits of shape (batch_size, num_classes). An ignored example is never misclassified."""

    is_classification = True

    @abstractmethod
    def class_margins(self, logits: Tensor, y: Tensor) -> Tensor: ...

    def count_labels(self, y: Tensor) -> Tensor:
        return (y != IGNORED_LABEL).reshape(len(y), -1).any(1).long()

    def margin(self, logits: Tensor, y: Tensor) -> Tensor:
        return self.class_margins(logits, y).max(1).values.masked_fill(self.count_labels(y) == 0, 0)

    def is_success(self, logits: Tensor, y: Tensor, targeted: bool = False) -> Tensor:
        return self.is_correct(logits, y) == targeted

    def success_margin(self, logits: Tensor, y: Tensor, targeted: bool = False) -> Tensor:
        margin = self.margin(logits, y).masked_fill(self.count_labels(y) == 0, -torch.inf)
        return -margin if targeted else margin

    def error(self, logits: Tensor, y: Tensor) -> Tensor:
        return (~self.is_correct(logits, y)).to(logits.dtype)

    def compute_statistics(self, logits: Tensor, y: Tensor) -> dict[str, Tensor]:
        count = self.count_labels(y)
        return {"correct": self.is_correct(logits, y) * count, "count": count}


@dataclass(frozen=True)
class Multiclass(Classification):
    """One of several classes, under a softmax. Labels are class indices or rows of probabilities."""

    name = "multiclass"

    def validate_labels(self, y: Tensor, logits: Tensor, ignore_index: int | None = None) -> Tensor:
        if y.shape == logits.shape:
            return validate_probabilities(y, logits.dtype)
        if y.numel() != len(logits):
            raise create_shape_error(y, logits)
        return validate_class_indices(y.reshape(-1), logits.shape[1], ignore_index)

    def to_hard_labels(self, y: Tensor) -> Tensor:
        return y if y.ndim == 1 else y.argmax(1)

    def predict(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def is_correct(self, logits: Tensor, y: Tensor) -> Tensor:
        labels = self.to_hard_labels(y)
        largest, predictions = logits.detach().max(1)
        return ((predictions == labels) | (labels == IGNORED_LABEL)) & ~largest.isnan()

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(logits, y, reduction="none")

    def smoothed_loss(self, logits: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        return F.cross_entropy(logits, y, reduction="none", label_smoothing=label_smoothing)

    def unsaturated_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        # Under a hard label, the cross-entropy is the softplus of these log-odds.
        label_logit, other_logits = split_logits(logits, self.to_hard_labels(y))
        log_odds = other_logits.logsumexp(1) - label_logit.squeeze(1)
        if y.ndim == 1:
            return log_odds.masked_fill(y == IGNORED_LABEL, 0)
        return torch.where(y.amax(1) == 1, log_odds, self.loss(logits, y))

    def class_margins(self, logits: Tensor, y: Tensor) -> Tensor:
        label_logit, other_logits = split_logits(logits, self.to_hard_labels(y))
        return other_logits - label_logit

    def dlr_scale(self, logits: Tensor, targeted: bool = False) -> Tensor | float:
        rank_count = 4 if targeted else 3
        if logits.shape[1] < rank_count:
            return 1.0
        largest = logits.topk(rank_count).values
        return largest[:, 0] - largest[:, 2:].mean(1) + 1e-12

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        log_reference = reference.log_softmax(1)
        return (log_reference.exp() * (log_reference - logits.log_softmax(1))).sum(1)


@dataclass(frozen=True)
class Multilabel(Classification):
    """One binary label per logit, under a sigmoid. A single logit is a binary classifier."""

    name = "multilabel"

    def validate_labels(self, y: Tensor, logits: Tensor, ignore_index: int | None = None) -> Tensor:
        if y.numel() != logits.numel() or y.shape[:1] != logits.shape[:1]:
            raise create_shape_error(y, logits)
        return validate_probabilities(mark_ignored_labels(y.reshape(logits.shape), ignore_index), logits.dtype)

    def to_hard_labels(self, y: Tensor) -> Tensor:
        return torch.where(y == IGNORED_LABEL, y, (y > 0.5).to(y.dtype))

    def predict(self, logits: Tensor) -> Tensor:
        return (logits > 0).to(logits.dtype)

    def is_correct(self, logits: Tensor, y: Tensor) -> Tensor:
        labels = self.to_hard_labels(y)
        matches = (self.predict(logits) == labels) | (labels == IGNORED_LABEL)
        return matches.all(1) & ~logits.isnan().any(1)

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, y, reduction="none")
        return losses.masked_fill(y == IGNORED_LABEL, 0).sum(1)

    def smoothed_loss(self, logits: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        return self.loss(logits, torch.where(y == IGNORED_LABEL, y, y + label_smoothing * (0.5 - y)))

    def unsaturated_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        # The logarithm of the summed loss.
        margins = self.class_margins(logits, y)
        log_losses = F.softplus(margins.clamp_min(_SOFTPLUS_THRESHOLD)).log()
        log_losses = torch.where(margins < _SOFTPLUS_THRESHOLD, margins, log_losses)
        has_hard_labels = (y == self.to_hard_labels(y)).all(1) & (y != IGNORED_LABEL).any(1)
        return torch.where(has_hard_labels, log_losses.logsumexp(1), self.loss(logits, y))

    def class_margins(self, logits: Tensor, y: Tensor) -> Tensor:
        margins = torch.where(y > 0.5, -logits, logits)
        return margins.masked_fill(y == IGNORED_LABEL, torch.finfo(logits.dtype).min)

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        positive = reference.sigmoid() * (F.logsigmoid(reference) - F.logsigmoid(logits))
        negative = (-reference).sigmoid() * (F.logsigmoid(-reference) - F.logsigmoid(-logits))
        return (positive + negative).sum(1)


def split_logits(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logit of class `y`, with size 1 in dimension 1, and `logits` with -inf at class `y`."""
    index = y.clamp_min(0).unsqueeze(1)
    return logits.gather(1, index), logits.scatter(1, index, -torch.inf)
