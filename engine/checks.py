"""Checks of the numbers that users pass."""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any


def check_int(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """`value` as a Python int. NumPy and JAX integers pass; floats and booleans do not."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not low <= number <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {bounds}, got {value!r}")
    return number


def check_float(name: str, value: Any, low: float, high: float) -> float:
    value = value.item() if getattr(value, "shape", None) == () else value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and (isinstance(value, float) or abs(value) < 1e300)):
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, got {value!r}")
    return float(value)


def check_token_ids(ids: Iterable[Any], vocab_size: int) -> list[int]:
    checked = list(ids.tolist() if hasattr(ids, "tolist") else ids)
    for i, token in enumerate(checked):
        if type(token) is not int:
            checked[i] = token = check_int("a token id", token, 0)
        if not 0 <= token < vocab_size:
            raise ValueError(f"token id {token} is outside the vocabulary (0 to {vocab_size - 1})")
    return checked


def check_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)
