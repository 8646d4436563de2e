"""A disk cache of decoded images, shared by every command. Its keys include the hash of the encoded bytes."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from paperlib.errors import PaperlibError
from paperlib.storage.directories import get_home_directory
from paperlib.storage.hashing import Config, hash_config
from paperlib.storage.tensor_file import Arrays, read_tensors, write_tensors
from paperlib.utils.version import VERSION

MAX_CACHE_BYTES = 2**32
MAX_ENTRY_BYTES = 2**30  # Writing an entry copies it in memory.
_MIN_FREE_BYTES = 2**31  # Left on the disk for checkpoints and votes.


def load_or_decode(compute_key: Callable[[], Config], decode: Callable[[], Arrays]) -> Arrays:
    """Return the cached arrays of `compute_key()`, or else call `decode` and cache its result.

    A damaged entry is replaced, and a cache that cannot be written is skipped. Concurrent callers need no lock, since
    they write equal entries atomically.

    Args:
        compute_key: Returns everything that determines the arrays, from the files' current contents. It is called
            again after `decode`, so that nothing is cached if the files changed in between.
        decode: Returns at most MAX_ENTRY_BYTES of arrays.
    """
    key = compute_key()
    filename = f"{hash_config(key | {'paperlib': VERSION})}.safetensors"
    path = get_home_directory() / "data" / "decoded" / filename
    with suppress(PaperlibError, OSError):
        arrays, _ = read_tensors(path)
        with suppress(OSError):
            os.utime(path)  # Eviction is by modification time.
        return arrays
    arrays = decode()
    if compute_key() == key:
        with suppress(PaperlibError, OSError):
            _write_entry(path, arrays)
    return arrays


def _write_entry(path: Path, arrays: Arrays) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # The source files may be private.
    byte_count = sum(array.nbytes for array in arrays.values())
    if shutil.disk_usage(path.parent).free - byte_count >= _MIN_FREE_BYTES:
        write_tensors(path, arrays, {})
        _evict_entries(path.parent)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used files above MAX_CACHE_BYTES, including temporary ones of killed processes."""
    stats = {}
    for path in directory.iterdir():
        with suppress(FileNotFoundError):  # Another process has renamed or evicted it.
            stats[path] = path.stat()
    total_bytes = 0
    for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True):
        total_bytes += stats[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
