"""Policies for dropping finished examples from a batch."""

from typing import NamedTuple

import torch

# Kernels are built or selected anew for each batch size, so a batch shrinks by at least this fraction.
_MIN_DROPPED_FRACTION = 1 / 8


class Compaction(NamedTuple):
    """When the attack loop counts the finished examples, and to which sizes it shrinks the batch.

    Attributes:
        interval: The number of steps between two counts. On an accelerator, each count makes the host wait.
        bucketed: Whether batch sizes are powers of two, with finished examples as padding.
    """

    interval: int
    bucketed: bool

    def get_batch_size(self, active_count: int, batch_size: int) -> int:
        """Return the size to which a batch of `batch_size` examples shrinks, or `batch_size` if it stays."""
        size = 1 << (active_count - 1).bit_length() if self.bucketed else active_count
        return size if size <= (1 - _MIN_DROPPED_FRACTION) * batch_size else batch_size


EXACT_COMPACTION = Compaction(interval=1, bucketed=False)
BUCKETED_COMPACTION = Compaction(interval=4, bucketed=True)


def get_default_compaction(device: torch.device) -> Compaction:
    """Return the policy for eager execution on `device`."""
    return EXACT_COMPACTION if device.type == "cpu" else BUCKETED_COMPACTION
