"""Loss scaling for input gradients in float16. The Trainer's gradient scaler covers only the user's step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch

_HALF_DTYPES = frozenset({torch.float16, torch.bfloat16})
# A float16 gradient whose largest element has this magnitude still represents elements 16,000 times smaller.
_MIN_PEAK = 2**-10

_declared_dtypes: ContextVar[frozenset[torch.dtype]] = ContextVar("declared_dtypes", default=frozenset())


@contextmanager
def declare_input_casts(dtypes: Iterable[torch.dtype]) -> Iterator[None]:
    """Declare that, inside the block, the model casts its input to `dtypes`, as under FSDP's mixed precision."""
    token = _declared_dtypes.set(frozenset(dtypes))
    try:
        yield
    finally:
        _declared_dtypes.reset(token)


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype of the enclosing autocast block on `device`, or `None` outside one."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def get_half_dtypes(x: Tensor) -> frozenset[torch.dtype]:
    """Return the 16-bit dtypes in which a pass on `x` computes."""
    return _HALF_DTYPES & {x.dtype, *_declared_dtypes.get(), get_autocast_dtype(x.device)}


def needs_loss_scaling(bound: BoundBatch) -> bool:
    """Return whether passes on `bound` compute in float16."""
    return bound.input_dtype == torch.float16 or torch.float16 in get_half_dtypes(bound.x)


def get_row_scales(gradient: Tensor) -> Tensor:
    """Return each example's largest absolute element, capped at 1, in a shape that broadcasts over `gradient`."""
    return gradient.abs().amax(tuple(range(1, gradient.ndim)), keepdim=True).clamp(2**-100, 1)


def forward_with_loss_scaling(forward: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    """Return `forward(point)`, such that each example's gradient passes through the model at a magnitude of about 1.

    Examples must be independent, and only the gradient at `point` is unscaled. If `point` is in float16, a gradient
    that would underflow keeps its direction and is returned with a larger magnitude.
    """
    scales = torch.ones(len(point), dtype=torch.float32, device=point.device)

    def scale(gradient: Tensor) -> Tensor:
        row_scales = get_row_scales(gradient)
        scales.copy_(row_scales.flatten())
        return gradient / row_scales

    def unscale(gradient: Tensor) -> Tensor:
        factors = scales
        if gradient.dtype == torch.float16:
            peaks = gradient.reshape(len(gradient), -1).nan_to_num().abs().amax(1).float()
            factors = scales.maximum((_MIN_PEAK / peaks).clamp_max(1))
        return (gradient * factors.view(-1, *[1] * (gradient.ndim - 1))).to(gradient.dtype)

    point.register_hook(unscale)
    logits = forward(point)
    if logits.requires_grad:
        logits.register_hook(scale)
    return logits
