"""A training batch whose model is the replay of the step's own computation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.embedding import find_layer, transform_first_output
from lightning_adv.adapters.info import ModelInfo
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.callbacks.replay import analysis
from lightning_adv.callbacks.replay.analysis import LossInfo
from lightning_adv.callbacks.replay.program import Program
from lightning_adv.callbacks.replay.step_loss import StepLoss, pack_outputs
from lightning_adv.callbacks.replay.trace import Trace, Value
from lightning_adv.threats import Region
from lightning_adv.utils import batches
from lightning_adv.utils.batches import Path, cast_floats
from lightning_adv.utils.rng import create_keyed_generator


class UnsupportedStepError(ValueError):
    """The attack cannot follow what a step computes."""

    def __init__(self, reason: str, step_name: str = "training_step") -> None:
        super().__init__(f"Cannot attack what {step_name} computes: {reason}")


class PreprocessingInfo(NamedTuple):
    """Properties of the operations between the batch and the network."""

    has_gradient: bool
    keeps_rows_separate: bool
    """Whether row i of the network's input comes from example i alone, which MixUp violates."""


class StepReplay:
    """One traced training step, as a function of its perturbed inputs.

    Args:
        model: The user's module.
        trace: The trace of the step on `batch`, cast to `input_dtype`.
        batch: The batch.
        input_paths: The entries to perturb. `x` is their rows, padded to one shape and concatenated.
        embedding: The name of a layer whose first output is `x` instead.
        input_dtype: The dtype that floating-point entries are cast to before the step.
    """

    def __init__(
        self,
        model: nn.Module,
        trace: Trace,
        batch: Any,
        input_paths: Sequence[Path],
        embedding: str | None,
        input_dtype: torch.dtype | None,
    ) -> None:
        self.model = model
        self.trace = trace
        self.batch = batch
        self.input_paths = input_paths
        self.input_dtype = input_dtype
        self.outputs = analysis.find_outputs(trace, trace.losses)
        self._embedding = None if embedding is None else find_layer(model, embedding)
        self._is_attacking = False
        self._latest_batch = cast_floats(batch, input_dtype)
        self._network = Program(trace, self.outputs)
        self._loss = Program(trace, [analysis.strip_zero_factor(trace, loss) for loss in trace.losses], self.outputs)
        self._preprocessing = Program(trace, trace.find_network_inputs(trace.losses))
        self._validate_trace()
        self.x = self._read_inputs()
        self.preprocessing_info = self._probe_preprocessing()

    @contextmanager
    def substitute_input(self, x: Tensor) -> Iterator[Any]:
        """Yield the batch with which the step sees `x` in place of the clean input."""
        self._is_attacking = x.requires_grad
        if self._embedding is not None:
            with transform_first_output(self._embedding, lambda output: output + (x - self.x).to(output.dtype)):
                yield cast_floats(self.batch, self.input_dtype)
            return
        batch = self.batch
        start = 0
        for path in self.input_paths:
            row_count, *sizes = batches.get_entry(batch, path).shape
            batch = batches.replace_entry(batch, path, x[start : start + row_count, *map(slice, sizes)])
            start += row_count
        self._latest_batch = cast_floats(batch, self.input_dtype)
        yield self._latest_batch

    def restore_uint8(self, batch: Any) -> Any:
        """Round perturbed uint8 inputs toward the clean ones, if the step would treat a float input differently."""
        if not self.trace.reads_uint8_dtype:
            return batch
        for path in self.input_paths:
            clean = batches.get_entry(self.batch, path)
            if clean.dtype == torch.uint8:
                # The margin keeps a perturbation of 8 that was rounded to 7.99999.
                delta = (batches.get_entry(batch, path).detach().float() - clean) * (1 + 1e-4)
                batch = batches.replace_entry(batch, path, (clean + delta.trunc()).clamp(0, 255).to(torch.uint8))
        return batch

    def compute_outputs(self, batch: Any) -> list[Tensor]:
        """Return the network outputs for a batch from `substitute_input`."""
        return self._network.run(batch, for_attack=self._is_attacking, training=self.model.training)

    def compute_loss(self, outputs: list[Tensor]) -> Tensor:
        """Return the step's scalar loss for the network outputs of the latest input, which can be its target too."""
        losses = self._loss.run(
            self._latest_batch, outputs, for_attack=self._is_attacking, training=self.model.training
        )
        return torch.stack([loss.sum() for loss in losses]).sum()

    def compute_network_inputs(self, batch: Any) -> list[Tensor]:
        """Return what the first layers receive for a batch from `substitute_input`."""
        return self._preprocessing.run(batch)

    def _probe_preprocessing(self) -> PreprocessingInfo:
        """Differentiate a random half of the rows of the network's inputs with respect to `x`."""
        if self._embedding is not None or not self.x.is_floating_point():
            return PreprocessingInfo(has_gradient=True, keeps_rows_separate=not self.trace.draws_random_numbers)
        generator = create_keyed_generator(self.x.device, "rows")
        is_selected = torch.randperm(len(self.x), generator=generator, device=self.x.device) % 2 == 0
        x = self.x.detach().requires_grad_()
        with torch.enable_grad(), self.substitute_input(x) as batch:
            inputs = [tensor for tensor in self.compute_network_inputs(batch) if tensor.requires_grad]
            if not inputs:
                return PreprocessingInfo(has_gradient=False, keeps_rows_separate=False)
            has_row_per_example = all(tensor.shape[:1] == x.shape[:1] for tensor in inputs)
            if has_row_per_example:
                inputs = [tensor[is_selected] for tensor in inputs]
            weights = [torch.empty_like(tensor).normal_(generator=generator) for tensor in inputs]
            (gradient,) = torch.autograd.grad(inputs, x, weights, materialize_grads=True)
        gradient = gradient.nan_to_num(0)
        return PreprocessingInfo(bool(gradient.any()), has_row_per_example and not gradient[~is_selected].any())

    def _validate_trace(self) -> None:
        for node in self.trace.select_nodes(self.trace.losses):
            is_detached_layer = isinstance(node.function, nn.Module) and not node.outputs[0].sources
            if node.has_untraced_input or (self.trace.exports_data and is_detached_layer):
                raise UnsupportedStepError(
                    "part of the loss is computed outside torch, as in NumPy or a C++ extension. Move that part into "
                    "the dataset, or pass replay=False to attack forward()."
                )

    def _read_inputs(self) -> Tensor:
        if self._embedding is not None:
            calls = [node for node in self._network.nodes if node.function is self._embedding]
            inputs = [node.outputs[0].tensor for node in calls[:1]]
        else:
            inputs = [batches.get_entry(self.batch, path) for path in self.input_paths]
        if len({tensor.ndim for tensor in inputs}) != 1:
            shapes = [tuple(tensor.shape) for tensor in inputs]
            raise UnsupportedStepError(
                f"its inputs have the shapes {shapes}, and one attack needs a single number of dimensions. Choose the "
                "input with input_key=, or the layer with embedding=."
            )
        shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in inputs), strict=True)]
        x = torch.cat([_pad_with_edge(tensor, shape) for tensor in inputs]).detach()
        is_continuous = x.is_floating_point() or x.dtype == torch.uint8
        return x.to(torch.promote_types(x.dtype, torch.float32)) if is_continuous else x


