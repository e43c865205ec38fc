from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import nn
from torchvision.models import SqueezeNet1_1_Weights, squeezenet1_1

from lightning_adv import L2, PGD, AdversarialClassifier, Linf
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.methods import TRADES, Madry
from tests.helpers import (
    PlainModule,
    assert_same_weights,
    build_batch_loader,
    build_conv_net,
    build_loader,
    build_trainer,
    generate_images,
)

THREAT = Linf(0.1)
QUICK_ATTACK = PGD(steps=2)
SGD = {"name": "SGD", "lr": 0.1, "momentum": 0.9}


def fit_and_save(module, data=None):
    saver = ModelCheckpoint()
    build_trainer(saver, enable_checkpointing=True).fit(module, data or build_loader(), data or build_loader())
    return saver.best_model_path


@pytest.mark.parametrize("method", [Madry(), TRADES()], ids=str)
def test_training_and_metrics_match_callbacks(method):
    classifier = AdversarialClassifier(build_conv_net(), THREAT, method=method, optimizer=SGD, test_attack=QUICK_ATTACK)
    plain = PlainModule()
    first = build_trainer()
    second = build_trainer(
        AdversarialTraining(THREAT, method=method), RobustEvaluation(THREAT, test_attack=QUICK_ATTACK)
    )
    first.fit(classifier, build_loader(), build_loader())
    second.fit(plain, build_loader(), build_loader())
    assert_same_weights(classifier.model, plain.net)
    assert first.test(classifier, build_loader())[0] == pytest.approx(second.test(plain, build_loader())[0])


def test_weights_only_checkpoint_restores_weights_and_settings():
    threat = Linf(torch.rand(2, 6, 6) / 9)
    optimizer = partial(torch.optim.AdamW, lr=0.02, betas=(0.8, 0.9))
    module = AdversarialClassifier(build_conv_net(), threat, PGD(steps=2), TRADES(3), optimizer=optimizer)
    path = fit_and_save(module)
    loaded = AdversarialClassifier.load_from_checkpoint(path, model=build_conv_net(), weights_only=True)
    assert_same_weights(loaded, module, 0)
    assert loaded.hparams == module.hparams
    assert loaded.hparams.method == {"name": "TRADES", "beta": 3}
    assert loaded.configure_optimizers().defaults["betas"] == (0.8, 0.9)
    with pytest.raises(ValueError, match="model=net"):
        AdversarialClassifier.load_from_checkpoint(path)


def test_named_network_is_rebuilt_from_checkpoint():
    module = AdversarialClassifier({"name": "small_cnn", "channels": 2, "image_size": 6, "mean": 0.5, "std": 2}, THREAT)
    assert_same_weights(AdversarialClassifier.load_from_checkpoint(fit_and_save(module)), module, 0)


@pytest.mark.parametrize(
    "optimizer", [{"name": "SGD", "lr": np.float64(0.5)}, partial(torch.optim.SGD, lr=np.float32(0.5))]
)
def test_numpy_arguments_give_weights_only_checkpoint(optimizer):
    network = {"name": "small_cnn", "channels": np.int64(2), "image_size": 6, "mean": np.zeros(2), "std": torch.ones(2)}
    options = {"scheduler": {"name": "MultiStepLR", "milestones": range(5, 15, 5)}, "seed": np.int64(3)}
    options |= {"eval_attack": {"name": "PGD", "steps": np.int64(1)}, "warmup_steps": np.int64(2)}
    module = AdversarialClassifier(network, THREAT, PGD(steps=np.int64(1)), optimizer=optimizer, **options)
    loaded = AdversarialClassifier.load_from_checkpoint(fit_and_save(module), weights_only=True)
    assert_same_weights(loaded, module, 0)
    assert (loaded.hparams.optimizer, loaded.hparams.seed) == ({"name": "SGD", "lr": 0.5}, 3)
    assert loaded.hparams.scheduler == {"name": "MultiStepLR", "milestones": [5, 10]}


def test_pretrained_weights_are_stored_by_name_and_classes_are_not(monkeypatch):
    monkeypatch.setattr(SqueezeNet1_1_Weights, "get_state_dict", lambda *_, **__: squeezenet1_1().state_dict())
    pretrained = {"name": "squeezenet1_1", "weights": SqueezeNet1_1_Weights.DEFAULT}
    assert AdversarialClassifier(pretrained, THREAT).hparams.model["weights"] == "IMAGENET1K_V1"
    assert AdversarialClassifier({"name": "resnet18", "norm_layer": nn.Identity}, THREAT).hparams.model is None


