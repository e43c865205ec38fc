"""Adversarial training methods: the attack's objective, the input of `training_step`, and any additional loss term."""

from lightning_adv.methods.advprop import AdvProp
from lightning_adv.methods.ates import ATES
from lightning_adv.methods.awp import AWP
from lightning_adv.methods.base import Method
from lightning_adv.methods.dajat import DAJAT
from lightning_adv.methods.dynamic import DynamicAT
from lightning_adv.methods.fast import Fast
from lightning_adv.methods.free import Free
from lightning_adv.methods.freelb import FreeLB
from lightning_adv.methods.group_dro import GroupDRO
from lightning_adv.methods.instance_adaptive import InstanceAdaptive
from lightning_adv.methods.madry import Madry
from lightning_adv.methods.mart import MART
from lightning_adv.methods.mma import MMA
from lightning_adv.methods.nuat import NuAT
from lightning_adv.methods.one_step import NFGSM, RandomFGSM
from lightning_adv.methods.setup import Setup
from lightning_adv.methods.smart import SMART
from lightning_adv.methods.step import Step
from lightning_adv.methods.trades import TRADES

__all__ = [
    "ATES",
    "AWP",
    "DAJAT",
    "MART",
    "MMA",
    "NFGSM",
    "SMART",
    "TRADES",
    "AdvProp",
    "DynamicAT",
    "Fast",
    "Free",
    "FreeLB",
    "GroupDRO",
    "InstanceAdaptive",
    "Madry",
    "Method",
    "NuAT",
    "RandomFGSM",
    "Setup",
    "Step",
]
