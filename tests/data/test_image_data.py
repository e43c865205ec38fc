import pickle
import struct
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.datasets import cifar

from lightning_adv import PGD, Linf, evaluate
from lightning_adv.data import ImageData
from tests.data.images import build_data, collect_batches, save_image


def read_directory(root, **options):
    return collect_batches(build_data("folder", root, **{"held_out": 0, "image_size": 2} | options).train_dataloader())


@pytest.mark.parametrize(("name", "directory"), [("MNIST", "MNIST"), ("fashion_mnist", "FashionMNIST")])
def test_mnist_files_are_read(name, directory):
    raw_directory = Path("data", directory, "raw")
    raw_directory.mkdir(parents=True)
    pixels = torch.randint(256, (10, 28, 28), dtype=torch.uint8)
    for split in ("train", "t10k"):
        header = struct.pack(">4i", 2051, 10, 28, 28)
        (raw_directory / f"{split}-images-idx3-ubyte").write_bytes(header + pixels.numpy().tobytes())
        (raw_directory / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 10) + bytes(range(10)))
    data = build_data(name)
    x, y = collect_batches(data.test_dataloader())
    assert torch.equal(x[:, 0], pixels / 255)
    assert y.tolist() == list(range(10))
    assert [len(loader.dataset) for loader in (data.train_dataloader(), data.val_dataloader())] == [9, 1]


def test_cifar_files_are_read_and_only_training_images_are_augmented(monkeypatch):
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    directory = Path("data/cifar-10-batches-py")
    directory.mkdir(parents=True)
    pixels = torch.randint(1, 256, (4, 3, 32, 32), dtype=torch.uint8)
    content = {"data": pixels.flatten(1).numpy(), "labels": [0, 1, 0, 1], "label_names": ["cat", "dog"]}
    for name in ("batches.meta", "test_batch", *(f"data_batch_{index}" for index in range(1, 6))):
        (directory / name).write_bytes(pickle.dumps(content))
    data = build_data("CIFAR-10", augment=True)
    assert torch.equal(collect_batches(data.test_dataloader())[0], pixels / 255)
    assert collect_batches(data.train_dataloader())[0].min() == 0 < collect_batches(data.val_dataloader())[0].min()


def test_directory_with_mixed_modes_hidden_files_and_metadata():
    for index, (mode, color) in enumerate({"L": 128, "RGBA": (128, 128, 128, 255), "RGB": (128, 128, 128)}.items()):
        save_image(f"pets/Train/cat/{index}.PNG", Image.new(mode, (9 + index, 20), color))
    save_image("pets/Train/dog/nested/scan.png", Image.fromarray(np.full((5, 5), 128 * 257, np.uint16)))
    save_image("pets/Train/.ipynb_checkpoints/old.png")
    save_image("pets/test/dog/a.JPG")
    for name in ("cat/._0.PNG", "cat/Thumbs.db", "notes.txt"):
        Path("pets/Train", name).write_text("not an image")
    data = build_data("folder", "pets", image_size=8, held_out=0)
    x, y = collect_batches(data.train_dataloader())
    assert data.classes == ["cat", "dog"]
    assert sorted(y.tolist()) == [0, 0, 0, 1]
    torch.testing.assert_close(x, torch.full((4, 3, 8, 8), 128 / 255))
    assert collect_batches(data.test_dataloader())[1].tolist() == [1]


def test_pillow_formats_are_read_with_any_extension():
    gray = Image.new("RGB", (8, 8), (128, 128, 128))
    for name in ("a.jfif", "a.gif", "a.avif", "a.jp2", "a.tga", "a.qoi", "a.mpo"):
        save_image(f"images/{name[2:]}/{name}", gray)
    for name in ("no_extension", "download.php"):
        save_image(f"images/other/{name}", gray, format="PNG")
    x, y = read_directory("images")
    assert len(y.unique()) == 8
    torch.testing.assert_close(x, torch.full((9, 3, 2, 2), 128 / 255), atol=0.01, rtol=0)


def test_skipped_files_are_named():
    save_image("images/cat/a.png")
    save_image("images/unlabeled.png")
    save_image("images/cat/drawing.eps")
    Path("images/cat/photo.heic").write_bytes(b"\x00\x00\x00\x18ftypheic" + bytes(64))
    with pytest.warns(UserWarning, match=r"3 files.*unlabeled\.png.*drawing\.eps.*photo\.heic"):
        assert len(read_directory("images")[0]) == 1


@pytest.mark.parametrize(
    ("name", "mode", "color", "options"),
    [
        ("a.png", "RGBA", (0, 0, 0, 0), {}),
        ("a.png", "LA", (0, 0), {}),
        ("a.png", "RGB", (0, 0, 0), {"transparency": (0, 0, 0)}),
        ("a.gif", "P", 0, {"transparency": 0}),
    ],
)
def test_transparent_pixels_show_background(name, mode, color, options):
    save_image(f"images/icon/{name}", Image.new(mode, (4, 4), color), **options)
    assert read_directory("images")[0].unique().tolist() == [1]
    assert read_directory("images", background=(255, 0, 0))[0][0, :, 0, 0].tolist() == [1, 0, 0]


