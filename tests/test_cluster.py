"""Shards and sweeps give what one process would, and redo only what failed."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from filelock import FileLock

from paperbook.table_runs import TableRuns
from paperbook.tables import build_full_budget_rows
from paperlib import PaperlibError
from paperlib.data import dataset as datasets
from paperlib.inference.devices import resolve_device, resolve_precision
from paperlib.jobs import executor
from paperlib.jobs.certification import CertificationJob
from paperlib.jobs.defaults import NoiseLevels
from paperlib.jobs.results import CertificationResult
from paperlib.smoothing.evidence import Evidence
from paperlib.smoothing.votes import VoteCounts
from paperlib.storage.run_store import Run, RunStore
from paperlib.training.config import PROFILES

MODEL_SOURCE = """
import pathlib, time, torch

class Line(torch.nn.Module):
    def forward(self, x):
        if len(x) > 8 and x[:, 1].mean() > 0.7:  # The second half of the images, under noise.
            if pathlib.Path("fail").exists():
                return x[:, :2] / 0 * 0
            while pathlib.Path("stall").exists():
                time.sleep(0.05)
        return torch.stack([0.5 - x[:, 0], x[:, 0] - 0.5], 1)
"""
COMMAND = ["certify", "mine:Line", "--data", "x.npz", "--gaussian", 0.2, "--uniform", 0.2, "-n", 2000, "--json"]


@pytest.fixture(autouse=True)
def write_model_and_data(project_directory):
    Path("mine.py").write_text(MODEL_SOURCE)
    coordinates = np.random.default_rng(0).random(20)
    np.savez("x.npz", x=np.c_[coordinates, np.arange(20) >= 10], y=coordinates > 0.5)


def assert_equals_unsharded_run(run_cli, report):
    unsharded_report = json.loads(run_cli(*COMMAND, "--store", "unsharded", "--seed", report["seed"]))
    actual, expected = (
        CertificationResult.from_run(Run.open(Path(item["path"]))) for item in (report, unsharded_report)
    )
    assert actual.index.tolist() == expected.index.tolist() == list(range(20))
    for components in zip(actual.evidence.components, expected.evidence.components, strict=True):
        for name in VoteCounts.ARRAYS:
            np.testing.assert_array_equal(*(getattr(component, name) for component in components))
    assert sorted(path.name for path in actual.run.directory.glob("[!.]*")) == ["run.json", "votes.npz"]


def spy_on_shards(monkeypatch):
    """Return a list that receives the image indices of each sampled shard."""
    sampled_indices = []
    collect_votes = CertificationJob._collect_votes

    def record_indices(job, run, indices, *args, **kwargs):
        sampled_indices.append(indices)
        collect_votes(job, run, indices, *args, **kwargs)

    monkeypatch.setattr(CertificationJob, "_collect_votes", record_indices)
    return sampled_indices


def test_failed_shard_reruns_alone_and_merge_equals_unsharded_run(run_cli, monkeypatch):
    Path("fail").touch()
    with pytest.raises(SystemExit, match=r"1 of 2 tasks failed.*depends on the rest of the batch"):
        run_cli(*COMMAND, "--shards", 2)
    with pytest.raises(SystemExit, match="unfinished"):
        run_cli("report", *Path("home/runs").glob("certify*"))
    Path("fail").unlink()
    sampled_indices = spy_on_shards(monkeypatch)
    report = json.loads(run_cli(*COMMAND))
    assert [index.tolist() for index in sampled_indices] == [list(range(10, 20))]
    assert_equals_unsharded_run(run_cli, report)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupt_or_kill_stops_jobs_and_keeps_finished_shard(signal_number, run_cli, monkeypatch):
    Path("stall").touch()
    command = [sys.executable, "-m", "paperlib", *map(str, COMMAND), "--shards", "2"]
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, preexec_fn=restore_sigint, process_group=0) as process:
        while not any(Run.open(record.parent).finished for record in Path().glob("home/runs/*/shards/*/run.json")):
            assert process.poll() is None
            time.sleep(0.05)
        (os.killpg if signal_number == signal.SIGINT else os.kill)(
            process.pid, signal_number
        )  # A terminal signals the whole group.
        _, stderr = process.communicate(timeout=60)  # Each job's controller holds the pipes until it exits.
    assert process.returncode
    assert b"Traceback" not in stderr
    assert signal_number == signal.SIGKILL or not list(Path().glob("home/runs/*/shards/.jobs-*"))
    for shard in Path().glob("home/runs/*/shards/shard-*"):
        with FileLock(shard / ".lock", timeout=60):  # A stalled job that lived on would hold its lock for ever.
            pass
    Path("stall").unlink()
    sampled_indices = spy_on_shards(monkeypatch)
    report = json.loads(run_cli(*COMMAND))
    assert [index[0] for index in sampled_indices] == [10]
    assert_equals_unsharded_run(run_cli, report)


def test_interrupted_run_moves_votes_to_shards_and_recomputes_inconsistent_shard(run_cli, monkeypatch):
    def save_then_stop(result, save=CertificationResult.save, **metadata):
        save(result, **metadata)
        if result.evidence.components[0].counts.any():
            raise PaperlibError("stopped")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="stopped"):  # noqa: PT012
        patch.setattr(CertificationResult, "save", save_then_stop)
        patch.setattr("paperlib.jobs.certification.SAVE_INTERVAL_SECONDS", 0)
        patch.setattr("paperlib.jobs.certification._SAMPLING_TO_SAVING_RATIO", 0)
        run_cli(*COMMAND)
    [partial_result] = map(CertificationResult.from_run, RunStore(Path("home/runs")).list_runs())
    monkeypatch.setattr(datasets, "CHUNK_VALUE_COUNT", 14)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="stopped"):  # noqa: PT012
        patch.setattr(CertificationJob, "_collect_votes", Mock(side_effect=PaperlibError("stopped")))
        run_cli(*COMMAND)
    shards = list(map(CertificationResult.from_run, RunStore(partial_result.run.directory / "shards").list_runs()))
    assert (
        sum(shard.evidence.count_evaluations().sum() for shard in shards)
        == partial_result.evidence.count_evaluations().sum()
        > 0
    )
    shards[0].evidence.precision = "bf16"
    shards[0].save()
    monkeypatch.setattr(datasets, "CHUNK_VALUE_COUNT", 1000)
    assert_equals_unsharded_run(run_cli, json.loads(run_cli(*COMMAND)))


def test_certify_with_images_over_memory_limit_runs_shards_in_sequence(run_cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(datasets, "CHUNK_VALUE_COUNT", 14)
        sampled_indices = spy_on_shards(patch)
        report = json.loads(run_cli(*COMMAND))
    assert list(map(len, sampled_indices)) == [7, 7, 6]
    assert_equals_unsharded_run(run_cli, report)


@pytest.mark.skipif(
    not shutil.which("sinfo") or subprocess.run("sinfo", capture_output=True).returncode, reason="no Slurm"
)
def test_slurm_after_canceled_job_equals_unsharded_run(run_cli, monkeypatch):
    def cancel_last_job(jobs, select_queued_jobs=executor._select_queued_jobs):
        if len(jobs) == 1:
            subprocess.run(["scancel", "--signal=KILL", jobs[0].job_id])
        return select_queued_jobs(jobs)

    Path("stall").touch()
    monkeypatch.setattr(executor, "_POLL_INTERVAL_SECONDS", 0.5)
    with monkeypatch.context() as patch:
        patch.setattr(executor, "_select_queued_jobs", cancel_last_job)
        with pytest.raises(SystemExit, match=r"1 of 2 tasks failed.*was stopped"):
            run_cli(*COMMAND, "--shards", 2, "--executor", "slurm")
    Path("stall").unlink()
    assert_equals_unsharded_run(run_cli, json.loads(run_cli(*COMMAND, "--shards", 2, "--slurm", "time=5")))
    with pytest.raises(SystemExit, match=r"cannot submit.*partition"):
        run_cli(*COMMAND, "--seed", 1, "--slurm", "partition=absent")


def test_concatenate_with_different_precisions_raises(run_cli):
    reports = (json.loads(run_cli(*COMMAND, "--seed", 0, "--precision", name)) for name in ("fp32", "fp64"))
    with pytest.raises(PaperlibError, match="differ in their precision"):
        Evidence.concatenate(
            [CertificationResult.from_run(Run.open(Path(report["path"]))).evidence for report in reports], ""
        )


def test_concurrent_jobs_share_one_training_run(tmp_path):
    """Both jobs need the same training run, as two reruns that differ in a certification σ do."""
    profile = PROFILES["quick"].replace(n=300, image_count=10).replace_recipe(epochs=20)
    rows = [
        row for sigma in (0.5, 0.6) for row in build_full_budget_rows(profile, NoiseLevels(cert_sigma_n=sigma), [0])
    ]
    store = RunStore(tmp_path / "shared")
    results = TableRuns(rows, store=store).compute_results(executor.TaskExecutor(2))
    assert [result.evidence.components[0].noise.sigma for result in results] == [0.5, 0.6]
    assert [run.finished for run in store.list_runs()] == [True] * 3
    assert not list(store.root.glob(".*"))


def test_local_environments_assign_gpus_round_robin(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert [item["CUDA_VISIBLE_DEVICES"] for item in executor._create_local_environments(3)] == ["2", "5", "2"]


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_resolve_device_prefers_available_accelerator(cuda, mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.mps, "is_available", lambda: mps)
    assert resolve_device().type == expected
    assert resolve_precision("auto", torch.device("mps")) == "fp32"
