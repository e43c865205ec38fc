"""Input validation for binary linear classification without an intercept, under an unbounded Lq threat model."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lightning_adv.threats import NormBall, Threat
from lightning_adv.utils.config import Configurable
from lightning_adv.utils.validation import parse_number, validate_non_negative

Array = NDArray[np.float64]
Data = ArrayLike | Tensor


@dataclass(frozen=True)
class Lq(Configurable):
    """An Lq ball without input bounds. Only linear models support it, since their worst case has a closed form.

    Args:
        eps: The radius. With `"auto"`, `gdat` chooses it from the margin and the number of steps.
        order: The q of the norm, from 1 to `math.inf`.

    Examples:
        >>> Lq(0.1, order=3).dual
        1.5
    """

    eps: float | Literal["auto"]
    _: KW_ONLY
    order: float

    def __post_init__(self) -> None:
        self._set_fields(order=parse_number(self.order, "order"))
        if not self.order >= 1:
            raise ValueError(f"order must be at least 1, not {self.order}.")
        if self.eps != "auto":
            self._set_fields(eps=validate_non_negative(self.eps, "eps"))

    @classmethod
    def of(cls, threat: Threat | Lq) -> Lq:
        """Convert `threat` to an `Lq`. Raises if it has bounds, normalization or several radii, which would be lost."""
        if isinstance(threat, Lq):
            return threat
        if not isinstance(threat, NormBall):
            raise TypeError(f"Expected a threat such as L2(0.5, bounds=None) or Lq(0.5, order=3), not {threat!r}.")
        if threat.bounds is not None:
            raise ValueError(
                f"The closed form requires unbounded inputs, but the threat has bounds={threat.bounds}. "
                "Pass bounds=None, or train with AdversarialTraining, which supports bounds."
            )
        if threat.std is not None or not isinstance(threat.eps, float):
            raise ValueError(
                "The closed form requires one eps for all examples and features. Pass a number in the units of x, "
                "without mean= and std=."
            )
        return cls(threat.eps, order=threat.order)

    @property
    def radius(self) -> float:
        """`eps` as a number. Raises if it is `"auto"`."""
        if self.eps == "auto":
            raise ValueError("Only gdat can choose a radius for eps='auto'. Pass a number, such as its .radius.")
        return self.eps

    @property
    def dual(self) -> float:
        """The dual order p, with 1/p + 1/q = 1. The worst-case perturbation lowers a score by `eps * |w|_p`."""
        return math.inf if self.order == 1 else 1 + 1 / (self.order - 1)

    def dual_norm(self, weights: Array) -> float:
        """Return the p-norm of `weights`, without overflow at a large p."""
        largest = np.abs(weights).max()
        return float(largest and largest * np.linalg.norm(weights / largest, self.dual))

    def margin(self, points: Array, weights: Array) -> float:
        """Return the smallest signed distance of `points` (examples times labels) to the boundary, or 0 if w = 0."""
        norm = self.dual_norm(weights)
        return norm and float((points @ weights).min()) / norm


def to_finite_tensor(values: Data, name: str) -> Tensor:
    """Return `values` as a detached float64 CPU tensor. Raises if any is NaN or infinite."""
    try:
        tensor = values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float64))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a dense array of numbers: {error}") from None
    if not tensor.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity. Impute or drop those values.")
    return tensor.double()


def validate_examples(x: Data, y: Data) -> tuple[Tensor, Tensor]:
    """Return `x`, of shape (example_count, ...), and `y`, of shape (example_count,), as float64 CPU tensors."""
    x = to_finite_tensor(x, "x")
    y = to_finite_tensor(y, "y")
    if x.ndim < 2 or x.numel() == 0:
        raise ValueError(f"x must have the shape (examples, features), with at least one each, not {tuple(x.shape)}.")
    if y.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(f"y must hold one label for each of the {len(x)} examples, not shape {tuple(y.shape)}.")
    return x, y.flatten()


def to_signs(y: Tensor) -> Tensor:
    """Return binary labels as -1 and +1."""
    classes = y.unique().tolist()
    if len(classes) > 2:
        raise ValueError(f"y has {len(classes)} classes, and only two are allowed. Keep two, or pass y == one_class.")
    if not (set(classes) <= {-1, 1} or set(classes) <= {0, 1}):
        raise ValueError(f"Labels must be -1 and +1, or 0 and 1, not {classes}. Pass y == {classes[-1]:g}.")
    return torch.where(y > 0, 1, -1).to(y.dtype)


def compute_signed_points(x: Data, y: Data) -> Array:
    """Return each flattened example times its label. An example is correct if its product with w is positive."""
    x, y = validate_examples(x, y)
    return (x.flatten(1) * to_signs(y)[:, None]).numpy()
