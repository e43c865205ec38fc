import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_adv import PGD, Linf
from lightning_adv.tasks import Dense


def build_problem():
    """Return a two-class pixelwise linear model, images, masks with ignored pixels, and the robust pixels."""
    convolution = nn.Conv2d(3, 2, 1, bias=False)
    x = torch.randn(4, 3, 8, 8)
    margins = convolution(x).diff(dim=1)[:, 0]
    masks = (margins > 0).long().masked_fill(torch.rand(4, 8, 8) < 0.2, -100)
    is_robust = margins.abs() > 0.3 * convolution.weight.diff(dim=0).abs().sum()
    return convolution, x, masks, is_robust & (masks >= 0)


@pytest.mark.parametrize("objective", ["ce", "margin", "dlr"])
def test_pixelwise_linear_model_reaches_exact_accuracy(objective):
    convolution, x, masks, is_robust = build_problem()
    x_adv = PGD().perturb(convolution, x, masks, Linf(0.3, None), objective=objective)
    assert torch.equal(convolution(x_adv).argmax(1) == masks, is_robust)


def test_targeted_attack_reaches_target_mask():
    convolution, x, _, _ = build_problem()
    targets = torch.randint(2, (4, 8, 8))
    x_adv = PGD().perturb(convolution, x, targets, Linf(5.0, None), targeted=True)
    assert torch.equal(convolution(x_adv).argmax(1), targets)


def test_mean_loss_matches_cross_entropy():
    convolution, x, masks, _ = build_problem()
    masks[0] = -100
    torch.testing.assert_close(Dense().mean_loss(convolution(x), masks), F.cross_entropy(convolution(x), masks))


def test_success_requires_every_labeled_position():
    logits = F.one_hot(torch.tensor([[0, 1, 1]] * 4)).transpose(1, 2).float()
    y = torch.tensor([[1, 0, -100], [1, 1, 0], [0, 1, -100], [-100] * 3])
    assert Dense(1).is_success(logits, y).tolist() == [True, False, False, False]
    assert Dense(1).is_success(logits, y, targeted=True).tolist() == [False, False, True, False]
    assert Dense(1).error(logits, y).tolist() == pytest.approx([1, 2 / 3, 0, 0])