@dataclass(eq=False)
class ReplayedBatch(BoundBatch):
    """A `BoundBatch` that replays a step. A subset of its rows replays the whole batch, with the other rows clean."""

    replay: StepReplay = field(kw_only=True)
    rows: Tensor | None = field(default=None, kw_only=True)
    """The indices of this subset in `replay.x`."""

    @cached_property
    def region(self) -> Region:
        assert self.threat is not None
        return self.threat.around(self.x)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        subset = super().__getitem__(rows)
        subset.rows = (torch.arange(len(self), device=self.x.device) if self.rows is None else self.rows)[rows]
        return subset

    @contextmanager
    def substitute_input(self, x: Tensor) -> Iterator[Any]:
        full_x = x if self.rows is None else self.replay.x.index_copy(0, self.rows, x)
        with self.replay.substitute_input(full_x) as batch:
            yield batch

    def call_model(self, batch: Any) -> Tensor:
        return self.join_outputs(self.replay.compute_outputs(batch))

    def join_outputs(self, outputs: Sequence[Tensor]) -> Tensor:
        """Return the step's network outputs as one tensor with a row per example."""
        if isinstance(self.head, StepLoss):
            return pack_outputs(outputs, len(self))
        return outputs[0] if self.rows is None else outputs[0][self.rows]


