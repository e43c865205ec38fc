import itertools
import math

import pytest
import torch
from torch import nn

from lightning_adv import L1, L2, PGD, Linf


@pytest.mark.parametrize(("threat_class", "dual_order"), [(Linf, 1), (L2, 2), (L1, math.inf)])
def test_linear_model_reaches_residual_plus_radius_times_dual_norm(threat_class, dual_order):
    layer = nn.Linear(20, 1)
    x = torch.rand(16, 20)
    y = 3 * torch.randn(16)
    x_adv = PGD(random_start=False).perturb(layer, x, y, threat_class(0.2, None))
    expected = (layer(x)[:, 0] - y).abs() + 0.2 * layer.weight.norm(dual_order)
    torch.testing.assert_close((layer(x_adv)[:, 0] - y).abs(), expected, rtol=1e-3, atol=0)


def test_several_outputs_reach_worst_vertex():
    layer = nn.Linear(5, 3)
    x = torch.rand(16, 5)
    y = torch.randn(16, 3)
    vertices = 0.1 * torch.tensor(list(itertools.product([-1.0, 1.0], repeat=5)))
    expected = (layer(x + vertices[:, None]) - y).square().mean(2).amax(0)
    x_adv = PGD(restarts=4).perturb(layer, x, y, Linf(0.1, None))
    torch.testing.assert_close((layer(x_adv) - y).square().mean(1), expected, rtol=1e-3, atol=0)


def test_targeted_attack_moves_output_toward_target():
    layer = nn.Linear(20, 1)
    x = torch.rand(16, 20)
    x_adv = PGD().perturb(layer, x, torch.full((16,), 9.0), Linf(0.1, None), targeted=True)
    torch.testing.assert_close(layer(x_adv), layer(x) + 0.1 * layer.weight.abs().sum())


def test_non_finite_target_is_rejected():
    with pytest.raises(ValueError, match="NaN or infinity"):
        PGD().perturb(nn.Linear(2, 1), torch.rand(2, 2), torch.tensor([2.0, torch.nan]), Linf(0.1), task="regression")
