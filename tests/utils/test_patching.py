from itertools import permutations
from types import SimpleNamespace

import pytest

from lightning_adv.utils.patching import patch_attribute


@pytest.mark.parametrize("exit_order", list(permutations(range(3))))
@pytest.mark.parametrize("attributes", [{}, {"value": "original"}])
def test_patches_exit_in_any_order(attributes, exit_order):
    owner = SimpleNamespace(**attributes)
    patches = {index: patch_attribute(owner, "value", index) for index in range(3)}
    for patch in patches.values():
        patch.__enter__()
    for index in exit_order:
        assert owner.value == max(patches)
        patches.pop(index).__exit__(None, None, None)
    assert vars(owner) == attributes
