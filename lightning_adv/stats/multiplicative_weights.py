"""Multiplicative weights, as follow-the-regularized-leader with the entropy regularizer."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_adv.stats.sample import as_tensor
from lightning_adv.utils.validation import validate_int, validate_non_negative


class MultiplicativeWeights:
    """The distribution over `experts` that minimizes `step_size * cumulative loss - entropy`.

    Only the cumulative losses are stored, so a weight that underflows can recover. To move weight toward high values,
    as group DRO does, update with their negatives. The state is float64 on the CPU.

    Examples:
        >>> learner = MultiplicativeWeights(2, step_size=math.log(3))
        >>> learner.update([1.0, 0.0])
        >>> learner.weights
        tensor([0.2500, 0.7500], dtype=torch.float64)
        >>> learner.regret
        0.5
    """

    def __init__(self, experts: int, step_size: float) -> None:
        self.step_size = validate_non_negative(step_size, "step_size")
        self.total_losses = torch.zeros(validate_int(experts, "experts", 1), dtype=torch.float64, device="cpu")
        self._learner_loss = 0.0
        self._squared_range_sum = 0.0

    @classmethod
    def for_horizon(cls, experts: int, rounds: int) -> MultiplicativeWeights:
        """Create a learner whose regret is at most `sqrt(rounds * log(experts) / 2)` for losses in [0, 1]."""
        max_entropy = math.log(validate_int(experts, "experts", 1))
        return cls(experts, math.sqrt(8 * max_entropy / validate_int(rounds, "rounds", 1)))

    @property
    def log_weights(self) -> Tensor:
        """The unnormalized log-weights, which start at 0. Shape: (experts,)."""
        return -self.step_size * self.total_losses

    @property
    def weights(self) -> Tensor:
        """The normalized weights. Shape: (experts,)."""
        return self.log_weights.softmax(0)

    @property
    def regret(self) -> float:
        """The learner's cumulative loss minus that of the best expert in hindsight."""
        return self._learner_loss - self.total_losses.min().item()

    @property
    def regret_bound(self) -> float:
        """The bound `log(experts) / step_size + step_size / 8 * sum(loss range of each round ** 2)` on `regret`."""
        if self.step_size == 0:
            return math.inf
        return math.log(len(self.total_losses)) / self.step_size + self.step_size * self._squared_range_sum / 8

    def update(self, losses: Any) -> None:
        """Incur the weighted mean of `losses`, of shape (experts,), and then update the weights."""
        losses = as_tensor(losses).cpu().double()
        if losses.shape != self.total_losses.shape:
            raise ValueError(f"Expected {len(self.total_losses)} losses, not shape {tuple(losses.shape)}.")
        if not losses.isfinite().all():
            raise ValueError("losses contains NaN or infinity, which would corrupt the weights permanently.")
        self._learner_loss += (self.weights @ losses).item()
        self._squared_range_sum += (losses.max() - losses.min()).square().item()
        self.total_losses = self.total_losses + losses

    def state_dict(self) -> dict[str, Any]:
        """Return the state in built-in types."""
        return {"totals": self.total_losses.tolist(), "own": self._learner_loss, "ranges": self._squared_range_sum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        if len(state["totals"]) != len(self.total_losses):
            raise ValueError(f"The state holds {len(state['totals'])} weights, not {len(self.total_losses)}.")
        self.total_losses = self.total_losses.new_tensor(state["totals"])
        self._learner_loss = state["own"]
        self._squared_range_sum = state["ranges"]
