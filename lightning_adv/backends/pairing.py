"""Finding the operations whose output has a single consumer, so that the two can be fused."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

_PRODUCER_ATTRIBUTE = "_lightning_adv_producer"

CallId = tuple[str, int]
"""An operation's kind, and its index among the calls of that kind in one forward pass."""


@dataclass(frozen=True)
class Consumer:
    """The operation that reads an output. Two BatchNorm calls are equal if they use the same tensor objects."""

    identity: tuple[int | float, ...] = ()
    arguments: tuple[Any, ...] = field(default=(), compare=False)


class PairTracker:
    """Tracks the data flow of one forward pass, which is rewritten on the pairs that the previous pass had.

    Attributes:
        assumed: The producers that this pass fuses with their consumers.
    """

    def __init__(self, assumed: dict[CallId, Consumer]) -> None:
        self.assumed = assumed
        self._call_counts: Counter[str] = Counter()
        self._consumers: dict[CallId, Consumer] = {}
        self._unfusible: set[CallId] = set()

    def get_pairs(self) -> dict[CallId, Consumer]:
        """Return the producers of this pass whose output only one fusible consumer has read."""
        return {call: consumer for call, consumer in self._consumers.items() if call not in self._unfusible}

    def start_call(self, kind: str) -> CallId:
        """Return the id of the next producer of `kind`."""
        self._call_counts[kind] += 1
        return kind, self._call_counts[kind] - 1

    def tag_output(self, output: Tensor, call: CallId) -> Tensor:
        """Record that `call` produced `output`, and return `output`."""
        vars(output)[_PRODUCER_ATTRIBUTE] = call
        return output

    def record_reads(self, values: Any) -> None:
        """Record that an operation which cannot be fused reads the tensors in the nested sequence `values`."""
        for value in values:
            if isinstance(value, tuple | list):
                self.record_reads(value)
            elif isinstance(value, Tensor) and _PRODUCER_ATTRIBUTE in vars(value):
                self._unfusible.add(vars(value)[_PRODUCER_ATTRIBUTE])

    def record_consumer(self, input: Tensor, kind: str | None, consumer: Consumer) -> bool:
        """Record that `consumer` reads `input`. Returns whether a producer of `kind` was fused with it."""
        call = vars(input).get(_PRODUCER_ATTRIBUTE)
        if call is None:
            return False
        if call[0] != kind or call in self._consumers:
            self._unfusible.add(call)
            return False
        self._consumers[call] = consumer
        return call in self.assumed
