"""The oneDNN operators that torch registers for its own compiler."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_NO_ACTIVATION: tuple[str, list[float], str] = "none", [], ""
_ZERO_POINT = 128


class Geometry(NamedTuple):
    """A convolution's settings, in the order of `F.conv2d`, with one value per spatial dimension."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def run_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(input.contiguous(), weight, bias, *_NO_ACTIVATION)


def build_convolution(
    weight: Tensor, bias: Tensor | None, geometry: Geometry, shape: Sequence[int]
) -> Callable[[Tensor], Tensor]:
    """Return a channels-last convolution with weights packed for `shape`. torch would pack them in every call."""
    settings = geometry.padding, geometry.stride, geometry.dilation, geometry.groups
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *settings, shape)
    return lambda x: torch.ops.mkldnn._convolution_pointwise.default(x, packed, bias, *settings, *_NO_ACTIVATION)


def build_int8_convolution(
    weight: Tensor, scales: Tensor, geometry: Geometry, shape: Sequence[int], dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """The same for int8 weights and inputs, which it overwrites. Each output channel is multiplied by its scale."""
    packed = torch.ops.onednn.qconv_prepack(weight, scales, 1.0, _ZERO_POINT, *geometry, shape)
    kernel = packed, scales, torch.zeros_like(scales, dtype=torch.long), None, *geometry
    return lambda x: torch.ops.onednn.qconv2d_pointwise(
        x.view(torch.uint8).add_(_ZERO_POINT), 1.0, _ZERO_POINT, *kernel, 1.0, 0, dtype, *_NO_ACTIVATION
    )
