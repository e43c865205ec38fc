"""A first pass over the arguments and config files, which finds and imports the user's classes.

jsonargparse must know in advance whether `model` and `data` are given by `class_path`. It also treats a failed import
as a reason to try the next type of a union, which hides the error.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from lightning_adv.utils.io import read_bytes

_CONFIG_EXTENSIONS = (".yaml", ".yml", ".json")

_MAX_DEPTH = 100


def read_settings(arguments: Sequence[str]) -> dict[str, str]:
    """Return the scalar settings of `arguments` and their config files by dotted key. List entries have index keys."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    names = {argument.partition("=")[0] for argument in arguments if argument.startswith("--")} - {"--", "--config"}
    parser.add_argument("-c", "--config", action="append", default=[], nargs="?")
    for name in sorted(names):
        parser.add_argument(name, dest=name[2:], action="append", default=[], nargs="?")
    settings: dict[str, str] = {}
    for key, values in vars(parser.parse_known_args(arguments)[0]).items():
        for value in filter(None, values):
            if key == "config":
                settings |= _flatten(_compose(value, os.path.isfile(value) or "://" in value), "", value)
            elif key in ("model", "data", "trainer") and value.lower().endswith(_CONFIG_EXTENSIONS):
                settings |= _flatten(_compose(value, is_path=True), key, value)
            elif value.startswith(("{", "[")) and "class_path" in value:
                settings |= _flatten(_compose(value, is_path=False), key, value)
            else:
                settings[key] = value
    return settings


def import_class_paths(settings: dict[str, str], shorthand_keys: Sequence[str]) -> None:
    """Import each `class_path` in `settings`, searching the working directory first.

    Args:
        settings: The result of `read_settings`.
        shorthand_keys: The keys whose value is itself a class path, as in `--model package.Class`.
    """
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    for key, value in settings.items():
        is_class_path = key.rpartition(".")[2] == "class_path" or key in shorthand_keys
        # jsonargparse resolves a name without a module among the imported subclasses.
        if is_class_path and "." in value and not value.lower().endswith(_CONFIG_EXTENSIONS):
            try:
                _import_object(value)
            except Exception as error:
                error.add_note(f"Raised while importing {key}={value!r} in the working directory {os.getcwd()}.")
                raise


def has_class_path(settings: dict[str, str], key: str) -> bool:
    """Return whether `settings` name a class for `key`."""
    value = settings.get(key, "")
    return f"{key}.class_path" in settings or (all(map(str.isidentifier, value.split("."))) and value != "null")


def _import_object(path: str) -> None:
    module_name, *names = path.split(".")
    value: Any = importlib.import_module(module_name)
    for name in names:
        if hasattr(value, name):
            value = getattr(value, name)
        elif hasattr(value, "__path__"):
            value = importlib.import_module(f"{value.__name__}.{name}")
        else:
            raise ImportError(f"cannot import name {name!r} from {value!r}")


def _compose(source: str, is_path: bool) -> yaml.Node | None:
    try:
        return yaml.compose(read_bytes(source).decode() if is_path else source, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} must be saved as UTF-8: {error}") from None
    except RecursionError:
        raise ValueError(f"{source} is not a readable config: its values are nested too deeply.") from None


def _flatten(root: yaml.Node | None, prefix: str, source: str) -> Iterator[tuple[str, str]]:
    pending = [(prefix, root, 0)]
    # Aliases can repeat a node exponentially often, or form a cycle.
    visited = set()
    while pending:
        key, node, depth = pending.pop()
        if depth > _MAX_DEPTH:
            raise ValueError(f"{source} is not a readable config: its values are nested too deeply.")
        if isinstance(node, yaml.ScalarNode):
            yield key, node.value
        elif node is not None and node not in visited:
            visited.add(node)
            children = _read_mapping(node, source) if isinstance(node, yaml.MappingNode) else enumerate(node.value)
            pending += [(f"{key}.{name}".lstrip("."), child, depth + 1) for name, child in children]


def _read_mapping(node: yaml.MappingNode, source: str) -> Iterator[tuple[Any, yaml.Node]]:
    """Yield the entries of a mapping. Raises for a repeated key or a decimal comma, which YAML would misread."""
    lines: dict[str, int] = {}
    for key, value in node.value:
        name = str(key.value)
        line = key.start_mark.line + 1
        if name in lines and name != "<<":
            raise ValueError(f"{source} has the key {name!r} twice, in lines {lines[name]} and {line}.")
        if node.flow_style and name[:1].isdecimal() and value.value == "":
            raise ValueError(f"{source} has ',{name}' in line {line}. Write numbers with a point and no comma.")
        lines[name] = line
        yield name, value
