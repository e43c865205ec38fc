"""Predictions on many inputs, faster than eager execution and with the same result."""

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.backends import hardware, rules
from lightning_adv.backends.base import BackendConfig, Precision
from lightning_adv.backends.eager import EAGER
from lightning_adv.backends.fusion import FusionBackend
from lightning_adv.backends.loss_scaling import get_autocast_dtype
from lightning_adv.backends.profile import profile_forward
from lightning_adv.backends.selection import BackendState, Failure, report_failures
from lightning_adv.backends.validation import measure_logit_error

# As fractions of the largest logit: the error that fusion may have, and the margin from which it decides alone.
_MAX_LOGIT_ERROR = 1e-5
_MIN_MARGIN = 1e-3


class Predictor:
    """Computes logits whose predicted class is the model's own. Use it in `preserve_model_state`, on fixed weights.

    No pass runs in a lower precision than the model's. Fusion in float32 only reorders sums, and an example whose two
    largest logits are close is evaluated again eagerly.

    Args:
        precision: `"full"` calls the model unchanged.
        batch_size: The usual number of examples in a call, which decides whether fusion saves time.
    """

    def __init__(self, precision: Precision, batch_size: int) -> None:
        self._batch_size = batch_size
        self._is_selected = precision == "full"
        self._backend: FusionBackend | None = None
        self._tolerance = 0.0

    def compute_logits(self, bound: BoundBatch, point: Tensor) -> Tensor:
        """Return the logits at `point`, which the model may modify. Shape: (batch_size, class_count)."""
        if not self._is_selected:
            self._is_selected = True
            self._select_backend(bound, point)
        if self._backend is None:
            return bound.logits(point)
        logits = self._backend.compute_logits(bound, point)
        margins = -bound.head.margin(logits, bound.head.predict(logits))
        borderline = (~(margins > self._tolerance)).nonzero()[:, 0]
        if len(borderline):
            logits[borderline] = bound[borderline].logits(point[borderline])
        return logits

    def _select_backend(self, bound: BoundBatch, point: Tensor) -> None:
        if rules.find_eager_reason(bound) or get_autocast_dtype(point.device) is not None:
            return
        hardware.retain_freed_memory()
        profile = profile_forward(bound[:2].logits, point[:2])
        workload = rules.Workload(profile, self._batch_size, pass_count=1, with_gradient=False)
        if rules.find_fusion_objection(workload) or rules.find_float32_objection(profile, point.device):
            return
        largest_logit = bound.logits(point.clone()).abs().max().item()
        backend = FusionBackend(BackendConfig("fusion", torch.float32))
        try:
            backend.compute_logits(bound[:2], point[:2])  # The first pass finds the pairs that later ones fuse.
            error = measure_logit_error(backend, bound, point)
        except Exception as exception:  # The model has just run eagerly, so the backend is the cause.
            report_failures([Failure.from_exception(BackendState(backend), exception)], EAGER.config)
            return
        if error <= _MAX_LOGIT_ERROR * largest_logit < torch.inf:
            self._backend = backend
            self._tolerance = _MIN_MARGIN * largest_logit