def bind_replay(replay: StepReplay, options: dict[str, Any]) -> ReplayedBatch:
    """Bind a replay with a standard task if one matches the step's loss, and otherwise with that loss itself.

    Args:
        replay: The traced step.
        options: The user's `label_key`, `task` and `ignore_index`, each of which can be `None`.
    """
    loss_infos = [analysis.describe_loss(replay.trace, output, replay.trace.losses) for output in replay.outputs]
    bound = _bind_standard_task(replay, loss_infos[0], options) if len(loss_infos) == 1 else None
    if bound is None:
        task = StepLoss([output.tensor for output in replay.outputs], loss_infos, replay.compute_loss)
        info = ModelInfo(task=task, class_count=1, supports_any_batch_size=False)
        adapter = ModelAdapter(replay.model, info=info, check_gradient=False, input_dtype=replay.input_dtype)
        bound = adapter.bind((replay.x, replay.x.new_zeros(len(replay.x), dtype=torch.long)))
    attributes = {attribute.name: getattr(bound, attribute.name) for attribute in fields(bound)}
    info = replace(bound.info, supports_any_batch_size=False, output_kind="logits")
    attributes.update(batch=replay.batch, input_path=replay.input_paths[0], info=info)
    return ReplayedBatch(**attributes, replay=replay)


def matches_task(trace: Trace, output: Value, bound: BoundBatch, batch: Any) -> bool:
    """Return whether the traced loss of `output` is equivalent to the task and labels of `bound`."""
    # At uniform predictions, one-vs-rest losses on a one-hot encoding would pass for the cross-entropy.
    loss_task = analysis.describe_loss(trace, output, trace.losses).task
    if loss_task in ("multilabel", "regression") and bound.head.name == "multiclass":
        return False
    # An output of another shape fails in the task's loss.
    with suppress(RuntimeError, ValueError, IndexError):
        return analysis.matches_standard_loss(
            trace,
            cast_floats(batch, bound.adapter.input_dtype),
            output,
            lambda probe: bound.head.loss(bound.read_output(probe), bound.y),
            is_regression=bound.head.name == "regression",
        )
    return False


def _bind_standard_task(replay: StepReplay, loss_info: LossInfo, options: dict[str, Any]) -> BoundBatch | None:
    (output,) = replay.outputs
    if (
        loss_info.takes_probabilities
        or not replay.x.is_floating_point()
        or not replay.preprocessing_info.keeps_rows_separate
    ):
        return None
    candidates = []
    if loss_info.labels is not None and loss_info.labels.sources.isdisjoint(replay.input_paths):
        candidates.append(loss_info.labels.tensor)
    with suppress(ValueError):
        candidates.append(batches.get_entry(replay.batch, batches.find_label(replay.batch, options["label_key"])))
    for labels in candidates:
        # The adapter only has to read the shape of the recorded output, so it makes no pass through the model.
        adapter = ModelAdapter(
            replay.model,
            partial(_return_constant, output.tensor.detach()),
            task=options["task"] or loss_info.task,
            ignore_index=loss_info.ignore_index if options["ignore_index"] is None else options["ignore_index"],
            input_dtype=replay.input_dtype,
            check_gradient=False,
        )
        with suppress(ValueError, RuntimeError, TypeError):
            bound = adapter.bind((replay.x, labels.detach()))
            if matches_task(replay.trace, output, bound, replay.batch):
                return bound
    return None


def _pad_with_edge(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Pad all dimensions but the first to `shape` by repeating the last entry, which keeps the values in bounds."""
    for dim in range(1, tensor.ndim):
        if tensor.shape[dim] < shape[dim]:
            tensor = tensor.index_select(
                dim, torch.arange(shape[dim], device=tensor.device).clamp_max(tensor.shape[dim] - 1)
            )
    return tensor


def _return_constant(output: Tensor, module: nn.Module, batch: Any) -> Tensor:
    return output[: len(batch[0])]
