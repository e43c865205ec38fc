"""Running an attack on a batch with the fastest backend that passes validation."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.backends import rules
from lightning_adv.backends.base import (
    BackendConfig,
    BackendName,
    BackendWarning,
    Precision,
    validate_backend_name,
    validate_precision,
)
from lightning_adv.backends.objective import AttackObjective
from lightning_adv.backends.selection import (
    BackendSelector,
    BackendState,
    Failure,
    report_failures,
    update_logit_error,
    validate_state,
)
from lightning_adv.maximization.base import Maximizer
from lightning_adv.runner.success_check import SuccessChecker
from lightning_adv.tasks.objectives import Loss
from lightning_adv.threats import Threat
from lightning_adv.utils.logging import logger
from lightning_adv.utils.module_state import preserve_model_state

_VALIDATION_INTERVAL = 100
# A margin is a difference of two logits, and a few examples underestimate the largest error of a batch.
_TOLERANCE_FACTOR = 4


class SuccessRule(NamedTuple):
    """Makes an attack prefer successful points. See `SuccessChecker` for the attributes."""

    targeted: bool = False
    recheck_borderline: bool = True


class AttackRunner:
    """Runs one kind of attack on one model, batch after batch. Backends are validated again every 100 batches.

    Args:
        precision: `"full"` keeps the model's own precision.
        label: The attack's name in the log message about the backend. `None` for no message.
        backend: `"auto"`, `"eager"` or `"compile"`. Only `"auto"` continues after a backend's exception.
        expected_batches: The number of batches in the run, which decides whether `"auto"` compiles.

    Attributes:
        backend_config: The backend of the latest batch.
        nominal_batch_size: The batch size for the selection rules, if they must not depend on the current batch.
        trial: The batch and attack on which backends are validated, once per threat, if not on the current batch.
    """

    def __init__(
        self,
        precision: Precision = "auto",
        label: str | None = "The attack",
        *,
        backend: BackendName = "auto",
        expected_batches: float = 1,
    ) -> None:
        self.precision = validate_precision(precision)
        self.label = label
        self.backend = validate_backend_name(backend)
        self.expected_batches = expected_batches
        self.backend_config: BackendConfig | None = None
        self.nominal_batch_size: int | None = None
        self.trial: tuple[BoundBatch, Maximizer] | None = None
        self._selector = BackendSelector()
        self._validated_threat: Threat | None = None
        self._batch_count = 0
        self._logged_configs: set[BackendConfig] = set()

    def invalidate_backends(self) -> None:
        """Validate the backends again on the next batch."""
        self._batch_count = 0
        self._validated_threat = None

    def maximize(
        self,
        bound: BoundBatch,
        attack: Maximizer,
        loss: Loss,
        reference: Any,
        generator: torch.Generator,
        start: Tensor | None = None,
        success: SuccessRule | None = None,
    ) -> Tensor:
        """Return the points that `attack` finds for the largest `loss(logits, reference)`, in the shape of `bound.x`.

        With `success`, a point at which the attack succeeds is preferred to any other.
        """
        objective = AttackObjective(bound, loss, reference)
        reasons: list[str] = []
        failures: list[Failure] = []
        with preserve_model_state(bound.adapter.model, bound.x.device):
            for state in self._iterate_states(bound, attack, reasons):
                config = state.backend.config
                generator_state = None if config.kind == "eager" else generator.get_state()
                try:
                    with state.backend.prepare(bound):
                        tolerance = self._validate(state, objective, attack, start, success)
                        if state.rejection_reason is not None:
                            reasons.append(state.rejection_reason)
                            continue
                        points: list[Tensor] = []
                        for part, part_start in self._split(replace(objective, backend=state.backend), start):
                            if points and bound.region.noise_keys is not None:
                                generator.set_state(generator_state)  # type: ignore[arg-type]
                            checker = success and SuccessChecker(part.bound, tolerance=tolerance, **success._asdict())
                            part.criterion = checker
                            maximum = attack.maximize(part.as_objective(), part.bound.region, generator, part_start)
                            points.append(maximum.point if checker is None else checker.finalize(maximum))
                except Exception as error:
                    if self.backend != "auto" or generator_state is None:
                        raise
                    # If the model is the cause, the eager backend raises it again, and nothing is recorded.
                    failures.append(Failure.from_exception(state, error))
                    generator.set_state(generator_state)
                    continue
                report_failures(failures, config)
                self._log_backend(config, reasons)
                return points[0] if len(points) == 1 else torch.cat(points)
        raise RuntimeError(f"backend={self.backend!r} failed validation: {reasons[-1]}. Pass backend='eager'.")

    def maximize_until_success(
        self,
        bound: BoundBatch,
        attack: Maximizer,
        loss: Loss,
        reference: Any,
        generator: torch.Generator,
        start: Tensor | None = None,
        recheck_borderline: bool = True,
        targeted: bool = False,
    ) -> Tensor:
        """`maximize` with a `SuccessRule`."""
        return self.maximize(
            bound, attack, loss, reference, generator, start, SuccessRule(targeted, recheck_borderline)
        )

    def _iterate_states(self, bound: BoundBatch, attack: Maximizer, reasons: list[str]) -> Iterator[BackendState]:
        """Yield the backends that may run this batch. The reasons that exclude the others are added to `reasons`."""
        if self.trial is None:
            is_due = self._batch_count % _VALIDATION_INTERVAL == 0
        else:
            is_due = self._validated_threat is not bound.threat
        if is_due:
            self._selector.invalidate()
            self._validated_threat = bound.threat
        self._batch_count += 1
        batch_size = self.nominal_batch_size or len(bound)
        candidates = self._selector.list_candidates(
            bound, attack, self.backend, self.precision, batch_size, self.expected_batches
        )
        for config, objection in candidates.items():
            state = self._selector.get_state(config)
            if reason := objection or state.failure or state.rejection_reason:
                reasons.append(reason)
            else:
                yield state

    def _validate(
        self,
        state: BackendState,
        objective: AttackObjective,
        attack: Maximizer,
        start: Tensor | None,
        success: SuccessRule | None,
    ) -> float | None:
        """Validate the backend if that is due, and return the tolerance of its margins."""
        config = state.backend.config
        if config.kind == "eager" or not attack.stays_inside:
            return None
        if self.trial is not None:
            bound = replace(self.trial[0], threat=objective.bound.threat)
            objective = AttackObjective(bound, bound.head.get_objective("ce"), bound.head.to_hard_labels(bound.y))
            attack = self.trial[1]
            start = None
        if not state.is_validated:
            validate_state(state, objective, attack, start)
        if success is None or state.rejection_reason is not None:
            return None
        if self.trial is not None and state.logit_error is not None:
            return _TOLERANCE_FACTOR * state.logit_error
        was_validated = state.is_validated
        error = update_logit_error(state, objective.bound)
        if was_validated and not state.is_validated:
            validate_state(state, objective, attack, start)
        return _TOLERANCE_FACTOR * error

    def _split(self, objective: AttackObjective, start: Tensor | None) -> list[tuple[AttackObjective, Tensor | None]]:
        """Return the parts in which the batch is attacked, each with its initial points."""
        bound = objective.bound
        if objective.backend.config.kind != "fusion":
            return [(objective, start)]
        split_count = rules.count_splits(self._selector.get_profile(bound), len(bound), bound.x.device)
        if split_count == 1:
            return [(objective, start)]
        size = math.ceil(len(bound) / split_count)
        slices = [slice(first, first + size) for first in range(0, len(bound), size)]
        return [(objective[rows], None if start is None else start[rows]) for rows in slices]

    def _log_backend(self, config: BackendConfig, reasons: list[str]) -> None:
        self.backend_config = config
        if config in self._logged_configs:
            return
        self._logged_configs.add(config)
        explanation = f" ({'; '.join(dict.fromkeys(reasons))})" if reasons else ""
        if self.backend == "compile" and config.kind == "eager":
            warnings.warn(f"backend='compile' runs eagerly{explanation}.", BackendWarning, stacklevel=2)
        elif self.label is not None:
            logger.info(f"{self.label} uses the {config} backend{explanation}.")
