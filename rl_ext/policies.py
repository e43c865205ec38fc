"""Policies that define the smoothness penalty. They add no parameters and no arguments to SB3's.

Agent zips pickle a user's policy class together with the import paths of its bases, so these classes cannot move.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from stable_baselines3.common import policies as on_policy
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import Tensor

from lightning_adv.rl_ext import sb3_compat
from lightning_adv.rl_ext.divergences import Output, compute_squared_distance, jeffreys
from lightning_adv.rl_ext.observations import ObservationObjective, Observations, map_observations
from lightning_adv.utils.module_state import eval_mode

Search = Callable[[ObservationObjective], Observations]
"""Takes an objective and returns the perturbed observations that maximize it."""


class Penalty(NamedTuple):
    """The mean divergence, differentiable through both of its arguments, and the perturbed observations."""

    value: Tensor
    perturbed: Observations


class SmoothPolicyMixin:
    """Adds the smoothness penalty to an SB3 policy. List it first among the bases, and override any method."""

    regularized = False
    """Set by a smooth agent. A stock agent would ignore the penalty, so training mode raises without it."""

    def action_output(self, observations: Observations) -> Output:
        """Return the output to keep smooth: a deterministic action in [-1, 1], or the distribution before any tanh."""
        policy = self._policy
        if isinstance(policy, td3.TD3Policy):
            return policy.actor(observations)
        if isinstance(policy, on_policy.ActorCriticPolicy) and not hasattr(policy, "lstm_actor"):
            with sb3_compat.isolate_distribution(policy):
                return policy.get_distribution(observations).distribution
        if hasattr(getattr(policy, "actor", None), "get_action_dist_params"):
            mean, log_std, kwargs = policy.actor.get_action_dist_params(observations)
            with sb3_compat.isolate_distribution(policy.actor):
                return policy.actor.action_dist.proba_distribution(mean, log_std, **kwargs).distribution
        raise TypeError(
            f"{type(policy).__name__} is not supported. The feed-forward policies of PPO, A2C, TRPO, DDPG, TD3 and SAC "
            "can be trained and evaluated; those of DQN, RecurrentPPO and MaskablePPO can only be evaluated. "
            "For another actor, add SmoothPolicyMixin to the policy's bases and override action_output()."
        )

    def divergence(self, clean: Output, perturbed: Output) -> Tensor:
        """Return the Jeffreys divergence of distributions or the squared distance of actions. Shape: (batch_size,)."""
        if isinstance(clean, Tensor):
            return compute_squared_distance(clean, perturbed)
        return jeffreys(clean, perturbed)

    def actor_penalty(self, observations: Observations, search: Search) -> Penalty:
        """Return the mean over `observations` of the largest divergence that `search` finds."""
        with eval_mode(getattr(self._policy, "actor", self._policy)):
            return _compute_penalty(self.action_output, self.divergence, observations, search)

    def critic_penalty(self, observations: Observations, actions: Tensor, search: Search) -> Penalty:
        """Return the mean of the largest squared change of Q at fixed `actions`, summed over the critics."""
        critic = self._policy.critic
        with eval_mode(critic):
            return _compute_penalty(
                lambda batch: compute_q_values(critic, batch, actions), compute_squared_distance, observations, search
            )

    def set_training_mode(self, mode: bool) -> None:
        if mode and not self.regularized:
            raise TypeError(
                f"{type(self).__name__} is being trained by an agent that ignores its smoothness penalty. Use "
                "SmoothTRPO, SmoothPPO, SmoothDDPG, SmoothTD3 or SmoothSAC, or add a smooth mixin to your agent."
            )
        super().set_training_mode(mode)  # type: ignore[misc]

    @property
    def _policy(self) -> Any:
        return self


class _PolicyAdapter(SmoothPolicyMixin):
    """Binds the methods of `SmoothPolicyMixin` to a policy that does not inherit from it."""

    def __init__(self, policy: on_policy.BasePolicy) -> None:
        self._wrapped_policy = policy

    @property
    def _policy(self) -> Any:
        return self._wrapped_policy


def to_smooth_policy(policy: on_policy.BasePolicy) -> SmoothPolicyMixin:
    """Return `policy` if it has the mixin, and otherwise an adapter with the default methods."""
    return policy if isinstance(policy, SmoothPolicyMixin) else _PolicyAdapter(policy)


def validate_policy(policy: on_policy.BasePolicy) -> None:
    """Compute the divergence once, so that an unsupported policy or distribution raises before the first step."""
    shapes = get_obs_shape(policy.observation_space)
    observations = map_observations(lambda shape: torch.zeros(2, *shape, device=policy.device), shapes)
    with torch.no_grad():
        to_smooth_policy(policy).actor_penalty(observations, lambda _: observations)


def compute_q_values(critic: Any, observations: Observations, actions: Tensor) -> Tensor:
    """Return Q, differentiable in `observations` and `actions`. Shape: (batch_size, n_critics)."""
    # ContinuousCritic.forward detaches a shared features extractor.
    inputs = torch.cat([critic.extract_features(observations, critic.features_extractor), actions], 1)
    return torch.cat([network(inputs) for network in critic.q_networks], 1)


def _compute_penalty(
    compute_output: Callable[[Observations], Output],
    compute_divergence: Callable[[Output, Output], Tensor],
    observations: Observations,
    search: Search,
) -> Penalty:
    # The search differentiates only with respect to the perturbed observations, so it can reuse the clean output.
    clean = compute_output(observations)
    perturbed = search(lambda candidates: compute_divergence(clean, compute_output(candidates)))
    return Penalty(compute_divergence(clean, compute_output(perturbed)).mean(), perturbed)


class SmoothActorCriticPolicy(SmoothPolicyMixin, on_policy.ActorCriticPolicy):
    """The `"MlpPolicy"` of `SmoothTRPO` and `SmoothPPO`."""


class SmoothActorCriticCnnPolicy(SmoothPolicyMixin, on_policy.ActorCriticCnnPolicy):
    """The `"CnnPolicy"` of `SmoothTRPO` and `SmoothPPO`."""


class SmoothMultiInputActorCriticPolicy(SmoothPolicyMixin, on_policy.MultiInputActorCriticPolicy):
    """The `"MultiInputPolicy"` of `SmoothTRPO` and `SmoothPPO`."""


class SmoothTD3Policy(SmoothPolicyMixin, td3.TD3Policy):
    """The `"MlpPolicy"` of `SmoothDDPG` and `SmoothTD3`."""


class SmoothTD3CnnPolicy(SmoothPolicyMixin, td3.CnnPolicy):
    """The `"CnnPolicy"` of `SmoothDDPG` and `SmoothTD3`."""


class SmoothTD3MultiInputPolicy(SmoothPolicyMixin, td3.MultiInputPolicy):
    """The `"MultiInputPolicy"` of `SmoothDDPG` and `SmoothTD3`."""


class SmoothSACPolicy(SmoothPolicyMixin, sac.SACPolicy):
    """The `"MlpPolicy"` of `SmoothSAC`."""


class SmoothSACCnnPolicy(SmoothPolicyMixin, sac.CnnPolicy):
    """The `"CnnPolicy"` of `SmoothSAC`."""


class SmoothSACMultiInputPolicy(SmoothPolicyMixin, sac.MultiInputPolicy):
    """The `"MultiInputPolicy"` of `SmoothSAC`."""


STOCK_POLICY_CLASSES: dict[type, type] = {
    cls: cls.__bases__[1] for cls in SmoothPolicyMixin.__subclasses__() if cls is not _PolicyAdapter
}
"""Maps each policy class above to the SB3 class with the same parameters and actions."""

SMOOTH_POLICY_CLASSES = {stock: smooth for smooth, stock in STOCK_POLICY_CLASSES.items()}
