import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LearningRateFinder, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from lightning_adv import PGD, AdversarialClassifier, Linf, methods
from lightning_adv.attacks import APGD
from lightning_adv.callbacks import AdversarialTraining
from lightning_adv.methods import ATES, AWP, MMA, AdvProp, DynamicAT, Free, InstanceAdaptive, Setup
from lightning_adv.threats import Spatial
from tests.helpers import (
    PlainModule,
    assert_same_weights,
    build_batch_loader,
    build_conv_net,
    build_loader,
    build_trainer,
    copy_state_dict,
    generate_images,
)
from tests.methods import reference
from tests.methods.cases import ATTACK, THREAT, TOLERANCE, build_double_trainer, build_training_callback
from tests.methods.reference import Module

X, Y = generate_images()


class Stream(IterableDataset):
    def __init__(self, *tensors):
        self.rows = TensorDataset(*tensors)

    def __iter__(self):
        return iter(self.rows)


class ManualOptimizationModule(PlainModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


@pytest.mark.parametrize(
    ("callback", "module", "options", "message"),
    [
        (build_training_callback(Free()), PlainModule, {"accumulate_grad_batches": 2}, "cannot accumulate"),
        (build_training_callback(AWP(Free())), PlainModule, {"accumulate_grad_batches": 2}, "cannot accumulate"),
        (build_training_callback(Free()), ManualOptimizationModule, {}, "Free repeats.*manual optimization"),
        (build_training_callback(AWP()), ManualOptimizationModule, {}, "AWP restores.*manual optimization"),
        (
            build_training_callback(AdvProp()),
            lambda: PlainModule(nn.Sequential(nn.Flatten(), nn.Linear(72, 3))),
            {},
            "BatchNorm.*has none",
        ),
        (build_training_callback(DynamicAT()), PlainModule, {"max_epochs": -1}, "Set max_epochs or max_steps"),
        (AdversarialTraining(THREAT, APGD(), ATES()), PlainModule, {}, "the attack is APGD"),
        (AdversarialTraining(THREAT, PGD(steps=3), methods.NFGSM()), PlainModule, {}, "would ignore attack="),
        (AdversarialTraining(Spatial(), method=MMA()), PlainModule, {}, "MMA needs a norm ball"),
    ],
)
def test_unsupported_setup_raises_before_first_step(callback, module, options, message):
    trainer = build_trainer(callback, **options)
    with pytest.raises(ValueError, match=message):
        trainer.fit(module(), build_loader())
    assert trainer.global_step == 0
    assert not vars(trainer.strategy).keys() & {"setup", "backward", "training_step"}


def test_free_rejects_accumulation_scheduler():
    with pytest.raises(ValueError, match="cannot accumulate"):
        build_trainer(build_training_callback(Free()), GradientAccumulationScheduler({5: 2})).fit(
            PlainModule(), build_loader()
        )


def test_custom_method_can_reject_sharded_weights():
    setup = Setup(THREAT, ATTACK, True, False, shards_weights=True, has_end=True)
    with pytest.raises(ValueError, match=r"Madry reads them.*shards the weights.*gathered_gib="):
        setup.require_whole_weights(methods.Madry(), "reads them")
    with pytest.raises(ValueError, match=r"Madry adds some.*shards the weights.*strategy='ddp'"):
        setup.require_unsharded(methods.Madry(), "adds some")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MMA(min_radius=2), "min_radius <= max_radius"),
        (lambda: ATES(start=0.8), "start=0.8 must not exceed end=0.7"),
        (lambda: InstanceAdaptive(warmup=10), "warmup must be a fraction"),
        (lambda: Free(replays=1), "at least 2"),
        (lambda: AWP(gamma=-1), "gamma"),
        (lambda: AdvProp(methods.MART()), "loss of its own"),
    ],
)
def test_invalid_argument_raises(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_free_rejects_step_that_detaches_input():
    class DetachingModule(PlainModule):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0].detach()), batch[1])

    with pytest.raises(RuntimeError, match="none reaches the input"):
        build_trainer(build_training_callback(Free())).fit(DetachingModule(), build_loader())


def test_free_carries_perturbation_into_short_batch():
    inputs = []

    class Recorder(PlainModule):
        def training_step(self, batch, batch_idx):
            inputs.append(batch[0].detach())
            return super().training_step(batch, batch_idx)

    build_trainer(build_training_callback(Free(replays=2), Linf(0.1, None))).fit(
        Recorder(), build_loader(X, Y, batch_size=20)
    )
    assert [len(point) for point in inputs] == [20, 20, 4, 4]
    assert torch.equal(inputs[0], X[:20])
    assert (inputs[2] - X[20:]).abs().max() == pytest.approx(0.1)


@pytest.mark.parametrize("is_training", [True, False])
def test_advprop_rejects_batch_norm_under_activation_checkpointing(is_training):
    class CheckpointedModule(PlainModule):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.net, x, use_reentrant=False)

    module = CheckpointedModule()
    module.net[1].train(is_training)
    before = module.net[0].weight.clone()
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        build_trainer(build_training_callback(AdvProp())).fit(module, build_loader())
    assert torch.equal(module.net[0].weight, before)


