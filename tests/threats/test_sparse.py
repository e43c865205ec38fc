import math
from itertools import combinations, product

import pytest
import torch

from lightning_adv import L0, PatchThreat


def list_l0_masks(shape, k):
    return [
        torch.isin(torch.arange(math.prod(shape)), torch.tensor(indices)).view(shape)
        for indices in combinations(range(math.prod(shape)), k)
    ]


def list_patch_masks(shape, height, width):
    masks = []
    for top, left in product(range(shape[0] - height + 1), range(shape[1] - width + 1)):
        masks.append(torch.zeros(1, *shape, dtype=torch.bool))
        masks[-1][:, top : top + height, left : left + width] = True
    return masks


@pytest.mark.parametrize(
    ("threat", "masks"),
    [
        (L0(2), list_l0_masks((1, 3, 4), 2)),
        (L0(2, unit="feature"), list_l0_masks((2, 3, 4), 2)),
        (PatchThreat((2, 3)), list_patch_masks((3, 4), 2, 3)),
    ],
    ids=["pixel", "feature", "patch"],
)
def test_projection_matches_exhaustive_search(threat, masks):
    x = torch.rand(9, 2, 3, 4)
    target = x + torch.randn_like(x)
    candidates = torch.stack([torch.where(mask, target.clamp(0, 1), x) for mask in masks])
    nearest = (candidates - target).flatten(2).norm(dim=2).argmin(0)
    assert torch.equal(threat.around(x).project(target), candidates[nearest, torch.arange(9)])


def test_patch_samples_cover_every_location_uniformly():
    x = torch.full((6000, 1, 3, 4), 0.5)
    is_changed = PatchThreat(2).around(x).sample(torch.Generator().manual_seed(0)) != x
    counts = [(is_changed == mask).flatten(1).all(1).sum().item() for mask in list_patch_masks((3, 4), 2, 2)]
    assert sum(counts) == 6000
    assert counts == pytest.approx([1000] * 6, rel=0.1)


def test_scaled_rounds_counts_down():
    assert [L0(49).scaled(factor).k for factor in (0, 1 / 49, 0.5, 2)] == [0, 1, 24, 98]
    assert PatchThreat((5, 8)).scaled(0.5) == PatchThreat((2, 4))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: L0(17).around(torch.zeros(1, 3, 4, 4)), r"k=17 exceeds the 16 pixels .* \(3, 4, 4\)"),
        (lambda: L0(49, unit="feature").around(torch.zeros(1, 3, 4, 4)), "k=49 exceeds the 48 features"),
        (lambda: L0(1).around(torch.zeros(3)), r"not \(3,\)"),
        (lambda: L0(2.5), "k must be .* not 2.5"),
        (lambda: L0(2, unit="row"), "unit must be"),
        (lambda: L0(2, bounds=None), "bounds=None"),
        (lambda: PatchThreat(2, bounds=(0, math.inf)), "must be finite"),
        (lambda: PatchThreat(5).around(torch.zeros(1, 3, 4, 8)), r"size=5 is larger than the image size \(4, 8\)"),
        (lambda: PatchThreat(2).around(torch.zeros(1, 16)), r"2 spatial dimensions, not \(1, 16\)"),
        (lambda: PatchThreat((2, -1)), "size must be .* not -1"),
        (lambda: PatchThreat(()), "size must be"),
    ],
)
def test_invalid_sparse_threat_raises(create, message):
    with pytest.raises(ValueError, match=message):
        create()
