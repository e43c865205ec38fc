"""Verifying, before any weight changes, that the real training step computes what the attack maximized."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.callbacks.replay import analysis
from lightning_adv.callbacks.replay.dry_run import get_loss
from lightning_adv.callbacks.replay.observer import StepObserver, are_close
from lightning_adv.callbacks.replay.recorder import ModuleIndex, Recorder
from lightning_adv.callbacks.replay.replayed_batch import ReplayedBatch, UnsupportedStepError
from lightning_adv.callbacks.replay.snapshot import Snapshot
from lightning_adv.callbacks.replay.trace import Trace
from lightning_adv.callbacks.strategies import is_sharded
from lightning_adv.utils import batches
from lightning_adv.utils.logging import logger
from lightning_adv.utils.patching import patch_attribute
from lightning_adv.utils.torch_compat import force_eager


class StepChanged(BaseException):
    """The step stopped being a standard loss of `forward`, and has been rolled back so that it can be replayed.

    It is not an `Exception`, so that the user's step cannot catch it by accident. Its argument is the set of
    names that the step has logged.
    """


class StepMonitor:
    """Runs the user's step under a `Recorder`, and checks its loss before the backward pass."""

    def __init__(self, observer: StepObserver) -> None:
        self._observer = observer
        self._skipped_log_names: set[str] = set()
        trainer = observer.pl_module.trainer
        self._is_sharded = is_sharded(trainer.strategy)
        # Repeating a step on one rank would repeat its collective calls.
        self._can_roll_back = trainer.world_size == 1 and not self._is_sharded

    def run_step(
        self, step: Callable[..., Any], bound: BoundBatch, batch: Any, step_args: Sequence[Any]
    ) -> tuple[Any, list[Tensor]]:
        """Call `step` on the perturbed `batch`.

        Returns:
            Its output and, if `bound` is a replay, its network outputs.

        Raises:
            StepChanged: The caller has to attack the batch again.
            UnsupportedStepError: The attack was for another computation, and that cannot be corrected.
        """
        observer = self._observer
        is_replayed = isinstance(bound, ReplayedBatch)
        if not observer.is_enabled or (not is_replayed and (observer.has_compiled_step or observer.is_replaying)):
            return step(batch, *step_args), []
        with ExitStack() as stack:
            if isinstance(bound, ReplayedBatch):
                # A copy, since the replay reads the labels again after the step.
                batch = batches.map_tensors(bound.replay.restore_uint8(batch), torch.clone)
                # Compiled code draws other random numbers than the dry run did, and hides the network's input.
                if observer.has_compiled_step or observer.index.has_compiled_modules:
                    stack.enter_context(force_eager())
            has_coarser_trace = self._is_sharded or observer.index.has_compiled_modules
            check = _StepCheck(
                observer,
                observer.index if is_replayed else observer.real_step_index,
                bound,
                batch,
                can_roll_back=self._can_roll_back and not is_replayed,
                is_reference=has_coarser_trace and observer.random_state is not None,
                skipped_log_names=self._skipped_log_names,
            )
            self._skipped_log_names = set()
            if is_replayed and observer.random_state is not None:
                observer.random_state.restore()
            try:
                output = check.run_step(step, batch, step_args)
            except StepChanged as change:
                (self._skipped_log_names,) = change.args
                raise
        return output, check.find_outputs() if is_replayed else []


