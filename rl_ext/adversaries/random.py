"""Uniform noise."""

from lightning_adv.rl_ext.adversaries.base import Adversary
from lightning_adv.rl_ext.observations import Observations


class RandomAdversary(Adversary):
    """Samples each observation uniformly from the L-infinity ball."""

    name = "random"

    def perturb(self, observations: Observations, eps: Observations) -> Observations:
        layout = self.context.layout
        region = layout.create_region(observations, layout.flatten(eps))
        return layout.unflatten(region.sample(self.context.generator), observations)
