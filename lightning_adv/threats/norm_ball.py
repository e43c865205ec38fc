"""The base classes of Lp threat models."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from lightning_adv.threats.base import Threat
from lightning_adv.threats.region import Region, compute_row_norms, flatten_rows
from lightning_adv.threats.values import Values, convert_values, is_all_true, is_broadcastable, parse_values

# Attacks compute norms of perturbations in which every feature changes by a few radii.
_OVERFLOW_MARGIN = 256
# The relative rounding error of a projected point's norm, in single precision and after normalization.
_NORM_TOLERANCE = 1e-3


@dataclass(eq=False, kw_only=True)
class NormBallRegion(Region):
    """The intersection of a norm ball and the bounds. It supports the gradient attacks."""

    order: ClassVar[float]
    """The p of the p-norm."""

    radius: Tensor
    """In the units before normalization. It has the rank of `center` and broadcasts over it."""

    @abstractmethod
    def project(self, point: Tensor) -> Tensor:
        """Return the nearest allowed point, by Euclidean distance before normalization."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """Return the ascent direction, of norm 1 before normalization. NaN in `gradient` counts as 0."""

    def __getitem__(self, rows: slice | Tensor) -> Self:
        region = super().__getitem__(rows)
        if self.radius.shape[0] > 1:
            region.radius = self.radius[rows]
        return region

    def _round_levels(self, level_delta: Tensor, spacing: float) -> Tensor:
        # Rounding to nearest can leave the ball, and truncation wastes most of a small radius. So truncate, and then
        # round up the values that reduce the rounding error most per unit of norm until the norm is restored.
        magnitude = flatten_rows(level_delta).abs()
        floor = magnitude.floor()
        total = magnitude.pow(self.order).sum(1, keepdim=True)
        limit = (self.radius.reshape(-1, 1) / spacing).pow(self.order)
        # FAB and FMN also round points outside the ball.
        limit = torch.where(total <= limit * (1 + _NORM_TOLERANCE), limit * (1 + 1e-6), math.inf)
        budget = torch.minimum(total.round(), limit) - floor.pow(self.order).sum(1, keepdim=True)
        cost = (floor + 1).pow(self.order) - floor.pow(self.order)
        priority = torch.where(magnitude > floor, (magnitude - floor - 0.5) / cost, -math.inf)
        priority, indices = priority.sort(dim=1, descending=True, stable=True)
        rounds_up = (cost.gather(1, indices).cumsum(1) <= budget) & (priority > -math.inf)
        return floor.scatter_add(1, indices, rounds_up.to(floor.dtype)).view(level_delta.shape) * level_delta.sign()

    def _add_delta(self, delta: Tensor) -> Tensor:
        """Return `center + delta`, clamped to the bounds. `delta` is in the units before normalization."""
        delta = self._to_batch_units(delta)
        return self.clamp_to_bounds(self._round_inward(self.center + delta, delta))

    def _compute_distance_to_bound(self, direction: Tensor) -> Tensor:
        """Return each value's distance from the center to the bound in the sign of `direction`. Shape: flattened."""
        extreme = direction.sign().mul_(torch.finfo(direction.dtype).max)
        return flatten_rows(self.compute_delta(extreme.clamp_(self.low, self.high)).abs_())

    def _to_batch_units(self, delta: Tensor) -> Tensor:
        return delta if self.scale is None else delta / self.scale

    def _rescale_gradient(self, gradient: Tensor) -> Tensor:
        """Return the gradient before normalization, scaled to a maximum of 1 so that its norm cannot underflow."""
        return self._to_unit_norm(self._to_batch_units(gradient).nan_to_num(), math.inf)

    def _to_unit_norm(self, delta: Tensor, order: float) -> Tensor:
        return delta / self.broadcast(compute_row_norms(delta, order)).clamp_min(torch.finfo(delta.dtype).tiny)

    def _sample_along(self, direction: Tensor, generator: torch.Generator) -> Tensor:
        # Uniform in distance, not in volume: in high dimensions the volume is at the surface, where a random start has
        # spent the whole radius on noise.
        fraction = self.broadcast(self.noise(generator, ()))
        return self._add_delta(self._to_unit_norm(direction, self.order) * (fraction * self.radius))


@dataclass(frozen=True, eq=False)
class _Radius:
    """A base class after `Threat`, which puts `eps` before `bounds` in the dataclass field order."""

    eps: Values


