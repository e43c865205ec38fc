import json
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

from lightning_adv.evaluation import evaluate_corruptions
from lightning_adv.evaluation.corruption_files import STANDARD_CORRUPTIONS
from tests.data.images import save_image
from tests.helpers import assert_same_weights, build_conv_net, copy_state_dict, generate_images

LABELS = np.array([0, 1, 2, 0], np.uint8)


class BrightestChannel(nn.Module):
    def forward(self, x):
        return x.mean((2, 3))


def run(*args, **options):
    return evaluate_corruptions(*args, progress=False, **options)


def generate_pixels(error_count):
    """Return four (2, 5, 3) images whose brightest channel is their label, except in the first `error_count`."""
    pixels = np.full((4, 2, 5, 3), 100, np.uint8)
    for index, label in enumerate(LABELS):
        pixels[index, :, :, (label + (index < error_count)) % 3] = 200
    return pixels


def write_arrays(error_counts):
    Path("benchmark").mkdir()
    np.save("benchmark/labels.npy", np.tile(LABELS, 5))
    for name, counts in error_counts.items():
        np.save(f"benchmark/{name}.npy", np.concatenate([generate_pixels(count) for count in counts]))


def write_directories(error_counts):
    for name, counts in error_counts.items():
        for severity, count in enumerate(counts, 1):
            for index, pixels in enumerate(generate_pixels(count)):
                save_image(f"benchmark/{name}/{severity}/n{LABELS[index]}/{index}.png", Image.fromarray(pixels))


@pytest.mark.parametrize("write", [write_arrays, write_directories])
@pytest.mark.parametrize("is_remote", [False, True])
def test_benchmark_accuracy_by_corruption_and_severity(write, is_remote):
    write({"fog": [0, 1, 2, 3, 4], "snow": [0, 0, 0, 0, 1]})
    root = f"memory://{write.__name__}" if is_remote else Path("benchmark")
    if is_remote:
        fsspec.filesystem("memory").put("benchmark", root, recursive=True)
    report = run(BrightestChannel(), root, batch_size=3)
    assert report.accuracies["fog"] == {1: 1, 2: 0.75, 3: 0.5, 4: 0.25, 5: 0}
    assert report.per_corruption == {"fog": 0.5, "snow": 0.95}
    assert (report.mean_accuracy, report.clean_accuracy) == (0.725, None)
    assert str(report).splitlines()[-1].split() == ["mean", "72.50%"]
    report.save("corruptions.json")
    assert json.loads(Path("corruptions.json").read_text())["accuracies"]["snow"]["5"] == 0.75


def test_corruptions_inside_categories_are_found():
    write_directories({"blur/zoom_blur": [1], "weather/fog": [2]})
    assert run(BrightestChannel(), "benchmark").per_corruption == {"zoom_blur": 0.75, "fog": 0.5}


def test_default_mean_excludes_validation_corruptions():
    write_arrays(dict.fromkeys(STANDARD_CORRUPTIONS, [0] * 5) | {"spatter": [4] * 5})
    assert run(BrightestChannel(), "benchmark").mean_accuracy == 1
    assert run(BrightestChannel(), "benchmark", ["spatter"]).mean_accuracy == 0


def test_benchmark_images_are_preprocessed_then_normalized():
    write_arrays({"fog": [0] * 5})
    # Flipping swaps channels 0 and 2, and the mean favors channel 0, which is the label of half of the images.
    options = {"preprocess": lambda image: image.flip(0)}
    assert run(BrightestChannel(), "benchmark", **options).mean_accuracy == 0.25
    assert run(BrightestChannel(), "benchmark", mean=[-1, 0, 0], std=1, **options).mean_accuracy == 0.5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("snow", np.zeros((15, 2, 5, 3), np.uint8), r"snow\.npy has 15 images, but .*labels\.npy has 20 labels"),
        ("snow", np.zeros((20, 2, 5, 3), np.float32), r"snow\.npy must hold uint8.*float32"),
        ("labels", np.zeros(21, np.uint8), r"5 severities.*\(21,\)"),
    ],
)
def test_invalid_array_is_rejected_before_any_forward_pass(name, content, message):
    write_arrays({"fog": [0] * 5})
    np.save(f"benchmark/{name}.npy", content)
    with pytest.raises(ValueError, match=message):
        run(lambda x: pytest.fail("The model was called."), "benchmark")


def test_truncated_array_is_named():
    write_arrays({"fog": [0] * 5})
    Path("benchmark/fog.npy").write_bytes(Path("benchmark/fog.npy").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"fog\.npy is truncated"):
        run(BrightestChannel(), "benchmark")


def test_unknown_corruption_name_is_rejected():
    write_arrays({"fog": [0] * 5})
    with pytest.raises(ValueError, match=r"among \['fog'\], got \['frog'\]"):
        run(BrightestChannel(), "benchmark", ["frog"])


def test_missing_class_directory_is_rejected():
    write_directories({"fog": [0, 0]})
    Path("benchmark/fog/2/n1").rename("removed")
    with pytest.raises(ValueError, match=r"differ in the classes \['n1'\]"):
        run(BrightestChannel(), "benchmark")


def test_transform_accuracy_does_not_require_correct_clean_prediction():
    x = torch.tensor([[0.9, 0.1], [0.4, 0.6], [0.3, 0.7], [0.2, 0.8]])
    batches = iter([(x[:3], torch.zeros(3, dtype=torch.long)), (x[3:], torch.zeros(1, dtype=torch.long))])
    report = run(nn.Identity(), batches, {"invert": [torch.clone, lambda example: 1 - example]})
    assert (report.clean_accuracy, report.accuracies) == (0.25, {"invert": {1: 0.25, 2: 0.75}})


def test_transform_receives_unnormalized_example():
    model = build_conv_net().eval()
    x, y = generate_images(60)
    expected = (model((x.sqrt() - 0.5) / 0.1).argmax(1) == y).double().mean().item()
    report = run(model, ((x - 0.5) / 0.1, y), {"gamma": lambda image: image.clamp_min(0).sqrt()}, mean=0.5, std=0.1)
    assert report.mean_accuracy == expected


def test_random_transform_is_seeded_and_leaves_model_and_generator_unchanged():
    model = build_conv_net(dropout=0.5)
    weights = copy_state_dict(model)
    rng_state = torch.get_rng_state()
    reports = [run(model, generate_images(60), {"noise": v2.GaussianNoise(sigma=0.5)}) for _ in range(2)]
    assert reports[0] == reports[1]
    assert model.training
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert_same_weights(model, weights, atol=0)


def test_normalized_data_without_mean_and_std_is_rejected():
    x, y = generate_images()
    with pytest.raises(ValueError, match="mean= and std="):
        run(build_conv_net(), (4 * x - 2, y), {"noise": v2.GaussianNoise()})


@pytest.mark.parametrize("corruptions", [None, ["fog"], {"fog": []}, {"fog": "fog"}])
def test_clean_data_requires_transforms(corruptions):
    with pytest.raises(TypeError, match="corruptions"):
        run(build_conv_net(), generate_images(), corruptions)
