"""The `lightning-adv` command."""

import sys
import traceback
from collections.abc import Sequence
from types import TracebackType

from jsonargparse import set_parsing_settings

from lightning_adv.cli.compare import run_compare
from lightning_adv.cli.evaluate import run_evaluate
from lightning_adv.cli.trainer import run_trainer

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> None:
    """Run `lightning-adv` with `args`, or with the process's arguments."""
    set_parsing_settings(config_read_mode_fsspec_enabled=True)
    if args is None:
        sys.excepthook = _print_error
    arguments = list(sys.argv[1:] if args is None else args)
    match arguments:
        case ["evaluate", *options]:
            run_evaluate(options)
        case ["compare", *options]:
            run_compare(options)
        case _:
            run_trainer(None if args is None else arguments)


def _print_error(cls: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Print only the message of this library's input errors, and the traceback of any other exception."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(trace)]
    if isinstance(error, ValueError | OSError) and modules and modules[-1].startswith("lightning_adv."):
        print(f"lightning-adv: error: {error}", file=sys.stderr)
    else:
        sys.__excepthook__(cls, error, trace)
