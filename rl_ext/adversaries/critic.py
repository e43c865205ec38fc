"""The attack that follows the agent's own value estimate."""

from lightning_adv.rl_ext.adversaries.base import Adversary
from lightning_adv.rl_ext.observations import Observations


class CriticAdversary(Adversary):
    """Minimizes the agent's own Q of the resulting action. If the agent has only V, minimizes V of the observation."""

    name = "critic"

    def perturb(self, observations: Observations, eps: Observations) -> Observations:
        compute_value = self.context.victim.create_value_objective(observations)
        return self.maximize(lambda perturbed: -compute_value(perturbed), observations, eps)
