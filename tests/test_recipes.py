import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.nn import functional as F

from lightning_adv import AdversarialClassifier, Linf
from lightning_adv.callbacks import AdversarialTraining
from lightning_adv.methods import Fast, Madry
from lightning_adv.optim import OrthogonalSGD
from lightning_adv.recipes import RelativeEMA
from tests.helpers import PlainModule, assert_same_weights, build_conv_net, build_loader, build_trainer

THREAT = Linf(0.05)


def test_fast_recipe_equals_its_parts_in_plain_module():
    class RecipeModule(PlainModule):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.2)

        def configure_optimizers(self):
            optimizer = OrthogonalSGD(self.parameters(), lr=0.1)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 3)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))
    expected = RecipeModule(copy.deepcopy(net))
    build_trainer(AdversarialTraining(THREAT, method=Fast()), precision="64-true").fit(expected, build_loader())
    build_trainer(precision="64-true").fit(AdversarialClassifier(net, THREAT, recipe="fast"), build_loader())
    assert_same_weights(net, expected.net, 1e-9)
    assert net[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_overrides_are_stored_and_run_resumes_exactly():
    module = AdversarialClassifier(build_conv_net(), THREAT, recipe="best", label_smoothing=0, ema_window=0.5)
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    build_trainer(saver, max_epochs=2, enable_checkpointing=True).fit(module, build_loader())
    loaded = AdversarialClassifier.load_from_checkpoint("epoch=0.ckpt", model=build_conv_net(), weights_only=True)
    assert loaded.hparams == module.hparams
    assert (loaded.hparams.recipe, loaded.hparams.label_smoothing, loaded.hparams.ema_window) == ("best", 0, 0.5)
    trainer = build_trainer(ModelCheckpoint("resumed"), max_epochs=2, enable_checkpointing=True)
    trainer.fit(loaded, build_loader(), ckpt_path="epoch=0.ckpt", weights_only=True)
    assert_same_weights(loaded, module, 0)


def test_relative_ema_decay_follows_run_length():
    module = PlainModule()
    history = []
    record = LambdaCallback(on_train_batch_end=lambda *_: history.append(module.net[0].weight.detach().clone()))
    build_trainer(RelativeEMA(window=0.5), record, max_epochs=2).fit(module, build_loader())
    expected = history[0]
    for weight in history[1:]:
        expected = 2 / 3 * expected + weight / 3
    torch.testing.assert_close(module.net[0].weight.detach(), expected)


def test_recipe_keeps_memory_format_of_model_that_may_call_view():
    class ViewNet(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    module = AdversarialClassifier(ViewNet(2, 2, 5), THREAT, recipe="fast")
    build_trainer().fit(module, build_loader())
    assert module.hparams.channels_last is False


def test_unknown_recipe_lists_known_ones():
    with pytest.raises(ValueError, match=r"Unknown recipe 'quick'.*'fast', 'best'"):
        AdversarialClassifier(build_conv_net(), THREAT, recipe="quick")


@pytest.mark.parametrize(
    ("is_automatic", "max_epochs", "message"), [(False, 1, "manual optimization"), (True, -1, "Set max_epochs")]
)
def test_unsupported_run_raises_before_first_update(is_automatic, max_epochs, message):
    module = AdversarialClassifier(build_conv_net(), THREAT, method=Madry(), recipe="fast")
    module.automatic_optimization = is_automatic
    with pytest.raises(ValueError, match=message):
        build_trainer(max_epochs=max_epochs).fit(module, build_loader())
    assert_same_weights(module.model, build_conv_net(), 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"ema_window": 0.1}, "ema_window does not"), ({"recipe": "fast"}, "OrthogonalSGD does not")],
)
def test_sharded_strategy_is_rejected(options, message):
    module = AdversarialClassifier(build_conv_net(), THREAT, **options)
    module.trainer = build_trainer(strategy=L.pytorch.strategies.ModelParallelStrategy(1, 1))
    module.trainer.state.fn = "fit"
    hook = module.configure_optimizers if "recipe" in options else module.configure_callbacks
    with pytest.raises(ValueError, match=f"{message} support ModelParallelStrategy"):
        hook()