def test_high_bit_depth_is_rescaled():
    for name, value in {"a.pgm": np.uint16(128 * 257), "b.tif": np.uint16(128 * 257), "c.tif": np.float32(128)}.items():
        save_image(f"scans/gray/{name}", Image.fromarray(np.full((5, 5), value)))
    torch.testing.assert_close(read_directory("scans")[0], torch.full((3, 3, 2, 2), 128 / 255))


@pytest.mark.parametrize("value", [np.float32(0.5), np.int32(3000)])
def test_32_bit_image_with_unknown_range_is_rejected(value):
    save_image("scans/gray/c.tif", Image.fromarray(np.full((5, 5), value)))
    with pytest.raises(OSError, match=r"c\.tif.*8 or 16 bits"):
        read_directory("scans")


def test_crop_fraction_removes_border():
    pixels = np.zeros((8, 8), np.uint8)
    pixels[2:6, 2:6] = 255
    save_image("images/square/a.png", Image.fromarray(pixels))
    assert read_directory("images", image_size=4, crop_fraction=0.5)[0].unique().tolist() == [1]


def test_root_may_be_url():
    save_image("images/cat/a.png", Image.new("L", (2, 2), 255))
    fsspec.filesystem("memory").put("images", "/image-data-test", recursive=True)
    assert read_directory("memory://image-data-test")[0].tolist() == torch.ones(1, 3, 2, 2).tolist()


def test_symbolic_links_are_followed_and_cycles_rejected():
    save_image("storage/a.png")
    Path("images").mkdir()
    Path("images/cat").symlink_to("../storage")
    assert len(read_directory("images")[0]) == 1
    Path("storage/cycle").symlink_to(".")
    with pytest.raises(ValueError, match="cycle points to one of its own parent"):
        read_directory("images")


def test_report_names_classes_of_directory():
    for name in ("cat", "dog"):
        save_image(f"pets/{name}/a.png")
    loader = build_data("folder", "pets", image_size=2, held_out=0).train_dataloader()
    report = evaluate(nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), loader, Linf(0.1), PGD(steps=1), progress=False)
    assert [row.name for row in report.per_class] == ["cat", "dog"]


def test_pickled_dataset_holds_each_image_once():
    assert len(pickle.dumps(build_data("digits").test_dataloader().dataset)) < 1.1 * 1797 * 64 * 4


def test_missing_directory_is_named():
    with pytest.raises(FileNotFoundError, match="'pets' does not exist"):
        build_data("folder", "pets")


def test_corrupt_image_is_named():
    save_image("pets/cat/a.png")
    Path("pets/cat/b.png").write_text("truncated")
    with pytest.raises(OSError, match=r"b\.png"):
        read_directory("pets")


def test_class_missing_from_training_split_is_rejected():
    save_image("pets/train/cat/a.png")
    save_image("pets/val/Cat/a.png")
    with pytest.raises(ValueError, match=r"lacks: \['Cat'\]"):
        build_data("folder", "pets")


@pytest.mark.parametrize(
    "options",
    [{"name": "svhn"}, {"held_out": 0.5}, {"crop_fraction": 0}, {"background": (0, 0)}, {"root": "memory://mnist"}],
)
def test_invalid_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ImageData(**{"name": "mnist"} | options)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["Training/cat", "Training/dog", "Testing/dog"], ["cat", "dog"]),
        (["bus", "train"], ["bus", "train"]),
        (["test/cat", "test/dog"], ["cat", "dog"]),
    ],
)
def test_split_directories_are_distinguished_from_classes(directories, expected):
    for directory in directories:
        save_image(f"images/{directory}/1.png")
    assert build_data("folder", "images").classes == expected


def test_directory_beside_training_split_is_reported():
    for directory in ("bus", "train/steam"):
        save_image(f"images/{directory}/1.png")
    with pytest.warns(UserWarning, match=r"\['bus'\] are ignored"):
        build_data("folder", "images")


def test_unrecognized_split_names_are_rejected():
    for directory in ("seg_train/cat", "seg_train/dog", "seg_test/cat", "seg_test/dog"):
        save_image(f"images/{directory}/1.png")
    with pytest.raises(ValueError, match="look like splits"):
        build_data("folder", "images")


def test_worker_process_loads_same_images():
    for name, value in (("dark", 10), ("light", 200)):
        save_image(f"shades/{name}/0.png", Image.new("L", (4, 4), value))
    x, y = read_directory("shades", image_size=4, augment=True, num_workers=1)
    assert (255 * x[y.argsort()].amax((1, 2, 3))).round().tolist() == [10, 200]
