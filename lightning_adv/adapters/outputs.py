"""Locates the logits in a model's output and arranges them as (batch_size, num_classes, *positions)."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from torch import Tensor

from lightning_adv.tasks.base import Task, TaskName
from lightning_adv.tasks.dense import is_upsampled
from lightning_adv.tasks.inference import AmbiguousTaskError, sums_to_one
from lightning_adv.tasks.labels import create_shape_error
from lightning_adv.utils import batches

OutputLayout = Literal["flat", "classes_first", "classes_last", "binary_map"]
"""One row per example; (batch_size, num_classes, ...); (batch_size, ..., num_classes); or one logit per label."""

_LOGIT_NAMES = ("logits", "logit", "out", "output", "outputs", "pred", "preds", "prediction", "predictions", "scores")
_LAYER_NODE = re.compile("^(Addmm|Mm|Mv|Addmv|Bmm|Linear|Convolution)")
_AFFINE_NODE = re.compile("View|Reshape|queeze|Select|Slice|Index|Copy|Clone|Stack|Cat|Mean|Sum|^(Add|Sub|Mul|Div)B")


def select_output(output: Any, path: batches.Path = ()) -> Tensor:
    """Return the tensor at `path` in `output`, or the default entry if `output` has no such path.

    A model may return another structure in training mode. The default is `output` itself, its entry or attribute
    `logits`, its only entry, or the first tensor of a tuple that is not a scalar loss.
    """
    if isinstance(output, Tensor) and output.is_floating_point():
        return output
    entries = batches.get_entries(output)
    if path and path[0] in entries:
        return select_output(entries[path[0]], path[1:])
    if isinstance(output, Mapping):
        selected = output.get("logits", next(iter(output.values())) if len(output) == 1 else None)
    elif isinstance(output, tuple | list) and not hasattr(output, "logits"):
        selected = next((item for item in output if isinstance(item, Tensor) and item.ndim > 0), None)
    else:
        selected = getattr(output, "logits", output)
    if not isinstance(selected, Tensor) or not selected.is_floating_point():
        description = f"{selected.dtype} tensor" if isinstance(selected, Tensor) else type(output).__name__
        raise TypeError(
            f"Cannot read logits from the model's output, a {description}. Return floating-point logits or a "
            "container with a 'logits' entry, or pass forward= with a method that does."
        )
    return selected


def arrange_logits(values: Tensor, layout: OutputLayout) -> Tensor:
    """Return `values` in at least float32, with the classes in dimension 1."""
    if layout == "flat" and values.ndim != 2:
        # `squeeze()` turns the single logit of a single example into a scalar.
        values = values.reshape(len(values) if values.ndim else 1, -1)
    elif layout == "classes_last":
        values = values.movedim(-1, 1)
    elif layout == "binary_map":
        values = values.unsqueeze(1)
    return values if values.dtype.itemsize >= 4 else values.float()


def infer_layout(values: Tensor, y: Tensor, task: TaskName | Task | None, ends_in_linear: bool = False) -> OutputLayout:
    """Return the layout of the output tensor `values` that matches the labels `y`.

    `ends_in_linear` decides a shape that fits both orders, such as a sequence with as many tokens as classes.
    """
    task_name = task.name if isinstance(task, Task) else task
    dimension_count = sum(size > 1 for size in values.shape[1:])
    if task_name == "regression" or (dimension_count < 2 and task_name != "dense") or values.ndim < 2:
        return "flat"
    if values.shape[1:].numel() == y.shape[1:].numel():
        is_one_hot = task_name not in ("binary", "multilabel") and (sums_to_one(y) or sums_to_one(y, -1))
        if is_one_hot and (y.ndim < 4 or not sums_to_one(y)):
            raise AmbiguousTaskError(
                f"Labels of shape {tuple(y.shape)} can be one-hot or binary. Pass class indices, or task='multilabel'."
            )
        return "classes_first" if is_one_hot or values.shape[1] == 1 else "binary_map"
    positions = y.shape[2:] if y.ndim == values.ndim and y.shape[1] == 1 else y.shape[1:]
    fits_last = values.shape[1:-1] == positions
    if values.shape[2:] == positions:
        return "classes_last" if fits_last and ends_in_linear and values.is_contiguous() else "classes_first"
    if fits_last:
        return "classes_last"
    if values.ndim == 4 and len(positions) == 2 and is_upsampled(y, values):
        return "classes_first"
    raise create_shape_error(y, values)


def find_logits_path(output: Any, y: Tensor) -> batches.Path:
    """Return the location of the logits in an `output` that was computed with an autograd graph.

    A conventional name decides. Otherwise it is the first tensor that fits the batch's labels `y`. The output of a
    layer is preferred, and features from which a layer computes another candidate are skipped.
    """
    entries = batches.get_entries(output)
    candidates = {key: value for key, value in entries.items() if isinstance(value, Tensor) and _fits_labels(value, y)}
    for name in _LOGIT_NAMES:
        if name in candidates:
            return (name,)
    if hasattr(output, "logits") or not candidates:
        return ()
    heads = {key: value for key, value in candidates.items() if _find_last_layers(value)}
    features = {node for head in heads.values() for node in _get_feature_nodes(head)}
    keys = [key for key, value in (heads or candidates).items() if value.grad_fn not in features]
    is_ambiguous = isinstance(output, Mapping)
    if y.shape[1:].numel() == 1 and not y.is_floating_point():
        # A projection head is wider than the labels require. A choice that is too narrow raises on a later label.
        largest = max(int(y.max()), 1)
        widths = {key: entries[key].shape[1:].numel() for key in keys}
        fitting_keys = [key for key in keys if largest < widths[key] <= 2 * y.max() + 1]
        # The first batch of class-sorted data shows too few labels to tell a projection head from the logits.
        is_ambiguous |= not fitting_keys and any(largest < width < widths[keys[0]] for width in widths.values())
        keys = fitting_keys or keys
    if is_ambiguous and len(keys) > 1:
        raise ValueError(
            f"The output entries {keys} all fit the labels. Pass forward= with a function that returns the logits."
        )
    return (keys[0],)


def ends_in_layer(values: Tensor) -> bool:
    """Return whether `values` is an affine function of the outputs of linear or convolutional layers."""
    nodes = walk_graph(values.grad_fn, expand=lambda node: _AFFINE_NODE.search(node.name()))
    names = [node.name() for node in nodes if node.next_functions and not _AFFINE_NODE.search(node.name())]
    return bool(names) and all(map(_LAYER_NODE.search, names))


def walk_graph(*nodes: Any, expand: Any = lambda node: True) -> Iterator[Any]:
    """Yield the autograd nodes that are reachable from `nodes`, passing only through those that satisfy `expand`."""
    pending = list(nodes)
    visited = {None}
    while pending:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            yield node
            if expand(node):
                pending.extend(source for source, _ in node.next_functions)


def look_like_probabilities(values: Tensor) -> bool:
    """Return whether there are at least 32 values and all lie in [0, 1], which is unlikely for logits."""
    return values.numel() >= 32 and bool(((values >= 0) & (values <= 1)).all())


def _find_last_layers(values: Tensor) -> list[Any]:
    """Return the autograd nodes of the layers that `values` follows from by affine steps, a softmax or a sigmoid."""
    is_transparent = re.compile(f"{_AFFINE_NODE.pattern}|Softmax|Sigmoid").search
    nodes = walk_graph(values.grad_fn, expand=lambda node: is_transparent(node.name()))
    return [node for node in nodes if _LAYER_NODE.search(node.name())]


def _get_feature_nodes(head: Tensor) -> Iterator[Any]:
    """Yield the autograd nodes before the last layer of `head`."""
    return walk_graph(*(source for layer in _find_last_layers(head) for source, _ in layer.next_functions))


def _fits_labels(values: Tensor, y: Tensor) -> bool:
    if not values.is_floating_point() or values.ndim == 0:
        return False
    if y.shape[1:].numel() > 1:
        return values.shape[1:].numel() % y.shape[1:].numel() == 0 or (values.ndim == 4 and is_upsampled(y, values))
    width = values.shape[1:].numel()
    if sum(size > 1 for size in values.shape[1:]) > 1:
        return False
    if y.is_floating_point() and (width == 1 or (y != y.round()).any()):
        return width == 1
    return width > 1 or bool(y.max() < 2)
