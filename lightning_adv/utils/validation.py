"""Validation of numeric arguments. `name` is the parameter that an error message names."""

import math
from typing import Any


def parse_number(value: Any, name: str) -> float:
    """Convert a number, or a string such as `"0.03"`, `"1e-3"` or `"8/255"`, to a float."""
    try:
        if isinstance(value, str) and "/" in value:
            numerator, denominator = value.split("/")
            return float(numerator) / float(denominator)
        return float(value)
    except TypeError, ValueError, ZeroDivisionError, OverflowError:
        raise ValueError(f"{name} must be a number or a fraction such as 8/255, not {value!r}.") from None


def validate_non_negative(value: Any, name: str) -> float:
    """Return `parse_number(value)`, which must be finite and at least 0."""
    number = parse_number(value, name)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value!r}.")
    return number


def validate_int(value: Any, name: str, minimum: int) -> int:
    """Return `value` as an `int`. It must be of an integer type and at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)
