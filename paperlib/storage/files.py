"""Atomic writes, output paths and read errors."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paperlib.errors import PaperlibError, get_first_line


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`. After a kill or a full disk, `path` holds all of the old content or all of the new."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise PaperlibError(f"cannot write {path}: {error.strerror}") from error


def check_output_path(path: Path | None, option: str) -> None:
    """Raise unless `path`, the value of `option`, is new and writable. Call it before computing the output."""
    if path is None:
        return
    if os.path.lexists(path):
        raise PaperlibError(f"{path} exists already: choose another name for {option}, or remove it")
    write_atomically(path, b"")
    path.unlink()


def reserve_unique_path(path: Path) -> Path:
    """Create an empty file at `path`, or at stem-2, stem-3, … if it exists, and return its path.

    Creation is exclusive, so concurrent callers get different paths.
    """
    candidate = path
    number = 1
    while True:
        try:
            candidate.touch(exist_ok=False)
            return candidate
        except FileExistsError:
            number += 1
            candidate = path.with_stem(f"{path.stem}-{number}")
        except OSError as error:
            raise PaperlibError(f"cannot write {candidate}: {error.strerror}") from error


@contextmanager
def translate_read_errors(path: Path, file_description: str) -> Iterator[None]:
    """Convert a parser's exception on a missing or damaged file to a PaperlibError that names `path`.

    `file_description` is the expected format, such as "a parquet file".
    """
    if not path.exists():
        raise PaperlibError(f"{path} does not exist")
    try:
        yield
    except (PaperlibError, MemoryError):
        raise
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else get_first_line(error)
        raise PaperlibError(f"{path} is damaged or is not {file_description}: {cause}") from error
