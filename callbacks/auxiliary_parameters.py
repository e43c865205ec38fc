"""Training and checkpointing the auxiliary tensors of `Method.twinned_layers`, which are not part of the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_adv.callbacks.lightning_compat import wrap_strategy_methods
from lightning_adv.callbacks.strategies.base import ParameterRef, StrategyAdapter
from lightning_adv.callbacks.strategies.fsdp2 import replicate_like, to_full_tensor
from lightning_adv.callbacks.strategies.fsdp_compat import get_module_paths
from lightning_adv.methods.auxiliary import AuxiliaryLayer, AuxiliaryLayers
from lightning_adv.utils.batches import map_tensors
from lightning_adv.utils.patching import patch_attribute

_KEY_PREFIX = "twin/"


class _AuxiliaryParameter(NamedTuple):
    """A trainable auxiliary tensor, and the parameter group of the model parameter that it duplicates."""

    value: Tensor
    optimizer_parameter: Tensor
    """`value`, or a DTensor on the same storage: optimizers and clipping cannot mix DTensors with plain tensors."""
    optimizer: Optimizer
    group_index: int

    @property
    def group_parameters(self) -> list[Tensor]:
        return self.optimizer.param_groups[self.group_index]["params"]


class AuxiliaryParameterManager:
    """Keeps the auxiliary tensors of `layers`, unsharded on every rank.

    An auxiliary parameter joins its model parameter's group only during the optimizer step, which gives it the same
    learning rate, weight decay and clipping. At all other times, strategies and callbacks that look the optimizer's
    parameters up in the model, such as FSDP and `BaseFinetuning`, see an unmodified optimizer.
    """

    def __init__(self, trainer: Trainer, strategy_adapter: StrategyAdapter, layers: list[nn.Module]) -> None:
        self._trainer = trainer
        self._strategy_adapter = strategy_adapter
        self._modules = layers
        self._is_attached = False
        self.layers = AuxiliaryLayers()
        self.load_state({}, {})

    def load_state(self, method_state: dict[str, Any], optimizer_state: Mapping[str, Any]) -> None:
        """Keep the auxiliary tensors in `method_state`. Missing ones are copied from the model before the next step."""
        self._method_state = method_state
        self._optimizer_state = dict(optimizer_state)
        self._parameters: dict[str, _AuxiliaryParameter] = {}
        self._optimizer_layout: list[Any] | None = None

    def get_optimizer_state(self) -> dict[str, Any]:
        """Return the optimizer state of each auxiliary parameter, such as its momentum, as plain tensors."""
        return {key: map_tensors(state, to_full_tensor) for key, state in self._optimizer_state.items()}

    def install(self) -> AbstractContextManager[None]:
        """Return a context in which the strategy trains the auxiliary tensors."""
        if not self._modules:
            return nullcontext()
        return wrap_strategy_methods(
            self._trainer.strategy,
            on_train_batch_start=self._start_batch,
            backward=self._run_backward,
            optimizer_step=self._step_optimizer,
            optimizer_state=self._save_optimizer,
            load_optimizer_state_dict=self._load_optimizers,
        )

    def _start_batch(self, original: Callable[..., None], *args: Any) -> None:
        self._update_layers()
        original(*args)

    def _run_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.layers.forbid_recomputation():
            loss = original(*args, **kwargs)
        self._average_over_ranks()
        for value, target, *_ in self._parameters.values():
            if target is not value and value.grad is not None:
                gradient = replicate_like(target, value.grad)
                target.grad = gradient if target.grad is None else target.grad + gradient
                value.grad = None
        return loss

    def _step_optimizer(self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with self._attach_parameters():
            output = original(optimizer, *args, **kwargs)
        # Under gradient accumulation, Lightning calls `zero_grad` while the parameters are detached.
        for parameter in self._parameters.values():
            if parameter.optimizer is optimizer:
                parameter.optimizer_parameter.grad = None
        return output

    def _save_optimizer(self, original: Callable[..., Any], optimizer: Optimizer) -> Any:
        """Handle a checkpoint that is saved from inside the optimizer step."""
        if not self._is_attached:
            return original(optimizer)
        self._remove_from_optimizers()
        try:
            return original(optimizer)
        finally:
            self._add_to_optimizers()

    def _load_optimizers(self, original: Callable[..., None], checkpoint: Mapping[str, Any]) -> None:
        """Migrate checkpoints of release 0.2, whose optimizer state includes the auxiliary parameters."""
        stored_groups = [group for state in checkpoint.get("optimizer_states", ()) for group in state["param_groups"]]
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        if sum(len(group["params"]) for group in stored_groups) <= sum(len(group["params"]) for group in groups):
            original(checkpoint)
            return
        self._update_layers()
        with self._attach_parameters():
            original(checkpoint)

    def _update_layers(self) -> None:
        """Rebuild `layers` if the parameter groups or `requires_grad` have changed, as in fine-tuning. Collective."""
        groups = {
            id(parameter): (optimizer, group_index)
            for optimizer in self._trainer.optimizers
            for group_index, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
            if parameter.requires_grad
        }
        if list(groups.items()) == self._optimizer_layout:
            return
        self._optimizer_layout = list(groups.items())
        paths = get_module_paths(self._trainer.lightning_module)
        layers = {module: AuxiliaryLayer(module) for module in self._modules}
        sources = {
            ref: source for source in self._strategy_adapter.get_full_parameters(self._modules) for ref in source.refs
        }
        self._parameters = {}
        # In layer order, which is also the order in the optimizer state of release 0.2.
        for module, name in sorted(sources, key=lambda ref: self._modules.index(ref[0])):
            source = sources[module, name]
            key = _format_key(paths, (module, name))
            group = groups.get(id(source.optimizer_parameter))
            if group is None and key not in self._method_state:
                continue
            value = nn.Parameter(self._copy_tensor(key, source.value), requires_grad=group is not None)
            self._method_state[key] = value
            layers[module].add_tensor(name, value, source.compute_dtype)
            if group is not None:
                target = replicate_like(source.optimizer_parameter, value)
                target = value if target is value else nn.Parameter(target)
                self._parameters[key] = _AuxiliaryParameter(value, target, *group)
        for module, layer in layers.items():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if not name.endswith("_mask"):  # A pruning mask applies to both sets of tensors.
                    key = _format_key(paths, (module, name))
                    self._method_state[key] = self._copy_tensor(key, buffer)
                    layer.add_tensor(name, self._method_state[key], buffer.dtype)
        self.layers[:] = layers.values()
        self._convert_optimizer_state()

    def _copy_tensor(self, key: str, source: Tensor) -> Tensor:
        return self._method_state.get(key, source).detach().to(source, copy=True)

    def _convert_optimizer_state(self) -> None:
        """Pass the stored state through `Optimizer.load_state_dict`, which knows each entry's device and dtype."""
        parameters = {key: value for key, value in self._parameters.items() if key in self._optimizer_state}
        for key, parameter in parameters.items():
            convert_entry = partial(_convert_state_entry, parameter.optimizer_parameter)
            self._optimizer_state[key] = map_tensors(self._optimizer_state[key], convert_entry)
        with self._attach_parameters():
            for optimizer in dict.fromkeys(parameter.optimizer for parameter in parameters.values()):
                optimizer.load_state_dict(optimizer.state_dict())

    @contextmanager
    def _attach_parameters(self) -> Iterator[None]:
        self._add_to_optimizers()
        try:
            with patch_attribute(self, "_is_attached", True):
                yield
        finally:
            self._remove_from_optimizers()

    def _add_to_optimizers(self) -> None:
        for key, parameter in self._parameters.items():
            parameter.group_parameters.append(parameter.optimizer_parameter)
            if key in self._optimizer_state:
                parameter.optimizer.state[parameter.optimizer_parameter] = self._optimizer_state[key]

    def _remove_from_optimizers(self) -> None:
        for key, parameter in reversed(self._parameters.items()):
            parameter.group_parameters.pop()  # In place, since L-BFGS keeps a reference to this list.
            if state := parameter.optimizer.state.pop(parameter.optimizer_parameter, None):
                self._optimizer_state[key] = state

    def _average_over_ranks(self) -> None:
        """Average the auxiliary gradients and running statistics in one all-reduce."""
        tensors = [parameter.value.grad for parameter in self._parameters.values() if parameter.value.grad is not None]
        tensors += [buffer for buffer in self.layers.get_buffers() if buffer.is_floating_point()]
        if not tensors or self._trainer.world_size == 1:
            return
        totals = self._trainer.strategy.reduce(torch.cat([tensor.flatten() for tensor in tensors]), reduce_op="sum")
        means = (totals / self._trainer.world_size).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))


def _format_key(paths: Mapping[nn.Module, str], ref: ParameterRef) -> str:
    module, name = ref
    return f"{_KEY_PREFIX}{paths[module]}.{name.removesuffix('_orig')}"  # Pruning renames `weight` to `weight_orig`.


def _convert_state_entry(parameter: Tensor, entry: Tensor) -> Tensor:
    entry = to_full_tensor(entry).clone()
    return replicate_like(parameter, entry) if entry.ndim else entry  # A step count is never a DTensor.
