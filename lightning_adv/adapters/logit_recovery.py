"""Recovers logits from outputs that come after a softmax or sigmoid, where the gradient can vanish."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

OutputKind = Literal["logits", "bounded_logits", "probabilities", "log_probabilities", "scaled_probabilities"]
"""What a model's outputs are. It sets the decision threshold of a binary output: 0, 0, 0.5, log(0.5) or z = 0."""

_SOFTMAXES = {"softmax", "log_softmax"}
_ACTIVATIONS = {*_SOFTMAXES, "sigmoid", "expit", "hardsigmoid", "log_sigmoid", "logsigmoid", "softplus", "tanh", "exp"}
_REARRANGEMENTS = {
    *("getitem", "select", "slice", "narrow", "index", "index_select", "gather", "flip", "view", "reshape", "flatten"),
    *("squeeze", "unsqueeze", "permute", "transpose", "t", "movedim", "expand", "amax", "amin"),
}
_TUPLE_FUNCTIONS = {"max", "min", "unbind", "split", "chunk"}
_CONCATENATIONS = {"cat", "concat", "concatenate", "stack", "hstack", "column_stack"}
_COPIES = {"to", "to_copy", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "clone", "contiguous"}
_INCREASING = {
    *("clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu", "threshold", "nan_to_num", "detach", "round"),
    *("floor", "ceil", "trunc", "log", "log2", "log10", "log1p", "logit", "sqrt", "square", "normalize"),
    *("long", "int", "byte", *_COPIES),
}
_DECREASING = {"neg", "negative", "reciprocal", "rsub", "rdiv", "rtruediv"}
_DIVISIONS = {"div", "divide", "truediv", "true_divide"}
_ARITHMETIC = {"add", "sub", "mul", "pow", "max", "min", "maximum", "minimum", *_DIVISIONS}
# The weight of approximate logits next to the real outputs. Its gradient prevails only where theirs has vanished.
_SURROGATE_WEIGHT = 1e-3


class LogitSource(NamedTuple):
    """The input of the activation that a tensor was computed from, rearranged to the shape of that tensor."""

    logits: Tensor
    activation: str
    is_exact: bool = True
    """Whether the tensor is one increasing function of `logits`. An ensemble's mean is not."""
    is_processed: bool = False
    """Whether the values have changed since the activation."""


