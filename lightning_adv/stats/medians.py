"""The univariate and the coordinate-wise median."""

from typing import Any

from torch import Tensor

from lightning_adv.stats.sample import as_tensor, read_sample


def median(x: Any) -> Tensor:
    """Return the median of the finite values of a vector. For an even count it is the mean of the middle two.

    Examples:
        >>> median([1.0, 2.0, 4.0, 1000.0, float("nan")]).item()
        3.0
    """
    x = as_tensor(x)
    if x.ndim != 1:
        raise ValueError(f"x must be a vector, not of shape {tuple(x.shape)}. Use coordinate_median for a matrix.")
    return coordinate_median(x[:, None])[0]


def coordinate_median(x: Any) -> Tensor:
    """Return the median of each column over the rows without NaN or infinity. Shape: (feature_count,).

    Outliers can bias every coordinate, so the L2 error grows with the square root of the dimension.
    """
    sample = read_sample(x)
    lower = sample.rows.median(0).values
    upper = -sample.rows.neg().median(0).values
    return sample.convert_result(lower / 2 + upper / 2)
