"""Finding the stored runs of a built-in data set, and deciding whether a missing one may be computed."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from paperlib.data.dataset import Dataset
from paperlib.data.loading import load_builtin_dataset
from paperlib.errors import PaperlibError
from paperlib.jobs.training import TrainingJob
from paperlib.models.weight_files import find_run_weights
from paperlib.storage.run_store import Run, RunStore


class MissingRunError(PaperlibError):
    """A read-only lookup lacks a run. `job` is the job that computes it, or its description."""

    def __init__(self, job: object) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        return f"the run '{self.job}' is not committed: `paperlib reproduce` computes it"


def is_frozen() -> bool:
    """Return whether PAPERLIB_FROZEN restricts long runs to the committed ones, as when the book is built."""
    return os.environ.get("PAPERLIB_FROZEN", "") not in ("", "0")


@dataclass(frozen=True)
class RunLookup:
    """The runs in `store` that were computed on `dataset`. If `read_only`, a missing run is an error."""

    store: RunStore
    dataset: Dataset
    read_only: bool = False

    @classmethod
    def open(cls, dataset_name: str, data: str | Path | None = None, store: RunStore | None = None) -> Self:
        """Open a built-in data set, or its local copy at `data`. Runs on the digits are never frozen."""
        store = store or RunStore.open_default()
        dataset = load_builtin_dataset(dataset_name, data)
        if is_frozen() and dataset_name != "digits":
            return cls(store.restrict_to_committed(), dataset, read_only=True)
        return cls(store, dataset)

    def find_training_runs(self, job: TrainingJob) -> list[Run]:
        """Return the finished runs of `job`, including committed ones whose weights are not shipped."""
        return list(self.store.find_runs(job.build_config(self.dataset.source)))

    def find_weights(self, job: TrainingJob) -> Path | None:
        """Return the path of the weights that `job` trained, if they are available."""
        run = job.find_run(self.dataset.source, self.store)
        return find_run_weights(run) if run else None

    def check_writable(self, job: object) -> None:
        """Raise MissingRunError for `job` if this lookup may not compute runs."""
        if self.read_only:
            raise MissingRunError(job)
