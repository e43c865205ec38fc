"""Reads and replaces the output of a token model's embedding layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn


class StopForward(BaseException):
    """Ends a forward pass early. It is not an `Exception`, so that a model does not catch it by accident."""


def find_layer(model: nn.Module, name: str) -> nn.Module:
    """Return the submodule of `model` with the dotted `name`."""
    try:
        return model.get_submodule(name)
    except AttributeError:
        names = [path for path, module in model.named_modules() if isinstance(module, nn.Embedding)]
        raise ValueError(f"The model has no layer {name!r}. Its embedding layers are {names}.") from None


@contextmanager
def transform_first_output(layer: nn.Module, transform: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Apply `transform` to the output of the next call of `layer`. Later calls, as for a second text, are unchanged."""
    pending = [transform]
    with layer.register_forward_hook(lambda _module, _args, output: pending.pop()(output) if pending else None):
        yield


def capture_first_output(layer: nn.Module, run_model: Callable[[], Any], batch_size: int) -> Tensor:
    """Return the first output of `layer` during `run_model`, which is stopped there. Shape: (batch_size, ...)."""
    outputs: list[Tensor] = []

    def capture(output: Tensor) -> Tensor:
        outputs.append(output)
        raise StopForward

    with transform_first_output(layer, capture), suppress(StopForward):
        run_model()
    if not outputs or not isinstance(outputs[0], Tensor) or len(outputs[0]) != batch_size:
        raise ValueError(
            "embedding= must name a layer that the forward pass calls and that returns one tensor with "
            f"batch_size={batch_size} in its first dimension. This {type(layer).__name__} does not."
        )
    return outputs[0].detach()
