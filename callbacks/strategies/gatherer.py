"""Passes through a sharded model, with a different pass count on each rank.

A pass through FSDP is a sequence of collectives, so unequal pass counts deadlock, and its gradient hooks do not support
a backward pass to the input alone. FSDP is therefore bypassed, and the modules read gathered copies of their weights.
"""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from lightning_adv.callbacks.strategies.fsdp1 import find_fsdp1_units
from lightning_adv.callbacks.strategies.fsdp2 import find_fsdp2_units
from lightning_adv.utils.patching import patch_attribute
from lightning_adv.utils.torch_compat import force_eager, get_local_parameters, override_parameters

ParameterIndex = tuple[int, int]
"""The index of a unit, and the index of a parameter in that unit."""

_DEFAULT_MEMORY_FRACTION = 1 / 16
# A request is a unit index (0 or more), `_NO_REQUEST`, or `_NO_REQUEST - 1 - slot` for a tensor sent to `slot`.
_NO_REQUEST = -1


class ParameterGatherer:
    """Provides a sharded model with full parameters. The constructor and the context managers are collective.

    Args:
        model: The strategy's model, including FSDP wrappers.
        device: The compute device.
        max_bytes: Memory limit for gathered parameters. Two units are always cached, even if they exceed it.
    """

    def __init__(self, model: nn.Module, device: torch.device, max_bytes: float | None) -> None:
        self._device = device
        self._request_group = _get_cpu_group(dist.group.WORLD)
        local_limit = _get_default_limit(device) if max_bytes is None else max_bytes
        self._max_bytes = min(self._gather_integers(int(min(local_limit, 2**62))))
        with self.disable_autograd_modes():
            self.units = find_fsdp1_units(model, device) + find_fsdp2_units(model, device)
        self.refresh_units()
        self.fits_in_memory = sum(unit.byte_count for unit in self.units) <= self._max_bytes
        self._is_active = False
        self._serves_requests = False
        self._cache: OrderedDict[int, list[Tensor]] = OrderedDict()
        self._indices_by_address: dict[int, ParameterIndex] = {}
        self._read_hook: Callable[[ParameterIndex, Tensor], Tensor] | None = None
        self._receive_hook: Callable[[int, Tensor | None], None] | None = None

    def refresh_units(self) -> None:
        """Reshard every unit and look its parameters up again."""
        for unit in self.units:
            unit.refresh()

    @contextmanager
    def disable_autograd_modes(self) -> Iterator[None]:
        """Disable inference mode, gradients and autocast, so that tensors gathered here are usable in any pass."""
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            yield

    @contextmanager
    def gather_all(self) -> Iterator[None]:
        """Gather all parameters on entry. Passes inside the context need no communication."""
        if self._is_active:
            yield
            return
        with self._bypass_fsdp(dict) as tables:
            for unit_index, unit in enumerate(self.units):
                values = self._gather_unit(unit_index) if unit.refs else []
                self._cache[unit_index] = []
                for value, refs, source in zip(values, unit.refs, unit.optimizer_parameters, strict=True):
                    parameter = nn.Parameter(value, source.requires_grad)
                    self._cache[unit_index].append(parameter)
                    for module, name in refs:
                        tables[module][name] = parameter
            yield

    @contextmanager
    def gather_on_demand(self) -> Iterator[None]:
        """Gather a unit whenever a rank reads one of its parameters, in a forward or a backward pass.

        The ranks exchange requests, and all take part in each gather. A rank that has finished its passes keeps serving
        requests until all ranks have finished.
        """
        if self._is_active:
            yield
            return
        with (
            self._bypass_fsdp(_OnDemandParameters) as tables,
            patch_attribute(self, "_serves_requests", True),
            force_eager(),
            torch.autograd.graph.saved_tensors_hooks(self._pack_saved_tensor, self._unpack_saved_tensor),
            self._synchronize_on_exit(),
        ):
            for unit_index, unit in enumerate(self.units):
                for index, refs in enumerate(unit.refs):
                    empty = torch.empty(0, dtype=unit.compute_dtypes[index], device=self._device)
                    placeholder = nn.Parameter(empty, requires_grad=False)
                    for module, name in refs:
                        tables[module][name] = placeholder
                        tables[module].getters[name] = partial(self._read_parameter, (unit_index, index))
            yield

    @contextmanager
    def install_hooks(
        self, read_hook: Callable[[ParameterIndex, Tensor], Tensor], receive_hook: Callable[[int, Tensor | None], None]
    ) -> Iterator[None]:
        """Within `gather_on_demand`, give modules `read_hook(index, parameter)` and enable `send_tensor`."""
        self.synchronize_ranks()
        with (
            patch_attribute(self, "_read_hook", read_hook),
            patch_attribute(self, "_receive_hook", receive_hook),
            self._synchronize_on_exit(),
        ):
            yield

    def send_tensor(self, slot: int, value: Tensor) -> None:
        """Make all ranks call `receive_hook(slot, value)` together, with `None` where a rank sends nothing."""
        self._serve_requests(_NO_REQUEST - 1 - slot, value)

    def synchronize_ranks(self) -> None:
        """Serve other ranks' requests until none is left. Another collective is safe only afterwards."""
        while self._serves_requests and self._serve_requests(_NO_REQUEST):
            pass

    def fetch_parameter(self, index: ParameterIndex) -> Tensor:
        """Within `gather_on_demand`, return a full parameter, gathering its unit unless that is cached."""
        unit_index, position = index
        if unit_index not in self._cache:
            while len(self._cache) > 1 and self._count_bytes(*self._cache, unit_index) > self._max_bytes:
                self._cache.popitem(last=False)
            self._serve_requests(unit_index)
            self._indices_by_address = {
                value.untyped_storage().data_ptr(): cached_index
                for cached_index, value in self._iterate_cache()
                if value.numel()
            }
        self._cache.move_to_end(unit_index)
        return self._cache[unit_index][position]

    def find_index(self, parameter: Tensor) -> ParameterIndex | None:
        """Return the index of a gathered parameter, or `None` for any other tensor."""
        return next((index for index, value in self._iterate_cache() if value is parameter), None)

    def _iterate_cache(self) -> Iterator[tuple[ParameterIndex, Tensor]]:
        for unit_index, values in self._cache.items():
            for position, value in enumerate(values):
                yield (unit_index, position), value

    def _count_bytes(self, *unit_indices: int) -> int:
        return sum(self.units[unit_index].byte_count for unit_index in unit_indices)

    @contextmanager
    def _bypass_fsdp(self, table_type: type) -> Iterator[dict[nn.Module, Any]]:
        """Yield a replacement parameter table for each module with sharded parameters, for the caller to fill."""
        self.refresh_units()
        tables: dict[nn.Module, Any] = {}
        with ExitStack() as stack:
            stack.enter_context(patch_attribute(self, "_is_active", True))
            stack.callback(self._cache.clear)
            self._indices_by_address = {}
            for unit in self.units:
                stack.enter_context(unit.bypass_fsdp())
                for module, name in (ref for refs in unit.refs for ref in refs):
                    if module not in tables:
                        tables[module] = table_type(get_local_parameters(module))
                        stack.enter_context(override_parameters(module, tables[module]))
                    if name in vars(module):  # FSDP stores a view as an instance attribute, which shadows the table.
                        stack.enter_context(patch_attribute(module, name, None))
                        del vars(module)[name]
            yield tables

    def _gather_unit(self, unit_index: int) -> list[Tensor]:
        with self.disable_autograd_modes():
            return self.units[unit_index].gather()

    def _read_parameter(self, index: ParameterIndex) -> Tensor:
        parameter = self.fetch_parameter(index)
        return parameter if self._read_hook is None else self._read_hook(index, parameter)

    def _serve_requests(self, local_request: int, value: Tensor | None = None) -> bool:
        """Serve one request from each rank, and cache the unit that this rank asked for. Return whether any came."""
        requests = sorted(set(self._gather_integers(local_request)) - {_NO_REQUEST})
        for request in requests:
            if request < _NO_REQUEST:
                assert self._receive_hook is not None
                self._receive_hook(_NO_REQUEST - 1 - request, value if request == local_request else None)
            elif request == local_request:
                self._cache[request] = self._gather_unit(request)
            else:
                self._gather_unit(request)
        return bool(requests)

    @contextmanager
    def _synchronize_on_exit(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # Ranks that catch the error must stay in sync. KeyboardInterrupt does not wait.
            self.synchronize_ranks()
            raise
        self.synchronize_ranks()

    def _gather_integers(self, value: int) -> list[int]:
        values = torch.empty(self._request_group.size(), 1, dtype=torch.long, device="cpu")
        dist.all_gather(list(values), torch.tensor([value], device="cpu"), self._request_group)
        return values.flatten().tolist()

    def _pack_saved_tensor(self, saved: Tensor) -> Any:
        """Save a parameter's index instead of its value, so that the autograd graph does not retain the full model."""
        is_dense = type(saved) is Tensor and saved.layout == torch.strided
        index = self._indices_by_address.get(saved.untyped_storage().data_ptr()) if is_dense else None
        if index is None or saved.dtype != self._cache[index[0]][index[1]].dtype:
            return saved.detach()
        return index, saved.shape, saved.stride(), saved.storage_offset()

    def _unpack_saved_tensor(self, packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else self.fetch_parameter(packed[0]).as_strided(*packed[1:])


class _OnDemandParameters(dict[str, Any]):
    """A module's parameter table. A lookup by name gathers the parameter; iteration yields empty placeholders."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.getters: dict[str, Callable[[], Tensor]] = {}

    def __getitem__(self, name: str) -> Any:
        return self.getters[name]() if name in self.getters else super().__getitem__(name)


@lru_cache(maxsize=1)
def _get_cpu_group(world: Any) -> Any:
    """Return a gloo group of all ranks, so that reading a request does not synchronize with an accelerator."""
    return world if "gloo" in dist.get_backend(world) else dist.new_group(backend="gloo")


def _get_default_limit(device: torch.device) -> float:
    if device.type == "cpu":
        total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / dist.get_world_size()
    else:
        total_bytes = torch.get_device_module(device).get_device_properties(device).total_memory
    return _DEFAULT_MEMORY_FRACTION * total_bytes
