"""Accuracy under distribution shift."""

from lightning_adv.shift.line import AccuracyLine, accuracy_line

__all__ = ["AccuracyLine", "accuracy_line"]
