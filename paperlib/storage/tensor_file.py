"""Named arrays with a JSON header and a checksum, as safetensors. Reading one never runs code from it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from paperlib.errors import PaperlibError
from paperlib.storage.files import translate_read_errors, write_atomically
from paperlib.storage.hashing import hash_arrays

FORMAT_VERSION = 1
_FILE_DESCRIPTION = "a safetensors file from paperlib"

Arrays = dict[str, np.ndarray]


def _compute_checksum(arrays: Arrays, header: dict[str, Any]) -> str:
    """Hash the arrays and the header: the same weights with another normalization are another model."""
    text = json.dumps({name: value for name, value in header.items() if name != "hash"}, sort_keys=True)
    return hash_arrays(arrays | {"": np.frombuffer(text.encode(), np.uint8)})


def write_tensors(path: Path, arrays: Arrays, header: dict[str, Any]) -> str:
    """Write `arrays` and `header` to `path` atomically, and return their checksum."""
    # safetensors reads the raw buffer, so the arrays must be C-contiguous.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = header | {"format": FORMAT_VERSION}
    header["hash"] = _compute_checksum(arrays, header)
    write_atomically(path, save(arrays, metadata={"paperlib": json.dumps(header)}))
    return header["hash"]


def is_safetensors(path: Path) -> bool:
    """Return whether `path` starts like safetensors: an 8-byte header length, then the header's opening brace."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_header(path: Path) -> dict[str, Any]:
    """Read the header without loading the arrays or verifying the checksum."""
    with translate_read_errors(path, _FILE_DESCRIPTION), safe_open(path, "numpy") as file:
        header = json.loads((file.metadata() or {})["paperlib"])
        if header["format"] > FORMAT_VERSION:
            raise PaperlibError(f"{path} has format {header['format']}, from a newer paperlib: upgrade to open it")
        return header


def read_tensors(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """Read the arrays and the header, and verify their checksum."""
    header = read_header(path)
    with translate_read_errors(path, _FILE_DESCRIPTION), safe_open(path, "numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if _compute_checksum(arrays, header) != header["hash"]:
            raise PaperlibError(f"{path} is damaged: its contents do not match its checksum")
    return arrays, header
