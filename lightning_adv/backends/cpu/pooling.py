"""Faster pooling kernels. torch's bfloat16 max-pool on a CPU spends most of its time computing indices."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MEANS = torch.mean, Tensor.mean
ADAPTIVE_POOLS = F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d


def is_global_mean(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Return whether this call of a mean or an adaptive pool reduces each channel to one value."""
    setting = args[0] if args else kwargs.get("dim" if func in MEANS else "output_size")
    values = setting if isinstance(setting, tuple | list) else (setting,)
    if not all(isinstance(value, int) for value in values):
        return False
    if func in MEANS:
        return {axis % input.ndim for axis in values} == set(range(2, input.ndim))
    return set(values) == {1} and input.ndim == ADAPTIVE_POOLS.index(func) + 3


def compute_global_mean_gradient(gradient: Tensor, shape: torch.Size) -> Tensor:
    """Return the input gradient as a view. torch's is channels-first, which is slow to add to a channels-last one."""
    return (gradient / shape[2:].numel()).reshape(*shape[:2], *[1] * len(shape[2:])).expand(shape)


def prefers_max_pool_2x2(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **_flags: bool
) -> bool:
    """Return whether `max_pool_2x2` computes this call of `F.max_pool2d`, and does so faster."""
    if not (input.is_cpu and input.dtype == torch.bfloat16 and input.is_contiguous(memory_format=torch.channels_last)):
        return False
    is_2x2 = kernel_size in (2, (2, 2)) and stride in (None, 2, (2, 2))
    is_dense = padding in (0, (0, 0)) and dilation in (1, (1, 1))
    return is_2x2 and is_dense and input.shape[2] % 2 == input.shape[3] % 2 == 0


def max_pool_2x2(input: Tensor) -> Tensor:
    """Return the maximum of each 2 x 2 block. Among equal values, one receives the gradient."""
    return _PairMaximum.apply(_PairMaximum.apply(input.permute(0, 2, 3, 1), 1), 2).permute(0, 3, 1, 2)


class _PairMaximum(torch.autograd.Function):
    """The maximum of each pair of adjacent elements along a dimension."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, axis: int) -> Tensor:
        first, second = input.unflatten(axis, (-1, 2)).unbind(axis + 1)
        if ctx.needs_input_grad[0]:
            ctx.axis = axis
            ctx.save_for_backward(second - first)
        return torch.maximum(first, second)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (gradient,) = gradients
        (difference,) = ctx.saved_tensors
        axis = ctx.axis
        pairs = gradient.new_empty(*gradient.shape[: axis + 1], 2, *gradient.shape[axis + 1 :])
        first, second = pairs.unbind(axis + 1)
        # A ReLU's backward pass selects by sign with vector instructions, and `where` does not.
        torch.ops.aten.threshold_backward.grad_input(gradient, difference, 0, grad_input=second)
        torch.sub(gradient, second, out=first)
        return pairs.flatten(axis, axis + 1), None
