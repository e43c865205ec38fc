"""The images of a data set by split, before any are held out."""

import posixpath
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from fsspec import AbstractFileSystem
from torch import Tensor
from torchvision import datasets

from lightning_adv.utils.image_files import list_images_by_class, list_subdirectories
from lightning_adv.utils.imports import require_extra
from lightning_adv.utils.io import resolve_path

DOWNLOADABLE = {"mnist": datasets.MNIST, "fashionmnist": datasets.FashionMNIST, "cifar10": datasets.CIFAR10}

_SPLIT_BY_DIRECTORY_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class FileSample(NamedTuple):
    """An image file. `relative_path` starts at its class directory."""

    class_name: str
    filesystem: AbstractFileSystem
    directory: str
    relative_path: str

    @property
    def path(self) -> str:
        """The file's path within `filesystem`."""
        return posixpath.join(self.directory, self.relative_path)


class TensorSample(NamedTuple):
    """Row `row` of `images`. A view of the row would be pickled with a copy of the whole tensor."""

    class_name: str
    images: Tensor
    row: int


Sample = FileSample | TensorSample


@dataclass(frozen=True)
class ImageSource:
    """The class names in index order, and the samples of each split that the data set defines."""

    classes: list[str]
    splits: dict[str, Sequence[Sample]]


def load_digits() -> ImageSource:
    """Return scikit-learn's 8 x 8 digits, which have a training split only."""
    with require_extra("examples"):
        from sklearn.datasets import load_digits as load_sklearn_digits

    digits = load_sklearn_digits()
    classes = [str(name) for name in digits.target_names]
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    return ImageSource(classes, {"train": _build_samples(images, digits.target, classes)})


def load_downloaded(name: str, root: str) -> ImageSource:
    """Return the training and test splits of a torchvision data set that was downloaded to `root`."""
    splits = {}
    for split in ("train", "test"):
        dataset = DOWNLOADABLE[name](root, train=split == "train")
        images = torch.as_tensor(dataset.data)
        images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2).contiguous()
        splits[split] = _build_samples(images, dataset.targets, dataset.classes)
    return ImageSource(list(dataset.classes), splits)


def load_directory(root: str) -> ImageSource:
    """Return the images of `root/<class>/`, which are a training split, or of `root/<split>/<class>/`."""
    filesystem, root_path = resolve_path(root)
    if not filesystem.isdir(root_path):
        raise FileNotFoundError(f"The image directory root={root!r} does not exist.")
    directories = _find_split_directories(filesystem, root_path)
    paths = {split: list_images_by_class(filesystem, directory) for split, directory in directories.items()}
    # One split defines the class indices, so that a class that is missing from another split does not shift them.
    reference = next(split for split in ("train", "val", "test") if split in paths)
    classes = list(paths[reference])
    if directories[reference] == root_path:
        _reject_unrecognized_splits(root, paths[reference])
    splits: dict[str, Sequence[Sample]] = {}
    for split, directory in directories.items():
        if unknown := [name for name in paths[split] if name not in paths[reference]]:
            raise ValueError(f"{directory} has classes that {directories[reference]} lacks: {unknown}.")
        splits[split] = [
            FileSample(name, filesystem, directory, path.removeprefix(directory).lstrip("/"))
            for name, class_paths in paths[split].items()
            for path in class_paths
        ]
    return ImageSource(classes, splits)


def _build_samples(images: Tensor, labels: Any, classes: list[str]) -> Sequence[Sample]:
    return [TensorSample(classes[label], images, row) for row, label in enumerate(torch.as_tensor(labels).tolist())]


def _find_split_directories(filesystem: AbstractFileSystem, root: str) -> dict[str, str]:
    subdirectories = list_subdirectories(filesystem, root)
    # A directory named "train" without subdirectories is a class.
    directories = {
        _SPLIT_BY_DIRECTORY_NAME[name.lower()]: path
        for name, path in subdirectories.items()
        if name.lower() in _SPLIT_BY_DIRECTORY_NAME and list_subdirectories(filesystem, path)
    }
    unused = [name for name, path in subdirectories.items() if path not in directories.values()]
    if not directories or (unused and "train" not in directories):
        return {"train": root}
    if unused:
        warnings.warn(
            f"{directories['train']} has subdirectories, so it is the training split, and {unused} are ignored. "
            "A split is named train, val or test and has one subdirectory per class. If these are classes, move all "
            "of them into a directory named train.",
            stacklevel=2,
        )
    return directories


def _reject_unrecognized_splits(root: str, paths_by_class: dict[str, list[str]]) -> None:
    parents = [{posixpath.basename(posixpath.dirname(path)) for path in paths} for paths in paths_by_class.values()]
    if len(parents) > 1 and len(set.intersection(*parents)) > 1:
        raise ValueError(
            f"The directories {list(paths_by_class)} in {root} have the same subdirectories, so they look like splits "
            "and not classes. Name the splits train, val and test, or move the classes into a directory named train."
        )
