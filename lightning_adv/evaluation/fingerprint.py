"""Per-example fingerprints, which tell whether two evaluations had the same inputs in the same order."""

import torch
from torch import Tensor

from lightning_adv.threats import Threat

FILE_DIGEST_KEY = "file_digest"
"""The entry of `Report.conditions` that identifies the evaluated image files, whatever their preprocessing."""

# Irrational, so that the weights have no period that a shift of the input could match.
_GOLDEN_ANGLE = 2.399963229728653
_RELATIVE_TOLERANCE = 1e-5


def compute_fingerprints(x: Tensor, threat: Threat) -> Tensor:
    """Return a fixed weighted sum of each input before normalization, as float64 on the CPU. Shape: (batch_size,).

    Unlike a hash, it survives the rounding of different normalizations, so models with different `mean` and `std`
    can be compared.

    Args:
        x: Clean inputs or token ids. Shape: (batch_size, ...).
        threat: Supplies the normalization of floating-point inputs.
    """
    x = x.detach().cpu()
    inputs = threat.denormalise(x.double()) if x.is_floating_point() else x.double()
    features = inputs.reshape(len(x), x.shape[1:].numel())
    weights = 1.5 + torch.cos(torch.arange(features.shape[1], dtype=torch.float64, device="cpu") * _GOLDEN_ANGLE)
    return (features * weights).sum(1)


def find_mismatches(first: Tensor, second: Tensor) -> Tensor:
    """Return the indices at which two fingerprint tensors of shape (count,) differ by more than rounding."""
    tolerance = _RELATIVE_TOLERANCE * first.abs().median().item()
    return (~torch.isclose(first, second, rtol=_RELATIVE_TOLERANCE, atol=tolerance)).nonzero()[:, 0]
