"""Requirements of accelerators that can be tested without one. tests/gpu runs on a real device."""

from collections import Counter
from dataclasses import replace

import lightning as L
import pytest
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_adv import L1, L2, PGD, Linf, methods
from lightning_adv.attacks import APGD, Score, Square
from lightning_adv.callbacks import AdversarialTraining
from tests.helpers import PlainModule, build_conv_net, build_loader, build_trainer, generate_images

ATTACKS = [PGD(steps=3, restarts=2, stop_at_win=True, tolerance=0.1), APGD(steps=6), Square(steps=3)]


@pytest.mark.parametrize("threat", [Linf, L2, L1])
@pytest.mark.parametrize("attack", ATTACKS, ids=["PGD", "APGD", "Square"])
def test_attack_loop_has_no_host_read_or_cpu_tensor(attack, threat):
    # A meta tensor has no values to read, and cannot be combined with a CPU tensor.
    x, y = generate_images(4)
    net = build_conv_net().eval().to("meta")
    region = threat(0.1, mean=0.0, std=1.0).around(x)
    y = y.to("meta")
    region = replace(
        region, **{name: value.to("meta") for name, value in vars(region).items() if torch.is_tensor(value)}
    )

    def compute_score(point):
        logits = net(point)
        return Score(F.cross_entropy(logits, y, reduction="none"), logits.argmax(1) != y)

    actual = attack.maximize(compute_score, region, torch.Generator())
    assert (actual.point.device.type, actual.point.shape) == ("meta", x.shape)


class HostReadCounter(TorchFunctionMode, L.Callback):
    """Counts the calls in the second step that would synchronize with a GPU."""

    SYNCHRONIZING_FUNCTIONS = frozenset({"item", "tolist", "cpu", "numpy", "nonzero", "equal", "as_tensor", "tensor"})

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        masked = name == "__getitem__" and isinstance(args[1], Tensor) and args[1].dtype == torch.bool
        if masked or name in self.SYNCHRONIZING_FUNCTIONS or name in ("__bool__", "__int__", "__float__"):
            self.counts[name] += 1
        return function(*args, **(kwargs or {}))

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 1:
            self.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 1:
            self.__exit__(None, None, None)


@pytest.mark.parametrize(
    "method", [methods.Madry(), methods.MART(), methods.MMA(), methods.AWP()], ids=lambda method: type(method).__name__
)
def test_host_read_count_is_independent_of_attack_steps(method):
    short = HostReadCounter()
    long = HostReadCounter()
    for steps, counter in ((1, short), (6, long)):
        build_trainer(AdversarialTraining(Linf(0.1), PGD(steps=steps), method), counter, max_steps=2).fit(
            PlainModule(), build_loader()
        )
    assert short.counts.total() > 0
    assert short.counts == long.counts
