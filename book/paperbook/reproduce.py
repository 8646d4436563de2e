"""Computing the book's missing runs, for `paperlib reproduce`."""

import time
from collections.abc import Iterable

from paperbook.catalogue import list_pretrained_jobs
from paperbook.experiments import book_experiments
from paperbook.table_runs import TableRuns
from paperlib.jobs.attack import AttackJob
from paperlib.jobs.encoder_recipes import ENCODERS, get_pretrained_encoder_name
from paperlib.jobs.executor import TaskExecutor
from paperlib.jobs.lookup import MissingRunError
from paperlib.jobs.training import TrainingJob
from paperlib.models.weight_files import PRETRAINED_DIRECTORY, find_run_weights, list_pretrained_models
from paperlib.storage.run_store import Run
from paperlib.utils.progress import format_duration


def reproduce_abstention(job: AttackJob, read_only_job: AttackJob, dry_run: bool, deadline: float) -> str:
    """Compute the missing runs of the abstention paper's pages, and ship the encoders if the package lacks them.

    `read_only_job` has the settings of `job`, and finds what is missing. No experiment starts after `deadline`,
    a `time.time()` value.
    """
    lines = []
    for name, experiment in book_experiments().items():
        try:
            experiment(read_only_job)
        except MissingRunError as error:
            if not dry_run and time.time() < deadline:
                experiment(job)
                lines.append(f"  {name}: computed")
                continue
            if dry_run and isinstance(error.job, TrainingJob) and job.profile != "quick":
                seconds = sum(error.job.estimate_duration(job.dataset, job.device))
                name += f" (training takes about {format_duration(seconds)})"
            lines.append(f"  {name}: lacks '{error.job}' onwards")
    if not dry_run and job.profile == "gpu" and job.store.root == job.store.committed_root:
        for encoder in ENCODERS:
            install_pretrained_weights(
                get_pretrained_encoder_name(encoder),
                job.lookup.find_training_runs(job.create_training_job(encoder)),
            )
    return "\n".join(["Abstention:", *lines]) if lines else "Abstention: every run is stored already."


def reproduce_smoothing(table: TableRuns, dry_run: bool, executor: TaskExecutor, deadline: float) -> str:
    """Compute the missing runs of `table`. If they are the committed ones, ship the models that the package lacks."""
    if dry_run:
        return f"Smoothing: {table.plan[0].lower()}{table.plan[1:]}"
    results = table.compute_results(executor, deadline)
    if table.store.root == table.store.committed_root:
        for name, training in list_pretrained_jobs().items():
            install_pretrained_weights(name, table.lookup.find_training_runs(training))
    if missing_rows := table.list_missing_rows():
        return (
            f"Smoothing: the time limit left {len(missing_rows)} of {len(table.rows)} rows. The same command resumes."
        )
    lines = [
        f"  {result.metrics.accuracy.value:6.1%}  {row.training}, {row.certification}"
        for row, result in zip(table.rows, results, strict=True)
    ]
    return "\n".join([f"Smoothing: {len(results)} runs are in {table.store.root}. Their accuracy:", *lines])


def install_pretrained_weights(name: str, runs: Iterable[Run]) -> None:
    """Move a run's new weights into the package. Shipped ones are never replaced, since committed runs cite them."""
    if name in list_pretrained_models():
        return
    if path := next(filter(None, map(find_run_weights, runs)), None):
        path.rename(PRETRAINED_DIRECTORY / f"{name}.safetensors")
