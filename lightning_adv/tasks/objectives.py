"""The attack objectives that users select by name."""

from collections.abc import Callable
from typing import Any, Literal, get_args

from torch import Tensor

from lightning_adv.maximization.base import Score

ObjectiveName = Literal["ce", "margin", "dlr"]
"""Cross-entropy, the Carlini-Wagner margin, or the difference of logits ratio of Croce and Hein."""

Loss = Callable[[Tensor, Any], Tensor | Score]
"""Maps `(logits, reference)` to values of shape (batch_size,), or to a `Score` that also marks successes.

`reference` is a tensor with one row per example, such as the labels, or a tuple of such tensors.
"""


def validate_objective(name: ObjectiveName) -> ObjectiveName:
    """Return `name` if it is a known objective."""
    if name not in get_args(ObjectiveName):
        raise ValueError(f"objective must be one of {get_args(ObjectiveName)}, not {name!r}.")
    return name
