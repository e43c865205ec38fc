"""Locates, validates and migrates agent zips."""

import base64
import io
import json
import os
import posixpath
import re
import sys
import warnings
import zlib
from collections.abc import Mapping
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from lightning_adv.utils.io import PathLike, read_bytes, resolve_path

FORMAT_VERSION = 3
"""The version of the `smooth_*` entries in an agent zip."""


class AgentArchive(NamedTuple):
    """An agent zip, its JSON entries before unpickling, and the Python version that wrote it, if recorded."""

    file: IO[bytes]
    entries: dict[str, Any]
    python_version: tuple[int, ...] | None

    def get_implied_settings(self) -> dict[str, Any]:
        """Return the settings that the agent was trained with and that its format did not store yet."""
        version = self.entries.get("smooth_format", FORMAT_VERSION)
        settings: dict[str, Any] = {}
        if version < 2:
            settings |= {"smooth_floor": 0.1, "smooth_ramp": (0.0, 0.0)}
        if version < 3 and "smooth_every" in self.entries:
            settings |= {"worst_case_fraction": 0.0, "smooth_perturb_goal": True}
        return settings

    def complete_custom_objects(self, custom_objects: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `custom_objects` for SB3's `load`. Raise if another Python version's bytecode would run.

        SB3 pickles lambdas, inner functions and the definitions of `__main__` as bytecode, and foreign bytecode
        crashes the interpreter.
        """
        if self.python_version in (None, sys.version_info[:2]):
            return dict(custom_objects)
        # SB3 rebuilds lr_schedule from learning_rate.
        replacements = {"lr_schedule": None, **custom_objects}
        missing = [
            _describe_entry(name, entry)
            for name, entry in self.entries.items()
            if name not in replacements and _contains_bytecode(entry)
        ]
        if missing:
            raise ValueError(
                f"This agent was saved under Python {'.'.join(map(str, self.python_version or ()))}, with bytecode "
                "that only that version can run. Pass these entries with load(path, custom_objects={name: value}): "
                f"{', '.join(missing)}."
            )
        return replacements


def read_archive(path: PathLike | IO[bytes]) -> AgentArchive:
    """Open a zip from a file object, a local path or an fsspec URL. As in SB3, a path may omit `.zip`."""
    if isinstance(path, str | os.PathLike):
        filesystem, name = resolve_path(path)
        file: IO[bytes] = io.BytesIO(read_bytes(path if filesystem.isfile(name) else _append_zip_suffix(path)))
    else:
        file = path
    try:
        with ZipFile(file) as archive:
            # The .pth members are zip files too, so ZipFile can open one of them in a truncated archive.
            if "data" not in archive.namelist() and any(name.endswith("/data.pkl") for name in archive.namelist()):
                raise BadZipFile("it ends inside a torch file, or is one")
            if (member := archive.testzip()) is not None:
                raise BadZipFile(f"the checksum of {member} does not match")
            entries = json.loads(archive.read("data"))
            system_info = archive.read("system_info.txt").decode() if "system_info.txt" in archive.namelist() else ""
    except (BadZipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is truncated, corrupt or not a zip file: {error}") from error
    except RecursionError:
        raise ValueError(f"{path} is not a readable agent zip: the JSON in 'data' is nested too deeply.") from None
    except (KeyError, ValueError) as error:
        raise ValueError(f"{path} is not an SB3 agent zip: its member 'data' is missing or invalid: {error}") from error
    if not isinstance(entries, dict):
        raise ValueError(f"{path} is not an SB3 agent zip: its member 'data' is not a JSON object.")
    match = re.search(r"Python: (\d+)\.(\d+)", system_info)
    return AgentArchive(file, entries, tuple(map(int, match.groups())) if match else None)


def get_save_path(path: PathLike) -> str:
    """Return the path that SB3 would write: with `.zip` if there is no suffix, and beside an existing directory."""
    target = os.fspath(path).rstrip("/")
    if not posixpath.splitext(target)[1]:
        target += ".zip"
    filesystem, name = resolve_path(target)
    if filesystem.isdir(name):
        warnings.warn(f"path={target!r} is a directory. Saving to {target}_2 instead.", stacklevel=3)
        return get_save_path(f"{target}_2")
    return target


def _append_zip_suffix(path: PathLike) -> str:
    return os.fspath(path).rstrip("/").removesuffix(".zip") + ".zip"


def _contains_bytecode(entry: Any) -> bool:
    return isinstance(entry, dict) and b"CodeType" in base64.b64decode(entry.get(":serialized:", ""))


def _describe_entry(name: str, entry: dict[str, Any]) -> str:
    """Include a dict's contents, since SB3 adds keys to `policy_kwargs` that its replacement must have too."""
    contents = {key: value for key, value in entry.items() if not key.startswith(":")}
    return f"{name} (it was {contents})" if entry[":type:"] == str(dict) else name
