import copy

import pytest
import torch
import transformers
from torch import nn

from lightning_adv import L2, PGD, Linf
from lightning_adv.backends import rules
from lightning_adv.backends.base import BackendWarning
from lightning_adv.backends.fusion import FusionBackend
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.methods import TRADES
from lightning_adv.runner.attack_runner import AttackRunner
from lightning_adv.utils.logging import logger
from tests.backends.cases import (
    ConfigurableNet,
    X,
    Y,
    enable_fusion_everywhere,
    run_attack,
)
from tests.helpers import (
    PlainModule,
    assert_same_weights,
    build_batch_loader,
    build_conv_net,
    build_loader,
    build_trainer,
    generate_images,
)

FASTEST = "fusion-bfloat16-int8"


@pytest.fixture(autouse=True)
def _enable_fusion(monkeypatch):
    enable_fusion_everywhere(monkeypatch)


@pytest.fixture
def log_messages(monkeypatch):
    messages = []
    monkeypatch.setattr(logger, "info", messages.append)
    return messages


def test_split_batch_has_the_same_result(monkeypatch):
    model = build_conv_net()
    batch_sizes = set()
    model.register_forward_pre_hook(lambda _, args: batch_sizes.add(len(args[0])))
    expected = run_attack(model).x_adv, PGD().perturb(model, X, Y, Linf(0.1))
    monkeypatch.setattr(rules, "count_splits", lambda *_: 5)
    result = run_attack(model)
    torch.testing.assert_close((result.x_adv, PGD().perturb(model, X, Y, Linf(0.1))), expected)
    assert result.backend == FASTEST
    assert 5 in batch_sizes


def test_validation_rejects_a_backend_that_weakens_the_attack():
    model = ConfigurableNet(lambda m, x: ((m.conv(x) + 300) - 300).mul(4).sin())
    result = run_attack(model)
    assert result.backend == "fusion-float32"
    assert result.loss_gain == pytest.approx(run_attack(model, precision="full").loss_gain, rel=1e-3)


def test_backend_exception_warns_once_and_gives_the_eager_result():
    def connect(module, x):
        y = module.conv(x)
        if len(x) == 24 and not y.is_contiguous():  # Validation passes, and the whole batch fails.
            raise KeyError("unsupported layout")
        return y

    model = ConfigurableNet(connect)
    runner = AttackRunner()
    with pytest.warns(BackendWarning, match="eager is used instead.*KeyError: 'unsupported layout'") as record:
        result = run_attack(model, runner=runner)
    assert len(record) == 1
    assert result.backend == "eager"
    assert torch.equal(result.x_adv, run_attack(model, precision="full").x_adv)
    runner.invalidate_backends()
    assert run_attack(model, runner=runner).backend == "eager"


def test_backend_is_tried_again_after_running_out_of_memory(monkeypatch):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("no memory left")

    runner = AttackRunner()
    with monkeypatch.context() as patch:
        patch.setattr(FusionBackend, "compute_logits", run_out_of_memory)
        with pytest.warns(BackendWarning, match="no memory left"):
            assert run_attack(build_conv_net(), runner=runner).backend == "eager"
    assert run_attack(build_conv_net(), runner=runner).backend == FASTEST


def test_model_exception_is_raised_without_blaming_a_backend():
    def connect(module, x):
        if len(x) == 24 and module.flag:
            raise KeyError("bad batch")
        return module.conv(x)

    model = ConfigurableNet(connect)
    runner = AttackRunner()
    model.flag = True
    with pytest.raises(KeyError, match="bad batch"):
        run_attack(model, runner=runner)
    model.flag = False
    assert run_attack(model, runner=runner).backend == FASTEST


def test_activation_checkpointing_is_attacked_at_full_strength():
    checkpoint = torch.utils.checkpoint.checkpoint
    model = ConfigurableNet(lambda m, x: checkpoint(lambda x: m.norm(m.conv(x)), x, use_reentrant=False))
    result = run_attack(model)
    assert result.backend == "eager"
    assert torch.equal(result.x_adv, run_attack(model, precision="full").x_adv)


