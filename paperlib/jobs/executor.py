"""Running independent tasks side by side through submitit: in local processes, or as Slurm jobs."""

import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from paperlib.errors import PaperlibError, get_first_line
from paperlib.storage.locks import lock_file
from paperlib.utils.validation import check_int

Task = Callable[[], object]
_SLURM_DEFAULTS = {"job_name": "paperlib", "time": 240}  # Minutes. submitit's default of 5 would stop most jobs.
_LOCAL_TIMEOUT_MINUTES = 10**7
_PARENT_LOCK_FILENAME = "alive.lock"  # Held by the process that waits for the jobs.
_POLL_INTERVAL_SECONDS = 30.0  # Between calls to squeue.


@dataclass(frozen=True)
class TaskExecutor:
    """Runs tasks in `job_count` jobs. With `slurm`, they are Slurm jobs with those submitit parameters."""

    job_count: int = 1
    slurm: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_int("the number of jobs", self.job_count, maximum=256 if self.slurm is None else 10_000)
        if not self.in_process and sys.platform == "win32":
            raise PaperlibError("--jobs and --slurm need Linux or macOS: on Windows, use one job, or use WSL")
        if self.slurm is not None:
            _normalize_slurm_parameters(self.slurm)  # Invalid values fail before any work.
            if not shutil.which("sbatch"):
                raise PaperlibError("cannot use Slurm here: sbatch is not on the PATH")

    @property
    def in_process(self) -> bool:
        return self.job_count == 1 and self.slurm is None

    def run(self, tasks: Sequence[Task], directory: Path, on_poll: Task = lambda: None) -> None:
        """Run every task. Each must store its own result, and skip what is stored, so a repeat redoes only failures.

        Logs go under `directory`, which every node must see. They are kept only after a failure.
        """
        if self.in_process or not tasks:
            for task in tasks:
                task()
            return
        try:
            directory.mkdir(parents=True, exist_ok=True)
            # mkdtemp makes the directory private, which matters because submitit unpickles its files.
            log_directory = Path(tempfile.mkdtemp(prefix=".jobs-", dir=directory.absolute()))
        except OSError as error:
            raise PaperlibError(f"cannot write to {directory}: {error.strerror}") from error
        jobs = []
        try:
            with lock_file(log_directory / _PARENT_LOCK_FILENAME):
                jobs = self._submit_jobs(tasks, log_directory)
                self._wait_for_jobs(jobs, on_poll)
        except BaseException:
            # Local jobs exit once the lock is released, and write logs until they do.
            while self.slurm is None and not all(job.done() for job in jobs):
                time.sleep(0.05)
            shutil.rmtree(log_directory, ignore_errors=True)
            raise
        if failures := [failure for job in jobs for failure in _list_failures(job)]:
            raise PaperlibError(
                f"{len(failures)} of {len(tasks)} tasks failed. The first: {failures[0]}. "
                f"Logs are in {log_directory}. The same command reruns only what is unfinished"
            )
        shutil.rmtree(log_directory, ignore_errors=True)

    def _wait_for_jobs(self, jobs: list[Any], on_poll: Task) -> None:
        pending = jobs
        next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        try:
            while pending := [job for job in pending if not self._has_ended(job)]:
                if self.slurm is not None and time.monotonic() > next_poll_time:
                    pending = _select_queued_jobs(pending)
                    next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
                on_poll()
                time.sleep(0.2 if self.slurm is None else 1)
        finally:
            for job in pending:
                job.cancel(check=False)

    def _has_ended(self, job: Any) -> bool:
        return job.done() if self.slurm is None else job.paths.result_pickle.exists()

    def _submit_jobs(self, tasks: Sequence[Task], log_directory: Path) -> list[Any]:
        import submitit

        job_count = min(self.job_count, len(tasks))
        task_groups = [tasks[job_index::job_count] for job_index in range(job_count)]
        executor: submitit.Executor
        try:
            if self.slurm is not None:
                executor = submitit.SlurmExecutor(log_directory)
                executor.update_parameters(**_normalize_slurm_parameters(self.slurm))
                return executor.map_array(_run_tasks, task_groups)
            executor = submitit.LocalExecutor(log_directory)
            executor.update_parameters(timeout_min=_LOCAL_TIMEOUT_MINUTES)
            environments = _create_local_environments(job_count)
            # The jobs inherit this mask. Otherwise Ctrl-C would make each print a traceback.
            signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                return executor.map_array(
                    _run_tasks, task_groups, environments, [log_directory / _PARENT_LOCK_FILENAME] * job_count
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        except (OSError, TypeError, ValueError, submitit.core.utils.FailedJobError) as error:
            raise PaperlibError(f"cannot submit the jobs: {get_first_line(error)}") from error


def _normalize_slurm_parameters(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `overrides` with the defaults, and with the types that submitit assumes but does not check."""
    parameters = _SLURM_DEFAULTS | dict(overrides)
    for name in ("nodes", "ntasks_per_node"):
        if parameters.get(name, 1) != 1:
            raise PaperlibError(f"--slurm {name} must be 1, since each job is one process: raise --jobs instead")
    for name in ("setup", "teardown"):
        if isinstance(parameters.get(name), str):
            parameters[name] = [parameters[name]]
    if isinstance(arguments := parameters.get("srun_args"), str):
        try:
            parameters["srun_args"] = shlex.split(arguments)
        except ValueError as error:
            raise PaperlibError(f"cannot parse --slurm srun_args={arguments!r}: {error}") from error
    return parameters | {"time": _parse_slurm_minutes(str(parameters["time"]))}


def _parse_slurm_minutes(text: str) -> int:
    """Convert one of sbatch's formats: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        raise PaperlibError(f"--slurm time must be minutes, or like 04:00:00 or 2-12:00:00, got {text!r}")
    fields = [int(field) for field in match[2].split(":")]
    seconds_per_unit = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    seconds = sum(field * unit for field, unit in zip(fields, seconds_per_unit, strict=False))
    return 24 * 60 * int(match[1] or 0) + math.ceil(seconds / 60)


def _select_queued_jobs(jobs: list[Any]) -> list[Any]:
    """Return the jobs that squeue lists, or all if it fails.

    A killed job leaves no result. submitit would query Slurm's accounting, which a cluster may not have.
    """
    command = ["squeue", "--me", "--all", "--noheader", "--array", "--format=%i"]  # --all lists hidden partitions.
    queue = subprocess.run(command, capture_output=True, text=True)
    queued_ids = set(queue.stdout.split())
    return [job for job in jobs if queue.returncode or job.job_id in queued_ids]


def _create_local_environments(job_count: int) -> list[dict[str, str]]:
    """Divide the threads among the jobs, and assign GPUs round-robin. By default, submitit hides every GPU."""
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible is not None else [str(index) for index in range(torch.cuda.device_count())]
    threads = str(max(1, torch.get_num_threads() // job_count))
    return [
        {"OMP_NUM_THREADS": threads, "CUDA_VISIBLE_DEVICES": gpus[job_index % len(gpus)] if gpus else ""}
        for job_index in range(job_count)
    ]


def _exit_with_parent(parent_lock: Path) -> None:
    """Exit once the parent's lock is released. submitit's jobs ignore SIGTERM, and would outlive a killed parent."""
    with FileLock(parent_lock).acquire(poll_interval=0.5):
        os._exit(1)


def _run_tasks(
    tasks: Sequence[Task], environment: Mapping[str, str] | None = None, parent_lock: Path | None = None
) -> list[str]:
    """Run one job's tasks, continuing past failures, and return the error messages."""
    if parent_lock:
        threading.Thread(target=_exit_with_parent, args=[parent_lock], daemon=True).start()
    if environment:
        import torch

        os.environ.update(environment)
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    failures = []
    for task in tasks:
        try:
            task()
        except Exception as error:
            traceback.print_exc()
            failures.append(
                str(error) if isinstance(error, PaperlibError) else f"{type(error).__name__}: {get_first_line(error)}"
            )
    return failures


def _list_failures(job: Any) -> list[str]:
    if not job.paths.result_pickle.exists():  # submitit would wait for it in vain.
        return [f"job {job.job_id} was stopped"]
    return job.result() if job.exception() is None else [f"job {job.job_id} crashed"]
