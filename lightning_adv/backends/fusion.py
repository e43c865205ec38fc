"""The backend that rewrites a model's operations as they are called, for passes that need only the input gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.backends import hardware, layout
from lightning_adv.backends.base import Backend, BackendConfig, BackendRejectedError
from lightning_adv.backends.cpu import attention, int8, onednn, pooling
from lightning_adv.backends.cpu.convolution import PackedConvolution, is_channels_last_safe, parse_geometry
from lightning_adv.backends.pairing import CallId, Consumer, PairTracker
from lightning_adv.utils.torch_compat import force_eager

_METADATA_TYPES = (torch.Size, int, torch.dtype, torch.device)


class FusionBackend(Backend):
    """Intercepts torch calls, so that the model itself is never modified.

    Weights are cast once per attack, convolutions run channels-last with BatchNorm folded in, and a ReLU before a
    max-pool moves behind it. On a CPU, kernels that are slow in bfloat16 are replaced: max-pooling, and the backward
    passes of GroupNorm, of attention over short sequences, and of some convolutions.

    Attributes:
        pairs: The convolutions that only a BatchNorm reads, and the ReLUs that only a max-pool reads.
    """

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.pairs: dict[CallId, Consumer] = {}
        self._weight_cache: dict[Any, Any] = {}

    @contextmanager
    def prepare(self, bound: BoundBatch) -> Iterator[None]:
        try:
            yield
        finally:
            self._weight_cache.clear()

    def compute_logits(self, bound: BoundBatch, point: Tensor) -> Tensor:
        dtype = None if self.config.dtype == torch.float32 else self.config.dtype
        for _ in range(2):
            tracker = PairTracker(self.pairs)
            autocast = torch.autocast(point.device.type, dtype, enabled=dtype is not None, cache_enabled=False)
            with (
                force_eager(),
                _reject_recomputation(),
                autocast,
                _FusionMode(self.config, tracker, self._weight_cache),
            ):
                logits = bound.logits(point.clone())
            self.pairs = tracker.get_pairs()
            # Each pass verifies the pairs that it assumed. After a change of control flow, it is repeated.
            if tracker.assumed.items() <= self.pairs.items():
                return logits
        raise RuntimeError("The model calls different layers in consecutive passes, so they cannot be fused.")


@contextmanager
def _reject_recomputation() -> Iterator[None]:
    """Activation checkpointing recomputes without the rewrites, which would give a wrong gradient and no error."""
    reason = "the model uses activation checkpointing or other saved-tensor hooks"
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(reason):
            yield
    except RuntimeError as error:
        if reason in str(error):  # torch has no exception class for this.
            raise BackendRejectedError(reason) from error
        raise


class _FusionMode(TorchFunctionMode):
    """The rewrites of one forward pass."""

    def __init__(self, config: BackendConfig, tracker: PairTracker, weight_cache: dict[Any, Any]) -> None:
        super().__init__()
        assert config.dtype is not None
        self._dtype = config.dtype
        self._int8_gradients = config.int8_gradients
        self._tracker = tracker
        self._weight_cache = weight_cache

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rewrite = _REWRITES.get(func)
        if rewrite is None:
            result = func(*args, **kwargs)
            if not isinstance(result, _METADATA_TYPES):
                self._tracker.record_reads((*args, *kwargs.values()))
            return result
        if rewrite not in (_FusionMode._run_batch_norm, _FusionMode._run_max_pool):
            self._tracker.record_reads((*args, *kwargs.values()))
        return rewrite(self, func, *args, **kwargs)

    def _get_cached(self, key: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        """Return `compute()`, which runs once per attack. Tensors in `key` are compared by identity."""
        identity = tuple(id(part) if isinstance(part, Tensor) else part for part in key)
        if identity not in self._weight_cache:
            with torch.no_grad():
                self._weight_cache[identity] = key, compute()  # `key` keeps the ids from being reused.
        return self._weight_cache[identity][1]

    def _cast_weight(self, value: Any) -> Any:
        # Only a Parameter is certain to be the same in the next pass. A computed weight is left to autocast.
        if type(value) is not nn.Parameter or not value.is_floating_point():
            return value
        return self._get_cached((value,), lambda: value.detach().to(self._dtype))

    def _run_product(self, func: Any, input: Tensor, weight: Tensor, bias: Any, *args: Any, **kwargs: Any) -> Tensor:
        return func(input, self._cast_weight(weight), self._cast_weight(bias), *args, **kwargs)

    def _run_linear(self, func: Any, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        backward = None
        is_constant = _are_parameters(weight, bias) and weight.ndim == 2
        is_float32_matrix = self._dtype == torch.float32 and input.ndim > 1
        if is_constant and self._int8_gradients:
            backward = self._get_cached((weight, "int8"), lambda: int8.build_linear_backward(self._cast_weight(weight)))
        elif is_constant and is_float32_matrix and hardware.prefers_onednn_for(input, weight):
            func = onednn.run_linear
            backward = partial(onednn.run_linear, weight=weight.detach().T)
        return _apply_with_backward(lambda x: self._run_product(func, x, weight, bias), backward, input)

    def _run_convolution(
        self, func: Any, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if input.ndim != weight.ndim or not _are_parameters(weight, bias):
            return self._run_product(func, input, weight, bias, *args, **kwargs)
        geometry = parse_geometry(weight, *args, **kwargs)
        has_onednn = hardware.has_onednn(input.device, self._dtype)
        if input.is_cpu and not (geometry and is_channels_last_safe(geometry, weight.shape[2:], input.shape[2:])):
            input = input.clone(memory_format=torch.contiguous_format)
            return self._run_product(func, input, weight, bias, *args, **kwargs)
        if not has_onednn and input.ndim != 4:
            return self._run_product(func, input, weight, bias, *args, **kwargs)
        call = self._tracker.start_call("convolution")
        input = layout.convert_input(input, self._dtype)
        source = weight, bias, self._tracker.assumed.get(call)
        if geometry is None or not has_onednn:
            kernel, shift = self._get_cached(source, lambda: self._fold_batch_norm(*source, layout.to_channels_last))
            output = func(input, kernel, shift, *args, **kwargs)
        else:
            layer = self._get_cached(
                (*source, geometry, input.shape[1:]),
                lambda: PackedConvolution(*self._fold_batch_norm(*source), geometry, input.shape, self._int8_gradients),
            )
            output = _apply_with_backward(layer.forward, layer.backward, input)
        return self._tracker.tag_output(output, call)

    def _fold_batch_norm(
        self,
        weight: Tensor,
        bias: Tensor | None,
        batch_norm: Consumer | None,
        convert_layout: Callable[[Tensor], Tensor] = Tensor.contiguous,
    ) -> tuple[Tensor, Tensor | None]:
        if batch_norm is not None:
            mean, variance, scale, shift, eps = batch_norm.arguments
            weight, bias = nn.utils.fuse_conv_bn_weights(weight, bias, mean, variance, eps, scale, shift)
        return convert_layout(weight.detach().to(self._dtype)), None if bias is None else bias.detach().to(self._dtype)

    def _run_batch_norm(
        self,
        func: Any,
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        tensors = running_mean, running_var, weight, bias
        consumer = Consumer((*map(id, tensors), eps), (*tensors, eps))
        if self._tracker.record_consumer(input, None if training else "convolution", consumer):
            return _create_alias(input)
        return func(input, running_mean, running_var, weight, bias, training, momentum, eps)

    def _run_relu(self, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if input.ndim < 3:
            return func(input, *args, **kwargs)
        call = self._tracker.start_call("relu")
        if call not in self._tracker.assumed:
            output = layout.match_gradient_layout(func(input, *args, **kwargs))
        else:
            is_in_place = any((*args, *kwargs.values()))
            output = input if is_in_place else _create_alias(input)
        return self._tracker.tag_output(output, call)

    def _run_activation(self, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if func is F.gelu and layout.is_channels_last(input):  # Its fast kernel takes contiguous tensors only.
            return layout.match_gradient_layout(func(input.movedim(1, -1), *args, **kwargs).movedim(-1, 1))
        return layout.match_gradient_layout(func(input, *args, **kwargs))

    def _run_max_pool(self, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if func is F.max_pool2d and pooling.prefers_max_pool_2x2(input, *args, **kwargs):
            output = pooling.max_pool_2x2(input)
        else:
            output = func(input, *args, **kwargs)
        if self._tracker.record_consumer(input, "relu", Consumer()):
            output = output.relu()
        return layout.match_gradient_layout(output)

    def _run_mean(self, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        backward = None
        if layout.is_channels_last(input) and pooling.is_global_mean(func, input, *args, **kwargs):
            backward = partial(pooling.compute_global_mean_gradient, shape=input.shape)
        return _apply_with_backward(lambda x: func(x, *args, **kwargs), backward, input)

    def _run_group_norm(self, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not _prefers_float32_group_norm(input):
            return func(input, *args, **kwargs)
        return layout.match_gradient_layout(func(input.float(), *args, **kwargs).to(input.dtype))

    def _run_view(self, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return func(input, *args, **kwargs)
        except RuntimeError:  # x.view(len(x), -1) of a channels-last tensor
            return func(input.contiguous(), *args, **kwargs)

    def _run_attention(self, func: Any, *args: Any, **kwargs: Any) -> Tensor:
        names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
        arguments = dict(zip(names, args, strict=False)) | kwargs
        key = arguments["key"]
        is_unsupported = any(arguments.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
        if is_unsupported or not attention.prefers_explicit_attention(key, key.shape[-2], self._dtype):
            return func(*args, **kwargs)
        query, key, value = (arguments[name].to(self._dtype) for name in names[:3])
        return attention.compute_attention(query, key, value, arguments.get("attn_mask"), arguments.get("scale"))

    def _run_multi_head_attention(self, func: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
        need_weights = kwargs.get("need_weights", True)
        if not need_weights and attention.prefers_explicit_attention(key, len(key), self._dtype):
            # torch computes attention with explicit products if it has to return the weights.
            kwargs |= {"need_weights": True, "average_attn_weights": False}
        output, weights = func(query, key, *map(self._cast_weight, args), **kwargs)
        return output, weights if need_weights else None


def _apply_with_backward(forward: Callable[[Tensor], Tensor], backward: int8.Backward | None, input: Tensor) -> Tensor:
    """Return `forward(input)`, with `backward` as its input gradient unless that is `None`."""
    if backward is None or not input.requires_grad:
        return forward(input)
    return _CustomBackward.apply(input, forward, backward)


class _CustomBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, forward: Callable[[Tensor], Tensor], backward: int8.Backward) -> Tensor:
        ctx.function = backward
        # A linear layer can return a view, and autograd forbids an in-place ReLU on a view that is created here.
        return forward(input).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return ctx.function(gradients[0]), None, None


def _prefers_float32_group_norm(input: Tensor) -> bool:
    return input.is_cpu and input.requires_grad and input.dtype == torch.bfloat16


def _are_parameters(weight: Tensor, bias: Tensor | None) -> bool:
    return type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)


def _create_alias(tensor: Tensor) -> Tensor:
    """Return a new tensor object on the same storage, so that reads of the two can be told apart."""
    # With an ordinary view, the in-place ReLU that often follows would copy its gradient.
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


_ACTIVATIONS = (F.silu, F.gelu, F.elu, F.leaky_relu, F.hardtanh, F.hardswish, F.mish)
_REWRITES: dict[Any, Callable[..., Any]] = {
    F.linear: _FusionMode._run_linear,
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _FusionMode._run_convolution),
    F.group_norm: _FusionMode._run_group_norm,
    F.batch_norm: _FusionMode._run_batch_norm,
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), _FusionMode._run_relu),
    **dict.fromkeys(_ACTIVATIONS, _FusionMode._run_activation),
    **dict.fromkeys((F.max_pool1d, F.max_pool2d, F.max_pool3d), _FusionMode._run_max_pool),
    **dict.fromkeys((*pooling.MEANS, *pooling.ADAPTIVE_POOLS), _FusionMode._run_mean),
    Tensor.view: _FusionMode._run_view,
    F.scaled_dot_product_attention: _FusionMode._run_attention,
    F.multi_head_attention_forward: _FusionMode._run_multi_head_attention,
}
