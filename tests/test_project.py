"""The repository's invariants: dependencies, imports, committed runs and sizes."""

import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch
import yaml
from conftest import ROOT
from torch.utils.flop_counter import FlopCounterMode

from paperbook.catalogue import book_rows, list_pretrained_jobs
from paperbook.experiments import book_experiments
from paperbook.flagships import FLAGSHIPS
from paperbook.table_runs import TableRuns
from paperbook.tables import TableBuilder, build_full_budget_rows
from paperlib import load_model
from paperlib.data.loading import load_torchvision_dataset
from paperlib.jobs.attack import AttackJob
from paperlib.jobs.defaults import NoiseLevels
from paperlib.jobs.encoder_recipes import ENCODERS, get_pretrained_encoder_name
from paperlib.jobs.results import CertificationResult
from paperlib.models.weight_files import resolve_weights_path
from paperlib.models.wrappers import Network
from paperlib.smoothing.votes import StopReason
from paperlib.storage.run_store import RunStore
from paperlib.storage.tensor_file import read_header
from paperlib.training.config import PROFILES

LAPTOP = PROFILES["laptop"]
GPU = PROFILES["gpu"]
COMMITTED = RunStore(ROOT / "runs", ROOT / "runs")


def test_install_files_require_same_python_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"].removeprefix(">=")
    assert f"python>={version}" in yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    assert f'python-version: "{version}"' in (ROOT / ".github/workflows/pages.yml").read_text()
    assert f"sys.version_info >= ({version.replace('.', ', ')})" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize(
    ("module", "banned"),
    [
        ("paperlib.cli", "torch numpy"),
        ("paperlib.reporting.formatters", "torch matplotlib pandas pyarrow"),
        ("paperlib.smoothing.sequential", "torch matplotlib paperlib.storage"),
        ("paperlib.jobs.certification", "paperbook matplotlib IPython sphinx nbformat paperlib.abstention"),
        ("paperlib.jobs.threshold_selection", "torch matplotlib"),
        ("paperlib.abstention.neighbors", "torch matplotlib paperlib.storage"),
        ("paperbook.experiments", "matplotlib IPython sphinx nbformat paperlib.smoothing"),
    ],
)
def test_module_import_loads_no_banned_module(module, banned):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert module in loaded
    assert not set(banned.split()) & set(loaded)