def test_callable_optimizer_must_be_passed_again():
    module = AdversarialClassifier(build_conv_net(), THREAT, optimizer=lambda weights: torch.optim.SGD(weights, 0.1))
    loaded = AdversarialClassifier.load_from_checkpoint(fit_and_save(module), model=build_conv_net())
    with pytest.raises(ValueError, match="pass optimizer= again"):
        build_trainer().fit(loaded, build_loader())


@pytest.mark.parametrize(
    ("scheduler", "learning_rate"),
    [
        ("CosineAnnealingLR", 0),
        ({"name": "OneCycleLR", "max_lr": 1, "final_div_factor": 1, "pct_start": 0.5}, 0.28),
        ({"name": "steplr", "step_size": 1, "gamma": 0.5}, 0.025),
        (partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.9), 0.01),
    ],
)
def test_scheduler_interval_and_length(scheduler, learning_rate):
    trainer = build_trainer(max_epochs=2)
    trainer.fit(
        AdversarialClassifier(build_conv_net(), THREAT, optimizer=SGD, scheduler=scheduler),
        build_loader(),
        build_loader(),
    )
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(learning_rate, abs=1e-9)


def test_user_callbacks_are_kept_and_previous_module_callbacks_dropped():
    module = AdversarialClassifier(build_conv_net(), Linf(1))
    trainer = build_trainer()
    assert trainer.test(module, build_loader())[0]["test/robust_acc"] == 0
    assert (
        trainer.test(AdversarialClassifier(build_conv_net(), Linf(0), test_attack=QUICK_ATTACK), build_loader())[0][
            "test/robust_acc"
        ]
        > 0
    )
    assert (
        build_trainer(RobustEvaluation(Linf(0), test_attack=QUICK_ATTACK)).test(module, build_loader())[0][
            "test/robust_acc"
        ]
        > 0
    )
    with pytest.raises(ValueError, match="brings its own"):
        build_trainer(AdversarialTraining(THREAT)).fit(module, build_loader())


def test_binary_probability_model_learns_from_tokens():
    layers = [nn.Embedding(4, 8), nn.Flatten(), nn.Linear(16, 1), nn.Sigmoid()]
    ids = torch.randint(4, (32, 2))
    data = build_batch_loader(*[{"input_ids": ids, "labels": ids[:, 0] % 2}] * 20)
    module = AdversarialClassifier(nn.Sequential(*layers), L2(0.2, None), embedding="0", optimizer=SGD)
    trainer = build_trainer(limit_val_batches=1)
    trainer.fit(module, data, data)
    assert trainer.callback_metrics["val/robust_acc"] == 1


def test_unknown_network_or_optimizer_raises():
    with pytest.raises(ValueError, match="Unknown network 'resnet19'"):
        AdversarialClassifier({"name": "resnet19"}, THREAT)
    with pytest.raises(ValueError, match="Unknown optimizer 'Adan'"):
        build_trainer().fit(
            AdversarialClassifier(build_conv_net(), THREAT, optimizer="Adan"), build_loader(*generate_images())
        )


def test_reused_trainer_does_not_attack_plain_module():
    trainer = build_trainer(max_epochs=2)
    expected = PlainModule()
    after = PlainModule()
    trainer.test(AdversarialClassifier(build_conv_net(), THREAT, test_attack=QUICK_ATTACK), build_loader())
    trainer.fit(after, build_loader())
    build_trainer(max_epochs=2).fit(expected, build_loader())
    assert_same_weights(after, expected, 0)


def test_tuner_and_predict():
    module = AdversarialClassifier(build_conv_net(), THREAT)
    trainer = build_trainer(max_epochs=9)
    assert len(Tuner(trainer).lr_find(module, build_loader(), num_training=4, update_attr=False).results["loss"]) == 4
    x, y = generate_images()
    for batch in (x, (x, y), {"image": x, "label": y}):
        torch.testing.assert_close(trainer.predict(module, build_batch_loader(batch))[0], module.eval()(x))


def test_named_evaluation_runs_alongside_built_in():
    (metrics,) = build_trainer(RobustEvaluation(Linf(0), test_attack=QUICK_ATTACK, name="none")).test(
        AdversarialClassifier(build_conv_net(), Linf(1)), build_loader()
    )
    assert metrics["test/none/robust_acc"] > metrics["test/robust_acc"]
