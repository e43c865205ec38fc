"""Intercepts the calls that a forward pass makes to a model's modules."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.embedding import StopForward
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.patching import patch_attribute
from lightning_adv.utils.torch_compat import force_eager


@dataclass(eq=False)
class Call:
    """A call of a module's method."""

    module: nn.Module
    name: str


def trace_to_first_layer(bound: BoundBatch, x: Tensor) -> list[Call]:
    """Return the call stack, outermost first, at which the forward pass on `x` reaches its first layer.

    For a model that has no layers as modules, it is the outermost call alone.
    """
    adapter = bound.adapter
    call_stack: list[Call] = []

    def record_call(module: nn.Module, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = get_tensor_arguments(args, kwargs)
        call_stack.append(Call(module, name))
        # A position embedding is a layer too, but it does not receive the input.
        receives_input = adapter.embedding is None and any(tensor.is_floating_point() for tensor in inputs)
        if module is adapter.embedding or (receives_input and _is_layer(module)):
            raise StopForward
        output = method(*args, **kwargs)
        if len(call_stack) > 1:
            call_stack.pop()
        return output

    methods = {(module, "forward") for module in adapter.model.modules() if hasattr(module, "forward")}
    if adapter.forward.method is not None:
        methods.add(adapter.forward.method)
    with preserve_model_state(adapter.model, x.device), force_eager(), ExitStack() as stack, suppress(StopForward):
        for module, name in methods:
            stack.enter_context(intercept_method(module, name, partial(record_call, module, name)))
        bound.compute_outputs(x.clone())
    return call_stack


def _is_layer(module: nn.Module) -> bool:
    """Return whether `module` has weights and no submodules whose calls could be intercepted."""
    is_leaf = set(dict(module.named_children())) <= {"parametrizations"}
    return is_leaf and next(module.parameters(), None) is not None


def intercept_method(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Return a context that routes calls of a module's method to `wrapper(method, *args, **kwargs)`."""
    # A forward hook would miss `self.forward(x)`.
    return patch_attribute(module, name, partial(wrapper, getattr(module, name)))


def get_tensor_arguments(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors among the arguments of a call."""
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
