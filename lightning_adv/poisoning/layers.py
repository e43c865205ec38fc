"""Selecting hidden layers of an arbitrary model, and pooling their outputs to a few features per example."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import dropwhile, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_adv.utils.rng import create_keyed_generator
from lightning_adv.utils.torch_compat import force_eager

_LAYER_COUNT = 4
_MAX_WIDTH = 256
_PASS_THROUGH_LAYERS = (nn.Flatten, nn.Unflatten, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


@dataclass(frozen=True)
class LayerCall:
    """One call of a submodule. A shared activation module is called several times per forward pass."""

    name: str
    call_index: int
    channels_first: bool


def validate_layer_names(model: nn.Module, layer: str | Sequence[str] | None) -> list[str]:
    """Return `layer` as a list of names of submodules of `model`."""
    names = [layer] if isinstance(layer, str) else list(layer or ())
    known = [name for name, _ in model.named_modules() if name]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"The model has no layer {unknown[0]!r}. Its layers are: {', '.join(known)}.")
    return names


def select_layer_calls(
    model: nn.Module, run_forward: Callable[[], Any], batch_size: int, names: list[str]
) -> list[LayerCall]:
    """Return the last call of each of `names` or, without names, evenly spaced hidden layers from first to last."""
    modules = dict(model.named_modules())
    calls: list[LayerCall] = []
    channels_first = False

    def record_call(name: str, call_index: int, output: Any) -> None:
        nonlocal channels_first
        if _has_weights(modules[name]):  # Only convolutions put the channels first.
            channels_first = hasattr(modules[name], "kernel_size")
        if isinstance(output, Tensor) and output.is_floating_point() and output.shape[:1] == (batch_size,):
            calls.append(LayerCall(name, call_index, channels_first))

    with _hook_outputs(model, set(modules), record_call):
        run_forward()
    last_calls = {call.name: call for call in calls}
    if missing := [name for name in names if name not in last_calls]:
        raise ValueError(f"Layer {missing[0]!r} returns no tensor with one row per example in the forward pass.")
    if names:
        return [last_calls[name] for name in names]

    def is_computing_layer(module: nn.Module) -> bool:
        return _has_weights(module) or not (isinstance(module, _PASS_THROUGH_LAYERS) or list(module.children()))

    # A hidden layer is the last output before the next layer with weights.
    calls = [call for call in calls if is_computing_layer(modules[call.name])]
    calls = list(dropwhile(lambda call: not _has_weights(modules[call.name]), calls)) or calls
    hidden = [call for call, next_call in pairwise(calls) if _has_weights(modules[next_call.name])] or calls[-1:]
    if not hidden:
        raise ValueError("The audit reads the outputs of submodules, and the model calls none.")
    return [hidden[index] for index in torch.linspace(0, len(hidden) - 1, _LAYER_COUNT).round().long().unique()]


def compute_layer_features(model: nn.Module, run_forward: Callable[[], Any], calls: list[LayerCall]) -> list[Tensor]:
    """Return the pooled output of each of `calls`, of shape (batch_size, at most 256)."""
    features: dict[LayerCall, Tensor] = {}

    def store_features(name: str, call_index: int, output: Tensor) -> None:
        for call in calls:
            if (call.name, call.call_index) == (name, call_index):
                features[call] = _pool_output(output, call.channels_first)

    with _hook_outputs(model, {call.name for call in calls}, store_features):
        run_forward()
    if skipped := [call.name for call in calls if call not in features]:
        raise ValueError(f"The model skips layer {skipped[0]!r} for some batches. Pass another in layer=.")
    return [features[call] for call in calls]


def _pool_output(output: Tensor, channels_first: bool) -> Tensor:
    """Return each channel's maximum over positions, which shows small triggers, and its mean, for faint ones."""
    if output.ndim <= 2:
        pooled = output.reshape(len(output), -1).to(torch.float32, copy=True)
    else:
        positions = (output.movedim(1, -1) if channels_first else output).flatten(1, -2)
        pooled = positions.mean(1, dtype=torch.float32)
        if positions.shape[1] > 1:
            pooled = torch.cat([positions.amax(1), pooled], 1)
    if pooled.shape[1] <= _MAX_WIDTH:
        return pooled
    return pooled @ _get_random_projection(pooled.shape[1]).to(pooled)


@cache
def _get_random_projection(width: int) -> Tensor:
    generator = create_keyed_generator("cpu", "audit", width)
    return torch.randn(width, _MAX_WIDTH, generator=generator, dtype=torch.float32)


def _has_weights(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) or getattr(getattr(module, "weight", None), "ndim", 0) > 1


@contextmanager
def _hook_outputs(model: nn.Module, names: set[str], callback: Callable[[str, int, Any], None]) -> Iterator[None]:
    """Call `callback(name, call_index, output)` after each call of those submodules. Of a tuple it gets the first."""
    call_counts: Counter[str] = Counter()

    def hook(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        with torch.autocast(first.device.type if isinstance(first, Tensor) else "cpu", enabled=False):
            callback(name, call_counts[name], first)
        call_counts[name] += 1

    with ExitStack() as stack:
        stack.enter_context(force_eager())  # Compiled code ignores hooks that are registered later.
        for name in names:
            stack.enter_context(model.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield
