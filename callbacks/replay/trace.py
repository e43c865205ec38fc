"""The dataflow graph of one step: the operations that depend on the batch or on parameters."""

from bisect import bisect
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_adv.utils import batches
from lightning_adv.utils.batches import Path

DROPOUT_NAMES = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"})
_SCALAR_TYPES = frozenset({type(None), int, float, bool, str, slice, torch.Size, torch.dtype})
_RESHAPE_NAMES = frozenset(
    {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"}
    | {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "as_subclass"}
)


class AutocastState(NamedTuple):
    """The arguments of `torch.autocast`."""

    device_type: str
    dtype: torch.dtype
    enabled: bool


@dataclass(eq=False, slots=True)
class Value:
    """A tensor in a trace. An in-place operation produces a new `Value` for the same tensor."""

    index: int
    tensor: Tensor
    """The tensor of the recorded run."""
    sources: frozenset[Path]
    """The batch entries that it depends on."""
    uses_parameters: bool = False

    @property
    def is_activation(self) -> bool:
        """Whether it depends on both the batch and parameters, as the output of any layer does."""
        return self.uses_parameters and bool(self.sources)

    @property
    def is_data(self) -> bool:
        """Whether it depends on the batch alone, as an augmented input or a mixed label does."""
        return not self.uses_parameters


@dataclass(eq=False, slots=True)
class Node:
    """A call of a torch function, or of a module that is replayed as a whole."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    """The arguments, with a `Value` for each traced tensor. Other tensors, such as random masks, are constants."""
    kwargs: dict[str, Any]
    inputs: list[Value]
    has_parameters: bool
    """Whether the call itself takes or owns parameters."""
    has_untraced_input: bool
    """Whether a constant has an autograd graph, and so comes from code that the recorder cannot see."""
    is_in_place: bool
    is_grad_enabled: bool
    autocast: AutocastState | None
    """Set if the step changed autocast around the call."""
    outputs: list[Value] = field(default_factory=list)

    @property
    def is_layer(self) -> bool:
        """Whether the call applies parameters to batch data, as opposed to weighting a scalar loss."""
        output = self.outputs[0]
        if not output.is_activation:
            return False
        if isinstance(self.function, nn.Module):
            return self.has_parameters
        return output.tensor.ndim > 0 and (self.has_parameters or any(not value.sources for value in self.inputs))

    @property
    def is_reshape(self) -> bool:
        """Whether the call returns its first input's values in the same order. Dropout counts: attacks disable it."""
        if self.name == "__getitem__" and self.inputs:
            source = self.inputs[0].tensor
            result = self.outputs[0].tensor
            return source.numel() == result.numel() and source.data_ptr() == result.data_ptr()
        return (self.name in _RESHAPE_NAMES or self.name in DROPOUT_NAMES) and len(self.inputs) == 1


@dataclass(eq=False)
class Trace:
    """The recorded operations of one step, in execution order.

    It has no reference cycle, so its tensors are freed without waiting for the garbage collector.
    """

    entries: dict[Path, Value] = field(default_factory=dict)
    """The tensors of the batch."""
    nodes: list[Node] = field(default_factory=list)
    losses: list[Value] = field(default_factory=list)
    """What the step returned or passed to `backward`, if it depends on the batch through the network."""
    is_skipped: bool = False
    """Whether the step produced no loss at all."""
    draws_random_numbers: bool = False
    """Whether the step drew random numbers outside its layers and dropout. Only known if that was requested."""
    exports_data: bool = False
    """Whether batch data left torch, as through `numpy()`."""
    reads_uint8_dtype: bool = False
    """Whether the step inspected the dtype of a uint8 tensor, and so might treat a float tensor differently."""

    @property
    def layers(self) -> list[Node]:
        """The nodes that apply parameters to batch data."""
        return [node for node in self.nodes if node.is_layer]

    def get_producer(self, value: Value) -> Node:
        """Return the node that computed `value`, which must not be a batch entry."""
        return self.nodes[bisect(self.nodes, value.index, key=lambda node: node.outputs[0].index) - 1]

    def release_graph(self) -> None:
        """Free the autograd graph of the recorded run, which holds the activations inside every layer."""
        for node in self.nodes:
            for value in node.outputs:
                value.tensor = value.tensor.detach().requires_grad_(value.tensor.requires_grad)

    def select_nodes(self, targets: Sequence[Value], given: Collection[Value] = ()) -> list[Node]:
        """Return the nodes that compute `targets` from the batch and from the values in `given`."""
        required = set(targets).difference(given)
        selected = []
        for node in reversed(self.nodes):
            if not required.isdisjoint(node.outputs) or (node.is_in_place and _writes_alias(node, required)):
                selected.append(node)
                required.difference_update(node.outputs)
                required.update(value for value in node.inputs if value not in given)
        return selected[::-1]

    def compute_signature(self, targets: Sequence[Value], with_grad_mode: bool = True) -> Hashable:
        """Return a key for the structure of the computation of `targets`, without constants, reshapes and casts."""
        labels: dict[Value, Hashable] = {value: path for path, value in self.entries.items()}
        signature: list[Hashable] = []
        for node in self.select_nodes(targets):
            if node.is_reshape:
                labels[node.outputs[0]] = labels[node.inputs[0]]
                continue
            operation = node.function if isinstance(node.function, nn.Module) else node.name
            signature.append(
                (operation, with_grad_mode and node.is_grad_enabled, *(labels[value] for value in node.inputs))
            )
            for position, value in enumerate(node.outputs):
                labels[value] = len(signature), position
        return *signature, *(labels[target] for target in targets)

    def find_network_inputs(self, targets: Sequence[Value]) -> list[Value]:
        """Return the preprocessed batch data that the first layers or dropout receive, on the way to `targets`."""
        inputs: list[Value] = []
        after_dropout: set[Value] = set()
        for node in self.select_nodes(targets):
            if node.is_layer or node.name in DROPOUT_NAMES:
                inputs += [value for value in node.inputs if value.is_data and value not in after_dropout]
            if node.name in DROPOUT_NAMES or not after_dropout.isdisjoint(node.inputs):
                after_dropout.update(node.outputs)
        return inputs


def map_leaves[Leaf](container: Any, leaf_type: type[Leaf], function: Callable[[Leaf], Any]) -> Any:
    """Return a copy of a nested container with `function` applied to each item of `leaf_type`."""
    if isinstance(container, leaf_type):
        return function(container)
    cls = type(container)
    if cls is tuple or cls is list:
        return cls([map_leaves(item, leaf_type, function) for item in container])
    if cls is dict:
        return {key: map_leaves(item, leaf_type, function) for key, item in container.items()}
    if cls not in _SCALAR_TYPES and cls is not Value:
        for key, item in batches.get_entries(container).items():
            if (mapped := map_leaves(item, leaf_type, function)) is not item:
                container = batches.replace_entry(container, (key,), mapped)
    return container


def iterate_tensors(container: Any) -> Iterator[Tensor]:
    """Yield the tensors of a nested container."""
    if isinstance(container, Tensor):
        yield container
    elif type(container) not in _SCALAR_TYPES:
        is_sequence = type(container) in (tuple, list)
        for item in container if is_sequence else batches.get_entries(container).values():
            yield from iterate_tensors(item)


def find_tensors(container: Any, prefix: Path = ()) -> dict[Path, Tensor]:
    """Return the tensors of a nested container by path."""
    if isinstance(container, Tensor):
        return {prefix: container}
    tensors: dict[Path, Tensor] = {}
    for key, item in batches.get_entries(container).items():
        tensors |= find_tensors(item, (*prefix, key))
    return tensors


def _writes_alias(node: Node, required: set[Value]) -> bool:
    """Return whether an in-place `node` changes memory that a later node reads through another view."""
    address = node.outputs[0].tensor.untyped_storage().data_ptr()
    return any(value.tensor.untyped_storage().data_ptr() == address for value in required)
