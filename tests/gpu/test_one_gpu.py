from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_adv import L1, L2, PGD, Linf, evaluate, methods
from lightning_adv.attacks import APGD, Score
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.networks import cifar_resnet18
from lightning_adv.runner.attack_runner import AttackRunner
from tests.helpers import PlainModule, assert_same_weights, build_conv_net, build_loader, build_trainer, generate_images
from tests.methods import reference
from tests.methods.cases import CASES, TOLERANCE, build_double_trainer, build_training_callback

# The other methods draw noise, which differs between the GPU's generator and the reference's on the CPU.
DETERMINISTIC_METHODS = ["Madry", "MMA", "InstanceAdaptive", "DynamicAT", "ATES", "AdvProp", "Free", "AWP", "AWP(MMA)"]


@contextmanager
def forbid_synchronization(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("threat", [Linf(0.1), L2(0.5), L1(2)], ids=["Linf", "L2", "L1"])
@pytest.mark.parametrize("attack", [PGD(restarts=2, stop_at_win=True), APGD(steps=10)], ids=["PGD", "APGD"])
def test_attack_loop_does_not_synchronize(device, attack, threat):
    net = build_conv_net().eval().to(device)
    x, y = (tensor.to(device) for tensor in generate_images())
    region = threat.around(x)
    generator = torch.Generator(device)

    def objective(point):
        logits = net(point)
        return Score(F.cross_entropy(logits, y, reduction="none"), logits.argmax(1) != y)

    attack.maximize(objective, region, generator)  # cuDNN chooses its kernels.
    with forbid_synchronization(device):
        maximum = attack.maximize(objective, region, generator)
    assert maximum.score.value.mean() > objective(x).value.mean()


@pytest.mark.parametrize("name", CASES)
def test_method_is_reproducible_and_matches_its_formula(device, name):
    method, formula = CASES[name]
    modules = [reference.Module(), reference.Module()]
    for module in modules:
        build_double_trainer(build_training_callback(method), accelerator=device, devices=1).fit(module)
    assert_same_weights(*modules, TOLERANCE)
    if name in DETERMINISTIC_METHODS:
        assert_same_weights(modules[0].net, formula().fit().net, TOLERANCE)


def test_callbacks_do_not_advance_the_global_generator(device):
    draws = []
    for callbacks in ([], [AdversarialTraining(Linf(0.1)), RobustEvaluation(Linf(0.1))]):
        build_trainer(*callbacks, accelerator=device, devices=1).fit(
            PlainModule(build_conv_net(dropout=0.5)), build_loader(), build_loader()
        )
        draws.append(torch.rand(4, device=device))
    assert torch.equal(*draws)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_compiled_backend_gains_the_eager_loss_while_the_weights_change(device, precision):
    batch_size = 32 if device == "cuda" else 2
    x, y = generate_images(5 * batch_size - 1, 10, (3, 32, 32))
    gains = []

    class ComparingMadry(methods.Madry):
        def perturb(self, step):
            batch = step.batch
            points = super().perturb(step), super().perturb(replace(step, search=AttackRunner(backend="eager")))
            losses = [F.cross_entropy(batch.eval_logits(point), batch.y) for point in (None, *points)]
            gains.append((losses[1] - losses[0], losses[2] - losses[0], step.search.backend_config.kind))
            return points[0]

    callback = AdversarialTraining(Linf(8 / 255), method=ComparingMadry(), warmup_epochs=0.5, backend="compile")
    trainer = build_trainer(callback, accelerator=device, devices=1, precision=precision)
    trainer.fit(PlainModule(cifar_resnet18(), lr=0.01), build_loader(x, y, batch_size=batch_size))
    for compiled_gain, eager_gain, backend in gains:
        assert backend == "compile"
        assert compiled_gain > 0.9 * eager_gain > 0


def test_full_evaluation_matches_the_closed_form(device):
    net = nn.Linear(20, 2)
    x = torch.randn(500, 20)
    y = net(x).argmax(1)
    eps = 0.1
    weight = net.weight.diff(dim=0)
    robust = net(x).diff(dim=1)[:, 0].abs() > eps * weight.abs().sum()
    report = evaluate(net.to(device), (x, y), Linf(eps, None), progress=False)
    assert [name is None for name in report.broken_by] == robust.tolist()
    callback = RobustEvaluation(Linf(eps, None))
    build_trainer(callback, accelerator=device, devices=1).test(
        PlainModule(net), build_loader(x, y, batch_size=64), verbose=False
    )
    assert [name is None for name in callback.report.broken_by] == robust.tolist()