@dataclass(frozen=True, eq=False)
class NormBall(Threat, _Radius):
    """A norm ball around each example, intersected with the valid inputs. See `Threat` for the other arguments.

    Args:
        eps: The radius epsilon, in the units of the data before normalization. A number, a string such as `"8/255"`,
            one value per example, or for `Linf` one per feature (0 fixes a feature).
        bounds: The minimum and maximum valid input before normalization, each a number or one value per feature.
            `None` for unbounded inputs.
        per: Whether a vector of radii runs over examples or features. Required only if its length fits both.
    """

    bounds: tuple[Values, Values] | None = (0.0, 1.0)
    per: Literal["example", "feature"] | None = field(default=None, kw_only=True)

    order: ClassVar[float]
    """The p of the p-norm."""
    training_attack: ClassVar[dict[str, Any]] = {"name": "PGD"}
    validation_attack: ClassVar[dict[str, Any]] = {"name": "PGD", "steps": 20}

    @property
    @abstractmethod
    def region_type(self) -> type[NormBallRegion]:  # type: ignore[override]
        """The region class, which a subclass assigns as a class attribute."""

    def __post_init__(self) -> None:
        eps = parse_values(self.eps, "eps")
        if not is_all_true((eps >= 0) & (eps < math.inf)):
            raise ValueError(f"eps must be finite and at least 0, not {self.eps!r}.")
        if self.per not in (None, "example", "feature"):
            raise ValueError(f"per must be 'example', 'feature' or None, not {self.per!r}.")
        self._set_fields(eps=eps)
        super().__post_init__()

    def scaled(self, factor: float) -> Self:
        return replace(self, eps=parse_values(self.eps, "eps") * factor)

    def for_any_batch(self) -> Self:
        if not isinstance(self.eps, Tensor):
            return self
        if self.per == "example" or self.order != math.inf:
            raise ValueError(
                f"eps of shape {tuple(self.eps.shape)} has one radius per example, but this threat applies to every "
                "batch. Pass one radius or, with Linf, one per feature."
            )
        return replace(self, per="feature")

    def around(self, x: Tensor, check_bounds: bool = True) -> NormBallRegion:
        return super().around(x, check_bounds)  # type: ignore[return-value]

    def create_region(self, center: Tensor, **fields: Any) -> NormBallRegion:
        key = "radius", center.device, center.shape, fields["dtype"]
        radius = self._get_cached(key, lambda: self._create_radius(center, fields["dtype"]))
        return self.region_type(center=center, radius=radius, **fields)

    def _validate_magnitude(self, center: Tensor, dtype: torch.dtype) -> None:
        """Raise if the radius overflows `dtype`, or the norms that attacks compute in the dtype of `center`."""
        eps: Any = self.eps
        std: Any = 1.0 if self.std is None else self.std
        max_eps = eps.max().item() if isinstance(eps, Tensor) else eps
        min_std = std.min().item() if isinstance(std, Tensor) else std
        max_sum = torch.finfo(center.dtype).max / (_OVERFLOW_MARGIN * math.prod(center.shape[1:]))
        max_norm = max_sum if self.order == math.inf else max_sum ** (1 / self.order)
        limit = min(max_norm, min(max_norm, torch.finfo(dtype).max) * min_std)
        if max_eps > limit:
            raise ValueError(
                f"eps={max_eps:.3g} overflows {dtype}. The largest radius for examples of shape "
                f"{tuple(center.shape[1:])} is {limit:.3g}."
            )

    def _create_radius(self, center: Tensor, dtype: torch.dtype) -> Tensor:
        self._validate_magnitude(center, dtype)
        eps = convert_values(self.eps, center)
        if eps.ndim == 0:
            return eps.view([1] * center.ndim)
        column_shape = (len(center), *[1] * (center.ndim - 1))
        is_per_example = self.per != "feature" and eps.shape in (column_shape, column_shape[:1])
        fits_features = eps.ndim >= center.ndim - 1 and is_broadcastable(eps, (1, *center.shape[1:]))
        is_per_feature = self.per != "example" and self.order == math.inf and fits_features
        if is_per_example and is_per_feature and eps.numel() > 1:
            raise ValueError(
                f"{len(eps)} radii fit both the examples and the features of a batch of shape {tuple(center.shape)}. "
                "Pass per='example' or per='feature'."
            )
        if is_per_example:
            return eps.reshape(column_shape)
        if is_per_feature:
            return eps if eps.ndim == center.ndim else eps[None]
        if self.per is None and self.order == math.inf and eps.shape == center.shape:
            return eps
        raise ValueError(
            f"eps of shape {tuple(eps.shape)} does not fit a batch of shape {tuple(center.shape)}. Pass one number, "
            f"one per example ({len(center)},) or, with Linf, one per feature {tuple(center.shape[1:])}."
        )
