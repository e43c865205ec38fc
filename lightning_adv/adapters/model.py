"""Binds a user's model to batches."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.diagnostics import validate_gradient
from lightning_adv.adapters.embedding import capture_first_output, find_layer
from lightning_adv.adapters.forward import Forward, ForwardAdapter
from lightning_adv.adapters.info import ModelInfo
from lightning_adv.adapters.inspection import SAMPLE_SIZE, inspect_model
from lightning_adv.tasks import Dense, Multiclass, Task, TaskName, infer_task
from lightning_adv.tasks.base import IGNORED_LABEL, validate_task_name
from lightning_adv.threats import Threat
from lightning_adv.utils import batches
from lightning_adv.utils.module_state import preserve_model_state
from lightning_adv.utils.torch_compat import force_eager

_UNINSPECTED = ModelInfo(Multiclass(), 0)


class ModelAdapter:
    """Reads one model's batches and outputs. What it finds on the first batch holds for all later ones.

    Args:
        model: The user's module.
        forward: What computes the logits, if calling `model` on the input does not.
        input_key: The index or name of the input in a batch, if it is not first or under a conventional name.
        label_key: The same for the label, which is otherwise second or under a conventional name.
        embedding: The dotted name of a layer whose output is perturbed instead of the input.
        task: The task, if the shapes and label values do not determine it.
        ignore_index: A label value to exclude, in addition to -100.
        output_key: The index or name of the logits in a structured output.
        input_dtype: The dtype to which floating-point entries are cast in each call. By default they are cast only
            if the model fails without it and either they or its weights have 16 bits.
        check_gradient: Whether to raise `NoGradientError` for a model that masks its input gradient.
        promote_input: Whether a 16-bit input is perturbed in float32.
        info: The `info` of another adapter of this model, so that both have one task and one output reading.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Forward | None = None,
        input_key: batches.Key | None = None,
        label_key: batches.Key | None = None,
        embedding: str | None = None,
        task: TaskName | Task | None = None,
        *,
        ignore_index: int | None = None,
        output_key: batches.Key | None = None,
        input_dtype: torch.dtype | None = None,
        check_gradient: bool = True,
        promote_input: bool = True,
        info: ModelInfo | None = None,
    ) -> None:
        if isinstance(ignore_index, bool) or not isinstance(ignore_index, int | None):
            raise ValueError(f"ignore_index must be an integer or None, not {ignore_index!r}.")
        self.model = model
        self.forward = ForwardAdapter(model, forward)
        self.input_key = input_key
        self.label_key = label_key
        self.embedding = None if embedding is None else find_layer(model, embedding)
        self.task = validate_task_name(task)
        self.ignore_index = None if ignore_index == IGNORED_LABEL else ignore_index
        self.output_key = output_key
        self.input_dtype = input_dtype
        self._check_gradient = check_gradient
        self._promote_input = promote_input
        self._info = info

    @property
    def info(self) -> ModelInfo | None:
        """What is known about the model. It is `None` before the first batch."""
        return self._info

    def bind(self, batch: Any, threat: Threat | None = None) -> BoundBatch:
        """Validate `batch` and bind it. With `threat`, the inputs are checked against its bounds before any pass."""
        if torch.is_inference_mode_enabled() or _has_inference_tensors(batch):
            with torch.inference_mode(False):
                return self.bind(batches.map_tensors(batch, torch.clone), threat)
        input_path = batches.find_input(batch, self.input_key)
        label_path = batches.find_label(batch, self.label_key)
        x = batches.get_entry(batch, input_path).detach()
        y = batches.get_entry(batch, label_path).detach().to(x.device)
        if x.shape[:1] != y.shape[:1]:
            raise ValueError(
                f"Inputs of shape {tuple(x.shape)} and labels of shape {tuple(y.shape)} must both have one row per "
                "example. If these are the wrong entries of the batch, pass input_key= and label_key=."
            )
        bound = BoundBatch(self, batch, input_path, label_path, x, y, threat, self._info or _UNINSPECTED)
        if self.embedding is None:
            self._prepare_input(bound, x)
        if self._info is None:
            with preserve_model_state(self.model, x.device), force_eager():
                bound.info = inspect_model(BoundBatch(self, batch, input_path, label_path, x, y, None, _UNINSPECTED))
        if self.embedding is not None:
            self._prepare_input(bound, self._embed(bound, self.embedding))
        logits = torch.empty((len(y), bound.info.class_count), dtype=_promote(bound.x).dtype, device="meta")
        infer_task(logits, y, self.task, bound.head)  # Raises if the labels contradict the task of earlier batches.
        bound.y = bound.head.validate_labels(y, logits, self.ignore_index)
        if self._check_gradient and bound.info.needs_gradient_check:
            bound.info = validate_gradient(bound.take_first(SAMPLE_SIZE))
        self._info = bound.info
        return bound

    def _prepare_input(self, bound: BoundBatch, x: Tensor) -> None:
        bound.x = _promote(x) if self._promote_input and x.is_floating_point() else x
        if bound.threat is not None:
            _ = bound.region

    def _embed(self, bound: BoundBatch, layer: nn.Module) -> Tensor:
        if self._info is None and isinstance(bound.head, Dense) and _repeats_token_ids(bound.y, bound.x):
            raise ValueError(
                "The labels equal the token ids, as for a causal language model that shifts them in its loss. Shift "
                "them in the data, so that each position has the label that its logits predict."
            )
        batch = batches.cast_floats(bound.batch, self.input_dtype or bound.info.input_dtype)
        with preserve_model_state(self.model, bound.x.device):
            return capture_first_output(layer, lambda: bound.call_model(batch), len(bound))


def _promote(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def _repeats_token_ids(y: Tensor, token_ids: Tensor) -> bool:
    is_labeled = y != IGNORED_LABEL
    return y.shape == token_ids.shape and bool((is_labeled.sum() > 8) & (y == token_ids)[is_labeled].all())


def _has_inference_tensors(batch: Any) -> bool:
    if isinstance(batch, Tensor):
        return batch.is_inference()
    return any(_has_inference_tensors(value) for value in batches.get_entries(batch).values())
