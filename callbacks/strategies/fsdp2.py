"""Units of `fully_shard`, gathered through its public `unshard` and `reshard` and DTensor's API.

FSDP2's forward hooks are still bypassed. `set_reshard_after_forward` and the related setters could keep the parameters
gathered, but they have no getters, so the user's settings could not be restored.
"""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn
lazy from torch.distributed.fsdp import FSDPModule
lazy from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from lightning_adv.callbacks.strategies import fsdp_compat
from lightning_adv.callbacks.strategies.base import ParameterRef, ShardedUnit, find_parameter_refs
from lightning_adv.utils.batches import cast_floats
from lightning_adv.utils.torch_compat import get_local_parameters, override_parameters


def find_fsdp2_units(model: nn.Module, device: torch.device) -> list[ShardedUnit]:
    """Return one unit for each module that was passed to `fully_shard`. Collective."""
    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for module in modules:
        module.reshard()
    unassigned = [refs for value, refs in find_parameter_refs(model.modules()).items() if isinstance(value, DTensor)]
    units: list[ShardedUnit] = []
    for module in modules:
        # Unsharding reveals which parameters a unit manages, and their dtypes under its precision policy.
        module.unshard()
        unit_refs = [refs for refs in unassigned if not isinstance(_get_parameter(refs), DTensor)]
        unassigned = [refs for refs in unassigned if isinstance(_get_parameter(refs), DTensor)]
        units.append(_Fsdp2Unit(module, device, unit_refs, [_get_parameter(refs).dtype for refs in unit_refs]))
        module.reshard()
    if unassigned:
        owner, name = unassigned[0][0]
        raise ValueError(
            f"{type(owner).__name__}.{name} is still a DTensor after unshard(), as under tensor parallelism, "
            "which the attack does not support. Shard it with fully_shard only."
        )
    return units


def replicate_like(reference: Tensor, value: Tensor) -> Tensor:
    """Wrap `value` without copying as a replicated DTensor on the mesh of `reference`, if that is a DTensor."""
    if not hasattr(reference, "device_mesh"):
        return value
    return DTensor.from_local(value.detach(), reference.device_mesh, [Replicate()] * reference.device_mesh.ndim)


def to_full_tensor(value: Tensor) -> Tensor:
    """Convert a DTensor to a plain tensor, and return any other tensor unchanged."""
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def _get_parameter(refs: list[ParameterRef]) -> Tensor:
    module, name = refs[0]
    return get_local_parameters(module)[name]


class _Fsdp2Unit(ShardedUnit):
    optimizer_parameters: list[Any]

    def __init__(
        self, module: Any, device: torch.device, refs: list[list[ParameterRef]], compute_dtypes: list[torch.dtype]
    ) -> None:
        self._module = module
        self._device = device
        self._policy = fsdp_compat.get_precision_policy(module)
        self.refs = refs
        self.compute_dtypes = compute_dtypes

    def refresh(self) -> None:
        self._module.reshard()
        self._tables = {module: get_local_parameters(module) for refs in self.refs for module, _ in refs}
        self.optimizer_parameters = [_get_parameter(refs) for refs in self.refs]
        self.shapes = [parameter.shape for parameter in self.optimizer_parameters]

    def gather(self) -> list[Tensor]:
        with ExitStack() as stack:
            # FSDP2 writes to the modules' parameter tables, which `ParameterGatherer` has replaced.
            for module, table in self._tables.items():
                stack.enter_context(override_parameters(module, table))
            self._module.unshard()
            stack.callback(self._module.reshard)
            return [_get_parameter(refs).detach().clone() for refs in self.refs]

    def gather_uncast(self) -> list[Tensor]:
        return [parameter.detach().to(self._device).full_tensor() for parameter in self.optimizer_parameters]

    def get_local_shard(self, index: int) -> Tensor:
        return self.optimizer_parameters[index].to_local().detach()

    def slice_local_shard(self, index: int, full: Tensor) -> Tensor:
        parameter = self.optimizer_parameters[index]
        return distribute_tensor(full, parameter.device_mesh, parameter.placements, src_data_rank=None).to_local()

    def bypass_fsdp(self) -> AbstractContextManager[None]:
        return fsdp_compat.replace_fsdp2_hooks(self._module, self._cast_inputs, self._cast_output)

    def _cast_inputs(self, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        return cast_floats((args, kwargs), self._policy.param_dtype if self._policy.cast_forward_inputs else None)

    def _cast_output(self, _module: nn.Module, _args: Any, output: Any) -> Any:
        return cast_floats(output, self._policy.output_dtype)
