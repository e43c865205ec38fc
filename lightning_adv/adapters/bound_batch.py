"""One batch and a model, as the function from a perturbed input to logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from lightning_adv.adapters.bpda import BPDAMode, GradientRecoveryMode, repair_custom_backward
from lightning_adv.adapters.embedding import transform_first_output
from lightning_adv.adapters.info import ModelInfo
from lightning_adv.adapters.logit_recovery import LogitRecoveryMode, recover_logits
from lightning_adv.adapters.outputs import arrange_logits, select_output
from lightning_adv.tasks import Task
from lightning_adv.threats import Region, Threat
from lightning_adv.utils import batches
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.rng import use_model_rng
from lightning_adv.utils.torch_compat import force_eager

if TYPE_CHECKING:
    from lightning_adv.adapters.model import ModelAdapter


@dataclass(eq=False)
class BoundBatch:
    """A batch that `ModelAdapter.bind` has validated."""

    adapter: ModelAdapter
    batch: Any
    """The batch in the structure that the loader returned."""
    input_path: batches.Path
    label_path: batches.Path
    x: Tensor
    """The tensor that is perturbed: the input, or the output of the embedding layer. Shape: (batch_size, ...)."""
    y: Tensor
    """The labels in the format of `head`. Shape: (batch_size, ...)."""
    threat: Threat | None
    info: ModelInfo
    bpda: bool = False
    """Whether gradients bypass rounding and thresholds. Passes without gradients are unaffected."""

    @property
    def head(self) -> Task:
        """The task, which provides the losses and the success criterion."""
        return self.info.task

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype in which the model receives the input."""
        stored = batches.get_entry(self.batch, self.input_path)
        default = stored.dtype if stored.is_floating_point() else self.x.dtype
        return self.adapter.input_dtype or self.info.input_dtype or default

    @cached_property
    def region(self) -> Region:
        """The allowed set of `threat` around `x`."""
        assert self.threat is not None
        stored = batches.get_entry(self.batch, self.input_path)
        if self.adapter.embedding is not None or stored.dtype == self.x.dtype:
            return self.threat.around(self.x)
        # The bounds are checked with the rounding tolerance of the dtype in which the batch arrived.
        self.threat.around(stored)
        return self.threat.around(self.x, check_bounds=False)

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """Return the examples at `rows`."""
        subset = replace(self, batch=batches.select_rows(self.batch, len(self), rows), x=self.x[rows], y=self.y[rows])
        if "region" in vars(self):
            subset.region = self.region[rows]
        return subset

    def take_first(self, count: int) -> Self:
        """Return the first `count` examples, or all of them if the model cannot take another batch size."""
        return self[:count] if self.info.supports_any_batch_size else self

    def with_options(self, region: Region | None = None, **fields: Any) -> Self:
        """Return a copy with other `fields`, such as `bpda` or `info`. It keeps the region unless `threat` changes."""
        copy = replace(self, **fields)
        if region is None and "threat" not in fields:
            region = vars(self).get("region")
        if region is not None:
            copy.region = region
        return copy

    def logits(self, x: Tensor) -> Tensor:
        """Return the logits at `x`, in the model's current mode. Shape: (batch_size, num_classes, *positions).

        If the model ends in a softmax or sigmoid, they are its input. For regression they are the outputs.
        """
        info = self.info
        needs_recovery = (self.bpda or info.restores_graph or info.needs_gradient_repair) and x.requires_grad
        if not needs_recovery and info.output_kind == "logits":
            with self.substitute_input(x) as batch:
                return self.read_output(self.call_model(batch))
        with self.substitute_input(x) as batch, ExitStack() as stack:
            if needs_recovery:
                stack.enter_context(force_eager())
                stack.enter_context(BPDAMode(x) if self.bpda else GradientRecoveryMode(info.restores_graph))
            read = stack.enter_context(self.capture_logits())
            output = self.call_model(batch)
        logits = read(output)
        if needs_recovery:
            repair_custom_backward(logits, self.bpda)
        return logits

    def eval_logits(self, x: Tensor | None = None) -> Tensor:
        """Return `logits` at `x` or at the clean input, in eval mode and without an autograd graph."""
        with preserve_model_state(self.adapter.model, self.x.device):
            return self.logits((self.x if x is None else x).clone())

    def compute_outputs(self, x: Tensor) -> Tensor:
        """Return the outputs at `x` in the shape of `logits`, without undoing a final softmax or sigmoid."""
        with self.substitute_input(x) as batch:
            return self.read_output(self.call_model(batch))

    def compute_batch_logits(self, batch: Any) -> Tensor:
        """Return `logits` for a batch that `substitute_input` yielded."""
        with self.capture_logits() as read:
            output = self.call_model(batch)
        return read(output)

    def get_model_input(self, x: Tensor) -> Tensor:
        """Return the input entry of the batch that `substitute_input(x)` yields: `x` or the unchanged token ids."""
        if self.adapter.embedding is not None:
            return batches.get_entry(self.batch, self.input_path)
        dtype = self.input_dtype
        return x if x.dtype == dtype else x.to(dtype)

    @contextmanager
    def substitute_input(self, x: Tensor) -> Iterator[Any]:
        """Yield the batch to pass to the model so that it receives `x`, cast to the dtype that it requires."""
        batch = self.batch
        if (dtype := self.adapter.input_dtype or self.info.input_dtype) is not None:
            batch = batches.cast_floats(batch, dtype)
        if self.adapter.embedding is None:
            yield batches.replace_entry(batch, self.input_path, self.get_model_input(x))
            return
        # The perturbation is added to the output, so that the embedding weights still receive their gradient.
        with transform_first_output(self.adapter.embedding, lambda output: (output + (x - self.x)).to(output.dtype)):
            yield batch

    def call_model(self, batch: Any) -> Any:
        """Return the model's unprocessed output for a batch that `substitute_input` yielded."""
        info = self.info
        if info.calls_autograd:
            batch = _require_input_gradient(batch, self.input_path)
        function, args, kwargs = self.adapter.forward.build_call(
            batch, self.input_path, self.label_path, info.call_style
        )
        if not info.calls_autograd and not info.draws_random_numbers:
            return function(*args, **kwargs)
        with (
            torch.enable_grad() if info.calls_autograd else nullcontext(),
            use_model_rng() if info.draws_random_numbers else nullcontext(),
        ):
            return function(*args, **kwargs)

    def read_output(self, output: Any) -> Tensor:
        """Return the outputs in the shape of `logits`, given the model's unprocessed `output` for this batch."""
        return self.head.align_logits(self.arrange_output(select_output(output, self.info.output_path)), self.y)

    def arrange_output(self, values: Tensor) -> Tensor:
        """Return a tensor from the model's output with the examples in dimension 0 and the classes in dimension 1."""
        if self.info.calls_autograd and not torch.is_grad_enabled():
            values = values.detach()
        if values.is_cuda and not torch.is_grad_enabled():
            values = values.clone()  # A model that is replayed as a CUDA graph overwrites its output in the next call.
        values = arrange_logits(values, self.info.output_layout)
        batch_size = self.x.shape[0]
        if values.shape[0] == batch_size:
            return values
        if batch_size == 1 and values.shape[1:] == (1,):  # `squeeze()` has removed the batch dimension.
            return values.T
        raise ValueError(
            f"The model returned {len(values)} rows of logits for {batch_size} examples. Pass forward= with a method "
            "that returns one row per example."
        )

    @contextmanager
    def capture_logits(self) -> Iterator[Callable[[Any], Tensor]]:
        """Yield a function that returns the logits of an output that the model computes within the block."""
        if self.info.output_kind == "logits":
            yield self.read_output
            return
        with force_eager(), LogitRecoveryMode(self.info.has_binary_outputs) as mode:
            yield partial(self._recover_logits, mode)

    def _recover_logits(self, mode: LogitRecoveryMode, output: Any) -> Tensor:
        values = select_output(output, self.info.output_path)
        source = mode.get_source(values)
        if source is not None:
            source = source._replace(logits=self.arrange_output(source.logits.reshape(values.shape)))
        logits = recover_logits(
            self.arrange_output(values), source, self.info.output_kind, self.info.has_binary_outputs
        )
        return self.head.align_logits(logits, self.y)


def concatenate_bound_batches(bound_batches: Sequence[BoundBatch]) -> BoundBatch:
    """Join batches of one adapter whose `batches.get_layout` is equal."""
    first = bound_batches[0]
    batch = batches.concatenate([bound.batch for bound in bound_batches], len(first))
    if first.adapter.embedding is None:
        x = batches.get_entry(batch, first.input_path).detach().to(first.x.dtype)
    else:
        x = torch.cat([bound.x for bound in bound_batches])
    return replace(first, batch=batch, x=x, y=torch.cat([bound.y for bound in bound_batches]))


def _require_input_gradient(batch: Any, input_path: batches.Path) -> Any:
    """Return a batch whose input the model can differentiate with respect to."""
    x = batches.get_entry(batch, input_path)
    if x.requires_grad or not x.is_floating_point():
        return batch
    return batches.replace_entry(batch, input_path, x.detach().requires_grad_())
