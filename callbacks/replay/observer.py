"""Deciding which function the training attack maximizes: the module's `forward`, or a replay of its step."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.diagnostics import logits_differ, validate_gradient
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.callbacks.replay import analysis
from lightning_adv.callbacks.replay.dry_run import find_mode_dependent_modules, trace_forward, trace_training_step
from lightning_adv.callbacks.replay.program import Program
from lightning_adv.callbacks.replay.recorder import ModuleIndex, call_unrecorded
from lightning_adv.callbacks.replay.replayed_batch import StepReplay, UnsupportedStepError, bind_replay, matches_task
from lightning_adv.callbacks.replay.snapshot import RandomState
from lightning_adv.callbacks.replay.trace import Trace, Value
from lightning_adv.callbacks.strategies import is_sharded
from lightning_adv.utils import batches
from lightning_adv.utils.batches import Path, cast_floats
from lightning_adv.utils.logging import logger
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.torch_compat import force_eager, is_compiled

BIND_ERRORS = (ValueError, TypeError, RuntimeError, LookupError, AttributeError)
"""What `ModelAdapter.bind` can raise for a module whose `forward` does not map the batch's input to logits."""


class StepObserver:
    """Binds the training batches of one fit.

    The first batch of each epoch is traced in a dry run. If the step only applies a standard loss to `forward`, the
    attack calls `forward`, and `StepMonitor` confirms that on each further batch. Otherwise every batch from then on
    is traced and replayed.

    Args:
        pl_module: The user's module.
        options: The keyword arguments of `ModelAdapter` that the user set or left `None`.
        input_dtype: The dtype that floating-point entries are cast to before the step.
        replay: `True` replays every step, `False` none, and `None` decides as above.
        is_strict: Whether a step that cannot be replayed raises. If not, the attack falls back on `forward`.
        has_full_weights: Whether all parameters are in memory during the attack.
        averages_draws: Whether the attack averages over a random `forward` itself.
    """

    def __init__(
        self,
        pl_module: LightningModule,
        options: dict[str, Any],
        input_dtype: torch.dtype | None,
        *,
        replay: bool | None,
        is_strict: bool,
        has_full_weights: bool,
        averages_draws: bool,
    ) -> None:
        self.pl_module = pl_module
        self.options = options
        self.is_enabled = replay is not False
        self.is_replaying = replay is True
        self.is_strict = is_strict
        self.inferred_options: dict[str, Any] = {}
        """The `task` and `ignore_index` that the step's loss implies."""
        self.random_state: RandomState | None = None
        """The state from which the real step repeats the latest dry run."""
        self._input_dtype = input_dtype
        self._is_shallow = not has_full_weights
        self._averages_draws = averages_draws
        self._adapter = ModelAdapter(pl_module, **options, input_dtype=input_dtype)
        self._needs_gradient_check = True
        self._batch: Any = None
        self._forward_bound: BoundBatch | None = None
        self._step_signatures: set[Hashable] = set()
        self._output_signatures: set[Hashable] = set()
        self._input_signatures: set[Hashable] = set()
        self._entered_modules: set[nn.Module] = set()
        self._index_modules()

    def bind_forward(self) -> BoundBatch:
        """Bind the latest batch to the module's `forward`, or to the user's `forward=`."""
        if self._forward_bound is None:
            self._forward_bound = call_unrecorded(self._adapter.bind, self._batch)
        return self._forward_bound

    def bind(self, batch: Any, step_args: Sequence[Any], force_trace: bool) -> BoundBatch | None:
        """Bind `batch` to what the step computes on it. Return `None` if the step skips the batch."""
        self._batch = batch
        self._forward_bound = None
        self.random_state = None
        if not self.is_enabled or not (force_trace or self.is_replaying or self.has_compiled_step):
            return self.bind_forward()
        if force_trace:
            self._index_modules()
            for signatures in (self._step_signatures, self._output_signatures, self._input_signatures):
                signatures.clear()
        cast_batch = cast_floats(batch, self._input_dtype)
        if not (force_trace or self.is_replaying) and self._has_accepted_structure(cast_batch, step_args):
            return self.bind_forward()
        try:
            trace = self._trace_step(cast_batch, step_args, check_modes=force_trace or self._needs_gradient_check)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return self._bind_without_trace(error)
        if trace.is_skipped:
            return None
        self._infer_options(trace)
        bind_error = None
        if not self.is_replaying and (self._averages_draws or not trace.draws_random_numbers):
            bound, bind_error = self._try_forward()
            if bound is not None and self._is_forward_equivalent(trace, bound):
                self.accept_trace(trace)
                return bound
        try:
            return self._bind_replay(trace, batch)
        except UnsupportedStepError as error:
            if self.is_strict:
                raise error from bind_error
        return self.bind_forward()

    def accept_trace(self, trace: Trace) -> None:
        """Record that `trace` is equivalent to a standard loss of `forward`."""
        losses = trace.losses[:1]
        self._step_signatures.add(trace.compute_signature(losses))
        self._accept_outputs(trace, losses)

    def is_trace_accepted(self, trace: Trace, bound: BoundBatch) -> bool:
        """Return whether `trace` runs the network as an accepted trace did, with the same or an equivalent loss."""
        if trace.compute_signature(trace.losses) in self._step_signatures:
            return True
        outputs = analysis.find_outputs(trace, trace.losses)
        if trace.compute_signature(outputs) not in self._output_signatures:
            return False
        if len(outputs) != 1 or not matches_task(trace, outputs[0], bound, bound.batch):
            return False
        self.accept_trace(trace)
        return True

    def has_accepted_inputs(self, trace: Trace) -> bool:
        """Return whether the network receives the batch as in an accepted trace, whatever the loss is."""
        inputs = trace.find_network_inputs(trace.losses)
        return bool(inputs) and all(trace.compute_signature([value]) in self._input_signatures for value in inputs)

    def _accept_outputs(self, trace: Trace, results: list[Value]) -> None:
        self._output_signatures.add(trace.compute_signature(analysis.find_outputs(trace, results)))
        self._input_signatures.update(trace.compute_signature([value]) for value in trace.find_network_inputs(results))

    def _trace_step(self, batch: Any, step_args: Sequence[Any], check_modes: bool) -> Trace:
        """Make a dry run. With `check_modes`, enter the modules that cannot be replayed as a whole in eval mode."""
        trace, self.random_state = trace_training_step(self.pl_module, self.index, batch, step_args)
        if check_modes and (modules := find_mode_dependent_modules(trace, self.index)):
            self._entered_modules |= modules
            self._index_modules()
            return self._trace_step(batch, step_args, check_modes)
        return trace

    def _bind_without_trace(self, error: Exception) -> BoundBatch:
        """Bind to `forward` after a failed dry run. `StepMonitor` then compares the real step with it."""
        self.random_state = None
        bound, bind_error = self._try_forward()
        if isinstance(bind_error, ValueError):  # It names what is wrong with the batch.
            raise bind_error from error
        if bound is None or (self.is_strict and (self.is_replaying or self.has_compiled_step)):
            error.add_note(
                "This was raised in a dry run of training_step, which skips logging and optimizer steps. If the step "
                "works without AdversarialTraining, pass replay=False to attack forward() with no dry run."
            )
            raise error
        self._accept_outputs(*trace_forward(bound, self.real_step_index))
        return bound

    def _index_modules(self) -> None:
        """Index the submodules, which callbacks such as pruning can replace between epochs."""
        create_index = partial(
            ModuleIndex, self.pl_module, self.options["embedding"], entered_modules=self._entered_modules
        )
        self.has_compiled_step = _has_compiled_methods(self.pl_module)
        self.index = create_index(is_shallow=self._is_shallow)
        is_shallow = is_sharded(self.pl_module.trainer.strategy)
        self.real_step_index = create_index(is_shallow=is_shallow, enters_compiled=False)
        self._output_templates: dict[Hashable, Any] = {}

    def _has_accepted_structure(self, batch: Any, step_args: Sequence[Any]) -> bool:
        """Check a compiled step, which `StepMonitor` cannot record, with a dry run that skips the layers."""
        with suppress(Exception):  # The full dry run raises it again, unless the skipped layers caused it.
            trace, _ = trace_training_step(self.pl_module, self.index, batch, step_args, self._output_templates)
            return not trace.draws_random_numbers and trace.compute_signature(trace.losses) in self._step_signatures
        return False

    def _try_forward(self) -> tuple[BoundBatch | None, Exception | None]:
        try:
            bound = self.bind_forward()
        except torch.OutOfMemoryError:
            raise
        except BIND_ERRORS as error:
            return None, error
        return (bound if bound.x.is_floating_point() else None), None

    def _infer_options(self, trace: Trace) -> None:
        """Take the task and `ignore_index` from the first traced loss."""
        if self.inferred_options or not trace.losses:
            return
        loss_info = analysis.infer_task(trace, trace.losses)
        self.inferred_options.update(task=loss_info.task, ignore_index=loss_info.ignore_index)
        if self._adapter.info is None:
            options = fill_options(self.options, self.inferred_options)
            self._adapter = ModelAdapter(self.pl_module, **options, input_dtype=self._input_dtype)

    def _is_forward_equivalent(self, trace: Trace, bound: BoundBatch) -> bool:
        if trace.draws_random_numbers and not bound.info.draws_random_numbers:
            return False
        forward_trace, logits = trace_forward(bound, self.index)
        if not _has_training_loss(trace, bound):
            # Only the network's input can be compared.
            if not any(isinstance(node.function, nn.Module) and node.has_parameters for node in trace.nodes):
                return True
            return _get_first_layer_signature(trace) == _get_first_layer_signature(forward_trace)
        outputs = analysis.find_outputs(trace, trace.losses)
        forward_outputs = analysis.find_outputs(forward_trace, logits)
        if len(outputs) != 1 or trace.compute_signature(outputs) != forward_trace.compute_signature(forward_outputs):
            return False
        if self.options["embedding"] is None and self._find_input_paths(trace, bound.batch) != [bound.input_path]:
            return False
        return matches_task(trace, outputs[0], bound, bound.batch) and (
            bound.info.draws_random_numbers or self._has_equal_values(trace, forward_trace, forward_outputs, bound)
        )

    def _has_equal_values(
        self, trace: Trace, forward_trace: Trace, forward_outputs: list[Value], bound: BoundBatch
    ) -> bool:
        """Compare the network's inputs and outputs, since signatures leave out constants."""
        outputs = analysis.find_outputs(trace, trace.losses)
        if [value.tensor.numel() for value in outputs] != [value.tensor.numel() for value in forward_outputs]:
            return False
        targets = [*trace.find_network_inputs(trace.losses), *outputs]
        expected = [*forward_trace.find_network_inputs(forward_outputs), *forward_outputs]
        with preserve_model_state(self.pl_module, bound.x.device), force_eager():
            actual = Program(trace, targets).run(cast_floats(bound.batch, self._input_dtype), for_attack=False)
        recorded = [value.tensor for value in expected]
        return len(actual) == len(recorded) and all(map(are_close, actual, recorded, strict=True))

    def _find_input_paths(self, trace: Trace, batch: Any) -> list[Path]:
        loader_paths = _find_loader_paths(self.pl_module.trainer.train_dataloader)
        return analysis.find_input_paths(trace, trace.losses, batch, self.options["input_key"], loader_paths)

    def _bind_replay(self, trace: Trace, batch: Any) -> BoundBatch:
        if not trace.losses:
            raise UnsupportedStepError(
                "its loss does not depend on the batch through torch operations. Move any NumPy or PIL code into the "
                "dataset, or pass replay=False to attack forward()."
            )
        strategy = self.pl_module.trainer.strategy
        if is_sharded(strategy):
            raise UnsupportedStepError(
                f"it is not a standard loss of forward(), and {type(strategy).__name__} cannot replay it. Move "
                "augmentation into the dataset and name any other preprocessing with forward=, or use strategy='ddp'."
            )
        input_paths = self._find_input_paths(trace, batch)
        replay = StepReplay(self.pl_module, trace, batch, input_paths, self.options["embedding"], self._input_dtype)
        if not self.is_replaying and self.pl_module.trainer.is_global_zero:
            logger.info("training_step is not a standard loss of forward(), so the attack replays the step itself.")
        self.is_replaying = True
        bound = bind_replay(replay, self.options)
        is_suspect = self._needs_gradient_check or not replay.preprocessing_info.has_gradient
        if is_suspect and bound.x.is_floating_point():
            self._needs_gradient_check = validate_gradient(bound).needs_gradient_check
        return bound


