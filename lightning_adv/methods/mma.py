"""Max-margin adversarial training (Ding et al., 2020)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lightning_adv.maximization.objective import where_rows
from lightning_adv.methods.base import Method
from lightning_adv.methods.formulas import average_labeled, validate_fraction
from lightning_adv.methods.radii import load_radii, store_radii
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.step import Step
from lightning_adv.tasks.classification import Multiclass
from lightning_adv.threats.scaled_norm import ScaledNorm
from lightning_adv.utils.validation import validate_int, validate_non_negative

# Bisection extends past `max_radius` by this factor, to identify the examples whose margin exceeds it.
_OVERSHOOT = 1.05


@dataclass(frozen=True)
class MMA(Method):
    """Trains each example on its nearest point of the decision boundary, until its margin reaches `max_radius`.

    The attack runs at the example's previous margin, and bisection along the resulting direction finds the new margin.
    Misclassified examples train on the clean input. `training_step` receives the clean batch and should return the mean
    cross-entropy, since the added term replaces all but `clean_weight` of it.

    Args:
        max_radius: The margin beyond which an example adds no loss, relative to the threat model's radius.
        min_radius: The initial and minimum attack radius, in the same unit.
        clean_weight: The weight of the cross-entropy on clean inputs. 0 gives the authors' OMMA.
        bisections: The number of bisection steps, each of one forward pass.
    """

    max_radius: float | str = 1.5
    min_radius: float | str = 0.25
    clean_weight: float | str = 1 / 3
    bisections: int = 10

    replaces_input: ClassVar[bool] = False
    adds_loss: ClassVar[bool] = True
    needs_indices: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._validate_fields(validate_non_negative, "min_radius", "max_radius")
        self._validate_fields(validate_fraction, "clean_weight")
        validate_int(self.bisections, "bisections", 1)
        if not 0 < float(self.min_radius) <= float(self.max_radius):
            raise ValueError(f"MMA needs 0 < min_radius <= max_radius, got {self.min_radius} and {self.max_radius}.")

    def check(self, setup: Setup) -> None:
        super().check(setup)
        setup.require_ball(self)

    def perturb(self, step: Step) -> Tensor:
        step.require_classification(self)
        batch = step.batch
        soft_margin = batch.head.unsaturated_loss if isinstance(batch.head, Multiclass) else batch.head.margin
        y = batch.head.to_hard_labels(batch.y)
        is_correct = soft_margin(batch.eval_logits(), y) < 0
        center = step.ball.center
        norm = ScaledNorm(step.ball)
        attack_radii = load_radii(step, default=float(self.min_radius)).clamp_min(float(self.min_radius))
        delta = step.within(attack_radii).maximize(soft_margin, y) - center
        direction = delta * norm.broadcast(norm.radius / norm.compute_norm(delta)).nan_to_num(0, 0)
        half_width = _OVERSHOOT * float(self.max_radius) / 2
        search_ball = step.within(2 * half_width).ball
        margins = center.new_full((len(batch),), half_width)

        def compute_point(distances: Tensor) -> Tensor:
            return search_ball.as_input(search_ball.project(center + norm.broadcast(distances) * direction))

        for _ in range(self.bisections):
            half_width /= 2
            is_before_boundary = soft_margin(batch.eval_logits(compute_point(margins)), y) < 0
            margins = torch.where(is_before_boundary, margins + half_width, margins - half_width)
        store_radii(step, margins * is_correct)
        step.scratch["mma"] = is_correct, is_correct & (margins < float(self.max_radius))
        return where_rows(is_correct, compute_point(margins), batch.x)

    def extra_loss(self, step: Step, point: Tensor, logits: Tensor) -> Tensor:
        batch = step.batch
        is_correct, has_small_margin = step.scratch["mma"]
        boundary_logits = batch.logits(point.clone())
        clean_losses = batch.head.loss(logits, batch.y) * is_correct
        boundary_losses = batch.head.loss(boundary_logits, batch.y) * has_small_margin
        return (1 - float(self.clean_weight)) * average_labeled(batch.head, boundary_losses - clean_losses, batch.y)
