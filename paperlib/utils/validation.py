"""Argument checks. Each returns the checked value, or raises a PaperlibError that names the parameter `name`."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from paperlib.errors import PaperlibError


def check_finite(name: str, value: object) -> float:
    """Return `value` as a finite float. Booleans are rejected."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise PaperlibError(f"{name} must be a finite number, got {value!r}")
    return float(value)


def check_positive(name: str, value: object) -> float:
    """Return `value` as a finite float > 0."""
    number = check_finite(name, value)
    if number <= 0:
        raise PaperlibError(f"{name} must be positive, got {value}")
    return number


def check_non_negative(name: str, value: object) -> float:
    """Return `value` as a finite float >= 0."""
    number = check_finite(name, value)
    if number < 0:
        raise PaperlibError(f"{name} must not be negative, got {value}")
    return number


def check_probability(name: str, value: object) -> float:
    """Return `value` as a float in the open interval (0, 1)."""
    number = check_finite(name, value)
    if not 0 < number < 1:
        raise PaperlibError(f"{name} must lie strictly between 0 and 1, got {value}")
    return number


def check_int(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an int in [`minimum`, `maximum`]. Integral floats such as 1e5 are accepted."""
    number = check_finite(name, value)
    if not number.is_integer() or number < minimum:
        raise PaperlibError(f"{name} must be an integer of at least {minimum}, got {value}")
    if maximum is not None and number > maximum:
        raise PaperlibError(f"{name} must be at most {maximum:,}, got {value}")
    return int(value) if isinstance(value, Integral) else int(number)


def check_bool(name: str, value: object) -> bool:
    """Return `value` as a bool. Strings are rejected, because "false" is truthy."""
    if value not in (True, False):
        raise PaperlibError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise PaperlibError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value
