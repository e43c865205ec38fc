"""In-place weight changes that last for one training step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector


class WeightPerturbation:
    """Perturbs weights in place and keeps copies of the originals, so that restoring them is bit-exact."""

    def __init__(self) -> None:
        # Getters instead of tensors, since storage can be replaced: FSDP2 may pad a shard in its first pass.
        self._originals: list[tuple[Callable[[], Tensor], Tensor]] = []

    def compute_gradients(
        self, model: nn.Module, compute_loss: Callable[[], Tensor], sum_over_ranks: Callable[[Tensor], Tensor]
    ) -> Iterable[tuple[Tensor, Tensor]]:
        """Return `(weight, gradient)` for each trainable weight with more than one dimension.

        Both are unsharded under any strategy, and the gradient is summed over all ranks. Every rank must iterate over
        the whole result, and may call `add_delta` on each weight when it is yielded.
        """
        return compute_summed_gradients(find_trainable_matrices(model), compute_loss, sum_over_ranks)

    def add_delta(self, weight: Tensor, delta: Tensor) -> None:
        """Add `delta` to `weight` until `restore_weights` is called."""
        # Writing through `.data` leaves the version counter alone, so tensors saved by autograd stay valid.
        self._add_in_place(lambda: weight.data, delta)

    def restore_weights(self) -> None:
        """Write the original values back."""
        while self._originals:
            get_weight, original = self._originals.pop()
            get_weight().copy_(original)

    def call_unperturbed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` with the original weights, and then perturb them again."""
        originals = list(self._originals)
        perturbed_values = [get_weight().clone() for get_weight, _ in originals]
        self.restore_weights()
        try:
            return function(*args, **kwargs)
        finally:
            self._originals = originals
            for (get_weight, _), value in zip(originals, perturbed_values, strict=True):
                get_weight().copy_(value)

    def _add_in_place(self, get_weight: Callable[[], Tensor], delta: Tensor) -> None:
        weight = get_weight()
        self._originals.append((get_weight, weight.clone()))
        weight.add_(delta.to(weight))


def find_trainable_matrices(model: nn.Module) -> list[Tensor]:
    """Return the trainable parameters with more than one dimension."""
    return [weight for weight in model.parameters() if weight.requires_grad and weight.ndim > 1]


def compute_summed_gradients(
    weights: list[Tensor], compute_loss: Callable[[], Tensor], sum_over_ranks: Callable[[Tensor], Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Return each weight with the gradient of `compute_loss()`, summed over all ranks in one collective."""
    if not weights:
        return []
    gradients = torch.autograd.grad(compute_loss(), weights, materialize_grads=True)
    flat = sum_over_ranks(parameters_to_vector(gradient.to_dense().contiguous() for gradient in gradients))
    totals = flat.split([weight.numel() for weight in weights])
    return [(weight, total.view(weight.shape)) for weight, total in zip(weights, totals, strict=True)]
