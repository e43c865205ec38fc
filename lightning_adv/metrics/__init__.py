"""Robustness metrics for torchmetrics."""

from lightning_adv.metrics.backdoor import BackdoorSuccessRate
from lightning_adv.metrics.groups import WorstGroupAccuracy
from lightning_adv.metrics.robustness import AttackSuccessRate, CleanAccuracy, RobustAccuracy, RobustLoss
from lightning_adv.metrics.task_metrics import RobustMetrics

__all__ = [
    "AttackSuccessRate",
    "BackdoorSuccessRate",
    "CleanAccuracy",
    "RobustAccuracy",
    "RobustLoss",
    "RobustMetrics",
    "WorstGroupAccuracy",
]
