"""A traced model as layers of ReLUs over sparse matrices, in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from lightning_adv.certificates.tracing import Node, UnsupportedModel
from lightning_adv.utils.torch_compat import tree_map

Array = NDArray[np.float64]

MAX_LAYER_VALUES = 16_384
MAX_UNITS = 32_768
_PROBE_VALUES = 1 << 19


@dataclass(frozen=True)
class Affine:
    """The values `matrix @ variables + offset`. The matrix has no columns for variables that are created later."""

    matrix: sparse.csr_array
    offset: Array

    @classmethod
    def from_variables(cls, count: int, first: int = 0) -> Affine:
        """Return the `count` variables from index `first` on."""
        return cls(sparse.eye_array(count, first + count, k=first, format="csr"), np.zeros(count))

    @classmethod
    def stack(cls, parts: list[Affine]) -> Affine:
        """Return the concatenated values of `parts`."""
        width = max(part.width for part in parts)
        matrix = sparse.vstack([part.pad_matrix(width) for part in parts], format="csr")
        return cls(matrix, np.concatenate([part.offset for part in parts]))

    @property
    def width(self) -> int:
        """The number of variables that it may read."""
        return self.matrix.shape[1]

    @cached_property
    def absolute_matrix(self) -> sparse.csr_array:
        """The element-wise absolute value of the matrix."""
        matrix = self.matrix.copy()  # abs() would first sort each row.
        np.abs(matrix.data, out=matrix.data)
        return matrix

    def pad_matrix(self, width: int) -> sparse.csr_array:
        """Return the matrix with empty columns up to `width`."""
        if width == self.width:
            return self.matrix
        return sparse.csr_array((self.matrix.data, self.matrix.indices, self.matrix.indptr), shape=(len(self), width))

    def compose(self, inner: Affine) -> Affine:
        """Return this map applied to the values of `inner`."""
        matrix = self.pad_matrix(len(inner))
        return Affine(matrix @ inner.matrix, matrix @ inner.offset + self.offset)

    def __call__(self, variables: Array) -> Array:
        return (self.matrix @ variables[..., : self.width].T).T + self.offset

    def __len__(self) -> int:
        return len(self.offset)

    def __getitem__(self, rows: Any) -> Affine:
        return Affine(self.matrix[rows], self.offset[rows])

    def __add__(self, other: Affine | Array | float) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.matrix, self.offset + other)
        width = max(self.width, other.width)
        return Affine(self.pad_matrix(width) + other.pad_matrix(width), self.offset + other.offset)

    def __mul__(self, factors: Array | float) -> Affine:
        matrix = self.matrix.copy()
        matrix.data *= np.repeat(np.broadcast_to(factors, len(self)), np.diff(matrix.indptr))
        return Affine(matrix, self.offset * factors)

    def __sub__(self, other: Affine | Array | float) -> Affine:
        return self + other * -1.0


class Network:
    """A ReLU network whose variables are the inputs and then each layer's outputs. A layer may read earlier ones."""

    def __init__(self, nodes: list[Node]) -> None:
        _validate_size(nodes)
        self.layers: list[Affine] = []
        self._variable_count = nodes[0].shape.numel()
        values = {nodes[0]: Affine.from_variables(self._variable_count)}
        for node in nodes[1:]:
            values[node] = self._convert_node(node, [values[source] for source in node.sources])
        self.logits = values[nodes[-1]]

    def __call__(self, inputs: Array) -> Array:
        """Return the logits for flattened inputs. Shape: (batch_size, num_classes)."""
        for layer in self.layers:
            inputs = np.hstack([inputs, np.maximum(layer(inputs), 0)])
        return self.logits(inputs)

    def _convert_node(self, node: Node, sources: list[Affine]) -> Affine:
        if node.kind in ("reshape", "output_activation"):
            return sources[0]
        if node.kind == "piecewise_linear":
            return self._add_piecewise_linear(node, sources[0])
        response = _probe_operation(node)
        if node.kind == "maximum":  # The response to a unit vector is nonzero in the windows that contain it.
            return self._add_maximum(response.matrix, sources[0])
        return response.compose(Affine.stack(sources))

    def _add_relu(self, value: Affine) -> Affine:
        self.layers.append(value)
        self._variable_count += len(value)
        return Affine.from_variables(len(value), self._variable_count - len(value))

    def _add_piecewise_linear(self, node: Node, value: Affine) -> Affine:
        assert node.arguments is not None
        parameters = node.arguments[0][1:]
        if any(isinstance(parameter, Tensor) for parameter in parameters):
            raise UnsupportedModel(f"Cannot verify {node.name} with tensors as its limits. Pass numbers.")
        if node.name in ("leaky_relu", "abs"):
            slope = -1.0 if node.name == "abs" else next(iter(parameters), 0.01)
            return value * slope + self._add_relu(value) * (1 - slope)
        # ATen omits trailing arguments that have their default values.
        defaults = {"relu": (0.0, None), "hardtanh": (-1.0, 1.0)}.get(node.name, (None, None))
        low, high = (None, *parameters) if node.name == "clamp_max" else (*parameters, *defaults[len(parameters) :])
        if low not in (None, -np.inf):
            value = self._add_relu(value - low) + low
        return value if high in (None, np.inf) else value - self._add_relu(value - high)

    def _add_maximum(self, windows: sparse.csr_array, value: Affine) -> Affine:
        starts = windows.indptr[:-1, None]
        ends = windows.indptr[1:, None]
        # A window that is truncated at the border repeats its last element.
        indices_by_window = windows.indices[np.minimum(starts + np.arange((ends - starts).max()), ends - 1)]
        operands = [value[column] for column in indices_by_window.T]
        count = len(indices_by_window)
        while (half := len(operands) // 2) > 0:
            first = Affine.stack(operands[:half])
            second = Affine.stack(operands[half : 2 * half])
            maxima = first + self._add_relu(second - first)
            operands = [maxima[k * count : (k + 1) * count] for k in range(half)] + operands[2 * half :]
        return operands[0]


def _validate_size(nodes: list[Node]) -> None:
    max_layer_size = max(node.shape.numel() for node in nodes)
    units = sum(node.sources[0].shape.numel() for node in nodes if node.kind in ("piecewise_linear", "maximum"))
    if max_layer_size > MAX_LAYER_VALUES or units > MAX_UNITS:
        raise UnsupportedModel(
            f"The network is too large to verify exactly: its widest layer has {max_layer_size:,} values (the limit is "
            f"{MAX_LAYER_VALUES:,}), and {units:,} go into ReLUs and max-pools (the limit is {MAX_UNITS:,}). "
            "Use certify(), which has no such limit."
        )


def _probe_operation(node: Node) -> Affine:
    """Build the map from the outputs at zero and at each unit vector, without reimplementing strides and padding."""
    size = sum(source.shape.numel() for source in node.sources)
    function = torch.vmap(_create_flat_function(node))
    offset = function(torch.zeros(1, size, dtype=torch.float64))
    columns = []
    step = max(_PROBE_VALUES // max(size, offset.numel()), 1)
    for start in range(0, size, step):
        units = torch.zeros(min(step, size - start), size, dtype=torch.float64)
        units.diagonal(start).fill_(1)
        columns.append(sparse.csr_array((function(units) - offset).numpy()))
    return Affine(sparse.vstack(columns).T.tocsr(), offset[0].numpy())


def _create_flat_function(node: Node) -> Callable[[Tensor], Tensor]:
    sizes = [source.shape.numel() for source in node.sources]

    def function(values: Tensor) -> Tensor:
        parts = iter(values.split(sizes))
        args, kwargs = tree_map(
            lambda leaf: next(parts).reshape(leaf.shape) if isinstance(leaf, Node) else leaf, node.arguments
        )
        # The replay is on the CPU, whichever device the model was traced on.
        result = (torch.native_batch_norm if node.name.endswith("batch_norm") else node.function)(*args, **kwargs)
        return (result[0] if isinstance(result, tuple) else result).flatten()

    return function
