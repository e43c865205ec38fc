"""Temporary replacement of instance attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Maps (id(owner), name) to its active patches, oldest first, each with the `__dict__` entry that it shadows.
_ACTIVE_PATCHES: dict[tuple[int, str], dict[object, dict[str, Any]]] = {}


@contextmanager
def patch_attribute(owner: object, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute of one instance, and restore its previous value (such as a compiled method) on exit.

    Patches of the same attribute may exit in any order, as those of two callbacks do.
    """
    attributes = vars(owner)
    patches = _ACTIVE_PATCHES.setdefault((id(owner), name), {})
    token = object()
    patches[token] = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        newer_tokens = list(patches)[list(patches).index(token) + 1 :]
        shadowed = patches.pop(token)
        if newer_tokens:
            patches[newer_tokens[0]] = shadowed
        else:
            attributes.pop(name, None)
            attributes.update(shadowed)
        if not patches:
            del _ACTIVE_PATCHES[id(owner), name]
