"""The strategy-independent interface through which callbacks access a model's parameters.

A function described as collective must be called by all ranks, equally often and in the same order.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_adv.methods.weight_perturbation import WeightPerturbation
from lightning_adv.utils.torch_compat import get_local_parameters

ParameterRef = tuple[nn.Module, str]
"""A module and the name of one of its direct parameters."""


class FullParameter(NamedTuple):
    """One unsharded parameter."""

    refs: list[ParameterRef]
    """Where it is registered. A tied parameter has several references."""
    value: Tensor
    """Its value in the stored dtype, detached."""
    optimizer_parameter: Tensor
    """The tensor that an optimizer updates. Under FSDP it is a shard, or a flat shard of several parameters."""
    compute_dtype: torch.dtype
    """The dtype that the strategy casts it to for the forward pass."""


class StrategyAdapter:
    """The adapter for one device or DDP, where each rank holds the full model and passes need no communication."""

    has_full_weights = True
    """Whether all parameters are in memory at once inside `gather_parameters()`."""
    input_dtype: torch.dtype | None = None
    """The dtype that the strategy casts a batch to before the step."""

    def gather_parameters(self, on_demand: bool = False) -> AbstractContextManager[Any]:
        """Return a context in which each rank may run any number of passes, including zero. Collective.

        Args:
            on_demand: Gather a sharded parameter only when a pass reads it, even if the full model fits in memory.
        """
        return nullcontext()

    def synchronize_ranks(self) -> None:
        """Wait until all ranks have finished their passes. Required before a collective in `gather_parameters()`."""

    def create_weight_perturbation(self) -> WeightPerturbation:
        """Create the object that perturbs the stored weights, given those visible in `gather_parameters()`."""
        return WeightPerturbation()

    def get_full_parameters(self, modules: list[nn.Module]) -> Iterable[FullParameter]:
        """Yield the direct parameters of `modules`. Collective; iterate outside `gather_parameters()`."""
        return [
            FullParameter(refs, parameter.detach(), parameter, parameter.dtype)
            for parameter, refs in find_parameter_refs(modules).items()
        ]


class ShardedUnit(ABC):
    """Parameters that FSDP gathers together. Each list attribute has one entry per parameter."""

    refs: list[list[ParameterRef]]
    optimizer_parameters: list[Tensor]
    shapes: list[torch.Size]
    compute_dtypes: list[torch.dtype]

    @property
    def byte_count(self) -> int:
        """The size of the gathered parameters."""
        return sum(
            shape.numel() * dtype.itemsize for shape, dtype in zip(self.shapes, self.compute_dtypes, strict=True)
        )

    @abstractmethod
    def refresh(self) -> None:
        """Reshard the unit and look its parameters up again, since their storage can be replaced between steps."""

    @abstractmethod
    def gather(self) -> list[Tensor]:
        """Return detached copies of the full parameters in `compute_dtypes`. Collective."""

    @abstractmethod
    def gather_uncast(self) -> list[Tensor]:
        """Return the full parameters in their stored dtypes. Collective."""

    @abstractmethod
    def get_local_shard(self, index: int) -> Tensor:
        """Return a writable view of this rank's shard of parameter `index`."""

    @abstractmethod
    def slice_local_shard(self, index: int, full: Tensor) -> Tensor:
        """Return this rank's shard of `full`, which has the shape of parameter `index`."""

    @abstractmethod
    def bypass_fsdp(self) -> AbstractContextManager[None]:
        """Return a context in which passes skip FSDP's hooks, apart from its casts of inputs and outputs."""


def find_parameter_refs(modules: Iterable[nn.Module]) -> dict[Tensor, list[ParameterRef]]:
    """Map each direct parameter of `modules` to its references among them."""
    refs: dict[Tensor, list[ParameterRef]] = {}
    for module in modules:
        for name, parameter in get_local_parameters(module).items():
            if parameter is not None:
                refs.setdefault(parameter, []).append((module, name))
    return refs
