"""Dense labels: segmentation and token classification."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_adv.tasks.base import IGNORED_LABEL, Task
from lightning_adv.tasks.classification import Multiclass, split_logits
from lightning_adv.tasks.labels import create_shape_error, mark_ignored_labels, validate_class_indices


@dataclass(frozen=True)
class Dense(Task):
    """One class per pixel or token. Losses are means over the positions of an example that are not ignored.

    Logits have shape (batch_size, num_classes, *positions) and labels (batch_size, *positions). A binary mask is read
    as two classes with logits (0, z), whose cross-entropy is the binary cross-entropy of z. An untargeted attack
    succeeds when every position is misclassified.

    Args:
        position_ndim: The number of position dimensions: 1 for tokens, 2 for images.
    """

    position_ndim: int = 2

    name = "dense"

    def validate_labels(self, y: Tensor, logits: Tensor, ignore_index: int | None = None) -> Tensor:
        num_classes = logits.shape[1]
        if y.ndim == self.position_ndim + 2 and y.shape[1] in (1, num_classes):
            y = y[:, 0] if y.shape[1] == 1 else y.float().argmax(1)
        if y.ndim != self.position_ndim + 1:
            raise create_shape_error(y, logits)
        y = mark_ignored_labels(y, ignore_index)
        if num_classes == 2 and y.is_floating_point():
            y = y.round()
        return validate_class_indices(y, num_classes, None)

    def align_logits(self, logits: Tensor, y: Tensor) -> Tensor:
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        if logits.shape[2:] == y.shape[1:]:
            return logits
        if logits.ndim != 4 or not is_upsampled(y, logits):
            raise create_shape_error(y, logits)
        return F.interpolate(logits, y.shape[1:], mode="bilinear")

    def predict(self, logits: Tensor) -> Tensor:
        # On a CPU, `argmax` over an outer dimension is many times slower.
        return logits.max(1).indices

    def count_labels(self, y: Tensor) -> Tensor:
        return (y != IGNORED_LABEL).flatten(1).sum(1)

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return self.smoothed_loss(logits, y, 0.0)

    def smoothed_loss(self, logits: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        return self._average(F.cross_entropy(logits, y, reduction="none", label_smoothing=label_smoothing), y)

    def unsaturated_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        # The mean cross-entropy keeps growing on misclassified positions, which does not lower the accuracy.
        label_logit, other_logits = split_logits(logits, y)
        return self._mask_surrogate(other_logits.logsumexp(1) - label_logit[:, 0], logits, y)

    def margin(self, logits: Tensor, y: Tensor) -> Tensor:
        return self._mask_surrogate(_compute_position_margins(logits, y), logits, y)

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        return Multiclass().divergence(logits, reference).flatten(1).mean(1)

    def is_correct(self, logits: Tensor, y: Tensor) -> Tensor:
        return self._match_labels(logits, y).flatten(1).any(1) | (self.count_labels(y) == 0)

    def success_margin(self, logits: Tensor, y: Tensor, targeted: bool = False) -> Tensor:
        margins = _compute_position_margins(logits, y)
        if targeted:
            margins = -margins
        smallest = margins.masked_fill(y == IGNORED_LABEL, torch.inf).flatten(1).amin(1)
        return smallest.masked_fill(self.count_labels(y) == 0, -torch.inf)

    def error(self, logits: Tensor, y: Tensor) -> Tensor:
        return self._average((~self._match_labels(logits, y)).to(logits.dtype), y)

    def compute_statistics(self, logits: Tensor, y: Tensor) -> dict[str, Tensor]:
        def count_per_class(classes: Tensor, mask: Tensor) -> Tensor:
            counts = y.new_zeros(logits.shape[:2])
            return counts.scatter_add_(1, classes.clamp_min(0).flatten(1), mask.flatten(1).long())

        is_labeled = y != IGNORED_LABEL
        is_match = self._match_labels(logits, y)
        label_counts = count_per_class(y, is_labeled)
        intersection = count_per_class(y, is_match)
        return {
            "correct": intersection.sum(1),
            "count": label_counts.sum(1),
            "intersection": intersection,
            "union": label_counts + count_per_class(self.predict(logits), is_labeled & ~is_match),
        }

    def _match_labels(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return whether each position is classified correctly. It is not if a logit is NaN."""
        largest, predictions = logits.detach().max(1)
        return (predictions == y) & ~largest.isnan()

    def _average(self, values: Tensor, y: Tensor) -> Tensor:
        return values.masked_fill(y == IGNORED_LABEL, 0).flatten(1).sum(1) / self.count_labels(y).clamp_min(1)

    def _mask_surrogate(self, margins: Tensor, logits: Tensor, y: Tensor) -> Tensor:
        """Return the error rate, with the gradient of `margins` at the positions that are still correct."""
        is_match = self._match_labels(logits, y)
        surrogate = self._average(margins.masked_fill(~is_match, 0), y)
        # Less than one position's worth: it only breaks ties between equal error rates.
        progress = torch.atan(surrogate.detach()) / (4 * self.count_labels(y).clamp_min(1))
        return self._average((~is_match).to(logits.dtype), y) + progress + (surrogate - surrogate.detach())


def is_upsampled(y: Tensor, logits: Tensor) -> bool:
    """Return whether the height and width of `y` exceed those of `logits` by one stride, as with SegFormer."""
    stride = round(y.shape[-1] / logits.shape[-1])
    size_pairs = zip(y.shape[-2:], logits.shape[-2:], strict=True)
    return y.ndim >= 3 and stride > 1 and all(abs(full - stride * reduced) < stride for full, reduced in size_pairs)


def _compute_position_margins(logits: Tensor, y: Tensor) -> Tensor:
    label_logit, other_logits = split_logits(logits, y)
    return other_logits.max(1).values - label_logit[:, 0]
