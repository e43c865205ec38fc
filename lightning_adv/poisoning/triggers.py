"""Backdoor triggers. Any callable that returns a modified copy of one input is a trigger."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_adv.utils.rng import create_keyed_generator
from lightning_adv.utils.validation import validate_int

Trigger = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Patch:
    """A small checkerboard that replaces part of an image or a batch of images, in every channel.

    Args:
        size: Its side length, in pixels.
        position: The row and column of its top left pixel. By default it is in the bottom right corner.
        values: Its dark and bright value, in the units of the images. Equal values give a solid square.

    Examples:
        >>> Patch(size=2)(torch.zeros(3, 3))
        tensor([[0., 0., 0.],
                [0., 1., 0.],
                [0., 0., 1.]])
    """

    size: int = 3
    position: tuple[int, int] | None = None
    values: tuple[float, float] = (0.0, 1.0)

    def __post_init__(self) -> None:
        validate_int(self.size, "size", 1)

    def __call__(self, image: Tensor) -> Tensor:
        height, width = _get_image_size(image)
        top, left = self.position or (height - self.size, width - self.size)
        if not (0 <= top <= height - self.size and 0 <= left <= width - self.size):
            raise ValueError(f"{self} does not fit an image of {height} x {width} pixels.")
        offsets = torch.arange(self.size, device=image.device)
        checkerboard = image.new_tensor(self.values)[(offsets[:, None] + offsets + 1) % 2]
        result = image.clone()
        result[..., top : top + self.size, left : left + self.size] = checkerboard
        return result


@dataclass(frozen=True, eq=False)
class Blend:
    """A pattern blended into the whole image: `(1 - opacity) * image + opacity * pattern`.

    Args:
        opacity: The pattern's weight, in (0, 1].
        pattern: Broadcasts over one image, in the units of the images. By default fixed gray noise in [0, 1].
        seed: The seed of that noise.
    """

    opacity: float = 0.1
    pattern: Tensor | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.opacity <= 1:
            raise ValueError(f"opacity must be above 0 and at most 1, not {self.opacity!r}.")

    def __call__(self, image: Tensor) -> Tensor:
        size = _get_image_size(image)
        pattern = self.pattern
        if pattern is None:
            pattern = torch.rand(size, generator=create_keyed_generator("cpu", "blend", self.seed))
        return torch.lerp(image, pattern.to(image).expand_as(image), self.opacity)


def _get_image_size(image: Tensor) -> torch.Size:
    if not isinstance(image, Tensor) or not image.is_floating_point() or image.ndim < 2:
        actual = f"{image.dtype} of shape {tuple(image.shape)}" if isinstance(image, Tensor) else type(image).__name__
        raise TypeError(
            f"This trigger requires floating-point images of shape (..., height, width), not {actual}. "
            "Give the dataset a transform such as ToTensor()."
        )
    return image.shape[-2:]
