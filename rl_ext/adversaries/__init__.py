"""Adversaries that perturb the observations of a trained agent."""

from lightning_adv.rl_ext.adversaries.base import Adversary, AttackContext
from lightning_adv.rl_ext.adversaries.critic import CriticAdversary
from lightning_adv.rl_ext.adversaries.divergence import DivergenceAdversary
from lightning_adv.rl_ext.adversaries.learned import LearnedAdversary
from lightning_adv.rl_ext.adversaries.q_learning import QLearningAdversary
from lightning_adv.rl_ext.adversaries.random import RandomAdversary
from lightning_adv.rl_ext.adversaries.sarsa import SarsaAdversary

__all__ = [
    "Adversary",
    "AttackContext",
    "CriticAdversary",
    "DivergenceAdversary",
    "LearnedAdversary",
    "QLearningAdversary",
    "RandomAdversary",
    "SarsaAdversary",
]
