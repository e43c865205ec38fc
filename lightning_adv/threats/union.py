"""The union of several threat models."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from lightning_adv.threats.base import Threat
from lightning_adv.threats.region import Region

_SHARED_FIELDS = ("bounds", "mean", "std", "bits")


@dataclass(eq=False, kw_only=True)
class UnionRegion(Region):
    """The regions of a union's members. An attack searches each of them and keeps the best result."""

    regions: tuple[Region, ...]

    @property
    def members(self) -> tuple[Region, ...]:
        return tuple(replace(region, noise_keys=self.noise_keys) for region in self.regions)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(super().__getitem__(rows), regions=tuple(region[rows] for region in self.regions))

    def sample(self, generator: torch.Generator) -> Tensor:
        # Only a member can round its samples so that they stay allowed. Rounding them again changes nothing.
        samples = torch.stack([member.as_input(member.sample(generator)) for member in self.members])
        indices = self.broadcast(self.noise(generator, ()) * len(samples)).long()
        return samples.take_along_dim(indices[None], 0)[0].to(self.center.dtype)


@dataclass(frozen=True, eq=False)
class UnionThreat(Threat):
    """The adversary chooses one of several threat models for each example.

    An example is robust only if it is robust under every member. Training attacks one member per batch, in rotation,
    so it costs as much as training on a single member.

    Args:
        threats: The members, as instances or configs. They must agree on `bounds`, `mean`, `std` and `bits`.

    Examples:
        >>> from lightning_adv import L2, Linf
        >>> [type(member).__name__ for member in UnionThreat([Linf(8 / 255), L2(0.5)]).members]
        ['Linf', 'L2']
    """

    threats: Sequence[Any]
    bounds: Any = field(default=None, init=False, repr=False)
    mean: Any = field(default=None, init=False, repr=False)
    std: Any = field(default=None, init=False, repr=False)
    bits: int | None = field(default=None, init=False, repr=False)

    region_type = UnionRegion

    def __post_init__(self) -> None:
        if not isinstance(self.threats, Sequence) or isinstance(self.threats, str) or not self.threats:
            raise ValueError(f"threats must be a non-empty list of threats, not {self.threats!r}.")
        members = tuple(member for threat in self.threats for member in Threat.from_config(threat).members)
        configs = [member.to_config() for member in members]
        for name in _SHARED_FIELDS:
            if any(config.get(name) != configs[0].get(name) for config in configs):
                values = ", ".join(f"{config['name']} has {name}={config.get(name)}" for config in configs)
                raise ValueError(f"The members of a UnionThreat must have the same {name}, but {values}.")
        self._set_fields(threats=members, **{name: getattr(members[0], name) for name in _SHARED_FIELDS})
        super().__post_init__()

    @property
    def members(self) -> tuple[Threat, ...]:
        return tuple(self.threats)

    def scaled(self, factor: float) -> Self:
        return replace(self, threats=[member.scaled(factor) for member in self.members])

    def for_any_batch(self) -> Self:
        return replace(self, threats=[member.for_any_batch() for member in self.members])

    def create_region(self, center: Tensor, **fields: Any) -> UnionRegion:
        regions = tuple(member.create_region(center, **fields) for member in self.members)
        return UnionRegion(center=center, regions=regions, **fields)
