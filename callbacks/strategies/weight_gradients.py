"""Weight gradients of a model that is gathered on demand, where no rank has the memory for all of them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from lightning_adv.callbacks.strategies.gatherer import ParameterGatherer, ParameterIndex


class ShardedGradientAccumulator:
    """Sums each gradient over the ranks when a backward pass produces it. The sums are stored round-robin.

    It covers the trainable parameters with more than one dimension. Use it inside `gatherer.gather_on_demand()`.
    """

    def __init__(self, gatherer: ParameterGatherer, device: torch.device) -> None:
        self._gatherer = gatherer
        self._device = device
        self._indices = [
            (unit_index, position)
            for unit_index, unit in enumerate(gatherer.units)
            for position, shape in enumerate(unit.shapes)
            if unit.optimizer_parameters[position].requires_grad and len(shape) > 1
        ]
        self._slots = {index: slot for slot, index in enumerate(self._indices)}
        self._sums: dict[int, Tensor] = {}
        self.proxy = torch.zeros((), device=device, requires_grad=True)
        """Represents all sharded parameters among the `inputs` of `torch.autograd.grad`."""

    def accumulate_gradients(self) -> AbstractContextManager[None]:
        """Return the context for the passes. Collective, but the ranks may use different parameters in it."""
        return self._gatherer.install_hooks(self._attach_hook, self._reduce_gradient)

    def iterate_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each full parameter with its summed gradient. Collective."""
        for slot, index in enumerate(self._indices):
            parameter = self._gatherer.fetch_parameter(index)
            total = self._sums.pop(slot) if slot in self._sums else self._create_zeros(slot)
            self._gatherer.synchronize_ranks()
            dist.broadcast(total, slot % dist.get_world_size())
            yield parameter, total

    def _attach_hook(self, index: ParameterIndex, parameter: Tensor) -> Tensor:
        if index not in self._slots:
            return parameter
        return _GradientHook.apply(self.proxy, parameter, partial(self._gatherer.send_tensor, self._slots[index]))

    def _reduce_gradient(self, slot: int, gradient: Tensor | None) -> None:
        total = self._create_zeros(slot)
        if gradient is not None:
            total.add_(gradient)
        owner_rank = slot % dist.get_world_size()
        dist.reduce(total, owner_rank)
        if dist.get_rank() == owner_rank:
            self._sums[slot] = total.add_(self._sums.get(slot, 0))

    def _create_zeros(self, slot: int) -> Tensor:
        unit_index, position = self._indices[slot]
        unit = self._gatherer.units[unit_index]
        return torch.zeros(unit.shapes[position], dtype=unit.compute_dtypes[position], device=self._device)


class _GradientHook(torch.autograd.Function):
    """Passes a parameter's gradient to a callback. A leaf tensor would stay in memory as long as the graph does."""

    @staticmethod
    def forward(ctx: Any, proxy: Tensor, parameter: Tensor, callback: Callable[[Tensor], None]) -> Tensor:
        ctx.callback = callback
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.callback(gradients[0])
        return None, None, None
