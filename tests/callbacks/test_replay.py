import gc
import logging
import weakref

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2

from lightning_adv import PGD, AdversarialClassifier, Linf, Spatial
from lightning_adv.callbacks import AdversarialTraining
from lightning_adv.methods import AWP, MART, MMA, TRADES, AdvProp, Fast, Free, Madry
from tests.callbacks.reference_modules import (
    DETERMINISTIC_PGD,
    THREAT,
    ManualModule,
    ReferenceMadry,
    ReferenceTrades,
    fit_module,
)
from tests.helpers import (
    PlainModule,
    assert_same_weights,
    build_conv_net,
    build_loader,
    build_trainer,
    generate_images,
    run_reference_pgd,
)

X, Y = generate_images()


class NormalizingModule(PlainModule):
    def compute_logits(self, x):
        return self((x - 0.5) / 0.25)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.compute_logits(batch[0]), batch[1])


class NormalizingForward(PlainModule):
    def forward(self, x):
        return self.net((x - 0.5) / 0.25)


class LateFlipModule(PlainModule):
    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self(x.flip(-1) if batch_idx else x), y)


@pytest.mark.parametrize(
    "method",
    [Madry(clean_fraction=0.5), TRADES(), MART(), MMA(), AWP(TRADES()), AdvProp(), Free(2), Fast()],
    ids=lambda method: type(method).__name__,
)
def test_replayed_step_matches_equivalent_forward(method):
    modules = [
        fit_module(module, AdversarialTraining(THREAT, method=method), precision="64-true", limit_train_batches=2)
        for module in (NormalizingModule(), NormalizingForward())
    ]
    assert_same_weights(*modules, 1e-9)


def test_replayed_step_supports_attack_without_gradients():
    modules = [
        fit_module(module, AdversarialTraining(Spatial(20, 1)))
        for module in (NormalizingModule(), NormalizingForward())
    ]
    assert_same_weights(*modules)


@pytest.mark.parametrize(
    ("options", "is_replayed"),
    [
        ({}, True),
        ({"check_inputs": False}, True),
        ({"forward": "compute_logits"}, False),
        ({"forward": lambda module, batch: module.compute_logits(batch[0])}, False),
    ],
)
def test_forward_option_avoids_replay(options, is_replayed, caplog):
    class Reference(ReferenceMadry):
        compute_logits = NormalizingModule.compute_logits

    with caplog.at_level(logging.INFO, "lightning_adv"):
        module = fit_module(NormalizingModule(), AdversarialTraining(THREAT, DETERMINISTIC_PGD, **options))
    assert ("replays the step" in caplog.text) == is_replayed
    assert_same_weights(module, fit_module(Reference()))


def test_replay_false_never_repeats_step(capsys):
    class Module(NormalizingModule):
        def training_step(self, batch, batch_idx):
            print("step")
            return super().training_step(batch, batch_idx)

    fit_module(Module(), AdversarialTraining(THREAT, DETERMINISTIC_PGD, replay=False))
    assert capsys.readouterr().out.count("step") == 3


def test_trades_with_mixed_labels_matches_reference_module():
    def compute_mixed_loss(logits, y):
        return 0.7 * F.cross_entropy(logits, y) + 0.3 * F.cross_entropy(logits, y.flip(0))

    class Reference(ReferenceTrades):
        compute_clean_loss = staticmethod(compute_mixed_loss)

        def compute_logits(self, x):
            return self(0.7 * x + 0.3 * x.flip(0))

    class Module(Reference):
        def training_step(self, batch, batch_idx):
            return compute_mixed_loss(self.compute_logits(batch[0]), batch[1])

    module = fit_module(Module(), AdversarialTraining(THREAT, DETERMINISTIC_PGD, TRADES()), precision="64-true")
    assert_same_weights(module, fit_module(Reference(), precision="64-true"), 1e-10)


def test_trades_keeps_detached_backbone_frozen():
    class Module(PlainModule):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net[-1](self.net[:-1](batch[0]).detach()), batch[1])

    module = fit_module(Module(), AdversarialTraining(THREAT, DETERMINISTIC_PGD, TRADES()))
    assert torch.equal(module.net[0].weight, build_conv_net()[0].weight)
    assert not torch.equal(module.net[-1].weight, build_conv_net()[-1].weight)


