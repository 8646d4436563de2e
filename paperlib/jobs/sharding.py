"""Splitting a certification run into shards, computing them, and merging their votes.

An image's votes depend on no other image, so the merged shards equal an unsharded run.
"""

import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from paperlib.jobs.executor import TaskExecutor
from paperlib.jobs.results import SHARED_METADATA_KEYS, CertificationResult
from paperlib.storage.hashing import Config, hash_arrays
from paperlib.storage.run_store import Run, RunStore
from paperlib.utils.progress import create_progress_bar
from paperlib.utils.typing import IntArray

SHARDS_DIRECTORY = "shards"


class NumericBackend(NamedTuple):
    """The arithmetic of a shard. Votes from different backends describe different functions."""

    precision: str
    device_type: str


@dataclass(frozen=True)
class Shard:
    """The run in `store` that covers the images at `indices`."""

    store: RunStore
    config: Config
    indices: IntArray

    @property
    def title(self) -> str:
        return f"shard {self.config['shard'][0]}"


@dataclass(frozen=True)
class ShardedRun:
    """A run and its shards, which are stored in a subdirectory of the run."""

    run: Run
    store: RunStore
    shards: list[Shard]

    @classmethod
    def from_run(cls, run: Run, indices: IntArray, shard_count: int, seed: int) -> Self:
        """Partition `indices` into `shard_count` contiguous shards. Nothing is written."""
        store = RunStore((run.directory / SHARDS_DIRECTORY).absolute())
        shards = [
            Shard(store, run.config | {"seed": seed, "shard": [number, shard_count]}, shard_indices)
            for number, shard_indices in enumerate(np.array_split(indices, shard_count))
        ]
        return cls(run, store, shards)

    def distribute_votes(self, result: CertificationResult, load_images: Callable[[IntArray], np.ndarray]) -> None:
        """Copy each image's votes from the unfinished, unsharded `result` to its shard."""
        metadata = {key: self.run.metadata.get(key) for key in SHARED_METADATA_KEYS}
        seconds = self.run.metadata["seconds"] / len(self.shards)
        for shard in self.shards:
            row_mask = np.isin(result.index, shard.indices)
            evidence = result.evidence.select_rows(row_mask, hash_arrays({"inputs": load_images(shard.indices)}))
            with self.store.lock_run(shard.title, shard.config) as shard_run:
                shard_result = CertificationResult(shard_run, evidence, result.true_labels[row_mask], shard.indices)
                shard_result.save(**metadata, seconds=seconds)

    def compute_pending(
        self, compute_shard: Callable[[Shard, NumericBackend | None], None], executor: TaskExecutor
    ) -> None:
        """Call `compute_shard` on each unfinished shard, with the backend of the shards that have started."""
        backend = self._remove_inconsistent_shards()
        pending = [shard for shard in self.shards if not any(self.store.find_runs(shard.config))]
        tasks = [partial(compute_shard, shard, backend) for shard in pending]
        # An in-process executor does not poll, so the progress bar advances between calls.
        task_groups = [[task] for task in tasks] if executor.in_process else [tasks]
        description = f"{len(pending)} of {len(self.shards)} shards"
        image_count = sum(len(shard.indices) for shard in self.shards)
        with create_progress_bar(description, image_count, self._count_completed_images()) as progress_bar:

            def update_progress() -> None:
                progress_bar.update(self._count_completed_images() - progress_bar.n)

            for task_group in task_groups:
                executor.run(task_group, self.store.root, update_progress)
                update_progress()

    def merge(self) -> None:
        """Save the concatenated votes of the finished shards in the parent run."""
        results = [CertificationResult.from_run(next(self.store.find_runs(shard.config))) for shard in self.shards]
        CertificationResult.concatenate(self.run, results).save()

    def _count_completed_images(self) -> int:
        return sum(run.metadata.get("done", 0) for run in self.store.list_runs())

    def _remove_inconsistent_shards(self) -> NumericBackend | None:
        """Return the most common backend, and delete the shards that used another so that they are recomputed."""
        backends = {
            run.directory: NumericBackend(run.metadata["evidence"]["precision"], run.metadata["evidence"]["device"])
            for run in self.store.list_runs()
        }
        if not backends:
            return None
        majority_backend = statistics.mode(backends.values())
        for directory, backend in backends.items():
            if backend != majority_backend:
                shutil.rmtree(directory)
        return majority_backend


def remove_shards(run: Run) -> None:
    """Delete the shards of `run`, if it has any."""
    shutil.rmtree(run.directory / SHARDS_DIRECTORY, ignore_errors=True)
