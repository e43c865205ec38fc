"""Channels-last tensors with any number of spatial dimensions. Mixed layouts make an operation several times slower."""

import torch
from torch import Tensor


def is_channels_last(tensor: Tensor) -> bool:
    """Return whether `tensor` has a spatial dimension, and its channels are adjacent in memory."""
    if tensor.ndim == 4:  # The common case, without the cost of a view.
        return tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor.ndim > 2 and tensor.movedim(1, -1).is_contiguous()


def to_channels_last(tensor: Tensor) -> Tensor:
    """Return `tensor` in the channels-last layout."""
    return tensor if is_channels_last(tensor) else tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def convert_input(input: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `input` in `dtype` and channels-last. Its gradient is converted back to the original layout."""
    cast = input.to(dtype)  # On a CPU, a single copy that changes both dtype and layout is slower.
    result = to_channels_last(cast)
    if result is not cast and result.requires_grad:
        result.register_hook(Tensor.contiguous)
    return result


def match_gradient_layout(output: Tensor) -> Tensor:
    """Return `output`, whose gradient will be in its layout. The gradient of a flatten arrives channels-first."""
    if output.requires_grad and is_channels_last(output):
        output.register_hook(to_channels_last)
    return output
