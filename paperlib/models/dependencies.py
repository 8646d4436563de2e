"""Listing and hashing the values that a user's function refers to, such as its noise and its hyperparameters."""

import sys
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from paperlib.models.hashing import hash_value
from paperlib.models.references import is_user_module, list_class_members, list_function_references, walk_references

_SCALAR_TYPES = (Number, str, bytes, type(None), np.generic, Enum, PurePath)
_HASHED_TYPES = (Tensor, np.ndarray, nn.Module, set, frozenset, CodeType, FunctionType, type, ModuleType)
_SETTINGS_MODULES = ("torch.distributions", "torchvision.transforms")  # Their objects hold only hyperparameters.


def list_dependencies(function: object) -> list[object]:
    """Return `function`'s code and the values that it reaches by name, in an order that is the same in each process.

    The search follows globals, closures, defaults, containers, dataclasses, and the user's own functions and objects.
    Of a library's callable object, such as an augmentation, it follows the public attributes. It omits other objects,
    such as loggers and files, whose state differs between processes.
    """
    values = walk_references([function], lambda value: _list_children(value, is_root=value is function), _SCALAR_TYPES)
    return [value for value in values if isinstance(value, _SCALAR_TYPES + _HASHED_TYPES) or is_dataclass(value)]


def hash_dependencies(function: object) -> str:
    """Hash the values that `list_dependencies` returns, and the source files that define them."""
    return hash_value(list_dependencies(function))


def hash_model_dependencies(model: nn.Module) -> str:
    """Hash `model` and the values that its layers' code reads, such as a global dict, which `hash_model` omits."""
    return hash_dependencies([model])


def _list_layer_contents(layer: nn.Module) -> list[object]:
    """Return the class, the mode, the attributes and the hooks of `layer`. A hook's key differs between processes."""
    attributes = [value for name, value in vars(layer).items() if name != "card"]
    return [type(layer), *(list(value.values()) if isinstance(value, dict) else value for value in attributes)]


def _list_children(value: Any, is_root: bool) -> list[object]:
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        if is_root or is_user_module(value.__module__):
            return [value.__code__, *list_function_references(value)]
        return [vars(value).get("__wrapped__")]  # A library's decorator may wrap a user's function.
    if isinstance(value, type):
        return list_class_members(value)
    if isinstance(value, nn.Module):
        return _list_layer_contents(value)
    if is_dataclass(value):
        return [type(value), *(getattr(value, field.name, None) for field in fields(value))]
    module_name = type(value).__module__
    holds_settings = isinstance(value, Namespace | SimpleNamespace) or module_name.startswith(_SETTINGS_MODULES)
    if is_root or holds_settings or is_user_module(module_name):
        return [type(value), getattr(value, "__dict__", None)]
    if callable(value) and module_name.partition(".")[0] not in sys.stdlib_module_names:
        return [{name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}]
    return []
