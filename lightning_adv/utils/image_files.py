"""Listing and decoding image files at local paths or fsspec URLs."""

import io
import os
import posixpath
import warnings
from collections.abc import Iterator
from functools import cache

import numpy as np
from fsspec import AbstractFileSystem
from PIL import Image, ImageOps

WHITE = (255, 255, 255)

# Pillow only identifies these formats, or passes them to an external interpreter (EPS).
_UNDECODED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_METADATA_EXTENSIONS = {".csv", ".db", ".ini", ".json", ".md", ".txt", ".xml", ".yaml", ".yml"}
_MAX_NAMED_FILES = 10
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def list_subdirectories(filesystem: AbstractFileSystem, directory: str) -> dict[str, str]:
    """Return the paths of the non-hidden subdirectories of `directory` by name, in sorted order."""
    return {posixpath.basename(path): path for path, is_directory in _list(filesystem, directory) if is_directory}


def list_images_by_class(filesystem: AbstractFileSystem, directory: str) -> dict[str, list[str]]:
    """Return the sorted image paths below each subdirectory of `directory` that has any, by subdirectory name.

    Warns with the names of the files that are skipped, except hidden files and text metadata.
    """
    images: dict[str, list[str]] = {}
    skipped = [path for path, is_directory in _list(filesystem, directory) if not is_directory]
    for name, subdirectory in list_subdirectories(filesystem, directory).items():
        for path in _walk(filesystem, subdirectory):
            if _is_image(filesystem, path):
                images.setdefault(name, []).append(path)
            else:
                skipped.append(path)
    if not images:
        raise FileNotFoundError(f"{directory} has no subdirectory with images. Use one subdirectory per class.")
    skipped = [path for path in skipped if get_extension(path) not in _METADATA_EXTENSIONS]
    if skipped:
        warnings.warn(
            f"Skipped {len(skipped):,} files that are outside a class directory or that Pillow cannot decode: "
            f"{', '.join(map(repr, skipped[:_MAX_NAMED_FILES]))}{', ...' if len(skipped) > _MAX_NAMED_FILES else '.'}",
            stacklevel=2,
        )
    return images


def read_image(filesystem: AbstractFileSystem, path: str, background: tuple[int, int, int] = WHITE) -> Image.Image:
    """Return the first frame of an image file as upright 8-bit RGB, with transparent pixels over `background`."""
    try:
        with Image.open(io.BytesIO(filesystem.cat_file(path)), formats=_get_formats()) as file:
            image = ImageOps.exif_transpose(file)
            # convert() clips at 255. Pillow opens some 16-bit PGM and PNG files in its 32-bit mode "I".
            if image.mode.startswith("I;16") or (image.mode == "I" and file.format in ("PPM", "PNG")):
                image = image.point(lambda value: value / 257)
            elif image.mode in ("I", "F"):
                _validate_32_bit_range(np.asarray(image))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
            return image.convert("RGB")
    except _DECODING_ERRORS as error:
        raise OSError(f"Cannot read the image {path}: {error}") from error


def get_extension(path: str) -> str:
    """Return the lowercase extension of `path`, including the dot."""
    return posixpath.splitext(path)[1].lower()


@cache
def _get_formats() -> list[str]:
    Image.init()
    return [name for name in Image.OPEN if name not in _UNDECODED_FORMATS]


def _is_image(filesystem: AbstractFileSystem, path: str) -> bool:
    """Trust a known image extension, so that a corrupt image is an error. Identify other files by their header."""
    extension = get_extension(path)
    if Image.registered_extensions().get(extension) in _get_formats():
        return True
    if extension in _METADATA_EXTENSIONS:
        return False
    try:
        with filesystem.open(path, "rb") as file, Image.open(file, formats=_get_formats()):
            return True
    except _DECODING_ERRORS:
        return False


def _validate_32_bit_range(pixels: np.ndarray) -> None:
    """A 32-bit image does not define its white level, so only values that resemble 8-bit ones are accepted."""
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 255 or (pixels.dtype.kind == "f" and 0 < high <= 1):
        raise OSError(f"its 32-bit values span [{low:g}, {high:g}] and have no fixed range. Save it in 8 or 16 bits.")


def _list(filesystem: AbstractFileSystem, directory: str) -> list[tuple[str, bool]]:
    """Return the sorted non-hidden entries of `directory` as (path, is_directory), following symbolic links."""
    entries = []
    for entry in filesystem.ls(directory, detail=True):
        path = entry["name"].rstrip("/")
        if path == directory or posixpath.basename(path).startswith((".", "__MACOSX")):
            continue
        is_linked_directory = bool(entry.get("islink")) and filesystem.isdir(path)
        if is_linked_directory and (os.path.realpath(directory) + os.sep).startswith(os.path.realpath(path) + os.sep):
            raise ValueError(f"The symbolic link {path} points to one of its own parent directories.")
        entries.append((path, entry["type"] == "directory" or is_linked_directory))
    return sorted(entries)


def _walk(filesystem: AbstractFileSystem, directory: str) -> Iterator[str]:
    for path, is_directory in _list(filesystem, directory):
        if is_directory:
            yield from _walk(filesystem, path)
        else:
            yield path
