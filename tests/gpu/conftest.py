"""LIGHTNING_ADV_GPU=cpu runs these tests on the CPU. That checks the tests, and shows nothing about a GPU."""

import os

import pytest
import torch

from tests.integration.distributed.ranks import RankPool


@pytest.fixture(scope="session")
def device():
    device_type = os.environ.get("LIGHTNING_ADV_GPU", "cuda")
    if device_type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return device_type


@pytest.fixture(scope="session")
def two_gpus(device):
    """Two ranks: over NCCL where there are two GPUs, otherwise over gloo on one."""
    yield (ranks := RankPool(2, device))
    ranks.close()
