"""Conversion and validation of the estimators' inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Sample:
    """An estimator's input. Estimators compute in float64 on the CPU, since some accelerators have no float64.

    Attributes:
        rows: A float64 CPU copy of the rows without NaN or infinity. Shape: (finite_count, feature_count).
        finite: The mask of those rows in the input. Shape: (row_count,).
        dtype: The dtype of the results.
        device: The device of the results.
    """

    rows: Tensor
    finite: Tensor
    dtype: torch.dtype
    device: torch.device

    def convert_result(self, values: Tensor) -> Tensor:
        """Return `values` in the input's dtype and on its device."""
        return values.to(self.dtype).to(self.device)

    def scatter_result(self, values: Tensor, fill_value: float = 0.0) -> Tensor:
        """Expand one value per finite row to one per input row, with `fill_value` for the others."""
        return self.convert_result(values.new_full(self.finite.shape, fill_value).masked_scatter(self.finite, values))


def read_sample(x: Any, min_rows: int = 1) -> Sample:
    """Read a tensor, an array or nested lists of shape (row_count, feature_count) with `min_rows` finite rows."""
    x = as_tensor(x)
    if x.ndim != 2 or x.shape[1] == 0 or x.is_complex():
        raise ValueError(
            f"x must hold real numbers in shape (rows, features), not {x.dtype} in shape {tuple(x.shape)}. "
            "Use x[:, None] for one feature and x.flatten(1) for images."
        )
    rows = x.cpu().double()
    finite = rows.abs().amax(1).isfinite()
    finite_count = int(finite.sum())
    if finite_count < min_rows:
        raise ValueError(
            f"Too few rows: {finite_count} of {len(x)} are free of NaN and infinity, and at least {min_rows} are "
            f"required for shape {tuple(x.shape)}."
        )
    default_dtype = torch.float64 if x.is_cpu else torch.float32
    return Sample(rows[finite], finite, x.dtype if x.is_floating_point() else default_dtype, x.device)


def as_tensor(x: Any) -> Tensor:
    """Return `x` as a detached tensor. Python floats keep double precision."""
    if isinstance(x, Tensor):
        return x.detach()
    array = np.asarray(x)
    # Tables with mixed column types and lists with None for missing values have dtype object.
    return torch.from_numpy(array.astype(np.float64 if array.dtype == object else array.dtype.newbyteorder("=")))


def validate_contamination(contamination: float) -> float:
    """Return `contamination` if it lies in [0, 0.5)."""
    if not 0 <= contamination < 0.5:
        raise ValueError(
            f"contamination must be a fraction in [0, 0.5), not {contamination!r}. "
            "At 0.5 or more the inliers are not identifiable."
        )
    return contamination
