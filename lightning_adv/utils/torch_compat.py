"""Every private name of torch that the library uses."""

import importlib
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils.checkpoint import CheckpointFunction

from lightning_adv.utils.patching import patch_attribute

MODULE_CALL_OVERRIDE = "_compiled_call_impl"
"""The instance attribute that `nn.Module.__call__` dispatches to when it is set. Copies of a module omit it."""

MODULE_CALL_CODE = nn.Module._call_impl.__code__
"""The code object that runs on every uncompiled module call. Its local `self` is the module."""


def is_batch_norm(module: nn.Module) -> bool:
    """Return whether `module` is a BatchNorm of any dimension, including lazy and synchronized ones."""
    return isinstance(module, BatchNormBase)


def get_local_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the mutable dictionary in which attributes such as `module.weight` are looked up."""
    return module._parameters


def get_local_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the mutable dictionary in which attributes such as `module.running_mean` are looked up."""
    return module._buffers


def override_parameters(module: nn.Module, parameters: dict[str, Any]) -> AbstractContextManager[None]:
    """Return a context in which `parameters` replaces `get_local_parameters(module)`."""
    return patch_attribute(module, "_parameters", parameters)


def copy_without_tensors(module: nn.Module) -> nn.Module:
    """Return a shallow copy of `module` that shares its submodules and has no parameters or buffers of its own."""
    # FSDP2 replaces the class's `__new__`.
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _parameters={}, _buffers={})
    return copy


def get_module_call(module: nn.Module) -> Callable[..., Any]:
    """Return the function that `module(...)` currently dispatches to. It runs the hooks and `forward`."""
    return module._compiled_call_impl or module._call_impl


def is_compiled(value: object) -> bool:
    """Return whether `torch.compile` wraps a function, or a module itself or its `forward`."""
    if isinstance(value, nn.Module):
        return value._compiled_call_impl is not None or is_compiled(getattr(value, "forward", None))
    return hasattr(value, "_torchdynamo_orig_callable") and not hasattr(value, "_torchdynamo_disable")


def get_untraceable_errors() -> tuple[type[Exception], ...]:
    """Return the exceptions with which `torch.compile(fullgraph=True)` rejects code that it cannot trace."""
    errors = importlib.import_module("torch._dynamo.exc")
    return errors.Unsupported, errors.TorchRuntimeError, errors.UserError


def force_eager() -> AbstractContextManager[None]:
    """Return a context in which this thread runs compiled functions eagerly.

    `torch.compiler.set_stance` would affect every thread.
    """
    # Nothing is compiled before Dynamo is imported, and importing it takes a second.
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    return nullcontext() if eval_frame is None else eval_frame._use_eager_on_nested_compile()


def get_current_function_mode() -> Any:
    """Return the innermost active `TorchFunctionMode`, or `None`."""
    return torch.overrides._get_current_function_mode()


def get_storage_id(tensor: Tensor) -> int:
    """Return an identifier that is equal for tensors that share memory."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata


def has_out_argument(operator: Any) -> bool:
    """Return whether an ATen operator overload writes to an `out=` argument."""
    return any(argument.is_out for argument in operator._schema.arguments)


def get_argument_names(operator: Any) -> list[str]:
    """Return the names of the arguments of an ATen operator overload, in order."""
    return [argument.name for argument in operator._schema.arguments]


def get_first_input_shape(node: Any) -> torch.Size:
    """Return the shape of the first differentiable input of the operation behind an autograd node."""
    source, index = next(edge for edge in node.next_functions if edge[0] is not None)
    return torch.Size(source._input_metadata[index].shape)


def wrap_custom_backward(node: Any, wrapper: Callable[..., Any]) -> None:
    """Make the node of one `autograd.Function` call run `wrapper(node, backward, *output_gradients)`."""
    # The engine looks `apply` up on the instance. A strong reference to the node would keep its graph alive.
    reference = weakref.ref(node)
    node.apply = lambda *gradients: wrapper(reference(), type(reference()).apply, *gradients)  # type: ignore[attr-defined,union-attr]


def is_reentrant_checkpoint(node: Any) -> bool:
    """Return whether an autograd node belongs to `torch.utils.checkpoint.checkpoint(use_reentrant=True)`."""
    return getattr(node, "_forward_cls", None) is CheckpointFunction


def run_checkpoint_backward(node: Any, backward: Callable[..., Any], *output_gradients: Tensor) -> Any:
    """Run the backward pass of a reentrant checkpoint. Unlike `backward`, it works inside `torch.autograd.grad`."""
    if torch.autograd._is_checkpoint_valid():
        return backward(node, *output_gradients)
    arguments = list(node.inputs)
    for index, tensor in zip(node.tensor_indices, node.saved_tensors, strict=True):
        arguments[index] = tensor.detach().requires_grad_(tensor.requires_grad)
    autocast_kwargs = node.device_autocast_kwargs or node.cpu_autocast_kwargs
    with torch.enable_grad(), torch.autocast(node.device_type, **autocast_kwargs):
        outputs = node.run_function(*arguments)
        pairs = zip(outputs if isinstance(outputs, tuple) else (outputs,), output_gradients, strict=True)
        terms = [(output * gradient).sum() for output, gradient in pairs if getattr(output, "requires_grad", False)]
    inputs = [argument for argument in arguments if getattr(argument, "requires_grad", False)]
    gradients = dict(zip(map(id, inputs), torch.autograd.grad(terms, inputs, allow_unused=True), strict=True))
    return None, None, *(gradients.get(id(argument)) for argument in arguments)


class ThreadLocalDispatchMode(TorchDispatchMode):
    """A dispatch mode that leaves torch's process-wide mode flags alone. Use it together with `force_eager`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    def __exit__(self, *exception_info: object) -> None:
        _pop_mode()