def test_abstain_with_features_file_and_report_load_no_torch(tmp_path):
    np.savez(tmp_path / "features.npz", features=np.random.default_rng(0).random((60, 3)), labels=np.arange(60) % 2)
    commands = [["abstain", "features.npz"], ["report", str(ROOT / "tests/fixtures/format_1/finished_hybrid")]]
    code = (
        "import sys; from paperlib.cli import app\n"
        f"for command in {commands!r}: app(command, standalone_mode=False)\n"
        "print('torch' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Recommended: tau" in process.stdout
    assert process.stdout.split()[-1] == "False"


def test_committed_runs_are_all_used_by_book(monkeypatch):
    table_runs = TableRuns(book_rows(GPU), store=COMMITTED)
    missing = set(table_runs.list_missing_rows())
    table_runs = TableRuns([row for row in table_runs.rows if row not in missing], store=COMMITTED)
    used_directories = {result.run.directory for result in table_runs.compute_results()}
    used_directories |= {
        run.directory for row in table_runs.rows for run in table_runs.lookup.find_training_runs(row.training)
    }
    job = AttackJob("gpu", store=COMMITTED, read_only=True)
    get_or_compute_run = AttackJob._get_or_compute_run

    def record_run(*args):
        run = get_or_compute_run(*args)
        used_directories.add(run.directory)
        return run

    monkeypatch.setattr(AttackJob, "_get_or_compute_run", record_run)
    for experiment in book_experiments().values():
        experiment(job)
    for encoder in ENCODERS:
        weights_hash = read_header(resolve_weights_path(get_pretrained_encoder_name(encoder)))["hash"]
        [run] = [run for run in COMMITTED.list_committed_runs() if run.metadata.get("weights") == weights_hash]
        used_directories.add(run.directory)
    assert used_directories == {run.directory for run in COMMITTED.list_committed_runs()}


def test_committed_runs_use_official_images_and_random_initialization():
    for run in COMMITTED.list_committed_runs():
        assert run.config["data"] == load_torchvision_dataset("cifar10").source.to_dict()
        assert "start" not in run.config


def test_main_table_rows_are_committed():
    builder = TableBuilder.from_profile(GPU)
    tables = (
        builder.build_table_1(NoiseLevels(), [0, 3, 24]),
        builder.build_table_2(NoiseLevels()),
        builder.build_table_4(0.5),
        builder.build_control(NoiseLevels()),
    )
    rows = [row for table in tables for seeds in table.values() for row in seeds]
    assert TableRuns(rows, store=COMMITTED).list_missing_jobs() == []
    assert {(row.certification.profile.n, row.training.profile.recipe.warmup_fraction) for row in rows} == {
        (100_000, 0)
    }


def test_released_runs_open_with_same_metrics():
    runs = RunStore(ROOT / "tests/fixtures/released_runs").list_runs()
    attack, lossless, jpeg, predicted, trained = runs
    run_metrics = [CertificationResult.from_run(run).metrics for run in (lossless, jpeg, predicted)]
    assert [metrics.accuracy.value for metrics in run_metrics] == [0.548, 0.6, 0.562]
    assert [metrics.acr("l1").value for metrics in run_metrics[:2]] == pytest.approx([0.541971, 0.840513], abs=1e-6)
    assert "a JPEG-recompressed copy" in CertificationResult.from_run(jpeg).caption
    assert attack.read_arrays("points.npz")["critical"].shape == (1000,)
    assert trained.finished


def test_committed_vote_counts_match_schedules():
    results = [
        CertificationResult.from_run(run) for run in COMMITTED.list_committed_runs() if run.config["stage"] == "certify"
    ]
    assert results
    for result in results:
        schedule = result.evidence.schedule
        for component in result.evidence.components:
            analysis_counts = (component.top_class_counts >= 0).sum(1)
            assert component.counts.sum(1).tolist() == [(0, *schedule.sample_sizes)[count] for count in analysis_counts]
            assert ((analysis_counts == 0) == (component.stop == StopReason.MISCLASSIFIED)).all()
            assert (
                component.top_class_counts.max(1).clip(0)
                == component.counts[range(len(analysis_counts)), component.get_selected_classes()]
            ).all()
            assert (component.selection.sum(1) == schedule.n0).all()


@pytest.mark.parametrize("name", list_pretrained_jobs())
def test_pretrained_model_hash_matches_its_run(name):
    [run] = COMMITTED.find_runs(list_pretrained_jobs()[name].build_config(load_torchvision_dataset("cifar10").source))
    assert read_header(resolve_weights_path(name))["hash"] == run.metadata["weights"]
    assert load_model(name)(torch.rand(2, 3, 32, 32)).shape == (2, 10)


def test_pretrained_model_meets_accuracy_and_radius_targets():
    [result] = TableRuns(
        build_full_budget_rows(LAPTOP.replace(n=10_000), NoiseLevels(), [3], early_stop=False), store=COMMITTED
    ).compute_results()
    assert result.index.tolist() == list(range(0, 10_000, 20))
    assert result.metrics.accuracy.value >= 0.52
    assert (result.metrics.acr("l1").value + result.metrics.acr("l2").value) / 2 >= 0.60


@pytest.mark.parametrize(
    ("name", "accuracy", "l1", "l2"), [("cifar10-nu-0.50", 0.64, 0.82, 0.68), ("cifar10-nu-1.00", 0.52, 1.0, 0.74)]
)
def test_flagship_keeps_metrics_size_and_cost(name, accuracy, l1, l2):
    [result] = TableRuns([FLAGSHIPS[name].build_row(GPU)], store=COMMITTED).compute_results()
    assert len(result.index) >= 5000
    assert (result.run.config["n"], result.run.config["alpha"]) == (100_000, 0.001)
    assert result.metrics.accuracy.value >= accuracy
    assert result.metrics.acr("l1").value >= l1
    assert result.metrics.acr("l2").value >= l2
    assert resolve_weights_path(name).stat().st_size <= 6e6
    assert count_flops(load_model(name)) <= count_flops(Network("mirrored-extremes").eval())


def count_flops(model):
    with FlopCounterMode(display=False) as counter:
        model(torch.rand(1, 3, 32, 32))
    return counter.get_total_flops()


@pytest.mark.parametrize(("encoder", "error"), [("supervised", 0.065), ("self-supervised", 0.20)])
def test_pretrained_encoder_keeps_accuracy_and_size(encoder, error):
    probe = AttackJob(store=COMMITTED, read_only=True).measure_probe(encoder)
    assert len(probe.wrong) == 10_000
    assert probe.wrong.mean() <= error
    assert resolve_weights_path(get_pretrained_encoder_name(encoder)).stat().st_size <= 8e6


@pytest.mark.parametrize(("directory", "megabytes"), [("runs", 15), ("paperlib/weights", 35)])
def test_directory_size_is_within_budget(directory, megabytes):
    # git ignores the weights that `paperlib reproduce` leaves in its runs.
    files = [path for path in (ROOT / directory).rglob("*") if not path.match("runs/*/*.safetensors")]
    assert 0 < sum(path.stat().st_size for path in files) < megabytes * 10**6
