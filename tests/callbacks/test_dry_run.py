import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_adv import PGD
from lightning_adv.callbacks import AdversarialTraining
from tests.callbacks.reference_modules import DETERMINISTIC_PGD, THREAT, ReferenceMadry, fit_module
from tests.helpers import PlainModule, assert_same_weights, build_conv_net, generate_images

X, Y = generate_images()
REPLAY_MODES = pytest.mark.parametrize("replay", [None, True])


def fit_with_callback(module, replay=None, **trainer_options):
    return fit_module(module, AdversarialTraining(THREAT, PGD(steps=1), replay=replay), **trainer_options)


@REPLAY_MODES
@pytest.mark.parametrize("build_layer", [nn.LazyBatchNorm2d, lambda: nn.BatchNorm2d(2, affine=False)])
def test_input_batch_norm_updates_once_per_batch(build_layer, replay):
    layer = build_layer()
    fit_with_callback(PlainModule(nn.Sequential(layer, build_conv_net())), replay)
    assert layer.training
    assert layer.num_batches_tracked == 3


def test_input_dropout_passes_check_of_replay():
    module = fit_with_callback(PlainModule(nn.Sequential(nn.Dropout(0.2), build_conv_net())), replay=True)
    assert module.global_step == 3


@REPLAY_MODES
def test_scheduler_learning_rate_and_unregistered_metric_advance_once(replay):
    class Module(PlainModule):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            self.metrics = {"labels": torchmetrics.CatMetric()}
            return optimizer

        def training_step(self, batch, batch_idx):
            if batch_idx:
                self.scheduler.step()
            self.trainer.optimizers[0].param_groups[0]["momentum"] /= 2
            self.metrics["labels"].update(batch[1])
            return super().training_step(batch, batch_idx)

    module = fit_with_callback(Module(), replay, max_epochs=2)
    (group,) = module.trainer.optimizers[0].param_groups
    assert module.scheduler.last_epoch == 4
    assert (group["lr"], group["momentum"]) == (0.1 / 2**4, 0.9 / 2**6)
    assert module.metrics["labels"].compute().tolist() == Y.tolist() * 2


@pytest.mark.parametrize("flips_from", [0, 1, 3], ids=["always", "later", "never"])
def test_iterator_of_step_yields_each_item_once(flips_from):
    class Module(PlainModule):
        def on_train_epoch_start(self):
            self.iterator = iter(DataLoader(TensorDataset(torch.arange(3)), shuffle=flips_from == 0))

        def training_step(self, batch, batch_idx):
            self.items.append(next(self.iterator)[0].item())
            x, y = batch
            return F.cross_entropy(self(x.flip(-1) + 0.1 * torch.rand(()) if batch_idx >= flips_from else x), y)

    expected = Module()
    expected.items = []
    fit_module(expected, max_epochs=2)
    module = Module()
    module.items = []
    fit_with_callback(module, max_epochs=2)
    assert module.items == expected.items
    assert len(module.iterator) == 3


@REPLAY_MODES
def test_logger_directory_is_available(replay, tmp_path):
    class Module(PlainModule):
        def training_step(self, batch, batch_idx):
            assert self.logger.log_dir.startswith(str(tmp_path))
            return super().training_step(batch, batch_idx)

    assert fit_with_callback(Module(), replay, logger=CSVLogger(tmp_path), log_every_n_steps=1).global_step == 3


class MetricReader(PlainModule):
    """Fails in a dry run, which skips logging."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss)
        assert self.trainer.callback_metrics["loss"] == loss
        return loss


def test_plain_step_runs_although_dry_run_fails():
    module = fit_module(MetricReader(), AdversarialTraining(THREAT, DETERMINISTIC_PGD), max_epochs=2)
    assert_same_weights(module, fit_module(ReferenceMadry(), max_epochs=2))


def test_failed_dry_run_of_augmenting_step_raises_with_hint():
    class Module(MetricReader):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0].flip(-1), batch[1]), batch_idx)

    module = Module()
    with pytest.raises((KeyError, AssertionError), match="replay=False"):
        fit_with_callback(module)
    assert_same_weights(module, PlainModule(), 0)


class ModeDependentHead(nn.Module):
    def __init__(self, linear, kind):
        super().__init__()
        self.linear = linear
        self.kind = kind

    def forward(self, features):
        logits = self.linear(features)
        if self.training:
            return logits, features
        return {"features": (features, features), "probabilities": (logits.softmax(1), features)}.get(self.kind, logits)


@pytest.mark.parametrize("kind", ["features", "probabilities", "logits"])
@REPLAY_MODES
def test_head_is_attacked_as_in_train_mode(kind, replay):
    def compute_loss(logits, features, y):
        return F.cross_entropy(logits, y) + (0.1 * features.square().mean() if kind == "logits" else 0)

    class Module(PlainModule):
        def training_step(self, batch, batch_idx):
            return compute_loss(*self(batch[0]), batch[1])

    class Reference(PlainModule):
        def training_step(self, batch, batch_idx):
            features = self.net[:-1](batch[0])
            return compute_loss(self.net[-1](features), features, batch[1])

    network = build_conv_net()
    network[-1] = ModeDependentHead(network[-1], kind)
    modules = [
        fit_module(module, AdversarialTraining(THREAT, DETERMINISTIC_PGD, replay=replay))
        for module in (Module(network), Reference())
    ]
    torch.testing.assert_close(*(list(module.parameters()) for module in modules))
