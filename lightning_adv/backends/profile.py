"""Counting the work of a forward pass, from which the rules select a backend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)


@dataclass
class GraphProfile:
    """The work of one forward pass.

    Attributes:
        layer_count: The number of linear, convolutional, recurrent and attention layers called.
        convolution_count: The number of convolutions among them.
        weight_count: The number of weights in the linear and convolutional layers.
        multiply_adds: The multiply-adds per example.
        activation_count: The output elements of the linear and convolutional layers per example.
    """

    layer_count: int = 0
    convolution_count: int = 0
    weight_count: int = 0
    multiply_adds: float = 0
    activation_count: float = 0


def profile_forward(forward: Callable[[Tensor], Any], x: Tensor) -> GraphProfile:
    """Run `forward(x)` unchanged, and return its profile."""
    with _CountingMode(len(x)) as mode:
        forward(x.clone())
    return mode.profile


class _CountingMode(TorchFunctionMode):
    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.profile = GraphProfile()
        self._batch_size = batch_size

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if func is F.linear or func in _CONVOLUTIONS:
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            self._count_layer(output.numel() * weight.numel() / len(weight))
            self.profile.convolution_count += func is not F.linear
            self.profile.weight_count += weight.numel()
            self.profile.activation_count += output.numel() / self._batch_size
        elif func in (torch.lstm, torch.gru):
            # A packed sequence puts its batch sizes before the state, so the weights are the last list.
            weights = [value for value in args if isinstance(value, list)][-1]
            self._count_layer(args[0].shape[:-1].numel() * sum(weight.numel() for weight in weights))
        elif func is F.multi_head_attention_forward:
            self._count_layer(4 * args[0].numel() * args[0].shape[-1])
        return output

    def _count_layer(self, multiply_adds: float) -> None:
        self.profile.layer_count += 1
        self.profile.multiply_adds += multiply_adds / self._batch_size