def fill_options(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with each `None` replaced by the entry of `defaults`."""
    return {name: defaults.get(name) if value is None else value for name, value in options.items()}


def are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors hold the same values up to rounding, whatever their shapes and dtypes."""
    if first.numel() != second.numel():
        return False
    return not logits_differ(
        first.detach().flatten().float(), second.detach().flatten().to(first.device, torch.float32)
    )


def _has_training_loss(trace: Trace, bound: BoundBatch) -> bool:
    """Return false if there is no traced loss, or only a placeholder such as `0 * logits.sum()`."""
    return any(
        bound.label_path in loss.sources or analysis.strip_zero_factor(trace, loss) is loss for loss in trace.losses
    )


def _get_first_layer_signature(trace: Trace) -> Hashable:
    return trace.compute_signature([value for node in trace.layers[:1] for value in node.outputs])


def _has_compiled_methods(pl_module: LightningModule) -> bool:
    """Return whether code outside the submodules is compiled. A recorder cannot see it in the real step."""
    return any(is_compiled(value) for owner in (pl_module, *type(pl_module).__mro__) for value in vars(owner).values())


def _find_loader_paths(loaders: Any) -> list[Path]:
    """Return the path of each loader's batch, given the nested collection of a `CombinedLoader`."""
    entries = batches.get_entries(loaders)
    if not entries or any(isinstance(loader, torch.Tensor) for loader in entries.values()):
        return [()]
    return [(key, *path) for key, loader in entries.items() for path in _find_loader_paths(loader)]
