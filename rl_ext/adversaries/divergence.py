"""The maximal action difference (MAD) attack of Zhang et al. (2020)."""

from lightning_adv.rl_ext.adversaries.base import Adversary
from lightning_adv.rl_ext.observations import Observations
from lightning_adv.rl_ext.policies import to_smooth_policy


class DivergenceAdversary(Adversary):
    """Maximizes the change of the policy's output.

    The smoothness penalty trains against this objective, so on its own it overestimates a smooth agent's robustness.
    """

    name = "divergence"

    def perturb(self, observations: Observations, eps: Observations) -> Observations:
        victim = self.context.victim
        divergence = to_smooth_policy(victim.policy).divergence
        clean = victim.compute_output(observations)
        return self.maximize(lambda perturbed: divergence(clean, victim.compute_output(perturbed)), observations, eps)
