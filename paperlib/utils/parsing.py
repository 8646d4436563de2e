"""Parsing values and lists that arrive as text."""

import ast
import json
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from paperlib.errors import PaperlibError
from paperlib.utils.validation import check_non_negative

_KEYWORDS = {"true": True, "false": False, "none": None, "inf": math.inf}


def _split_list(value: object) -> Iterable[Any]:
    if isinstance(value, str):
        return value.strip("[]() ").replace(",", " ").split()
    return value if isinstance(value, Iterable) else [value]


def parse_radius(name: str, value: object) -> float:
    """Return `value` as a finite radius of at least 0. Text may be a fraction, such as "2/255"."""
    if not isinstance(value, str):
        return check_non_negative(name, value)
    numerator, slash, denominator = value.partition("/")
    try:
        radius = float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise PaperlibError(f"{name} must be numbers or fractions, such as 0.5 or 2/255, got {value!r}") from None
    return check_non_negative(name, radius)


def parse_radii(name: str, value: object) -> tuple[float, ...]:
    """Return a radius, an iterable of radii or text such as "0,2/255,0.5" as a non-empty tuple of floats."""
    radii = tuple(parse_radius(name, item) for item in _split_list(value))
    if not radii:
        raise PaperlibError(f"{name} must have at least one radius, got {value!r}")
    return radii


def parse_number_list(name: str, value: object) -> tuple[float, ...]:
    """Return `value` as a non-empty tuple of floats. `name` is the parameter that an error names.

    A command line passes only scalars, so 3, "0,3" and "[0, 3]" are accepted as well as iterables.
    """
    try:
        numbers = tuple(map(float, _split_list(value)))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers:
        raise PaperlibError(f"{name} must be numbers with commas between, such as 0,3; got {value!r}")
    return numbers


def parse_value(text: str) -> Any:
    """Return `text` as a Python literal that JSON can hold, or else unchanged.

    true, false, none and inf may be in any letter case. The items of a list need no quotes, as in [R_S,R_N].
    """
    stripped = text.strip()
    if stripped.lower() in _KEYWORDS:
        return _KEYWORDS[stripped.lower()]
    with suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(stripped)
        json.dumps(value)  # Raises TypeError for a set, bytes or a complex number.
        return value
    if stripped.startswith("[") and stripped.endswith("]"):
        return [parse_value(item.strip()) for item in stripped[1:-1].split(",") if item.strip()]
    return text