@pytest.mark.parametrize("flips_from", [0, 1, 3], ids=["always", "later", "never"])
def test_state_of_step_advances_once(flips_from):
    closure_calls = []

    class Module(PlainModule):
        def __init__(self):
            super().__init__(build_conv_net(dropout=0.5))
            self.call_count = 0
            self.history = {"batches": []}
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, average="micro")
            self.register_buffer("example_count", torch.zeros(()))
            self.average = nn.Parameter(torch.zeros(3), requires_grad=False)
            self.rng = np.random.default_rng(0)

        def training_step(self, batch, batch_idx):
            x, y = batch
            self.call_count += 1
            self.history["batches"].append(batch_idx)
            closure_calls.append(batch_idx)
            self.example_count += len(x)
            self.average.data.add_(1)
            self.log("calls", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
            if batch_idx >= flips_from:
                x = x.flip(-1) + 0.01 * self.rng.normal()
            logits = self(x)
            self.accuracy(logits, y)
            return F.cross_entropy(logits, y)

    expected = fit_module(Module())
    expected_random_state = torch.get_rng_state()
    closure_calls.clear()
    module = Module()
    trainer = build_trainer(AdversarialTraining(THREAT, PGD(steps=1)))
    trainer.fit(module, build_loader())
    assert module.call_count == trainer.callback_metrics["calls"] == module.net[1].num_batches_tracked == 3
    assert module.history["batches"] == closure_calls == [0, 1, 2]
    assert module.example_count == module.accuracy.tp + module.accuracy.fn == 24
    assert module.average.tolist() == [3, 3, 3]
    assert module.rng.normal() == expected.rng.normal()
    assert torch.equal(torch.get_rng_state(), expected_random_state)


@pytest.mark.parametrize("base_class", [PlainModule, ManualModule])
def test_step_that_changes_mid_epoch_matches_flipped_data(base_class):
    class Module(base_class):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0].flip(-1) if batch_idx else batch[0], batch[1]), batch_idx)

    flipped = build_loader(torch.cat([X[:8], X[8:].flip(-1)]), Y)
    module = fit_module(Module(), AdversarialTraining(THREAT, DETERMINISTIC_PGD))
    assert_same_weights(module, fit_module(ReferenceMadry(), data=flipped))


def test_compiled_step_that_changes_mid_epoch_matches_eager():
    module = LateFlipModule()
    torch.compiler.reset()
    fit_module(torch.compile(module, backend="eager"), AdversarialTraining(THREAT, DETERMINISTIC_PGD))
    assert_same_weights(module, fit_module(LateFlipModule(), AdversarialTraining(THREAT, DETERMINISTIC_PGD)))


def test_step_that_leaves_torch_mid_epoch_raises_before_its_update():
    class Module(PlainModule):
        def training_step(self, batch, batch_idx):
            x, y = batch
            return F.cross_entropy(self(torch.from_numpy(x.numpy()[::-1].copy()) if batch_idx else x), y)

    module = Module()
    with pytest.raises(ValueError, match="NumPy"):
        fit_module(module, AdversarialTraining(THREAT, DETERMINISTIC_PGD))
    assert_same_weights(module, fit_module(ReferenceMadry(), limit_train_batches=1))


def test_adversarial_classifier_follows_augmentation_inside_its_model():
    class FlippingNetwork(nn.Sequential):
        def forward(self, x):
            return super().forward(x.flip(-1) if self.training else x)

    modules = [
        fit_module(AdversarialClassifier(network, THREAT, DETERMINISTIC_PGD), data=build_loader(x, Y))
        for network, x in ((FlippingNetwork(*build_conv_net()), X), (build_conv_net(), X.flip(-1)))
    ]
    assert_same_weights(*modules, 1e-5)


class WeightSaver(L.Callback):
    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            torch.save(dict(module.named_parameters()), f"{type(module).__name__}.pt")


def test_replay_under_ddp_matches_equivalent_forward():
    for module in (NormalizingModule(), NormalizingForward()):
        callback = AdversarialTraining(THREAT, DETERMINISTIC_PGD, TRADES())
        fit_module(module, callback, WeightSaver(), devices=2, strategy="ddp_fork", precision="64-true")
    assert_same_weights(torch.load("NormalizingModule.pt"), torch.load("NormalizingForward.pt"), 1e-9)


