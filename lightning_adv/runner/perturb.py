"""Adversarial examples in plain PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_adv.adapters.function import as_module
from lightning_adv.adapters.info import ModelInfo
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.backends.base import BackendName, Precision
from lightning_adv.maximization.base import Maximizer
from lightning_adv.runner.attack_runner import AttackRunner, SuccessRule
from lightning_adv.tasks.base import TaskName
from lightning_adv.tasks.objectives import ObjectiveName, validate_objective
from lightning_adv.threats import Threat
from lightning_adv.utils.rng import create_default_generator

# Larger containers hold data, such as a vocabulary, and not settings.
_MAX_ENTRIES = 256


@dataclass
class _CacheEntry:
    """The results of the latest call on a model. They hold for a call with the same `signature`."""

    runner: AttackRunner
    signature: Any = None
    info: ModelInfo | None = None


# With this cache, a loop over batches inspects the model and validates the backend once.
_CACHE: WeakKeyDictionary[nn.Module, _CacheEntry] = WeakKeyDictionary()


def _exclude_from_compilation[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without importing Dynamo into a program that does not use it."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


@_exclude_from_compilation
def perturb(
    attack: Maximizer,
    model: Any,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    objective: ObjectiveName,
    targeted: bool,
    embedding: str | None,
    task: TaskName | None,
    ignore_index: int | None,
    precision: Precision,
    backend: BackendName,
    generator: torch.Generator | None,
) -> Tensor:
    """See `Attack.perturb`."""
    objective = attack.objective_for(validate_objective(objective))
    y = torch.as_tensor(y)
    with as_module(model) as module:
        entry = _CACHE.get(module)
        if entry is None or (entry.runner.precision, entry.runner.backend) != (precision, backend):
            label = "The attack" if module is model else None
            entry = _CACHE[module] = _CacheEntry(AttackRunner(precision, label, backend=backend))
        data_signature = x.shape[1:], x.dtype, x.device, y.shape[1:], y.dtype, embedding, task
        signature = attack, type(threat), objective, targeted, data_signature, _get_model_signature(module)
        if entry.signature != signature:
            entry.runner.invalidate_backends()
            entry.info = None
        adapter = ModelAdapter(
            module,
            embedding=embedding,
            task=task,
            ignore_index=ignore_index,
            check_gradient=attack.needs_gradient,
            promote_input=False,
            info=entry.info,
        )
        bound = adapter.bind((x, y), threat)
        entry.signature = signature
        # Except for class indices, the task is inferred from the labels' values.
        entry.info = bound.info if y.ndim == 1 and not y.is_floating_point() else None
        loss = bound.head.get_objective(objective, targeted=targeted)
        generator = generator or create_default_generator(bound.x)
        return entry.runner.maximize(bound, attack, loss, bound.y, generator, success=SuccessRule(targeted))


def _get_model_signature(model: nn.Module) -> list[Any]:
    """Return a value that changes if a module, an attribute, a hook or a weight's dtype or shape does."""
    signature: list[Any] = [(weight.dtype, weight.shape) for weight in model.parameters()]
    for module in model.modules():
        signature.append(id(module))
        for name, value in vars(module).items():
            # Most attributes are empty tables of hooks.
            if name != "training" and not (isinstance(value, dict) and not value):
                signature.append((name, _describe_value(value, depth=2)))
    return signature


def _describe_value(value: Any, depth: int) -> Any:
    """Return a scalar itself, the entries of a container or config object down to `depth`, and otherwise an id."""
    if isinstance(value, int | float | str):
        return value
    if not depth or isinstance(value, Tensor | nn.Module):
        return id(value)
    if isinstance(value, list | tuple):
        return len(value), [_describe_value(item, depth - 1) for item in value[:_MAX_ENTRIES]]
    entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return id(value), [(key, _describe_value(item, depth - 1)) for key, item in islice(entries.items(), _MAX_ENTRIES)]
