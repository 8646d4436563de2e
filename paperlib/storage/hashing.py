"""Content hashes of configs, arrays and files."""

import hashlib
import json
import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from paperlib.errors import PaperlibError

Config = dict[str, Any]

MAX_HASHED_BYTES = 2**30
_READ_BYTES = 2**16


def hash_files(paths: Sequence[Path], *, always_read: bool = False) -> str:
    """Hash the bytes of the files in order. Decoded pixels would not do: JPEG decoders differ in the last bit.

    Above MAX_HASHED_BYTES in total, hash only the names, sizes and modification times, unless `always_read`.
    """
    digest = hashlib.sha256()
    try:
        statuses = [_stat_regular_file(path) for path in paths]
        should_read = always_read or sum(status.st_size for status in statuses) <= MAX_HASHED_BYTES
        for path, status in zip(paths, statuses, strict=True):
            if should_read:
                digest.update(_hash_file_content(path))
            else:
                digest.update(repr((path.name, status.st_size, status.st_mtime_ns)).encode())
    except OSError as error:
        raise PaperlibError(f"cannot read {error.filename or paths[0].parent}: {error.strerror}") from error
    return digest.hexdigest()[:16]


def _stat_regular_file(path: Path) -> os.stat_result:
    with suppress(FileNotFoundError):
        status = path.stat()
        if stat.S_ISREG(status.st_mode):
            return status
    raise PaperlibError(f"{path} is not a file: is it a broken link?")


def _hash_file_content(path: Path) -> bytes:
    """Return the SHA-256 of a file. `hashlib.file_digest` takes longer to allocate its buffer than to hash an image."""
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_READ_BYTES):
            digest.update(block)
    return digest.digest()


def hash_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    """Hash the names, shapes, dtypes and values of `arrays`."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.shape}{array.dtype}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def hash_config(config: Config) -> str:
    """Return the first 12 hex digits of the SHA-256 of `config` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:12]
