"""The rows of a table: look each one up, say what the missing ones will cost, and compute only those."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from paperbook.time_estimates import estimate_durations
from paperlib.errors import PaperlibError
from paperlib.inference.devices import DeviceLike
from paperlib.jobs.certification import CertificationJob
from paperlib.jobs.certification_config import CertificationConfig
from paperlib.jobs.executor import TaskExecutor
from paperlib.jobs.lookup import RunLookup
from paperlib.jobs.results import CertificationResult
from paperlib.jobs.training import TrainingJob
from paperlib.models.loading import ModelSpec
from paperlib.models.weight_files import find_run_weights
from paperlib.storage.hashing import Config
from paperlib.storage.run_store import Run, RunStore
from paperlib.utils.progress import create_progress_bar, format_duration, print_notice


@dataclass(frozen=True)
class RowSpec:
    """How one network is trained, and how it is certified."""

    training: TrainingJob
    certification: CertificationConfig


class TableRuns:
    """Rows that are trained and evaluated on one copy of one data set."""

    def __init__(
        self,
        rows: Sequence[RowSpec],
        data: str | Path | None = None,
        store: RunStore | None = None,
        device: DeviceLike = None,
    ) -> None:
        if not rows:
            raise PaperlibError("a table needs at least one row")
        self.rows = list(rows)
        self.device = device
        self.profile = rows[0].training.profile
        self.lookup = RunLookup.open(self.profile.dataset, data, store)
        self.store = self.lookup.store
        self.dataset = self.lookup.dataset

    def _find_certification_run(self, row: RowSpec) -> Run | None:
        hashes = (run.metadata["weights"] for run in self.lookup.find_training_runs(row.training))
        configs = [row.certification.build_config(weights_hash, self.dataset.source) for weights_hash in hashes]
        runs = (run for config in configs for run in self.store.find_runs(config))
        return next(chain(runs, *map(self._find_first_schedule_runs, configs)), None)

    def _find_first_schedule_runs(self, config: Config) -> Iterator[Run]:
        """Yield the committed runs that differ from `config` only in having no primary tests.

        They give the same guarantee, and nearly the same radii from more samples. Sampling them again needs a GPU.
        """
        if self.store.committed_root:
            committed_config = {key: value for key, value in config.items() if key != "stopping"}
            yield from RunStore(self.store.committed_root).find_runs(committed_config)

    def list_missing_rows(self) -> list[RowSpec]:
        """List the distinct rows that have no stored certification run."""
        return [row for row in dict.fromkeys(self.rows) if not self._find_certification_run(row)]

    def list_missing_jobs(self) -> list[TrainingJob | CertificationConfig]:
        """List the training and certification jobs that the missing rows need, in order."""
        jobs: list[TrainingJob | CertificationConfig] = []
        for row in self.list_missing_rows():
            if not self.lookup.find_weights(row.training) and row.training not in jobs:
                jobs.append(row.training)
            jobs.append(row.certification)
        return jobs

    @cached_property
    def plan(self) -> str:
        """The jobs that `compute_results` will run, and their expected durations."""
        if not (jobs := self.list_missing_jobs()):
            return "Every run is stored already."
        self.lookup.check_writable(jobs[0])
        if self.profile.name == "quick":
            return f"Computing {len(jobs)} quick runs, in seconds each."
        seconds = estimate_durations(jobs, self.dataset, self.device)
        lines = [f"  {format_duration(duration):>8}  {job}" for job, duration in zip(jobs, seconds, strict=True)]
        total = (
            f"Expected time: about {format_duration(sum(seconds))} on {self.dataset.source}. If stopped, it resumes."
        )
        return "\n".join([total, *lines])

    def compute_results(
        self, executor: TaskExecutor | None = None, deadline: float = math.inf
    ) -> list[CertificationResult]:
        """Return each row's result, and compute it first if it is missing.

        No row starts after `deadline`, a `time.time()` value. Rows that are then still missing are omitted.
        """
        if missing_rows := self.list_missing_rows():
            print_notice(self.plan)
            for certification in {
                row.certification for row in missing_rows
            }:  # Bad data should cost seconds, not a training run.
                self.dataset.load_evaluation_data(
                    certification.split, certification.profile.image_count, certification.profile.recipe.holdout_count
                )
            executor = executor or TaskExecutor()
            with create_progress_bar("Rows", len(missing_rows), show=not executor.in_process) as progress_bar:
                tasks = [partial(self._compute_row, row, deadline) for row in missing_rows]
                executor.run(
                    tasks,
                    self.store.root,
                    lambda: progress_bar.update(len(missing_rows) - len(self.list_missing_rows()) - progress_bar.n),
                )
        return [CertificationResult.from_run(run) for run in map(self._find_certification_run, self.rows) if run]

    def _compute_row(self, row: RowSpec, deadline: float) -> None:
        if time.time() >= deadline:
            return
        path = self.lookup.find_weights(row.training) or find_run_weights(
            row.training.run(self.dataset, self.store, self.device)
        )
        CertificationJob(row.certification, ModelSpec(str(path)), self.dataset, self.device).run(self.store)
