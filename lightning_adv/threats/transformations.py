"""Threat models that are a set of transformations."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
lazy from torchvision.transforms import v2

from lightning_adv.threats.base import Threat
from lightning_adv.threats.region import Region
from lightning_adv.utils import factories
from lightning_adv.utils.rng import private_rng
from lightning_adv.utils.validation import validate_non_negative


@dataclass(eq=False, kw_only=True)
class TransformationSet(Region):
    """All transformations of each example. It can be sampled but has no projection."""

    threat: Transformations

    def sample(self, generator: torch.Generator) -> Tensor:
        domain = self.threat.get_domain(self.center)
        transformed = self.threat.draw(domain.denormalize(self.center), self, generator)
        return self.clamp_to_bounds(domain.normalize(transformed))

    def _cast(self, point: Tensor) -> Tensor:
        return point.to(self.dtype)


@dataclass(frozen=True, eq=False)
class Transformations(Threat):
    """A set of transformed inputs, which `WorstOf` samples. A subclass implements `draw`. See `Threat`."""

    region_type = TransformationSet

    @abstractmethod
    def draw(self, x: Tensor, region: Region, generator: torch.Generator) -> Tensor:
        """Return a random transformation of each example of `x`, which is in the units before normalization.

        Draw random numbers with `region.noise(generator, shape)`, so that they do not depend on the batch size.
        """

    def create_region(self, center: Tensor, **fields: Any) -> TransformationSet:
        return TransformationSet(center=center, threat=self, **fields)


@dataclass(frozen=True, eq=False)
class Spatial(Transformations):
    """A rotation about the center followed by a translation, for images of shape (batch_size, channels, height, width).

    Interpolation is bilinear. Pixels from outside the image are 0 before normalization.

    Args:
        degrees: The maximum absolute angle.
        shift: The maximum absolute translation along each axis, in pixels.
    """

    degrees: float | str = 30.0
    shift: float | str = 3.0

    def __post_init__(self) -> None:
        self._set_fields(
            degrees=validate_non_negative(self.degrees, "degrees"), shift=validate_non_negative(self.shift, "shift")
        )
        super().__post_init__()

    def scaled(self, factor: float) -> Self:
        return replace(self, degrees=float(self.degrees) * factor, shift=float(self.shift) * factor)

    def draw(self, x: Tensor, region: Region, generator: torch.Generator) -> Tensor:
        if x.ndim != 4:
            raise ValueError(
                f"Spatial takes images of shape (batch_size, channels, height, width), not {tuple(x.shape)}."
            )
        if not self.degrees and not self.shift:
            return x
        height, width = x.shape[2:]
        rotation, shift_right, shift_down = (region.noise(generator, (3, 1, 1)) * 2 - 1).unbind(1)
        angle = rotation * math.radians(float(self.degrees))
        # Element-wise, since autocast would round the matrix product in affine_grid.
        columns = x.new_ones(width).cumsum(0) - (width + 1) / 2 - shift_right * float(self.shift)
        rows = x.new_ones(height, 1).cumsum(0) - (height + 1) / 2 - shift_down * float(self.shift)
        source_columns = (columns * angle.cos() - rows * angle.sin()) * (2 / width)
        source_rows = (columns * angle.sin() + rows * angle.cos()) * (2 / height)
        return F.grid_sample(x, torch.stack([source_columns, source_rows], 3), align_corners=False)


@dataclass(frozen=True, eq=False)
class Transformed(Transformations):
    """Every output of a random transform. Each example is transformed independently.

    Args:
        transform: A callable that maps one example to another of the same shape and uses torch's global generator, such
            as a torchvision transform. Or a class of `torchvision.transforms.v2` as `{"name": ..., **arguments}`, which
            a checkpoint or a YAML file can store. A list is applied in order.
    """

    transform: Any

    def __post_init__(self) -> None:
        is_list = isinstance(self.transform, Sequence) and not isinstance(self.transform, str)
        self._set_fields(transform=list(self.transform) if is_list else [self.transform])
        super().__post_init__()

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and self.transform == getattr(other, "transform", None)

    __hash__ = Threat.__hash__

    def to_config(self) -> dict[str, Any]:
        return super().to_config() | {"transform": [factories.serialize_spec(spec, v2) for spec in self.transform]}

    def draw(self, x: Tensor, region: Region, generator: torch.Generator) -> Tensor:
        transforms = [
            spec if callable(spec) else factories.resolve_factory(spec, v2, "transform")() for spec in self.transform
        ]
        seeds = region.noise(generator, (2,)).tolist()
        outputs = [_apply_transforms(transforms, example, seed) for example, seed in zip(x, seeds, strict=True)]
        if wrong_shapes := {tuple(output.shape) for output in outputs} - {x.shape[1:]}:
            raise ValueError(
                f"transform must keep an example's shape {tuple(x.shape[1:])}, but returned {wrong_shapes.pop()}."
            )
        return torch.stack(outputs).to(x)


def _apply_transforms(transforms: list[Callable[[Tensor], Tensor]], example: Tensor, seed: list[float]) -> Tensor:
    """Transform a copy of one example, with private generators in place of torch's global ones."""
    example = example.clone()
    with private_rng("transform", seed), torch.autocast(example.device.type, enabled=False):
        for transform in transforms:
            example = transform(example)
    return example
