"""Adds the penalty and worst-case updates to off-policy actor-critic agents, without copying their `train`."""

from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

import torch
from stable_baselines3 import DDPG, SAC, TD3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import Tensor

from lightning_adv.attacks import PGD
from lightning_adv.rl_ext import sb3_compat
from lightning_adv.rl_ext.agents.base import LATEST_RAMP, SmoothAgentMixin, Weight, get_latest_batch
from lightning_adv.rl_ext.agents.schedules import is_auto
from lightning_adv.rl_ext.agents.worst_case import WorstCaseUpdate
from lightning_adv.rl_ext.observations import Observations, select_rows
from lightning_adv.rl_ext.policies import Penalty, compute_q_values, to_smooth_policy
from lightning_adv.utils.module_state import eval_mode
from lightning_adv.utils.validation import validate_int, validate_non_negative

_SCALE_UPDATE_INTERVAL = 100
"""The number of actor steps for which a measurement of Q's action gradient is reused."""


class SmoothOffPolicyMixin(SmoothAgentMixin, OffPolicyAlgorithm):
    """Adds the penalty and worst-case updates to an agent whose `actor` and `critic` train on `replay_buffer.sample`.

    List it first among the bases. See `SmoothAgentMixin` for the other arguments.

    Args:
        worst_case_fraction: The fraction of the TD targets, actor losses and rollout steps in which the actor receives
            the observation whose action has the lowest Q. The radius is `smooth_eps`, scaled by `smooth_ramp`.
            `"auto"` is the class's `auto_worst_case_fraction` if `smooth_coef` is `"auto"`, and 0 otherwise.
        smooth_critic_coef: The weight in the critic's loss of max (Q(s, a) - Q(s', a))^2 at the replayed action: a
            number, or a function of the remaining progress.
        smooth_every: Penalize every n-th step of each network, with n times the weight.
        smooth_perturb_goal: Whether `desired_goal` is perturbed under HER if `smooth_eps` is not a dict by key.
    """

    smooth_defaults: ClassVar[dict[str, Any]] = {
        "smooth_strength": 0.1,
        # Balancing tasks require a high feedback gain, which a lower floor would keep reducing.
        "smooth_floor": 1.0,
        "smooth_ramp": LATEST_RAMP,
        "smooth_attack": PGD(steps=1, relative_step_size=2.0, keep_best=False),
        "smooth_fraction": 0.5,
        "smooth_every": 4,
    }
    auto_worst_case_fraction: ClassVar[float] = 0.0
    _weight_names = ("smooth_coef", "smooth_critic_coef")

    actor: Any
    critic: Any

    def __init__(
        self,
        *args: Any,
        worst_case_fraction: float | str = "auto",
        smooth_critic_coef: Weight = 0.0,
        smooth_every: int | None = None,
        smooth_perturb_goal: bool = False,
        **kwargs: Any,
    ) -> None:
        self.worst_case_fraction = worst_case_fraction
        self.smooth_critic_coef = smooth_critic_coef
        self.smooth_every = self.smooth_defaults["smooth_every"] if smooth_every is None else smooth_every
        self.smooth_perturb_goal = smooth_perturb_goal
        self.smooth_steps = {"actor": 0, "critic": 0}
        self.smooth_slope: float | None = None
        super().__init__(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> None:
        batches: deque[Any] = deque(maxlen=1)
        get_batch = partial(get_latest_batch, batches, "replay_buffer.sample")
        worst_case_fraction = self._get_worst_case_fraction()
        radius_factor = self._get_ramp_factor() if worst_case_fraction > 0 else 0.0

        def on_sample(_: tuple, batch: Any) -> None:
            batches.append(batch)
            if radius_factor > 0:
                radius = radius_factor * self._compute_radius(batch.observations)
                self._worst_case.perturb_batch(batch, worst_case_fraction, radius)

        with ExitStack() as stack:
            stack.enter_context(sb3_compat.observe_calls(self.replay_buffer, "sample", on_sample))
            if radius_factor > 0:
                stack.enter_context(self._worst_case.replace_actor_inputs())
                self.logger.record("smooth/worst_case_ramp", radius_factor)
            if self._is_actor_penalized():
                hook = self.actor.optimizer.register_step_pre_hook(lambda *_: self._penalize_actor(get_batch()))
                stack.enter_context(hook)
            if self._get_scheduled_weight("smooth_critic_coef") > 0:
                hook = self.critic.optimizer.register_step_pre_hook(lambda *_: self._penalize_critic(get_batch()))
                stack.enter_context(hook)
            # Hooks run in the order of registration, so the gradients are averaged after the penalties are added.
            optimizers = (self.actor.optimizer, self.critic.optimizer, getattr(self, "ent_coef_optimizer", None))
            stack.enter_context(self.shared_update(*filter(None, optimizers)))
            super().train(*args, **kwargs)

    def critic_penalty(self, observations: Observations, actions: Tensor) -> Penalty:
        """Return the critic's R on the first `smooth_fraction` of a replay batch."""
        observations = select_rows(observations, self.smooth_fraction)
        actions = select_rows(actions, self.smooth_fraction)
        return to_smooth_policy(self.policy).critic_penalty(observations, actions, partial(self.perturb, observations))

    def smooth_settings(self) -> dict[str, Any]:
        """Return the settings of the regularizer and the worst-case update as JSON values."""
        names = ("worst_case_fraction", "smooth_perturb_goal")
        return super().smooth_settings() | {name: getattr(self, name) for name in names}

    def _setup_model(self) -> None:
        super()._setup_model()
        if not hasattr(self.policy, "actor") or not hasattr(self.policy, "critic"):
            raise TypeError(
                f"SmoothOffPolicyMixin requires a policy with an actor and a critic, not {type(self.policy).__name__}."
            )
        self._worst_case = WorstCaseUpdate(self, self._maximize)

    def _sample_action(self, learning_starts: int, *args: Any, **kwargs: Any) -> Any:
        _, observations = sb3_compat.get_last_observations(self)
        fraction = self._get_worst_case_fraction()
        if fraction > 0 and self.num_timesteps >= learning_starts:
            observations = self._worst_case.perturb_rollout(observations, fraction)
        # The replay buffer stores the clean observations, which are restored on exit.
        with sb3_compat.replace_last_observations(self, observations):
            return super()._sample_action(learning_starts, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_worst_case"]

    def _get_worst_case_fraction(self) -> float:
        if not is_auto(self.worst_case_fraction):
            return float(self.worst_case_fraction)
        return self.auto_worst_case_fraction if is_auto(self.smooth_coef) else 0.0

    def _uses_ramp(self) -> bool:
        return super()._uses_ramp() or self._get_worst_case_fraction() > 0

    def _penalize_actor(self, batch: Any) -> None:
        if self.smooth_steps["actor"] % _SCALE_UPDATE_INTERVAL == 0:
            self.smooth_slope = None
        if self._count_step("actor"):
            penalty = self.actor_penalty(batch.observations).value
            # A view, since the worst-case update replaces batch.observations itself in the actor.
            weight = self._compute_actor_weight(penalty, select_rows(batch.observations))
            self._add_penalty_gradients("actor", penalty, weight, [self.actor], self.smooth_every)

    def _penalize_critic(self, batch: Any) -> None:
        if self._count_step("critic"):
            penalty = self.critic_penalty(batch.observations, batch.actions).value
            weight = self._get_scheduled_weight("smooth_critic_coef")
            # SB3 trains a shared features extractor with the actor's loss only.
            networks = self.critic.q_networks if self.critic.share_features_extractor else [self.critic]
            self._add_penalty_gradients("critic", penalty, weight, networks, self.smooth_every)

    def _count_step(self, network_name: str) -> bool:
        """Count an optimizer step of the actor or the critic, and return whether it is penalized."""
        self.smooth_steps[network_name] += 1
        return (self.smooth_steps[network_name] - 1) % self.smooth_every == 0

    def _compute_objective_scale(self, observations: Observations) -> float:
        """Return the mean L2 norm of Q's gradient in the action, which is proportional to the reward scale."""
        if self.smooth_slope is None:
            with eval_mode(self.policy):
                actions = sb3_compat.predict_deterministic(self.policy, observations).detach().requires_grad_()
                q_values = compute_q_values(self.critic, observations, actions)
                (gradient,) = torch.autograd.grad(q_values.mean(1).sum(), actions)
            self.smooth_slope = self.update_group.mean(gradient.norm(dim=1).mean()).item()
        return self.smooth_slope

    def _validate_settings(self) -> None:
        super()._validate_settings()
        self.smooth_every = validate_int(self.smooth_every, "smooth_every", 1)
        if not is_auto(self.worst_case_fraction):
            self.worst_case_fraction = validate_non_negative(self.worst_case_fraction, "worst_case_fraction")
            if self.worst_case_fraction > 1:
                raise ValueError(f"worst_case_fraction must be at most 1, not {self.worst_case_fraction}.")


class SmoothDDPG(SmoothOffPolicyMixin, DDPG):
    """SB3's DDPG with worst-case updates and a smooth actor. See `SmoothOffPolicyMixin` for the arguments."""

    smooth_defaults: ClassVar[dict[str, Any]] = SmoothOffPolicyMixin.smooth_defaults | {"smooth_strength": 0.01}
    auto_worst_case_fraction = 0.5


class SmoothTD3(SmoothOffPolicyMixin, TD3):
    """SB3's TD3 with a smooth actor. See `SmoothOffPolicyMixin` for the arguments."""


class SmoothSAC(SmoothOffPolicyMixin, SAC):
    """SB3's SAC with a smooth actor. See `SmoothOffPolicyMixin` for the arguments.

    The actor's penalty is the Jeffreys divergence of the Gaussians before the tanh, which does not change it.
    """
