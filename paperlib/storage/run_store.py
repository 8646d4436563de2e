"""The run store: one directory per run, addressed by the hash of its config."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from paperlib.errors import PaperlibError
from paperlib.storage.directories import find_repository_root, get_home_directory
from paperlib.storage.files import translate_read_errors, write_atomically
from paperlib.storage.hashing import Config, hash_arrays, hash_config
from paperlib.storage.locks import lock_file
from paperlib.utils.version import VERSION

FORMAT_VERSION = 1
RECORD_FILENAME = "run.json"
# Increment a stage's version when its results change. Older runs still open, but do not match a lookup.
METHODS = {"train": 1, "certify": 1, "predict": 1, "attack": 1, "probe": 2, "features": 1}


@dataclass
class Run:
    """One stored computation.

    Attributes:
        directory: The directory of its record and its results.
        config: The inputs that identify the run.
        metadata: Its duration, device, checksums and completion status. The record stores it under "facts".
    """

    directory: Path
    config: Config
    metadata: dict[str, Any]

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Read the run in `directory`, and verify its record's format version and checksum."""
        record_path = directory / RECORD_FILENAME
        with translate_read_errors(record_path, "a run's record"):
            record = json.loads(record_path.read_bytes())
            if record["format"] > FORMAT_VERSION:
                raise PaperlibError(
                    f"{directory} has format {record['format']}, from a newer paperlib: upgrade to open it"
                )
            if record["checksum"] != hash_config({"config": record["config"], "facts": record["facts"]}):
                raise PaperlibError(f"{record_path} is damaged or was edited: it does not match its checksum")
            return cls(directory, record["config"], record["facts"])

    @property
    def finished(self) -> bool:
        return self.metadata.get("finished", False)

    def save_metadata(self, **metadata: Any) -> None:
        """Merge `metadata` and the package versions into the run's metadata, and write its record."""
        versions = {"paperlib": VERSION} | {name: version(name) for name in ("torch", "numpy")}
        self.metadata |= metadata | {"versions": versions}
        content = {"config": self.config, "facts": self.metadata}
        text = json.dumps({"format": FORMAT_VERSION, **content, "checksum": hash_config(content)}, indent=1)
        write_atomically(self.directory / RECORD_FILENAME, f"{text}\n".encode())

    def write_arrays(self, filename: str, arrays: dict[str, Any]) -> None:
        """Write `arrays` to an .npz file in the run. The next `save_metadata` stores their checksum."""
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays, run=hash_config(self.config))
        write_atomically(self.directory / filename, buffer.getvalue())
        checksum = hash_arrays({key: np.asarray(array) for key, array in arrays.items()})
        self.metadata["checksums"] = self.metadata.get("checksums", {}) | {filename: checksum}

    def read_arrays(self, filename: str) -> dict[str, np.ndarray]:
        """Read a file of `write_arrays`. Raise if it is damaged, was replaced or belongs to another run."""
        path = self.directory / filename
        # A zip file checks its own CRCs, and NumPy rejects pickles.
        with translate_read_errors(path, "a run's arrays"), np.load(path) as file:
            arrays = dict(file)
        if arrays.pop("run", None) != hash_config(self.config):
            raise PaperlibError(f"{path} belongs to another run")
        # An unfinished run's arrays may be one save ahead of its record.
        expected_checksum = self.metadata.get("checksums", {}).get(filename) if self.finished else None
        if expected_checksum and expected_checksum != hash_arrays(arrays):
            raise PaperlibError(f"{path} is not the file that {RECORD_FILENAME} describes: the checksums differ")
        return arrays


@dataclass(frozen=True)
class RunStore:
    """A collection of runs. New runs are written to `root`. Lookups search `committed_root` first."""

    root: Path
    committed_root: Path | None = None

    @classmethod
    def open_default(cls) -> Self:
        """Open the user's store, backed by the repository's committed runs."""
        repository_root = find_repository_root()
        committed_root = repository_root / "runs" if repository_root else None
        return cls(get_home_directory() / "runs", committed_root)

    def find_runs(self, config: Config) -> Iterator[Run]:
        """Yield the finished runs with exactly this `config`."""
        return (run for run in self.find_started_runs(config) if run.finished)

    def find_started_runs(self, config: Config) -> Iterator[Run]:
        """Yield the runs with exactly this `config`, finished or not."""
        config_hash = hash_config(config)
        roots = [self.root]
        if self.committed_root and self.committed_root != self.root:
            roots.insert(0, self.committed_root)
        for root in roots:
            for record_path in sorted(root.glob(f"*-{config_hash}/{RECORD_FILENAME}")):
                run = Run.open(record_path.parent)
                if hash_config(run.config) == config_hash:
                    yield run

    def list_runs(self) -> list[Run]:
        """Return every run under `root`, finished or not."""
        return [Run.open(path.parent) for path in sorted(self.root.glob(f"*/{RECORD_FILENAME}"))]

    def list_committed_runs(self) -> list[Run]:
        """Return every run under `committed_root`."""
        return RunStore(self.committed_root).list_runs() if self.committed_root else []

    def restrict_to_committed(self) -> "RunStore":
        """Return a store without the user's runs. A store with no `committed_root` keeps its `root`."""
        return RunStore(self.committed_root or self.root, self.committed_root)

    def get_or_compute(
        self,
        title: str,
        config: Config,
        compute: Callable[[Run], None],
        is_complete: Callable[[Run], object] = lambda run: True,
    ) -> Run:
        """Return a finished run for `config`. If there is none, lock one and call `compute` to finish it.

        Args:
            title: The readable part of a new run directory's name.
            config: The run's identity.
            compute: Finishes a new or interrupted run. It is not called if another process finishes first.
            is_complete: Whether a finished run has every file that the caller needs.
        """
        for run in self.find_runs(config):
            if is_complete(run):
                return run
        with self.lock_run(title, config) as run:
            if not (run.finished and is_complete(run)):
                compute(run)
            return run

    @contextmanager
    def lock_run(self, title: str, config: Config) -> Iterator[Run]:
        """Yield the new or existing run for `config` under an exclusive lock. `title` names a new directory."""
        config_hash = hash_config(config)
        slug = re.sub(r"[^A-Za-z0-9._]+", "-", title).strip("-").lower()[:120]
        directory = next(self.root.glob(f"*-{config_hash}"), self.root / f"{slug}-{config_hash}")
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PaperlibError(f"cannot write to the run store {self.root}: {error.strerror}") from error
        with lock_file(directory / ".lock"):
            for temporary_path in directory.glob(".*.tmp"):  # Left by a process that was killed during a write.
                temporary_path.unlink()
            run = Run.open(directory) if (directory / RECORD_FILENAME).exists() else Run(directory, config, {})
            if hash_config(run.config) != config_hash:
                raise PaperlibError(f"{directory} holds a run whose config does not match its name: move or remove it")
            yield run
