"""Attacks: immutable settings of algorithms that maximize an objective over a threat model."""

from lightning_adv.attacks.apgd import APGD
from lightning_adv.attacks.base import Attack
from lightning_adv.attacks.fab import FAB
from lightning_adv.attacks.fmn import FMN, Minimum
from lightning_adv.attacks.iterative import IterativeAttack
from lightning_adv.attacks.pgd import FGSM, PGD
from lightning_adv.attacks.square import Square
from lightning_adv.attacks.worst_of import WorstOf
from lightning_adv.maximization.base import Maximum, Objective, Score
from lightning_adv.maximization.stepper import Stepper

__all__ = [
    "APGD",
    "FAB",
    "FGSM",
    "FMN",
    "PGD",
    "Attack",
    "IterativeAttack",
    "Maximum",
    "Minimum",
    "Objective",
    "Score",
    "Square",
    "Stepper",
    "WorstOf",
]
