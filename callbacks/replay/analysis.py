"""Finding the inputs, the network outputs and the kind of loss in a trace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_adv.callbacks.replay.program import Program
from lightning_adv.callbacks.replay.trace import Node, Trace, Value
from lightning_adv.tasks import infer_task_from_loss
from lightning_adv.tasks.base import TaskName
from lightning_adv.utils import batches
from lightning_adv.utils.batches import Key, Path

_LINK_FUNCTIONS: dict[str, TaskName] = {
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), "multiclass"),
    **dict.fromkeys(("sigmoid", "sigmoid_", "log_sigmoid"), "multilabel"),
}
_TRANSPOSE_NAMES = frozenset({"transpose", "permute", "movedim"})
_JOIN_NAMES = frozenset({"cat", "concat", "concatenate", "stack", "vstack"})
_MIN_COSINE = 0.999

# Below 0.5, so that a probability stays within (0, 1).
_PROBE_STEP = 0.4


@dataclass(frozen=True)
class LossInfo:
    """What the operations between one network output and the loss reveal."""

    task: TaskName | None = None
    takes_probabilities: bool = False
    ignore_index: int | None = None
    labels: Value | None = None
    """The target of the loss function, if that is one of torch's and the target does not depend on parameters."""


def strip_zero_factor(trace: Trace, loss: Value) -> Value:
    """Return `loss` without a final multiplication by 0, which only switches the update off."""
    node = trace.get_producer(loss)
    if node.name not in ("mul", "__mul__", "__rmul__"):
        return loss
    has_zero = any(isinstance(arg, int | float) and arg == 0 for arg in node.args)
    return node.inputs[0] if has_zero and node.inputs else loss


def find_outputs(trace: Trace, results: Sequence[Value]) -> list[Value]:
    """Return the network outputs that `results` are computed from.

    If one tensor carries all dependence on the network, that is the last such tensor before any softmax, sigmoid or
    use of the labels. Otherwise they are the outputs of the last layers.
    """
    layers = {node for node in trace.select_nodes(results) if node.is_layer}
    network_sources = frozenset().union(*(node.outputs[0].sources for node in layers))
    frontier = {value for value in results if value.is_activation}
    bottlenecks: list[Value] = []
    while True:
        if len(frontier) == 1:
            bottlenecks += frontier
        expandable = [value for value in frontier if trace.get_producer(value) not in layers]
        if not expandable:
            break
        latest = max(expandable, key=lambda value: value.index)
        frontier.remove(latest)
        frontier.update(value for value in trace.get_producer(latest).inputs if value.is_activation)
    output = None
    for value in reversed(bottlenecks):
        node = trace.get_producer(value)
        is_score = value.tensor.ndim > 0 and value.tensor.is_floating_point() and value.sources <= network_sources
        if not is_score or node.name in _LINK_FUNCTIONS:
            break
        if output is None or not (node.is_reshape or node.name in _TRANSPOSE_NAMES):
            output = value
    return sorted(frontier, key=lambda value: value.index) if output is None else [output]


def describe_loss(trace: Trace, output: Value, results: Sequence[Value]) -> LossInfo:
    """Classify the loss that `results` compute from `output`."""
    reached = {output}
    nodes = []
    for node in trace.select_nodes(results):
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            nodes.append(node)
    names = [node.name for node in nodes]
    link = next((_LINK_FUNCTIONS[name] for name in names if name in _LINK_FUNCTIONS), None)
    takes_probabilities = link is None and not {"log", "binary_cross_entropy"}.isdisjoint(names)
    for node in nodes:
        if (task := infer_task_from_loss(node.function)) is not None:
            labels = next((value for value in node.inputs if value.is_data), None)
            ignore_index = node.kwargs.get("ignore_index", -100)
            if task == "multilabel" and link == "multiclass":  # The binary cross-entropy of one softmax output.
                return LossInfo(link)
            return LossInfo(task, takes_probabilities, None if ignore_index == -100 else ignore_index, labels)
    if link is None and not takes_probabilities and any(map(_is_residual, nodes)):
        return LossInfo("regression")
    return LossInfo(link, takes_probabilities)


def infer_task(trace: Trace, results: Sequence[Value]) -> LossInfo:
    """Describe the step's only network output, as far as that applies to the labels in the batch."""
    outputs = find_outputs(trace, results)
    if len(outputs) != 1:
        return LossInfo()
    loss_info = describe_loss(trace, outputs[0], results)
    # A squared error or a sigmoid loss on the one-hot encoding of class indices still trains a multiclass model.
    has_label_per_output = any(value.tensor.numel() == outputs[0].tensor.numel() for value in trace.entries.values())
    return loss_info if loss_info.task == "multiclass" or has_label_per_output else replace(loss_info, task=None)