class LogitRecoveryMode(TorchFunctionMode):
    """Tracks the input of each softmax or sigmoid through monotone and rearranging functions.

    `exp` and `tanh` count as activations, which covers hand-written forms. Any other function, such as a layer, ends
    the tracking.

    Args:
        binary: Whether each output is a separate decision. A column of a softmax then stands for its log-odds.
        forced_input: A value that replaces the input of every activation, to find the range of the outputs.
    """

    def __init__(self, binary: bool = False, forced_input: float | None = None) -> None:
        super().__init__()
        self.calls_autograd = False
        self._binary = binary
        self._forced_input = forced_input
        self._sources = WeakIdKeyDictionary()

    def get_source(self, value: Any) -> LogitSource | None:
        """Return the source of a tensor that was computed in this mode, if it has one."""
        return self._sources.get(value) if isinstance(value, Tensor) else None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = get_function_name(func)
        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        self.calls_autograd |= func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        if name in _ACTIVATIONS and args:
            return self._run_activation(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if not self._sources or not args:
            return result
        if isinstance(result, Tensor):
            if (source := self._propagate(func, name, args, kwargs, result)) is not None:
                self._sources[result] = source
            elif result is args[0] and result in self._sources:  # An unknown in-place function.
                del self._sources[result]
        elif name in _TUPLE_FUNCTIONS and (source := self.get_source(args[0])) is not None:
            for part, logits in zip(result, func(source.logits, *args[1:], **kwargs), strict=True):
                self._sources[part] = source._replace(logits=logits)
        return result

    def _run_activation(self, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        x, *other_args = args
        dim = other_args[0] if other_args else kwargs.get("dim")
        dim = -1 if dim is None else dim
        is_in_place = func.__name__.startswith(f"{name}_") or kwargs.get("inplace", False)
        source = self._create_source(name, x.clone() if is_in_place else x, self.get_source(x), dim)
        if self._forced_input is not None:
            forced = torch.full_like(x, self._forced_input)
            forced = forced.cumsum(dim) if name in _SOFTMAXES else forced
            x = x.copy_(forced) if is_in_place else forced
        elif torch.is_grad_enabled() and x.requires_grad and not is_in_place:
            # A saturated output can turn its zero gradient into NaN, which must not reach the source's gradient.
            x = x.view_as(x)
            x.register_hook(_drop_non_finite)
        result = func(x, *other_args, **kwargs)
        self._sources[result] = source
        return result

    def _create_source(self, name: str, logits: Tensor, previous: LogitSource | None, dim: int) -> LogitSource:
        """Return the source of the activation `name` of `logits`, whose own source is `previous`."""
        if previous is not None:
            if previous.is_exact and previous.activation in _SOFTMAXES:
                return previous._replace(is_processed=True)
            logits = logits + _SURROGATE_WEIGHT * previous.logits
        if name == "tanh":
            return LogitSource(2 * logits, name)
        if name not in _SOFTMAXES or not self._binary:
            return LogitSource(logits, name, is_exact=name != "softplus")
        if logits.shape[dim] == 2:
            return LogitSource(logits - logits.flip(dim), name)
        return LogitSource(logits.log_softmax(dim), name, is_exact=False)

    def _propagate(
        self, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any], result: Tensor
    ) -> LogitSource | None:
        # With a dimension as their second argument, `max` and `min` return a tuple and are not handled here.
        if name in _ARITHMETIC and len(args) > 1:
            return self._combine(name, args[0], args[1], result)
        if name in _CONCATENATIONS:
            sources = [source for tensor in args[0] if (source := self.get_source(tensor)) is not None]
            if len(sources) < len(args[0]):
                return None
            logits = func([source.logits for source in sources], *args[1:], **kwargs)
            return LogitSource(logits, sources[0].activation, all(source.is_exact for source in sources), True)
        source = self.get_source(args[0])
        if source is None:
            return None
        if name in ("mean", "sum"):
            return LogitSource(source.logits.mean(*args[1:], **kwargs), source.activation, False, True)
        if name in ("matmul", "mm", "mv") and len(args) > 1 and args[1].ndim <= 2 and not args[1].requires_grad:
            # A fixed weighting of ensemble members, or a mapping to superclasses.
            return LogitSource(source.logits @ args[1].to(source.logits.dtype), source.activation, False, True)
        if name in _REARRANGEMENTS and func.__name__ not in ("squeeze_", "unsqueeze_"):
            logits = source.logits.contiguous() if name == "view" else source.logits
            return source._replace(logits=func(logits, *args[1:], **kwargs))
        if name in _COPIES:
            return source._replace(logits=source.logits.to(result.device))
        if name in _DECREASING:
            return source._replace(logits=-source.logits, is_processed=True)
        return source._replace(is_processed=True) if name in _INCREASING else None

    def _combine(self, name: str, left: Any, right: Any, result: Tensor) -> LogitSource | None:
        """Return the source of `left <name> right`."""
        left_source = self.get_source(left)
        right_source = self.get_source(right)
        sign = -1 if name == "sub" or name in _DIVISIONS else 1
        if left_source is not None and right_source is not None:
            is_normalization = left_source.logits is right_source.logits or (
                right.shape != result.shape and not self._binary
            )
            if name in _DIVISIONS and is_normalization:
                return left_source._replace(is_processed=True)
            logits = (left_source.logits + sign * right_source.logits) / 2
            return LogitSource(logits, left_source.activation, False, True)
        source = left_source or right_source
        operand = right if right_source is None else left
        # An operand with the shape of the result depends on the input, as in gating or a skip connection.
        if source is None or getattr(operand, "shape", None) == result.shape or source.logits.shape != result.shape:
            return None
        is_negative = name not in ("add", "sub") and isinstance(operand, int | float) and operand < 0
        is_decreasing = is_negative != (right_source is not None and sign < 0)
        is_uniform = not isinstance(operand, Tensor) or operand.shape[-1:].numel() == 1
        logits = -source.logits if is_decreasing else source.logits
        return LogitSource(logits, source.activation, source.is_exact and is_uniform, True)


def recover_logits(outputs: Tensor, source: LogitSource | None, kind: OutputKind, binary: bool) -> Tensor:
    """Return logits that have a usable gradient and give the same predictions as `outputs`.

    Args:
        outputs: The model's outputs. Shape: (batch_size, num_classes, *positions).
        source: Their source in the same shape, if it was tracked.
        kind: What the outputs are.
        binary: Whether each output is a separate decision.
    """
    if kind == "scaled_probabilities" and source is not None:
        return source.logits
    converted = _convert_to_logits(outputs, kind, binary)
    if source is None:
        # Some models return probabilities in eval mode and logits in training mode.
        probabilities = outputs.exp() if kind == "log_probabilities" else outputs
        return torch.where(((probabilities < 0) | (probabilities > 1.001)).any(), outputs, converted)
    if source.is_exact and kind != "bounded_logits":
        base = converted.detach()
        recovered = surrogate = source.logits
    else:
        base = converted
        surrogate = _SURROGATE_WEIGHT * source.logits
        recovered = converted + surrogate
    if binary:
        is_consistent = (recovered > 0) == (converted > 0)
    else:
        is_consistent = recovered.max(1, keepdim=True).indices == outputs.max(1, keepdim=True).indices
    return torch.where(is_consistent & ~outputs.isnan(), recovered, base + (surrogate - surrogate.detach()))


def get_function_name(func: Callable[..., Any]) -> str:
    """Return the name of a torch function without its overload, underscores, and reflected or in-place prefix."""
    name = getattr(func, "__name__", "").partition(".")[0].strip("_").removeprefix("special_")
    if name in ("radd", "rmul", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "ifloordiv"):
        return name[1:]
    return name


def _drop_non_finite(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.nan_to_num(0, 0, 0)


def _convert_to_logits(outputs: Tensor, kind: OutputKind, binary: bool) -> Tensor:
    limits = torch.finfo(outputs.dtype)
    if kind == "probabilities" and binary:
        return outputs.logit(limits.eps)
    if kind == "probabilities":
        # Clamping would lose the prediction of a row without a positive value.
        return torch.where(outputs.amax(1, keepdim=True) > 0, outputs.clamp_min(limits.tiny).log(), outputs)
    if kind == "log_probabilities" and binary:
        return outputs.exp().logit(limits.eps)
    # The logarithm of a probability that has underflowed.
    return outputs.nan_to_num(torch.nan, neginf=-1e4)