class _StepCheck:
    """The verification of one call of the step.

    Args:
        can_roll_back: Whether to raise `StepChanged` on a mismatch.
        is_reference: Whether a dry run has just accepted this batch, so that its trace is accepted as it is.
        skipped_log_names: What a rolled-back call on this batch has already logged.
    """

    def __init__(
        self,
        observer: StepObserver,
        index: ModuleIndex,
        bound: BoundBatch,
        batch: Any,
        can_roll_back: bool,
        is_reference: bool,
        skipped_log_names: set[str],
    ) -> None:
        self._observer = observer
        self._bound = bound
        self._is_reference = is_reference
        device = observer.pl_module.device
        self._snapshot = Snapshot(index.modules, index.external_state, device) if can_roll_back else None
        self._recorder = Recorder(index, batch, is_reversible=can_roll_back, on_backward=self._run_backward)
        self._skipped_log_names = skipped_log_names
        self._logged_names: set[str] = set()
        self._expected_inputs: list[Tensor] = []
        if isinstance(bound, ReplayedBatch):
            with torch.no_grad():
                self._expected_inputs = bound.replay.compute_network_inputs(batch)

    def run_step(self, step: Callable[..., Any], batch: Any, step_args: Sequence[Any]) -> Any:
        module = self._observer.pl_module
        try:
            with ExitStack() as stack:
                log = partial(self._recorder.call_paused, self._log, module.log)
                stack.enter_context(patch_attribute(module, "log", log))
                if not module.automatic_optimization:
                    backward = partial(self._run_manual_backward, module.manual_backward)
                    stack.enter_context(patch_attribute(module, "manual_backward", backward))
                with self._recorder.record():
                    output = step(batch, *step_args)
            if module.automatic_optimization and get_loss(output) is not None:
                self._verify_loss(get_loss(output))
        except StepChanged:
            assert self._snapshot is not None
            self._recorder.undo_writes()
            self._snapshot.restore()
            raise
        finally:
            self._release_snapshot()
        return output

    def find_outputs(self) -> list[Tensor]:
        trace = self._recorder.trace
        return [value.tensor for value in analysis.find_outputs(trace, trace.losses)]

    def _log(self, log: Callable[..., None], name: str, *args: Any, **kwargs: Any) -> None:
        # Logging cannot be rolled back, so a repeated step skips what its first attempt logged.
        if name not in self._skipped_log_names:
            self._logged_names.add(name)
            log(name, *args, **kwargs)

    def _release_snapshot(self) -> None:
        if self._snapshot is not None:
            self._snapshot.release()
        self._snapshot = None

    def _run_manual_backward(self, backward: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._run_backward(loss, partial(self._recorder.call_paused, backward, loss, *args, **kwargs))

    def _run_backward(self, loss: Tensor, backward: Callable[[], Any]) -> None:
        """Verify the first loss that depends on the batch. After that the weights can change, so recording ends."""
        value = self._recorder.get_value(loss)
        if value is not None and value.is_activation and not self._recorder.is_paused:
            self._recorder.is_paused = True
            self._verify_loss(loss)
        self._release_snapshot()
        backward()

    def _verify_loss(self, loss: Any) -> None:
        observer = self._observer
        trace = self._recorder.trace
        value = self._recorder.get_value(loss)
        trace.losses = [value] if value is not None and value.is_activation else []
        if isinstance(self._bound, ReplayedBatch):
            if observer.is_strict and not self._has_expected_inputs():
                raise UnsupportedStepError(
                    "a second call on the same batch and random state gave the network a different input. Draw random "
                    "numbers from the global generators of torch, NumPy or Python, or from one stored on the module."
                )
        elif self._is_reference:
            observer.accept_trace(trace)
        elif not observer.is_trace_accepted(trace, self._bound):
            self._handle_change(trace)

    def _handle_change(self, trace: Trace) -> None:
        observer = self._observer
        if self._snapshot is not None:
            observer.is_replaying = True
            raise StepChanged(self._logged_names)
        # The ranks can only switch to a replay together, at the start of an epoch.
        if observer.is_strict and not observer.has_accepted_inputs(trace):
            raise UnsupportedStepError(
                "it gave the network the batch's input at the start of the epoch, and does not on this batch. Pass "
                "replay=True to trace every batch."
            )
        observer.accept_trace(trace)
        logger.warning(
            "The loss of training_step changed in the middle of an epoch. Until the next epoch, the attack maximizes "
            "the standard loss of forward(). Pass replay=True to follow such changes at once."
        )

    def _has_expected_inputs(self) -> bool:
        trace = self._recorder.trace
        inputs = trace.find_network_inputs(trace.losses)
        return all(any(are_close(value.tensor, expected) for expected in self._expected_inputs) for value in inputs)