@pytest.mark.parametrize("hook", ["training_step", "on_before_zero_grad", "on_after_backward"])
def test_awp_perturbation_is_excluded_from_checkpoints_and_undone_after_exception(hook):
    module = PlainModule()
    relative_changes = []
    before = {name: weight.clone() for name, weight in module.named_parameters()}

    def save_and_raise(self, *args):
        self.trainer.save_checkpoint("inside.ckpt")
        relative_changes.append((self.net[0].weight - before["net.0.weight"]).norm() / before["net.0.weight"].norm())
        raise KeyError

    module.__class__ = type("Fails", (PlainModule,), {hook: save_and_raise})
    with pytest.raises(KeyError):
        build_trainer(
            build_training_callback(AWP(), replay=False), OnExceptionCheckpoint("."), enable_checkpointing=True
        ).fit(module, build_loader())
    assert relative_changes[0].item() == pytest.approx(0.01, rel=1e-3)
    saved = (torch.load(f"{name}.ckpt")["state_dict"] for name in ("inside", "on_exception"))
    for state in (module.state_dict(), *saved):
        assert_same_weights({name: state[name] for name in before}, before, 0)


def test_awp_restores_weights_after_skipped_step():
    class SkippingModule(PlainModule):
        def training_step(self, batch, batch_idx):
            return None

    module = SkippingModule()
    build_trainer(build_training_callback(AWP())).fit(module, build_loader())
    assert_same_weights(module, PlainModule(), 0)


def test_indices_are_tracked_through_prefetching_workers():
    module = Module(num_workers=2, persistent_workers=True, multiprocessing_context="fork")
    build_double_trainer(build_training_callback(MMA())).fit(module)
    assert_same_weights(module.net, reference.MMA().fit().net, TOLERANCE)


def test_user_loader_is_not_modified():
    data = DataLoader(TensorDataset(X, Y), 8, shuffle=True)
    before = dict(vars(data))
    build_trainer(build_training_callback(MMA())).fit(PlainModule(), data)
    assert vars(data) == before


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DataLoader(Stream(X, Y), 8), "an iterable dataset has no indices"),
        (build_batch_loader((X, Y)), "batch_size=None"),
        (DataLoader(TensorDataset(X, Y), 8, collate_fn=lambda rows: default_collate(rows[1:])), "came with"),
        (DataLoader(TensorDataset(X, Y), 8, True, collate_fn=lambda rows: default_collate(rows[::-1])), "reorders"),
    ],
)
def test_unavailable_indices_raise_with_remedy(data, message):
    with pytest.raises(ValueError, match=f"{message}.*return x, y, index.*index_key=2"):
        build_trainer(build_training_callback(MMA()), max_epochs=2).fit(PlainModule(), data)


def test_index_key_reads_indices_from_batch():
    streamed = AdversarialClassifier(build_conv_net(), THREAT, ATTACK, MMA(), index_key=2)
    build_trainer(max_epochs=2).fit(streamed, DataLoader(Stream(X, Y, torch.arange(24)), 8))
    indexed = AdversarialClassifier(build_conv_net(), THREAT, ATTACK, MMA())
    build_trainer(max_epochs=2).fit(indexed, build_loader(X, Y))
    assert_same_weights(streamed, indexed, 0)


class TunableModule(PlainModule):
    batch_size = 4

    def __init__(self):
        super().__init__()
        self.distances = []

    def train_dataloader(self):
        return build_loader(X, Y, batch_size=self.batch_size)

    val_dataloader = train_dataloader

    def training_step(self, batch, batch_idx):
        self.distances.append((batch[0][:, None] - X).abs().amax((2, 3, 4)).amin(1).max().item())
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    "tune",
    [
        lambda tuner, module: tuner.lr_find(module, num_training=5, update_attr=False),
        lambda tuner, module: tuner.scale_batch_size(module, steps_per_trial=1, max_trials=3),
    ],
    ids=["lr_find", "scale_batch_size"],
)
def test_tuner_trials_use_full_radius(tune):
    module = TunableModule()
    trainer = build_trainer(build_training_callback(methods.Madry(), warmup_epochs=5), max_epochs=5)
    before = copy_state_dict(module)
    tune(Tuner(trainer), module)
    assert len(module.distances) >= 3
    assert module.distances == pytest.approx([reference.EPS] * len(module.distances), abs=1e-6)
    assert_same_weights(module, before, 0)


@pytest.mark.parametrize("method", [MMA(), AdvProp()], ids=["MMA", "AdvProp"])
@pytest.mark.parametrize("uses_callback", [False, True])
def test_tuner_trials_leave_no_method_state(method, uses_callback):
    finder = [LearningRateFinder(num_training_steps=4, update_attr=False)] * uses_callback
    module = Module()
    trainer = build_double_trainer(build_training_callback(method), *finder)
    if not uses_callback:
        Tuner(trainer).lr_find(module, num_training=4, update_attr=False)
    trainer.fit(module)
    assert_same_weights(module.net, getattr(reference, type(method).__name__)().fit().net, TOLERANCE)


def test_weight_averaging_uses_unperturbed_weights():
    weights = []

    class Recorder(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            weights.append(module.net[1].weight.detach().clone())

    averaging = L.pytorch.callbacks.WeightAveraging(use_buffers=False)
    module = Module()
    build_double_trainer(averaging, build_training_callback(AWP(AdvProp())), Recorder()).fit(module)
    torch.testing.assert_close(module.net[1].weight.data, torch.stack(weights).mean(0))
