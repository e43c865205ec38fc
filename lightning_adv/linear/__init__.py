"""Linear classifiers, for which adversarial training, its limit and the margins have closed forms."""

from lightning_adv.linear.descent import Descent, History, gdat
from lightning_adv.linear.exact import margins, robust_accuracy
from lightning_adv.linear.problem import Lq
from lightning_adv.linear.svm import Solution, max_margin, mixed_norm_svm, robust_svm

__all__ = [
    "Descent",
    "History",
    "Lq",
    "Solution",
    "gdat",
    "margins",
    "max_margin",
    "mixed_norm_svm",
    "robust_accuracy",
    "robust_svm",
]
