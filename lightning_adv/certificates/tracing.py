"""Tracing the ATen operations that a forward pass applies to its input. Unsupported operations raise."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.utils import batches
from lightning_adv.utils.torch_compat import (
    MODULE_CALL_CODE,
    ThreadLocalDispatchMode,
    force_eager,
    get_storage_id,
    has_out_argument,
    tree_leaves,
    tree_map,
)

Kind = Literal["input", "reshape", "affine", "product", "piecewise_linear", "maximum", "output_activation"]

# Layers, functions, operators and hooks all dispatch to these ATen names. MPS does not decompose linear or max_pool2d.
_OPERATIONS: dict[Kind, str] = {
    "reshape": "view _unsafe_view _reshape_alias squeeze unsqueeze clone detach alias _to_copy",
    "affine": "add sub rsub neg sum mean cat stack slice select permute transpose t expand flip constant_pad_nd "
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d "
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d",
    # Affine if only one argument depends on the input.
    "product": "linear mm addmm bmm mv convolution mul div native_batch_norm cudnn_batch_norm",
    "piecewise_linear": "relu leaky_relu hardtanh clamp clamp_min clamp_max abs",
    "maximum": "max_pool2d max_pool2d_with_indices max_pool3d_with_indices "
    "adaptive_max_pool2d adaptive_max_pool3d amax",
    "output_activation": "_softmax _log_softmax sigmoid",
}
_KINDS = {name: kind for kind, names in _OPERATIONS.items() for name in names.split()}
# These read a tensor's values without going through ATen.
_DATA_ACCESS_METHODS = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"}


class UnsupportedModel(ValueError):
    """The verifier cannot express what the model computes."""


@dataclass(eq=False)
class Node:
    """A tensor that depends on the input. Among its arguments are nodes, and constants in float64."""

    kind: Kind
    shape: torch.Size
    name: str = ""
    function: Any = None
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    follows_output_activation: bool = False
    """Whether it comes after a softmax or sigmoid. The verifier works on the logits before that."""

    @property
    def sources(self) -> list[Node]:
        """The nodes among its arguments."""
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Node)]


def trace(example: BoundBatch) -> list[Node]:
    """Return the nodes from the input of a one-example batch, which is first, to the model's output, which is last."""
    batch = batches.map_tensors(example.batch, torch.clone)
    x = example.x.clone(memory_format=torch.contiguous_format)
    tracer = _TracingMode(x, example.adapter.model)
    batches.map_tensors(batch, tracer.mark_per_example)
    batch = batches.replace_entry(batch, example.input_path, x)
    with force_eager(), _DataAccessGuard(tracer), tracer:
        outputs = example.read_output(example.call_model(batch))
    output = tracer.get_node(outputs)
    if not isinstance(output, Node):
        raise UnsupportedModel("The model's output does not come from its input by PyTorch operations.")
    required = {tracer.nodes[0], output}
    for node in reversed(tracer.nodes):
        if node in required:
            required.update(node.sources)
    return [node for node in tracer.nodes if node in required]


