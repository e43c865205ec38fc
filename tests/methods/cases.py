"""Each method with its reference implementation."""

from functools import partial

import lightning as L
import pytest
import torch

from lightning_adv import PGD, Linf, methods
from lightning_adv.callbacks import AdversarialTraining
from tests.helpers import build_trainer
from tests.methods import reference

THREAT = Linf(reference.EPS)
ATTACK = PGD(steps=reference.STEPS, random_start=False)
METHODS_WITH_OWN_ATTACK = (
    methods.RandomFGSM,
    methods.NFGSM,
    methods.Free,
    methods.Fast,
    methods.FreeLB,
    methods.NuAT,
    methods.DAJAT,
)
DEFAULT_METHOD_NAMES = ["Madry", "TRADES", "MART", "MMA", "InstanceAdaptive", "DynamicAT", "ATES"]
DEFAULT_METHOD_NAMES += ["RandomFGSM", "NFGSM", "Fast", "AdvProp", "SMART", "FreeLB", "NuAT"]
CASES = {
    **{name: (getattr(methods, name)(), getattr(reference, name)) for name in DEFAULT_METHOD_NAMES},
    "Free": (methods.Free(replays=3), reference.Free),
    "DAJAT": (methods.DAJAT(augmentation=reference.FLIP), reference.DAJAT),
    "AWP": (methods.AWP(), partial(reference.Madry, gamma=0.01)),
    "AWP(TRADES)": (methods.AWP(methods.TRADES(), gamma=0.005), partial(reference.TRADES, gamma=0.005)),
    "AWP(MMA)": (methods.AWP(methods.MMA()), partial(reference.MMA, gamma=0.01)),
}
# Radii are stored in single precision.
TOLERANCE = 1e-6

parametrize_methods = pytest.mark.parametrize(("method", "build_reference"), CASES.values(), ids=CASES)


def build_training_callback(method, threat=THREAT, **options):
    has_own_attack = isinstance(getattr(method, "inner", method), METHODS_WITH_OWN_ATTACK)
    return AdversarialTraining(threat, None if has_own_attack else ATTACK, method, **options)


def build_double_trainer(*callbacks, **options):
    return build_trainer(*callbacks, **{"max_epochs": reference.EPOCHS, "precision": "64-true"} | options)


class AssertRanksAgree(L.Callback):
    def on_train_end(self, trainer, module):
        state = trainer.callbacks[0].state_dict()["method"]
        for value in (*module.parameters(), *(item for item in state.values() if isinstance(item, torch.Tensor))):
            first, *others = trainer.strategy.all_gather(value.detach().nan_to_num(-1))
            assert all(torch.equal(first, other) for other in others)
