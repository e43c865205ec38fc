"""Replaying a trace on another batch, with a gradient to the input."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_adv.callbacks.replay.trace import DROPOUT_NAMES, Node, Trace, Value, iterate_tensors, map_leaves
from lightning_adv.utils import batches

_DETACH_NAMES = frozenset({"detach", "detach_", "data"})
_ROUNDING_NAMES = frozenset({"round", "floor", "ceil", "trunc", "round_", "floor_", "ceil_", "trunc_"})
_BIT_MASK_NAMES = frozenset({"__and__", "__iand__", "bitwise_and", "bitwise_and_"})
_INVERSION_NAMES = frozenset({"__invert__", "bitwise_not"})


class Program:
    """Recomputes `targets` of a trace from a batch and from `given` values, with the recorded random draws."""

    def __init__(self, trace: Trace, targets: Sequence[Value], given: Sequence[Value] = ()) -> None:
        self.nodes = trace.select_nodes(targets, given)
        required = {*targets, *(value for node in self.nodes for value in node.inputs)}
        self._entries = {path: value for path, value in trace.entries.items() if value in required}
        self._targets = targets
        self._given = given
        self._writes_data = any(node.is_in_place and node.outputs[0].is_data for node in self.nodes)
        self._calls_autograd = any(node.function is torch.autograd.grad for node in self.nodes)

    def run(
        self, batch: Any, given: Sequence[Tensor] = (), *, for_attack: bool = True, training: bool = False
    ) -> list[Tensor]:
        """Return the targets. Layers run in their current mode.

        Args:
            batch: A batch with the structure and shapes of the recorded one.
            given: A tensor for each of the constructor's `given` values.
            for_attack: Skip `no_grad` and `detach`, so that the gradient reaches the input. If false, the recorded
                gradient flow is kept, and a frozen backbone stays frozen.
            training: Whether functional dropout is active.
        """
        tensors = {value: batches.get_entry(batch, path).clone() for path, value in self._entries.items()}
        tensors.update(zip(self._given, map(torch.clone, given), strict=True))
        is_grad_enabled = torch.is_grad_enabled() or self._calls_autograd
        index_sources: dict[Value, Tensor] = {}
        for node in self.nodes:
            args = map_leaves(node.args, Value, tensors.__getitem__)
            kwargs = map_leaves(node.kwargs, Value, tensors.__getitem__)
            if node.is_in_place and not isinstance(node.args[0], Value):
                args = (args[0].clone(), *args[1:])
            if node.name in DROPOUT_NAMES and "training" in kwargs:
                kwargs["training"] &= training
            with (
                torch.set_grad_enabled(is_grad_enabled and (node.is_grad_enabled or for_attack)),
                _copy_saved_tensors() if self._writes_data and node.outputs[0].is_data else nullcontext(),
                nullcontext() if node.autocast is None else torch.autocast(*node.autocast),
            ):
                result = _call_node(node, args, kwargs, for_attack, index_sources)
            results: Iterable[Tensor] = [args[0]] if node.is_in_place else iterate_tensors(result)
            if self._writes_data and node.outputs[0].is_data and len(node.outputs) > 1:
                results = map(torch.clone, results)  # Autograd forbids writes to the views that `unbind` returns.
            # A module can return fewer tensors in eval mode.
            tensors.update(zip(node.outputs, results, strict=False))
        return [tensors[target] for target in self._targets]


def _call_node(
    node: Node, args: Sequence[Any], kwargs: dict[str, Any], for_attack: bool, index_sources: dict[Value, Tensor]
) -> Any:
    """Call the node's function. Quantization of batch data passes the gradient straight through (BPDA).

    uint8 data is replayed in floating point. `index_sources` maps the integer casts of such data to their sources,
    for lookup tables such as that of histogram equalization.
    """
    if for_attack and node.name in _DETACH_NAMES:
        return args[0]
    output = node.outputs[0]
    source = args[0] if args else None
    if not output.is_data or not isinstance(source, Tensor):
        return node.function(*args, **kwargs)
    is_uint8 = output.tensor.dtype == torch.uint8
    if source.is_floating_point():
        if is_uint8 and node.name in _INVERSION_NAMES:
            return 255 - source
        if node.name in _ROUNDING_NAMES or (is_uint8 and node.name in _BIT_MASK_NAMES):
            quantized = node.function(source.detach().to(output.tensor.dtype, copy=True), *args[1:], **kwargs)
            result = _pass_straight_through(source, quantized)
            return source.copy_(result) if node.is_in_place else result
    result = node.function(*args, **kwargs)
    if node.name == "gather" and node.inputs[-1] in index_sources and is_uint8:
        return _pass_straight_through(index_sources[node.inputs[-1]], result.detach())
    is_cast = node.is_reshape or node.name in ("byte", "long")
    if is_cast and result is source and node.inputs[0].tensor.dtype != output.tensor.dtype:
        return source.clone()  # The recorded cast made a copy, which the step can overwrite.
    if is_cast and source.is_floating_point() and not result.is_floating_point():
        if is_uint8:
            return _pass_straight_through(source, result)
        index_sources[output] = source
    return result


def _pass_straight_through(source: Tensor, quantized: Tensor) -> Tensor:
    return quantized.to(source) + (source - source.detach())


def _copy_saved_tensors() -> AbstractContextManager[None]:
    """Return a context for differentiating augmentation code, which overwrites tensors that autograd needs."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)
