"""Parsing and broadcasting of threat parameters that are one number or an array."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_adv.utils.validation import parse_number

Values = float | str | Sequence[Any] | Tensor


def parse_values(value: Any, name: str) -> Any:
    """Convert `value` to a float or, if it has dimensions, to a tensor that shares no memory with it."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        items = [torch.as_tensor(parse_values(item, name), dtype=torch.float64, device="cpu") for item in value]
        if len({item.shape for item in items}) != 1:
            raise ValueError(f"{name} must be a number or a non-empty rectangular array, not {value!r}.")
        return torch.stack(items)
    if not getattr(value, "ndim", 0):
        return parse_number(value, name)
    if isinstance(value, Tensor):
        return value.detach().clone()
    return torch.tensor(value.tolist(), dtype=torch.float64, device="cpu")


def is_all_true(condition: Any) -> bool:
    """Reduce a comparison of parsed values, which is a bool or a tensor."""
    return bool(condition.all()) if isinstance(condition, Tensor) else bool(condition)


def is_broadcastable(value: Tensor, shape: Sequence[int]) -> bool:
    """Return whether `value` can be expanded to `shape`."""
    sizes = zip(reversed(value.shape), reversed(shape), strict=False)
    return value.ndim <= len(shape) and all(size in (1, expected) for size, expected in sizes)


def convert_values(values: Any, x: Tensor) -> Tensor:
    """Return parsed `values` as a tensor with the dtype and device of `x`."""
    if not isinstance(values, Tensor):
        values = torch.tensor(values, dtype=x.dtype, device="cpu")
    # Cast before the transfer, since MPS has no float64.
    return values.to(x.dtype).to(x.device)


def broadcast_values(values: Any, x: Tensor, name: str) -> Tensor:
    """Return parsed `values` in a shape that broadcasts over one example of `x`. A vector runs along dimension 1."""
    tensor = convert_values(values, x)
    shaped = tensor.view(-1, *[1] * (x.ndim - 2)) if tensor.ndim == 1 else tensor
    if not is_broadcastable(shaped, (1, *x.shape[1:])):
        raise ValueError(
            f"{name} of shape {tuple(tensor.shape)} does not fit a batch of shape {tuple(x.shape)}. Pass one number, "
            "one per channel (dimension 1), or an array that broadcasts over one example."
        )
    return shaped
