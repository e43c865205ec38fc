"""The interface between `evaluate_robustness` and an adversary."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from lightning_adv.attacks import Attack
from lightning_adv.rl_ext.observations import ObservationLayout, ObservationObjective, Observations
from lightning_adv.rl_ext.victims import Victim


@dataclass(frozen=True)
class AttackContext:
    """What one evaluation provides to an adversary.

    Attributes:
        victim: Runs the agent, with any recurrent state and action masks, and computes its differentiable outputs.
        layout: Flattens the continuous parts of observations to shape (n_envs, flat_size).
        radii: The positive radii to be evaluated, ascending. Shape: (radius_count, flat_size).
        maximizer: The attack that `Adversary.maximize` runs by default.
        seed: The seed of the evaluation.
        generator: A seeded generator on the agent's device.
    """

    victim: Victim
    layout: ObservationLayout
    radii: Tensor
    maximizer: Attack
    seed: int
    generator: torch.Generator

    def start_training_episodes(self) -> np.random.Generator:
        """Reset the victim to episodes other than the evaluated ones, and return a seeded NumPy generator."""
        rng = np.random.default_rng(self.seed)
        self.victim.reset(int(rng.integers(2**30)))
        return rng


class Adversary(ABC):
    """Selects the observation that an agent receives. Subclass it, and pass an instance in `attacks=`.

    `evaluate_robustness` sets `context`, calls `fit` once, and then calls `perturb` at each step. All calls run under
    `torch.no_grad()`, with the policy in eval mode and the normalization statistics frozen.
    """

    context: AttackContext

    @property
    def name(self) -> str:
        """The adversary's key in the report. Override it with a class attribute."""
        return type(self).__name__

    def fit(self, agent: BaseAlgorithm, env: VecEnv) -> None:  # noqa: B027
        """Train against `agent`, which must not be modified. `env` may be reset and stepped. Optional."""

    @abstractmethod
    def perturb(self, observations: Observations, eps: Observations) -> Observations:
        """Return the perturbed observations. The evaluation projects them onto the L-infinity ball.

        Args:
            observations: The clean observations: a tensor of shape (n_envs, *observation_shape), or a dict of them.
            eps: The radius of each value, with the structure and shapes of `observations`.
        """

    def maximize(
        self,
        objective: ObservationObjective,
        observations: Observations,
        eps: Observations,
        maximizer: Attack | None = None,
    ) -> Observations:
        """Return the observations within `eps` that maximize `objective`, which returns one value per row."""
        context = self.context
        radius = context.layout.flatten(eps)
        return context.layout.maximize(
            objective, observations, radius, maximizer or context.maximizer, context.generator
        )

    def get_settings(self) -> dict[str, Any]:
        """Return the JSON values that the report records for this adversary."""
        return {}
