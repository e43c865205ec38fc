"""The results of verification."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from lightning_adv.threats import Threat

Status = Literal["robust", "counterexample", "out of time", "borderline"]
"""`"borderline"`: no counterexample was confirmed, and the margin is within rounding error or solver tolerance of 0."""


class Verdict(NamedTuple):
    """The result for one example."""

    status: Status
    step: Literal["input", "bounds", "attack", "solver"]
    """The last stage that ran."""
    counterexample: Tensor | None = None
    """An input within the threat model that the model itself misclassifies."""
    seconds: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Verification:
    """The result of `verify`, with a verdict for each example in the data's order. It prints as a table."""

    verdicts: list[Verdict]
    threat: Threat

    @property
    def robust(self) -> Tensor:
        """For each example, whether it was proven robust."""
        return self._get_mask("robust")

    @property
    def broken(self) -> Tensor:
        """For each example, whether it has a counterexample. For a misclassified example that is the input."""
        return self._get_mask("counterexample")

    @property
    def verified_accuracy(self) -> float:
        """The fraction that was proven robust. The true robust accuracy is at least this."""
        return self.robust.double().mean().item()

    @property
    def upper_bound(self) -> float:
        """The fraction without a counterexample. The true robust accuracy is at most this."""
        return (~self.broken).double().mean().item()

    def _get_mask(self, status: Status) -> Tensor:
        return torch.tensor([verdict.status == status for verdict in self.verdicts])

    def __repr__(self) -> str:
        low = self.verified_accuracy
        high = self.upper_bound
        accuracy = f"exactly {low:.2%}" if low == high else f"between {low:.2%} and {high:.2%}"
        lines = [f"Robust accuracy on {len(self.verdicts):,} examples: {accuracy}"]
        lines += ["status          step    examples  seconds"]
        for status in get_args(Status):
            verdicts = [verdict for verdict in self.verdicts if verdict.status == status]
            for step, count in Counter(verdict.step for verdict in verdicts).most_common():
                seconds = sum(verdict.seconds for verdict in verdicts if verdict.step == step)
                lines += [f"{status:15} {step:7} {count:8} {seconds:8.1f}"]
        return "\n".join(lines)
