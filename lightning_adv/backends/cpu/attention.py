"""Attention as explicit matrix products, whose bfloat16 backward pass a CPU runs faster than the fused kernel's."""

import torch
from torch import Tensor

# Up to this many keys, a stored attention matrix is small compared with a transformer's other activations.
_MAX_KEY_COUNT = 1024


def prefers_explicit_attention(key: Tensor, key_count: int, dtype: torch.dtype | None) -> bool:
    """Return whether attention over `key_count` keys in `dtype` is faster as explicit products."""
    return key.is_cpu and dtype == torch.bfloat16 and key_count <= _MAX_KEY_COUNT


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """`F.scaled_dot_product_attention` without dropout, causal masking or grouped queries."""
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    minimum = torch.finfo(query.dtype).min
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, minimum)
    elif mask is not None:
        scores = scores + mask.to(query.dtype).clamp_min(minimum)
    return scores.softmax(-1) @ value
