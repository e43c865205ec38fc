"""Adversarial training and robust evaluation for PyTorch Lightning and Stable-Baselines3."""

from lightning_adv.attacks import APGD, FAB, FGSM, PGD, Square, WorstOf
from lightning_adv.evaluation import Ensemble, Report, compare_reports, evaluate, evaluate_corruptions
from lightning_adv.threats import L0, L1, L2, Linf, NormBall, PatchThreat, Spatial, Threat, Transformed, UnionThreat

# Importing Lightning takes seconds, and plain PyTorch programs do not need it.
lazy from lightning_adv.module import AdversarialClassifier

__all__ = [
    "APGD",
    "FAB",
    "FGSM",
    "L0",
    "L1",
    "L2",
    "PGD",
    "AdversarialClassifier",
    "Ensemble",
    "Linf",
    "NormBall",
    "PatchThreat",
    "Report",
    "Spatial",
    "Square",
    "Threat",
    "Transformed",
    "UnionThreat",
    "WorstOf",
    "compare_reports",
    "evaluate",
    "evaluate_corruptions",
]
