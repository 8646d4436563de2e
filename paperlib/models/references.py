"""Listing the values that a user's code refers to, and walking the graph of such references."""

import dis
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_CORE_PACKAGES = {"torch", "paperlib", *sys.stdlib_module_names} - {"__main__"}


def walk_references(
    roots: Iterable[object], list_children: Callable[[Any], Iterable[object]], leaf_types: tuple[type, ...] = ()
) -> Iterator[Any]:
    """Yield each object that `roots` reach through `list_children` once, depth first and last child first.

    An instance of `leaf_types` is yielded at each occurrence, since whether equal values are one object is arbitrary.
    """
    visited: dict[int, object] = {}  # Holding each object stops its id from being reused.
    pending = list(roots)
    while pending:
        value = pending.pop()
        if isinstance(value, leaf_types):
            yield value
        elif id(value) not in visited:
            visited[id(value)] = value
            yield value
            pending += list_children(value)


def list_closure_values(function: FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            values.append(cell.cell_contents)
    return values


def list_function_references(function: FunctionType) -> list[object]:
    """Return the defaults and closure of `function`, and the globals and user modules' attributes that it reads."""
    references = [function.__defaults__, function.__kwdefaults__, *list_closure_values(function)]
    scope = function.__globals__
    references += [scope[name] for name in list_global_names(function.__code__) if name in scope]
    names = list_code_names(function.__code__)
    modules = [value for value in references if isinstance(value, ModuleType) and is_user_module(value.__name__)]
    return references + [vars(module)[name] for module in modules for name in names if name in vars(module)]


def list_code_names(code: CodeType) -> list[str]:
    """Return the names of the globals and attributes that `code` and its nested functions use, sorted."""
    return sorted({name for nested in _walk_code(code) for name in nested.co_names})


def list_global_names(code: CodeType) -> list[str]:
    """Return the globals that `code` reads, sorted. An import statement reads `__import__`.

    `list_code_names` also has attribute names, so `self.model` would select an unrelated global `model`.
    """
    instructions = [instruction for nested in _walk_code(code) for instruction in dis.get_instructions(nested)]
    names = {item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    if any(item.opname == "IMPORT_NAME" for item in instructions):
        names.add("__import__")
    return sorted(names)


def list_class_members(cls: type) -> list[object]:
    """Return the bases, attributes and functions of a user's class, or nothing for a library's class."""
    if not is_user_module(cls.__module__):
        return []
    members = [member for name, member in vars(cls).items() if name == "__call__" or not name.startswith("__")]
    return [*cls.__bases__, *map(unwrap_descriptor, members)]


def is_user_module(name: str | None) -> bool:
    """Return whether the module `name` is neither paperlib, the standard library nor an installed package."""
    if name is None or name == "__main__":
        return True
    if name.partition(".")[0] in {"paperlib", *sys.stdlib_module_names}:
        return False
    return not is_installed(Path(getattr(sys.modules.get(name), "__file__", None) or ""))


def is_installed(path: Path) -> bool:
    """Return whether the file at `path` belongs to an installed package."""
    return bool({"site-packages", "dist-packages"} & set(path.parts))


def is_core_module(name: str | None) -> bool:
    """Return whether the module `name` belongs to torch, paperlib or the standard library."""
    return (name or "builtins").partition(".")[0] in _CORE_PACKAGES


def unwrap_descriptor(member: object) -> object:
    """Return the function behind a property, a static method or a class method, and any other `member` itself."""
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and that of its nested functions and generator expressions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)
