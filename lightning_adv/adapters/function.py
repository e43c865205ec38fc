"""Wraps a plain function as a model."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch import nn

from lightning_adv.utils.module_state import eval_mode
from lightning_adv.utils.torch_compat import MODULE_CALL_CODE, force_eager

# Module discovery ends after this many calls, if all of them called the same modules.
_DISCOVERY_CALL_COUNT = 8


class FunctionModule(nn.Module):
    """A callable as a module. The modules that it calls are put in eval mode until `stack` is closed.

    Those modules are unknown until they are called. A global forward hook would run in every thread, so they are
    discovered with `sys.setprofile`, which is thread-local.
    """

    def __init__(self, function: Callable[..., Any], stack: ExitStack) -> None:
        super().__init__()
        self.owner = getattr(function, "__self__", None)
        self.discovered_modules: set[nn.Module] = set()
        self._stack = stack
        self._routes: list[set[nn.Module]] = []
        self._has_fixed_route = False

        @wraps(function, assigned=(), updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self._has_fixed_route or torch.compiler.is_compiling():
                return function(*args, **kwargs)
            with self._discover_modules():
                return function(*args, **kwargs)

        self.forward = forward

    @contextmanager
    def _discover_modules(self) -> Iterator[None]:
        route: set[nn.Module] = set()

        def on_event(frame: FrameType, event: str, _: Any) -> None:
            if frame.f_code is MODULE_CALL_CODE and event == "call":
                module = frame.f_locals["self"]
                route.add(module)
                if module not in self.discovered_modules:
                    self._stack.enter_context(eval_mode(module))
                    self.discovered_modules.update(module.modules())

        previous_profiler = sys.getprofile()
        with force_eager():
            sys.setprofile(on_event)
            try:
                yield
            finally:
                sys.setprofile(previous_profiler)
        if len(self._routes) < _DISCOVERY_CALL_COUNT:
            self._routes.append(route)
        else:
            self._has_fixed_route = all(other == route for other in self._routes)


@contextmanager
def as_module(model: Any) -> Iterator[nn.Module]:
    """Yield a module unchanged, or a function as a `FunctionModule` that is valid within the block."""
    if isinstance(model, nn.Module):
        yield model
        return
    if not callable(model):
        raise TypeError(f"model must be a torch.nn.Module or a function, not a {type(model).__name__}.")
    with ExitStack() as stack:
        module = FunctionModule(model, stack)
        stack.enter_context(eval_mode(module))
        yield module
