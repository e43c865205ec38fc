"""Gaussian noise in pixel units, and Gaussian data augmentation (Cohen et al., 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_adv.methods import Method, Step
from lightning_adv.utils.validation import validate_non_negative


def validate_sigma(sigma: float | str) -> float:
    """Return `sigma` as a finite number above 0."""
    if not (number := validate_non_negative(sigma, "sigma")):
        raise ValueError("sigma must be above 0, not 0.")
    return number


def add_gaussian_noise(x: Tensor, sigma: float, std: Tensor | None, generator: torch.Generator) -> Tensor:
    """Return `x` plus noise of standard deviation `sigma / std`, without clipping to any bounds."""
    noise = torch.empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    noise.normal_(std=sigma, generator=generator)
    return (noise if std is None else noise.div_(std)).add_(x).to(x.dtype)


@dataclass(frozen=True)
class GaussianNoise(Method):
    """Training on noisy inputs, which prepares a model for `certify`. No attack runs.

    The threat defines the normalization and the input bounds. Its radius and a warm-up have no effect.

    Args:
        sigma: The noise's standard deviation, in the units of the data before normalization.
    """

    sigma: float | str

    def __post_init__(self) -> None:
        self._set_fields(sigma=validate_sigma(self.sigma))

    def perturb(self, step: Step) -> Tensor:
        return add_gaussian_noise(step.batch.x, float(self.sigma), step.batch.region.scale, step.generator)
