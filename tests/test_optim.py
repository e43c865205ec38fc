import pytest
import torch
from torch import nn

from lightning_adv.optim import OrthogonalSGD


@pytest.mark.parametrize("shape", [(6, 2, 3, 3), (12, 5)])
def test_weight_update_matches_torch_muon(shape):
    weight = nn.Parameter(torch.randn(shape))
    matrix = nn.Parameter(weight.detach().flatten(1).clone())
    initial = matrix.detach().clone()
    options = {"lr": 0.1, "momentum": 0.85, "weight_decay": 0.1}
    optimizers = OrthogonalSGD([weight], **options), torch.optim.Muon([matrix], ns_steps=3, **options)
    for _ in range(3):
        weight.grad = torch.randn(shape)
        matrix.grad = weight.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    # torch.optim.Muon orthogonalizes in bfloat16.
    assert (weight.flatten(1) - matrix).norm() < 0.05 * (matrix - initial).norm()


def test_vector_update_is_normalized_gradient():
    bias = nn.Parameter(torch.zeros(4))
    bias.grad = torch.tensor([0.0, 0, -3e-4, 4e-4])
    OrthogonalSGD([bias], lr=1).step()
    assert bias.tolist() == pytest.approx([0, 0, 0.24, -0.32])


def test_zero_gradient_gives_no_update():
    weight = nn.Parameter(torch.ones(2, 3))
    weight.grad = torch.zeros(2, 3)
    OrthogonalSGD([weight], weight_decay=0).step()
    assert weight.eq(1).all()