class _TracingMode(ThreadLocalDispatchMode):
    def __init__(self, x: Tensor, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self.nodes: list[Node] = []
        # By storage and then by layout, so that an in-place write invalidates every view of the same memory.
        self._nodes_by_storage: dict[int, dict[tuple[Any, ...], Node]] = {}
        self._per_example_storages: set[int] = set()
        # Keeps storages allocated, so that their identifiers are not reused.
        self._retained_tensors: list[Tensor] = []
        self._add_node(x, Node("input", x.shape))

    def mark_per_example(self, tensor: Tensor) -> Tensor:
        """Mark a tensor that differs between examples, and so must not be treated as a constant."""
        self._per_example_storages.add(get_storage_id(tensor))
        self._retained_tensors.append(tensor)
        return tensor

    def create_error(self, reason: str) -> UnsupportedModel:
        """Return the error for an operation of the innermost running module."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not MODULE_CALL_CODE:
            frame = frame.f_back
        module = self._model if frame is None else frame.f_locals["self"]
        name = next((f" {name!r}" for name, other in self._model.named_modules() if other is module and name), "")
        return UnsupportedModel(
            f"Cannot verify {type(module).__name__}{name}: it {reason}. The verifier supports "
            "linear layers, convolutions, BatchNorm, pooling, piecewise-linear activations, sums and reshapes. "
            "For any other model, use certify()."
        )

    def get_node(self, value: Any) -> Any:
        """Return the node of a tensor that depends on the input, and any other value unchanged."""
        if not isinstance(value, Tensor) or not value.numel():
            return value
        if get_storage_id(value) in self._per_example_storages:
            raise self.create_error("reads another entry of the batch than the input, or a pooling's indices")
        if (views := self._nodes_by_storage.get(get_storage_id(value))) is None:
            return value
        if _get_layout(value) not in views:
            raise self.create_error("reads a tensor that was changed in place through another view")
        return views[_get_layout(value)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise self.create_error(f"draws random numbers ({name})")
        if func.is_view and get_storage_id(args[0]) in self._per_example_storages:  # A view reads no values.
            return func(*args, **kwargs)
        arguments = tree_map(self.get_node, (args, kwargs))
        if not any(isinstance(leaf, Node) for leaf in tree_leaves(arguments)):
            return func(*args, **kwargs)
        in_place = name.endswith("_")
        name = name.removesuffix("_")
        if name not in _KINDS or func.namespace != "aten" or has_out_argument(func):
            raise self.create_error(f"applies {name.strip('_')} to a value that depends on the input")
        node = Node(
            _KINDS[name], torch.Size(), name, getattr(torch.ops.aten, name), tree_map(_copy_constant, arguments)
        )
        self._validate_node(node)
        result = func(*args, **kwargs)
        # A pooling's indices and a BatchNorm's statistics are not constants either.
        output, *others = result if isinstance(result, tuple) else [result]
        for other in others:
            self.mark_per_example(other)
        if in_place:
            self._nodes_by_storage.pop(get_storage_id(output), None)
        node.shape = output.shape
        self._add_node(output, node)
        return result

    def _validate_node(self, node: Node) -> None:
        assert node.arguments is not None
        args, kwargs = node.arguments
        sources = node.sources
        node.follows_output_activation = node.kind == "output_activation" or any(
            source.follows_output_activation for source in sources
        )
        if node.kind != "reshape" and any(source.follows_output_activation for source in sources):
            raise self.create_error("takes the result of a Sigmoid or Softmax, which only the last layer may be")
        if node.name.endswith("softmax") and not 1 < args[0].shape[args[1]] == args[0].shape.numel():
            raise self.create_error("takes a softmax over something other than the classes")
        if node.name.endswith("batch_norm") and args[5]:
            raise self.create_error("normalizes by the input's own statistics")
        if node.kind in ("product", "piecewise_linear"):
            any_position = node.name.endswith(("mm", "mv", "mul"))
            if len(sources) > 1 or not (any_position or isinstance(args[0], Node)) or kwargs.get("rounding_mode"):
                raise self.create_error(f"applies {node.name} in a way that is not linear in the input")

    def _add_node(self, tensor: Tensor, node: Node) -> None:
        if tensor.dtype not in (torch.float32, torch.float64):
            raise self.create_error(f"computes in {tensor.dtype}, and a proof requires float32 or float64")
        self._nodes_by_storage.setdefault(get_storage_id(tensor), {})[_get_layout(tensor)] = node
        self._retained_tensors.append(tensor)
        self.nodes.append(node)


class _DataAccessGuard(TorchFunctionMode):
    def __init__(self, tracer: _TracingMode) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _DATA_ACCESS_METHODS and isinstance(self._tracer.get_node(args[0]), Node):
            raise self._tracer.create_error(f"takes values out of PyTorch with {func.__name__}")
        return func(*args, **(kwargs or {}))


def _get_layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _copy_constant(value: Any) -> Any:
    return value.detach().cpu().to(torch.float64, copy=True) if isinstance(value, Tensor) else value
