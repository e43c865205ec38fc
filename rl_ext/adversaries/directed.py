"""The base of adversaries that learn in which direction to move the agent's action."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_adv.attacks import PGD, Attack
from lightning_adv.rl_ext.adversaries.base import Adversary
from lightning_adv.rl_ext.observations import Observations, map_observations
from lightning_adv.utils.validation import validate_int

DEFAULT_LEARNED_STEPS = 50_000

TRAINING_MAXIMIZER = PGD(steps=1)
"""Replaces the evaluation's maximizer while an adversary trains."""

_CORNER_COUNT = 32


class SearchResult(NamedTuple):
    """The perturbed observations, and the encoded actions at the corners, of shape (corner_count, n_envs, size)."""

    observations: Observations
    corner_actions: Tensor


class DirectedAdversary(Adversary):
    """Trains a director, which maps a state to a direction in the space of encoded actions, for all radii at once.

    Args:
        steps: The number of environment steps to train for, per radius.
    """

    def __init__(self, steps: int = DEFAULT_LEARNED_STEPS) -> None:
        self.steps = validate_int(steps, "learned_steps", 1)

    def get_settings(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def get_training_radius(self, episode_counts: np.ndarray) -> Tensor:
        """Return each environment's radius, which cycles with its count of episodes. Shape: (n_envs, flat_size)."""
        indices = (np.arange(len(episode_counts)) + episode_counts) % len(self.context.radii)
        return self.context.radii[indices.tolist()]

    @torch.no_grad()
    def compute_state(self, observations: Observations, radius: Tensor) -> Tensor:
        """Concatenate the radius relative to the largest one, the agent's features and its encoded clean action."""
        victim = self.context.victim
        relative_radius = radius.sum(1, keepdim=True) / self.context.radii[-1].sum().clamp_min(1e-30)
        return torch.cat(
            [relative_radius, victim.extract_features(observations), victim.compute_action(observations)], 1
        )

    @torch.no_grad()
    def search(self, directions: Tensor, observations: Observations, radius: Tensor, maximizer: Attack) -> SearchResult:
        """Find the observations within `radius` that move the encoded actions furthest along `directions`."""
        victim = self.context.victim
        layout = self.context.layout
        generator = self.context.generator
        region = layout.create_region(observations, radius)
        # A policy can be saturated or multimodal within the ball, so PGD starts at the best of some random corners.
        signs = 2 * torch.randint(2, (_CORNER_COUNT, *radius.shape), generator=generator, device=radius.device) - 1
        corners = layout.clip_pixels(region.center + signs * radius)
        template = map_observations(lambda part: torch.cat([part] * _CORNER_COUNT), observations)
        output = victim.compute_output(layout.unflatten(corners.flatten(0, 1), template))
        corner_actions = victim.encode_output(output, relaxed=False).view(_CORNER_COUNT, *directions.shape)
        best_indices = (corner_actions * directions).sum(2).argmax(0)
        start = corners.take_along_dim(best_indices[None, :, None], 0)[0]

        def compute_alignment(rows: Tensor) -> Tensor:
            return (victim.compute_action(layout.unflatten(rows, observations)) * directions).sum(1)

        maximum = maximizer.maximize(compute_alignment, region, generator, start)
        return SearchResult(layout.unflatten(maximum.point, observations), corner_actions)
