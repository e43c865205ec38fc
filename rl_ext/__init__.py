"""Robust agents for Stable-Baselines3, and the evaluation of any agent under observation attacks."""

from lightning_adv.utils.imports import require_extra

with require_extra("rl"):
    import sb3_contrib  # noqa: F401  It also imports SB3 and Gymnasium.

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
from lightning_adv.rl_ext.agents.base import SmoothAgentMixin
from lightning_adv.rl_ext.agents.off_policy import SmoothDDPG, SmoothOffPolicyMixin, SmoothSAC, SmoothTD3
from lightning_adv.rl_ext.agents.on_policy import SmoothOnPolicyMixin, SmoothPPO
from lightning_adv.rl_ext.agents.trpo import SmoothTRPO
from lightning_adv.rl_ext.callbacks import RobustnessCallback
from lightning_adv.rl_ext.divergences import jeffreys
from lightning_adv.rl_ext.env_stack import with_statistics
from lightning_adv.rl_ext.evaluation import evaluate_robustness
from lightning_adv.rl_ext.policies import (
    SmoothActorCriticCnnPolicy,
    SmoothActorCriticPolicy,
    SmoothMultiInputActorCriticPolicy,
    SmoothPolicyMixin,
    SmoothSACCnnPolicy,
    SmoothSACMultiInputPolicy,
    SmoothSACPolicy,
    SmoothTD3CnnPolicy,
    SmoothTD3MultiInputPolicy,
    SmoothTD3Policy,
)
from lightning_adv.rl_ext.report import Episode, RobustnessReport
from lightning_adv.rl_ext.wandb import WandbLogging
from lightning_adv.rl_ext.wrappers import ObservationNoise
from lightning_adv.rl_ext.zoo import register_zoo_agents

__all__ = [
    "Adversary",
    "AttackContext",
    "CriticAdversary",
    "DivergenceAdversary",
    "Episode",
    "LearnedAdversary",
    "ObservationNoise",
    "QLearningAdversary",
    "RandomAdversary",
    "RobustnessCallback",
    "RobustnessReport",
    "SarsaAdversary",
    "SmoothActorCriticCnnPolicy",
    "SmoothActorCriticPolicy",
    "SmoothAgentMixin",
    "SmoothDDPG",
    "SmoothMultiInputActorCriticPolicy",
    "SmoothOffPolicyMixin",
    "SmoothOnPolicyMixin",
    "SmoothPPO",
    "SmoothPolicyMixin",
    "SmoothSAC",
    "SmoothSACCnnPolicy",
    "SmoothSACMultiInputPolicy",
    "SmoothSACPolicy",
    "SmoothTD3",
    "SmoothTD3CnnPolicy",
    "SmoothTD3MultiInputPolicy",
    "SmoothTD3Policy",
    "SmoothTRPO",
    "WandbLogging",
    "evaluate_robustness",
    "jeffreys",
    "register_zoo_agents",
    "with_statistics",
]
