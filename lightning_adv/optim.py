"""The optimizer and the learning rate schedule of the training recipes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from lightning_adv.utils.validation import validate_int, validate_non_negative

__all__ = ["OrthogonalSGD"]

# The quintic Newton-Schulz iteration of Muon, as in `torch.optim.Muon`.
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_VECTOR_STEP_FRACTION = 0.2


class OrthogonalSGD(Optimizer):
    """Muon (Jordan et al., 2024) for all parameters of a network. `torch.optim.Muon` accepts only 2-D ones.

    The update is the Nesterov momentum, normalized. A weight with two or more dimensions is viewed as a matrix with one
    row per output channel and approximately orthogonalized, which gives each row an update of about length `lr`. The
    update of a bias or a normalization weight has a root mean square of `0.2 * lr`. Parameters must not be sharded.

    Args:
        params: The parameters or parameter groups.
        lr: Learning rate.
        momentum: Nesterov momentum.
        weight_decay: Decoupled weight decay, applied to weights with two or more dimensions.
        newton_schulz_steps: Iterations of the orthogonalization.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.05,
        momentum: float = 0.85,
        weight_decay: float = 0.1,
        newton_schulz_steps: int = 3,
    ) -> None:
        defaults = {
            "lr": validate_non_negative(lr, "lr"),
            "momentum": validate_non_negative(momentum, "momentum"),
            "weight_decay": validate_non_negative(weight_decay, "weight_decay"),
            "newton_schulz_steps": validate_int(newton_schulz_steps, "newton_schulz_steps", 0),
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters, after evaluating `closure` if one is given."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update_parameter(parameter, parameter.grad.to_dense(), group)
        return loss

    def _update_parameter(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(average, group["momentum"]).to(torch.promote_types(gradient.dtype, torch.float32))
        direction /= direction.norm().clamp_min(1e-12)
        if parameter.ndim < 2:
            direction *= _VECTOR_STEP_FRACTION * math.sqrt(parameter.numel())
        else:
            direction = _orthogonalize(direction.flatten(1), group["newton_schulz_steps"]).reshape(parameter.shape)
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(direction, alpha=group["lr"])


def _orthogonalize(matrix: Tensor, step_count: int) -> Tensor:
    """Move the singular values of a matrix with norm 1 toward 1, and scale its rows to about unit length."""
    row_count, column_count = matrix.shape
    if row_count > column_count:
        return _orthogonalize(matrix.T, step_count).T * math.sqrt(row_count / column_count)
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(step_count):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
