"""Slurm's parameters, and systems on which jobs cannot run."""

import errno
import os
import sys
from types import SimpleNamespace

import pytest

from paperlib import PaperlibError
from paperlib.jobs import executor
from paperlib.storage.run_store import RunStore


@pytest.fixture
def slurm_directory(tmp_path, monkeypatch):
    """Stub Slurm commands, alone on the PATH. sbatch saves its script and fails. Job 7 is in a hidden partition."""
    scripts = {
        "sbatch": f'/bin/cp "$1" {tmp_path}/submitted; exit 1',
        "srun": "exit 1",
        "squeue": 'case "$*" in *--all*) echo 7;; esac',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def test_executor_with_text_parameters_writes_them_to_batch_script(slurm_directory):
    parameters = {"setup": "module load cuda", "srun_args": "--cpu-bind=none -v", "time": "04:00:00"}
    with pytest.raises(PaperlibError, match="cannot submit"):
        executor.TaskExecutor(1, parameters).run([print], slurm_directory / "logs")
    script = (slurm_directory / "submitted").read_text()
    for expected in ("\nmodule load cuda\n", " --cpu-bind=none -v ", "--time=240\n"):
        assert expected in script
    assert not list((slurm_directory / "logs").iterdir())


@pytest.mark.parametrize(("text", "minutes"), [("90", 90), ("1:30", 2), ("2-1", 2940), ("1-0:5", 1445)])
def test_parse_slurm_minutes_accepts_sbatch_formats(text, minutes):
    assert executor._parse_slurm_minutes(text) == minutes


@pytest.mark.parametrize("parameters", [{"ntasks_per_node": 2}, {"nodes": 2}, {"time": "4h"}, {"srun_args": "'"}])
def test_executor_with_invalid_slurm_parameter_names_it(parameters, slurm_directory):
    with pytest.raises(PaperlibError, match=f"--slurm {next(iter(parameters))}"):
        executor.TaskExecutor(1, parameters)


def test_select_queued_jobs_includes_hidden_partition(slurm_directory):
    jobs = [SimpleNamespace(job_id="7"), SimpleNamespace(job_id="8")]
    assert executor._select_queued_jobs(jobs) == jobs[:1]


def test_executor_on_windows_allows_only_one_job(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert executor.TaskExecutor(1).in_process
    with pytest.raises(PaperlibError, match="on Windows"):
        executor.TaskExecutor(2)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_lock_without_flock_support_raises_paperlib_error(code, tmp_path, monkeypatch):
    def fail_to_lock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", fail_to_lock)
    with pytest.raises(PaperlibError, match="supports flock"), RunStore(tmp_path).lock_run("title", {}):
        pass
    with pytest.raises(PaperlibError, match="supports flock"):
        executor.TaskExecutor(2).run([print], tmp_path)
    assert not list(tmp_path.iterdir())
