"""The settings, weighted penalty, saving and loading that all smooth agents share."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_adv.attacks import PGD, Attack
from lightning_adv.rl_ext import env_stack, normalization, sb3_compat
from lightning_adv.rl_ext.agents import schedules, serialization
from lightning_adv.rl_ext.agents.distributed import DistributedMixin
from lightning_adv.rl_ext.agents.schedules import is_auto
from lightning_adv.rl_ext.distributed import TensorRankGroup
from lightning_adv.rl_ext.observations import (
    ObservationLayout,
    ObservationObjective,
    Observations,
    Radius,
    get_goal_keys,
    select_rows,
)
from lightning_adv.rl_ext.policies import (
    SMOOTH_POLICY_CLASSES,
    STOCK_POLICY_CLASSES,
    Penalty,
    SmoothPolicyMixin,
    to_smooth_policy,
    validate_policy,
)
from lightning_adv.utils.io import atomic_write
from lightning_adv.utils.patching import patch_attribute
from lightning_adv.utils.rng import create_keyed_generator
from lightning_adv.utils.validation import validate_non_negative

Weight = float | str | Callable[[float], float]

LATEST_RAMP = (0.2, 0.5)
"""The fractions of training at which the `"auto"` ramp starts and ends at the latest."""

_AUTO_RAMP_HORIZONS = (10, 25)
"""The start and end of the `"auto"` ramp, in effective horizons of 1 / (1 - gamma) timesteps."""

_AUTO_RADIUS = 0.2
"""The `"auto"` radius, in standard deviations."""


class SmoothAgentMixin(DistributedMixin):
    """The SR2L regularizer R = mean over states s of max D(pi(s), pi(s')), for s' in an L-infinity ball around s.

    Subclasses implement `train`. The constructor takes the stock agent's arguments, `fabric`, and those below. An
    argument left at `None` takes the algorithm's entry in `smooth_defaults`.

    Args:
        smooth_eps: The radius, in the units of the policy's input: standard deviations under `VecNormalize`, the
            environment's units without it, and a fraction of 255 for an image. A number, one per dimension, a dict by
            key, or a function of the remaining progress (1 to 0). `"auto"` is 0.2 standard deviations of each
            dimension, with or without `VecNormalize`.
        smooth_coef: The weight of R: a number, a function of the remaining progress, or `"auto"`. See `smooth_weight`.
        smooth_strength: The multiplier of the `"auto"` weight.
        smooth_floor: The value of R below which the `"auto"` weight stops growing.
        smooth_ramp: The fractions of training between which the `"auto"` weight rises linearly from 0. `(0, 0)`
            disables the ramp. `"auto"` ramps from 10 to 25 horizons of 1 / (1 - gamma) timesteps, and no later than
            `(0.2, 0.5)`. A later `learn` call continues from the value reached.
        smooth_attack: The attack that maximizes D over the ball.
        smooth_fraction: The fraction of each batch that is penalized.
    """

    smooth_defaults: ClassVar[dict[str, Any]] = {
        "smooth_strength": 0.02,
        "smooth_floor": 0.1,
        "smooth_ramp": "auto",
        # D is nearly quadratic, so its maximum is at a corner of the ball, and a step of 2 radii reaches any corner.
        "smooth_attack": PGD(steps=2, relative_step_size=2.0, keep_best=False),
        "smooth_fraction": 1.0,
    }
    _weight_names: ClassVar[tuple[str, ...]] = ("smooth_coef",)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        train_owner = next((base for base in cls.__mro__ if "train" in vars(base)), cls)
        if not issubclass(train_owner, SmoothAgentMixin):
            raise TypeError(
                f"{cls.__name__} inherits {train_owner.__name__}.train, which ignores the penalty. List "
                "SmoothOnPolicyMixin or SmoothOffPolicyMixin first among its bases, or add the penalty in train()."
            )
        if cls.policy_aliases:
            aliases = cls.policy_aliases.items()
            cls.policy_aliases = {name: SMOOTH_POLICY_CLASSES.get(policy, policy) for name, policy in aliases}

    def __init__(
        self,
        policy: Any,
        env: Any,
        *args: Any,
        smooth_eps: Radius | Callable[[float], Radius] = "auto",
        smooth_coef: Weight = "auto",
        smooth_strength: float | None = None,
        smooth_floor: float | None = None,
        smooth_ramp: tuple[float, float] | str | None = None,
        smooth_attack: Attack | None = None,
        smooth_fraction: float | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(policy, str | type):
            raise TypeError(
                f"policy must be a name such as 'MlpPolicy' or a policy class, not a {type(policy).__name__} instance. "
                "To start from its weights, pass its class and then call agent.policy.load_state_dict()."
            )
        defaults = self.smooth_defaults
        self.smooth_eps = smooth_eps
        self.smooth_coef = smooth_coef
        self.smooth_strength = defaults["smooth_strength"] if smooth_strength is None else smooth_strength
        self.smooth_floor = defaults["smooth_floor"] if smooth_floor is None else smooth_floor
        self.smooth_ramp: Any = defaults["smooth_ramp"] if smooth_ramp is None else smooth_ramp
        self.smooth_attack = defaults["smooth_attack"] if smooth_attack is None else smooth_attack
        self.smooth_fraction = defaults["smooth_fraction"] if smooth_fraction is None else smooth_fraction
        self.smooth_format = serialization.FORMAT_VERSION
        self.smooth_searches = 0
        self.smooth_skipped = 0
        self.smooth_ramp_reached = 0.0
        self.smooth_statistics: normalization.Statistics | None = None
        if kwargs.get("policy_kwargs"):
            # DDPG writes n_critics=1 into this dict, so a TD3 created from it later would lose a critic.
            kwargs["policy_kwargs"] = dict(kwargs["policy_kwargs"])
        super().__init__(policy, env, *args, **kwargs)

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        """Train as SB3's `learn` does. Warns if a callback stops training before the ramp starts."""
        super().learn(*args, **kwargs)  # type: ignore[safe-super]
        stopped_early = self.num_timesteps < sb3_compat.get_total_timesteps(self)
        if stopped_early and self._uses_ramp() and self._get_ramp_factor() == 0:
            warnings.warn(
                f"Training stopped before {100 * self._get_ramp_bounds()[0]:.3g}% of total_timesteps, where the ramp "
                "starts, so the policy was not regularized. Lower total_timesteps, or pass smooth_ramp=(0, 0).",
                stacklevel=2,
            )
        return self

    def perturb(self, observations: Observations, objective: ObservationObjective) -> Observations:
        """Return the observations within the current radius at which `smooth_attack` finds the largest `objective`."""
        return self._maximize(objective, observations, self._compute_radius(observations))

    def actor_penalty(self, observations: Observations) -> Penalty:
        """Return R on the first `smooth_fraction` of a shuffled batch."""
        observations = select_rows(observations, self.smooth_fraction)
        return to_smooth_policy(self.policy).actor_penalty(observations, partial(self.perturb, observations))

    def smooth_weight(self, penalty: float, observations: Observations) -> float:
        """Return the weight of R in this update, given its value `penalty` on `observations`.

        `"auto"` is `ramp * smooth_strength * scale / (R + smooth_floor)`, with the scale of the algorithm's objective.
        That is the gradient of log(R + smooth_floor), so halving a large R has the same value on every task.
        """
        if not is_auto(self.smooth_coef):
            return self._get_scheduled_weight("smooth_coef")
        scale = self._compute_objective_scale(observations)
        return self._get_ramp_factor() * self.smooth_strength * scale / (penalty + self.smooth_floor)

    def smooth_settings(self) -> dict[str, Any]:
        """Return the regularizer's settings as JSON values."""
        settings = {name: getattr(self, name) for name in ("smooth_eps", *self._weight_names, *self.smooth_defaults)}
        return schedules.serialize_setting(settings | {"smooth_attack": self.smooth_attack.to_config()})

    def save(self, path: Any, exclude: Any = None, include: Any = None) -> None:
        """Save as SB3 does, with the settings, wrappers and `VecNormalize` statistics as JSON. Stock SB3 can load it.

        `path` is a local path, an fsspec URL or a file object. An existing file is replaced atomically. Only rank 0
        writes, and the other ranks do not wait for it.
        """
        if self.ranks.rank > 0:
            return
        stored = self.smooth_settings() | {
            "smooth_statistics": normalization.get_agent_statistics(self),
            "smooth_wrappers": env_stack.get_agent_wrappers(self),
            "policy_class": STOCK_POLICY_CLASSES.get(self.policy_class, self.policy_class),
        }
        with ExitStack() as stack:
            for name, value in stored.items():
                stack.enter_context(patch_attribute(self, name, value))
            if isinstance(path, str | os.PathLike):
                path = stack.enter_context(atomic_write(serialization.get_save_path(path)))
            super().save(path, exclude, include)

    @classmethod
    def load(
        cls, path: Any, env: Any = None, device: Any = "auto", custom_objects: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Load as SB3 does, also from an fsspec URL. Keyword arguments override settings, and include `fabric`.

        `custom_objects` must replace any entry that another Python version saved as bytecode.
        """
        archive = serialization.read_archive(path)
        custom_objects = archive.complete_custom_objects(custom_objects or {})
        if kwargs.get("fabric") is not None:
            device = TensorRankGroup.from_fabric(kwargs["fabric"]).device
        settings = archive.get_implied_settings() | kwargs
        return super().load(archive.file, env, device, custom_objects, *args, **settings)  # type: ignore[arg-type]

    def _setup_model(self) -> None:
        if self.smooth_format > serialization.FORMAT_VERSION:
            raise ValueError(
                f"This agent has smooth_format={self.smooth_format}, from a later release of lightning-adv; this one "
                f"reads up to {serialization.FORMAT_VERSION}. Upgrade, or load it with the stock SB3 class."
            )
        self.smooth_format = serialization.FORMAT_VERSION
        opt_in_keys = () if getattr(self, "smooth_perturb_goal", False) else get_goal_keys(self)
        self._layout = ObservationLayout(self.observation_space, opt_in_keys)
        self._validate_settings()
        self._restore_statistics()
        self.policy_class = SMOOTH_POLICY_CLASSES.get(self.policy_class, self.policy_class)
        super()._setup_model()
        if isinstance(self.policy, SmoothPolicyMixin):
            self.policy.regularized = True
        validate_policy(self.policy)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        self._validate_settings()
        self._restore_statistics()
        if self.smooth_statistics and not normalization.get_observation_moments(self.get_vec_normalize_env()):
            raise ValueError(
                "This agent was trained under VecNormalize, but its environment has none. "
                "Load it with env=VecNormalize(env), which receives the saved statistics."
            )
        # Without a search so far, the recorded progress is that of a stock agent or of a run before its ramp.
        if self.smooth_searches > 0:
            self.smooth_ramp_reached = self._get_ramp_factor()
        return super()._setup_learn(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_layout"]

    def _get_shared_settings(self) -> dict[str, Any]:
        return super()._get_shared_settings() | self.smooth_settings() | {"ramp": self.smooth_ramp_reached}

    def _get_scheduled_value(self, name: str) -> Any:
        setting = getattr(self, name)
        return setting(sb3_compat.get_progress_remaining(self)) if callable(setting) else setting

    def _get_scheduled_weight(self, name: str) -> float:
        return validate_non_negative(self._get_scheduled_value(name), name)

    def _uses_ramp(self) -> bool:
        return is_auto(self.smooth_coef) and self.smooth_strength > 0

    def _get_ramp_bounds(self) -> Sequence[float]:
        if not is_auto(self.smooth_ramp):
            return self.smooth_ramp
        # Advantages are mostly noise until the critic has seen several horizons. Until then the penalty would dominate
        # the gradient and lead to a nearly constant policy.
        horizon_count = (1 - self.gamma) * sb3_compat.get_total_timesteps(self)  # type: ignore[attr-defined]
        if horizon_count <= 0:
            return LATEST_RAMP
        return [min(n / horizon_count, latest) for n, latest in zip(_AUTO_RAMP_HORIZONS, LATEST_RAMP, strict=True)]

    def _get_ramp_factor(self) -> float:
        """Return the ramp's value in [0, 1]. It never falls below the value that an earlier `learn` call reached."""
        progress = 1 - sb3_compat.get_progress_remaining(self)
        start, end = self._get_ramp_bounds()
        if progress >= end:
            return 1.0
        factor = (progress - start) / (end - start) if progress > start else 0.0
        return max(factor, self.smooth_ramp_reached)

    def _is_actor_penalized(self) -> bool:
        if is_auto(self.smooth_coef):
            return self._get_ramp_factor() * self.smooth_strength > 0
        return self._get_scheduled_weight("smooth_coef") > 0

    def _compute_radius(self, observations: Observations) -> Tensor:
        """Return the current `smooth_eps` for each continuous value. Shape: (1, flat_size)."""
        eps = self._get_scheduled_value("smooth_eps")
        if not is_auto(eps):
            return self._layout.flatten_radius(eps, "smooth_eps")
        normalized_keys = normalization.get_observation_moments(self.get_vec_normalize_env())
        return _AUTO_RADIUS * self._layout.compute_std(observations, normalized_keys, self.update_group)

    def _maximize(self, objective: ObservationObjective, observations: Observations, radius: Tensor) -> Observations:
        self.smooth_searches += 1
        search_index = self.smooth_searches * self.ranks.size + self.ranks.rank
        generator = create_keyed_generator(self.device, "smooth", self.seed, search_index)
        return self._layout.maximize(objective, observations, radius, self.smooth_attack, generator)

    def _compute_objective_scale(self, observations: Observations) -> float:
        """Return the scale of the policy's objective: on-policy, the standard deviation of the advantages."""
        if getattr(self, "normalize_advantage", True):
            return 1.0
        advantages = torch.from_numpy(self.rollout_buffer.advantages)  # type: ignore[attr-defined]
        return self.update_group.compute_moments(advantages, correction=0)[1].item()

    def _compute_actor_weight(self, penalty: Tensor, observations: Observations) -> float:
        return self.smooth_weight(self.update_group.mean(penalty).item(), observations)

    def _compute_penalty_gradients(
        self, network_name: str, penalty: Tensor, weight: float, parameters: Sequence[nn.Parameter]
    ) -> Sequence[Tensor | None] | None:
        """Return this rank's gradients of `weight * penalty` and log both, or `None` if any rank's is not finite."""
        weighted_penalty = weight * penalty
        gradients = torch.autograd.grad(weighted_penalty, parameters, allow_unused=True)
        values = torch.cat(
            [value.reshape(-1) for value in (weighted_penalty.detach(), *gradients) if value is not None]
        )
        # Adam stores squared gradients, so the squares must be finite too.
        sum_of_squares, penalty = self.update_group.mean_tensors(values.dot(values), penalty)
        if not math.isfinite(sum_of_squares):
            self.smooth_skipped += 1
            self.logger.record("smooth/skipped", self.smooth_skipped)
            warnings.warn(
                f"The {network_name}'s smoothness penalty or its gradient is not finite, so this update omits it; "
                "smooth/skipped counts these. Check for a collapsed action standard deviation, or a very large "
                "smooth_eps or weight.",
                RuntimeWarning,
                stacklevel=2,
            )
            return None
        self.logger.record_mean(f"smooth/{network_name}_penalty", penalty.item())
        self.logger.record_mean(f"smooth/{network_name}_weight", weight)
        return gradients

    def _add_penalty_gradients(
        self, network_name: str, penalty: Tensor, weight: float, networks: Sequence[nn.Module], multiplier: int = 1
    ) -> None:
        """Add the gradients of `multiplier * weight * penalty` to the `.grad` of the parameters of `networks`."""
        parameters = [
            parameter for network in networks for parameter in network.parameters() if parameter.requires_grad
        ]
        gradients = self._compute_penalty_gradients(network_name, penalty, weight, parameters)
        if gradients is None:
            return
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                parameter.grad += multiplier * gradient

    def _restore_statistics(self) -> None:
        wrapper = self.get_vec_normalize_env()
        if self.smooth_statistics is not None and wrapper is not None and normalization.is_untrained(wrapper):
            normalization.restore_statistics(self.smooth_statistics, wrapper)

    def _validate_settings(self) -> None:
        for name in ("smooth_eps", *self._weight_names):
            setting = schedules.parse_setting(getattr(self, name), name)
            setattr(self, name, setting)
            if is_auto(setting) and name != "smooth_critic_coef":
                continue
            validate = self._layout.broadcast_radius if name == "smooth_eps" else validate_non_negative
            for value in schedules.sample_schedule(setting):
                validate(value, name)
        self.smooth_strength = validate_non_negative(self.smooth_strength, "smooth_strength")
        self.smooth_floor = validate_non_negative(self.smooth_floor, "smooth_floor")
        if self.smooth_floor == 0:
            raise ValueError("smooth_floor must be above 0, not 0: the weight of a zero penalty would be infinite.")
        if not is_auto(self.smooth_ramp):
            self.smooth_ramp = _validate_ramp(self.smooth_ramp)
        self.smooth_fraction = validate_non_negative(self.smooth_fraction, "smooth_fraction")
        if not 0 < self.smooth_fraction <= 1:
            raise ValueError(f"smooth_fraction must be above 0 and at most 1, not {self.smooth_fraction}.")
        self.smooth_attack = Attack.from_config(self.smooth_attack)  # type: ignore[type-abstract]
        if not getattr(self.smooth_attack, "random_start", True):
            raise ValueError(
                "smooth_attack requires random_start=True: the divergence has zero gradient at the clean observation, "
                "so the penalty would be 0."
            )


def get_latest_batch(batches: Sequence[Any], method_name: str) -> Any:
    """Return the last of `batches`, which were recorded from calls of `method_name`."""
    if not batches:
        raise RuntimeError(
            f"train() began an optimizer step before any call of {method_name}(), so there is no batch to penalize. "
            "Subclass SmoothAgentMixin and add the penalty in a custom train()."
        )
    return batches[-1]


def _validate_ramp(ramp: Any) -> tuple[float, float]:
    if isinstance(ramp, tuple | list) and len(ramp) == 2:
        start, end = (validate_non_negative(fraction, "smooth_ramp") for fraction in ramp)
        if start <= end <= 1:
            return start, end
    raise ValueError(f'smooth_ramp must be "auto" or two ascending fractions, such as (0.2, 0.5), not {ramp!r}.')
