"""Threat models: the sets of inputs that an adversary may choose from."""

from lightning_adv.threats.base import EvaluationAttack, Threat
from lightning_adv.threats.l0 import L0
from lightning_adv.threats.l1 import L1
from lightning_adv.threats.l2 import L2
from lightning_adv.threats.linf import Linf
from lightning_adv.threats.norm_ball import NormBall, NormBallRegion
from lightning_adv.threats.patch import PatchThreat
from lightning_adv.threats.region import Region
from lightning_adv.threats.transformations import Spatial, Transformations, Transformed
from lightning_adv.threats.union import UnionThreat

__all__ = [
    "L0",
    "L1",
    "L2",
    "EvaluationAttack",
    "Linf",
    "NormBall",
    "NormBallRegion",
    "PatchThreat",
    "Region",
    "Spatial",
    "Threat",
    "Transformations",
    "Transformed",
    "UnionThreat",
]
