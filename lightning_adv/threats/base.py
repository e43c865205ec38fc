"""The base class of threat models."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_adv.threats.domain import InputDomain
from lightning_adv.threats.region import Region
from lightning_adv.threats.values import Values, is_all_true, parse_values
from lightning_adv.utils.config import OMIT_DEFAULT, Configurable
from lightning_adv.utils.validation import validate_int

# float32 resolves levels of up to this many bits well enough to validate and round them.
_MAX_BITS = 16
# Bounds the cache of a threat whose batches vary in shape, as padded sequences do.
_MAX_CACHE_SIZE = 64


class EvaluationAttack(NamedTuple):
    """One stage of a threat's default evaluation. It runs on the examples that earlier stages left robust."""

    attack: dict[str, Any]
    """The argument of `Attack.from_config`."""
    objective: str = "margin"
    target_count: int = 0
    """0 for one untargeted run, or the number of most likely wrong classes that each get a targeted run."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Threat(Configurable, ABC):
    """A threat model: for each example, the set of inputs that an adversary may choose from.

    A subclass sets `region_type` and implements `create_region`. See `NormBall` for `eps`.

    Args:
        bounds: The minimum and maximum valid input before normalization, each a number or one value per feature.
            `None` for unbounded inputs.
        mean: For batches that are normalized as `(x - mean) / std`. A number, or one value per channel (dimension 1).
        std: See `mean`.
        bits: Restricts adversarial examples to the `2**bits` evenly spaced values in `bounds`, so that with `bits=8` a
            saved image stays adversarial. The inputs must be on that grid too.
    """

    bounds: tuple[Values, Values] | None = (0.0, 1.0)
    mean: Values | None = None
    std: Values | None = None
    bits: int | None = field(default=None, metadata=OMIT_DEFAULT)

    region_type: ClassVar[type[Region]]
    """The class that `around` returns, which determines the applicable attacks."""
    training_attack: ClassVar[dict[str, Any]] = {"name": "WorstOf"}
    """The config of the default attack in training."""
    validation_attack: ClassVar[dict[str, Any]] = {"name": "WorstOf"}
    """The config of the default attack in validation."""
    evaluation_attacks: ClassVar[tuple[EvaluationAttack, ...]] = (
        EvaluationAttack({"name": "WorstOf", "tries": 100}, "ce"),
    )
    """The stages of the `"ensemble"` recipe. For a `NormBall` that recipe is adaptive and does not use them."""

    def __post_init__(self) -> None:
        if self.bounds is not None:
            if not isinstance(self.bounds, Sequence) or len(self.bounds) != 2:
                raise ValueError(f"bounds must be a pair (low, high) or None, not {self.bounds!r}.")
            low, high = (parse_values(bound, "bounds") for bound in self.bounds)
            if not is_all_true(low <= high):
                raise ValueError(f"bounds must be (low, high) with low <= high, not {self.bounds!r}.")
            self._set_fields(bounds=(low, high))
        if (self.mean is None) != (self.std is None):
            raise ValueError(f"Pass both mean= and std= or neither, not mean={self.mean!r}, std={self.std!r}.")
        if self.mean is not None:
            mean = parse_values(self.mean, "mean")
            std = parse_values(self.std, "std")
            if not (is_all_true(abs(mean) < math.inf) and is_all_true((std > 0) & (std < math.inf))):
                raise ValueError(f"mean must be finite and std above 0, not mean={self.mean!r}, std={self.std!r}.")
            self._set_fields(mean=mean, std=std)
        if self.bits is not None:
            self._set_fields(bits=validate_int(self.bits, "bits", 1))
            width = None if self.bounds is None else high - low
            if self.bits > _MAX_BITS or not isinstance(width, float) or not 0 < width < math.inf:
                raise ValueError(
                    f"bits must be at most {_MAX_BITS} and requires two finite scalar bounds with low < high, "
                    f"not bits={self.bits}, bounds={self.bounds}."
                )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Threat) and self.to_config() == other.to_config()

    def __hash__(self) -> int:
        return hash(type(self).__name__)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}

    @property
    def members(self) -> tuple[Threat, ...]:
        """The threats of a `UnionThreat`. Any other threat is its own single member."""
        return (self,)

    @abstractmethod
    def create_region(self, center: Tensor, **fields: Any) -> Region:
        """Return the `region_type` instance for the validated batch `center`. `fields` are those of `Region`."""

    def scaled(self, factor: float) -> Threat:
        """Return this threat with `factor` times the radius."""
        raise ValueError(f"{type(self).__name__} has no radius to scale, so it cannot warm up.")

    def for_any_batch(self) -> Threat:
        """Return this threat as a setting of a whole run, where a vector of radii can only be one per feature."""
        return self

    def around(self, x: Tensor, check_bounds: bool = True) -> Region:
        """Return the allowed set for the batch `x`, of shape (batch_size, ...). Raises if `x` is not a valid input.

        With `check_bounds=False`, a value may lie outside `bounds`. It can then only move toward them.
        """
        if not x.is_floating_point():
            raise TypeError(
                f"Inputs of dtype {x.dtype} have no gradient. Convert images to floating point in the data set "
                "(uint8 / 255). For token ids, pass embedding= with the name of the layer whose output is perturbed."
            )
        if x.ndim == 0 or x.numel() == 0:
            raise ValueError(f"Expected a batch of at least one example, not a tensor of shape {tuple(x.shape)}.")
        center = x.detach() if x.dtype.itemsize >= 4 else x.detach().float()
        domain = self.get_domain(center)
        domain.validate_batch(center, 4 * torch.finfo(x.dtype).eps, check_bounds)
        low = high = None
        if self.bounds is not None:
            # Rounding can leave a valid input slightly outside the bounds. The region must still contain it.
            low = torch.minimum(domain.normalized_bounds[0], center)
            high = torch.maximum(domain.normalized_bounds[1], center)
        return self.create_region(center, low=low, high=high, scale=domain.std, grid=domain.grid, dtype=x.dtype)

    def denormalise(self, x: Tensor) -> Tensor:
        """Convert the batch `x` to the units of the radius and the bounds."""
        return x if self.std is None else self.get_domain(x).denormalize(x)

    def get_domain(self, x: Tensor) -> InputDomain:
        """Return the bounds, normalization and grid as tensors that broadcast over the batch `x`."""
        key = "domain", x.device, x.dtype, x.shape[1:]
        return self._get_cached(key, lambda: InputDomain(x, self.bounds, self.mean, self.std, self.bits))

    def _get_cached(self, key: tuple[Any, ...], create: Any) -> Any:
        """Memoize constant tensors, so that only the first batch copies them to the device."""
        cache = vars(self).setdefault("_cache", {})
        value = cache.get(key)
        if value is None:
            if len(cache) >= _MAX_CACHE_SIZE:
                cache.clear()
            # An inference tensor could not be used in a later autograd graph.
            with torch.inference_mode(False):
                value = cache[key] = create()
        return value
