"""Adds the penalty to on-policy agents that train by optimizer steps, without copying their `train`."""

from collections import deque
from contextlib import ExitStack
from typing import Any

from stable_baselines3 import PPO
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from lightning_adv.rl_ext import sb3_compat
from lightning_adv.rl_ext.agents.base import SmoothAgentMixin, get_latest_batch


class SmoothOnPolicyMixin(SmoothAgentMixin, OnPolicyAlgorithm):
    """Adds the penalty to an agent, such as A2C, whose `train` calls `policy.evaluate_actions` for each step.

    List it first among the bases. See `SmoothAgentMixin` for the arguments.
    """

    def train(self) -> None:
        batches: deque[Any] = deque(maxlen=1)

        def add_penalty(*_: Any) -> None:
            observations = get_latest_batch(batches, "evaluate_actions")
            penalty = self.actor_penalty(observations).value
            weight = self._compute_actor_weight(penalty, observations)
            self._add_penalty_gradients("actor", penalty, weight, [self.policy])

        with ExitStack() as stack:
            if self.ranks.size > 1:
                stack.enter_context(self.shared_update(self.policy.optimizer, max_norm=self.max_grad_norm))
                stack.enter_context(sb3_compat.synchronize_on_policy_update(self, self.ranks))
            if self._is_actor_penalized():
                observe = sb3_compat.observe_calls
                stack.enter_context(observe(self.policy, "evaluate_actions", lambda args, _: batches.append(args[0])))
                # An optimizer pre-step hook would run after gradient clipping, and the penalty has to be clipped too.
                stack.enter_context(observe(self.policy.optimizer, "zero_grad", add_penalty))
            super().train()


class SmoothPPO(SmoothOnPolicyMixin, PPO):
    """SB3's PPO with the Jeffreys divergence penalty in its loss. See `SmoothAgentMixin` for the arguments."""
