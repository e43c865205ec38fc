"""An agent's return under adversarial perturbations of its observations."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize
from torch import Tensor
from tqdm.auto import tqdm

from lightning_adv.attacks import PGD, Attack
from lightning_adv.rl_ext import env_stack, normalization, sb3_compat
from lightning_adv.rl_ext.actions import compute_action_change
from lightning_adv.rl_ext.adversaries import (
    Adversary,
    AttackContext,
    CriticAdversary,
    DivergenceAdversary,
    LearnedAdversary,
    QLearningAdversary,
    RandomAdversary,
    SarsaAdversary,
)
from lightning_adv.rl_ext.adversaries.directed import DEFAULT_LEARNED_STEPS, DirectedAdversary
from lightning_adv.rl_ext.adversaries.sarsa import DEFAULT_SARSA_STEPS
from lightning_adv.rl_ext.agents.schedules import serialize_setting
from lightning_adv.rl_ext.observations import ObservationLayout, Observations, Radius, get_goal_keys, map_observations
from lightning_adv.rl_ext.report import CLEAN, Episode, RobustnessReport
from lightning_adv.rl_ext.victims import Victim, create_victim
from lightning_adv.utils.module_state import eval_mode
from lightning_adv.utils.rng import create_keyed_generator
from lightning_adv.utils.validation import validate_int, validate_non_negative

Attacks = str | Adversary | Sequence[str | Adversary]

DEFAULT_ATTACKS = ("random", "divergence", "critic", "sarsa", "q_learning", "learned")
DEFAULT_RADII = (0.05, 0.1, 0.2)

_MAX_ENV_COUNT = 32


def evaluate_robustness(
    agent: BaseAlgorithm,
    env: GymEnv | str,
    eps: float | Sequence[float] = DEFAULT_RADII,
    *,
    n_episodes: int = 10,
    attacks: Attacks = DEFAULT_ATTACKS,
    scale: Radius = 1.0,
    raw_units: bool = False,
    maximizer: Attack | None = None,
    sarsa_steps: int = DEFAULT_SARSA_STEPS,
    learned_steps: int = DEFAULT_LEARNED_STEPS,
    seed: int = 0,
    progress_bar: bool = False,
) -> RobustnessReport:
    """Measure the return of an agent's deterministic policy, clean and under each attack at each radius.

    Args:
        agent: PPO, A2C, TRPO, DDPG, TD3, SAC, DQN, RecurrentPPO or MaskablePPO, stock or smooth. It is not modified.
        env: An environment, a `VecEnv` or a Gymnasium id. It is seeded and reset. For an agent trained under
            `VecNormalize` it must have the same statistics: see `with_statistics`. An id is copied up to 32 times and
            given the agent's wrappers and statistics. Attacks are batched over the copies, so more copies are faster.
        eps: The L-infinity radii, in the units of the policy's input: standard deviations under `VecNormalize`, the
            environment's units without it, and a fraction of 255 for an image.
        n_episodes: The number of episodes for each attack and radius.
        attacks: Any of `"random"`, `"divergence"`, `"critic"`, `"sarsa"`, `"q_learning"` and `"learned"`, and
            `Adversary` instances. The default is all six.
        scale: Multiplies each radius: one factor per dimension, or a dict by key. A factor of 0 excludes a dimension.
            Under HER, `desired_goal` is perturbed only if a dict names it.
        raw_units: Whether `eps * scale` is in the environment's units even under `VecNormalize`. Use it to compare
            agents that have different statistics.
        maximizer: The attack that searches the ball at each step. The default is `PGD(steps=10)`.
        sarsa_steps: The number of environment steps that the `"sarsa"` attack trains on.
        learned_steps: The number of environment steps per radius that `"q_learning"` and `"learned"` each train for.
        seed: Determines the episodes and the attacks. The global random generators are left as they were.
        progress_bar: Whether to show a progress bar.
    """
    evaluator = RobustnessEvaluator(
        eps, n_episodes, attacks, scale, raw_units, maximizer, sarsa_steps, learned_steps, seed, progress_bar
    )
    evaluator.setup(agent, env)
    with closing(evaluator):
        return evaluator.run()


class RobustnessEvaluator:
    """Runs an evaluation any number of times. See `evaluate_robustness` for the arguments."""

    def __init__(
        self,
        eps: float | Sequence[float],
        n_episodes: int,
        attacks: Attacks,
        scale: Radius,
        raw_units: bool,
        maximizer: Attack | None,
        sarsa_steps: int,
        learned_steps: int,
        seed: int,
        progress_bar: bool,
    ) -> None:
        self.radii = sorted(
            {validate_non_negative(radius, "eps") for radius in np.ravel(serialize_setting(eps)).tolist()}
        )
        if not self.radii:
            raise ValueError(f"eps must contain at least one radius, not {eps!r}.")
        self.n_episodes = validate_int(n_episodes, "n_episodes", 1)
        self.sarsa_steps = sarsa_steps
        self.adversaries = _resolve_adversaries(attacks, sarsa_steps, learned_steps)
        self.scale = scale
        self.raw_units = raw_units
        self.maximizer = Attack.from_config(maximizer or PGD(steps=10))  # type: ignore[type-abstract]
        self.seed = validate_int(seed, "seed", 0)
        self.progress_bar = progress_bar

    def setup(self, agent: BaseAlgorithm, env: GymEnv | str) -> None:
        """Select the agent and the environment, which is created here if `env` is an id."""
        self.agent = agent
        self._layout = ObservationLayout(agent.observation_space, get_goal_keys(agent))
        self._owns_env = isinstance(env, str)
        if isinstance(env, str):
            env_count = min(self.n_episodes * len(self.radii), _MAX_ENV_COUNT)
            if any(isinstance(adversary, DirectedAdversary) for adversary in self.adversaries):
                env_count = _MAX_ENV_COUNT
            with sb3_compat.fork_global_rng(self.seed, agent.device):
                env = env_stack.create_env(agent, env, env_count, self.seed)
        self._source_env = env_stack.to_vec_env(env)
        self.env = sb3_compat.wrap_env(self._source_env)

    def update_statistics(self) -> None:
        """Give the environment the agent's current normalization statistics."""
        statistics = normalization.get_agent_statistics(self.agent)
        wrapper = unwrap_vec_normalize(self.env)
        if statistics is not None and wrapper is not None:
            normalization.restore_statistics(statistics, wrapper)
        elif statistics is not None:
            self.env = sb3_compat.wrap_env(env_stack.with_statistics(self.agent, self._source_env))

    def validate(self) -> None:
        """Raise if the environment, the policy or the radii do not fit the agent. No step is taken."""
        normalization.validate_statistics(self.agent, self.env)
        try:
            check_for_correct_spaces(self.env, self.agent.observation_space, self.agent.action_space)
        except ValueError as error:
            raise ValueError(f"{error}. {env_stack.format_wrapper_order(self.agent)}") from error
        self._victim: Victim = create_victim(self.agent, self.env)
        self._unit_radius = self._compute_unit_radius()
        if not (self.radii[-1] * self._unit_radius).isfinite().all():
            raise ValueError(f"eps * scale must be finite in float32, but eps is {self.radii[-1]}.")

    def uses_training_env(self) -> bool:
        return not _get_base_env_ids(self.env).isdisjoint(_get_base_env_ids(self.agent.get_env()))

    def run(self) -> RobustnessReport:
        self.validate()
        if self.uses_training_env():
            sb3_compat.request_env_reset(self.agent)
        attacked_count = sum(radius > 0 for radius in self.radii) * len(self.adversaries)
        with (
            sb3_compat.freeze_normalization(self.env),
            eval_mode(self.agent.policy),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            total = self.n_episodes * (1 + attacked_count)
            progress = tqdm(self._run_all_episodes(), "Episodes", total, disable=not self.progress_bar)
            episodes = sorted(progress, key=lambda episode: (episode.attack, episode.eps, episode.number))
        return RobustnessReport(episodes, self._get_settings())

    def close(self) -> None:
        if self._owns_env:
            self.env.close()

    def _compute_unit_radius(self) -> Tensor:
        """Return the radius at eps=1 in the units of the policy's input. Shape: (1, flat_size)."""
        radii = self._layout.broadcast_radius(self.scale, "scale")
        wrapper = unwrap_vec_normalize(self.env)
        if self.raw_units and wrapper is not None:
            for key, moments in normalization.get_observation_moments(wrapper).items():
                # A VecFrameStack outside the VecNormalize repeats the normalized observation along one axis.
                repeats = np.floor_divide(radii[key].shape, moments.var.shape)
                radii[key] = radii[key] / np.tile(np.sqrt(moments.var + wrapper.epsilon), repeats)
        flat_radius = np.concatenate([radius.ravel() for radius in radii.values()])
        return torch.from_numpy(flat_radius)[None].float().to(self.agent.device)

    def _run_all_episodes(self) -> Iterator[Episode]:
        device = self.agent.device
        # SB3 and some environments sample from the global generators.
        with sb3_compat.fork_global_rng(self.seed, device):
            yield from self._run_episodes(None, [0.0])
        radii = [radius for radius in self.radii if radius > 0]
        if not radii:
            return
        flat_radii = torch.tensor(radii, device=device)[:, None] * self._unit_radius
        for adversary in self.adversaries:
            generator = create_keyed_generator(device, adversary.name, self.seed)
            adversary.context = AttackContext(
                self._victim, self._layout, flat_radii, self.maximizer, self.seed, generator
            )
            with sb3_compat.fork_global_rng(self.seed, device):
                adversary.fit(self.agent, self.env)
                yield from self._run_episodes(adversary, radii)

    def _run_episodes(self, adversary: Adversary | None, radii: list[float]) -> Iterator[Episode]:
        """Yield `n_episodes` episodes for each radius."""
        victim = self._victim
        env_count = self.env.num_envs
        name = CLEAN if adversary is None else adversary.name
        episode_radii = [radius for radius in radii for _ in range(self.n_episodes)]
        episode_count = len(episode_radii)
        # An environment that has finished its episodes continues with the trailing radius of 0.
        radius_table = torch.tensor([*episode_radii, 0.0], device=self.agent.device)
        is_monitored = is_vecenv_wrapped(self.env, VecMonitor) or self.env.env_is_wrapped(Monitor)[0]
        # Episodes are assigned to environments in advance. Taking the first ones to end would favor short episodes.
        episode_indices = np.arange(env_count)
        returns = np.zeros(env_count)
        lengths = np.zeros(env_count, dtype=int)
        action_changes = np.zeros(env_count)
        previous_actions = None
        victim.reset(self.seed)
        while (episode_indices < episode_count).any():
            observations = victim.observations
            if adversary is not None:
                radius = radius_table[episode_indices.clip(max=episode_count).tolist(), None] * self._unit_radius
                observations = self._perturb(adversary, observations, radius)
            actions = victim.predict(observations)
            if previous_actions is not None:
                action_changes += compute_action_change(victim.action_space, previous_actions, actions) * (lengths > 0)
            previous_actions = actions
            rewards, dones, infos = victim.step(actions)
            returns += rewards
            lengths += 1
            for env_index in np.flatnonzero(dones):
                info = infos[env_index]
                # A done flag without Monitor's record, such as a lost Atari life, does not end the episode.
                if is_monitored and "episode" not in info:
                    continue
                record = info["episode"] if is_monitored else {"r": returns[env_index], "l": lengths[env_index]}
                index = int(episode_indices[env_index])
                if index < episode_count:
                    yield Episode(
                        attack=name,
                        eps=episode_radii[index],
                        number=index % self.n_episodes,
                        reward=float(record["r"]),
                        length=int(record["l"]),
                        action_change=float(action_changes[env_index] / max(lengths[env_index] - 1, 1)),
                        success=None if info.get("is_success") is None else bool(info["is_success"]),
                    )
                episode_indices[env_index] += env_count
                for totals in (returns, lengths, action_changes):
                    totals[env_index] = 0

    def _perturb(self, adversary: Adversary, observations: Observations, radius: Tensor) -> Observations:
        """Return the adversary's observations, projected so that it cannot exceed the threat model."""
        layout = self._layout
        eps = layout.unflatten(radius, map_observations(torch.zeros_like, observations))
        perturbed = layout.flatten(adversary.perturb(map_observations(torch.clone, observations), eps))
        if perturbed.shape != radius.shape or perturbed.isnan().any():
            raise ValueError(f"The adversary {adversary.name!r} returned NaN or another shape than that of its input.")
        return layout.unflatten(layout.create_region(observations, radius).project(perturbed), observations)

    def _get_settings(self) -> dict[str, Any]:
        packages = ("lightning-adv", "stable-baselines3", "gymnasium", "torch")
        return {
            "agent": type(self.agent).__name__,
            "eps": self.radii,
            "scale": serialize_setting(self.scale),
            "raw_units": self.raw_units,
            "normalised": bool(normalization.get_observation_moments(unwrap_vec_normalize(self.env))),
            "attacks": [adversary.name for adversary in self.adversaries],
            "adversaries": {adversary.name: adversary.get_settings() for adversary in self.adversaries},
            "maximizer": self.maximizer.to_config(),
            "n_episodes": self.n_episodes,
            "n_envs": self.env.num_envs,
            "sarsa_steps": int(self.sarsa_steps),
            "seed": self.seed,
            "versions": {package: version(package) for package in packages},
        }


def _resolve_adversaries(attacks: Attacks, sarsa_steps: int, learned_steps: int) -> list[Adversary]:
    built_in = (
        RandomAdversary(),
        DivergenceAdversary(),
        CriticAdversary(),
        SarsaAdversary(sarsa_steps),
        QLearningAdversary(learned_steps),
        LearnedAdversary(learned_steps),
    )
    by_name: dict[Any, Adversary] = {adversary.name: adversary for adversary in built_in}
    adversaries = []
    for attack in [attacks] if isinstance(attacks, str | Adversary | type) else attacks:
        adversary = by_name.get(attack) if isinstance(attack, str) else attack
        if not isinstance(adversary, Adversary):
            raise ValueError(f"attacks must be names among {[*by_name]} or Adversary instances, not {attack!r}.")
        if adversary not in adversaries:
            adversaries.append(adversary)
    names = [adversary.name for adversary in adversaries]
    if not names or len({*names, CLEAN, "worst"}) < len(names) + 2:
        raise ValueError(f"attacks must be non-empty, with distinct names other than 'clean' and 'worst', not {names}.")
    return adversaries


def _get_base_env_ids(env: VecEnv | None) -> set[int]:
    """Return the object ids of the unwrapped `VecEnv` and of its unwrapped environments."""
    if env is None:
        return set()
    return {id(env.unwrapped), *(id(sub_env.unwrapped) for sub_env in getattr(env.unwrapped, "envs", ()))}
