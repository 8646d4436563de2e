"""A plain callable as a module, so that it is checked, hashed and restored as a module is."""

import inspect
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from paperlib.errors import PaperlibError
from paperlib.models.references import is_user_module, list_class_members, list_function_references

Model = nn.Module | Callable[[Tensor], Any]
_MAX_DEPTH = 8


class FunctionModel(nn.Module):
    """Calls `function`. The modules that it refers to are submodules, so they enter evaluation mode with this one."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        values = list(_find_referenced_values(function))
        self.referenced_modules = nn.ModuleList(value for value in values if isinstance(value, nn.Module))
        self.referenced_arrays = [value for value in values if not isinstance(value, nn.Module)]  # For its hash.

    def forward(self, inputs: Tensor) -> Any:
        return self.function(inputs)


def convert_to_module(model: Model) -> nn.Module:
    """Return `model` if it is a module, or else a `FunctionModel` that calls it."""
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, type):
        raise PaperlibError(f"model must be a torch.nn.Module or a function, got the class {model.__name__} itself")
    if not callable(model):
        raise PaperlibError(f"model must be a torch.nn.Module or a function, got {type(model).__name__}")
    return FunctionModel(model)


def _find_referenced_values(function: object) -> Iterator[Any]:
    """Yield each module, tensor and array within `_MAX_DEPTH` references of `function`, once."""
    visited: dict[int, object] = {}  # Holding each object stops its id from being reused.
    pending = deque([(function, 0)])
    while pending:
        value, depth = pending.popleft()
        if id(value) in visited:
            continue
        visited[id(value)] = value
        if isinstance(value, nn.Module | Tensor | np.ndarray):
            yield value
        elif depth < _MAX_DEPTH:
            pending += [(child, depth + 1) for child in _list_references(value, is_root=depth == 0)]


def _list_references(value: Any, is_root: bool) -> list[Any]:
    """Return where to search next. The order sets that of a `FunctionModel`'s contents, and so its stored hash."""
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        if is_root or is_user_module(value.__module__):
            return [*list_function_references(value), vars(value).get("__wrapped__")]
        # A library's function reaches a user's module through its closure, as a decorator does.
        return list_function_references(value) if value.__closure__ else []
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, type):
        return list_class_members(value)
    if inspect.ismodule(value):
        return []
    if is_user_module(type(value).__module__):
        return [type(value), *getattr(value, "__dict__", {}).values()]
    attributes = getattr(value, "__dict__", {}).values()
    if callable(value) or isinstance(value, SimpleNamespace | Namespace):
        return list(attributes)
    # The search ends at any other library object, since a logger or a stream leads to the whole process.
    return [attribute for attribute in attributes if isinstance(attribute, nn.Module | Tensor | np.ndarray)]
