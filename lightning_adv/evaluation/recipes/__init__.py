"""Recipes: which attacks an evaluation runs, in which order, on which examples."""

from lightning_adv.evaluation.recipes.attack_list import AttackList
from lightning_adv.evaluation.recipes.autoattack import AutoAttack
from lightning_adv.evaluation.recipes.base import Recipe
from lightning_adv.evaluation.recipes.ensemble import Ensemble

__all__ = ["AttackList", "AutoAttack", "Ensemble", "Recipe"]
