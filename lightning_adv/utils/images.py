"""Conversion of input tensors to displayable images."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor


def is_image_batch(x: Tensor) -> bool:
    """Return whether `x` has shape (batch_size, 1 or 3, height, width)."""
    return x.ndim == 4 and x.shape[1] in (1, 3)


def to_pil_image(image: Tensor) -> Image.Image:
    """Convert an image of shape (1 or 3, height, width) with values in [0, 1] to 8-bit RGB."""
    pixels = (image.detach().float().clamp(0, 1) * 255).round().to(torch.uint8)
    return Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).cpu().numpy())


def scale_for_display(clean: Tensor, adversarial: Tensor, bounds: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the clean images, perturbations and adversarial images with values in [0, 1].

    A perturbation is rescaled per example, so that 0.5 is no change and 0 or 1 is its largest magnitude.

    Args:
        clean: Images before normalization. Shape: (batch_size, channels, height, width).
        adversarial: Their adversarial examples, in the same shape and units.
        bounds: The input range `(low, high)`. If it is `None` or infinite, the range of `clean` is used.
    """
    low, high = clean.min().item(), clean.max().item()
    if bounds is not None and all(torch.as_tensor(bound).isfinite().all() for bound in bounds):
        low = torch.as_tensor(bounds[0]).min().item()
        high = torch.as_tensor(bounds[1]).max().item()
    span = max(high - low, 1e-30)
    delta = adversarial - clean
    magnitude = delta.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-30)
    return (clean - low) / span, 0.5 + delta / (2 * magnitude), (adversarial - low) / span
