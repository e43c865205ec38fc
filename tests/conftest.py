import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ["WANDB_MODE"] = "offline"
os.environ["MPLBACKEND"] = "Agg"
os.environ["OMP_NUM_THREADS"] = "1"  # For subprocesses.
torch.set_num_threads(1)
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "wandb-data"))


@pytest.fixture(scope="session")
def data_dir():
    if "LIGHTNING_ADV_DATA" not in os.environ:
        pytest.skip("needs real data: set LIGHTNING_ADV_DATA to its directory")
    return Path(__file__).parents[1] / os.environ["LIGHTNING_ADV_DATA"]
