"""The strategy adapter for FSDP and FSDP2."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_adv.backends.loss_scaling import declare_input_casts
from lightning_adv.callbacks.lightning_compat import record_fsdp_root
from lightning_adv.callbacks.strategies.base import FullParameter, StrategyAdapter
from lightning_adv.callbacks.strategies.fsdp1 import get_input_dtype
from lightning_adv.callbacks.strategies.gatherer import ParameterGatherer
from lightning_adv.callbacks.strategies.weight_gradients import ShardedGradientAccumulator
from lightning_adv.methods.weight_perturbation import (
    WeightPerturbation,
    compute_summed_gradients,
    find_trainable_matrices,
)


class ShardedStrategyAdapter(StrategyAdapter):
    """Runs passes on gathered copies of the parameters, which may occupy `max_bytes` on each device."""

    def __init__(self, trainer: Trainer, max_bytes: float | None) -> None:
        model = trainer.strategy.model
        assert model is not None
        record_fsdp_root(trainer)
        self._trainer = trainer
        self._gatherer = ParameterGatherer(model, trainer.strategy.root_device, max_bytes)
        self.has_full_weights = self._gatherer.fits_in_memory
        self.input_dtype = get_input_dtype(model)

    @contextmanager
    def gather_parameters(self, on_demand: bool = False) -> Iterator[None]:
        gatherer = self._gatherer
        with ExitStack() as stack:
            if not self._trainer.training and not on_demand:
                stack.enter_context(_use_rank_zero_statistics(self._trainer.lightning_module))
            gathers_all = self.has_full_weights and not on_demand
            stack.enter_context(gatherer.gather_all() if gathers_all else gatherer.gather_on_demand())
            stack.enter_context(declare_input_casts(dtype for unit in gatherer.units for dtype in unit.compute_dtypes))
            yield

    def synchronize_ranks(self) -> None:
        self._gatherer.synchronize_ranks()

    def create_weight_perturbation(self) -> WeightPerturbation:
        return _ShardedWeightPerturbation(self._gatherer, self._trainer.strategy.root_device)

    def get_full_parameters(self, modules: list[nn.Module]) -> Iterator[FullParameter]:
        selected = set(modules)
        sharded = set[Tensor]()
        self._gatherer.refresh_units()
        for unit in self._gatherer.units:
            sharded.update(unit.optimizer_parameters)
            unit_refs = [[ref for ref in refs if ref[0] in selected] for refs in unit.refs]
            if not any(unit_refs):
                continue
            with self._gatherer.disable_autograd_modes():
                values = unit.gather_uncast()
            parameters = map(
                FullParameter, unit_refs, values, unit.optimizer_parameters, unit.compute_dtypes, strict=True
            )
            yield from (parameter for parameter in parameters if parameter.refs)
        for parameter in super().get_full_parameters(modules):
            if parameter.optimizer_parameter not in sharded:
                yield parameter


class _ShardedWeightPerturbation(WeightPerturbation):
    """Each rank perturbs its own shard of a gathered parameter."""

    def __init__(self, gatherer: ParameterGatherer, device: torch.device) -> None:
        super().__init__()
        self._gatherer = gatherer
        self._device = device

    def compute_gradients(
        self, model: nn.Module, compute_loss: Callable[[], Tensor], sum_over_ranks: Callable[[Tensor], Tensor]
    ) -> Iterable[tuple[Tensor, Tensor]]:
        if self._gatherer.fits_in_memory:
            return super().compute_gradients(model, compute_loss, sum_over_ranks)
        accumulator = ShardedGradientAccumulator(self._gatherer, self._device)
        with accumulator.accumulate_gradients():
            # Sharded parameters appear as frozen placeholders here, so this finds those that belong to no unit.
            inputs = [*find_trainable_matrices(model), accumulator.proxy]
            *unsharded, _ = compute_summed_gradients(inputs, compute_loss, sum_over_ranks)
        return chain(unsharded, accumulator.iterate_gradients())

    def add_delta(self, weight: Tensor, delta: Tensor) -> None:
        index = self._gatherer.find_index(weight)
        if index is None:
            super().add_delta(weight, delta)
            return
        unit_index, position = index
        unit = self._gatherer.units[unit_index]
        self._add_in_place(partial(unit.get_local_shard, position), unit.slice_local_shard(position, delta))


@contextmanager
def _use_rank_zero_statistics(model: nn.Module) -> Iterator[None]:
    """Load rank 0's BatchNorm statistics. FSDP lets them diverge between ranks, and checkpoints hold rank 0's."""
    layers = [layer for layer in model.modules() if getattr(layer, "track_running_stats", False)]
    buffers = [buffer.data for layer in layers for buffer in layer.buffers(recurse=False) if buffer.is_floating_point()]
    if not buffers:
        yield
        return

    def load_buffers(flat: Tensor) -> None:
        for buffer, value in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_(value.view(buffer.shape))

    local_values = torch.cat([buffer.flatten() for buffer in buffers])
    rank_zero_values = local_values.clone()
    torch.distributed.broadcast(rank_zero_values, 0)
    load_buffers(rank_zero_values)
    try:
        yield
    finally:
        load_buffers(local_values)
