"""Input gradients for models that block them, including BPDA (Athalye et al., 2018)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from lightning_adv.adapters.logit_recovery import get_function_name
from lightning_adv.adapters.outputs import walk_graph
from lightning_adv.utils.torch_compat import (
    get_first_input_shape,
    is_reentrant_checkpoint,
    run_checkpoint_backward,
    tree_leaves,
    tree_map,
    wrap_custom_backward,
)

_EXPORTS = {"numpy", "array", "dlpack"}
_LAYERS = {"linear", "conv1d", "conv2d", "conv3d"}
_STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "heaviside"}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "byte", "char", "short", "int", "long"}
_COMPARISON_SLOPES = {
    **dict.fromkeys(("gt", "ge", "greater", "greater_equal"), 1),
    **dict.fromkeys(("lt", "le", "less", "less_equal"), -1),
}
# The functions through which an integer or boolean tensor keeps its surrogate.
_INTEGER_FUNCTIONS = {
    *("clamp", "clip", "sum", "add", "sub", "mul", "view", "reshape", "flatten", "permute", "contiguous", "getitem"),
    *("squeeze", "unsqueeze", "transpose", "clone"),
}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "divide", "multiply", "truediv", "true_divide"}
# Preprocessing counts as an approximate identity if it changes no value by more than this fraction of the range.
_IDENTITY_TOLERANCE = 0.05
_SURROGATE = "_lightning_adv_surrogate"


class GradientRecoveryMode(TorchFunctionMode):
    """Lets a differentiable forward pass succeed without changing its values.

    Inference tensors are cloned before autograd saves them, and tensors are detached before they leave for NumPy.

    Args:
        restore_graph: Whether the graph also continues through `detach()`, `.data` and `torch.no_grad()`.
    """

    def __init__(self, restore_graph: bool) -> None:
        super().__init__()
        self._restore_graph = restore_graph

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = get_function_name(func)
        if not any(_depends_on_input(value) or hasattr(value, _SURROGATE) for value in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        if name in _EXPORTS:
            return func(args[0].detach(), *args[1:], **kwargs)
        if self._restore_graph and (name == "detach" or func == Tensor.data.__get__):  # type: ignore[attr-defined]
            return args[0]
        is_grad_enabled = self._restore_graph or torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            args, kwargs = tree_map(_clone_inference_tensor, (args, kwargs))
            return self._run(func, name, args, kwargs)

    def _run(self, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class BPDAMode(GradientRecoveryMode):
    """Keeps every value, and gives rounding, thresholds and quantization the gradient of a linear function.

    An integer or boolean tensor cannot hold a gradient. It carries a differentiable surrogate until it is converted
    back to floating point, selects between two values or indexes a lookup table. Preprocessing that cannot be
    followed, such as JPEG compression in NumPy, or that barely changes the input `x`, such as a smooth staircase, is
    treated as the identity from `x` to the first layer.
    """

    def __init__(self, x: Tensor) -> None:
        super().__init__(restore_graph=True)
        self._unconnected_input: Tensor | None = x

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x = self._unconnected_input
        if x is not None and args and get_function_name(func) in _LAYERS:
            has_input_shape = args[0].shape in (x.shape, (len(x), x.shape[1:].numel()))
            if has_input_shape or _depends_on_input(args[0]):
                self._unconnected_input = None
            if has_input_shape:
                with torch.enable_grad():
                    args = (_bypass_preprocessing(args[0], x.reshape(args[0].shape)), *args[1:])
        return super().__torch_function__(func, types, args, kwargs)

    def _run(self, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _STEP_FUNCTIONS and func.__name__ == f"{name}_":
            with torch.no_grad():  # The values change in place, and the graph is kept.
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or not args:
            return result
        surrogate = _compute_surrogate(func, name, args, kwargs, result)
        if surrogate is not None:
            return _attach_surrogate(result, surrogate)
        is_repeatable = name in _ARITHMETIC and result is not args[0]
        if is_repeatable and result.is_floating_point() and any(hasattr(value, _SURROGATE) for value in args):
            return func(*(_convert_to_float(value, result.dtype) for value in args), **kwargs)
        return result


def repair_custom_backward(output: Tensor, bpda: bool) -> None:
    """Repair the backward pass of each `autograd.Function` behind `output`.

    A reentrant checkpoint is made to support `torch.autograd.grad`. With `bpda`, a function whose gradient is zero or
    missing gets that of the identity.
    """
    for node in walk_graph(output.grad_fn):
        if is_reentrant_checkpoint(node):
            wrap_custom_backward(node, run_checkpoint_backward)
        elif bpda and isinstance(node, BackwardCFunction):
            wrap_custom_backward(node, _run_backward_or_identity)


def _run_backward_or_identity(node: Any, backward: Callable[..., Any], *output_gradients: Any) -> Any:
    identity = output_gradients[0]
    if identity is None or identity.shape != get_first_input_shape(node):
        return backward(node, *output_gradients)
    try:
        result = backward(node, *output_gradients)
    except NotImplementedError:
        result = (None,) * len(node.needs_input_grad)
    gradients = list(result) if isinstance(result, tuple) else [result]
    index = node.needs_input_grad.index(True)
    gradient = gradients[index]
    gradients[index] = identity if gradient is None else torch.where(gradient.any(), gradient, identity)
    return tuple(gradients)


def _compute_surrogate(
    func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any], result: Tensor
) -> Tensor | None:
    """Return a differentiable tensor whose gradient `result` takes, if `func` is piecewise constant."""
    first = _get_surrogate(args[0])
    second = _get_surrogate(args[1]) if len(args) > 1 else None
    if name in _COMPARISON_SLOPES:
        difference = (0 if first is None else first) - (0 if second is None else second)
        return (difference * _COMPARISON_SLOPES[name]).expand_as(result) if isinstance(difference, Tensor) else None
    if name in ("getitem", "take") and second is not None and args[0].ndim == 1 and args[1].dtype != torch.bool:
        table = args[0].detach().to(second.dtype)
        return second * (table[-1] - table[0]) / max(len(table) - 1, 1)
    if name == "masked_fill" and second is not None and len(args) > 2 and result is not args[0]:
        return result + second * (args[2] - args[0]).detach()
    if name == "searchsorted" and second is not None:
        return second * _get_bucket_slope(args[0])
    if first is None:
        return None
    if name in _STEP_FUNCTIONS or name in ("quantize_per_tensor", "dequantize"):
        return first
    if name in _CASTS:
        return None if result.requires_grad else first
    if name in ("floordiv", "floor_divide") or kwargs.get("rounding_mode"):
        return first / args[1]
    if name == "bucketize":
        return first * _get_bucket_slope(args[1] if len(args) > 1 else kwargs["boundaries"])
    if name in ("invert", "logical_not"):
        return -first
    if func is torch.where and len(args) == 3 and result.is_floating_point():
        return result + first * torch.as_tensor(args[1] - args[2]).detach()
    if name in _INTEGER_FUNCTIONS and not result.is_floating_point():
        return func(_convert_to_float(args[0], first.dtype), *args[1:], **kwargs)
    return None


def _bypass_preprocessing(preprocessed: Tensor, x: Tensor) -> Tensor:
    """Return `preprocessed` with the gradient of `x`, if it has no gradient of its own or is close to `x`."""
    bypassed = _attach_surrogate(preprocessed, x)
    if not _depends_on_input(preprocessed):
        return bypassed
    is_close = (preprocessed - x).abs().max() <= _IDENTITY_TOLERANCE * (x.max() - x.min())
    return torch.where(is_close, bypassed, preprocessed)


def _get_bucket_slope(boundaries: Tensor) -> Tensor | float:
    count = boundaries.numel()
    return (count - 1) / (boundaries.max() - boundaries.min()) if count > 1 else 1.0


def _depends_on_input(value: Any) -> bool:
    """The model receives a copy of the attack's leaf tensor, so no weight qualifies."""
    return isinstance(value, Tensor) and value.grad_fn is not None


def _get_surrogate(value: Any) -> Tensor | None:
    return value if _depends_on_input(value) else getattr(value, _SURROGATE, None)


def _attach_surrogate(value: Tensor, surrogate: Tensor) -> Tensor:
    if value.is_floating_point():
        return value.detach() + (surrogate - surrogate.detach()).to(value.dtype)
    setattr(value, _SURROGATE, surrogate)
    return value


def _convert_to_float(value: Any, dtype: torch.dtype) -> Any:
    return _attach_surrogate(value.to(dtype), getattr(value, _SURROGATE)) if hasattr(value, _SURROGATE) else value


def _clone_inference_tensor(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value
