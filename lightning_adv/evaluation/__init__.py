"""Robustness evaluation: recipes of attacks, checks for gradient masking, and reports."""

from lightning_adv.evaluation.api import evaluate
from lightning_adv.evaluation.comparison import Comparison, compare_reports
from lightning_adv.evaluation.corruptions import CorruptionReport, evaluate_corruptions
from lightning_adv.evaluation.recipes import AutoAttack, Ensemble, Recipe
from lightning_adv.evaluation.report import Report

__all__ = [
    "AutoAttack",
    "Comparison",
    "CorruptionReport",
    "Ensemble",
    "Recipe",
    "Report",
    "compare_reports",
    "evaluate",
    "evaluate_corruptions",
]
