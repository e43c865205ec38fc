import importlib
import sys

import pytest

from tests.integration.distributed.ranks import RankPool


@pytest.fixture(autouse=True)
def _require_linux():
    if sys.platform != "linux":
        pytest.skip("needs fork and the network interface lo")


def _create_pool(size):
    # Forked ranks inherit these modules, instead of each importing them on first use.
    for name in ("torch._dynamo", "torch.distributed.tensor", "lightning_adv.module"):
        importlib.import_module(name)
    pool = RankPool(size)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def two_ranks():
    yield from _create_pool(2)


@pytest.fixture(scope="session")
def three_ranks():
    yield from _create_pool(3)
