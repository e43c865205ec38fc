"""A table with one radius per data set example, relative to the threat model's radius."""

from functools import partial

import torch
from torch import Tensor

from lightning_adv.methods.step import Step

_STATE_KEY = "radius_shares"


def load_radii(step: Step, default: float) -> Tensor:
    """Return the stored radius of each example in the batch, or `default` if it has none. Shape: (batch_size,)."""
    assert step.indices is not None
    return _get_table(step, step.indices)[step.indices].nan_to_num(default).to(step.ball.radius)


def store_radii(step: Step, radii: Tensor) -> None:
    """Store `radii`, of shape (batch_size,), on all ranks once `perturb` has returned."""
    step.afterwards.append(partial(_merge_radii, step, radii))


def _merge_radii(step: Step, radii: Tensor) -> None:
    # Every rank holds the full table, so a checkpoint resumes with any world size.
    indices, values = map(torch.cat, zip(*step.gather((step.indices, radii.float().cpu())), strict=True))
    # A padding sampler can repeat an index. Taking the maximum makes the result independent of the order.
    _get_table(step, indices).scatter_reduce_(0, indices, values, "amax", include_self=False)


def _get_table(step: Step, indices: Tensor) -> Tensor:
    """Return the table, extended to cover `indices`. NaN marks examples without a radius."""
    table = step.state.get(_STATE_KEY, torch.empty(0, dtype=torch.float32)).cpu()
    missing_count = int(indices.max()) + 1 - len(table)
    if missing_count > 0:
        table = torch.cat([table, table.new_full((missing_count,), torch.nan)])
    step.state[_STATE_KEY] = table
    return table
