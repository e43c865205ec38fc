"""Reading and atomically writing files at local paths or fsspec URLs."""

import io
import json
import os
import shutil
import tempfile
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]
"""A local path or an fsspec URL such as `s3://bucket/key`. `pathlib.Path` would collapse a URL's `//`."""

_MAX_JSON_DEPTH = 64
_ZIP_SIGNATURE = b"PK\x03\x04"


def resolve_path(path: PathLike) -> tuple[AbstractFileSystem, str]:
    """Return the file system of `path` and the path within it. Glob characters are not expanded."""
    return url_to_fs(os.fspath(path))


def read_bytes(path: PathLike) -> bytes:
    """Return the content of the file at `path`."""
    filesystem, name = resolve_path(path)
    return filesystem.cat_file(name)


def read_json(path: PathLike) -> Any:
    """Parse the JSON file at `path`. Raises a `ValueError` that names the file if it is malformed."""
    depth_message = f"{path} is not a readable JSON file: its values are nested too deeply (limit {_MAX_JSON_DEPTH})."
    try:
        content = json.loads(read_bytes(path))
    except RecursionError:
        raise ValueError(depth_message) from None
    except ValueError as error:
        raise ValueError(f"{path} is not a valid JSON file: {error}") from error
    # The parser accepts depths at which the callers' recursion would fail.
    containers = [content] if isinstance(content, dict | list) else []
    for _ in range(_MAX_JSON_DEPTH):
        children = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in containers)
        containers = [child for child in children if isinstance(child, dict | list)]
    if containers:
        raise ValueError(depth_message)
    return content


def write_text(path: PathLike, text: str) -> None:
    """Write `text` atomically as UTF-8. The undecodable bytes of a file name become escape sequences."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def append_to_stem(path: PathLike, suffix: str) -> str:
    """Return `path` with `suffix` before its extension, such as `s3://bucket/report-l2.json`."""
    stem, extension = os.path.splitext(os.fspath(path))
    return stem + suffix + extension


def check_archive_complete(path: PathLike) -> None:
    """Raise a `ValueError` if the file at `path` is empty or a truncated zip archive. Torch checkpoints are zips."""
    filesystem, name = resolve_path(path)
    with filesystem.open(name, "rb") as file:
        if _ZIP_SIGNATURE.startswith(file.read(len(_ZIP_SIGNATURE))) and not zipfile.is_zipfile(file):
            raise ValueError(
                f"{path} is truncated: its {filesystem.size(name):,} bytes do not end with a zip directory. "
                "Its download, copy or save was probably interrupted."
            )


def check_writable(path: PathLike) -> None:
    """Raise if no file can be written at `path`, so that a run fails before it computes the content."""
    filesystem, name = resolve_path(path)
    if filesystem.isdir(name):
        raise IsADirectoryError(f"{path} is a directory, but a file name is required.")
    if not isinstance(filesystem, LocalFileSystem):
        probe_name = f"{name}.{uuid.uuid4().hex[:8]}.partial"
        with atomic_write(f"{path}{probe_name.removeprefix(name)}"):
            pass
        filesystem.rm_file(probe_name)
    elif not _is_stream(Path(name)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=Path(name).parent).close()


@contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` only if the block succeeds. Devices and pipes are written directly."""
    filesystem, name = resolve_path(path)
    if not isinstance(filesystem, LocalFileSystem):
        # Object stores have no rename, and publish an object only when its upload is complete.
        buffer = io.BytesIO()
        yield buffer
        filesystem.makedirs(name.rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(name, buffer.getvalue())
    elif _is_stream(Path(name)):
        with open(name, "wb") as stream:
            yield stream
    else:
        with _replace_local_file(Path(name).resolve()) as file:
            yield file


@contextmanager
def _replace_local_file(target: Path) -> Iterator[IO[bytes]]:
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()
