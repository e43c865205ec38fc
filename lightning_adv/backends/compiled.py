"""The backend that runs attacks through `torch.compile`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.backends.base import Backend, BackendConfig, CompiledStep
from lightning_adv.backends.loss_scaling import get_row_scales, needs_loss_scaling
from lightning_adv.maximization.base import Score
from lightning_adv.maximization.stepper import take_projected_step
from lightning_adv.tasks.objectives import Loss
from lightning_adv.threats import NormBallRegion
from lightning_adv.utils import batches
from lightning_adv.utils.logging import logger
from lightning_adv.utils.torch_compat import get_untraceable_errors

# Compiled graphs are shared by all models of a process, so that a second run or a copy of a model reuses them.
_COMPILE_OPTIONS: dict[str, Any] = {"recompile_limit": 256}


class CompiledBackend(Backend):
    """Compiles a step of projected ascent into one graph: forward pass, input gradient, step and projection.

    On CUDA the graph is replayed as a CUDA graph. Weights, labels, radii and step sizes are its inputs, so none of them
    causes a recompilation. Its shapes are static: a smaller batch is padded to the largest batch size so far.

    Other attacks, other input shapes and models with graph breaks get only their forward pass compiled.

    Attributes:
        is_traceable: `False` once the step has turned out not to fit into one graph.
    """

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.is_traceable = True
        self._shape: torch.Size | None = None

    @contextmanager
    def prepare(self, bound: BoundBatch) -> Iterator[None]:
        shape = bound.x.shape
        if self._shape is None or (shape[1:] == self._shape[1:] and shape[0] > self._shape[0]):
            self._shape = shape
        # A compiled backward pass computes the gradient of every weight that requires one.
        weights = [weight for weight in bound.adapter.model.parameters() if weight.requires_grad and weight.is_leaf]
        try:
            for weight in weights:
                weight.requires_grad = False
            yield
        finally:
            for weight in weights:
                weight.requires_grad = True

    def compute_logits(self, bound: BoundBatch, point: Tensor) -> Tensor:
        return _compile_forward()(bound, point, self.config.dtype)

    def compile_step(
        self, bound: BoundBatch, loss: Loss, reference: Any, region: NormBallRegion
    ) -> CompiledStep | None:
        assert self._shape is not None
        row_count, padded_count = len(bound), self._shape[0]
        if not self.is_traceable:
            return None
        if bound.x.shape[1:] != self._shape[1:] or row_count > padded_count:
            return None
        if row_count < padded_count and not bound.info.supports_any_batch_size:
            return None
        rows: Any = slice(None)
        if row_count < padded_count:
            rows = torch.arange(padded_count, device=bound.x.device) % row_count
            bound = bound[rows]
            region = region[rows]
            reference = batches.map_tensors(reference, lambda tensor: tensor[rows])
        # A region caches tensors on its first projection, which must not be outputs of the graph.
        region.project(region.center)
        rescales = needs_loss_scaling(bound)
        compiled = _compile_ascent_step(bound.x.is_cuda)

        def run_step(point: Tensor, step_size: Tensor) -> Any:
            if step_size.ndim and len(step_size) > 1:
                step_size = step_size[rows]
            arguments = bound, loss, reference, region, point[rows].contiguous(), step_size, self.config.dtype, rescales
            try:
                outputs = compiled(*arguments)
            except get_untraceable_errors() as error:
                self.is_traceable = False
                logger.info(f"Compiling only the forward pass, because of a graph break: {str(error).splitlines()[0]}")
                return None
            # The next replay of a CUDA graph overwrites its outputs.
            return batches.map_tensors(outputs, lambda tensor: tensor[:row_count].clone())

        return run_step


@cache
def _compile_forward() -> Any:
    return torch.compile(_compute_logits, **_COMPILE_OPTIONS)


@cache
def _compile_ascent_step(use_cuda_graph: bool) -> Any:
    mode = "reduce-overhead" if use_cuda_graph else None
    return torch.compile(_compute_ascent_step, fullgraph=True, dynamic=False, mode=mode, **_COMPILE_OPTIONS)


def _compute_logits(bound: BoundBatch, point: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None:
        return bound.logits(point)
    with torch.autocast(point.device.type, dtype, cache_enabled=False):
        return bound.logits(point)


def _compute_ascent_step(
    bound: BoundBatch,
    loss: Loss,
    reference: Any,
    region: NormBallRegion,
    point: Tensor,
    step_size: Tensor,
    dtype: torch.dtype | None,
    rescales: bool,
) -> tuple[Tensor, Tensor | Score, Tensor]:
    def compute_total_loss(logits: Tensor) -> Tensor:
        output = loss(logits, reference)
        return (output.value if isinstance(output, Score) else output).sum()

    logits, backward = torch.func.vjp(lambda x: _compute_logits(bound, x.clone(), dtype), region.as_input(point))[:2]
    logit_gradient = torch.func.grad(compute_total_loss)(logits)
    if rescales:  # The direction of ascent does not depend on the scale of an example's gradient.
        logit_gradient = logit_gradient / get_row_scales(logit_gradient)
    (gradient,) = backward(logit_gradient)
    return logits, loss(logits, reference), take_projected_step(region, point, gradient.to(point.dtype), step_size)
