"""The backend that calls the model unchanged."""

from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.backends.base import Backend, BackendConfig


class EagerBackend(Backend):
    """Calls the model in its own precision. A model that the user has compiled stays compiled."""

    def compute_logits(self, bound: BoundBatch, point: Tensor) -> Tensor:
        return bound.logits(point)


EAGER = EagerBackend(BackendConfig("eager"))
