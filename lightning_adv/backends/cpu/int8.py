"""Backward passes in 8-bit integers, which a CPU with native bfloat16 multiplies twice as fast as bfloat16.

Only gradients are quantized. Their error rotates the ascent direction slightly, which reduces the loss gained only to
second order. In a forward pass it would flip ReLUs, and the attack would maximize a different function.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_adv.backends.cpu import onednn
from lightning_adv.backends.cpu.onednn import Geometry

Backward = Callable[[Tensor], Tensor]

# Quantization saves time only if each value takes part in at least this many multiplications.
_MIN_WIDTH = 512
_MAX_LEVEL = 126


def build_linear_backward(weight: Tensor) -> Backward | None:
    """Return the map from a linear layer's output gradient to its input gradient, or `None` for a narrow layer."""
    if min(weight.shape) < _MIN_WIDTH:
        return None
    # Each output's scale is applied to its gradient, so that the weights need not be transposed.
    quantized = torch.empty_like(weight, dtype=torch.int8)
    scales = weight.new_empty(len(weight))
    for start in range(0, len(weight), _MIN_WIDTH):  # In blocks, so that no second copy of the weights is held.
        rows = slice(start, start + _MIN_WIDTH)
        multipliers = _compute_multipliers(weight[rows])
        quantized[rows] = (weight[rows] * multipliers).round_()
        scales[rows] = multipliers.flatten().reciprocal()

    def backward(gradient: Tensor) -> Tensor:
        rows = gradient.reshape(-1, len(weight)) * scales
        multipliers = _compute_multipliers(rows)
        product = torch._int_mm(rows.mul_(multipliers).round_().to(torch.int8), quantized)
        return product.to(gradient.dtype).div_(multipliers).view(*gradient.shape[:-1], -1)

    return backward


def build_convolution(weight: Tensor, geometry: Geometry, shape: torch.Size) -> Backward | None:
    """Return a convolution of channels-last gradients of `shape`, or `None` for a narrow or unsupported one."""
    is_supported = weight.ndim == 4 and geometry.groups == 1 and geometry.dilation == (1, 1)
    if not is_supported or min(weight.shape[:2]) * weight[0, 0].numel() < _MIN_WIDTH:
        return None
    multipliers = _compute_multipliers(weight)
    quantized = (weight * multipliers).round_().to(torch.int8)
    scales = multipliers.flatten().float().reciprocal()
    product = onednn.build_int8_convolution(quantized, scales, geometry, shape, weight.dtype)

    def backward(gradient: Tensor) -> Tensor:
        multipliers = _compute_multipliers(gradient)
        return product((gradient * multipliers).round_().to(torch.int8)).div_(multipliers)

    return backward


def _compute_multipliers(values: Tensor) -> Tensor:
    """Return each row's factor to the int8 range. Gradients of different examples differ by orders of magnitude."""
    rows = values.permute(0, 2, 3, 1) if values.ndim == 4 else values
    # Without its sign bit, a bfloat16 value has the same order as the integer with the same bits.
    largest = (rows.view(torch.int16) & 0x7FFF).amax(tuple(range(1, rows.ndim)), keepdim=True).view(values.dtype)
    return _MAX_LEVEL / largest.clamp_min(1e-30)
