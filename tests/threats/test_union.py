import pytest
import torch

from lightning_adv import L0, L1, L2, Linf, UnionThreat


def test_nested_unions_and_configs_are_flattened():
    threat = UnionThreat([UnionThreat([Linf(0.1), L2(1)]), {"name": "L1", "eps": 4}])
    assert threat.members == (Linf(0.1), L2(1), L1(4))
    assert threat.scaled(0.5).members == (Linf(0.05), L2(0.5), L1(2))


def test_union_has_normalization_of_its_members():
    threat = UnionThreat([Linf(0.1, mean=[0.5], std=[0.25]), L2(1, mean=(0.5,), std=torch.tensor([0.25]))])
    assert threat.denormalise(torch.ones(1, 1)).item() == 0.75


def test_samples_come_from_every_member():
    x = torch.full((400, 6), 0.5)
    delta = UnionThreat([Linf(0.1), L0(1)]).around(x)[100:].sample(torch.Generator().manual_seed(0)) - x[100:]
    is_sparse = delta.count_nonzero(1) == 1
    assert torch.equal(delta.abs().amax(1) <= 0.1, ~is_sparse)
    assert is_sparse.float().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("threats", "message"),
    [
        ([Linf(0.1), L2(1, (0, 255))], r"same bounds, but Linf has bounds=\[0.0, 1.0\], L2 has bounds=\[0.0, 255.0\]"),
        ([Linf(0.1), L2(1, mean=0.5, std=1)], "same mean, but Linf has mean=None, L2 has mean=0.5"),
        ([Linf(0.1, bits=8), L2(1)], "same bits"),
        ([], "non-empty list"),
        (Linf(0.1), "non-empty list"),
        ([0.1], "Pass an instance of"),
    ],
)
def test_invalid_members_raise(threats, message):
    with pytest.raises(ValueError, match=message):
        UnionThreat(threats)
