"""Units of `FullyShardedDataParallel`, which has no public API for gathering parameters outside a pass."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
lazy from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_adv.callbacks.strategies.base import ShardedUnit
from lightning_adv.callbacks.strategies.fsdp_compat import read_flat_layout
from lightning_adv.utils.batches import cast_floats
from lightning_adv.utils.patching import patch_attribute


def find_fsdp1_units(model: nn.Module, device: torch.device) -> list[ShardedUnit]:
    """Return one unit for each FSDP wrapper in `model`."""
    return [_FlatUnit(module, device) for module in model.modules() if isinstance(module, FullyShardedDataParallel)]


def get_input_dtype(module: nn.Module) -> torch.dtype | None:
    """Return the dtype that an FSDP wrapper casts its inputs to, or `None` if `module` does not cast them."""
    if not isinstance(module, FullyShardedDataParallel):
        return None
    policy = module.mixed_precision
    is_root = module.check_is_root()  # Also runs FSDP's lazy initialization, which casts the buffers.
    return policy.param_dtype if policy.cast_forward_inputs or (is_root and policy.cast_root_forward_inputs) else None


class _FlatUnit(ShardedUnit):
    def __init__(self, wrapper: FullyShardedDataParallel, device: torch.device) -> None:
        self._wrapper = wrapper
        self._device = device
        self._is_bypassed = False
        input_dtype = get_input_dtype(wrapper)
        fsdp_forward = wrapper.forward

        @functools.wraps(wrapper.module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if not self._is_bypassed:  # An interceptor of this function can outlive the bypass.
                return fsdp_forward(*args, **kwargs)
            args, kwargs = cast_floats((args, kwargs), input_dtype)
            return wrapper.module(*args, **kwargs)

        self._forward = forward

    def refresh(self) -> None:
        self._layout = read_flat_layout(self._wrapper)
        self.refs = self._layout.refs
        self.optimizer_parameters = self._layout.optimizer_parameters
        self.shapes = [view.shape for view in self._layout.views]
        dtype = self._wrapper.mixed_precision.param_dtype or self._layout.local_shard.dtype
        self.compute_dtypes = [dtype] * len(self.refs)

    def gather(self) -> list[Tensor]:
        return self._gather_as(self.compute_dtypes[0])

    def gather_uncast(self) -> list[Tensor]:
        return self._gather_as(self._layout.local_shard.dtype)

    def get_local_shard(self, index: int) -> Tensor:
        offset = self._get_local_offset(index)
        return self._layout.local_shard[max(offset, 0) : max(offset + self.shapes[index].numel(), 0)]

    def slice_local_shard(self, index: int, full: Tensor) -> Tensor:
        view = self._layout.views[index]
        flat = full.new_empty(full.numel())
        flat.as_strided(view.shape, view.stride()).copy_(full)
        start = max(-self._get_local_offset(index), 0)
        return flat[start : start + len(self.get_local_shard(index))]

    @contextmanager
    def bypass_fsdp(self) -> Iterator[None]:
        with patch_attribute(self._wrapper, "forward", self._forward), patch_attribute(self, "_is_bypassed", True):
            yield

    def _gather_as(self, dtype: torch.dtype) -> list[Tensor]:
        flat = shard = self._layout.local_shard.to(self._device, dtype, copy=not self._layout.is_sharded)
        if self._layout.is_sharded:
            flat = shard.new_empty(len(shard) * dist.get_world_size(self._wrapper.process_group))
            dist.all_gather_single(flat, shard, self._wrapper.process_group)
        return [flat.as_strided(view.shape, view.stride(), view.storage_offset()) for view in self._layout.views]

    def _get_local_offset(self, index: int) -> int:
        """Return the offset of parameter `index` from the start of this rank's shard. It may be negative."""
        rank = dist.get_rank(self._wrapper.process_group) if self._layout.is_sharded else 0
        return int(self._layout.views[index].storage_offset()) - rank * len(self._layout.local_shard)
