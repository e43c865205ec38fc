"""Collective operations on Python objects across the ranks of a run."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class RankGroup:
    """The ranks of the default process group. Every rank must make the same collective calls in the same order.

    Args:
        rank: The index of this process.
        size: The number of processes. With 1, no process group is required.
    """

    rank: int = 0
    size: int = 1

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, ordered by rank. Values are pickled, so move tensors to the CPU first."""
        gathered: list[Any] = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(gathered, value)
        return gathered

    def gather_sorted(self, values: Tensor) -> Tensor:
        """Return all ranks' 1-D `values` on the CPU in ascending order, which does not depend on the sharding."""
        return torch.cat(self.gather(values.cpu())).sort().values
