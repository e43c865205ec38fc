"""A CPU convolution with prepacked weights, and the fastest kernel for its input gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_adv.backends.cpu import int8, narrow, onednn
from lightning_adv.backends.cpu.onednn import Geometry
from lightning_adv.backends.layout import to_channels_last

# Over groups of fewer channels than this, a strided gradient in bfloat16 takes up to 300 times as long as in float32.
_MIN_GROUP_CHANNELS = 4


def parse_geometry(
    weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Geometry | None:
    """Normalize the settings of a convolution. Returns `None` if the padding of a dimension is asymmetric."""
    sizes = weight.shape[2:]

    def expand_setting(value: Any) -> tuple[int, ...]:
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        return values * len(sizes) if len(values) == 1 else values

    if padding == "same":
        spans = [step * (size - 1) for step, size in zip(expand_setting(dilation), sizes, strict=True)]
        if any(span % 2 for span in spans):
            return None
        padding = [span // 2 for span in spans]
    return Geometry(
        expand_setting(stride), expand_setting(0 if padding == "valid" else padding), expand_setting(dilation), groups
    )


def is_channels_last_safe(geometry: Geometry, kernel: torch.Size, input_sizes: torch.Size) -> bool:
    """Return whether the sizes avoid those on which oneDNN's channels-last kernels crash or compute wrong values.

    Those are padding wider than the kernel, a strided output of one column, and a volume of one slice.
    """
    spans = [step * (size - 1) for step, size in zip(geometry.dilation, kernel, strict=True)]
    axes = zip(input_sizes, geometry.padding, spans, geometry.stride, strict=True)
    outputs = [(length + 2 * pad - span - 1) // stride + 1 for length, pad, span, stride in axes]
    has_wide_padding = any(pad > span for pad, span in zip(geometry.padding, spans, strict=True))
    has_one_column = geometry.stride[-1] > 1 and outputs[-1] == 1 < max(outputs)
    return not (has_wide_padding or has_one_column or (len(input_sizes) == 3 and 1 in (input_sizes[0], outputs[0])))


class PackedConvolution:
    """A convolution of inputs of `shape`, with any batch size. A 1-D input runs as a channels-last image of one row."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, geometry: Geometry, shape: torch.Size, int8_gradients: bool
    ) -> None:
        self._is_1d = weight.ndim == 3
        self._int8_gradients = int8_gradients
        if self._is_1d:
            weight = weight.unsqueeze(2)
            shape = torch.Size((*shape[:2], 1, shape[2]))
            geometry = Geometry((1, *geometry.stride), (0, *geometry.padding), (1, *geometry.dilation), geometry.groups)
        self._weight = weight
        self._geometry = geometry
        self._shape = shape
        self._forward = onednn.build_convolution(weight, bias, geometry, shape)
        self._backward: int8.Backward | None = None

    def forward(self, input: Tensor) -> Tensor:
        """Return the output."""
        return self._apply_as_2d(self._forward, input)

    def backward(self, gradient: Tensor) -> Tensor:
        """Return the input gradient, given the output gradient."""
        return self._apply_as_2d(self._run_backward, to_channels_last(gradient))

    def _apply_as_2d(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        return function(values.unsqueeze(2)).squeeze(2) if self._is_1d else function(values)

    def _run_backward(self, gradient: Tensor) -> Tensor:
        # Built on first use, because some attacks need no gradients.
        self._backward = (
            self._backward
            or narrow.build_convolution_backward(self._weight, self._shape, *self._geometry)
            or _build_transposed_backward(self._weight, self._geometry, gradient.shape, self._int8_gradients)
            or _build_strided_backward(self._weight, self._geometry, self._shape)
        )
        return self._backward(gradient)


def _build_transposed_backward(
    weight: Tensor, geometry: Geometry, shape: torch.Size, int8_gradients: bool
) -> int8.Backward | None:
    """At stride 1 the input gradient is a convolution, with the kernel flipped and its channel dimensions swapped."""
    axes = zip(weight.shape[2:], geometry.dilation, geometry.padding, strict=True)
    geometry = geometry._replace(padding=tuple(step * (size - 1) - pad for size, step, pad in axes))
    if max(geometry.stride) > 1:
        return None
    swapped = weight.unflatten(0, (geometry.groups, -1)).transpose(1, 2).flatten(0, 1)
    kernel = swapped.flip(tuple(range(2, weight.ndim)))
    quantized = int8.build_convolution(kernel, geometry, shape) if int8_gradients else None
    return quantized or onednn.build_convolution(kernel, None, geometry, shape)


def _build_strided_backward(weight: Tensor, geometry: Geometry, shape: torch.Size) -> int8.Backward:
    """torch's own kernel, which uses only the shape and layout of the input."""
    has_narrow_groups = geometry.groups > 1 and weight.shape[1] < _MIN_GROUP_CHANNELS
    kernel = to_channels_last(weight.float() if has_narrow_groups else weight)
    settings = None, *geometry[:3], False, [0] * len(shape[2:]), geometry.groups, [True, False, False]

    def backward(gradient: Tensor) -> Tensor:
        input = kernel.new_empty(len(gradient), *shape[2:], shape[1]).movedim(-1, 1)
        return torch.ops.aten.convolution_backward(gradient.to(kernel), input, kernel, *settings)[0].to(gradient)

    return backward
