"""Choosing the number of examples per pass, and reducing it after an out-of-memory error."""

import math
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.utils.logging import logger

_SIZE_WITHOUT_GRADIENT = 256
_MIN_CPU_SIZE = 8
_MAX_CPU_SIZE = 1024
_MAX_ACCELERATOR_SIZE = 4096
# With more activations than this, a pass on a CPU is limited by memory bandwidth.
_CPU_ACTIVATION_BYTES = 64 << 20
# The rest is left for gradients, convolution workspaces and the chunk.
_FREE_MEMORY_FRACTION = 1 / 3
# An attack keeps about this many tensors of the input's size.
_INPUT_COPIES = 4


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. MPS and the CPU raise a plain `RuntimeError` for one."""
    return isinstance(error, torch.OutOfMemoryError) or any(
        text in str(error) for text in ("MPS backend out of memory", "DefaultCPUAllocator")
    )


class BatchSizeLimit:
    """The largest batch size that is not known to exceed the device's memory. `None` never splits a batch."""

    def __init__(self, size: int | None) -> None:
        self.size = size or sys.maxsize
        self._can_split = size is not None

    def map_batches[T](self, function: Callable[[Tensor], T], rows: Tensor) -> list[T]:
        """Call `function` on consecutive parts of `rows`. After an out-of-memory error, halve `size` and retry."""
        results = []
        pending = deque([rows])
        while pending:
            part = pending.popleft()
            if len(part) > self.size:
                pending.extendleft(reversed(part.tensor_split(math.ceil(len(part) / self.size))))
                continue
            try:
                results.append(function(part))
            except RuntimeError as error:
                self.halve_size(error, len(part))
                pending.appendleft(part)
        return results

    def halve_size(self, error: RuntimeError, failed_size: int) -> None:
        """Halve `failed_size`. Raises `error` unless it is an out-of-memory error and the batch can be split."""
        if failed_size == 1 or not self._can_split or not is_out_of_memory(error):
            raise error
        self.size = failed_size // 2
        logger.info(f"Out of memory at batch size {failed_size}. The evaluation continues at {self.size}.")


def estimate_batch_size(sample: BoundBatch) -> int:
    """Return the batch size whose activations fit in the free device memory or, on a CPU, stay near the cache."""
    total_bytes = _measure_saved_bytes(sample)
    if not total_bytes:
        return _SIZE_WITHOUT_GRADIENT
    half = len(sample) // 2
    half_bytes = _measure_saved_bytes(sample[:half]) if half else 0
    example_bytes = max((total_bytes - half_bytes) / (len(sample) - half), _INPUT_COPIES * sample.x[0].nbytes)
    if not sample.x.is_cpu:
        return select_accelerator_batch_size(get_free_memory(sample.x.device), example_bytes)
    # Every pass reads all weights, which must remain a small fraction of its work.
    budget = max(_CPU_ACTIVATION_BYTES, 4 * (total_bytes - example_bytes * len(sample)))
    return int(min(max(budget / example_bytes, _MIN_CPU_SIZE), _MAX_CPU_SIZE))


def select_accelerator_batch_size(free_bytes: int, example_bytes: float) -> int:
    """Return a power of two, so that small changes in the free memory do not change the kernels and their rounding."""
    size = max(_FREE_MEMORY_FRACTION * free_bytes / example_bytes, 1)
    return min(2 ** int(math.log2(size)), _MAX_ACCELERATOR_SIZE)


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that an accelerator can still allocate, including the allocator's unused cache."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    cached_bytes = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached_bytes


def _measure_saved_bytes(sample: BoundBatch) -> int:
    """Return the bytes that autograd saves in one forward pass, or 0 for a model that rejects such a pass."""
    sizes: list[int] = []

    def record_size(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes)
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor)
    # NumPy rejects an input that requires a gradient, and torch.func rejects the hooks. Only the size depends on this.
    with suppress(RuntimeError), torch.enable_grad(), hooks:
        sample.logits(sample.x.detach().requires_grad_().clone())
        return sum(sizes)
    return 0