def test_success_at_any_iterate_is_returned(log_messages):
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))
    model[2].bias.data += 4  # Large logits round coarsely in bfloat16, so that borderline examples are common.
    x = torch.rand(2000, 8)
    y = model(x).argmax(1)
    reference = copy.deepcopy(model)
    inputs = []
    model.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach().clone()))
    x_adv = PGD(steps=30, relative_step_size=0.5).perturb(model, x, y, Linf(0.1), objective="margin")
    iterates = [point for point in inputs if len(point) == len(x) and (point - x).abs().max() < 0.11]
    expected = torch.stack([reference(point).argmax(1) != y for point in iterates]).any(0)
    with torch.autocast("cpu"):
        assert (torch.stack([reference(point).argmax(1) != y for point in iterates]).any(0) != expected).any()
    assert torch.equal(reference(x_adv).argmax(1) != y, expected)
    assert FASTEST in log_messages[0]


def test_training_step_runs_unchanged_and_backend_is_logged_once(log_messages):
    class CheckingModule(PlainModule):
        def training_step(self, batch, batch_idx):
            hidden = self.net[0](batch[0])
            assert hidden.dtype == torch.float32
            assert hidden.is_contiguous()
            return super().training_step(batch, batch_idx)

    build_trainer(AdversarialTraining(Linf(0.1)), max_epochs=3).fit(CheckingModule(), build_loader())
    assert log_messages == [f"The training attack uses the {FASTEST} backend."]


def test_training_is_reproducible(log_messages):
    modules = PlainModule(), PlainModule()
    for module in modules:
        build_trainer(AdversarialTraining(Linf(0.1), method=TRADES()), max_epochs=2).fit(module, build_loader())
    assert_same_weights(*modules, 0)
    assert "uses the fusion-" in log_messages[0]


@pytest.mark.parametrize("method", [None, TRADES()], ids=["madry", "trades"])
def test_hugging_face_text_model_is_attacked_through_its_embeddings(method, log_messages):
    class TextModule(PlainModule):
        def forward(self, **inputs):
            assert "attention_mask" in inputs
            return self.net(**inputs)

        def training_step(self, batch, batch_idx):
            return self(**batch).loss

        def validation_step(self, batch, batch_idx):
            self(**batch)

    config = transformers.DistilBertConfig(vocab_size=20, dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    module, ids = TextModule(transformers.DistilBertForSequenceClassification(config)), torch.randint(20, (16, 5))
    batch = transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids > 2).long(), "labels": ids[:, 0] % 2})
    threat, layer = L2(0.5, bounds=None), "net.distilbert.embeddings.word_embeddings"
    trainer = build_trainer(
        AdversarialTraining(threat, method=method, embedding=layer), RobustEvaluation(threat, embedding=layer)
    )
    before = module.get_submodule(layer).weight.clone()
    trainer.fit(module, build_batch_loader(batch), build_batch_loader(batch))
    assert not torch.equal(module.get_submodule(layer).weight, before)
    assert trainer.callback_metrics["val/robust_loss"] > module.eval()(**batch).loss
    assert any("training attack uses the fusion-" in message for message in log_messages)


def test_table_cached_by_the_model_keeps_its_precision(log_messages):
    class Rotary(nn.Linear):
        table = torch.empty(0)

        def forward(self, x):
            if len(self.table) < x.shape[1]:
                self.table = (torch.arange(x.shape[1])[:, None].float() @ torch.ones(1, 4)).cos()
            return super().forward(x * self.table[: x.shape[1]]).mean(1)

    model = Rotary(4, 3)
    trainer = build_trainer(AdversarialTraining(Linf(0.1)))
    trainer.fit(PlainModule(model), build_batch_loader(generate_images(shape=(3, 4)), generate_images(shape=(300, 4))))
    assert torch.equal(model.table[:, 0], torch.arange(300.0).cos())
    assert FASTEST in log_messages[0]


@pytest.mark.parametrize("options", [{"backend": "cuda"}, {"precision": "half"}])
def test_unknown_option_value_is_rejected(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name} must be one of .*, not '{value}'"):
        AttackRunner(**options)
