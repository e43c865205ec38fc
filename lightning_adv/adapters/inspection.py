"""Finds out, with a few passes on the first batch, how to call a model and what its outputs are."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.bpda import GradientRecoveryMode
from lightning_adv.adapters.info import ModelInfo
from lightning_adv.adapters.logit_recovery import LogitRecoveryMode, LogitSource, OutputKind
from lightning_adv.adapters.outputs import ends_in_layer, find_logits_path, infer_layout, select_output, walk_graph
from lightning_adv.tasks import Dense, Multiclass, Multilabel, infer_task
from lightning_adv.tasks.inference import sums_to_one
from lightning_adv.tasks.labels import mark_ignored_labels
from lightning_adv.utils import batches
from lightning_adv.utils.rng import create_keyed_generator, use_model_rng
from lightning_adv.utils.torch_compat import is_reentrant_checkpoint

SAMPLE_SIZE = 4
"""The number of examples in an inspection pass."""

# An activation's input at which it has saturated, while its exponential is still finite in float16.
_SATURATING_INPUT = 10.0
_RANGE_TOLERANCE = 1e-3

type _GraphMode = Literal["graph", "repaired_graph", "no_graph"]


@dataclass
class _Pass:
    """The result of one inspection pass."""

    bound: BoundBatch
    graph_mode: _GraphMode
    output: Any
    recovery: LogitRecoveryMode
    draws_random_numbers: bool


def inspect_model(bound: BoundBatch) -> ModelInfo:
    """Return the `ModelInfo` for a batch that is not yet embedded or validated. Requires `preserve_model_state`."""
    adapter = bound.adapter
    first_pass = _find_working_pass(bound)
    sample = first_pass.bound
    if adapter.output_key is None:
        output_path = find_logits_path(first_pass.output, mark_ignored_labels(bound.y, adapter.ignore_index))
    else:
        output_path = batches.find_entry(first_pass.output, adapter.output_key, (), 0, "output")
    values = select_output(first_pass.output, output_path)
    layout = infer_layout(values, bound.y[: len(sample)], adapter.task, _ends_in_linear(adapter.model))
    has_checkpoint = any(map(is_reentrant_checkpoint, walk_graph(values.grad_fn)))
    info = replace(
        sample.info,
        output_path=output_path,
        output_layout=layout,
        calls_autograd=first_pass.recovery.calls_autograd,
        needs_gradient_repair=first_pass.graph_mode == "repaired_graph" or has_checkpoint,
        # Lazy modules draw their initial weights in the first pass only.
        draws_random_numbers=first_pass.draws_random_numbers and _run_pass(sample, "no_graph").draws_random_numbers,
        needs_gradient_check=True,
    )
    outputs = replace(sample, info=info).arrange_output(values).detach()
    batch_outputs = outputs[:1].expand(len(bound), *outputs.shape[1:])
    task = infer_task(batch_outputs, bound.y, adapter.task, ignore_index=adapter.ignore_index)
    is_binary_map = isinstance(task, Dense) and outputs.shape[1] == 1
    info = replace(
        info,
        task=task,
        class_count=2 if is_binary_map else outputs.shape[1],
        has_binary_outputs=is_binary_map or isinstance(task, Multilabel),
    )
    if not isinstance(task, Multiclass | Multilabel | Dense):
        return info
    sample = replace(sample, info=info)
    source = first_pass.recovery.get_source(values)
    if source is None:
        return replace(info, output_kind=_classify_untracked_outputs(sample, values, outputs))
    return replace(info, output_kind=_classify_tracked_outputs(sample, source, outputs))


def _find_working_pass(bound: BoundBatch) -> _Pass:
    """Try the ways to call the model in order of likelihood, and raise the first full-batch error if none works."""
    errors: list[Exception] = []
    for candidate in _generate_candidates(bound):
        for graph_mode in ("graph", "repaired_graph", "no_graph"):
            try:
                return _run_pass(candidate, graph_mode)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                if graph_mode == "no_graph" and not candidate.info.supports_any_batch_size:
                    errors.append(error)
    raise _explain_failure(errors[0], bound.x) from errors[0]


def _generate_candidates(bound: BoundBatch) -> Iterator[BoundBatch]:
    for is_divisible, call_style in product((True, False), bound.adapter.forward.get_call_styles()):
        sample = bound[:SAMPLE_SIZE] if is_divisible else bound
        info = replace(bound.info, supports_any_batch_size=is_divisible, call_style=call_style)
        yield replace(sample, info=info)
        # The modules behind a function are known only after its first call.
        for dtype in _get_cast_dtypes(bound):
            yield replace(sample, info=replace(info, input_dtype=dtype))


def _get_cast_dtypes(bound: BoundBatch) -> list[torch.dtype]:
    """Return the weight dtypes that differ from the input's, where one of the two has 16 bits."""
    model = bound.adapter.model
    modules = (model, *getattr(model, "discovered_modules", ()))
    dtypes = {weight.dtype for module in modules for weight in module.parameters() if weight.is_floating_point()}
    dtypes.discard(bound.input_dtype)
    return sorted((dtype for dtype in dtypes if 2 in (dtype.itemsize, bound.input_dtype.itemsize)), key=str)


