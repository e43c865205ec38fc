"""Free adversarial training (Shafahi et al., 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_adv.methods.base import Method
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step
from lightning_adv.utils.validation import validate_int


@dataclass(frozen=True)
class Free(Method):
    """Replays each batch, and reuses each backward pass for an ascent step of one radius on the perturbation.

    The perturbation carries over to the next batch and is reset to 0 in each epoch. Divide the epoch count by
    `replays`. Lightning counts all replays of a batch as one step, including for schedulers.

    Args:
        replays: The number of optimizer updates on each batch.
    """

    replays: int = 8

    def __post_init__(self) -> None:
        validate_int(self.replays, "replays", 2)

    @property
    def updates_per_batch(self) -> int:
        return self.replays

    def check(self, setup: Setup) -> None:
        setup.require_no_attack(self)
        setup.require_automatic_optimization(self, "repeats the optimizer step")
        if setup.accumulates_gradients:
            raise ValueError(
                "Free updates the weights after each replay of a batch, so it cannot accumulate gradients over "
                "batches. Set accumulate_grad_batches=1, or use Fast()."
            )

    def perturb(self, step: Step) -> Tensor:
        ball = step.ball
        return ball.as_input(ball.project(ball.center + _get_perturbation(step))).requires_grad_()

    def after_backward(self, step: Step, point: Tensor) -> None:
        if point.grad is None:
            raise RuntimeError(
                "Free needs the gradient of training_step's loss with respect to the input, but none reaches the "
                "input. Remove .detach() or torch.no_grad() from the step, or use Fast()."
            )
        ball = step.ball
        next_point = point.detach() + ball.radius * ball.direction(point.grad.to(ball.center.dtype))
        _get_perturbation(step).copy_(ball.project(next_point) - ball.center)


def _get_perturbation(step: Step) -> Tensor:
    """Return a writable view of the persistent perturbation, with the shape of this batch."""
    center = step.ball.center
    stored = step.scratch.get("free")
    if stored is None or stored[: len(center)].shape != center.shape:
        stored = step.scratch["free"] = torch.zeros_like(center)
    return stored[: len(center)]
