"""Checks that a model and a batch can have a certificate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.adapters.data import move_to_model_device
from lightning_adv.adapters.diagnostics import accepts_other_batch_sizes, depends_on_batch
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.utils.rng import seed_model_rng
from lightning_adv.utils.torch_compat import is_batch_norm

_PROBE_SIZE = 8
# As a fraction of the largest logit.
_MAX_BATCH_EFFECT = 1e-4


def create_adapter(model: nn.Module, **options: Any) -> ModelAdapter:
    """Return an adapter that requires no input gradient. Raises for BatchNorm without running statistics."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}. Wrap it in one.")
    for name, module in model.named_modules():
        if is_batch_norm(module) and module.running_mean is None:
            raise ValueError(
                f"{type(module).__name__} {name!r} has no running statistics, so a prediction depends on the rest of "
                "the batch and cannot be certified. Train it with track_running_stats=True."
            )
    return ModelAdapter(model, check_gradient=False, **options)


def bind_batch(adapter: ModelAdapter, batch: Any) -> BoundBatch:
    """Move a batch of a classification task to the model's device and bind it."""
    bound = adapter.bind(move_to_model_device(adapter, batch))
    if not bound.info.supports_any_batch_size:
        raise ValueError("The model fails on a part of its batch. A certificate requires support for any batch size.")
    if not bound.head.is_classification:
        raise ValueError(f"Certificates are for classifiers, but the task is {bound.head.name!r}.")
    if (bound.y < 0).any():
        raise ValueError("The batch has the ignored label -100, which cannot be certified. Remove those examples.")
    return bound


def validate_batch_independence(bound: BoundBatch, add_noise: Callable[[Tensor], Tensor]) -> None:
    """Raise if an example's logits depend on the rest of its batch. Requires `preserve_model_state`."""
    sample = bound.take_first(_PROBE_SIZE)
    if not accepts_other_batch_sizes(sample):
        raise ValueError("The model fails on another batch size. A certificate requires support for any batch size.")
    probe = bound[torch.arange(_PROBE_SIZE, device=bound.x.device) % len(bound)]
    noise = add_noise(torch.zeros_like(probe.x))

    def compute_even_logits(odd_scale: float) -> Tensor:
        x = probe.x + noise
        x[1::2] = odd_scale * probe.x[1::2] + noise[1::2] / odd_scale
        seed_model_rng()
        return probe.logits(x)[::2].nan_to_num(0, 0, 0)

    # With equal shapes and random numbers the same kernels run, so even a small effect of the odd rows is detectable.
    logits = compute_even_logits(1.0)
    tolerance = _MAX_BATCH_EFFECT * logits.abs().max() + 4 * (compute_even_logits(1.0) - logits).abs().max()
    if (compute_even_logits(0.25) - logits).abs().max() > tolerance or depends_on_batch(sample):
        raise ValueError(
            "The model's output for an example depends on the rest of its batch, so votes on noisy copies certify "
            "nothing. Look in the forward pass for statistics over dimension 0, or for dynamic quantization."
        )


def reject_nan(logits: Tensor) -> Tensor:
    """Return `logits`, or raise if any is NaN."""
    if logits.isnan().any():
        raise ValueError(
            "The model returned a NaN logit, so there is no prediction to certify. Look for NaN in its weights, and "
            "for a logarithm or a square root of a value that a perturbation can make negative."
        )
    return logits
