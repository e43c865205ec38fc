"""Readers of corruption benchmarks in the layouts of CIFAR-10-C and ImageNet-C."""

import posixpath
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from fsspec import AbstractFileSystem
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from lightning_adv.utils.image_files import list_images_by_class, list_subdirectories, read_image
from lightning_adv.utils.io import PathLike, resolve_path
from lightning_adv.utils.logging import logger

STANDARD_CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
"""The 15 corruptions that published means cover. The benchmarks ship four more for validation."""

_NPY_SEVERITY_COUNT = 5

CorruptedDatasets = Iterator[tuple[str, int, Dataset[Any]]]
"""Per corruption and severity, a data set of uint8 images of shape (channels, height, width) and their labels."""


def read_corruptions(root: PathLike, names: Sequence[str] | None) -> CorruptedDatasets:
    """Validate the benchmark at `root`, then return its data sets one at a time, restricted to `names` if given."""
    filesystem, directory = resolve_path(root)
    if not filesystem.isdir(directory):
        raise FileNotFoundError(f"The corruption directory {root} does not exist.")
    paths = {posixpath.basename(path): path for path in sorted(filesystem.ls(directory, detail=False))}
    arrays = {name[:-4]: path for name, path in paths.items() if name.endswith(".npy") and not name.startswith(".")}
    if arrays:
        return _read_arrays(filesystem, arrays, names)
    return _read_directories(filesystem, directory, names)


def _select_names(available: Collection[str], names: Sequence[str] | None) -> Sequence[str]:
    if not available:
        raise FileNotFoundError(
            "Found no corruptions. Expected <corruption>.npy files beside labels.npy, "
            "or <corruption>/<severity>/<class>/ directories."
        )
    if names is not None:
        if not names or not set(names) <= set(available):
            raise ValueError(f"corruptions must be a non-empty list of names among {list(available)}, got {names}.")
        return names
    if set(STANDARD_CORRUPTIONS) < set(available):
        extra_names = [name for name in available if name not in STANDARD_CORRUPTIONS]
        logger.info(f"Evaluating the 15 standard corruptions. Pass corruptions= to include {extra_names}.")
        return STANDARD_CORRUPTIONS
    return list(available)


def _read_arrays(filesystem: AbstractFileSystem, paths: dict[str, str], names: Any) -> CorruptedDatasets:
    if "labels" not in paths:
        raise FileNotFoundError(f"labels.npy is missing beside {next(iter(paths.values()))}.")
    labels_path = paths.pop("labels")
    labels = _read_npy(filesystem, labels_path, np.load)
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels) or len(labels) % _NPY_SEVERITY_COUNT:
        raise ValueError(
            f"{labels_path} must hold integer labels for {_NPY_SEVERITY_COUNT} severities of equal length, "
            f"but has shape {labels.shape} and dtype {labels.dtype}."
        )
    names = _select_names(paths, names)
    for name in names:
        shape, _, dtype = _read_npy(filesystem, paths[name], _read_npy_header)
        if len(shape) not in (3, 4) or dtype != np.uint8:
            raise ValueError(
                f"{paths[name]} must hold uint8 images of shape (count, height, width, channels), "
                f"but has shape {shape} and dtype {dtype}."
            )
        if shape[0] != len(labels):
            raise ValueError(f"{paths[name]} has {shape[0]:,} images, but {labels_path} has {len(labels):,} labels.")
    labels_by_severity = torch.from_numpy(labels.astype(np.int64)).chunk(_NPY_SEVERITY_COUNT)
    for name in names:
        images = torch.from_numpy(_read_npy(filesystem, paths[name], np.load))
        images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
        for index, chunk in enumerate(images.chunk(_NPY_SEVERITY_COUNT)):
            yield name, index + 1, TensorDataset(chunk, labels_by_severity[index])


def _read_npy(filesystem: AbstractFileSystem, path: str, read: Callable[[IO[bytes]], Any]) -> Any:
    try:
        with filesystem.open(path, "rb") as file:
            return read(file)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is truncated or not a NumPy array: {error}") from error


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _read_directories(filesystem: AbstractFileSystem, root: str, names: Any) -> CorruptedDatasets:
    directories = _find_severity_directories(filesystem, root, depth=2)
    names = _select_names(directories, names)
    selected = [(name, severity, directory) for name in names for severity, directory in directories[name]]
    # A missing class directory would shift the class indices.
    first_directory = selected[0][2]
    classes = list(list_subdirectories(filesystem, first_directory))
    for _, _, directory in selected:
        if difference := set(classes) ^ set(list_subdirectories(filesystem, directory)):
            raise ValueError(f"{directory} and {first_directory} differ in the classes {sorted(difference)}.")
    labels = {name: index for index, name in enumerate(classes)}
    for name, severity, directory in selected:
        paths_by_class = list_images_by_class(filesystem, directory)
        samples = [(path, labels[class_name]) for class_name, paths in paths_by_class.items() for path in paths]
        yield name, severity, ImageFiles(filesystem, samples)


def _find_severity_directories(filesystem: AbstractFileSystem, root: str, depth: int) -> dict[str, Any]:
    """Return (severity, directory) pairs by corruption, which may be inside a category such as `blur/`."""
    corruptions = {}
    for name, directory in list_subdirectories(filesystem, root).items():
        children = list_subdirectories(filesystem, directory)
        if children and all(child.isdecimal() for child in children):
            corruptions[name] = sorted((int(child), path) for child, path in children.items())
        elif depth > 1:
            corruptions |= _find_severity_directories(filesystem, directory, depth - 1)
    return corruptions


@dataclass(eq=False, repr=False)
class ImageFiles(Dataset[tuple[Tensor, int]]):
    """Decodes (path, label) samples to uint8 images of shape (3, height, width)."""

    filesystem: AbstractFileSystem
    samples: list[tuple[str, int]]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return torch.from_numpy(np.array(read_image(self.filesystem, path))).permute(2, 0, 1), label
