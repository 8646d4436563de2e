"""Reading the tensors in a PyTorch checkpoint. Nothing that the file names is imported or called."""

import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

import torch

from paperlib.errors import PaperlibError

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


class Placeholder(dict):
    """Stands for any class or function that a file names. Calling it only records the arguments."""

    name = ""
    arguments: tuple = ()
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self, *arguments: Any) -> "Placeholder":
        return self

    def __setstate__(self, state: Any) -> None:
        """Discard an object's state, or the items of a list's subclass."""

    append = extend = __setstate__


def create_code_error(path: Path, name: str) -> PaperlibError:
    return PaperlibError(f"{path} would run code ({name}), so it was not loaded: save only model.state_dict()")


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, path: Path, file: IO[bytes], dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.path = path
        self.dtypes = dtypes

    def find_class(self, module: str, name: str) -> type:
        return type("Placeholder", (Placeholder,), {"name": f"{module}.{name}"})

    def persistent_load(self, record: tuple) -> tuple[str, int]:
        """Record a storage's dtype, and return its key and the offset of this view."""
        if record[0] != "storage":
            raise create_code_error(self.path, record[1].name)
        _, storage_type, key, _, _, *views = record
        if dtype := _STORAGE_DTYPES.get(storage_type.name.rpartition(".")[2]):
            self.dtypes[key] = dtype
        return key, views[0][1] if any(views) else 0


def load_zip(path: Path) -> Any:
    """Read the format of PyTorch 1.6 and later: an archive with one pickle, and one member for each storage."""
    dtypes: dict[str, torch.dtype] = {}
    storages = {}
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as file:
            content = _InertUnpickler(path, file, dtypes).load()
        for key, dtype in dtypes.items():
            buffer = bytearray(archive.read(f"{root}/data/{key}"))
            storages[key] = torch.frombuffer(buffer, dtype=dtype) if buffer else torch.empty(0, dtype=dtype)
    return _rebuild_tensors(content, storages)


def load_legacy(path: Path) -> Any:
    """Read the format before PyTorch 1.6, which locuslab/smoothing's checkpoints have.

    A file is five pickles: a magic number, a version, the writer's system, the content and its storages' keys. Then
    comes each storage, as a count and its little-endian values.
    """
    dtypes: dict[str, torch.dtype] = {}
    storages = {}
    file_size = path.stat().st_size
    with path.open("rb") as file:
        if _InertUnpickler(path, file, dtypes).load() != _MAGIC_NUMBER:
            raise pickle.UnpicklingError("no magic number")
        _, _, content, keys = [_InertUnpickler(path, file, dtypes).load() for _ in range(4)]
        for key in keys:
            [count] = struct.unpack("<Q", file.read(8))
            if file.tell() + count * dtypes[key].itemsize > file_size:
                raise pickle.UnpicklingError("truncated storage")
            storages[key] = torch.empty(count, dtype=dtypes[key])
            file.readinto(storages[key].view(torch.uint8).numpy().data)
    return _rebuild_tensors(content, storages)


def _rebuild_tensors(content: Any, storages: dict[str, torch.Tensor]) -> Any:
    """Return `content` with the dense tensors at its top two levels rebuilt. Other objects stay placeholders."""
    rebuilt_mappings: dict[tuple[int, int], dict] = {}  # A file may name one mapping many times.

    def rebuild(value: Any, max_depth: int) -> Any:
        name = value.name if isinstance(value, Placeholder) else ""
        arguments = value.arguments if isinstance(value, Placeholder) else ()
        if name in ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"):
            return rebuild(arguments[0], 0)
        # A seventh argument marks a conjugated or negated view.
        if name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2") and not any(arguments[6:]):
            (key, start), offset, size, stride = arguments[:4]
            return storages[key].as_strided(size, stride, start + offset)  # Raises if out of bounds.
        if not (max_depth and isinstance(value, dict)):
            return value
        if (id(value), max_depth) not in rebuilt_mappings:
            # Python 2 gave an ordered dict its items as an argument.
            items = dict(*arguments) | value if name == "collections.OrderedDict" else value
            rebuilt_mappings[id(value), max_depth] = {key: rebuild(item, max_depth - 1) for key, item in items.items()}
        return rebuilt_mappings[id(value), max_depth] or value

    return rebuild(content, 2)
