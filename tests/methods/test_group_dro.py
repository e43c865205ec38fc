import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

from lightning_adv import PGD, Linf
from lightning_adv.callbacks import AdversarialTraining, RobustEvaluation
from lightning_adv.methods import TRADES, GroupDRO, Madry, Method
from lightning_adv.metrics import WorstGroupAccuracy
from tests.helpers import (
    PlainModule,
    assert_same_weights,
    build_loader,
    build_trainer,
    generate_images,
    run_reference_pgd,
)

CLEAN = Madry(clean_fraction=1)


class GroupedModule(PlainModule):
    def __init__(self, features=72, classes=3):
        torch.manual_seed(1)
        super().__init__(nn.Sequential(nn.Flatten(), nn.Linear(features, classes)))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch[:2], batch_idx)


class ReferenceGroupDRO(GroupedModule):
    q = torch.ones(3) / 3

    def training_step(self, batch, batch_idx):
        x, y, groups = batch
        x = run_reference_pgd(lambda point: F.cross_entropy(self(point), y), x, 0.05, steps=2)
        losses = torch.stack([F.cross_entropy(self(x[groups == g]), y[groups == g]) for g in range(3)])
        self.q = F.normalize(self.q * (0.5 * losses.detach()).exp(), p=1, dim=0)
        return self.q @ losses


def build_group_loader():
    return build_loader(*generate_images(), torch.tensor([0, 1, 0, 1, 0, 0, 0, 2] * 3))


def create_callback():
    return AdversarialTraining(Linf(0.05), PGD(steps=2, random_start=False), GroupDRO(3, 0.5), precision="full")


@pytest.fixture
def reference():
    build_trainer(max_epochs=2).fit(module := ReferenceGroupDRO(), build_group_loader())
    return module


def test_group_dro_matches_reference_implementation_across_resume(reference):
    first = build_trainer(create_callback())
    first.fit(GroupedModule(), build_group_loader())
    first.save_checkpoint("half.ckpt")
    build_trainer(callback := create_callback(), max_epochs=2).fit(
        module := GroupedModule(), build_group_loader(), ckpt_path="half.ckpt"
    )
    assert_same_weights(module, reference, atol=1e-5)
    assert callback.state_dict()["method"]["group_weights"] == pytest.approx(reference.q.tolist(), abs=1e-5)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_two_ranks_with_different_groups_match_one_process(reference, monkeypatch):
    class Sharded(GroupedModule):
        def train_dataloader(self):
            rows = build_group_loader().dataset
            return DataLoader(rows, 4, sampler=DistributedSampler(rows, shuffle=False))

    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    build_trainer(create_callback(), max_epochs=2, devices=2, strategy="ddp_fork").fit(module := Sharded())
    assert_same_weights(module, reference, atol=1e-5)


def test_group_dro_improves_worst_group_under_spurious_feature():
    y = torch.randint(2, (2000,))
    minority = torch.rand(2000) < 0.05
    x = torch.stack([2 * y - 1 + torch.randn(2000), (2 * y - 1) * (1 - 2 * minority) + 0.1 * torch.randn(2000)], 1)
    worst = []
    for method in (CLEAN, GroupDRO(2, step_size=0.2, method=CLEAN)):
        callback = AdversarialTraining(Linf(0, bounds=None), method=method)
        build_trainer(callback, max_epochs=5).fit(
            module := GroupedModule(2, 2), build_loader(x, y, minority, batch_size=200)
        )
        worst.append(WorstGroupAccuracy(2)(module(x), y, minority))
    assert worst[0] < 0.4
    assert worst[1] > 0.7


def test_absent_group_keeps_last_loss():
    module = GroupedModule()
    x, y = generate_images(8)
    module.lr = 0
    callback = AdversarialTraining(Linf(0), method=GroupDRO(2, 1.0, CLEAN))
    build_trainer(callback).fit(module, build_loader(x, y, torch.tensor([1, 1, 0, 0, 0, 0, 0, 0]), batch_size=4))
    rare, first, second = (F.cross_entropy(module(x[a:b]), y[a:b]) for a, b in ((0, 2), (2, 4), (4, 8)))
    expected = torch.stack([first + second, 2 * rare]).softmax(0)
    assert callback.state_dict()["method"]["group_weights"] == pytest.approx(expected.tolist(), abs=1e-5)


def test_config_round_trip():
    method = GroupDRO(4, method=CLEAN, group_key="site")
    assert Method.from_config(method.to_config()) == method


def test_invalid_method_or_groups_are_rejected():
    with pytest.raises(ValueError, match="loss of its own"):
        GroupDRO(2, method=TRADES())
    for rows, message in ((build_loader(), "group_key="), (build_group_loader(), "from 0 to 1, not 2")):
        with pytest.raises(ValueError, match=message):
            build_trainer(AdversarialTraining(Linf(0.1), method=GroupDRO(2))).fit(GroupedModule(), rows)


def test_worst_group_accuracy_pools_batches_and_skips_empty_groups():
    clean, adversarial = torch.randn(2, 90, 2)
    y = torch.randint(2, (90,))
    groups = torch.randint(3, (90,))
    metric = WorstGroupAccuracy(num_groups=5)
    for rows in torch.arange(90).split(40):
        metric.update(clean[rows], y[rows], groups[rows], adversarial[rows])
    correct = (clean.argmax(1) == y) & (adversarial.argmax(1) == y)
    assert metric.compute() == min(correct[groups == g].float().mean() for g in range(3))


def test_named_loaders_log_clean_and_robust_accuracy_per_shift():
    module = GroupedModule()
    x = generate_images(40)[0]
    y = module(x).argmax(1)
    inputs = {"source": x, "inverted": 1 - x}
    trainer = build_trainer(RobustEvaluation(Linf(0.01), PGD(steps=2)))
    trainer.test(module, {name: build_loader(shifted, y) for name, shifted in inputs.items()}, verbose=False)
    for name, shifted in inputs.items():
        assert trainer.callback_metrics[f"test/clean_acc/{name}"] == (module(shifted).argmax(1) == y).float().mean()
        assert trainer.callback_metrics[f"test/robust_acc/{name}"] < trainer.callback_metrics[f"test/clean_acc/{name}"]
