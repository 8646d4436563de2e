"""A stored run is reused only for the model, loss, data and settings that produced it."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import unload_modules
from test_stored_formats import FIXTURES, SAMPLING, SOURCE, TRAINING, WEIGHTS
from torch import nn

from paperlib import PaperlibError
from paperlib.data.loading import load_dataset
from paperlib.jobs.certification import CertificationJob
from paperlib.jobs.encoding import load_features
from paperlib.jobs.executor import TaskExecutor
from paperlib.jobs.results import VOTES_FILENAME, CertificationResult
from paperlib.models.dependencies import hash_dependencies
from paperlib.models.hashing import hash_model, hash_user_code
from paperlib.models.loading import ModelSpec
from paperlib.storage.hashing import hash_config
from paperlib.storage.run_store import METHODS, Run, RunStore

MODEL_SOURCE = """
import pathlib, torch

class Biased(torch.nn.Module):
    def __init__(self, groups=None):
        super().__init__()
    def forward(self, x):
        logits = torch.nn.functional.pad(x.flatten(1), (0, 6))
        logits[:, 2] = -1e9
        logits[:, 9] += float(pathlib.Path("bias").read_text())
        return logits
"""
OBJECTIVE_SOURCE = """
WEIGHT = 1.0
history = []

class Objective:
    def __call__(self, logits):
        history.append(logits)
        return WEIGHT * logits.mean()
    def to_dict(self):
        return {"name": "user_model"}
