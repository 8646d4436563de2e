"""A record of everything that determines a model's function, with a test for changes that takes milliseconds.

Python objects are compared by identity, and tensors and arrays bit by bit. Version counters would not do, since a write
through `.data` or a NumPy view does not increment them.
"""

import gc
import logging
import operator
from collections import defaultdict
from itertools import chain, repeat

import torch
from torch import Tensor, UntypedStorage, nn

from paperlib.models.reachable_state import ReachableState, UntrackableError
from paperlib.models.storage_copies import copy_storage, view_as_buffer, view_as_bytes

MAX_SNAPSHOT_BYTES = 2**29  # A snapshot holds a copy of each tensor, on its device.
_get_function_parts = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__", "__dict__")
_get_tensor_options = operator.attrgetter("dtype", "requires_grad")
_MISSING = object()
_logger = logging.getLogger(__name__)


def take_snapshot(model: nn.Module) -> "Snapshot | None":
    """Return a snapshot of `model`, or None if it is too large or has state that cannot be compared."""
    try:
        return Snapshot(ReachableState(model))
    except Exception:  # Inspecting a user's objects may fail in any way, and copying them may exhaust the memory.
        _logger.debug("The model will be prepared at each call", exc_info=True)
        return None


class Snapshot:
    """A model's tensors, attributes, hooks and code, and the globals and closures that its code reads.

    Attributes:
        has_external_code: Whether the model has code from outside torch, paperlib and the standard library.
    """

    def __init__(self, state: ReachableState) -> None:
        self.has_external_code = state.has_external_code
        self._state = state
        self._lengths = list(map(len, state.containers))
        self._filled_containers = [container for container in state.containers if len(container)]
        self._filled_dicts = [container for container in self._filled_containers if isinstance(container, dict)]
        self._references = self._list_references()  # Holding each object stops its id from being reused.
        self._tensor_metadata = self._list_tensor_metadata()
        storages = _group_storages(state.tensors)
        byte_count = sum(array.nbytes for array in state.arrays) + sum(map(len, chain(*storages.values())))
        if byte_count > MAX_SNAPSHOT_BYTES:
            raise UntrackableError(f"the model has {byte_count} bytes, expected at most {MAX_SNAPSHOT_BYTES}")
        self._array_values = self._list_array_values()
        self._copies = [
            _HostCopy(group) if device.type == "cpu" else _DeviceCopy(group) for device, group in storages.items()
        ]

    def is_current(self) -> bool:
        """Return whether nothing has changed. It synchronizes once with each device, and copies no tensor from it."""
        if list(map(len, self._state.containers)) != self._lengths:
            return False
        references = self._list_references()
        return (
            len(references) == len(self._references)
            and all(map(operator.is_, references, self._references))
            and self._list_tensor_metadata() == self._tensor_metadata
            and self._list_array_values() == self._array_values
            and all(copy.is_current() for copy in self._copies)
        )

    def _list_references(self) -> list[object]:
        """Return each object that a dependency refers to. The loops run in C, since a deep network has thousands."""
        state = self._state
        return [
            *chain.from_iterable(self._filled_containers),
            *chain.from_iterable(map(dict.values, self._filled_dicts)),
            *gc.get_referents(*state.objects),
            *map(type, state.objects),
            *map(type, state.tensors),
            *chain.from_iterable(map(_get_function_parts, state.functions)),
            *(cls.__mro__ for cls in state.classes),
            *chain.from_iterable(map(scope.get, names, repeat(_MISSING)) for scope, names in state.lookups),
            *state.list_reflected_names(),
        ]

    def _list_tensor_metadata(self) -> list[list[object]]:
        getters = (Tensor.data_ptr, Tensor.size, Tensor.stride, Tensor.is_conj, _get_tensor_options)
        return [list(map(getter, self._state.tensors)) for getter in getters]

    def _list_array_values(self) -> list[object]:
        return [(array.dtype, array.shape, array.tobytes()) for array in self._state.arrays]


class _HostCopy:
    """A copy of some storages on the CPU. Comparing a `bytearray` with a buffer is one call of memcmp."""

    def __init__(self, storages: list[UntypedStorage]) -> None:
        self._views = list(map(view_as_buffer, storages))
        self._values = list(map(copy_storage, storages))

    def is_current(self) -> bool:
        return self._values == self._views


class _DeviceCopy:
    """A copy of some storages on an accelerator. Comparing takes one concatenation and one synchronization."""

    def __init__(self, storages: list[UntypedStorage]) -> None:
        self._vectors = list(map(view_as_bytes, storages))
        self._values = torch.cat(self._vectors)

    def is_current(self) -> bool:
        return torch.equal(torch.cat(self._vectors), self._values)


def _group_storages(tensors: list[Tensor]) -> dict[torch.device, list[UntypedStorage]]:
    """Return the distinct storages of `tensors` on each device."""
    groups = defaultdict(list)
    for storage in {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}.values():
        groups[storage.device].append(storage)
    return groups
