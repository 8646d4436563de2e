"""Hashes of a user's model or code. They change whenever its results might, so that no stale run is reused."""

import ast
import hashlib
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paperlib.models.references import (
    is_core_module,
    is_installed,
    list_closure_values,
    list_code_names,
    unwrap_descriptor,
)
from paperlib.models.wrappers import ExternalModel

_HASH_VERSION = 2
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_EXCLUDED_ATTRIBUTES = ("card", "_parameters", "_buffers", "_modules")
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_MAX_SOURCE_FILES = 300  # In breadth-first order of imports.
_MAX_DEPTH = 100  # Stays within Python's recursion limit.


def hash_model(model: nn.Module, modules: Iterable[ModuleType] = ()) -> str:
    """Hash the weights, each layer's attributes, and the code of its classes and of `modules`."""
    content = [model.settings, model.body] if isinstance(model, ExternalModel) else [model]
    return _hash_with_sources([*content, *modules])


def hash_value(value: object) -> str:
    """Hash any `value`, and the source files of the classes and functions in it, other than torch's and paperlib's."""
    # Stored hashes fix the enclosing nodes, which are those of a module with the attribute "dependencies".
    return _hash_with_sources([_Node("module", [nn.Module, {"dependencies": value}, []])])


def hash_weights(model: nn.Module) -> str:
    """Hash the state dict alone, for comparing a model with itself later in the same process."""
    return _Hasher().compute_digest(model.state_dict()).hex()[:16]


def hash_user_code(value: object) -> str | None:
    """Hash the code of `value`'s class, or return None if the class is paperlib's, which `METHODS` versions."""
    return None if is_core_module(type(value).__module__) else _hash_with_sources(type(value))


def _hash_with_sources(value: object) -> str:
    hasher = _Hasher()
    digest = hasher.compute_digest(value)
    return hasher.compute_digest([_HASH_VERSION, digest, _read_sources(hasher.module_names)]).hex()[:16]


class _Node(NamedTuple):
    """A node of the Merkle tree with an explicit label."""

    label: str
    children: list[object]


class _Hasher:
    """A Merkle hash of an object graph. Each node's digest covers its kind and its children's fixed-size digests."""

    def __init__(self) -> None:
        self.module_names: set[str] = set()  # The modules that define the classes and functions visited.
        self._visited: dict[int, tuple[object, bytes]] = {}  # Holding each object stops its id from being reused.

    def compute_digest(self, value: Any, depth: int = 0) -> bytes:
        if id(value) not in self._visited and depth < _MAX_DEPTH:
            self._visited[id(value)] = value, b""  # A cycle ends here.
            label, children = self._describe(value)
            digests = [self.compute_digest(child, depth + 1) for child in children]
            if isinstance(value, set | frozenset | Mapping):  # The order of a set's items differs between processes.
                digests.sort()
            self._visited[id(value)] = value, hashlib.sha256(repr((label, digests)).encode()).digest()
        return self._visited.get(id(value), (None, b""))[1]

    def _describe(self, value: Any) -> tuple[str, Iterable[object]]:
        """Return a label for `value`, and the objects that it contains."""
        if type(value) in _SCALARS:
            return repr(value), ()
        if isinstance(value, _Node):
            return value
        if isinstance(value, Tensor):
            return _describe_tensor(value), ()
        if isinstance(value, nn.Module):
            return "module", _get_module_contents(value)
        if isinstance(value, np.ndarray | np.generic):
            return f"{value.dtype}{value.shape}", [value.tolist() if value.dtype.hasobject else value.tobytes()]
        if isinstance(value, Mapping):
            return "mapping", list(value.items())
        if isinstance(value, tuple | list | deque | set | frozenset):
            return type(value).__name__, value
        if isinstance(value, partial):
            return "partial", [value.func, value.args, value.keywords]
        if isinstance(value, MethodType):
            return "method", [value.__func__, value.__self__]
        if isinstance(value, CodeType):
            return "code", [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, ModuleType):
            self.module_names.add(value.__name__)
            return f"import {value.__name__}", ()
        if isinstance(value, type | FunctionType):
            self.module_names.add(value.__module__ or "builtins")
            return f"define {value.__qualname__}", _get_definition_contents(value)
        if isinstance(value, Enum):
            return "enum", [type(value), value.name, value.value]
        is_user_object = not is_core_module(type(value).__module__) and hasattr(value, "__dict__")
        if is_user_object or isinstance(value, Namespace | SimpleNamespace):
            return "object", [type(value), vars(value)]
        return re.sub(r"0x[0-9a-fA-F]{6,}", "", repr(value)), [type(value)]  # Addresses differ between processes.


