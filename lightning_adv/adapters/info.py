"""What the inspection of a model has found."""

from dataclasses import KW_ONLY, dataclass

import torch

from lightning_adv.adapters.forward import CallStyle
from lightning_adv.adapters.logit_recovery import OutputKind
from lightning_adv.adapters.outputs import OutputLayout
from lightning_adv.tasks.base import Task
from lightning_adv.utils.batches import Path


@dataclass(frozen=True)
class ModelInfo:
    """How to call a model and read its outputs. It holds no reference to the model."""

    task: Task
    class_count: int
    """The size of dimension 1 of the logits: classes, binary labels or regression outputs."""
    supports_any_batch_size: bool = True
    """Whether a batch may be split and joined."""
    _: KW_ONLY
    call_style: CallStyle = "input"
    input_dtype: torch.dtype | None = None
    """The dtype to which floating-point inputs are cast in each call, if the weights require one."""
    output_path: Path = ()
    """The location of the logits in a structured output."""
    output_layout: OutputLayout = "flat"
    output_kind: OutputKind = "logits"
    has_binary_outputs: bool = False
    """Whether each output is thresholded separately instead of being compared with the other classes."""
    draws_random_numbers: bool = False
    """Whether a forward pass in eval mode uses torch's global generators."""
    calls_autograd: bool = False
    """Whether the forward pass computes gradients itself, and so has to run in grad mode."""
    needs_gradient_repair: bool = False
    """Whether a differentiable pass fails unaided, as with a cached inference tensor or a reentrant checkpoint."""
    restores_graph: bool = False
    """Whether input gradients have to bypass `torch.no_grad()` or `detach()`."""
    needs_gradient_check: bool = False
    """Whether it remains to be shown that a gradient reaches the input."""

    @property
    def outputs_probabilities(self) -> bool:
        """Whether the outputs come after a softmax, a sigmoid or a similar saturating function."""
        return self.output_kind != "logits"
