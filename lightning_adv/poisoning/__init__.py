"""Detection of backdoors and flipped labels in training data, and poisoned datasets to test a defense on."""

from lightning_adv.poisoning.auditing import audit
from lightning_adv.poisoning.datasets import Poisoned
from lightning_adv.poisoning.label_flips import LabelFlip
from lightning_adv.poisoning.report import Audit
from lightning_adv.poisoning.signatures import Signature
from lightning_adv.poisoning.triggers import Blend, Patch, Trigger

__all__ = ["Audit", "Blend", "LabelFlip", "Patch", "Poisoned", "Signature", "Trigger", "audit"]