"""


@pytest.fixture(autouse=True)
def user_files(project_directory):
    Path("user_model.py").write_text(MODEL_SOURCE)
    Path("bias").write_text("-100")
    shutil.copy(FIXTURES / "images.npz", ".")


class Options:
    def __init__(self, gain):
        self.gain = gain
        self.owner = self


def make_scaler(gain):
    return lambda x: gain * x


@pytest.mark.parametrize(
    "values",
    [
        ([[0, 1], [2]], [[0], [1, 2]]),
        ({8: 9}, {9: 8}),
        (Path("a"), Path("b")),
        (np.zeros((2, 3)), np.zeros((3, 2))),
        (slice(1, 2), slice(2, 3)),
        (torch.float16, torch.float32),
        (b"a", b"b"),
        (Options(1), Options(2)),
        (make_scaler(1), make_scaler(2)),
        ([nn.Softplus(1)], [nn.Softplus(2)]),
    ],
)
def test_hash_model_depends_on_attributes(values):
    def hash_with(value):
        model = nn.Identity()
        model.setting = value
        return hash_model(model)

    assert hash_with(values[0]) == hash_with(values[0]) != hash_with(values[1])


def test_hash_dependencies_matches_stored_hash():
    assert hash_dependencies([1, "a", {"b": 1.5}, 1]) == "6799564ea1cbc0f3"


def test_hash_model_depends_on_hooks_but_not_their_handles():
    models = [nn.Identity() for _ in range(3)]
    for model in models[1:]:
        model.register_forward_hook(print)
    assert hash_model(models[0]) != hash_model(models[1]) == hash_model(models[2])


def test_hash_model_with_compiled_model_is_repeatable():
    models = [torch.compile(nn.Sequential(nn.Softplus(beta)), backend="eager") for beta in (1, 1, 2)]
    assert hash_model(models[0]) == hash_model(models[1]) != hash_model(models[2])


def test_model_spec_hash_depends_on_unused_arguments():
    specs = (ModelSpec("user_model:Biased", arguments={"groups": groups}) for groups in ([[0, 1], [2]], [[0], [1, 2]]))
    assert len({spec.hash for spec in specs}) == 2


def test_certify_with_changed_logits_creates_separate_run(run_cli):
    np.savez("x.npz", x=np.tile([0.9, 0, 0, 0], (10, 1)), y=[0] * 9 + [9])
    reports = []
    for bias in ("-100", "100", "-100"):
        Path("bias").write_text(bias)
        output = run_cli("certify", "user_model:Biased", "--data", "x.npz", "--gaussian", 0.1, "-n", 100, "--json")
        reports.append(json.loads(output))
    assert [report["accuracy"] for report in reports] == [0.9, 0.1, 0.9]
    assert reports[0]["path"] == reports[2]["path"]


def test_training_config_depends_on_objective_source(project_directory, monkeypatch):
    monkeypatch.syspath_prepend(project_directory)
    hashes = []
    for source in (OBJECTIVE_SOURCE, OBJECTIVE_SOURCE, OBJECTIVE_SOURCE.replace("mean", "sum")):
        Path("objective.py").write_text(source)
        unload_modules(project_directory)
        hashes.append(hash_config(replace(TRAINING, loss=__import__("objective").Objective()).build_config(SOURCE)))
    assert hashes[0] == hashes[1] != hashes[2]


def test_hash_user_code_in_notebook_depends_on_bytecode():
    def define_objective(source):
        namespace = {"__name__": "__main__"}
        exec(source, namespace)
        return namespace["Objective"]()

    sources = OBJECTIVE_SOURCE, OBJECTIVE_SOURCE.replace("mean", "sum"), OBJECTIVE_SOURCE.replace("1.0", "2.0")
    hashes = [hash_user_code(define_objective(source)) for source in sources]
    used_objective = define_objective(OBJECTIVE_SOURCE)
    used_objective(torch.ones(1))
    assert len(set(hashes)) == 3
    assert hash_user_code(used_objective) == hashes[0]


def rewrite_data():
    np.savez("images.npz", **{name: array[::-1] for name, array in np.load(FIXTURES / "images.npz").items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [(rewrite_data, "files of images.npz changed"), (lambda: Path("bias").write_text("1"), "not the same model")],
)
def test_certification_with_change_before_shards_start_raises(change, message, monkeypatch):
    def run_after_change(executor, tasks, *_):
        change()
        for task in pickle.loads(pickle.dumps(tasks)):
            task()

    monkeypatch.setattr(TaskExecutor, "run", run_after_change)
    job = CertificationJob(SAMPLING, ModelSpec("user_model:Biased"), load_dataset("images.npz"))
    with pytest.raises(PaperlibError, match=message):
        job.run(RunStore.open_default(), TaskExecutor(2))
    assert not list(RunStore.open_default().root.rglob("votes.npz"))


def test_training_with_data_changed_after_opening_raises():
    dataset = load_dataset("images.npz")
    rewrite_data()
    with pytest.raises(PaperlibError, match="changed after the job opened them"):
        TRAINING.run(dataset, RunStore.open_default())


def test_finished_run_with_other_votes_file_raises():
    job = CertificationJob(replace(SAMPLING, seed=None), ModelSpec(WEIGHTS), load_dataset("images.npz"))
    first, second = (job.run(RunStore(Path(name))).run.directory for name in "ab")
    votes = dict(np.load(first / VOTES_FILENAME))
    np.savez(second / VOTES_FILENAME, **votes | {"truth": 1 - votes["truth"]})
    with pytest.raises(PaperlibError, match=r"votes\.npz is not the file"):
        CertificationResult.from_run(Run.open(second))


def test_finished_run_without_checksums_rejects_unfinished_votes():
    directory = shutil.copytree(FIXTURES / "finished_hybrid", Path("run"))
    votes = dict(np.load(directory / VOTES_FILENAME))
    np.savez(directory / VOTES_FILENAME, **votes | {"uniform.stop": 0 * votes["uniform.stop"]})
    with pytest.raises(PaperlibError, match=r"votes\.npz holds unfinished votes"):
        CertificationResult.from_run(Run.open(directory))


def test_train_with_damaged_stored_weights_does_not_export(run_cli):
    command = ["train", "--profile", "quick", "--data", "images.npz", "--steps", 1]
    path = Path(run_cli(*command).strip())
    path.write_bytes(path.read_bytes()[:-4] + b"1234")
    with pytest.raises(SystemExit, match="is damaged"):
        run_cli(*command, "--out", "copy.safetensors")
    assert not Path("copy.safetensors").exists()


def test_lock_run_with_mismatching_config_raises():
    config = {"stage": "certify"}
    shutil.copytree(FIXTURES / "finished_hybrid", f"store/copy-{hash_config(config)}")
    with (
        pytest.raises(PaperlibError, match="does not match its name"),
        RunStore(Path("store")).lock_run("title", config),
    ):
        pass


def test_feature_cache_depends_on_method_and_logits(monkeypatch):
    def encode():
        return load_features(ModelSpec("user_model:Biased"), load_dataset("images.npz"), "test", "cpu")[0][0, 9]

    assert encode() == encode() == -100
    Path("bias").write_text("5")
    assert encode() == 5
    monkeypatch.setitem(METHODS, "features", METHODS["features"] + 1)
    encode()
    assert len(list(Path("home/features").iterdir())) == 3


def test_certification_reusing_run_reports_its_device(capsys):
    job = CertificationJob(SAMPLING, ModelSpec(WEIGHTS), load_dataset("images.npz"), "cpu")
    job.run(RunStore.open_default())
    assert "Reusing" not in capsys.readouterr().err
    directory = replace(job, device="cuda").run(RunStore.open_default()).run.directory
    assert f"Reusing the stored run {directory}, computed on CPU" in capsys.readouterr().err
