"""Imports of optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Add the command that installs `extra` to a `ModuleNotFoundError` raised in the block."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{error.name} is not installed. Install it with: pip install "lightning-adv[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from error
