"""Capturing the logits of the user's own forward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.interception import Call, get_tensor_arguments, intercept_method, trace_to_first_layer
from lightning_adv.utils import batches
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.torch_compat import force_eager, is_compiled


class LogitCapture:
    """Takes the logits from the step's pass, so that a loss term needs no second one and BatchNorm updates once.

    It intercepts the methods that map the batch's input to the logits, and so also works inside a compiled step.
    """

    def __init__(self, bound: BoundBatch) -> None:
        sample = bound.take_first(2)
        calls = trace_to_first_layer(sample, sample.x)
        outputs: dict[Call, Any] = {}

        def record_output(call: Call, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            receives_input = _contains_tensor(model_input, args, kwargs)
            output = original(*args, **kwargs)
            if receives_input:
                outputs[call] = output
            return output

        with ExitStack() as stack:
            stack.enter_context(force_eager())
            for call in calls:
                stack.enter_context(intercept_method(call.module, call.name, partial(record_output, call)))
            stack.enter_context(preserve_model_state(bound.adapter.model, sample.x.device))
            batch = stack.enter_context(sample.substitute_input(sample.x.clone()))
            model_input = batches.get_entry(batch, sample.input_path)
            expected = sample.read_output(sample.call_model(batch))
        self._methods: list[tuple[nn.Module, str]] = []
        for call in calls:
            with suppress(KeyError, TypeError, ValueError):
                if torch.equal(sample.read_output(outputs[call]), expected):
                    self._methods.append((call.module, call.name))
            if is_compiled(call.module):  # Intercepting a call inside it would trigger a recompilation.
                break

    @contextmanager
    def capture_logits(self, bound: BoundBatch, batch: Any) -> Iterator[list[Tensor]]:
        """Yield a list that receives the logits of the first pass with gradients on the input of `batch`."""
        captured: list[Tensor] = []
        model_input = batches.get_entry(batch, bound.input_path)

        def call_and_capture(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            is_candidate = not captured and torch.is_grad_enabled() and _contains_tensor(model_input, args, kwargs)
            with bound.capture_logits() as read_logits:
                output = original(*args, **kwargs)
            if is_candidate and not captured:
                store_logits(read_logits, output)
            return output

        @torch.compiler.disable
        def store_logits(read_logits: Callable[[Any], Tensor], output: Any) -> None:
            # In train mode a model can return something else, such as its loss alone.
            with suppress(TypeError, ValueError):
                logits = read_logits(output)
                if logits.shape[1] == bound.info.class_count:
                    captured.append(logits.clone())  # The step can go on to change its logits in place.

        with ExitStack() as stack:
            for module, name in self._methods:
                stack.enter_context(intercept_method(module, name, call_and_capture))
            yield captured


def _contains_tensor(expected: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    tensors = get_tensor_arguments(args, kwargs)
    return any(tensor is expected for tensor in tensors) or any(torch.equal(tensor, expected) for tensor in tensors)