def _run_pass(bound: BoundBatch, graph_mode: _GraphMode, forced_input: float | None = None) -> _Pass:
    has_graph = graph_mode != "no_graph"
    batch = batches.map_tensors(bound.batch, torch.clone)
    with torch.set_grad_enabled(has_graph):
        if bound.x.is_floating_point():
            x = bound.x.detach().requires_grad_(has_graph).clone()
            batch = batches.replace_entry(batch, bound.input_path, x)
        batch = batches.cast_floats(batch, bound.adapter.input_dtype or bound.info.input_dtype)
        with (
            use_model_rng() as rng_mode,
            GradientRecoveryMode(restore_graph=False) if graph_mode == "repaired_graph" else nullcontext(),
            LogitRecoveryMode(bound.info.has_binary_outputs, forced_input) as recovery,
        ):
            output = bound.call_model(batch)
    return _Pass(bound, graph_mode, output, recovery, rng_mode is not None and rng_mode.draw_count > 0)


def _compute_outputs(bound: BoundBatch, forced_input: float | None = None) -> Tensor:
    output = _run_pass(bound, "no_graph", forced_input).output
    return bound.arrange_output(select_output(output, bound.info.output_path))


def _classify_tracked_outputs(sample: BoundBatch, source: LogitSource, outputs: Tensor) -> OutputKind:
    """Classify outputs that were computed from a softmax, a sigmoid or a similar activation."""
    if not sample.info.has_binary_outputs:
        if source.activation == "log_softmax" and not source.is_processed:
            return "logits"
        if source.activation in ("tanh", "softplus"):
            return "bounded_logits"
        return "log_probabilities" if (outputs < 0).any() else "probabilities"
    # The threshold follows from the range of the outputs, whose ends a saturated activation reveals.
    extremes = [_compute_outputs(sample, sign * _SATURATING_INPUT) for sign in (-1, 1)]
    values = torch.cat([outputs, *extremes])
    is_negative = bool((values < -_RANGE_TOLERANCE).any())
    if is_negative:
        return "bounded_logits" if (values > _RANGE_TOLERANCE).any() else "log_probabilities"
    if not (values > 1 + _RANGE_TOLERANCE).any():
        return "probabilities"
    return "scaled_probabilities" if source.is_exact else "bounded_logits"


def _classify_untracked_outputs(sample: BoundBatch, values: Tensor, outputs: Tensor) -> OutputKind:
    """Classify outputs whose last steps were not seen, as in NumPy, by their range.

    Logits can lie in [0, 1] by chance, but they leave that range on extreme inputs or come out of a layer.
    """
    if ends_in_layer(values):
        return "logits"
    is_binary = sample.info.has_binary_outputs
    has_logarithm = is_binary and any("Log" in node.name() for node in walk_graph(values.grad_fn))
    is_logarithmic = has_logarithm and bool((outputs <= 0).all())

    def is_in_range(candidates: Tensor) -> bool:
        probabilities = candidates.exp() if is_logarithmic else candidates
        if is_binary:
            return not ((probabilities < 0) | (probabilities > 1 + _RANGE_TOLERANCE)).any()
        return sums_to_one(probabilities.nan_to_num(1 / probabilities.shape[1]))

    if not is_in_range(outputs) or not all(map(is_in_range, _probe_extreme_inputs(sample))):
        return "logits"
    return "log_probabilities" if is_logarithmic else "probabilities"


def _probe_extreme_inputs(sample: BoundBatch) -> list[Tensor]:
    if not sample.x.is_floating_point():
        return []
    results = []
    noise = torch.empty_like(sample.x).normal_(generator=create_keyed_generator(sample.x.device))
    for scale in (-4, 4, -100, 100):
        # A model may reject inputs outside its domain.
        with suppress(AssertionError, IndexError, ValueError), np.errstate(all="ignore"):
            results.append(_compute_outputs(replace(sample, x=scale * (sample.x + noise))))
    return results


def _ends_in_linear(model: nn.Module) -> bool:
    layers = [module for module in model.modules() if next(module.parameters(recurse=False), None) is not None]
    return bool(layers) and isinstance(layers[-1], nn.Linear)


def _explain_failure(error: Exception, x: Tensor) -> Exception:
    if not isinstance(error, RuntimeError | TypeError | ValueError | LookupError | AttributeError):
        raise error
    return RuntimeError(
        f"Computing logits for an input of shape {tuple(x.shape)} failed with {type(error).__name__}: {error}\n"
        "The attack calls the module on the batch's input. If forward() is missing or takes something else, pass "
        "forward= with the name of a method from that input to logits, or with a function of (module, batch)."
    )