def matches_standard_loss(
    trace: Trace, batch: Any, output: Value, compute_loss: Callable[[Tensor], Tensor], is_regression: bool
) -> bool:
    """Return whether the step's loss drives each example's outputs in the same direction as `compute_loss` does.

    For a classifier the gradients are compared at uniform predictions. There, class weights, label smoothing, focal
    and hinge losses only rescale each example's cross-entropy gradient, while mixed or different labels turn it. A
    penalty on the logits has no gradient there, and is detected at a prediction that favors the label.
    """
    losses = [strip_zero_factor(trace, loss) for loss in trace.losses]
    program = Program(trace, losses, [output])
    recorded = output.tensor.detach()
    standard_probe = recorded if is_regression else torch.zeros_like(recorded)
    expected = _compute_gradient(compute_loss, standard_probe)

    def compute_step_loss(probe: Tensor) -> Tensor:
        return torch.stack([loss.sum() for loss in program.run(batch, [probe])])

    # 0.5 is the uniform prediction of a network that returns probabilities.
    for probe in [recorded] if is_regression else [standard_probe, standard_probe + 0.5]:
        gradient = _compute_gradient(compute_step_loss, probe)
        # The negative log-likelihood lacks the softmax's term, which is the same for all classes.
        centered = gradient - gradient.mean(1, keepdim=True) if gradient.ndim > 1 else gradient
        if _are_parallel(gradient, expected) or _are_parallel(centered, expected):
            return is_regression or _keeps_decreasing(compute_step_loss, probe, expected)
    return False


def _keeps_decreasing(compute_loss: Callable[[Tensor], Tensor], probe: Tensor, gradient: Tensor) -> bool:
    """Return whether a loss still falls along `-gradient` a step away from `probe`, where a strong penalty rises."""
    direction = gradient / gradient.abs().max().clamp_min(torch.finfo(gradient.dtype).tiny)
    return not (_compute_gradient(compute_loss, probe - _PROBE_STEP * direction) * direction).sum() < 0


def find_input_paths(
    trace: Trace, results: Sequence[Value], batch: Any, input_key: Key | None, loader_paths: Sequence[Path] = ((),)
) -> list[Path]:
    """Return the batch entries to perturb: the main input of each loader, and further views of the same shape.

    Args:
        trace: A trace of a step.
        results: The values whose inputs are sought.
        batch: The step's batch.
        input_key: The user's choice, which excludes all other entries.
        loader_paths: Where each loader's batch is inside `batch`.
    """
    if input_key is not None:
        return [batches.find_input(batch, input_key)]
    reached = {path for value in trace.find_network_inputs(results) for path in value.sources}
    tensors = {path: value.tensor for path, value in trace.entries.items() if path in reached}
    paths = []
    for prefix in loader_paths:
        candidates = [path for path in tensors if path[: len(prefix)] == prefix]
        if not candidates:
            continue
        try:
            main = (*prefix, *batches.find_input(batches.get_entry(batch, prefix)))
        except ValueError:
            main = ()
        if main not in candidates:
            main = max(candidates, key=lambda path: (tensors[path].is_floating_point(), tensors[path].numel()))
        layout = tensors[main].shape[1:], tensors[main].dtype
        side_inputs = _find_side_inputs(trace.select_nodes(results), main)
        paths += [
            path
            for path in candidates
            if (tensors[path].shape[1:], tensors[path].dtype) == layout and path not in side_inputs
        ]
    return paths


def _find_side_inputs(nodes: Sequence[Node], main: Path) -> set[Path]:
    """Return the entries that are combined with the entry `main` element by element, as a mask is."""
    side_inputs: set[Path] = set()
    for node in nodes:
        if node.outputs[0].is_data and main in node.outputs[0].sources and node.name not in _JOIN_NAMES:
            side_inputs.update(path for value in node.inputs if main not in value.sources for path in value.sources)
    return side_inputs


def _is_residual(node: Node) -> bool:
    """Return whether `node` subtracts floating-point targets from predictions."""
    is_difference = node.name in ("sub", "__sub__", "__rsub__", "subtract")
    return is_difference and any(value.is_data and value.tensor.is_floating_point() for value in node.inputs)


def _compute_gradient(function: Callable[[Tensor], Tensor], probe: Tensor) -> Tensor:
    with torch.enable_grad():
        probe = probe.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(function(probe.clone()).sum(), probe, materialize_grads=True)
    return gradient.float()


def _are_parallel(gradient: Tensor, expected: Tensor) -> bool:
    """Return whether each nonzero row of `gradient` is a positive multiple of that row of `expected`."""
    gradient = gradient.reshape(len(gradient), -1)
    expected = expected.reshape(len(gradient), -1)
    products = (gradient * expected).sum(1)
    is_parallel = products > _MIN_COSINE * gradient.norm(dim=1) * expected.norm(dim=1)
    is_zero = ~gradient.any(1)
    return bool((is_parallel | is_zero).all() and (is_parallel.any() or not expected.any()))
