"""TRPO with the smoothness penalty in its gradient and its line search."""

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from gymnasium import spaces
from sb3_contrib import TRPO
from sb3_contrib.common.utils import conjugate_gradient_solver, flat_grad
from stable_baselines3.common.distributions import Distribution, kl_divergence
from stable_baselines3.common.utils import explained_variance
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from lightning_adv.rl_ext import sb3_compat
from lightning_adv.rl_ext.agents.base import SmoothAgentMixin
from lightning_adv.rl_ext.observations import Observations, select_rows
from lightning_adv.rl_ext.policies import to_smooth_policy


class PolicyBatch(NamedTuple):
    """The shuffled data of one policy update, and the action distribution before that update."""

    observations: Observations
    actions: Tensor
    old_log_prob: Tensor
    advantages: Tensor
    old_distribution: Distribution


class PenaltyTerm(NamedTuple):
    """The weighted penalty's value and flat gradient before an update, and a function that recomputes the value."""

    value: float
    gradient: Tensor | float
    recompute: Callable[[], float]


_ZERO_PENALTY = PenaltyTerm(0.0, 0.0, lambda: 0.0)


class SmoothTRPO(SmoothAgentMixin, TRPO):
    """`sb3_contrib.TRPO` that maximizes the surrogate minus the weighted penalty, under the same KL constraint.

    The penalty is the Jeffreys divergence. See `SmoothAgentMixin` for the arguments.
    """

    def train(self) -> None:
        if self.ranks.size == 1 and not self._is_actor_penalized():
            super().train()
            return
        self.policy.set_training_mode(True)
        sb3_compat.update_learning_rate(self, self.policy.optimizer)
        with self.shared_update():
            actor_parameters = self._update_policy(self._get_policy_batch())
            self._update_critic(actor_parameters)
        sb3_compat.increment_update_count(self)
        variance = explained_variance(self.rollout_buffer.values.ravel(), self.rollout_buffer.returns.ravel())
        self.logger.record("train/explained_variance", variance)
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())
        self.logger.record("train/n_updates", sb3_compat.get_update_count(self), exclude="tensorboard")

    def _get_policy_batch(self) -> PolicyBatch:
        (data,) = self.rollout_buffer.get(batch_size=None)
        observations, actions, old_log_prob, advantages = (
            select_rows(field, step=self.sub_sampling_factor)
            for field in (data.observations, data.actions, data.old_log_prob, data.advantages)
        )
        if isinstance(self.action_space, spaces.Discrete):
            actions = actions.long().flatten()
        with torch.no_grad():
            old_distribution = copy.copy(self.policy.get_distribution(observations))
        if self.normalize_advantage:
            advantages = self.update_group.standardize(advantages)
        return PolicyBatch(observations, actions, old_log_prob, advantages, old_distribution)

    def _update_policy(self, batch: PolicyBatch) -> list[nn.Parameter]:
        """Take one trust-region step, and return the actor's parameters."""
        group = self.update_group
        surrogate, kl = self._compute_surrogate_and_kl(batch)
        parameters, kl_gradient = self._compute_kl_gradient(kl)
        penalty = self._compute_penalty_term(batch, parameters)
        gradient = group.mean(flat_grad(surrogate, parameters, retain_graph=True) - penalty.gradient)

        def multiply_by_fisher(vector: Tensor) -> Tensor:
            return group.mean(self.hessian_vector_product(parameters, kl_gradient, vector))

        # The objective is compared as a Python float: float32 can round the improvement away, and MPS has no float64.
        def evaluate_candidate() -> list[float]:
            surrogate, kl = self._compute_surrogate_and_kl(batch)
            return group.mean_scalars(surrogate.item() - penalty.recompute(), kl.item())

        step = self._compute_full_step(gradient, multiply_by_fisher)
        (old_objective,) = group.mean_scalars(surrogate.item() - penalty.value)
        accepted = self._run_line_search(parameters, step, old_objective, evaluate_candidate)
        new_objective, new_kl = accepted or (old_objective, 0.0)
        self.logger.record("train/policy_objective", new_objective)
        self.logger.record("train/kl_divergence_loss", new_kl)
        self.logger.record("train/is_line_search_success", float(accepted is not None))
        return parameters

    def _compute_surrogate_and_kl(self, batch: PolicyBatch) -> tuple[Tensor, Tensor]:
        distribution = self.policy.get_distribution(batch.observations)
        ratio = (distribution.log_prob(batch.actions) - batch.old_log_prob).exp()
        return (batch.advantages * ratio).mean(), kl_divergence(distribution, batch.old_distribution).mean()

    def _compute_kl_gradient(self, kl: Tensor) -> tuple[list[nn.Parameter], Tensor]:
        """Return the actor's parameters, selected as in stock TRPO, and the differentiable flat gradient of `kl`."""
        named_parameters = self.policy.named_parameters()
        candidates = [
            parameter for name, parameter in named_parameters if "value" not in name and parameter.requires_grad
        ]
        gradients = torch.autograd.grad(kl, candidates, create_graph=True, allow_unused=True)
        used = [pair for pair in zip(candidates, gradients, strict=True) if pair[1] is not None]
        return [parameter for parameter, _ in used], torch.cat([gradient.reshape(-1) for _, gradient in used])

    def _compute_penalty_term(self, batch: PolicyBatch, parameters: list[nn.Parameter]) -> PenaltyTerm:
        """Compute the perturbed observations and the weight once. Both stay fixed during the line search."""
        if not self._is_actor_penalized():
            return _ZERO_PENALTY
        penalty, perturbed = self.actor_penalty(batch.observations)
        weight = self._compute_actor_weight(penalty, batch.observations)
        gradients = self._compute_penalty_gradients("actor", penalty, weight, parameters)
        if gradients is None:
            return _ZERO_PENALTY
        dense_gradients = [torch.zeros_like(p) if g is None else g for p, g in zip(parameters, gradients, strict=True)]
        observations = select_rows(batch.observations, self.smooth_fraction)
        return PenaltyTerm(
            weight * penalty.item(),
            torch.cat([gradient.reshape(-1) for gradient in dense_gradients]),
            lambda: (
                weight * to_smooth_policy(self.policy).actor_penalty(observations, lambda _: perturbed).value.item()
            ),
        )

    def _compute_full_step(self, gradient: Tensor, multiply_by_fisher: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the natural gradient, scaled so that the quadratic model of the KL divergence equals `target_kl`."""
        with ExitStack() as stack:
            if self.update_group.size > 1:
                # The solver starts from a random vector, which must be equal on all ranks.
                stack.enter_context(sb3_compat.fork_global_rng(sb3_compat.get_update_count(self), self.device))
            direction = conjugate_gradient_solver(multiply_by_fisher, gradient, max_iter=self.cg_max_steps)
        step = direction * (2 * self.target_kl / direction.dot(multiply_by_fisher(direction))).sqrt()
        # The rounding of a dot product depends on the processor and the thread count.
        self.update_group.broadcast_tensors([step])
        return step

    @torch.no_grad()
    def _run_line_search(
        self, parameters: list[nn.Parameter], step: Tensor, old_objective: float, evaluate: Callable[[], list[float]]
    ) -> tuple[float, float] | None:
        """Shrink `step` until the objective improves within `target_kl`, and return both. Otherwise undo the step."""
        if not step.isfinite().all():
            return None
        old_values = parameters_to_vector(parameters)
        for attempt in range(self.line_search_max_iter):
            _copy_to_parameters(old_values + self.line_search_shrinking_factor**attempt * step, parameters)
            objective, kl = evaluate()
            if kl < self.target_kl and old_objective < objective < math.inf:
                return objective, kl
        _copy_to_parameters(old_values, parameters)
        return None

    def _update_critic(self, actor_parameters: list[nn.Parameter]) -> None:
        excluded = set(actor_parameters)
        critic_parameters = [parameter for parameter in self.policy.parameters() if parameter not in excluded]
        losses = []
        for _ in range(self.n_critic_updates):
            for batch in self.rollout_buffer.get(self.batch_size):
                loss = nn.functional.mse_loss(self.policy.predict_values(batch.observations).flatten(), batch.returns)
                self.policy.optimizer.zero_grad()
                loss.backward()
                # A shared features extractor may change only inside the trust region.
                for parameter in actor_parameters:
                    parameter.grad = None
                self.update_group.average_gradients(critic_parameters)
                self.policy.optimizer.step()
                losses.append(loss.item())
        self.logger.record("train/value_loss", sum(losses) / len(losses) if losses else math.nan)


def _copy_to_parameters(vector: Tensor, parameters: list[nn.Parameter]) -> None:
    for parameter, values in zip(parameters, vector.split([p.numel() for p in parameters]), strict=True):
        parameter.copy_(values.view(parameter.shape))
