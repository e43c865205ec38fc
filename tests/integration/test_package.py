import inspect
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.cli import LightningCLI

from lightning_adv.data import ImageData

ROOT = Path(__file__).parents[2]


def run_python(*args):
    return subprocess.run([sys.executable, *map(str, args)], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_wheel_has_one_top_level_package_with_every_module():
    for name in ("lightning_adv", "callbacks", "rl_ext"):
        shutil.copytree(ROOT / name, Path("source", name), symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    run_python("-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check", "--outdir", "dist", "source")
    (wheel,) = Path("dist").iterdir()
    expected = {
        f"lightning_adv/{path.relative_to(ROOT)}"
        for top in ("callbacks", "rl_ext")
        for path in (ROOT / top).rglob("*.py")
    }
    expected |= {str(path.relative_to(ROOT)) for path in (ROOT / "lightning_adv").rglob("*.py")}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == expected | {"lightning_adv/py.typed", "lightning_adv/evaluation/templates/report.html"}


def test_core_import_loads_no_framework():
    imported = run_python("-c", "import sys, lightning_adv, lightning_adv.methods; print(*sys.modules)").split()
    assert "torch" in imported
    assert not {"lightning", "torch._dynamo", "scipy", "stable_baselines3", "wandb", "matplotlib"} & set(imported)


def test_rl_import_does_not_load_lightning():
    assert "lightning" not in run_python("-c", "import sys, lightning_adv.rl_ext; print(*sys.modules)").split()


def test_demo_trains_a_robust_classifier():
    printed = run_python(ROOT / "examples/demo.py", "--epochs", 8)
    standard, robust = ([*map(float, row)] for row in re.findall(r"the callback +([\d.]+)% +([\d.]+)%", printed))
    assert min(standard[0], robust[0]) > 90
    assert robust[1] > standard[1] + 10
    assert Path("outputs/demo.png").stat().st_size > 0


def test_the_private_names_that_the_command_line_and_the_audit_rely_on():
    assert "self._parse_ckpt_path()" in inspect.getsource(LightningCLI.__init__)
    sampler = range(4)
    assert DistributedSamplerWrapper(sampler, num_replicas=2, rank=0).dataset._sampler is sampler


def test_missing_extra_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(ImportError, match=re.escape('pip install "lightning-adv[examples]"')):
        ImageData("digits").setup("fit")
