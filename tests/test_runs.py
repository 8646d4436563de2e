"""The run store, through the command line and through TableRuns."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from paperbook.table_runs import RowSpec, TableRuns
from paperbook.tables import build_full_budget_rows
from paperlib import Gaussian, PaperlibError, Uniform, load_model
from paperlib.inference.evaluator import Evaluator
from paperlib.jobs.certification_config import CertificationConfig
from paperlib.jobs.defaults import NoiseLevels
from paperlib.jobs.results import CertificationResult
from paperlib.jobs.training import CHECKPOINT_FILENAME
from paperlib.storage.run_store import METHODS, Run, RunStore
from paperlib.storage.tensor_file import read_header
from paperlib.training.config import PROFILES
from paperlib.training.trainer import Trainer

SMALL_PROFILE = PROFILES["quick"].replace(n=500, image_count=20).replace_recipe(epochs=5)


@pytest.fixture
def model(run_cli):
    return run_cli("train", "--profile", "quick", "--epochs", 5).strip()


def list_missing_types(table_runs):
    return [type(job).__name__ for job in table_runs.list_missing_jobs()]


def test_seeded_results_match_method_version():
    """If this fails, results have changed: raise that stage's version in run_store.METHODS, then update the figures.

    If only the default stopping rule has changed, raise "stopping" in `CertificationConfig.build_config` instead.
    """
    [row] = build_full_budget_rows(SMALL_PROFILE, NoiseLevels.from_sigma_n(0.25), [3])
    row = RowSpec(row.training, CertificationConfig(SMALL_PROFILE.replace(n=20_000), row.certification.noises))
    prediction_row = RowSpec(row.training, CertificationConfig(SMALL_PROFILE, row.certification.noises, "predict"))
    table_runs = TableRuns([row, prediction_row], device="cpu")
    certified, predicted = table_runs.compute_results()
    network = load_model(row.training.run(table_runs.dataset, table_runs.store).directory)
    actual = {
        ("train", METHODS["train"]): sum(weight.abs().sum().item() for weight in network.parameters()),
        ("certify", METHODS["certify"], certified.run.config["stopping"]): certified.certificate.l1.sum()
        * np.log(certified.evidence.count_evaluations().sum()),
        ("predict", METHODS["predict"]): predicted.evidence.count_evaluations().sum(),
    }
    assert actual == pytest.approx({("train", 1): 961.97, ("certify", 1, 2): 108.80, ("predict", 1): 4334}, rel=1e-3)


def test_train_certify_predict_and_report_agree(run_cli, tmp_path):
    weights = run_cli("train", "--profile", "quick", "--sigma-n", 0.25, "--out", tmp_path / "m.safetensors").strip()
    certified = json.loads(run_cli("certify", weights, "-n", 1000, "--images", 100, "--json"))
    assert [noise["sigma"] for noise in certified["noises"]] == [0.3, 0.325]
    assert certified["images"] == 100
    assert certified["accuracy"] > 0.85
    assert certified["acr_l1"] >= certified["acr_l2"] > 0.3
    assert json.loads(run_cli("report", certified["path"], "--json")) == certified
    assert "this class or abstains" in run_cli("report", certified["path"])
    header, *rows = (line.split("\t") for line in run_cli("predict", weights, "--images", 100).splitlines())
    assert header == ["index", "label", "predict"]
    assert np.mean([label == predicted for _, label, predicted in rows]) > 0.85
    with pytest.raises(SystemExit, match="exists already"):
        run_cli("train", "--profile", "quick", "--out", weights)


@pytest.mark.parametrize(
    ("options", "noises"),
    [
        (["--noise", "gaussian", "--loss", "consistency", "--sigma-n", 0.3], [Gaussian(0.3)]),
        (["--noise", "uniform", "--sigma-u", 0.4], [Uniform(0.4)]),
        (["--loss", "R_U"], [Gaussian(0.6), Uniform(0.65)]),
    ],
)
def test_certify_without_sigma_uses_noise_from_model_card(run_cli, options, noises):
    weights = run_cli("train", "--profile", "quick", "--steps", 3, *options).strip()
    report = json.loads(run_cli("certify", weights, "-n", 100, "--images", 1, "--json"))
    assert report["noises"] == [noise.to_dict() for noise in noises]


@pytest.mark.parametrize("profile", ["laptop", "paper"])
def test_cifar_profile_trains_and_certifies(profile, run_cli, fake_cifar10_directory, tmp_path):
    data_path = tmp_path / "few.npz"
    images = np.zeros((4, 32, 32, 3), np.uint8)
    labels = np.arange(4)
    np.savez(data_path, x_train=images, y_train=labels, x_test=images, y_test=labels)
    data = ["--data", fake_cifar10_directory if profile == "laptop" else data_path]
    weights = run_cli("train", "--profile", profile, "--steps", 2, *data).strip()
    report = json.loads(run_cli("certify", weights, "-n", 20, "--n0", 5, "--images", 2, "--json", *data))
    assert (report["profile"], report["evaluations"]) == (profile, 100)
    assert PROFILES[profile].recipe.architecture in report["caption"]


def test_reproduce_smoothing_lists_computes_and_reuses_runs(run_cli, tmp_path):
    command = ["reproduce", "--profile", "quick", "--steps", 5, "--images", 3, "-n", 100, "--store", tmp_path / "store"]
    command += ["--only", "smoothing"]
    assert "computing" in run_cli(*command, "--dry-run")
    assert not (tmp_path / "store").exists()
    assert "runs are in" in run_cli(*command)
    assert "stored already" in run_cli(*command, "--dry-run")


def test_table_runs_lists_only_missing_jobs():
    def create_runs(profile=SMALL_PROFILE, betas=(0, 3), **sigmas):
        return TableRuns(build_full_budget_rows(profile, NoiseLevels.from_sigma_n(**{"sigma_n": 0.25} | sigmas), betas))

    assert list_missing_types(create_runs()) == ["TrainingJob", "CertificationConfig"] * 2
    create_runs().compute_results()
    assert (
        list_missing_types(create_runs())
        == list_missing_types(create_runs(sigma_u=0.2165, cert_sigma_n=0.3, betas=(0.0, 3.0)))
        == []
    )
    assert (
        list_missing_types(create_runs(cert_sigma_n=0.5))
        == list_missing_types(create_runs(SMALL_PROFILE.replace(n=501)))
        == ["CertificationConfig"] * 2
    )
    assert list_missing_types(create_runs(betas=(3, 4))) == ["TrainingJob", "CertificationConfig"]
    assert list_missing_types(create_runs(sigma_u=0.3, betas=[3])) == ["TrainingJob", "CertificationConfig"]


def test_run_with_older_method_opens_but_is_not_reused(monkeypatch):
    rows = build_full_budget_rows(SMALL_PROFILE, NoiseLevels(), [0])
    [old] = TableRuns(rows).compute_results()
    monkeypatch.setitem(METHODS, "certify", METHODS["certify"] + 1)
    assert list_missing_types(TableRuns(rows)) == ["CertificationConfig"]
    assert CertificationResult.from_run(Run.open(old.run.directory)).metrics.summarize() == old.metrics.summarize()


def test_committed_run_without_weights_is_reused_until_sigma_changes(tmp_path):
    committed = tmp_path / "committed"
    TableRuns(build_full_budget_rows(SMALL_PROFILE, NoiseLevels(), [0]), store=RunStore(committed)).compute_results()
    next(committed.glob("*/*.safetensors")).unlink()
    before = sorted(committed.rglob("*"))
    store = RunStore(tmp_path / "mine", committed)
    assert list_missing_types(TableRuns(build_full_budget_rows(SMALL_PROFILE, NoiseLevels(), [0]), store=store)) == []
    table_runs = TableRuns(build_full_budget_rows(SMALL_PROFILE, NoiseLevels(cert_sigma_n=0.5), [0]), store=store)
    assert list_missing_types(table_runs) == ["TrainingJob", "CertificationConfig"]
    assert table_runs.compute_results()[0].run.directory.parent == tmp_path / "mine"
    assert sorted(committed.rglob("*")) == before


def test_new_certification_sigma_reuses_pretrained_weights():
    table_runs = TableRuns(build_full_budget_rows(PROFILES["laptop"], NoiseLevels(cert_sigma_n=0.5), [0, 3]))
    assert list_missing_types(table_runs) == ["CertificationConfig"] * 2


def test_table_runs_with_other_data_copy_reuses_no_run(fake_cifar10_directory):
    table_runs = TableRuns(build_full_budget_rows(PROFILES["laptop"], NoiseLevels(), [3]), fake_cifar10_directory)
    assert list_missing_types(table_runs) == ["TrainingJob", "CertificationConfig"]
    assert table_runs.plan.startswith("Expected time: about ")


def test_table_runs_when_frozen_raises_for_missing_run(monkeypatch):
    monkeypatch.setenv("PAPERLIB_FROZEN", "1")
    with pytest.raises(PaperlibError, match="is not committed"):
        TableRuns(build_full_budget_rows(PROFILES["laptop"], NoiseLevels.from_sigma_n(0.3), [3])).compute_results()


def test_certify_on_validation_split_uses_separate_seed(run_cli, model):
    options = ["-n", 100, "--images", 2, "--seed", 0, "--json"]
    seeds = [
        json.loads(run_cli("certify", model, *options, "--split", value))["seed"] for value in ("test", "validation")
    ]
    assert seeds[0] == 0 != seeds[1]


def kill_when(is_ready, *arguments):
    """Run a command that saves every 50 ms, and send it SIGKILL once `is_ready()` is true."""
    source = (
        "from paperlib import cli; from paperlib.jobs import certification; from paperlib.training import trainer; "
        "trainer.SAVE_INTERVAL_SECONDS = certification.SAVE_INTERVAL_SECONDS = 0.05; cli.main()"
    )
    with subprocess.Popen([sys.executable, "-c", source, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while not is_ready():
            assert process.poll() is None, "the job ended before it could be killed"
            time.sleep(0.01)
        process.kill()


def test_training_after_kill_resumes(run_cli, tmp_path, monkeypatch):
    command = ["train", "--profile", "quick", "--device", "cpu", "--store"]
    kill_when(lambda: list(tmp_path.glob(f"killed/*/{CHECKPOINT_FILENAME}")), *command, tmp_path / "killed")
    saved_step = read_header(next(tmp_path.glob(f"killed/*/{CHECKPOINT_FILENAME}")))["done"]
    steps = []
    take_step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self: steps.append(self.completed_steps) or take_step(self))
    resumed, uninterrupted = (Path(run_cli(*command, tmp_path / name).strip()) for name in ("killed", "uninterrupted"))
    assert steps[0] == saved_step > 0
    assert read_header(resumed)["hash"] == read_header(uninterrupted)["hash"]
    assert not list(tmp_path.glob(f"*/*/{CHECKPOINT_FILENAME}"))


def test_certification_after_kill_resumes_with_recorded_seed(run_cli, model, tmp_path, monkeypatch):
    command = ["certify", model, "--images", 210, "--no-early-stop", "--device", "cpu", "--json", "--store"]

    def load_saved_result():
        records = tmp_path.glob("killed/*/run.json")
        return next((CertificationResult.from_run(Run.open(record.parent)) for record in records), None)

    kill_when(
        lambda: (result := load_saved_result()) and result.evidence.components[1].stop.any(),
        *command,
        tmp_path / "killed",
    )
    before = load_saved_result()
    with pytest.raises(SystemExit, match="unfinished"):
        run_cli("report", before.run.directory)

    batch_sizes = []
    predict_labels = Evaluator.predict_labels
    monkeypatch.setattr(
        Evaluator, "predict_labels", lambda self, batch: batch_sizes.append(len(batch)) or predict_labels(self, batch)
    )
    resumed = json.loads(run_cli(*command, tmp_path / "killed"))
    assert sum(batch_sizes) == resumed["evaluations"] - before.evidence.count_evaluations().sum()
    uninterrupted = json.loads(run_cli(*command, tmp_path / "uninterrupted", "--seed", before.evidence.seed))
    assert resumed["acr_l1"] == pytest.approx(uninterrupted["acr_l1"], rel=1e-5)


def test_save_metadata_on_full_disk_keeps_previous_record(tmp_path, monkeypatch):
    run = Run(tmp_path, {"stage": "certify"}, {})
    run.save_metadata(seconds=1)

    def fail_with_full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_with_full_disk)
    with pytest.raises(PaperlibError, match="No space left"):
        run.save_metadata(seconds=2)
    assert Run.open(tmp_path).metadata["seconds"] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("run.json", lambda content: content[:50], "is damaged"),
        ("run.json", lambda content: content.replace(b"0.65", b"0.95"), "checksum"),
        ("run.json", lambda content: content.replace(b'"format": 1', b'"format": 2'), "newer paperlib"),
        ("votes.npz", lambda content: content[:-30], "is damaged"),
        ("votes.npz", lambda content: content[:100] + b"flipped" + content[107:], "is damaged"),
    ],
)
def test_report_with_damaged_run_names_cause(name, damage, cause, run_cli, model):
    directory = Path(json.loads(run_cli("certify", model, "-n", 100, "--images", 5, "--json"))["path"])
    (directory / name).write_bytes(damage((directory / name).read_bytes()))
    with pytest.raises(SystemExit, match=cause):
        run_cli("report", directory)


def test_run_with_files_of_another_run_is_rejected(run_cli, model):
    options = ["-n", 100, "--images", 5, "--json"]
    first, second = (Path(json.loads(run_cli("certify", model, *options, "--seed", value))["path"]) for value in (0, 1))
    shutil.copy(second / "votes.npz", first)
    with pytest.raises(SystemExit, match="another run"):
        run_cli("report", first)
    shutil.copy(run_cli("train", "--profile", "quick", "--epochs", 1).strip(), model)
    with pytest.raises(SystemExit, match="hashes differ"):
        run_cli("train", "--profile", "quick", "--epochs", 5)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --profile quick --sigma-n 0", "sigma_n must be positive"),
        ("train --profile quick --beta -1", "beta must not be negative"),
        ("train --profile quick --noise gaussian --loss R_S", "needs Normal-Uniform noise"),
        ("train --profile quick --noise gaussian --sigma-u 1", "takes only --sigma-n"),
        ("train --profile quick --architecture vgg", "architecture must be one of"),
        ("train --profile fast", "profile must be one of"),
        ("train --data /no/such/directory", "does not exist"),
        ("certify no-such-model", "neither a file nor a shipped model"),
        ("certify MODEL --gaussian -1", "must be positive"),
        ("certify MODEL --alpha 1.5", "alpha must lie"),
        ("certify MODEL --images 9999", "the test split has 500"),
        ("certify MODEL --precision int4", "precision must be one of"),
        ("predict MODEL --device toaster", "cannot use the device"),
        ("certify cifar10-nu-0.50 --profile quick", "has shape"),
        ("report /no/such/run", "does not exist"),
    ],
)
def test_invalid_command_prints_one_line(command, cause, run_cli, model):
    with pytest.raises(SystemExit, match=cause) as error_info:
        run_cli(*(model if word == "MODEL" else word for word in command.split()))
    assert "\n" not in error_info.value.code
