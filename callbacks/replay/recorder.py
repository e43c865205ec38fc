"""Recording a `Trace` while a step runs."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lightning_adv.adapters.embedding import find_layer
from lightning_adv.callbacks.replay.snapshot import RandomState, find_captured_variables
from lightning_adv.callbacks.replay.trace import (
    DROPOUT_NAMES,
    AutocastState,
    Node,
    Trace,
    Value,
    find_tensors,
    iterate_tensors,
    map_leaves,
)
from lightning_adv.utils.batches import Path
from lightning_adv.utils.torch_compat import (
    MODULE_CALL_OVERRIDE,
    get_current_function_mode,
    get_local_buffers,
    get_module_call,
    is_compiled,
)

_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "iand", "ior", "imod")
)
_EXPORT_NAMES = frozenset({"numpy", "__array__", "__dlpack__"})
_DTYPE_NAMES = frozenset({"dtype", "is_floating_point"})
_TEMPLATE_NAMES = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
"""Methods that read only the metadata of their second argument."""
_METADATA_TYPES = frozenset({torch.Size, int, bool, float, str, torch.dtype, torch.device})


class ModuleIndex:
    """Decides which submodules of `root` a trace holds as single nodes.

    The recorder follows the batch into each module until it reaches a layer, because augmentation can be anywhere
    before that. From there on, modules with parameters are single nodes.

    Args:
        root: The user's module.
        embedding: The name of the layer whose output is perturbed, which is never entered.
        is_shallow: Enter no module that has parameters, as FSDP requires.
        enters_compiled: Whether to enter compiled modules, which is only possible while they run eagerly.
        entered_modules: Modules to enter even after the first layer.
    """

    def __init__(
        self,
        root: LightningModule,
        embedding: str | None = None,
        *,
        is_shallow: bool = False,
        enters_compiled: bool = True,
        entered_modules: Collection[nn.Module] = (),
    ) -> None:
        self.device_type = root.device.type
        self.modules = list(root.modules())
        schedulers = [config.scheduler for config in root.trainer.lr_scheduler_configs]
        self.external_state = [*find_captured_variables(root), *root.trainer.optimizers, *schedulers]
        """What a step can change outside the module."""
        self.has_compiled_modules = any(map(is_compiled, self.modules))
        self.with_parameters: set[nn.Module] = set()
        self.atomic = set() if embedding is None else {find_layer(root, embedding)}
        self.intercepted: set[nn.Module] = set()
        """The modules whose calls the recorder has to see."""
        self._is_shallow = is_shallow
        self._enters_compiled = enters_compiled
        for child in root.children():
            self._add_module(child)
        self.intercepted -= set(entered_modules) - self.atomic

    def _add_module(self, module: nn.Module) -> None:
        has_parameters = any(map(_owns_weights, module.modules()))
        is_opaque = isinstance(module, torch.jit.ScriptModule) or (is_compiled(module) and not self._enters_compiled)
        is_builtin = not is_opaque and str(getattr(type(module).forward, "__module__", "")).startswith(
            ("torch.nn.", "torch.ao.")
        )
        is_layer = has_parameters and (self._is_shallow or (is_builtin and not isinstance(module, nn.Sequential)))
        is_metric = isinstance(module, Metric) and not module.is_differentiable
        if has_parameters:
            self.with_parameters.add(module)
        if is_opaque or is_layer or is_metric or has_running_statistics(module):
            self.atomic.add(module)
        if module in self.atomic or has_parameters:
            self.intercepted.add(module)
        if not is_opaque:
            for child in module.children():
                self._add_module(child)


class Recorder(TorchFunctionMode):
    """Records the operations that depend on `batch` or on parameters.

    Args:
        index: The submodules of the user's module.
        batch: The batch that the step receives.
        is_replayable: Whether to copy constants, which the step can overwrite later.
        is_reversible: Whether to keep what `undo_writes` needs.
        random_state: With it, `trace.draws_random_numbers` is set.
        on_backward: Called in place of `loss.backward()`, with the loss and a function that runs the backward pass.
        output_templates: A cache of output shapes. A layer that it knows is skipped, and returns zeros.
    """

    def __init__(
        self,
        index: ModuleIndex,
        batch: Any,
        *,
        is_replayable: bool = False,
        is_reversible: bool = False,
        random_state: RandomState | None = None,
        on_backward: Callable[[Tensor, Callable[[], Any]], Any] | None = None,
        output_templates: dict[Hashable, Any] | None = None,
    ) -> None:
        super().__init__()
        self.trace = Trace()
        self.is_paused = False
        self._index = index
        self._is_replayable = is_replayable
        self._is_reversible = is_reversible
        self._random_state = random_state
        self._fingerprint = random_state and random_state.compute_fingerprint()
        self._on_backward = on_backward
        self._output_templates = output_templates
        self._initial_autocast = self._get_autocast_state()
        self._counter = count()
        self._values: dict[int, Value] = {}
        self._undo_actions: list[Callable[[], Any]] = []
        for path, tensor in find_tensors(batch).items():
            self.trace.entries[path] = self._add_value(tensor, frozenset({path}))

    @contextmanager
    def record(self) -> Iterator[None]:
        """Return a context that records. The traced tensors stay alive, so that their ids stay unique."""
        # Without patch_attribute, which would cost a small model several percent of its step.
        originals = {module: vars(module).get(MODULE_CALL_OVERRIDE) for module in self._index.intercepted}
        for module in originals:
            vars(module)[MODULE_CALL_OVERRIDE] = partial(self._call_module, module, get_module_call(module))
        try:
            with self:
                yield
        finally:
            self._on_backward = None  # It can refer back to the recorder.
            for module, original in originals.items():
                if original is None:
                    vars(module).pop(MODULE_CALL_OVERRIDE, None)
                else:
                    vars(module)[MODULE_CALL_OVERRIDE] = original
        self._check_random_state()

    def get_value(self, tensor: Any) -> Value | None:
        """Return the current `Value` of a traced tensor."""
        return self._values.get(id(tensor))

    def undo_writes(self) -> None:
        """Undo the recorded in-place operations and attribute assignments, such as `tensor.grad = None`."""
        while self._undo_actions:
            self._undo_actions.pop()()

    def call_paused(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` without recording."""
        was_paused = self.is_paused
        # Leaving the mode removes its overhead, and keeps it out of compiled code.
        is_innermost = get_current_function_mode() is self
        self.is_paused = True
        if is_innermost:
            self.__exit__(None, None, None)
        try:
            return function(*args, **kwargs)
        finally:
            self.is_paused = was_paused
            if is_innermost:
                self.__enter__()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        elif name == "__set__":
            return self._set_attribute(func, *args)
        elif name == "backward" and self._on_backward is not None:
            return self._on_backward(next(iterate_tensors(args)), partial(self.call_paused, func, *args, **kwargs))
        is_in_place = name in _IN_PLACE_OPERATORS or (name[-1:] == "_" and name[-2:] != "__") or kwargs.get("inplace")
        if is_in_place and args:
            return self._record_write(func, name, args, kwargs)
        result = self._call_function(func, name, args, kwargs)
        if name in _EXPORT_NAMES or name in _DTYPE_NAMES:
            self._note_inspection(name, args[0])
        elif type(result) not in _METADATA_TYPES and not (name.endswith("_like") or name.startswith("new")):
            self._add_outputs(self._create_node(func, name, args, kwargs), result)
        return result

    def _call_function(self, function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in DROPOUT_NAMES:
            return self._call_stochastic(function, args, kwargs)
        return function(*args, **kwargs)

    def _call_stochastic(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a layer or dropout, whose random draws are part of the network and not of the augmentation."""
        self._check_random_state()
        result = function(*args, **kwargs)
        self._fingerprint = self._random_state and self._random_state.compute_fingerprint()
        return result

    def _check_random_state(self) -> None:
        if self._random_state is not None and self._random_state.compute_fingerprint() != self._fingerprint:
            self.trace.draws_random_numbers = True
            self._random_state = None

    def _call_module(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.is_paused:
            return call(*args, **kwargs)
        if module not in self._index.atomic:
            values = map(self.get_value, iterate_tensors((args, kwargs)))
            if not any(value is not None and value.is_activation for value in values):
                return call(*args, **kwargs)
        return self.call_paused(self._record_module, module, call, args, kwargs)

    def _record_module(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        node = self._create_node(module, "", args, kwargs)
        if self._output_templates is not None:
            call = partial(self._call_or_skip, self._output_templates, module, call)
        result = self._call_stochastic(call, args, kwargs)
        self._add_outputs(node, result)
        return result

    def _call_or_skip(
        self, templates: dict[Hashable, Any], module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        key = module, *(tensor.shape for tensor in iterate_tensors((args, kwargs)))
        if key in templates:
            return map_leaves(templates[key], Tensor, torch.zeros_like)
        result = call(*args, **kwargs)
        templates[key] = map_leaves(result, Tensor, lambda tensor: tensor.new_zeros(()).expand(tensor.shape))
        return result

    def _record_write(self, function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        for tensor in iterate_tensors(args[0]):
            value = self.get_value(tensor)
            if self._is_reversible and not (value is not None and value.is_activation):
                self._undo_actions.append(partial(_restore_tensor, tensor, tensor.data, tensor.detach().clone()))
        target = self.get_value(args[0])
        # A replay must not repeat a write to parameters, such as weight clipping or an EMA update.
        writes_parameters = isinstance(args[0], nn.Parameter | list | tuple) or (target and not target.sources)
        node = None if writes_parameters else self._create_node(function, name, args, kwargs, is_in_place=True)
        result = self._call_function(function, name, args, kwargs)
        self._add_outputs(node, args[0])
        return result

    def _set_attribute(self, setter: Any, tensor: Tensor, value: Any) -> None:
        if self._is_reversible:
            self._undo_actions.append(partial(setter, tensor, setter.__self__.__get__(tensor)))
        setter(tensor, value)

    def _note_inspection(self, name: str, tensor: Tensor) -> None:
        value = self.get_value(tensor)
        if value is not None and value.is_data:
            self.trace.exports_data |= name in _EXPORT_NAMES and tensor.ndim > 1
            self.trace.reads_uint8_dtype |= name in _DTYPE_NAMES and tensor.dtype == torch.uint8

    def _create_node(
        self, function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any], is_in_place: bool = False
    ) -> Node | None:
        """Return a node for the call, or `None` if its result is a constant."""
        if name in _TEMPLATE_NAMES:
            args = (args[0], *map_leaves(args[1:], Tensor, Tensor.detach))
        inputs: list[Value] = []
        has_parameters = function in self._index.with_parameters
        has_untraced_input = False

        def substitute(tensor: Tensor) -> Value | Tensor:
            nonlocal has_parameters, has_untraced_input
            if (value := self._values.get(id(tensor))) is not None:
                inputs.append(value)
                return value
            has_parameters |= isinstance(tensor, nn.Parameter)
            has_untraced_input |= tensor.grad_fn is not None
            return tensor

        args = map_leaves(args, Tensor, substitute)
        kwargs = map_leaves(kwargs, Tensor, substitute)
        if not inputs and not has_parameters:
            return None
        if self._is_replayable:
            args, kwargs = map_leaves((args, kwargs), Tensor, _copy_constant)
        autocast = self._get_autocast_state()
        return Node(
            function,
            name,
            args,
            kwargs,
            inputs,
            has_parameters=has_parameters,
            has_untraced_input=has_untraced_input,
            is_in_place=is_in_place,
            is_grad_enabled=torch.is_grad_enabled(),
            autocast=None if autocast == self._initial_autocast else autocast,
        )

    def _add_outputs(self, node: Node | None, result: Any) -> None:
        if node is None:
            return
        sources = frozenset().union(*(value.sources for value in node.inputs))
        uses_parameters = node.has_parameters or any(value.uses_parameters for value in node.inputs)
        node.outputs = [self._add_value(tensor, sources, uses_parameters) for tensor in iterate_tensors(result)]
        if node.outputs:
            self.trace.nodes.append(node)

    def _add_value(self, tensor: Tensor, sources: frozenset[Path], uses_parameters: bool = False) -> Value:
        value = self._values[id(tensor)] = Value(next(self._counter), tensor, sources, uses_parameters)
        return value

    def _get_autocast_state(self) -> AutocastState:
        device_type = self._index.device_type
        return AutocastState(device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type))


def call_unrecorded[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Call `function`, and keep it out of the trace if a step is being recorded."""
    mode = get_current_function_mode()
    return mode.call_paused(function, *args) if isinstance(mode, Recorder) else function(*args)


def has_running_statistics(module: nn.Module) -> bool:
    """Return whether `module` is a normalization layer that updates its statistics in train mode."""
    return "running_mean" in get_local_buffers(module)


def _owns_weights(module: nn.Module) -> bool:
    # FSDP replaces a layer's parameters with plain attributes.
    has_weights = next(module.parameters(recurse=False), None) is not None or "weight" in vars(module)
    return has_weights or has_running_statistics(module)


def _copy_constant(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()


def _restore_tensor(tensor: Tensor, data: Tensor, saved: Tensor) -> None:
    tensor.data = data  # Reverts an in-place change of shape.
    data.copy_(saved)
