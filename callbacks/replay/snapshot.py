"""Saving and restoring the Python state and the random generators that a step can change."""

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import IOBase
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from lightning_adv.utils.torch_compat import get_local_buffers

_MAX_DEPTH = 4
_MAX_VISITED_ITEMS = 64
_MAX_COPIED_ITEMS = 10_000
_MAX_TENSOR_SIZE = 2**20
_ATOMIC_TYPES = frozenset({type(None), bool, int, float, str, FunctionType, torch.device, torch.dtype, nn.Parameter})
_GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_FRAMEWORK_PACKAGES = frozenset({"torch", "lightning", "pytorch_lightning", "wandb", *sys.stdlib_module_names}) - {
    "__main__"
}
_MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_trainer"}


class RandomState:
    """The states of the global generators of torch, NumPy and Python, and of further `generators`."""

    def __init__(self, device: torch.device, generators: Iterable[Any] = ()) -> None:
        accessors: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
            (torch.get_rng_state, torch.set_rng_state),
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
            *map(_get_accessors, generators),
        ]
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            accessors.append((partial(backend.get_rng_state, device), partial(backend.set_rng_state, device=device)))
        self._accessors = accessors
        self._states = [get_state() for get_state, _ in accessors]

    def restore(self) -> None:
        """Set every generator to its saved state."""
        for (_, set_state), state in zip(self._accessors, self._states, strict=True):
            set_state(state)

    def compute_fingerprint(self) -> list[Any]:
        """Return a value that changes whenever one of the generators draws a number."""
        return [_to_comparable(get_state()) for get_state, _ in self._accessors]


class _RewindableIterator:
    """Stands in for an iterator that a step advances, so that a repeated step receives the same items."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self.pending: deque[tuple[Any, list[Any], RandomState]] = deque()
        """Each item to repeat, with the random fingerprint before it was drawn and the random state after."""
        self.consumed: list[tuple[Any, list[Any], RandomState]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("source"), name)

    def __bool__(self) -> bool:
        return bool(self.source)

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        fingerprint = RandomState(torch.device("cpu")).compute_fingerprint()
        if self.pending:
            item, expected_fingerprint, state = self.pending.popleft()
            if fingerprint == expected_fingerprint:
                state.restore()  # As if the source had drawn its random numbers again.
        else:
            item = next(self.source)
        self.consumed.append((item, fingerprint, RandomState(torch.device("cpu"))))
        return item


class Snapshot:
    """The global random state, and the state that is reachable from `modules` and `roots`.

    That covers attributes, containers, random generators, iterators, schedulers and optimizer settings. Of tensors,
    only small buffers and attributes of modules are copied: `Recorder` undoes writes to the others. Either `restore`
    or `release` has to be called.
    """

    def __init__(self, modules: Sequence[nn.Module], roots: Iterable[Any], device: torch.device) -> None:
        self._generators: list[Any] = []
        self._visited = set(map(id, modules))
        self._containers: list[tuple[Any, Any]] = []
        self._long_lists: list[tuple[list[Any], int]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._iterators: list[tuple[Any, Any, _RewindableIterator]] = []
        for module in modules:
            self._visit_module(module)
        for root in roots:
            self._visit(root, 1)
        self.random_state = RandomState(device, self._generators)

    def restore(self) -> None:
        """Undo all changes since the snapshot was taken."""
        self.random_state.restore()
        for container, saved in self._containers:
            _restore_container(container, saved)
        for container, length in self._long_lists:
            del container[length:]
        for tensor, saved in self._tensors:
            if tensor.shape == saved.shape:
                tensor.data.copy_(saved)
        for container, key, iterator in self._iterators:
            iterator.pending.extendleft(reversed(iterator.consumed))
            iterator.consumed.clear()
            container[key] = iterator
        self.release()

    def release(self) -> None:
        """Keep all changes, and put the original iterators back unless they have items to repeat."""
        for container, key, iterator in self._iterators:
            iterator.consumed.clear()
            with suppress(LookupError):
                if container[key] is iterator and not iterator.pending:
                    container[key] = iterator.source

    def _visit_module(self, module: nn.Module) -> None:
        if isinstance(module, LazyModuleMixin):  # Its initialization has to last.
            return
        attributes = vars(module)
        self._containers.append((attributes, attributes.copy()))
        for name in attributes.keys() - _MODULE_INTERNALS:
            self._visit_item(attributes, name, 0)
        if buffers := get_local_buffers(module):
            self._visit_container(buffers, -1)

    def _visit_item(self, container: Any, key: Any, depth: int) -> None:
        value = container[key]
        if type(value) in _ATOMIC_TYPES:
            return
        if hasattr(type(value), "__next__") and not isinstance(value, IOBase):
            container[key] = value if isinstance(value, _RewindableIterator) else _RewindableIterator(value)
            container[key].consumed.clear()  # Those of a step that ran without a snapshot are final.
            self._iterators.append((container, key, container[key]))
        else:
            self._visit(value, depth)

    def _visit(self, value: Any, depth: int) -> None:
        if type(value) in _ATOMIC_TYPES or depth > _MAX_DEPTH or id(value) in self._visited:
            return
        self._visited.add(id(value))
        if isinstance(value, Tensor):
            is_copied = depth == 0 and type(value) is Tensor and value.layout == torch.strided
            if is_copied and value.numel() <= _MAX_TENSOR_SIZE and value.is_contiguous() and not value.is_inference():
                self._tensors.append((value, value.detach().clone()))
        elif isinstance(value, dict | list | set | deque | tuple):
            self._visit_container(value, depth)
        elif isinstance(value, nn.Module):  # One that is not a submodule, such as a metric in a plain dict.
            for module in value.modules():
                self._visit_module(module)
        elif isinstance(value, Optimizer):
            self._containers += [(group, dict(group)) for group in value.param_groups]
        elif isinstance(value, _GENERATOR_TYPES):
            self._generators.append(value)
        elif isinstance(value, CellType):
            with suppress(ValueError):  # The variable is not assigned yet.
                self._containers.append((value, value.cell_contents))
                self._visit_item(_CellView(value), None, depth)
        elif isinstance(value, LRScheduler) or _is_user_state(value):
            self._visit_container(vars(value), depth)

    def _visit_container(self, container: Any, depth: int) -> None:
        if len(container) > _MAX_COPIED_ITEMS:
            if isinstance(container, list):
                self._long_lists.append((container, len(container)))
            return
        if not isinstance(container, tuple):
            self._containers.append((container, dict(container) if isinstance(container, dict) else list(container)))
        if len(container) > _MAX_VISITED_ITEMS:
            return
        if isinstance(container, dict | list):
            for key in list(container) if isinstance(container, dict) else range(len(container)):
                self._visit_item(container, key, depth + 1)
        else:
            for item in container:
                self._visit(item, depth + 1)


class _CellView:
    """A closure cell as a container with one item."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def __getitem__(self, key: None) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, key: None, value: Any) -> None:
        self._cell.cell_contents = value


