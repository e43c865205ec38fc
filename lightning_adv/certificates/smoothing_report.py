"""The results of randomized smoothing."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
lazy from matplotlib.axes import Axes

from lightning_adv.certificates.sampling import SamplingPlan
from lightning_adv.threats import NormBall
from lightning_adv.utils.imports import require_extra
from lightning_adv.utils.validation import validate_non_negative

ABSTAIN = -1


class Certificate(NamedTuple):
    """The result of `SmoothedClassifier.certify`."""

    prediction: Tensor
    """Each example's class, or -1 where the classifier abstains."""
    radius: Tensor
    """The prediction is constant at any smaller L2 distance, before normalization. It is 0 for an abstention."""
    classes: int
    decided: tuple[float, ...] | None
    """The radii that sampling decided, or `None` for all. Between them, `radius` is valid but not tight."""


def validate_decided_radius(radius: Any, decided: tuple[float, ...] | None) -> float:
    """Return `radius` as a number, or raise if sampling stopped before it was decided."""
    radius = validate_non_negative(radius, "radius")
    if decided is not None and not any(math.isclose(radius, value, rel_tol=1e-6) for value in decided):
        raise ValueError(
            f"Sampling stopped once the radii {sorted(set(decided))} were decided, so the accuracy at {radius:g} would "
            "be too low. Add it to radii=, or certify with radii='all'."
        )
    return radius


@dataclass(frozen=True, eq=False, repr=False)
class SmoothingReport:
    """The result of `certify`. Its string form is a table of radii.

    Attributes:
        radius: For each example, the smoothed classifier is correct at any smaller L2 distance. 0 if uncertified.
        draws: The number of noisy samples of each example.
        plan: The `sigma`, `samples`, `alpha` and `radii` of the run.
    """

    radius: Tensor
    draws: Tensor
    threat: NormBall
    plan: SamplingPlan
    seed: int

    @property
    def certified_accuracy(self) -> float:
        """The fraction of examples that are certified at the threat's radius."""
        return self.accuracy_at(self.threat.eps)

    def accuracy_at(self, radius: Any) -> float:
        """Return the fraction of examples that are certified at `radius`, which must be one of the decided radii."""
        return (self.radius > validate_decided_radius(radius, self.plan.radii)).double().mean().item()

    def curve(self) -> tuple[list[float], list[float]]:
        """Return radii and their certified accuracies: the requested radii or, for `radii="all"`, every step."""
        radii = list(self.plan.radii or sorted({0.0, *self.radius.tolist()}))
        uncertified_counts = torch.searchsorted(self.radius.sort().values, self.radius.new_tensor(radii), right=True)
        return radii, ((len(self.radius) - uncertified_counts).double() / len(self.radius)).tolist()

    def plot(self, axes: Axes | None = None, label: str | None = None) -> Any:
        """Plot `curve` on `axes` or on a new figure, and return the figure. Requires matplotlib."""
        with require_extra("plots"):
            from matplotlib.figure import Figure

        axes = Figure(figsize=(5.5, 3.5), layout="constrained").subplots() if axes is None else axes
        style = {"drawstyle": "steps-post"} if self.plan.radii is None else {"marker": "o", "linestyle": ""}
        axes.plot(*self.curve(), label=label or f"sigma {self.plan.sigma:g}", clip_on=False, **style)  # type: ignore[arg-type]
        axes.set(xlabel="L2 radius", ylabel="certified accuracy", ylim=(0, 1))
        axes.set_xlim(0, 1.05 * axes.dataLim.x1 or 1)
        axes.grid(alpha=0.3)
        for text in axes.legend().get_texts():
            text.set_parse_math(False)
        return axes.figure

    def __repr__(self) -> str:
        plan = self.plan
        lines = [
            f"Smoothing with sigma {plan.sigma:g} on {len(self.radius):,} examples "
            f"(alpha {plan.alpha:g}, seed {self.seed})",
            f"{self.draws.double().mean():,.0f} of at most {plan.samples:,} samples per example",
            "L2 radius  certified accuracy",
        ]
        radii = plan.radii or sorted(
            {validate_non_negative(self.threat.eps, "eps"), *(plan.sigma * k for k in range(4))}
        )
        return "\n".join(lines + [f"{radius:9.4g} {self.accuracy_at(radius):19.2%}" for radius in radii])
