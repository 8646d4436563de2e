"""Finding every object that calling a model can read, for a `Snapshot` of it."""

import gc
import logging
import re
import sys
import weakref
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from functools import partial
from itertools import chain
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    EllipsisType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paperlib.models.references import is_core_module, is_user_module, list_code_names, list_global_names
from paperlib.models.state import is_dense

_MAX_OBJECT_COUNT = 200_000

_SCALAR_TYPES = frozenset({bool, int, float, complex, str, bytes, NoneType, EllipsisType, range})
_CONSTANT_TYPES = (
    *(np.number, np.bool_, np.dtype, np.ufunc, torch.dtype, torch.device, torch.memory_format, torch.Size),
    *(GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType, re.Pattern, PurePath),
    logging.Logger,  # It affects no output, and refers to most of the process.
)
_CONTAINER_TYPES = (dict, OrderedDict, defaultdict, list, tuple, set, frozenset, deque)
# The built-in types whose whole state `gc.get_referents` lists. Other types may have state that only C code can read.
_TRANSPARENT_TYPES = frozenset(
    {*_CONTAINER_TYPES, *_SCALAR_TYPES, object, SimpleNamespace, partial, slice}
    | {CellType, MappingProxyType, MethodType, BuiltinFunctionType, classmethod, staticmethod, property}
)
_LIBRARY_STATE_TYPES = (dict, list, set, Namespace, SimpleNamespace, Tensor, np.ndarray, nn.Module, ModuleType)
_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE.
_ENTRY_POINTS = ("__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__", "eval", "train")
_CONSTRUCTORS = {"__init__", "__new__"}
# Special methods that no operator calls. Searching those that Python generates would reach untrackable objects.
_NON_OPERATOR_METHODS = {*_CONSTRUCTORS, "__annotate__", "__annotate_func__"}
# Names by which code reads a file, the environment, the clock or an arbitrary global.
_EXTERNAL_ACCESS = re.compile(
    r"open|load|loadtxt|genfromtxt|fromfile|read_\w+|exists|environ|getenv|time|exec|globals|__import__|import_module"
)
# Names by which code reads an attribute whose name is a string at run time.
_REFLECTION_NAMES = {"getattr", "hasattr", "vars", "dir", "attrgetter", "methodcaller", "__dict__"}
# After any torch.compile, its wrapper of `Module.__init__` refers to every new module, but affects no output.
_MODULE_REGISTRY_PATCH = "torch._dynamo.mutation_guard"
_UNSEARCHED_PACKAGES = {"numpy", "scipy", *sys.stdlib_module_names}  # Only the identities of their members count.


class UntrackableError(Exception):
    """The model depends on state in which a change would not be detected."""