def _describe_tensor(tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return "lazy tensor"
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    raw = dense.cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype}{tuple(tensor.shape)}{hashlib.sha256(raw.data).hexdigest()}"


def _get_module_contents(module: nn.Module) -> list[object]:
    if type(module).__module__.startswith("torch._dynamo."):  # torch.compile's state differs between processes.
        return [module._orig_mod]
    attributes = {name: value for name, value in vars(module).items() if name not in _EXCLUDED_ATTRIBUTES}
    for name in attributes.keys() & _TORCH_ATTRIBUTES:
        torch_attribute = attributes.pop(name)
        if isinstance(torch_attribute, dict) and torch_attribute:  # Hooks, which a process-wide counter numbers.
            attributes[name] = list(torch_attribute.values())
    attributes.update(module.named_parameters(recurse=False, remove_duplicate=False))
    attributes.update(module.named_buffers(recurse=False, remove_duplicate=False))
    contents = [type(module), attributes, list(module._modules.items())]
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        contents.append(getattr(module, "code", None))
    if type(module).__module__.startswith("torch.ao."):  # Quantized layers pack their weights.
        contents.append(module.state_dict())
    return contents


def _get_definition_contents(definition: type | FunctionType) -> list[object]:
    """Return what a class or function depends on, besides the source file of its module.

    A script or notebook has no such file, so its bytecode counts, with the constants and definitions that it names.
    """
    is_in_main = definition.__module__ == "__main__"
    if isinstance(definition, type):
        members = {name: unwrap_descriptor(member) for name, member in vars(definition).items() if is_in_main}
        user_members = {name: member for name, member in members.items() if name[:2] != "__" or callable(member)}
        return [definition.__bases__, _select_constants(user_members)]
    if is_core_module(definition.__module__):
        return []
    contents: list[object] = [definition.__defaults__, definition.__kwdefaults__, list_closure_values(definition)]
    if is_in_main:
        names = [name for name in list_code_names(definition.__code__) if name in definition.__globals__]
        contents += [definition.__code__, _select_constants({name: definition.__globals__[name] for name in names})]
    elif definition.__name__ == "<lambda>":  # The name does not tell one from another.
        contents.append(definition.__code__.co_firstlineno)
    return contents


def _select_constants(namespace: dict[str, object]) -> dict[str, object]:
    """Drop mutable values, such as a list of losses, which running the code may change."""
    constant_types = (*_SCALARS, tuple, type, FunctionType, ModuleType)
    return {name: value for name, value in namespace.items() if isinstance(value, constant_types)}


def _read_sources(module_names: set[str]) -> list[bytes]:
    """Return the source of `module_names`, and of their transitive imports outside installed packages."""
    sources: dict[str, bytes] = {}
    pending = deque((name, True) for name in sorted(module_names))
    while pending and len(sources) < _MAX_SOURCE_FILES:
        name, is_root = pending.popleft()
        if name in sources or name == "__main__" or is_core_module(name):
            continue
        spec = _find_module_spec(name)
        if not spec or not spec.has_location:
            continue
        path = Path(str(spec.origin))
        if path.is_file() and (is_root or not is_installed(path)):
            sources[name] = path.read_bytes()
            if not is_installed(path) and path.suffix == ".py":
                pending += [(imported, False) for imported in _find_imports(sources[name], spec.parent)]
    return sorted(sources.values())


def _find_module_spec(name: str) -> ModuleSpec | None:
    """Locate a module without importing it or its parents."""
    if spec := getattr(sys.modules.get(name), "__spec__", None):
        return spec
    parent = name.rpartition(".")[0]
    search_paths = getattr(_find_module_spec(parent), "submodule_search_locations", None) if parent else sys.path
    return PathFinder.find_spec(name, list(search_paths)) if search_paths else None


def _find_imports(source: bytes, package: str | None) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
