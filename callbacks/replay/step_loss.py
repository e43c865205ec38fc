"""The loss of a user's step as a `Task`, for steps that no standard task describes."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_adv.callbacks.replay.analysis import LossInfo
from lightning_adv.tasks import Multiclass, Multilabel, Regression, Task

_TASK_CLASSES: dict[str, type[Task]] = {"multiclass": Multiclass, "multilabel": Multilabel, "regression": Regression}


class StepLoss(Task):
    """The step's own loss: that of several heads, of mixed labels, or of a custom criterion.

    Its logits are all network outputs, packed by `pack_outputs`. The examples of a batch can interact, so each one
    is assigned the loss of the whole batch.

    Args:
        outputs: The recorded network outputs.
        loss_infos: How each output is used.
        compute_loss: Maps the outputs to the step's scalar loss.
    """

    name = "step"

    def __init__(
        self, outputs: Sequence[Tensor], loss_infos: Sequence[LossInfo], compute_loss: Callable[[list[Tensor]], Tensor]
    ) -> None:
        self._outputs = outputs
        self._loss_infos = loss_infos
        self._compute_loss = compute_loss

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        parts = zip(self._unpack_outputs(logits), self._outputs, strict=True)
        loss = self._compute_loss([part.to(output.dtype) for part, output in parts])
        return loss.to(logits.dtype).expand(len(logits))

    def divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        """Return the sum over the trained outputs of their mean divergence per input example."""
        parts = zip(self._unpack_outputs(logits), self._unpack_outputs(reference), strict=True)
        terms = [
            _sum_divergences(part, reference_part, info)
            for (part, reference_part), output, info in zip(parts, self._outputs, self._loss_infos, strict=True)
            if output.requires_grad and info.task is not None
        ]
        if not terms:
            self._reject_labels()
        return (sum(terms, logits.new_zeros(())) / len(logits)).expand(len(logits))

    def _reject_labels(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "This method or attack needs one prediction and one label per example, but training_step has several "
            "outputs, mixes labels or uses a custom loss. Use Madry() with a gradient attack, which maximizes the "
            "step's own loss, or pass replay=False to attack forward() on the batch's labels."
        )

    to_hard_labels = predict = is_correct = is_success = class_margins = margin = success_margin = _reject_labels

    def _unpack_outputs(self, logits: Tensor) -> list[Tensor]:
        widths = [-(-output.numel() // len(logits)) for output in self._outputs]
        parts = zip(logits.split(widths, 1), self._outputs, strict=True)
        return [part.flatten()[: output.numel()].view(output.shape) for part, output in parts]


def pack_outputs(outputs: Sequence[Tensor], row_count: int) -> Tensor:
    """Return the outputs side by side, each padded with zeros to a multiple of `row_count`. Shape: (row_count, k)."""
    padded = [F.pad(output.flatten(), (0, -output.numel() % row_count)) for output in outputs]
    packed = torch.cat([output.view(row_count, -1) for output in padded], 1)
    return packed.to(torch.promote_types(packed.dtype, torch.float32))


def _sum_divergences(output: Tensor, reference: Tensor, info: LossInfo) -> Tensor:
    """Return the divergence summed over rows, and averaged over pixels."""
    row_count = len(output)
    if info.takes_probabilities or (info.task == "multiclass" and output.ndim == 3):
        raise ValueError(
            f"Cannot compute a divergence for a network output of shape {tuple(output.shape)} in training_step, "
            "because it holds probabilities or its class dimension is ambiguous. Use Madry()."
        )
    width = output.shape[1] if output.ndim > 1 else 1
    output, reference = (
        tensor.movedim(min(1, tensor.ndim - 1), -1).reshape(-1, width) for tensor in (output, reference)
    )
    return _TASK_CLASSES[str(info.task)]().divergence(output, reference).mean() * row_count
