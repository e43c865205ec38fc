"""The example scripts, run end to end."""

import runpy
from pathlib import Path

import numpy as np
import torch
import wandb
from PIL import Image

from lightning_adv import Report
from tests.hub import require_hub_model
from tests.wandb_files import read_run


def load_example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / f"examples/{name}.py"))["main"]


def write_image_directory():
    """Write dark and light images of mixed sizes, modes and formats, and a file that is not an image."""
    generator = np.random.default_rng(0)
    for name, minimum in (("dark", 0), ("light $1", 128)):
        Path("images", name).mkdir(parents=True)
        Path("images", name, "notes.txt").write_text("not an image")
        for index in range(30):
            mode, extension = (("RGB", "JPG"), ("L", "png"), ("RGBA", "PNG"))[index % 3]
            pixels = generator.integers(minimum, minimum + 128, (30 + index, 40, 3), dtype=np.uint8)
            Image.fromarray(pixels).convert(mode).save(Path("images", name, f"{index}.{extension}"))
    return "images"


def test_finetuning_logs_resumes_and_reports(monkeypatch):
    require_hub_model("timm/resnet18.a1_in1k", monkeypatch)
    main = load_example("finetune_resnet")
    arguments = [write_image_directory(), "--image-size=16", "--effort=0.01", f"--output={Path.cwd()}/out"]
    main([*arguments, "--epochs=1"])
    wandb.finish()
    run = read_run("out")
    assert run.config["adversarial_training"]["threat"]["eps"] == 4 / 255
    assert run.summary["test/report/robust_accuracy"] == Report.load("out/report.json").robust_accuracy
    report = main([*arguments, "--epochs=2"])
    wandb.finish()
    assert torch.load("out/last.ckpt", weights_only=True)["global_step"] == 4
    (state,) = (state for state in torch.load("out/best.ckpt")["callbacks"].values() if state.get("monitor"))
    assert state["best_model_score"] >= run.summary["val/best_robust_acc"]
    assert [row.name for row in report.per_class] == ["dark", "light $1"]
    assert "light $1" in Path("out/report.html").read_text()


def test_tabular_training_improves_robustness_and_keeps_immutable_features(capsys):
    standard, adversarial = load_example("tabular")()
    assert adversarial.robust_accuracy > standard.robust_accuracy + 0.15
    assert adversarial.clean_accuracy > 0.9
    assert capsys.readouterr().out.count("Perturbed immutable features: 0") == 2
