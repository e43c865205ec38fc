"""The input gradient of a convolution with few input channels, such as a network's first layer.

A CPU's kernels fill their vector lanes with channels, so the gradient at one or three leaves most lanes idle. Here a
block of adjacent pixels acts as the channels, which makes the gradient an ordinary convolution with many outputs.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_MAX_CHANNELS = 4
# A block holds at least this many values. A larger one multiplies more zeros than the additional lanes save.
_MIN_BLOCK_SIZE = 12


class _AxisPlan(NamedTuple):
    taps: Tensor
    """For each pixel of a block and each gradient that it reads, the kernel's entry. The kernel size means no entry."""
    stride: int
    padding: int
    crop: slice


def build_convolution_backward(weight: Tensor, shape: torch.Size, *settings: Any) -> Callable[[Tensor], Tensor] | None:
    """Return the map from the output gradient to that of an input of `shape`, or `None` if torch is as fast.

    `settings` are those of a `Geometry`.
    """
    if settings[2:] != ((1, 1), 1) or shape[1] > _MAX_CHANNELS or 1 in weight.shape[2:]:
        return None
    side = math.ceil(math.sqrt(_MIN_BLOCK_SIZE / shape[1]))
    vertical, horizontal = map(_plan_axis, shape[2:], weight.shape[2:], *settings[:2], (side, side), strict=True)
    kernel = F.pad(weight, (0, 1, 0, 1))[:, :, vertical.taps[:, None, :, None], horizontal.taps[None, :, None, :]]
    kernel = kernel.permute(2, 3, 1, 0, 4, 5).flatten(0, 2).contiguous(memory_format=torch.channels_last)

    def backward(gradient: Tensor) -> Tensor:
        blocks = F.conv2d(
            gradient, kernel, None, (vertical.stride, horizontal.stride), (vertical.padding, horizontal.padding)
        )
        rows = blocks.permute(0, 2, 3, 1).unflatten(3, (len(vertical.taps), -1)).transpose(2, 3)
        pixels = rows.reshape(len(rows), rows.shape[1] * len(vertical.taps), -1, shape[1])
        return pixels[:, vertical.crop, horizontal.crop].permute(0, 3, 1, 2)

    return backward


@lru_cache
def _plan_axis(length: int, size: int, stride: int, padding: int, min_block_length: int) -> _AxisPlan:
    steps = math.ceil(min_block_length / stride)
    before = (size - 1) // stride
    block = steps * stride
    outputs = (length + 2 * padding - size) // stride + 1
    taps = torch.arange(block, device="cpu")[:, None] - stride * torch.arange(-before, steps, device="cpu")
    # The smallest padding of the gradient with which whole blocks cover the input.
    margin = max(before - padding // stride, 0)
    while True:
        first = padding + stride * (margin - before)
        blocks = (outputs + 2 * margin - before) // steps
        if first + length <= blocks * block:
            return _AxisPlan(taps.where((taps >= 0) & (taps < size), size), steps, margin, slice(first, first + length))
        margin += 1
