from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from lightning_adv import Report, compare_reports
from lightning_adv.cli.pretrained import load_model
from tests.data.images import build_data, save_image
from tests.hub import require_hub_model

THREAT = ["--threat", "{name: Linf, eps: 20/255}", "--attack", "{name: PGD, steps: 5}", "--report=report.json"]
NETWORK = ["--model.class_path=user_code.Network", "--data.root=images", "--data.image_size=2"]
IDENTITY_WEIGHTS = {"weight": torch.eye(3), "bias": torch.zeros(3)}


@pytest.fixture
def run(run_cli):
    def run_evaluate(*arguments):
        run_cli("evaluate", *THREAT, *arguments)
        return Report.load("report.json")

    torch.save(IDENTITY_WEIGHTS, "weights.pt")
    return run_evaluate


def write_images(channel_by_directory, margins=(30, 50)):
    """Write images in which one channel exceeds the others by each of `margins`. Those above 40 are robust."""
    for directory, channel in channel_by_directory.items():
        for index, margin in enumerate(margins):
            color = tuple(100 + margin * (each == channel) for each in range(3))
            save_image(f"images/{directory}/{index}.png", Image.new("RGB", (4, 4), color))


def save_transformers_model(cls=transformers.ResNetForImageClassification, **processor_options):
    labels = {0: "tabby, tabby cat", 1: "dog", 2: "sea lion"}
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], id2label=labels)
    cls(config).save_pretrained("model")
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}, **processor_options).save_pretrained("model")


@pytest.mark.parametrize("path", ["weights.pt", "prefixed.pt", "weights.safetensors"])
def test_class_path_with_weights_reaches_exact_robust_accuracy(run, capsys, path):
    write_images({"a": 0, "b": 1, "c": 2})
    torch.save({f"module.net.{key}": value for key, value in IDENTITY_WEIGHTS.items()}, "prefixed.pt")
    save_file(IDENTITY_WEIGHTS, "weights.safetensors")
    report = run(*NETWORK, "--weights", path, "--html=report.html", "--html_examples=2")
    assert report.robust.tolist() == [False, True] * 3
    assert report.clean_accuracy == 1
    expected = {"model": "user_code.Network", "checkpoint": path, "split": "all images"}
    assert report.conditions.items() >= expected.items()
    assert str(report) in capsys.readouterr().out
    assert Path("report.html").read_text().count("<img") == 6


def test_epsilon_stays_in_pixel_units_under_normalization(run):
    write_images({"a": 0, "b": 1, "c": 2})
    report = run(*NETWORK, "--weights=weights.pt", "--mean=[0.5, 0.5, 0.6]", "--std=[0.1, 0.1, 0.1]")
    # The larger mean costs class 2 a margin of 25.5 / 255.
    assert [row.robust_accuracy for row in report.per_class] == [0.5, 0.5, 0]
    assert "mean=[0.5, 0.5, 0.6]" in str(report)


def test_numeric_class_directories_of_validation_split_are_output_indices(run):
    write_images({"train/2": 0, "val/2": 2})
    report = run(*NETWORK, "--weights=weights.pt")
    assert (report.labels.tolist(), report.clean_accuracy, report.conditions["split"]) == ([2, 2], 1, "val")


def test_max_examples_samples_all_classes(run):
    write_images({"a": 0, "b": 1, "c": 2}, [50] * 12)
    report = run(*NETWORK, "--weights=weights.pt", "--max_examples=12")
    assert (report.count, len(report.per_class)) == (12, 3)


def test_lightning_checkpoint_is_evaluated_on_its_held_out_split(run):
    write_images({"a": 0, "b": 1, "c": 2}, [50] * 12)
    data = build_data("folder", "images")
    checkpoint = {"state_dict": IDENTITY_WEIGHTS, "ImageData": data.state_dict(), "pytorch-lightning_version": "2.6.6"}
    torch.save(checkpoint, "model.ckpt")
    assert run(*NETWORK, "--weights=model.ckpt").count == len(data.test_dataloader().dataset) < 36


def test_reports_of_same_files_are_comparable_at_different_resolutions(run):
    write_images({"a": 0, "b": 1, "c": 2})
    reports = {size: run(*NETWORK, "--weights=weights.pt", f"--data.image_size={size}") for size in "23"}
    assert compare_reports(reports).rows[1].difference == 0
    write_images({"a": 1})
    with pytest.raises(ValueError, match="2 of 6 inputs differ"):
        compare_reports(reports | {"edited": run(*NETWORK, "--weights=weights.pt")})


def test_custom_data_module(run):
    report = run(NETWORK[0], "--weights=weights.pt", "--data=user_code.Data", "--data.count=7")
    assert (report.count, report.clean_accuracy) == (7, 1)


def test_transformers_model_supplies_normalization_size_and_class_names(run):
    save_transformers_model(image_mean=[0.1, 0.2, 0.3], image_std=[0.5, 0.25, 2.0])
    write_images({"Sea_Lion": 0, "tabby": 1})
    report = run("--model=model", "--data.root=images")
    assert report.labels.tolist() == [2, 2, 0, 0]
    assert report.conditions["mean"] == pytest.approx([0.1, 0.2, 0.3], abs=1e-5)
    assert report.conditions["std"] == pytest.approx([0.5, 0.25, 2], abs=1e-5)
    assert report.conditions["image_size"] == 8


def test_transformers_model_without_trained_head_is_rejected(run):
    save_transformers_model(transformers.ResNetModel)
    with pytest.raises(ValueError, match=r"untrained weights.*classifier"):
        run("--model=model")


def test_timm_name_supplies_weights_preprocessing_and_wordnet_ids(monkeypatch):
    name = require_hub_model("timm/resnet18.a1_in1k", monkeypatch)
    model = load_model(name, None, None, False)
    assert (model.mean, model.std) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert model.image_options == {"image_size": 224, "crop_fraction": 0.95}
    assert model.class_indices["n01443537"] == model.class_indices["goldfish"] == 1
    assert torch.equal(model.network.fc.bias, timm.create_model("resnet18.a1_in1k", pretrained=True).fc.bias)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "untrained weights"),
        (["--weights=weights.pt"], r"3 outputs and the data has 2 classes, of which \['a', 'b'\]"),
        (["--weights=weights.pt", "--mean=[0.5]"], "both --mean and --std"),
        (["--weights=weights.pt", "--threat.mean=0.5", "--threat.std=0.2"], "pass only --mean and --std"),
        (["--weights=truncated.pt"], r"truncated\.pt is truncated"),
        (["--model=resnet19"], "'resnet19' is not a timm model"),
        (["--model=resnet18", "--num_classes=2"], "untrained output layer"),
    ],
)
def test_invalid_arguments_are_rejected(run, arguments, message):
    write_images({"a": 0, "b": 1})
    Path("truncated.pt").write_bytes(Path("weights.pt").read_bytes()[:100])
    with pytest.raises(ValueError, match=message):
        run(*NETWORK, *arguments)
