from pathlib import Path

import pytest
import torch
import wandb
from lightning.pytorch import Callback
from lightning.pytorch.loggers import WandbLogger
from torch.utils.data import DataLoader, Subset

from lightning_adv import PGD, Linf
from lightning_adv.callbacks import AdversarialTraining, PoisonAudit
from lightning_adv.methods import InstanceAdaptive
from lightning_adv.poisoning import audit, features
from lightning_adv.utils.io import read_json
from tests.helpers import PlainModule, assert_same_weights, build_trainer
from tests.poisoning.backdoor import (
    FRACTION,
    TARGET,
    build_network,
    compute_recall,
    generate_clean_data,
    get_poisoned_data,
)
from tests.wandb_files import read_run


def fit_with_callback(callback, module=None, **options):
    module = module or PlainModule(build_network())
    build_trainer(callback, **{"max_epochs": 2} | options).fit(
        module, DataLoader(get_poisoned_data(), 50, shuffle=True)
    )
    return module


@pytest.mark.filterwarnings("ignore:codecs.open:DeprecationWarning")
@pytest.mark.parametrize(("options", "row_count"), [({}, 16), ({"log_examples": 3}, 3)])
def test_result_is_written_to_url_and_wandb_with_images_only_on_request(options, row_count, tmp_path):
    url = f"memory://{tmp_path.name}/audit.json"
    callback = PoisonAudit(FRACTION, path=url, **options)
    module = fit_with_callback(callback, logger=WandbLogger(save_dir=tmp_path, offline=True))
    wandb.finish()
    result = callback.result
    run = read_run(tmp_path)
    assert compute_recall(result) == 1
    torch.testing.assert_close(result.scores, audit(module, get_poisoned_data(), FRACTION).scores, atol=1e-2, rtol=1e-3)
    assert read_json(url)["suspects"] == result.suspects.tolist()
    assert read_json(url)["label_suspects"] == result.label_suspects.tolist()
    assert run.summary["audit/poisoned_classes"] == [TARGET]
    (table,) = run.files.rglob("suspects*.table.json")
    rows = read_json(table)["data"]
    assert [row[1] for row in rows] == result.suspects[:row_count].tolist()
    assert [row[0] is not None for row in rows] == [bool(options)] * row_count


def test_json_file_has_all_keys_of_release_0_3():
    stored = read_json(Path(__file__).parents[1] / "stored/audit-0.3.json")
    fit_with_callback(PoisonAudit(FRACTION, path="output/audit.json"), max_epochs=1)
    written = read_json("output/audit.json")
    assert {key: type(written[key]) for key in stored} == {key: type(value) for key, value in stored.items()}
    assert written["classes"][0].keys() == stored["classes"][0].keys()


def test_audit_runs_beside_method_that_needs_indices():
    callback = PoisonAudit(FRACTION)
    training = AdversarialTraining(Linf(0.01, bounds=None), PGD(steps=1), InstanceAdaptive())
    module = PlainModule(build_network())
    build_trainer(training, callback).fit(module, DataLoader(get_poisoned_data(), 100, shuffle=True))
    torch.testing.assert_close(
        callback.result.scores, audit(module, get_poisoned_data(), FRACTION).scores, atol=1e-2, rtol=1e-3
    )


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_batches_pass_through_transfer_hooks_and_precision_plugin(precision):
    class Hooked(PlainModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0].flatten(1), batch[1]

        def forward(self, x):
            assert x.ndim == 2
            return self.net(x.view(-1, 1, 8, 8))

    fit_with_callback(callback := PoisonAudit(FRACTION), Hooked(build_network()), precision=precision)
    assert compute_recall(callback.result) == 1


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_ddp_ranks_read_disjoint_shards_and_get_whole_result(monkeypatch):
    class RecordingDataset(Subset):
        def __getitems__(self, indices):
            read_indices.extend(indices)
            return super().__getitems__(indices)

    class SavingAudit(PoisonAudit):
        def on_train_end(self, trainer, pl_module):
            read_indices.clear()
            super().on_train_end(trainer, pl_module)
            torch.save((read_indices, self.result.scores, self.result.keep), f"{trainer.global_rank}.pt")

    read_indices = []
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr(features, "_ROWS_PER_GATHER", 500)
    dataset = RecordingDataset(get_poisoned_data(), range(1199))
    module = fit_with_callback(SavingAudit(FRACTION, dataset=dataset), devices=2, strategy="ddp_fork")
    expected = audit(module, dataset, FRACTION)
    for rank, shard in enumerate([range(600), range(600, 1199)]):
        indices, scores, keep = torch.load(f"{rank}.pt")
        assert indices == list(shard)
        torch.testing.assert_close(scores, expected.scores, atol=1e-2, rtol=1e-3)
        assert keep.equal(expected.keep)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "fc"}, r"Its layers are: net, net\.0"),
        ({"path": "."}, "is a directory"),
        ({"label_key": "class"}, "label_key="),
        ({"dataset": generate_clean_data(10)}, "Too few rows"),
        ({"dataset": (torch.rand(50, 1, 8, 8), torch.ones(50, 4))}, "multilabel"),
    ],
)
def test_invalid_settings_are_rejected_before_training(options, message):
    module = PlainModule(build_network())
    with pytest.raises((ValueError, OSError), match=message):
        fit_with_callback(PoisonAudit(**options), module)
    assert module.global_step == 0


def test_training_is_unaffected():
    assert_same_weights(
        fit_with_callback(PoisonAudit(FRACTION), max_epochs=1), fit_with_callback(Callback(), max_epochs=1), atol=0
    )
