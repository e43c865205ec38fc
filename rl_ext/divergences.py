"""Per-state distances between two outputs of a policy."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

Output = Any
"""A network's output for a batch: a tensor, a torch distribution, or a list of independent distributions."""


def compute_squared_distance(a: Tensor, b: Tensor) -> Tensor:
    """Return the squared L2 distance between the rows of `a` and `b`. Shape: (batch_size,)."""
    return (a - b).square().sum(1)


def jeffreys(p: Output, q: Output) -> Tensor:
    """Return the Jeffreys divergence (KL(p || q) + KL(q || p)) / 2, summed over action dimensions.

    Args:
        p: A `Normal`, `Categorical` or `Bernoulli` distribution for a batch, or a list of independent ones.
        q: A distribution of the same type and shape.

    Returns:
        A tensor of shape (batch_size,).

    >>> jeffreys(Normal(torch.zeros(1, 2), 1.0), Normal(torch.ones(1, 2), 1.0))
    tensor([1.])
    """
    if isinstance(p, list):
        return torch.stack([jeffreys(*pair) for pair in zip(p, q, strict=True)]).sum(0)
    # In float32, torch's kl_divergence cancels to 0 for nearby Gaussians and is infinite if a probability underflows.
    # Differences of the parameters do neither.
    if isinstance(p, Normal):
        mean_term = (p.loc - q.loc).square() * (p.scale**-2 + q.scale**-2)
        scale_term = ((p.scale - q.scale) * (p.scale + q.scale) / (p.scale * q.scale)).square()
        return (mean_term + scale_term).sum(1) / 4
    if isinstance(p, Categorical | Bernoulli):
        return ((p.probs - q.probs) * (p.logits - q.logits)).sum(1) / 2
    raise TypeError(
        f"The action distribution {type(p).__name__} is not supported: Normal, Categorical and Bernoulli are. "
        "Add SmoothPolicyMixin to the policy's bases and override divergence()."
    )
