"""Selecting a backend for each batch, and keeping the results of its validation."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.backends import hardware, rules
from lightning_adv.backends.base import (
    Backend,
    BackendConfig,
    BackendName,
    BackendRejectedError,
    BackendWarning,
    Precision,
)
from lightning_adv.backends.compiled import CompiledBackend
from lightning_adv.backends.eager import EAGER, EagerBackend
from lightning_adv.backends.fusion import FusionBackend
from lightning_adv.backends.objective import AttackObjective
from lightning_adv.backends.profile import GraphProfile, profile_forward
from lightning_adv.backends.validation import measure_logit_error, validate_backend
from lightning_adv.maximization.base import Maximizer

_BACKEND_CLASSES: dict[str, type[Backend]] = {
    "eager": EagerBackend,
    "fusion": FusionBackend,
    "compile": CompiledBackend,
}
_LOGIT_SAMPLE_SIZE = 8
# A backend is validated again once its logit error has grown by this factor.
_MAX_ERROR_GROWTH = 3


@dataclass
class BackendState:
    """What is known of one backend on one model.

    Attributes:
        is_validated: Whether it has passed validation since the last invalidation.
        rejection_reason: Why it failed that validation.
        logit_error: The first error of its logits that was measured since then.
        failure: The exception that it raised. It is not tried again.
        has_warned: Whether a `BackendWarning` has been issued for it.
    """

    backend: Backend
    is_validated: bool = False
    rejection_reason: str | None = None
    logit_error: float | None = None
    failure: str | None = None
    has_warned: bool = False


class BackendSelector:
    """The backends of one model. Call its methods inside `preserve_model_state`."""

    def __init__(self) -> None:
        self._states: dict[BackendConfig, BackendState] = {}
        self._profiles: dict[torch.Size, GraphProfile] = {}

    def invalidate(self) -> None:
        """Discard the results of validations, which depend on the weights wherever precision is reduced."""
        for config, state in self._states.items():
            state.is_validated &= config.dtype is None
            state.rejection_reason = state.logit_error = None

    def list_candidates(
        self,
        bound: BoundBatch,
        attack: Maximizer,
        backend_name: BackendName,
        precision: Precision,
        batch_size: int,
        batch_count: float,
    ) -> rules.Candidates:
        """Return the backends to try in turn. The rules never exclude the last one."""
        eager: rules.Candidates = {EAGER.config: None}
        if backend_name == "compile":
            # Borderline examples are rechecked on the assumption that every iterate lies in the region.
            candidates = rules.list_compiled_candidates(bound, precision if attack.stays_inside else "full")
            return candidates if None in candidates.values() else candidates | eager
        if backend_name == "eager":
            return eager
        if precision == "full":
            return {BackendConfig("fusion"): "precision='full'"} | eager
        reason = rules.find_eager_reason(bound) if attack.stays_inside else "the attack needs exact margins"
        if reason is not None:
            return {BackendConfig("fusion"): reason} | eager
        hardware.retain_freed_memory()
        pass_count = batch_count * getattr(attack, "steps", 1)
        workload = rules.Workload(self.get_profile(bound), batch_size, pass_count, attack.needs_gradient)
        return rules.list_auto_candidates(bound, workload) | eager

    def get_state(self, config: BackendConfig) -> BackendState:
        """Return the state of the backend that `config` identifies."""
        if config not in self._states:
            self._states[config] = BackendState(_BACKEND_CLASSES[config.kind](config))
        return self._states[config]

    def get_profile(self, bound: BoundBatch) -> GraphProfile:
        """Return the profile of the model on inputs of this shape."""
        shape = bound.x.shape[1:]
        if shape not in self._profiles:
            # A model may build and cache a table for a new input size. This pass lets it do so in its own precision.
            sample = bound[:2]
            self._profiles[shape] = profile_forward(sample.logits, sample.x)
        return self._profiles[shape]


def validate_state(state: BackendState, objective: AttackObjective, attack: Maximizer, start: Tensor | None) -> None:
    """Validate the backend, and record the result in `state`."""
    try:
        state.is_validated = validate_backend(state.backend, objective, attack, start)
    except BackendRejectedError as rejection:
        state.rejection_reason = str(rejection)


def update_logit_error(state: BackendState, bound: BoundBatch) -> float:
    """Measure and return the backend's logit error on a few examples. Strong growth invalidates the backend."""
    sample = bound.take_first(_LOGIT_SAMPLE_SIZE)
    error = measure_logit_error(state.backend, sample, sample.x)
    if state.logit_error is None or not error <= _MAX_ERROR_GROWTH * state.logit_error:
        state.is_validated = state.is_validated and state.logit_error is None
        state.logit_error = error
    return error


class Failure(NamedTuple):
    """A backend's exception, without the traceback that would keep the failed pass's tensors alive."""

    state: BackendState
    cause: str
    is_out_of_memory: bool

    @classmethod
    def from_exception(cls, state: BackendState, error: Exception) -> Self:
        return cls(state, f"{type(error).__name__}: {error}", isinstance(error, torch.OutOfMemoryError))


def report_failures(failures: list[Failure], replacement: BackendConfig) -> None:
    """Record the failures on a batch on which `replacement` then succeeded, and warn of the first new one."""
    new_failures = [failure for failure in failures if not failure.state.has_warned]
    for state, cause, is_out_of_memory in failures:
        state.has_warned = True
        if not is_out_of_memory:  # A later batch may be smaller.
            state.failure = f"{state.backend.config} raised {cause.splitlines()[0]}"
    if new_failures:
        warnings.warn(
            f"The attack backend {new_failures[0].state.backend.config} failed, and {replacement} is used instead. "
            f"Pass backend='eager' to skip the attempt. Cause: {new_failures[0].cause}",
            BackendWarning,
            stacklevel=2,
        )
