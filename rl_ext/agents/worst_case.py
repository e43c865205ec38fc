"""Worst-case updates: the actor receives the observation within the radius whose action has the lowest Q."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_adv.rl_ext import sb3_compat
from lightning_adv.rl_ext.observations import ObservationObjective, Observations, map_observations, select_rows

RadiusSearch = Callable[[ObservationObjective, Observations, Tensor], Observations]
"""Takes an objective, observations and a radius, and returns the perturbed observations that maximize it."""

_ROTATION_INTERVAL = 500
"""The number of steps per environment after which other environments are attacked."""


class WorstCaseUpdate:
    """Perturbs the actor's input in the TD target, the actor loss and rollouts. The critic's input stays clean.

    Args:
        agent: An off-policy agent with an `actor` and a `critic`.
        search: Maximizes an objective over the ball.
    """

    def __init__(self, agent: Any, search: RadiusSearch) -> None:
        self._agent = agent
        self._search = search
        self._modules = [*agent.actor.modules(), *agent.critic.modules()]
        self.radius: Tensor | None = None
        """The radius of the latest update, which rollouts reuse. Shape: (1, flat_size)."""
        self._replacements: list[tuple[Observations, Observations]] = []
        self._was_applied = False

    @contextmanager
    def replace_actor_inputs(self) -> Iterator[None]:
        """Wrap `train` in this. The actors then receive the result of `perturb_batch` in place of that batch."""
        self._was_applied = False
        with ExitStack() as stack:
            stack.callback(self._replacements.clear)
            for name in ("actor", "actor_target"):
                if hasattr(self._agent, name):
                    stack.enter_context(sb3_compat.map_actor_inputs(getattr(self._agent, name), self._replace_input))
            yield
        if not self._was_applied:
            raise RuntimeError(
                "worst_case_fraction had no effect: train() did not pass the batch from replay_buffer.sample() to "
                "actor.extract_features(). Pass worst_case_fraction=0 for this agent or policy."
            )

    def perturb_batch(self, batch: Any, fraction: float, radius: Tensor) -> None:
        """Perturb the first `fraction` of the observations and next observations of a replay batch, in one search."""
        self.radius = radius
        current = select_rows(batch.observations, fraction)
        following = select_rows(batch.next_observations, fraction)
        with _clear_training_flags(self._modules):
            perturbed = self._find_worst_case(map_observations(lambda *parts: torch.cat(parts), current, following))
        for index, clean in enumerate((batch.observations, batch.next_observations)):
            rows = map_observations(lambda part, index=index: part.chunk(2)[index], perturbed)
            self._replacements[index : index + 1] = [(clean, map_observations(_replace_first_rows, clean, rows))]

    def perturb_rollout(self, observations: Any, fraction: float) -> Any:
        """Return NumPy `observations`, one per environment, with those of the attacked environments perturbed."""
        agent = self._agent
        # The assignment rotates, so that even one environment is attacked for `fraction` of its steps.
        rotation = agent.num_timesteps // (agent.n_envs * agent.ranks.size * _ROTATION_INTERVAL)
        indices = np.arange(agent.n_envs) + agent.ranks.rank * agent.n_envs + rotation
        is_attacked = np.floor((indices + 1) * fraction) > np.floor(indices * fraction)
        if self.radius is None or not is_attacked.any():
            return observations
        attacked, _ = agent.policy.obs_to_tensor(map_observations(lambda part: part[is_attacked], observations))

        def replace_attacked_rows(clean: np.ndarray, rows: Tensor) -> np.ndarray:
            result = clean.astype(np.float32 if rows.is_floating_point() else clean.dtype)
            result[is_attacked] = rows.cpu().numpy()
            return result

        return map_observations(replace_attacked_rows, observations, self._find_worst_case(attacked))

    def _find_worst_case(self, observations: Observations) -> Observations:
        assert self.radius is not None
        critic = self._agent.critic
        with torch.no_grad():
            features = critic.extract_features(observations, critic.features_extractor)

        def compute_negative_q(candidates: Observations) -> Tensor:
            actions = sb3_compat.predict_deterministic(self._agent.policy, candidates)
            return -critic.q_networks[0](torch.cat([features, actions], 1)).mean(1)

        return self._search(compute_negative_q, observations, self.radius)

    def _replace_input(self, observations: Observations) -> Observations:
        for clean, perturbed in self._replacements:
            if observations is clean:
                self._was_applied = True
                return perturbed
        return observations


@contextmanager
def _clear_training_flags(modules: list[nn.Module]) -> Iterator[None]:
    """Disable dropout and BatchNorm updates. On small networks, `eval_mode` would cost as much as the search."""
    training_modules = [module for module in modules if module.training]
    for module in training_modules:
        vars(module)["training"] = False
    try:
        yield
    finally:
        for module in training_modules:
            vars(module)["training"] = True


def _replace_first_rows(clean: Tensor, rows: Tensor) -> Tensor:
    return torch.cat([rows, clean[len(rows) :].to(rows.dtype)])
