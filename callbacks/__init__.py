"""Lightning callbacks."""

from lightning_adv.callbacks.audit import PoisonAudit
from lightning_adv.callbacks.evaluation import RobustEvaluation
from lightning_adv.callbacks.margins import Margins
from lightning_adv.callbacks.training import AdversarialTraining

__all__ = ["AdversarialTraining", "Margins", "PoisonAudit", "RobustEvaluation"]
