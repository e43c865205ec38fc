"""The continuous parts of observations, flattened to shape (batch_size, flat_size) for the L-infinity threat model."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor

from lightning_adv.attacks import Attack
from lightning_adv.rl_ext.distributed import TensorRankGroup
from lightning_adv.threats import Linf, NormBallRegion
from lightning_adv.utils.validation import validate_non_negative

Observations = Any
"""A batch as a policy receives it: a tensor, or a dict of tensors."""

ObservationObjective = Callable[[Observations], Tensor]
"""Maps a batch of observations to the values to maximize. Shape: (batch_size,)."""

Radius = float | str | list[Any] | np.ndarray | Tensor | Mapping[str, Any]
"""A number, an array that broadcasts to an observation or, for Dict observations, either of these by key."""

_PIXEL_RANGE = 255.0


def map_observations(function: Callable[..., Any], observations: Observations, *others: Observations) -> Observations:
    """Apply `function` to a batch, or to each entry of a dict. It also receives the matching part of `others`."""
    if isinstance(observations, dict):
        return {key: function(value, *(other[key] for other in others)) for key, value in observations.items()}
    return function(observations, *others)


def select_rows(observations: Observations, fraction: float = 1.0, step: int = 1) -> Observations:
    """Return a view of every `step`-th row in the first `fraction` of a batch, rounded up."""
    return map_observations(lambda batch: batch[: math.ceil(fraction * len(batch)) : step], observations)


def get_batch_size(observations: Observations) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def to_numpy(observations: Observations) -> Any:
    return map_observations(lambda batch: batch.detach().cpu().numpy(), observations)


def get_goal_keys(agent: BaseAlgorithm) -> tuple[str, ...]:
    """Return the observation keys that hold a task's goal under hindsight experience replay (HER)."""
    buffer_class = getattr(agent, "replay_buffer_class", None)
    return ("desired_goal",) if buffer_class is not None and issubclass(buffer_class, HerReplayBuffer) else ()


class ObservationLayout:
    """The floating-point boxes and images of an observation space. Other parts are discrete and never perturbed.

    Images stay within [0, 255]. Other boxes are not clipped to their bounds, which do not hold after `VecNormalize`.

    Args:
        space: The observation space.
        opt_in_keys: Keys of a Dict space whose radius is 0 unless a mapping of radii names them.
    """

    def __init__(self, space: spaces.Space, opt_in_keys: Collection[str] = ()) -> None:
        parts: Mapping[Any, spaces.Space] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        self.boxes = {
            key: part
            for key, part in parts.items()
            if isinstance(part, spaces.Box) and (np.issubdtype(part.dtype, np.floating) or is_image_space(part))
        }
        if not self.boxes:
            raise ValueError(
                f"The observation space {space} has nothing continuous to perturb. "
                "It requires a floating-point Box or an image, alone or in a Dict."
            )
        self._opt_in_keys = opt_in_keys
        self._sizes = [math.prod(box.shape) for box in self.boxes.values()]
        self._image_keys = {key for key, box in self.boxes.items() if is_image_space(box)}
        self._bounds = None
        if self._image_keys:
            is_pixel = torch.from_numpy(np.repeat([key in self._image_keys for key in self.boxes], self._sizes))
            self._bounds = (torch.where(is_pixel, 0.0, -math.inf), torch.where(is_pixel, _PIXEL_RANGE, math.inf))

    def broadcast_radius(self, eps: Radius, name: str) -> dict[Any, np.ndarray]:
        """Return each box's radii in its own shape. For an image, `eps` is a fraction of 255. Errors cite `name`."""
        if not isinstance(eps, Mapping):
            eps = {key: eps for key in self.boxes if key not in self._opt_in_keys}
        elif None in self.boxes:
            raise ValueError(f"{name} has the keys {[*eps]}, but the observation space is not a Dict.")
        elif not eps or not set(eps) <= set(self.boxes):
            raise ValueError(f"{name} has the keys {[*eps]}, but the continuous keys are {[*self.boxes]}.")
        return {
            key: _broadcast(eps.get(key, 0.0), box.shape, name if key is None else f"{name}[{key!r}]")
            * (_PIXEL_RANGE if key in self._image_keys else 1.0)
            for key, box in self.boxes.items()
        }

    def flatten_radius(self, eps: Radius, name: str) -> Tensor:
        """Return `broadcast_radius` as a CPU tensor of shape (1, flat_size)."""
        radii = [radius.ravel() for radius in self.broadcast_radius(eps, name).values()]
        return torch.from_numpy(np.concatenate(radii))[None].float()

    def compute_std(
        self, observations: Observations, normalized_keys: Collection[Any], group: TensorRankGroup
    ) -> Tensor:
        """Return each value's standard deviation in the batches of `group`. Shape: (1, flat_size).

        It is 1 for `normalized_keys`, 0 for opt-in keys, and pooled over the pixels of an image.
        """
        stds = []
        for key, part in zip(self.boxes, self.flatten(observations).split(self._sizes, 1), strict=True):
            if key in self._opt_in_keys:
                std = part.new_zeros(())
            elif key in normalized_keys:
                std = part.new_ones(())
            else:
                _, std = group.compute_moments(part, None if key in self._image_keys else 0, correction=0)
            stds.append(std.expand(part.shape[1]))
        return torch.cat(stds)[None]

    def flatten(self, observations: Observations) -> Tensor:
        """Return the continuous parts in float32. Shape: (batch_size, flat_size)."""
        parts = [observations if key is None else observations[key] for key in self.boxes]
        rows = [part.reshape(len(part), -1).float() for part in parts]
        return rows[0] if len(rows) == 1 else torch.cat(rows, 1)

    def unflatten(self, rows: Tensor, template: Observations) -> Observations:
        """Return `template` with its continuous parts replaced by `rows`."""
        if None in self.boxes:
            return rows.reshape(template.shape)
        parts = zip(self.boxes, rows.split(self._sizes, 1), strict=True)
        return {**template, **{key: part.reshape(template[key].shape) for key, part in parts}}

    def clip_pixels(self, rows: Tensor) -> Tensor:
        """Clip the images in `rows`, of shape (..., flat_size), to [0, 255]."""
        return rows if self._bounds is None else rows.clamp(*(bound.to(rows.device) for bound in self._bounds))

    def create_region(self, observations: Observations, radius: Tensor) -> NormBallRegion:
        """Return the L-infinity balls of the flattened `observations`. `radius` has 1 or batch_size rows."""
        return Linf(radius, bounds=self._bounds).around(self.flatten(observations))

    def maximize(
        self,
        objective: ObservationObjective,
        observations: Observations,
        radius: Tensor,
        attack: Attack,
        generator: torch.Generator,
    ) -> Observations:
        """Return the observations within `radius` at which `attack` finds the largest `objective`."""
        region = self.create_region(observations, radius)
        maximum = attack.maximize(lambda rows: objective(self.unflatten(rows, observations)), region, generator)
        return self.unflatten(maximum.point, observations)


def _broadcast(eps: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    if isinstance(eps, Tensor):
        eps = eps.tolist()
    if np.ndim(eps) == 0:
        eps = validate_non_negative(eps, name)
    values = np.asarray(eps, dtype=float)
    if not ((values >= 0) & (values <= np.finfo(np.float32).max)).all():
        raise ValueError(f"{name} must be finite in float32 and at least 0, not {eps!r}.")
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {values.shape}, which does not broadcast to the observation shape {shape}. "
            "Pass one number, or one per dimension."
        ) from None
