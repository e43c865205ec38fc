import math

import numpy as np
import pytest

from lightning_adv.utils.validation import validate_int, validate_non_negative


@pytest.mark.parametrize("value", ["8/0", "1/2/3", "0,03", None, 10**400, "1e999999999/2", -1, math.nan], ids=range(8))
def test_validate_non_negative_names_parameter(value):
    with pytest.raises(ValueError, match=r"^sigma must be"):
        validate_non_negative(value, "sigma")


@pytest.mark.parametrize("value", [True, 2.0, "2", 0])
def test_validate_int_names_parameter_and_value(value):
    with pytest.raises(ValueError, match=f"^steps must be .* at least 1, not {value!r}"):
        validate_int(value, "steps", 1)


def test_validate_int_converts_numpy_integer():
    assert type(validate_int(np.int64(3), "steps", 1)) is int
