"""The Square attack: gradient-free random search that changes one window per query."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_adv.attacks.iterative import GeneratorFactory, IterativeAttack
from lightning_adv.attacks.patch import PatchSearchStepper
from lightning_adv.attacks.random_search import RandomSearchStepper, get_window_index
from lightning_adv.attacks.sparse import L0SearchStepper
from lightning_adv.maximization.stepper import Stepper
from lightning_adv.threats import NormBallRegion, Region
from lightning_adv.threats.l0 import L0Region
from lightning_adv.threats.patch import PatchRegion
from lightning_adv.threats.scaled_norm import ScaledNorm
from lightning_adv.utils.validation import validate_int, validate_non_negative


@dataclass(frozen=True, kw_only=True)
class Square(IterativeAttack):
    """The Square attack (Andriushchenko et al., 2020), for inputs of any shape. See `IterativeAttack`.

    Dimension 1 holds the channels, and a window is a cube in the dimensions after it. In a feature vector, a window is
    a contiguous range of features with independent signs.

    Under `L0` and `PatchThreat` it runs the corresponding random search of Sparse-RS (Croce et al., 2022), and `area`
    is a fraction of the `k` changed pixels or of the patch.

    Args:
        steps: The number of queries, each one forward pass.
        area: The fraction of the input that the first window covers.
        horizon: The number of queries over which the window shrinks to 1/512 of that. The default is `steps`.

    Examples:
        >>> from lightning_adv import Linf
        >>> Square(steps=50).maximize(lambda x: (x[:, 0] - x[:, 1]).round(), Linf(1).around(torch.zeros(1, 2))).point
        tensor([[1., 0.]])
    """

    steps: int = 5000
    stop_at_win: bool = True
    area: float = 0.8
    horizon: int | None = None

    needs_gradient: ClassVar[bool] = False
    region_types: ClassVar[tuple[type[Region], ...]] = (NormBallRegion, L0Region, PatchRegion)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(area=validate_non_negative(self.area, "area"))
        if not 0 < self.area <= 1:
            raise ValueError(f"area must be above 0 and at most 1, not {self.area}.")
        if self.horizon is not None:
            self._set_fields(horizon=validate_int(self.horizon, "horizon", 1))

    def create_stepper(
        self, region: Any, get_generator: GeneratorFactory, run_index: int, start: Tensor | None
    ) -> Stepper:
        stepper_type: type[RandomSearchStepper]
        if isinstance(region, L0Region):
            stepper_type = L0SearchStepper
        elif isinstance(region, PatchRegion):
            stepper_type = PatchSearchStepper
        else:
            stepper_type = LinfSquareStepper if region.order == math.inf else L2SquareStepper
        return stepper_type(region, get_generator(), start, self.area, self.horizon or self.steps)


class SquareStepper(RandomSearchStepper):
    """Random search in a norm ball. All examples of a batch use the same window."""

    region: NormBallRegion

    def _initialize(self) -> None:
        region = self.region
        self.is_flat = region.center.ndim <= 2
        self.channel_count, *self.sizes = (1, region.center[0].numel()) if self.is_flat else region.center.shape[1:]
        self.max_delta = ScaledNorm(region).max_delta.expand_as(region.center)

    def _to_channel_layout(self, batch: Tensor) -> Tensor:
        """Reshape to (batch_size, channel_count, *sizes)."""
        return batch.reshape(-1, self.channel_count, *self.sizes)

    def _sample_window_signs(self, window: Tensor) -> Tensor:
        """Return one boolean per channel of `window` or, for feature vectors, per feature."""
        shape = window.shape[1:] if self.is_flat else (self.channel_count, *[1] * len(self.sizes))
        return self._sample_uniform(shape) < 0.5


class LinfSquareStepper(SquareStepper):
    """Moves a window to a corner of the allowed box."""

    def _initialize(self) -> None:
        super()._initialize()
        region = self.region
        self.lower = self._to_channel_layout(region.project(region.center - 2 * self.max_delta))
        self.upper = self._to_channel_layout(region.project(region.center + 2 * self.max_delta))

    def _create_initial_point(self, generator: torch.Generator) -> Tensor:
        stripes = self.region.noise(generator, (self.channel_count, *[1] * (len(self.sizes) - 1), self.sizes[-1])) < 0.5
        return torch.where(stripes, self.lower, self.upper).reshape(self.region.center.shape)

    def _propose_point(self, step_index: int) -> Tensor:
        point = self._to_channel_layout(self.accepted_point).clone()
        index = self._sample_window(self.sizes, self._get_window_side(self.sizes, step_index))
        lower = self.lower[index]
        upper = self.upper[index]
        window = point[index]
        signs = self._sample_window_signs(window)
        # A query that would change nothing goes to the opposite corner instead.
        is_unchanged = (torch.where(signs, lower, upper) == window).all(tuple(range(1, window.ndim)), keepdim=True)
        window.copy_(torch.where(signs ^ is_unchanged, lower, upper))
        return point.view(self.accepted_point.shape)


class L2SquareStepper(SquareStepper):
    """Moves the norm that one window holds into a bump pattern in another window. It serves L1 too."""

    def _initialize(self) -> None:
        super()._initialize()
        self.patterns: dict[tuple[torch.Size, int], Tensor] = {}

    def _create_initial_point(self, generator: torch.Generator) -> Tensor:
        if self.is_flat:
            return self._project_delta(self._to_channel_layout(self.region.noise(generator, normal=True)))
        delta = torch.zeros_like(self._to_channel_layout(self.region.center))
        side = max(max(self.sizes) // 5, 1)
        for starts in product(*(range(0, size, side) for size in self.sizes)):
            index = get_window_index(starts, side)
            delta[index] = self._sample_pattern(delta[index])
        return self._project_delta(delta)

    def _propose_point(self, step_index: int) -> Tensor:
        order = self.region.order
        side = self._get_window_side(self.sizes, step_index)
        if not self.is_flat:
            side = max(side | 1, 3)
        delta = self._to_channel_layout((self.accepted_point - self.region.center) / self.max_delta).nan_to_num(0, 0, 0)
        spatial_dims = tuple(range(2, delta.ndim))
        target = self._sample_window(self.sizes, side)
        source = self._sample_window(self.sizes, side)
        pattern = self._sample_pattern(delta[target]) + self._to_unit_norm(delta[target], spatial_dims)
        mass = delta.abs().pow(order)
        unused_mass = (1 - mass.sum((1, *spatial_dims), keepdim=True)).clamp_min(0) / self.channel_count
        delta[source] = delta[target] = 0
        remaining_mass = delta.abs().pow(order).sum(spatial_dims, keepdim=True)
        freed_mass = (mass.sum(spatial_dims, keepdim=True) - remaining_mass).clamp_min(0)
        delta[target] = self._to_unit_norm(pattern, spatial_dims) * (unused_mass + freed_mass).pow(1 / order)
        return self._project_delta(delta)

    def _project_delta(self, delta: Tensor) -> Tensor:
        """Scale `delta` to the radius, and return the nearest allowed point."""
        delta = self._to_unit_norm(delta, tuple(range(1, delta.ndim))).reshape(self.region.center.shape)
        return self.region.project(torch.addcmul(self.region.center, delta, self.max_delta))

    def _to_unit_norm(self, delta: Tensor, dims: Sequence[int]) -> Tensor:
        norm = torch.linalg.vector_norm(delta, self.region.order, dims, keepdim=True)
        return delta / norm.clamp_min(torch.finfo(delta.dtype).tiny)

    def _sample_pattern(self, window: Tensor) -> Tensor:
        """Return a peak next to a trough, with the size of `window`, and norm 1 and a random sign in each channel."""
        sizes = window.shape[2:]
        axis = int(torch.randint(len(sizes), (), generator=self.host_generator, device="cpu"))
        if (sizes, axis) not in self.patterns:
            pattern = torch.ones(sizes, device=window.device)
            if not self.is_flat:
                halves = pattern.tensor_split([sizes[axis] // 2], axis)
                pattern = torch.cat([_create_peak(halves[0]), -_create_peak(halves[1])], axis)
            self.patterns[sizes, axis] = self._to_unit_norm(pattern, tuple(range(len(sizes)))).to(window.dtype)
        pattern = self.patterns[sizes, axis]
        return torch.where(self._sample_window_signs(window), pattern, -pattern)


def _create_peak(like: Tensor) -> Tensor:
    """Return the sum of concentric boxes of which the k-th from the center has height 1 / k^2, shaped as `like`."""
    offsets = [(torch.arange(size, device=like.device) - size // 2).abs() for size in like.shape]
    ring_indices = reduce(torch.maximum, torch.meshgrid(*offsets, indexing="ij"))
    heights = 1 / torch.arange(max(like.shape) // 2 + 1, 0, -1, device=like.device).square()
    return heights.cumsum(0).flip(0)[ring_indices]
