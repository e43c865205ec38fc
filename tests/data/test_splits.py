import hashlib
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

from lightning_adv import PGD, AdversarialClassifier, Linf
from lightning_adv.callbacks import AdversarialTraining
from lightning_adv.data import ImageData
from tests.data.images import build_data, collect_batches, save_image
from tests.helpers import PlainModule, build_trainer

CHECKPOINT_0_3 = Path(__file__).parents[1] / "stored/folder-split-0.3.ckpt"
# The (gray value, label) pairs that release 0.3.0 held out when it wrote that checkpoint.
VAL_0_3 = {(16, 0), (34, 0), (7, 1), (35, 1)}
TEST_0_3 = {(30, 0), (40, 0), (11, 1), (36, 0)}
LAYOUT = [("cat", "png"), ("dog", "bmp"), ("dog", "gif"), ("bat", "gif"), ("cat/old", "png"), ("dog", "png")]


def write_images(indices, layout=LAYOUT):
    """Write images whose gray value is their index."""
    for index in indices:
        directory, extension = layout[index % len(layout)]
        save_image(f"images/{directory}/{index}.{extension}", Image.new("L", (2, 2), index))


def read_examples(loader):
    return {(round(255 * x.max().item()), y) for x, y in loader.dataset}


def read_splits(data):
    return [
        read_examples(loader) for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    ]


def build_directory_data(root="images", **options):
    return ImageData("folder", root, image_size=2, **options)


def build_network(class_count=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(12, class_count))


def build_classifier(class_count=3):
    return AdversarialClassifier(build_network(class_count), Linf(0.01), PGD(steps=1), eval_attack=PGD(steps=1))


def fit_and_save(module, *args, callbacks=(), **options):
    trainer = build_trainer(*callbacks, limit_val_batches=0, max_epochs=2)
    trainer.fit(module, *args, **options)
    trainer.save_checkpoint("model.ckpt", weights_only=False)


def read_tested_examples(module, data, callbacks=(), **options):
    trainer = build_trainer(*callbacks)
    trainer.test(module, datamodule=data, verbose=False, **options)
    return read_examples(trainer.test_dataloaders)


def test_digits_split_is_disjoint_and_unchanged_since_0_3():
    data = build_data("digits")
    splits = [
        collect_batches(each) for each in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    ]
    assert [len(x) for x, _ in splits] == [1437, 180, 180]
    assert len(torch.cat([x for x, _ in splits]).unique(dim=0)) == 1797
    assert splits[1][1][:10].tolist() == [3, 1, 3, 0, 1, 4, 4, 9, 4, 0]
    assert splits[2][1][:10].tolist() == [6, 5, 5, 7, 9, 9, 8, 4, 6, 8]


def test_split_is_fixed_function_of_relative_path():
    write_images(range(100), [("cat", "png")])
    positions = [int(hashlib.sha256(f"cat/{index}.png".encode()).hexdigest()[-14:], 16) / 2**56 for index in range(100)]
    _, val, test = read_splits(build_directory_data())
    assert test == {(index, 0) for index, position in enumerate(positions) if position < 0.1}
    assert val == {(index, 0) for index, position in enumerate(positions) if position >= 0.9}


def test_adding_images_and_moving_root_moves_no_image():
    write_images(range(60))
    before = read_splits(build_directory_data())
    write_images(range(60, 120))
    shutil.move("images", "moved/train")
    after = read_splits(build_directory_data("moved"))
    assert all(old < new for old, new in zip(before, after, strict=True))
    assert sum(map(len, after)) == 120


@pytest.mark.parametrize("route", ["ckpt_path", "load_from_checkpoint"])
def test_checkpoint_restores_held_out_fraction(route):
    write_images(range(60))
    data = build_directory_data()
    fit_and_save(build_classifier(), datamodule=data)
    module = AdversarialClassifier.load_from_checkpoint("model.ckpt", model=build_network(), weights_only=True)
    options = {"ckpt_path": "model.ckpt"} if route == "ckpt_path" else {}
    with pytest.warns(UserWarning, match="held_out=0.4 is ignored"):
        tested = read_tested_examples(module, build_directory_data(held_out=0.4), **options)
    assert tested == read_examples(data.test_dataloader())


def test_checkpoint_restores_class_indices():
    write_images(range(60))
    state = build_data("folder", "images").state_dict()
    save_image("images/ant/a.png")
    data = build_data("folder", "images")
    data.load_state_dict(state)
    assert data.classes == ["bat", "cat", "dog", "ant"]


def test_removing_test_directory_does_not_test_on_training_images():
    write_images(range(60), [("train/cat", "png"), ("test/cat", "png")])
    state = build_data("folder", "images").state_dict()
    shutil.rmtree("images/test")
    data = build_directory_data()
    data.load_state_dict(state)
    with pytest.warns(UserWarning, match="is ignored"), pytest.raises(ValueError, match="no test images"):
        data.test_dataloader()


@pytest.mark.parametrize("uses_classifier", [True, False])
def test_checkpoint_trained_on_loader_is_not_taken_for_0_3(uses_classifier):
    write_images(range(60))
    data = build_directory_data()
    module = build_classifier() if uses_classifier else PlainModule(build_network())
    callbacks = [] if uses_classifier else [AdversarialTraining(Linf(0.01), PGD(steps=1))]
    fit_and_save(module, data.train_dataloader(), callbacks=callbacks)
    tested = read_tested_examples(module, build_directory_data(), callbacks, ckpt_path="model.ckpt")
    assert tested == read_examples(data.test_dataloader())


@pytest.mark.parametrize("route", ["ckpt_path", "load_from_checkpoint"])
def test_0_3_checkpoint_keeps_split_and_classes(route):
    write_images(range(60))
    data = build_directory_data()
    module = AdversarialClassifier.load_from_checkpoint(
        CHECKPOINT_0_3, model=build_network(2), eval_attack=PGD(steps=1), weights_only=True
    )
    options = {"ckpt_path": CHECKPOINT_0_3} if route == "ckpt_path" else {}
    with pytest.warns(UserWarning, match=r"split of lightning-adv 0\.3|\['bat'\] are excluded"):
        assert read_tested_examples(module, data, **options) == TEST_0_3
    assert read_examples(data.val_dataloader()) == VAL_0_3
    assert data.classes == ["cat", "dog"]


def test_resumed_0_3_run_pins_its_split():
    write_images(range(60))
    with pytest.warns(UserWarning, match=r"split of lightning-adv 0\.3|\['bat'\] are excluded"):
        fit_and_save(build_classifier(2), datamodule=build_directory_data(), ckpt_path=CHECKPOINT_0_3)
    write_images(range(60, 120))
    with pytest.warns(UserWarning, match=r"\['bat'\] are excluded"):
        assert read_tested_examples(build_classifier(2), build_directory_data(), ckpt_path="model.ckpt") == TEST_0_3
