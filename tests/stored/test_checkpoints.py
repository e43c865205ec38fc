"""Checkpoints of every release must load in all later ones. Never regenerate the stored files."""

from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_adv import AdversarialClassifier, Linf
from tests.helpers import build_loader, build_trainer, generate_images

CHECKPOINT = Path(__file__).parent / "classifier-0.1.ckpt"


def build_network():
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 3))


def assert_radii_advanced_one_epoch(trainer, stored):
    # An epoch moves each radius a tenth of the way to 0, or by a tenth of gamma, or not at all.
    reachable = torch.stack([0.9 * stored, stored - 0.02375, stored, stored + 0.02375])
    radii = trainer.callbacks[0].state_dict()["method"]["radius_shares"]
    assert (reachable - radii).abs().amin(0).max() < 1e-6
    assert not torch.equal(radii, stored)


def test_release_0_1_checkpoint_loads_and_resumes():
    module = AdversarialClassifier.load_from_checkpoint(CHECKPOINT, model=build_network(), weights_only=True)
    assert module.threat == Linf(8 / 255)
    assert module.hparams.method == {"name": "TRADES", "beta": 3}
    assert module.hparams.attack["steps"] == 4
    assert module.model[1].bias.tolist() == pytest.approx([-0.1102, -0.0941, 0.1455], abs=1e-4)
    trainer = build_trainer(max_epochs=2)
    trainer.fit(module, build_loader(), build_loader(), ckpt_path=CHECKPOINT, weights_only=True)
    assert trainer.global_step == 6
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.025)


def test_radii_from_two_ranks_resume_in_one_process():
    path = CHECKPOINT.with_name("classifier-radii.ckpt")
    stored = torch.load(path, weights_only=True)["callbacks"]["_OwnTraining"]["method"]["radius_shares"]
    assert stored[:3].tolist() == pytest.approx([0.7290, 1.0950, 1.0712], abs=1e-4)
    module = AdversarialClassifier.load_from_checkpoint(path, model=build_network(), weights_only=True)
    assert module.model[1].bias.tolist() == pytest.approx([-0.1035, -0.0579, 0.1026], abs=1e-4)
    trainer = build_trainer(max_epochs=4)
    trainer.fit(module, build_loader(*generate_images(23)), ckpt_path=path, weights_only=True)
    assert trainer.global_step == 12
    assert_radii_advanced_one_epoch(trainer, stored)


def test_release_0_3_checkpoint_loads_and_resumes():
    path = CHECKPOINT.with_name("classifier-0.3.ckpt")
    stored = torch.load(path, weights_only=True)
    module = AdversarialClassifier.load_from_checkpoint(path, model=build_network(), weights_only=True)
    assert module.model[1].bias.tolist() == pytest.approx([-0.0860, -0.1812, 0.2084], abs=1e-4)
    assert (module.hparams.method["name"], module.hparams.method["method"]["name"]) == ("AWP", "InstanceAdaptive")
    assert {name: module.hparams[name] for name in stored["hyper_parameters"]} == stored["hyper_parameters"]
    trainer = build_trainer(max_epochs=stored["epoch"] + 1)
    trainer.fit(module, build_loader(), ckpt_path=path, weights_only=True)
    assert trainer.global_step == stored["global_step"] + 3
    state_keys = {callback.state_key for callback in trainer.callbacks}
    assert {"_OwnTraining", "RobustEvaluation{'name': None}"} <= state_keys
    assert_radii_advanced_one_epoch(trainer, stored["callbacks"]["_OwnTraining"]["method"]["radius_shares"])


@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.5, 0.99])
def test_truncated_checkpoint_raises_with_cause(kept_fraction):
    content = CHECKPOINT.read_bytes()
    Path("cut.ckpt").write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(ValueError, match=r"cut\.ckpt is truncated"):
        AdversarialClassifier.load_from_checkpoint("cut.ckpt", model=build_network())
