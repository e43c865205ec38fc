"""Builds the arguments with which a model is called on a batch."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch import nn

from lightning_adv.utils import batches

Forward = str | Callable[..., Any]
"""The name of a method or submodule, a callable of the input, or a function of `(module, batch)`."""

CallStyle = Literal["input", "input_and_labels", "batch"]
"""What the model receives: the input and its auxiliary entries, those and the labels, or the whole batch."""

_POSITIONAL_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
# Only the entries that tokenizers and processors produce go through `**kwargs`, not an index or a file name.
_AUXILIARY_SUFFIXES = ("_mask", "type_ids", "position_ids")


class ForwardAdapter:
    """Resolves `forward=` and matches the entries of a batch, such as an attention mask, to its parameters."""

    def __init__(self, model: nn.Module, forward: Forward | None) -> None:
        self.model = model
        self.target: Any = model if forward is None else forward
        if isinstance(forward, str):
            self.target = model
            for name in forward.split("."):
                self.target = getattr(self.target, name, None)
        if not callable(self.target):
            raise ValueError(f"forward={forward!r} names no method or submodule of {type(model).__name__}.")
        owner = getattr(self.target, "__self__", None)
        name = getattr(self.target, "__name__", "")
        self.method = (owner, name) if isinstance(owner, nn.Module) and hasattr(owner, name) else None
        """The module and the name of the method that is called, if the target is a method."""
        try:
            parameters = get_parameters(self.target.forward if isinstance(self.target, nn.Module) else self.target)
        except ValueError:  # Built-in functions have no signature.
            parameters = get_parameters(lambda x, /: x)
        kinds = {parameter.kind for parameter in parameters.values()}
        required_count = sum(
            parameter.kind in _POSITIONAL_KINDS and parameter.default is parameter.empty
            for parameter in parameters.values()
        )
        is_function = not (isinstance(forward, str) or isinstance(self.target, nn.Module) or owner is not None)
        self._names = list(parameters)
        self._has_batch_parameter = self._names[:1] in (["batch"], ["sample"])
        self._accepts_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        self._accepts_positional = bool(kinds & {*_POSITIONAL_KINDS, inspect.Parameter.VAR_POSITIONAL})
        self._takes_model_and_batch = is_function and required_count == 2

    def __call__(self, batch: Any, input_path: batches.Path) -> Any:
        """Call the model on a batch that has no labels, in the most likely call style."""
        style: CallStyle = "batch" if self._has_batch_parameter and isinstance(batch, Mapping) else "input"
        function, args, kwargs = self.build_call(batch, input_path, (), style)
        return function(*args, **kwargs)

    def get_call_styles(self) -> tuple[CallStyle, ...]:
        """Return the call styles that the signature allows, the most likely one first."""
        if self._takes_model_and_batch:
            return ("batch",)
        if self._has_batch_parameter:
            return "batch", "input"
        return "input", "input_and_labels", "batch"

    def build_call(
        self, batch: Any, input_path: batches.Path, label_path: batches.Path, style: CallStyle
    ) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """Return the function to call, its positional arguments and its keyword arguments."""
        # A method is looked up in each call, because it can be intercepted temporarily.
        target = self.target if self.method is None else getattr(*self.method)
        if self._takes_model_and_batch:
            return target, (self.model, batch), {}
        container = batches.get_entry(batch, input_path[:-1])
        if style == "batch":
            return target, (container,), {}
        input_key = input_path[-1]
        if isinstance(input_key, int) and style == "input":
            return target, (container[input_key],), {}
        entries = batches.get_entries(container)
        x = entries.pop(input_key)
        kwargs = {
            name: value
            for name, value in entries.items()
            if isinstance(name, str) and (*input_path[:-1], name) != label_path and self._accepts_entry(name)
        }
        if style == "input_and_labels":
            label_name = next((name for name in self._names if name.lower() in batches.LABEL_NAMES), "labels")
            kwargs[label_name] = batches.get_entry(batch, label_path)
        if isinstance(input_key, str) and (input_key in self._names[1:] or not self._accepts_positional):
            return target, (), {input_key: x, **kwargs}
        return target, (x,), kwargs

    def _accepts_entry(self, name: str) -> bool:
        if name.lower() in batches.LABEL_NAMES:
            return False
        return name in self._names or (self._accepts_any_keyword and name.endswith(_AUXILIARY_SUFFIXES))


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function` without evaluating annotations, which may name type-checking imports."""
    return inspect.signature(function, annotation_format=Format.STRING).parameters
