"""Locks between processes, which the operating system releases if their holder is killed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from paperlib.errors import PaperlibError
from paperlib.utils.progress import print_notice


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, after waiting for any other holder. Its directory must exist."""
    lock = FileLock(path, fallback_to_soft=False)  # A soft lock would outlive a killed holder.
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print_notice(f"Waiting for another process that is working on {path.parent.name}.")
        lock.acquire()
    except OSError as error:
        with suppress(OSError):  # Remove the directory unless it holds other files.
            if not any(other != path for other in path.parent.iterdir()):
                path.unlink(missing_ok=True)
                path.parent.rmdir()
        raise PaperlibError(
            f"cannot lock {path}: {error.strerror}. Set --store or PAPERLIB_HOME to a writable directory "
            "whose file system supports flock"
        ) from error
    try:
        yield
    finally:
        lock.release()
