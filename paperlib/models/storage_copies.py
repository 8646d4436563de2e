"""Copies of tensor storages, shared so that a model's weights are duplicated at most once."""

from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage


class _StorageCopy(bytearray):
    """Unlike its base class, it can be the target of a weak reference."""


_copies_by_address: WeakValueDictionary[int, _StorageCopy] = WeakValueDictionary()


def view_as_bytes(storage: UntypedStorage) -> Tensor:
    """Return a uint8 vector that shares the memory of `storage`."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def view_as_buffer(storage: UntypedStorage) -> memoryview:
    """Return the memory of a CPU `storage`. `Tensor.numpy` would mark the storage as not resizable."""
    return np.from_dlpack(view_as_bytes(storage)).data


def copy_storage(storage: UntypedStorage) -> bytearray:
    """Return the bytes of a CPU `storage`. An earlier copy is reused if it is still equal, so never write to one."""
    buffer = view_as_buffer(storage)
    storage_copy = _copies_by_address.get(storage.data_ptr())
    if storage_copy is None or storage_copy != buffer:
        storage_copy = _StorageCopy(buffer)
        _copies_by_address[storage.data_ptr()] = storage_copy
    return storage_copy


def copy_to_host(tensor: Tensor) -> Tensor:
    """Return the values of a dense `tensor` on the CPU. The result may share a `copy_storage`, so never write to it."""
    storage = tensor.untyped_storage()
    fills_storage = 0 < tensor.nbytes == storage.nbytes()
    if not (tensor.is_cpu and fills_storage) or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().to("cpu", copy=True)
    values = torch.frombuffer(copy_storage(storage), dtype=tensor.dtype)
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
