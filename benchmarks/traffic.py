"""Recording the collectives that a rank takes part in."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile

_ITEM_BYTES = {"double": 8, "long int": 8, "float": 4, "int": 4, "c10::BFloat16": 2, "c10::Half": 2, "unsigned char": 1}


class Collective(NamedTuple):
    name: str
    size: int
    """The size of this rank's input, in bytes."""


@contextmanager
def record_collectives() -> Iterator[list[Collective]]:
    """Yield a list that, on exit, holds each gloo or NCCL collective of the context."""
    collectives: list[Collective] = []
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        yield collectives
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name().startswith(("gloo:", "nccl:")):
            inputs = zip(event.shapes(), event.dtypes(), strict=True)
            size = sum(math.prod(shape) * _ITEM_BYTES[dtype] for shape, dtype in inputs)
            collectives.append(Collective(event.name().partition(":")[2], size))
