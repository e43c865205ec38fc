"""Finding the function that a validation or test step evaluates."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.forward import get_parameters
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.callbacks.replay import analysis
from lightning_adv.callbacks.replay.analysis import LossInfo
from lightning_adv.callbacks.replay.dry_run import trace_forward, trace_training_step
from lightning_adv.callbacks.replay.observer import BIND_ERRORS, are_close, fill_options
from lightning_adv.callbacks.replay.program import Program
from lightning_adv.callbacks.replay.recorder import ModuleIndex, Recorder
from lightning_adv.callbacks.replay.replayed_batch import UnsupportedStepError
from lightning_adv.callbacks.replay.snapshot import RandomState
from lightning_adv.callbacks.replay.trace import Trace, Value, find_tensors
from lightning_adv.callbacks.strategies import is_sharded
from lightning_adv.utils import batches
from lightning_adv.utils.batches import Path, cast_floats
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.patching import patch_attribute
from lightning_adv.utils.torch_compat import force_eager

_MAX_RELATIVE_SHIFT = 0.05
"""How far random augmentation may move the median of a constant image, as a fraction of the input range."""


class TracedFunction:
    """Computes one value of a trace for a batch of any size. It fits the `forward=` option.

    The trace can hold its batch size as a constant, as in `x.view(x.size(0), -1)`. It then runs in chunks of that
    size, except for the layer `embedding`, whose first output has to cover the whole batch.
    """

    def __init__(self, trace: Trace, target: Value, batch: Any, embedding: nn.Module | None = None) -> None:
        embedded = [node.outputs[0] for node in trace.nodes if node.function is embedding][:1]
        self._embed = Program(trace, embedded)
        self._program = Program(trace, [target], embedded)
        self._path = max(target.sources, key=lambda path: trace.entries[path].tensor.numel())
        self._traced_size = len(batches.get_entry(batch, self._path))
        self._accepts_any_size = False
        rows = torch.arange(self._traced_size + 1) % self._traced_size
        with suppress(RuntimeError, ValueError, IndexError):
            larger_batch = batches.select_rows(batch, self._traced_size, rows)
            (result,) = self._program.run(larger_batch, self._embed.run(larger_batch))
            self._accepts_any_size = are_close(result, target.tensor[rows])

    def __call__(self, module: nn.Module, batch: Any) -> Tensor:
        inputs = batches.get_entry(batch, self._path)
        size = len(inputs)
        embedded = self._embed.run(batch)
        if self._accepts_any_size or size == self._traced_size:
            return self._program.run(batch, embedded)[0]
        padded_rows = torch.arange(size + -size % self._traced_size, device=inputs.device).clamp_max(size - 1)
        results = [
            self._program.run(batches.select_rows(batch, size, rows), [tensor[rows] for tensor in embedded])[0]
            for rows in padded_rows.split(self._traced_size)
        ]
        return torch.cat(results)[:size]


@dataclass
class _Binding:
    """How to bind the batches of one shape."""

    adapter: ModelAdapter
    forward: TracedFunction | None = None
    input_path: Path = ()
    label_path: Path = ()
    transform_labels: TracedFunction | None = None


class EvaluationStepReader:
    """Binds the batches of one evaluation loader to the function that the user's step evaluates.

    That is `forward` if the step calls the network as `forward` does, and otherwise a replay of the step. A step that
    runs no network defers to `training_step`.

    Args:
        pl_module: The user's module.
        step_name: The name of the step.
        input_dtype: The dtype that floating-point entries are cast to before the step.
        has_own_forward: Whether the callback was given `forward=`, which the step then has to agree with.
        reads_training_step: Whether to consult `training_step`.
        check_gradient: Whether the model needs an input gradient.
    """

    def __init__(
        self,
        pl_module: LightningModule,
        step_name: str,
        input_dtype: torch.dtype | None,
        *,
        has_own_forward: bool,
        reads_training_step: bool,
        check_gradient: bool,
    ) -> None:
        self._module = pl_module
        self._step_name = step_name
        self._input_dtype = input_dtype
        self._has_own_forward = has_own_forward
        self._reads_training_step = reads_training_step
        self._check_gradient = check_gradient
        self._bindings: dict[Hashable, _Binding] = {}
        self._forward_adapters: dict[Hashable, ModelAdapter] = {}
        self._trace: Trace | None = None

    @property
    def needs_trace(self) -> bool:
        """Whether the next step should run through `record_step`. A replay is verified on every batch."""
        return None not in self._bindings

    def clear_bindings(self) -> None:
        """Read the step again on the next batch. Between runs of a loop, it can switch networks or constants."""
        self._bindings.clear()

    def record_step(
        self, embedding: str | None, loader_batch: Any, strategy_step: Callable[..., Any], *args: Any
    ) -> Any:
        """Call the strategy's step, and trace what the module's step computes from `loader_batch`."""
        user_step = getattr(self._module, self._step_name)
        index = self._create_index(embedding)

        def run_user_step(batch: Any, *step_args: Any) -> Any:
            # FSDP passes a cast copy of the batch, and a CombinedLoader's batch contains that of each loader.
            is_combined = find_tensors(batch).keys() != find_tensors(loader_batch).keys()
            random_state = RandomState(self._module.device)
            recorder = Recorder(
                index, loader_batch if is_combined else batch, is_replayable=True, random_state=random_state
            )
            self._trace = recorder.trace
            with patch_attribute(self._module, self._step_name, user_step), force_eager(), recorder.record():
                return user_step(batch, *step_args)

        with patch_attribute(self._module, self._step_name, run_user_step):
            return strategy_step(*args)

    def bind(self, batch: Any, options: dict[str, Any]) -> BoundBatch:
        """Bind the batch of the latest step. `options` are the keyword arguments of `ModelAdapter`."""
        trace = self._trace if self._trace is not None and self._trace.layers else None
        self._trace = None
        layout = tuple((path, tensor.shape[1:]) for path, tensor in find_tensors(batch).items())
        binding = self._bindings.get(None) or self._bindings.get(layout)
        with preserve_model_state(self._module, self._module.device), force_eager():
            if binding is None:
                binding = self._create_binding(batch, options, trace)
                self._bindings[None if binding.forward is None else layout] = binding
            if binding.forward is not None and trace is not None:
                self._verify_replay(binding.forward, trace, batch)
            batch = self._prepare_batch(binding, batch)
        return binding.adapter.bind(batch)

    def _create_index(self, embedding: str | None) -> ModuleIndex:
        return ModuleIndex(self._module, embedding, is_shallow=is_sharded(self._module.trainer.strategy))

    def _create_binding(self, batch: Any, options: dict[str, Any], trace: Trace | None) -> _Binding:
        index = self._create_index(options["embedding"])
        loss_info = _describe_loss(trace)
        if self._reads_training_step and (trace is None or not (options["task"] or loss_info.task)):
            training_trace = self._trace_training_step(index, batch)
            loss_info = _describe_loss(training_trace)
            if trace is None and options["forward"] is None:
                trace = training_trace
        inferred = fill_options(options, {"task": loss_info.task, "ignore_index": loss_info.ignore_index})
        key = inferred["task"], inferred["ignore_index"]
        if key not in self._forward_adapters:
            self._forward_adapters[key] = self._create_adapter(inferred)
        binding = _Binding(self._forward_adapters[key])
        if trace is None:
            return binding
        self._add_label_transform(binding, trace, batch, options)
        bind_error = None
        try:
            bound = binding.adapter.bind(self._prepare_batch(binding, batch))
        except torch.OutOfMemoryError:
            raise
        except BIND_ERRORS as error:
            bind_error = error
        else:
            if bound.x.is_floating_point() and self._calls_forward(trace, bound, index):
                return binding
        outputs = analysis.find_outputs(trace, _find_results(trace))
        if reason := self._get_rejection_reason(trace, outputs):
            raise UnsupportedStepError(
                f"{reason}. Pass forward= with a method name or a function of (module, batch) that returns the logits "
                "that the step evaluates, or check_inputs=False to evaluate forward() as it is.",
                self._step_name if not trace.losses else "training_step",
            ) from bind_error
        binding.forward = TracedFunction(
            trace, outputs[0], cast_floats(batch, self._input_dtype), binding.adapter.embedding
        )
        binding.input_path = analysis.find_input_paths(trace, outputs, batch, options["input_key"])[0]
        keys = {"input_key": binding.input_path, "label_key": binding.label_path or options["label_key"]}
        binding.adapter = self._create_adapter(inferred | keys | {"forward": binding.forward})
        return binding

    def _create_adapter(self, options: dict[str, Any]) -> ModelAdapter:
        return ModelAdapter(self._module, **options, input_dtype=self._input_dtype, check_gradient=self._check_gradient)

    def _trace_training_step(self, index: ModuleIndex, batch: Any) -> Trace | None:
        """Trace `training_step` in eval mode. Return `None` if it does not accept an evaluation batch."""
        step_args = [0][: len(get_parameters(self._module.training_step)) - 1]
        with suppress(Exception):
            trace, _ = trace_training_step(self._module, index, cast_floats(batch, self._input_dtype), step_args)
            return trace if trace.losses else None
        return None

    def _add_label_transform(self, binding: _Binding, trace: Trace, batch: Any, options: dict[str, Any]) -> None:
        """Follow a step that derives its targets from one batch entry, as in `y - 1` or `(y > 4).float()`."""
        labels = _describe_loss(trace).labels
        if labels is None or len(labels.sources) != 1 or trace.draws_random_numbers:
            return
        (path,) = labels.sources
        if path in trace.layers[0].outputs[0].sources or options["label_key"] is not None:
            return
        binding.label_path = path
        entry = batches.get_entry(batch, path)
        if labels.tensor.shape == entry.shape and not are_close(labels.tensor, entry):
            binding.transform_labels = TracedFunction(trace, labels, batch)

    def _prepare_batch(self, binding: _Binding, batch: Any) -> Any:
        if binding.transform_labels is not None:
            batch = batches.replace_entry(batch, binding.label_path, binding.transform_labels(self._module, batch))
        if binding.forward is not None and (x := batches.get_entry(batch, binding.input_path)).dtype == torch.uint8:
            batch = batches.replace_entry(batch, binding.input_path, x.float())
        return batch

    def _calls_forward(self, trace: Trace, bound: BoundBatch, index: ModuleIndex) -> bool:
        """Return whether the last layer of `forward` is a last layer of the step, and the step scores its outputs."""
        forward_trace, logits = trace_forward(bound, index)
        layers = [node for node in forward_trace.select_nodes(logits) if node.is_layer]
        if not layers:
            return True
        expected = layers[-1].outputs[0]
        signature = forward_trace.compute_signature([expected], with_grad_mode=False)
        inner_nodes = set(trace.select_nodes([value for node in trace.layers for value in node.inputs]))
        for output in (node.outputs[0] for node in trace.layers if node not in inner_nodes):
            is_equal = bound.info.draws_random_numbers or are_close(output.tensor, expected.tensor)
            if is_equal and trace.compute_signature([output], with_grad_mode=False) == signature:
                return bound.info.draws_random_numbers or _has_equivalent_outputs(trace, forward_trace, logits)
        is_augmented = trace.draws_random_numbers and bool(trace.losses)
        return is_augmented and self._differs_by_augmentation(trace, forward_trace, expected, bound)

    def _differs_by_augmentation(self, trace: Trace, forward_trace: Trace, expected: Value, bound: BoundBatch) -> bool:
        """Return whether `training_step` runs the layers of `forward` on inputs that are only rearranged or mixed.

        Flips, crops, erasing and MixUp leave most of a constant image unchanged, and normalization does not.
        """
        layers = [node.function for node in trace.layers]
        if layers != [node.function for node in forward_trace.select_nodes([expected]) if node.is_layer]:
            return False
        medians = []
        for value in bound.x.aminmax():
            with bound.substitute_input(value.expand_as(bound.x).clone()) as batch:
                for each, results in ((trace, trace.losses), (forward_trace, [expected])):
                    (network_input,) = Program(each, each.find_network_inputs(results)[:1]).run(batch)
                    medians.append(network_input.float().median())
        step_low, forward_low, step_high, forward_high = medians
        shift = torch.maximum((step_low - forward_low).abs(), (step_high - forward_high).abs())
        return bool(shift <= _MAX_RELATIVE_SHIFT * (forward_high - forward_low).abs())

    def _get_rejection_reason(self, trace: Trace, outputs: list[Value]) -> str | None:
        if self._has_own_forward:
            return "it does not call the network as forward= does"
        if trace.draws_random_numbers:
            return "it does not call the network as forward() does, and it draws random numbers"
        if len(outputs) != 1:
            return f"it uses {len(outputs)} network outputs, and forward() returns none of them"
        if any(node.has_untraced_input for node in trace.select_nodes(outputs)):
            return "part of its network runs outside torch"
        return None

    def _verify_replay(self, forward: TracedFunction, trace: Trace, batch: Any) -> None:
        outputs = analysis.find_outputs(trace, _find_results(trace))
        replayed = forward(self._module, cast_floats(batch, self._input_dtype))
        if not any(are_close(replayed, output.tensor) for output in outputs):
            raise UnsupportedStepError(
                "it computes a different function on different batches. Pass forward= with a method name or a "
                "function of (module, batch) that returns the logits.",
                self._step_name,
            )


def _find_results(trace: Trace) -> list[Value]:
    """Return the losses, or else the values that combine predictions with labels, or else all final predictions."""
    if trace.losses:
        return trace.losses
    network_sources = frozenset().union(*(node.outputs[0].sources for node in trace.layers))
    activations = [value for node in trace.nodes for value in node.outputs if value.is_activation]
    if with_labels := [value for value in activations if not value.sources <= network_sources]:
        return with_labels
    consumed = {value for node in trace.nodes for value in node.inputs}
    last_index = trace.layers[-1].outputs[0].index
    return [value for value in activations if value.index >= last_index and value not in consumed]


def _has_equivalent_outputs(trace: Trace, forward_trace: Trace, logits: list[Value]) -> bool:
    """Return whether the step scores the outputs of `forward`, and not a transformation that changes predictions."""
    outputs = analysis.find_outputs(trace, _find_results(trace))
    forward_outputs = analysis.find_outputs(forward_trace, logits)
    if len(outputs) != 1 or len(forward_outputs) != 1:
        return True  # Several heads, of which `forward` returns one.
    actual = outputs[0].tensor.float()
    expected = forward_outputs[0].tensor.float()
    if actual.ndim < 2 and actual.numel() < expected.numel():
        return True  # One score per example, as for an AUROC.
    if _describe_loss(trace).task == "regression":
        return are_close(actual, expected)
    # A temperature changes no prediction.
    return are_close(*(tensor / tensor.abs().max().clamp_min(1e-30) for tensor in (actual, expected)))


def _describe_loss(trace: Trace | None) -> LossInfo:
    return LossInfo() if trace is None else analysis.infer_task(trace, _find_results(trace))
