import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from lightning_adv import APGD, L2, PGD, AdversarialClassifier, Linf, evaluate, methods
from lightning_adv.backends import compiled, hardware, rules
from lightning_adv.backends.base import BackendWarning
from lightning_adv.callbacks import AdversarialTraining
from lightning_adv.runner.attack_runner import AttackRunner
from tests.backends.cases import ConfigurableNet, X, Y, enable_fusion_everywhere, run_attack
from tests.helpers import PlainModule, assert_same_weights, build_conv_net, build_loader, build_trainer, generate_images


def reset_compiler():
    torch.compiler.reset()
    compiled._compile_forward.cache_clear()
    compiled._compile_ascent_step.cache_clear()


@pytest.fixture(autouse=True)
def _reset_compiler():
    reset_compiler()
    yield
    reset_compiler()


@pytest.fixture
def compiler(monkeypatch):
    """Traces as `torch.compile` does, counts the graphs, and generates no code."""
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    return counter


def test_inductor_step_matches_eager_for_new_weights_radius_and_batch_size():
    model = build_conv_net()
    runner = AttackRunner("full", backend="compile")
    assert run_attack(model, L2(0.5), runner=runner).backend == "compile"
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.1)
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = run_attack(model, L2(0.3), X[:5], Y[:5], runner)
    torch.testing.assert_close(actual.x_adv, run_attack(model, L2(0.3), X[:5], Y[:5], backend="eager").x_adv)


@pytest.mark.parametrize("method", [methods.AWP(), methods.TRADES(), methods.AdvProp()], ids=lambda m: type(m).__name__)
def test_training_compiles_one_graph_and_matches_eager(compiler, method):
    modules = {backend: PlainModule() for backend in ("eager", "compile")}
    for backend, module in modules.items():
        callback = AdversarialTraining(Linf(0.1), PGD(steps=2), method, warmup_epochs=2, backend=backend)
        trainer = build_trainer(callback, EMAWeightAveraging(decay=0.5), max_epochs=3, precision="64-true")
        trainer.fit(module, build_loader(*generate_images(21)), build_loader())
    assert compiler.frame_count == 1
    assert_same_weights(*modules.values(), 1e-9)
    assert all(weight.requires_grad for weight in modules["compile"].parameters())


def test_bfloat16_step_is_validated_and_gains_the_eager_loss(compiler, monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bfloat16", lambda device: True)
    result = run_attack(build_conv_net(), backend="compile")
    assert result.backend == "compile-bfloat16"
    assert result.loss_gain > 0.99 * run_attack(build_conv_net(), backend="eager").loss_gain
    assert compiler.frame_count == 1


def test_float16_step_keeps_the_gradient_of_confident_examples(compiler):
    model = nn.Linear(4, 2)
    model.bias.data = torch.tensor([25.0, 0.0])
    model.weight.data[0] = 0
    x = torch.full((3, 4), 0.5)
    with torch.autocast("cpu", torch.float16):
        result = run_attack(
            model, x=x, y=torch.zeros(3, dtype=torch.long), attack=PGD().for_training(), backend="compile"
        )
    torch.testing.assert_close(result.x_adv, x + 0.1 * model.weight.detach().diff(dim=0).sign())


def test_model_with_graph_break_gets_a_compiled_forward_pass(compiler):
    model = ConfigurableNet(lambda m, x: m.conv(x) if x.sum().item() > 0 else -m.conv(x))
    result = run_attack(model, backend="compile", precision="full")
    assert result.backend == "compile"
    assert compiler.frame_count > 0
    torch.testing.assert_close(result.x_adv, run_attack(model, backend="eager").x_adv)


@pytest.mark.parametrize("attack", [PGD(), APGD(steps=10)], ids=["PGD", "APGD"])
def test_evaluate_matches_the_closed_form(compiler, attack):
    model = nn.Linear(20, 2)
    x = torch.randn(50, 20)
    expected = model(x).diff(dim=1)[:, 0].abs() > 0.1 * model.weight.diff(dim=0).abs().sum()
    data = x, model(x).argmax(1)
    report = evaluate(model, data, Linf(0.1, None), attack, backend="compile", precision="full", progress=False)
    assert report.robust.tolist() == expected.tolist()
    assert compiler.frame_count > 0


def test_perturb_reuses_its_graph_for_a_copy_of_the_model(compiler):
    model = build_conv_net()
    expected = PGD().perturb(model, X, Y, Linf(0.1), backend="eager")
    for each_model in (model, copy.deepcopy(model)):
        actual = PGD().perturb(each_model, X, Y, Linf(0.1), backend="compile", precision="full")
        torch.testing.assert_close(actual, expected)
    assert compiler.frame_count <= 2  # The step, and the forward pass that measures the error of the logits.


def test_adversarial_classifier_passes_the_backend_on(compiler):
    module = AdversarialClassifier(build_conv_net(), Linf(0.1), PGD(steps=1), backend="compile", precision="full")
    build_trainer().fit(module, build_loader())
    assert compiler.frame_count == 1


def fail_compilation(graph, inputs):
    raise RuntimeError("no C++ compiler")


def test_explicit_backend_raises_a_compiler_error(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail_compilation))
    model = build_conv_net()
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler"):
        run_attack(model, backend="compile")
    assert all(weight.requires_grad for weight in model.parameters())


def test_auto_warns_of_a_compiler_error_and_continues(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail_compilation))
    monkeypatch.setattr(rules, "repays_compilation", lambda *_: True)
    with pytest.warns(BackendWarning, match=r"(?s)compile.* failed.*no C\+\+ compiler"):
        assert run_attack(build_conv_net()).backend == "eager"


def test_auto_compiles_only_a_long_run(compiler):
    assert run_attack(build_conv_net(), expected_batches=10).backend == "eager"
    assert run_attack(build_conv_net(), expected_batches=float("inf")).backend == "eager"
    assert compiler.frame_count == 0
    assert run_attack(build_conv_net(), expected_batches=1e6).backend.startswith("compile")


@pytest.mark.parametrize("compiles_in_place", [False, True])
def test_model_compiled_by_the_user_stays_compiled(monkeypatch, compiles_in_place):
    enable_fusion_everywhere(monkeypatch)
    calls = []

    def count_calls(graph, inputs):
        return lambda *args: calls.append(None) or graph(*args)

    model = build_conv_net()
    if compiles_in_place:
        model.compile(backend=count_calls)
    else:
        model = torch.compile(model, backend=count_calls)
    PGD(steps=10).perturb(model, X, Y, Linf(0.1))
    assert len(calls) == 11


def test_model_with_a_fixed_batch_size_is_compiled(compiler):
    model = ConfigurableNet(lambda m, x: m.conv(x).view(24, 4, 4, 4))
    result = run_attack(model, backend="compile")
    assert result.backend == "compile"
    torch.testing.assert_close(result.x_adv, run_attack(model, backend="eager").x_adv)
