"""The interface of a backend, and the settings that select one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.maximization.base import Score
from lightning_adv.tasks.objectives import Loss
from lightning_adv.threats import NormBallRegion

Precision = Literal["auto", "full"]
"""`"auto"` lets an attack's passes use reduced precision. `"full"` keeps the model's own precision."""

BackendName = Literal["auto", "eager", "compile"]
"""`"auto"` selects a backend by rule, `"eager"` calls the model unchanged, and `"compile"` uses `torch.compile`."""

CompiledStep = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | Score, Tensor] | None]
"""Maps `(point, step_size)` to the logits and the loss at `point`, and the next iterate of projected ascent.

It returns `None` if the step turns out not to compile.
"""


class BackendWarning(UserWarning):
    """A backend has failed or does not support the model, and the attack continues with a slower one."""


class BackendRejectedError(Exception):
    """A backend would weaken the attack on this model."""


class BackendConfig(NamedTuple):
    """Identifies a backend.

    Attributes:
        kind: How the model is executed.
        dtype: The dtype of matrix products and convolutions, or `None` for the model's own.
        int8_gradients: Whether the backward passes of wide layers use 8-bit integers.
    """

    kind: Literal["eager", "fusion", "compile"]
    dtype: torch.dtype | None = None
    int8_gradients: bool = False

    def __str__(self) -> str:
        if self.dtype is None:
            return self.kind
        return f"{self.kind}-{str(self.dtype).removeprefix('torch.')}" + ("-int8" if self.int8_gradients else "")


class Backend(ABC):
    """Executes one model's passes during attacks. It holds no reference to the model between attacks."""

    def __init__(self, config: BackendConfig) -> None:
        self.config = config

    def prepare(self, bound: BoundBatch) -> AbstractContextManager[Any]:
        """Return the context of one attack on `bound`. The model's weights must not change inside it."""
        return nullcontext()

    @abstractmethod
    def compute_logits(self, bound: BoundBatch, point: Tensor) -> Tensor:
        """Return the logits at `point`, differentiable with respect to `point`. The model may modify `point`."""

    def compile_step(
        self, bound: BoundBatch, loss: Loss, reference: Any, region: NormBallRegion
    ) -> CompiledStep | None:
        """Return one step of projected ascent on `loss(logits, reference)`, or `None` if the backend has none."""
        return None


def validate_precision(precision: Precision) -> Precision:
    """Return `precision`, or raise a `ValueError` if it is unknown."""
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be one of {get_args(Precision)}, not {precision!r}.")
    return precision


def validate_backend_name(backend: BackendName) -> BackendName:
    """Return `backend`, or raise a `ValueError` if it is unknown."""
    if backend not in get_args(BackendName):
        raise ValueError(f"backend must be one of {get_args(BackendName)}, not {backend!r}.")
    return backend
