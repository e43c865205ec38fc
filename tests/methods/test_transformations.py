import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2

from lightning_adv import AdversarialClassifier, Threat
from lightning_adv.attacks.worst_of import WorstOf
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.methods import MART, TRADES
from lightning_adv.threats import Spatial, Transformed
from lightning_adv.utils.rng import create_keyed_generator
from tests.helpers import PlainModule, assert_same_weights, build_conv_net, build_loader, build_trainer, generate_images

X, Y = generate_images()
FLIP = Transformed({"name": "RandomHorizontalFlip"})


def sample_transformed(threat, x, seed=0):
    return threat.around(x).sample(torch.Generator().manual_seed(seed))


def select_worse_flip(net, x, y):
    losses = [F.cross_entropy(net(item), y, reduction="none") for item in (x, x.flip(3))]
    return torch.where((losses[1] > losses[0]).view(-1, 1, 1, 1), x.flip(3), x)


def test_training_selects_worse_flip_per_example():
    class ReferenceModule(PlainModule):
        def training_step(self, batch, batch_idx):
            x = select_worse_flip(self.eval(), *batch)
            return F.cross_entropy(self.train()(x), batch[1])

    actual = PlainModule()
    build_trainer(AdversarialTraining(FLIP, WorstOf(tries=20))).fit(actual, build_loader())
    expected = ReferenceModule()
    build_trainer().fit(expected, build_loader())
    assert_same_weights(actual, expected)


def test_single_try_equals_augmentation():
    class AugmentingModule(PlainModule):
        def training_step(self, batch, batch_idx):
            x = Spatial().around(batch[0]).sample(create_keyed_generator("cpu", 0, 0, "train", 0, batch_idx))
            return F.cross_entropy(self(x), batch[1])

    actual = PlainModule()
    build_trainer(AdversarialTraining(Spatial(), WorstOf(tries=1))).fit(actual, build_loader())
    expected = AugmentingModule()
    build_trainer().fit(expected, build_loader())
    assert_same_weights(actual, expected, 0)


@pytest.mark.parametrize("method", [TRADES(), MART()], ids=["TRADES", "MART"])
def test_loss_terms_support_transformations_with_default_attack(method):
    callback = AdversarialTraining(Spatial(), method=method, warmup_epochs=1)
    trainer = build_trainer(callback)
    trainer.fit(PlainModule(), build_loader())
    assert callback.attack == WorstOf(tries=10)
    assert 0 < trainer.callback_metrics["train/extra_loss"] < math.inf


def test_perturb_and_evaluation_check_both_flips():
    module = PlainModule().eval()
    y = module(X).argmax(1)
    is_robust = module(X.flip(3)).argmax(1) == y
    assert 0 < is_robust.sum() < len(y)
    assert torch.equal(module(WorstOf(tries=20).perturb(module, X, y, FLIP)).argmax(1) == y, is_robust)
    (metrics,) = build_trainer(RobustEvaluation(FLIP, WorstOf(tries=20))).test(
        module, build_loader(X, y), verbose=False
    )
    assert metrics["test/robust_acc"] == pytest.approx(is_robust.float().mean().item())


def test_auto_precision_matches_full_precision():
    net = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 144, 3))
    x, y = generate_images(16, shape=(3, 16, 16))
    points = (WorstOf().perturb(net, x, y, Spatial(), precision=precision) for precision in ("auto", "full"))
    fast, plain = (F.cross_entropy(net(point), y).item() for point in points)
    assert fast == pytest.approx(plain, rel=1e-3)
    assert fast > F.cross_entropy(net(x), y)


def test_checkpoint_stores_named_transform_and_requests_callable():
    for threat in (Spatial("10", 1), FLIP):
        assert Threat.from_config(threat.to_config()) == threat
    trainer = build_trainer()
    trainer.fit(
        AdversarialClassifier(build_conv_net(), Transformed(v2.RandomVerticalFlip()), WorstOf(tries=1)), build_loader()
    )
    trainer.save_checkpoint("last.ckpt")
    loaded = AdversarialClassifier.load_from_checkpoint("last.ckpt", model=build_conv_net(), weights_only=True)
    with pytest.raises(ValueError, match="transform was a callable"):
        sample_transformed(loaded.threat, X)