def test_step_that_changes_mid_epoch_raises_under_ddp():
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="replay=True"):
        fit_module(LateFlipModule(), AdversarialTraining(THREAT, PGD(steps=1)), devices=2, strategy="ddp_fork")


@pytest.mark.parametrize("module_class", [PlainModule, NormalizingModule])
def test_activations_are_freed_without_garbage_collector(module_class):
    module = module_class()
    activations = []
    module.net[0].register_forward_hook(lambda layer, inputs, output: activations.append(weakref.ref(output)))
    gc.disable()
    try:
        fit_module(module, AdversarialTraining(THREAT, PGD(steps=1), TRADES()))
        assert activations
        assert not [reference for reference in activations if reference() is not None]
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_lazy_layer_stays_initialized_after_dry_run():
    module = fit_module(NormalizingModule(nn.Sequential(nn.Flatten(), nn.LazyLinear(3))), AdversarialTraining(THREAT))
    assert module.net[1].in_features == 72


def test_replay_keeps_autocast_region_of_step():
    class Module(PlainModule):
        def training_step(self, batch, batch_idx):
            with torch.autocast("cpu", torch.bfloat16):
                return F.cross_entropy(self(batch[0].flip(-1).bfloat16()), batch[1])

    assert fit_module(Module(), AdversarialTraining(THREAT, PGD(steps=1))).net[1].num_batches_tracked == 3


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomEqualize(1),
        v2.RandomPosterize(4, 1),
        v2.RandomInvert(1),
        v2.RandomGrayscale(1),
        v2.ColorJitter(hue=0.1),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_gradient_passes_through_integer_augmentation(transform):
    class Module(PlainModule):
        def training_step(self, batch, batch_idx):
            self.loss = F.cross_entropy(self(transform(batch[0]) / 255), batch[1])
            return self.loss

    x, y = generate_images(8, shape=(3, 16, 16))
    losses = []
    for callbacks in ([], [AdversarialTraining(Linf(8, bounds=(0, 255)), PGD(steps=2))]):
        torch.manual_seed(0)
        module = Module(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)))
        losses.append(fit_module(module, *callbacks, data=build_loader((255 * x).byte(), y)).loss.item())
    # A random perturbation changes the loss by less than 0.01.
    assert losses[1] > losses[0] + 0.1


def test_zero_gradient_on_later_batch_raises():
    class Module(PlainModule):
        def training_step(self, batch, batch_idx):
            x, y = batch
            return F.cross_entropy(self((x - 0.5).sign() if batch_idx else x.flip(-1)), y)

    with pytest.raises(RuntimeError, match=r"gradient.* is zero"):
        fit_module(Module(), AdversarialTraining(THREAT, PGD(steps=1)))


class LateRegularizerModule(PlainModule):
    def training_step(self, batch, batch_idx):
        features = self.net[:-1](batch[0])
        loss = F.cross_entropy(self.net[-1](features), batch[1])
        if self.global_step >= 1 and self.global_rank == 0:
            loss = loss + features.square().mean()
        torch.distributed.all_reduce(torch.ones(1))
        return loss


def test_loss_term_added_mid_epoch_on_one_rank_runs_under_ddp():
    callback = AdversarialTraining(THREAT, PGD(steps=1))
    fit_module(LateRegularizerModule(), callback, WeightSaver(), devices=2, strategy="ddp_fork", max_epochs=2)
    assert not torch.equal(torch.load("LateRegularizerModule.pt")["net.0.weight"], build_conv_net()[0].weight)


def test_strong_logit_penalty_is_part_of_the_attacked_loss():
    def compute_loss(logits, y):
        return F.cross_entropy(logits, y) + 10 * logits.square().mean()

    class PenalizedModule(PlainModule):
        def training_step(self, batch, batch_idx):
            self.loss = compute_loss(self(batch[0]), batch[1])
            return self.loss

    module = PenalizedModule(nn.Sequential(nn.Flatten(), nn.Linear(72, 3)), lr=0)
    attack = PGD(steps=10, random_start=False)
    build_trainer(AdversarialTraining(Linf(0.1), attack)).fit(module, build_loader(batch_size=24))
    x_adv = run_reference_pgd(lambda x: compute_loss(module(x), Y), X, 0.1, 10)
    torch.testing.assert_close(module.loss, compute_loss(module(x_adv), Y))