class ReachableState:
    """The objects that calling a model can read, by kind.

    All attributes of an instance count. A member of a class or a module counts if some reachable code has its name.

    Raises:
        UntrackableError: If an object has state that only C code can read, or the user's code may read a file.
    """

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.containers: list[Any] = []
        self.classes: list[type] = []
        self.functions: list[FunctionType] = []
        self.objects: list[object] = []
        self.lookups: list[tuple[Mapping[str, object], Iterable[str]]] = []  # Namespaces, and the names read there.
        self.has_external_code = False
        self._names = set(_ENTRY_POINTS)
        self._uses_reflection = False
        self._user_namespaces: list[Mapping[str, object]] = []
        self._library_classes: list[type] = []
        self._library_modules: list[ModuleType] = []

        visited: dict[int, object] = {}
        pending: list[object] = [model]
        while pending:
            while pending:
                value = pending.pop()
                if type(value) not in _SCALAR_TYPES and id(value) not in visited:
                    visited[id(value)] = value
                    pending += self._add_value(value)
            if len(visited) > _MAX_OBJECT_COUNT:
                raise UntrackableError(f"the model has {len(visited)} objects, expected at most {_MAX_OBJECT_COUNT}")
            members = self._list_named_members()
            pending = [value for value in members if type(value) not in _SCALAR_TYPES and id(value) not in visited]
        namespaces = [*self._user_namespaces, *map(vars, self._library_classes)]
        self.lookups += [(namespace, self._names) for namespace in namespaces]
        self.lookups += [(vars(module), vars(module).keys() & self._names) for module in self._library_modules]

    def list_reflected_names(self) -> list[str]:
        """Return the current member names of the user's classes and modules, if the user's code uses reflection."""
        if not self._uses_reflection:
            return []
        return [name for scope in self._user_namespaces for name in scope if not name.startswith(("__", "_abc_"))]

    def _add_value(self, value: Any) -> Iterable[object]:
        """Record `value`, and return the objects that it refers to."""
        cls = type(value)
        if cls in _CONTAINER_TYPES and cls is not defaultdict:  # Most objects are a layer's empty dicts of hooks.
            return self._add_container(value)
        if cls in (Tensor, nn.Parameter) and is_dense(value):
            self.tensors.append(value)
            return [vars(value)]
        if cls is np.ndarray and not value.dtype.hasobject:
            self.arrays.append(value)
            return []
        if cls is FunctionType:
            return self._add_function(value)
        if cls is weakref.ref:
            return [value()]
        if isinstance(value, type):
            return self._add_class(value)
        if isinstance(value, ModuleType):
            if is_user_module(value.__name__):
                self._user_namespaces.append(vars(value))
            else:
                self._library_modules.append(value)
            return []
        if isinstance(value, _CONSTANT_TYPES):
            return []
        if _get_native_base(cls) not in _TRANSPARENT_TYPES:
            raise UntrackableError(f"the model refers to a {cls.__qualname__}, whose state cannot be compared")
        if cls is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None):
            return []
        self.objects.append(value)
        contents = self._add_container(value) if isinstance(value, _CONTAINER_TYPES) else []
        return [cls, getattr(value, "__dict__", None), *gc.get_referents(value), *contents]

    def _add_container(self, container: Any) -> Iterable[object]:
        if type(container) not in (tuple, frozenset):
            self.containers.append(container)
        return chain(container, dict.values(container)) if isinstance(container, dict) else container

    def _add_class(self, cls: type) -> Iterable[object]:
        if cls.__flags__ & _IMMUTABLE_TYPE_FLAG:
            return []
        self.classes.append(cls)
        if is_user_module(cls.__module__):
            self._user_namespaces.append(vars(cls))
            # Operators call special methods without naming them.
            methods = {name for name, member in vars(cls).items() if isinstance(member, FunctionType)}
            self._names |= {name for name in methods if name.startswith("__")} - _NON_OPERATOR_METHODS
        else:
            self._library_classes.append(cls)
        return [type(cls), *cls.__bases__]

    def _add_function(self, function: FunctionType) -> Iterable[object]:
        self.functions.append(function)
        names = list_code_names(function.__code__)
        scope = function.__globals__
        references = [function.__defaults__, function.__kwdefaults__, function.__closure__, vars(function)]
        self._names.update(names)
        module_name = scope.get("__name__", "__main__")
        self.has_external_code |= not is_core_module(module_name)
        if module_name == _MODULE_REGISTRY_PATCH:
            return references
        if not is_user_module(module_name):
            self.lookups.append((scope, scope.keys() & names))
            return [*references, *filter(_is_library_state, map(scope.get, names))]
        global_names = list_global_names(function.__code__)
        if any(map(_EXTERNAL_ACCESS.fullmatch, [*names, *global_names])) or "eval" in global_names:
            raise UntrackableError(f"{function.__qualname__} may read state from outside the model")
        self._uses_reflection |= not _REFLECTION_NAMES.isdisjoint(names)
        self.lookups.append((scope, global_names))
        return [*references, *map(scope.get, global_names)]

    def _may_create_instances(self) -> bool:
        """Return whether the model refers to a user's class by name, or other than as the class of an instance."""
        instance_classes = {base for cls in set(map(type, self.objects)) for base in cls.__mro__}
        return any(
            is_user_module(cls.__module__) and (cls.__name__ in self._names or cls not in instance_classes)
            for cls in self.classes
        )

    def _list_named_members(self) -> list[object]:
        self._names.update(self.list_reflected_names())
        if self._may_create_instances():
            self._names |= _CONSTRUCTORS
        members: list[object] = []
        for namespace in [*self._user_namespaces, *map(vars, self._library_classes)]:
            members += map(namespace.get, namespace.keys() & self._names)
        for module in self._library_modules:
            if module.__name__.partition(".")[0] not in _UNSEARCHED_PACKAGES:
                members += filter(_is_library_state, map(vars(module).get, vars(module).keys() & self._names))
        return members


def _is_library_state(value: object) -> bool:
    """Return whether to search a library's global `value`. Searching all of them would cover most of the process."""
    if isinstance(value, FunctionType):
        return not is_core_module(value.__globals__.get("__name__"))
    return isinstance(value, _LIBRARY_STATE_TYPES) or is_dataclass(value)


def _get_native_base(cls: type) -> type:
    """Return the first class in the MRO of `cls` that is implemented in C."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & _IMMUTABLE_TYPE_FLAG or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
    )
