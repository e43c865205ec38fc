import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

from lightning_adv import APGD, FAB, L0, L1, L2, PGD, Linf, PatchThreat, Spatial, Square, UnionThreat, WorstOf, evaluate
from lightning_adv.attacks import FMN
from tests.helpers import build_conv_net


def generate_8_bit_images(*shape):
    return torch.randint(-20, 276, shape).clamp(0, 255) / 255


@given(
    norm=st.sampled_from([Linf, L2, L1]),
    eps=st.sampled_from([0, 0.9 / 255, 1 / 255, 7.6 / 255, 8 / 255, 0.5, 12]),
    is_normalized=st.booleans(),
    seed=st.integers(0, 99),
)
def test_rounded_point_is_on_grid_inside_ball_and_stable(norm, eps, is_normalized, seed):
    torch.manual_seed(seed)
    mean, std = (0.4, 0.23) if is_normalized else (0, 1)
    x = generate_8_bit_images(4, 3, 9, 9)
    region = norm(eps, mean=mean, std=std, bits=8).around((x - mean) / std)
    point = region.as_input(region.project(region.center + torch.randn_like(x)))
    levels = (point * std + mean) * 255
    torch.testing.assert_close(levels, levels.round().clamp(0, 255), rtol=0, atol=1e-3)
    level_delta = levels.round().double() - (x * 255).round()
    assert level_delta.flatten(1).norm(norm.order, dim=1).max() <= eps * 255 * (1 + 1e-6)
    assert torch.equal(region.as_input(point), point)


@pytest.mark.parametrize(
    ("threat", "expected_levels"), [(Linf("8/255", bits=8), 8), (L2(0.05, bits=8), 12.75), (L1(0.5, bits=8), 127)]
)
def test_rounding_keeps_radius_that_truncation_would_lose(threat, expected_levels):
    x = torch.full((2, 3072), 128 / 255)
    weight = torch.randn(3072)
    point = PGD(steps=3).maximize(lambda point: point @ weight, threat.around(x)).point
    assert (255 * (point - x)).norm(threat.order, dim=1).tolist() == pytest.approx([expected_levels] * 2, rel=0.01)


@pytest.mark.parametrize(
    ("attack", "threat"),
    [
        (PGD(), L2(0.5, bits=8)),
        (APGD(steps=10), L1(2, bits=8)),
        (FAB(steps=5), Linf(0.1, bits=8)),
        (FMN(steps=10), L2(1, bits=8)),
        (Square(steps=20), L2(0.5, bits=8)),
        (PGD(), L0(3, bits=8)),
        (PGD(), PatchThreat(2, bits=8)),
        (WorstOf(), Spatial(bits=8)),
        (PGD(), UnionThreat([Linf(0.03, bits=8), L2(0.5, bits=8)])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_adversarial_examples_survive_png_round_trip(attack, threat):
    model = build_conv_net().eval()
    x = generate_8_bit_images(8, 2, 6, 6)
    y = model(x).argmax(1)
    x_adv = attack.perturb(model, x, y, threat)
    Image.fromarray((x_adv * 255).round().to(torch.uint8).view(-1, 6).numpy()).save("x_adv.png")
    with Image.open("x_adv.png") as image:
        decoded = pil_to_tensor(image).view_as(x) / 255
    assert torch.equal(decoded, x_adv)
    assert (model(decoded).argmax(1) != y).any()


def test_evaluate_counts_only_adversarial_examples_on_grid():
    model = torch.nn.Linear(1, 2)
    model.weight.data = torch.tensor([[0.0], [255.0]])
    model.bias.data = torch.tensor([0, -100.25])
    # The decision boundary is 1.25 and 0.25 levels away, and the radius of 1.5 levels allows one whole level.
    data = torch.tensor([[99.0], [100.0]]) / 255, torch.zeros(2, dtype=torch.long)
    reports = [evaluate(model, data, L2(1.5 / 255, bits=bits), PGD(), progress=False) for bits in (None, 8)]
    assert [report.robust.tolist() for report in reports] == [[False, False], [True, False]]


def test_grid_follows_bounds_and_bits():
    region = Linf(9, bounds=(-1, 2), bits=2).around(torch.zeros(1, 4))
    assert region.as_input(torch.tensor([[-0.7, 0.4, 0.6, 1.9]]))[0].tolist() == pytest.approx([-1, 0, 1, 2])


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Linf(0.1, bits=8).around(torch.full((1, 2), 0.5)), "bits=8 requires inputs on the grid.* 0.5 levels"),
        (lambda: Linf(0.1, None, bits=8), "bits=8, bounds=None"),
        (lambda: Linf(0.1, (0, [1, 2]), bits=8), "scalar bounds"),
        (lambda: Linf(0.1, bits=32), "at most 16"),
        (lambda: Linf(0.1, bits=0), "bits must be"),
    ],
)
def test_invalid_grid_raises(create, message):
    with pytest.raises(ValueError, match=message):
        create()