def find_captured_variables(module: nn.Module) -> list[Any]:
    """Return the class attributes, closure cells and global containers that the methods of `module` refer to."""
    variables: list[Any] = []
    for cls in type(module).__mro__:
        if _get_package(cls) in _FRAMEWORK_PACKAGES | {"lightning_adv"}:
            continue
        for name, attribute in vars(cls).items():
            if isinstance(attribute, FunctionType):
                variables += attribute.__closure__ or ()
                variables += [attribute.__globals__.get(variable) for variable in attribute.__code__.co_names]
            elif not name.startswith("__"):
                variables.append(attribute)
    return variables


def _restore_container(container: Any, saved: Any) -> None:
    if isinstance(container, CellType):
        container.cell_contents = saved
    elif isinstance(container, dict):
        # Key by key, so that another thread never sees an unchanged entry missing.
        for key in container.keys() - saved.keys():
            del container[key]
        for key, value in saved.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif len(container) != len(saved) or any(map(operator.is_not, container, saved, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _is_user_state(value: Any) -> bool:
    """Return whether `value` is a plain object such as a meter or a MixUp helper, whose attributes can be restored."""
    if isinstance(value, type | DataLoader | Dataset):
        return False
    is_plain = isinstance(value, SimpleNamespace) or _get_package(type(value)) not in _FRAMEWORK_PACKAGES
    return is_plain and hasattr(value, "__dict__")


def _get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _get_accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.Generator):
        return partial(getattr, generator.bit_generator, "state"), partial(setattr, generator.bit_generator, "state")
    return generator.get_state, generator.set_state


def _to_comparable(state: Any) -> Any:
    if isinstance(state, Tensor | np.ndarray):
        return np.asarray(state).tobytes()
    if isinstance(state, dict):
        return [_to_comparable(value) for value in state.values()]
    if isinstance(state, tuple) and isinstance(state[0], str):  # NumPy's legacy format contains an array.
        return [_to_comparable(value) for value in state]
    return state
