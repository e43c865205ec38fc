"""Collective operations on tensors between the processes that train one agent."""

import os
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, distributed, nn

# Importing Lightning takes seconds, and an agent without a Fabric does not need it.
lazy from lightning.fabric import Fabric
lazy from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy

from lightning_adv.utils.distributed import RankGroup

_POLLING_TIMEOUT_SECONDS = 0.005


@dataclass(frozen=True)
class TensorRankGroup(RankGroup):
    """A `RankGroup` with tensor collectives. With one rank, each of them returns its input.

    They call `torch.distributed` directly, since Fabric adds a barrier to each of its collectives.
    """

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @classmethod
    def from_fabric(cls, fabric: Fabric) -> Self:
        """Return the ranks of `fabric`, and launch it if necessary."""
        if not isinstance(fabric, Fabric):
            raise TypeError(f"fabric must be a lightning.Fabric, not {fabric!r}.")
        strategy = fabric.strategy
        if not isinstance(strategy, DDPStrategy | SingleDeviceStrategy):
            raise ValueError(
                f"{type(strategy).__name__} is not supported: each rank needs the full policy to collect rollouts. "
                'Use strategy="ddp", "ddp_spawn" or "ddp_fork".'
            )
        if strategy.precision.precision != "32-true":
            raise ValueError(
                f"SB3 agents train in float32, so precision={strategy.precision.precision!r} would be ignored. "
                "Remove that argument of Fabric."
            )
        if isinstance(strategy, DDPStrategy) and not distributed.is_initialized():
            fabric.launch()
        return cls(rank=fabric.global_rank, size=fabric.world_size, device=fabric.device)

    def mean(self, values: Tensor) -> Tensor:
        """Return the element-wise mean over ranks, bit-identical on each."""
        if self.size == 1:
            return values
        total = values.detach().to(self.device, copy=True)
        work = distributed.all_reduce(total, async_op=True)
        if sys.platform == "linux" and total.is_cpu:
            # Most collectives finish sooner than a sleeping core wakes up.
            deadline = time.perf_counter() + _POLLING_TIMEOUT_SECONDS
            while not work.is_completed() and time.perf_counter() < deadline:
                os.sched_yield()
        work.wait()
        return total.div_(self.size).to(values.device)

    def mean_tensors(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Return the `mean` of each tensor, with one collective."""
        if self.size == 1 or not tensors:
            return tensors
        flat_mean = self.mean(torch.cat([tensor.reshape(-1) for tensor in tensors]))
        means = flat_mean.split([tensor.numel() for tensor in tensors])
        return [mean.view(tensor.shape).to(tensor.dtype) for mean, tensor in zip(means, tensors, strict=True)]

    def mean_scalars(self, *values: float) -> list[float]:
        """Return the `mean` of each Python number, in double precision."""
        return self.mean(torch.tensor(values, dtype=torch.float64, device="cpu")).tolist()

    def compute_moments(self, values: Tensor, dim: int | None = None, correction: int = 1) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation over all ranks' `values`, which must have equal shapes."""
        if self.size == 1:
            return values.mean(dim), values.std(dim, correction=correction)
        mean, mean_square = self.mean_tensors(values.double().mean(dim), values.double().square().mean(dim))
        count = self.size * values.numel() // mean.numel()
        variance = (mean_square - mean.square()).clamp_min(0) * count / (count - correction)
        return mean.to(values.dtype), variance.sqrt().to(values.dtype)

    def standardize(self, advantages: Tensor) -> Tensor:
        """Normalize `advantages` as SB3 does, with the moments of all ranks."""
        mean, std = self.compute_moments(advantages)
        return (advantages - mean) / (std + 1e-8)

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Replace each `.grad` by its mean over ranks. One that is `None` on all ranks stays `None`."""
        if self.size == 1 or not parameters:
            return
        has_gradient = parameters[0].new_tensor([parameter.grad is not None for parameter in parameters])
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        has_gradient, *means = self.mean_tensors(has_gradient, *gradients)
        for parameter, mean, rank_fraction in zip(parameters, means, has_gradient.tolist(), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(mean) if rank_fraction else None

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor in place with that of rank 0."""
        if self.size == 1:
            return
        for tensor in tensors:
            buffer = tensor.detach().to(self.device).contiguous()
            distributed.broadcast(buffer, 0)
            tensor.detach().copy_(buffer)


def set_gloo_batch_scheduling() -> None:
    """Give this process's gloo threads Linux's `SCHED_BATCH` policy, so that they do not preempt on wake-up.

    With a rank on every core, gloo's socket thread otherwise preempts the thread that it waits for until the next
    scheduler tick, which makes a small collective several times slower. The threads are identified by name, and each
    sets its name when it first runs, so call this after some collectives.
    """
    if sys.platform != "linux":
        return
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            if "gloo" in (thread / "comm").read_text() and os.sched_getscheduler(int(thread.name)) == os.SCHED_OTHER:
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
