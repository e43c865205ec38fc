"""Certified accuracy as a torchmetrics metric."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_adv.certificates.smoothing_report import Certificate, validate_decided_radius
from lightning_adv.metrics.base import prevent_state_sharing
from lightning_adv.tasks import Multiclass
from lightning_adv.utils.validation import validate_non_negative


class CertifiedAccuracy(Metric):
    """The fraction of examples that are certified for their label with a radius above `radius`.

    Args:
        radius: One radius, or several for a curve.

    Examples:
        >>> radii = torch.tensor([0.9, 0.3, 0.9, 0.0])
        >>> certificate = Certificate(torch.tensor([0, 1, 1, -1]), radii, classes=2, decided=None)
        >>> CertifiedAccuracy([0.25, 0.5])(certificate, torch.tensor([0, 1, 0, 1]))
        tensor([0.5000, 0.2500])
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    certified: Tensor
    count: Tensor

    def __init__(self, radius: float | Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        shape = np.shape(radius)
        radii: Any = radius if shape else [radius]
        self.radii = [validate_non_negative(value, "radius") for value in radii]
        self.add_state("certified", torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")
        prevent_state_sharing(self, *self.radii)

    def update(self, certificate: Certificate, target: Tensor) -> None:
        """Add the result of `SmoothedClassifier.certify` for one batch, and its labels."""
        task = Multiclass()
        radius = certificate.radius
        labels = task.to_hard_labels(task.validate_labels(target, radius[:, None].expand(-1, certificate.classes)))
        correct = certificate.prediction == labels
        counts = [
            (correct & (radius > validate_decided_radius(value, certificate.decided))).sum() for value in self.radii
        ]
        self.certified += torch.stack(counts).view_as(self.certified)
        self.count += (labels >= 0).sum()

    def compute(self) -> Tensor:
        """Return the certified accuracy in the shape of `radius`, or NaN before the first example."""
        return self.certified / self.count
