import pytest
import torch
from torchvision.transforms import v2

from lightning_adv import Spatial, Threat, Transformed

X = torch.full((4, 3, 6, 6), 0.5)


def sample_point(threat, x):
    return threat.around(x).sample(torch.Generator().manual_seed(0))


def test_spatial_matches_torchvision_affine_on_normalized_rectangular_images():
    x = torch.rand(5, 3, 9, 14)
    parameters = torch.rand(5, 3, generator=torch.Generator().manual_seed(0)) * 2 - 1
    expected = [
        v2.functional.affine(image, -40 * angle, [2 * right, 2 * down], 1, [0, 0], v2.InterpolationMode.BILINEAR, None)
        for image, (angle, right, down) in zip(x, parameters.tolist(), strict=True)
    ]
    point = sample_point(Spatial(40, 2, mean=0.5, std=0.25), (x - 0.5) / 0.25)
    torch.testing.assert_close(point * 0.25 + 0.5, torch.stack(expected), atol=1e-5, rtol=0)
    assert torch.equal(sample_point(Spatial(0, 0), x), x)


def test_transformed_samples_examples_independently_without_global_generator():
    state = torch.get_rng_state()
    factors = sample_point(Transformed(v2.ColorJitter(brightness=0.5)), torch.full((50, 3, 2, 2), 0.5))[:, 0, 0, 0] * 2
    assert len(factors.unique()) == 50
    assert 0.5 <= factors.min() < 0.6 < 1.4 < factors.max() <= 1.5
    assert torch.equal(torch.get_rng_state(), state)


def test_named_transform_survives_config():
    threat = Transformed({"name": "RandomHorizontalFlip", "p": 0.25})
    assert Threat.from_config(threat.to_config()) == threat


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: sample_point(Spatial(), X.flatten(1)), "takes images"),
        (lambda: sample_point(Spatial(), X * 4), "outside the threat's bounds"),
        (lambda: sample_point(Transformed(v2.RandomCrop(4)), X), "keep an example's shape"),
        (lambda: sample_point(Transformed("Nothing"), X), "Unknown transform"),
        (lambda: Transformed("RandomHorizontalFlip").scaled(0.5), "cannot warm up"),
        (lambda: Spatial(degrees=-1), "degrees"),
    ],
)
def test_invalid_transformation_raises(create, message):
    with pytest.raises(ValueError, match=message):
        create()
