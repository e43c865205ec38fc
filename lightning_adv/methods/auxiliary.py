"""Running some layers of a model with a second set of parameters and buffers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_adv.utils import torch_compat
from lightning_adv.utils.patching import patch_attribute


@dataclass(eq=False)
class AuxiliaryLayer:
    """The auxiliary tensors of one layer, by attribute name. The layer's other tensors are shared."""

    layer: nn.Module
    tensors: dict[str, Tensor] = field(default_factory=dict)
    compute_dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    _replica: nn.Module | None = field(default=None, init=False, repr=False)
    """One object for all batches, because a compiled graph is guarded on its identity."""

    def add_tensor(self, name: str, value: Tensor, compute_dtype: torch.dtype) -> None:
        """Register `value` as the auxiliary version of the layer's parameter or buffer `name`."""
        name = name.removesuffix("_orig")  # Pruning renames `weight` to `weight_orig`.
        self.tensors[name] = value
        self.compute_dtypes[name] = compute_dtype

    def create_forward(self) -> Callable[..., Any]:
        """Return a replacement for the layer's `forward` that uses the auxiliary tensors."""
        layer = self.layer
        fresh_copy = torch_compat.copy_without_tensors(layer)
        if self._replica is None:
            self._replica = fresh_copy
        replica = self._replica
        vars(replica).update(vars(fresh_copy))
        for name, tensor in self.tensors.items():
            mask = getattr(layer, f"{name}_mask", None)
            vars(replica)[name] = (tensor if mask is None else tensor * mask).to(self.compute_dtypes[name])
        names = {"training", *torch_compat.get_local_parameters(layer), *torch_compat.get_local_buffers(layer)}
        shared_names = {name.removesuffix("_orig") for name in names} - self.tensors.keys()
        function = getattr(layer.forward, "__func__", type(layer).forward)
        return partial(_run_replica, function, replica, layer, tuple(sorted(shared_names)))


class AuxiliaryLayers(list[AuxiliaryLayer]):
    """The auxiliary version of each layer in `Method.twinned_layers`."""

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the layers compute with their auxiliary tensors."""
        with ExitStack() as stack:
            # FSDP reassigns the parameters on entering each unit, so `forward` is replaced instead of the tensors.
            for auxiliary in self:
                stack.enter_context(patch_attribute(auxiliary.layer, "forward", auxiliary.create_forward()))
            yield

    @contextmanager
    def forbid_recomputation(self) -> Iterator[None]:
        """Raise if a layer that may differ from its auxiliary version runs. For use around the backward pass."""
        with ExitStack() as stack:
            for auxiliary in self:
                layer = auxiliary.layer
                if layer.training or any(isinstance(tensor, nn.Parameter) for tensor in auxiliary.tensors.values()):
                    stack.enter_context(patch_attribute(layer, "forward", partial(_raise_recomputation_error, layer)))
            yield

    def get_buffers(self) -> list[Tensor]:
        """Return the auxiliary tensors that are not parameters, such as running statistics."""
        tensors = (tensor for auxiliary in self for tensor in auxiliary.tensors.values())
        return [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)]


def _run_replica(
    function: Callable[..., Any],
    replica: nn.Module,
    layer: nn.Module,
    shared_names: tuple[str, ...],
    *args: Any,
    **kwargs: Any,
) -> Any:
    for name in shared_names:
        replica.__dict__[name] = getattr(layer, name)
    return function(replica, *args, **kwargs)


def _raise_recomputation_error(layer: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"A {type(layer).__name__} with auxiliary tensors ran during the backward pass, as under activation "
        "checkpointing, where it is unknown which set of tensors applies. Move such layers out of checkpointed blocks, "
        "or use another method."
    )
