"""The directories in which `evaluate` saves the votes of its chunks, and their lifetime."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from paperlib.errors import PaperlibError
from paperlib.storage.hashing import Config, hash_config
from paperlib.storage.locks import lock_file
from paperlib.storage.run_store import RunStore

CHUNKS_DIRECTORY = "chunks"
MAX_IDLE_SECONDS = 30 * 24 * 3600
_CALL_PREFIX = "evaluate-"


@dataclass(frozen=True)
class ChunkStore:
    """One directory of chunk runs for each call of `evaluate`.

    Attributes:
        root: The parent of those directories.
        is_persistent: If False, a call's directory is deleted when the call returns. That of an interrupted call is
            deleted after `MAX_IDLE_SECONDS` without a write.
    """

    root: Path
    is_persistent: bool

    @contextmanager
    def lock_call(self, config: Config) -> Iterator[RunStore]:
        """Yield the chunk runs of the call that `config` identifies, under an exclusive lock."""
        if not self.is_persistent:
            self._remove_expired_calls()
        directory = self.root / f"{_CALL_PREFIX}{hash_config(config)}"
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PaperlibError(f"cannot write to the run store {self.root}: {error.strerror}") from error
        with lock_file(directory / ".lock"):
            yield RunStore(directory)
            if not self.is_persistent:
                shutil.rmtree(directory, ignore_errors=True)

    def _remove_expired_calls(self) -> None:
        for directory in self.root.glob(f"{_CALL_PREFIX}*"):
            with suppress(OSError):  # Another process may be deleting it.
                last_write_time = max(path.stat().st_mtime for path in [directory, *directory.iterdir()])
                if time.time() - last_write_time > MAX_IDLE_SECONDS:
                    shutil.rmtree(directory)
