"""Parse NAME=VALUES settings into a grid of pages' parameters."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import papermill

from paperbook.parameters import create_unknown_parameter_error
from paperlib.errors import PaperlibError
from paperlib.storage.files import translate_read_errors
from paperlib.utils.parsing import parse_value

MAX_GRID_POINTS = 200
Point = dict[str, Any]  # One value for each parameter that is set.

_VALUE_LIST = re.compile(r"(?:(?:\[[^][]*\]|[^][,]+)(?:,\s*|$))+")
_VALUE = re.compile(r"\[[^]]*\]|[^,\s][^,]*")


def read_defaults(page: Path) -> dict[str, str]:
    """Return each parameter of the notebook at `page`, with the source text of its default."""
    with translate_read_errors(page, "a notebook"):
        return {name: parameter["default"] for name, parameter in papermill.inspect_notebook(page).items()}


def parse_grid(pages: Sequence[Path], settings: Sequence[str]) -> list[Point]:
    """Return every combination of `settings` such as sigma_n=0.25,0.5. Brackets make a list one value: betas=[0,3].

    Raises:
        PaperlibError: If a setting is malformed, if none of `pages` has its parameter, or if the grid is too large.
    """
    declared_names = dict.fromkeys(name for page in pages for name in read_defaults(page))
    axes: dict[str, list[Any]] = {}
    for setting in settings:
        name, _, text = (token.strip() for token in setting.partition("="))
        if not _VALUE_LIST.fullmatch(text):
            raise PaperlibError(f"a setting must be like sigma_n=0.25,0.5 or betas=[0,3], got {setting!r}")
        if name not in declared_names:
            raise create_unknown_parameter_error(name, declared_names, len(pages))
        values = axes.get(name, []) + [parse_value(token.strip()) for token in _VALUE.findall(text)]
        axes[name] = list({repr(value): value for value in values}.values())  # A list is not hashable.
    point_count = math.prod(map(len, axes.values()))
    if point_count > MAX_GRID_POINTS:
        raise PaperlibError(f"the grid has {point_count:,} points, more than the limit of {MAX_GRID_POINTS}")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def format_point(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in point.items())
