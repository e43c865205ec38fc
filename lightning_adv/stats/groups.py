"""Validation of per-example group indices."""

from torch import Tensor


def validate_groups(groups: Tensor, num_groups: int, example_count: int) -> Tensor:
    """Return `groups` as int64 indices in [0, `num_groups`). Shape: (example_count,)."""
    if groups.numel() != example_count:
        raise ValueError(f"Expected one group for each of {example_count} examples, not shape {tuple(groups.shape)}.")
    invalid = (groups < 0) | (groups >= num_groups) | (groups != groups.long())
    if invalid.any():
        raise ValueError(
            f"With num_groups={num_groups}, groups must be integers from 0 to {num_groups - 1}, "
            f"not {groups[invalid][0].item()}."
        )
    return groups.flatten().long()
