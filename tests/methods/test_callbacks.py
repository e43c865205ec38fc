"""Methods combined with Lightning's built-in callbacks."""

from datetime import timedelta
from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from torch.nn.utils import prune

from lightning_adv import methods
from tests.helpers import assert_same_weights
from tests.integration.distributed.helpers import select_cases
from tests.methods import reference
from tests.methods.cases import CASES, TOLERANCE, build_double_trainer, build_training_callback, parametrize_methods


class UnfreezeBatchNorm(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer, lr=reference.LR)


class IdleWriter(callbacks.BasePredictionWriter):
    pass


def build_observers():
    """Return the callbacks that must not affect the weights. A Trainer accepts only one progress bar."""
    return [
        callbacks.DeviceStatsMonitor(cpu_stats=False),
        callbacks.EarlyStopping("loss", patience=9),
        callbacks.LambdaCallback(),
        callbacks.LearningRateMonitor("step", log_momentum=True, log_weight_decay=True),
        callbacks.ModelCheckpoint("."),
        callbacks.ModelSummary(),
        callbacks.OnExceptionCheckpoint("."),
        callbacks.RichModelSummary(),
        callbacks.SpikeDetection(rtol=1e9),
        callbacks.ThroughputMonitor(batch_size_fn=lambda batch: len(batch[0])),
        callbacks.Timer(timedelta(days=1)),
        callbacks.TQDMProgressBar(),
        IdleWriter(),
    ]


# Callbacks that change the weights, the optimizer or the loop.
MODIFIERS = {
    "BackboneFinetuning": partial(callbacks.BackboneFinetuning, 1, train_bn=False),
    "BaseFinetuning": UnfreezeBatchNorm,
    "BatchSizeFinder": partial(callbacks.BatchSizeFinder, init_val=4, max_trials=1, steps_per_trial=1, margin=0),
    "EMAWeightAveraging": partial(callbacks.EMAWeightAveraging, decay=0.5),
    "GradientAccumulationScheduler": partial(callbacks.GradientAccumulationScheduler, {1: 3}),
    "LearningRateFinder": partial(callbacks.LearningRateFinder, num_training_steps=2, update_attr=False),
    "ModelPruning": partial(callbacks.ModelPruning, "l1_unstructured", amount=0.2, use_global_unstructured=False),
    "StochasticWeightAveraging": partial(callbacks.StochasticWeightAveraging, 0.02, 1, annealing_epochs=1),
    "WeightAveraging": callbacks.WeightAveraging,
}


class Module(reference.Module):
    def __init__(self):
        super().__init__()
        self.batch_size = reference.BATCH

    @property
    def backbone(self):
        return self.net[:2]

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss)
        return loss

    def val_dataloader(self):
        return self.train_dataloader()

    def configure_optimizers(self):
        return reference.SGD([parameter for parameter in self.parameters() if parameter.requires_grad])


def test_every_built_in_callback_is_covered():
    covered = {cls.__name__ for callback in build_observers() for cls in type(callback).__mro__} | MODIFIERS.keys()
    assert set(callbacks.__all__) - covered == {"RichProgressBar"}


@parametrize_methods
def test_observing_callbacks_do_not_change_training(method, build_reference):
    options = {"enable_checkpointing": True, "enable_progress_bar": True, "logger": CSVLogger(".")}
    module = Module()
    build_double_trainer(build_training_callback(method), *build_observers(), limit_val_batches=0, **options).fit(
        module
    )
    assert_same_weights(module.net, build_reference().fit().net, TOLERANCE)


class AssertUnperturbedUpdates(callbacks.Callback):
    """Checks that the optimizer steps from the weights that the batch started with, and holds only those weights."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.weights = [parameter.detach().clone() for parameter in module.parameters()]
        self.has_stepped = False
        optimized = {id(parameter) for group in trainer.optimizers[0].param_groups for parameter in group["params"]}
        assert optimized <= set(map(id, module.parameters()))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.assert_unchanged(module)
        self.has_stepped = True

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.assert_unchanged(module)

    def assert_unchanged(self, module):
        assert self.has_stepped or all(map(torch.equal, self.weights, module.parameters(), strict=True))


# These methods have every mechanism that the others use: weight perturbation, auxiliary tensors, indices and replays.
STATEFUL_METHODS = {
    "AWP(AdvProp(InstanceAdaptive))": methods.AWP(methods.AdvProp(methods.InstanceAdaptive())),
    "Free": CASES["Free"][0],
}
ALL_METHODS = {name: method for name, (method, _) in CASES.items()} | STATEFUL_METHODS


@pytest.mark.parametrize("name", select_cases(ALL_METHODS, STATEFUL_METHODS))
@pytest.mark.parametrize("modifier", MODIFIERS)
def test_modifying_callback_trains_and_resumes_or_raises_at_setup(modifier, name):
    def fit(ckpt_path=None):
        module = Module()
        saver = callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1, enable_version_counter=False)
        training = build_training_callback(ALL_METHODS[name])
        trainer = build_double_trainer(
            MODIFIERS[modifier](), training, AssertUnperturbedUpdates(), saver, enable_checkpointing=True
        )
        trainer.fit(module, ckpt_path=ckpt_path, weights_only=True)
        return module

    if (modifier, name) == ("GradientAccumulationScheduler", "Free"):
        with pytest.raises(ValueError, match="cannot accumulate"):
            fit()
        return
    module = fit()
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    assert not torch.equal(module.net[0].weight, reference.build_network()[0].weight)
    # Lightning does not restore `requires_grad` or pruning masks, so the other callbacks do not resume exactly.
    if modifier in ("EMAWeightAveraging", "GradientAccumulationScheduler"):
        assert_same_weights(fit("epoch=1.ckpt"), module, 1e-12)


def test_advprop_trains_auxiliary_batch_norm_once_its_layer_is_unfrozen():
    class FinetunedReference(reference.AdvProp):
        def backward(self, shards):
            is_unfrozen = len(self.losses) >= 3
            self.net[:2].requires_grad_(is_unfrozen)
            for layer in (self.net[1].main, self.net[1].auxiliary):
                layer.track_running_stats = is_unfrozen
            super().backward(shards)

    expected = FinetunedReference().fit()
    module = Module()
    training = build_training_callback(methods.AdvProp())
    build_double_trainer(UnfreezeBatchNorm(), training).fit(module)
    assert_same_weights(module.net, expected.net, TOLERANCE)
    state = training.state_dict()["method"]
    assert_same_weights({key.removeprefix("twin/net.1."): value for key, value in state.items()}, expected.auxiliary)


def test_advprop_applies_pruning_mask_to_auxiliary_batch_norm():
    class PruneChannel(callbacks.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 0:
                prune.custom_from_mask(module.net[1], "weight", torch.tensor([0.0, 1, 1, 1]))

    module = Module()
    training = build_training_callback(methods.AdvProp())
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), reference.LR)
    history = []
    record = callbacks.LambdaCallback(
        on_train_epoch_end=lambda *_: history.append(training.state_dict()["method"]["twin/net.1.weight"].clone())
    )
    build_double_trainer(PruneChannel(), training, record).fit(module)
    assert (history[-1] != history[0]).tolist() == [False, True, True, True]
