"""Private random generators, so that neither an attack nor a random model changes the global random state."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_adv.utils.torch_compat import ThreadLocalDispatchMode, force_eager, get_argument_names

type _GeneratorFactory = Callable[[torch.device], torch.Generator]

_model_generators: ContextVar[_GeneratorFactory | None] = ContextVar("model_generators", default=None)


def create_keyed_generator(device: torch.device | str, *key: object) -> torch.Generator:
    """Return a generator that depends only on `key`, so that a resumed run needs no stored random state."""
    # The key is hashed, because the CPU generator ignores all but the lowest 32 bits of its seed.
    digest = hashlib.blake2b(repr(key).encode(), digest_size=7).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest, "little"))


def create_default_generator(x: Tensor) -> torch.Generator:
    """Return a generator that depends on `torch.manual_seed` and on the batch `x`."""
    return create_keyed_generator(x.device, _hash_global_state(), x.sum(dtype=torch.float32).item())


@contextmanager
def model_rng_scope() -> Iterator[None]:
    """Provide the generators of `use_model_rng` in this thread. A nested scope continues the enclosing one."""
    with _model_generators.set(_model_generators.get() or _create_generator_factory()):  # type: ignore[attr-defined]
        yield


def seed_model_rng(*key: object) -> None:
    """Seed the generators of the innermost `model_rng_scope` from `key`, on `device` and on any other device."""
    _model_generators.set(cache(lambda target: create_keyed_generator(target, "model", *key)))


@contextmanager
def use_model_rng() -> Iterator[PrivateGeneratorMode | None]:
    """Make this thread's random operators draw from the current `model_rng_scope`. Outside one, do nothing."""
    get_generator = _model_generators.get()
    if get_generator is None:
        yield None
        return
    with force_eager(), PrivateGeneratorMode(get_generator) as mode:
        yield mode


@contextmanager
def private_rng(*key: object) -> Iterator[None]:
    """Make this thread's random operators draw from generators that depend only on `key`."""
    with model_rng_scope():
        seed_model_rng(*key)
        with use_model_rng():
            yield


class PrivateGeneratorMode(ThreadLocalDispatchMode):
    """Passes a private generator to each operator that would draw from a global one.

    `torch.random.fork_rng` is not thread-safe: it also rewinds the numbers that other threads draw in the meantime.
    """

    def __init__(self, get_generator: _GeneratorFactory) -> None:
        super().__init__()
        self.draw_count = 0
        """The number of operators that have asked for global random numbers."""
        self._get_generator = get_generator
        self._initial_state = torch.get_rng_state()
        self._is_reseeded = False

    def __exit__(self, *exception_info: object) -> None:
        super().__exit__(*exception_info)
        if self._is_reseeded:
            torch.set_rng_state(self._initial_state)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        names = get_argument_names(func)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        is_disabled = False in (arguments.get("train"), arguments.get("training"))
        is_dropout = func is torch.ops.aten.native_dropout.default
        # Fused attention and recurrent kernels take no generator. They draw only in training mode.
        is_supported = is_dropout or "generator" in names or "generator" in func.overloadpacket.overloads()
        if arguments.get("generator") is not None or is_disabled or not is_supported:
            return func(*args, **kwargs)
        self.draw_count += 1
        # Code that seeds the global generator relies on the numbers that follow from that seed.
        self._is_reseeded = self._is_reseeded or self._has_called_manual_seed()
        if self._is_reseeded:
            return func(*args, **kwargs)
        input_device = next((value.device for value in args if isinstance(value, Tensor)), "cpu")
        generator = self._get_generator(torch.device(arguments.get("device") or input_device))
        if is_dropout:
            return _apply_dropout(args[0], args[1], generator)
        return func.overloadpacket(*args, **kwargs | {"generator": generator})

    def _has_called_manual_seed(self) -> bool:
        """Return whether the global generator was seeded within this mode, and has not been used since."""
        state = torch.get_rng_state()
        if torch.equal(state, self._initial_state):
            return False
        return torch.equal(state, torch.Generator().manual_seed(torch.initial_seed()).get_state())


def _apply_dropout(x: Tensor, probability: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Compute `native_dropout`, the accelerators' fused kernel, with a generator."""
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - probability, generator=generator)
    return x * mask / (1 - probability or 1), mask


def _create_generator_factory() -> _GeneratorFactory:
    generators: dict[torch.device, torch.Generator] = {}

    def get_generator(device: torch.device) -> torch.Generator:
        if device not in generators:
            generators[device] = create_keyed_generator(device, "model", _hash_global_state())
        return generators[device]

    return get_generator


def _hash_global_state() -> bytes:
    return hashlib.blake2b(torch.get_rng_state().numpy().tobytes()).digest()
