"""`paperlib train`: custom losses, the stored history, and agreement with `train_model`."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import unload_modules

from paperlib import Gaussian, NoisyLoss, NormalUniform, load_model, train_model
from paperlib.data.loading import load_builtin_dataset
from paperlib.jobs.training import CHECKPOINT_FILENAME, WARMUP_DIRECTORY, TrainingJob
from paperlib.storage.run_store import Run, RunStore
from paperlib.storage.tensor_file import read_tensors, write_tensors
from paperlib.training.config import PROFILES

SOURCE = """
from torch import nn
from torch.nn import functional as F

from paperlib import Gaussian

noise = Gaussian(0.25)


def build_model():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Dropout(0.1), nn.Linear(72, 10))


def compute_loss(model, images, labels):
    return F.cross_entropy(model(noise.add_to(images)), labels)


def compute_clean_loss(model, images, labels):
    return F.cross_entropy(model(images), labels)
"""
COMMAND = ("train", "--profile", "quick", "--epochs", 2, "--batch-size", 256, "--device", "cpu")


@pytest.fixture(autouse=True)
def user_module(project_directory, monkeypatch):
    Path("method.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(project_directory)
    return importlib.import_module("method")


def open_run(output):
    return Run.open(Path(output.strip()).parent)


@pytest.mark.parametrize("profile", ["quick", "laptop"])
@pytest.mark.parametrize("architecture", ["tiny", "method:build_model"])
@pytest.mark.parametrize("loss_name", ["consistency", "method:compute_loss"])
def test_train_command_and_train_model_give_same_weights_and_history(
    profile, architecture, loss_name, run_cli, user_module
):
    options = ["--profile", profile, "--data", "digits", "--architecture", architecture, "--loss", loss_name]
    output = run_cli(*COMMAND, *options, "--noise", "gaussian", "--sigma-n", 0.25, "--seed", 3)
    is_builtin = architecture == "tiny"
    result = train_model(
        architecture if is_builtin else user_module.build_model,
        "digits",
        NoisyLoss(Gaussian(0.25), loss_name) if loss_name == "consistency" else user_module.compute_loss,
        epochs=2,
        batch_size=256,
        seed=3,
        profile=profile,
        device="cpu",
    )
    expected = load_model(output.strip()) if is_builtin else load_model(architecture, output.strip()).body
    torch.testing.assert_close(result.model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert result.history == open_run(output).metadata["history"]
    assert [list(record) for record in result.history] == [
        ["epoch", "loss", "learning_rate", "validation_accuracy"]
    ] * 2
    assert 0 < result.history[-1]["validation_accuracy"] < 1


def test_train_custom_loss_identity_depends_on_its_code(run_cli, project_directory):
    outputs = []
    for source in (SOURCE, SOURCE, SOURCE.replace("images)), labels)", "images)), labels, label_smoothing=0.1)")):
        Path("method.py").write_text(source)
        unload_modules(project_directory)
        outputs.append(run_cli(*COMMAND, "--loss", "method:compute_loss"))
    assert outputs[0] == outputs[1] != outputs[2]
    assert outputs[0] != run_cli(*COMMAND, "--loss", "method.py:compute_clean_loss")


@pytest.mark.parametrize(
    "options",
    [["--loss", "method:compute_loss"], ["--loss", "method:compute_clean_loss", "--noise=gaussian", "--sigma-n=0.25"]],
)
def test_certify_after_custom_loss_defaults_to_its_noise(options, run_cli):
    weights = run_cli(*COMMAND, *options).strip()
    report = json.loads(run_cli("certify", weights, "-n", 100, "--images", 2, "--json"))
    assert Run.open(Path(report["path"])).config["noises"] == [{"kind": "gaussian", "sigma": 0.25}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--loss", "method:missing"], "cannot import the loss method:missing: AttributeError"),
        (["--loss", "method:build_model"], r"function of \(model, images, labels\)"),
        (["--loss", "method:compute_loss", "--beta", 1], "only to a built-in loss"),
        (["--loss", "method:compute_loss", "--sigma-n", 1], "need --noise"),
        (["--loss", "method:compute_loss", "--noise", "gaussian"], r"trains under Gaussian\(0.25\)"),
        (["--optimizer", "muon", "--weight-decay", 0.1], "must be 0 for Muon"),
    ],
)
def test_train_bad_option_exits_with_message(options, message, run_cli):
    with pytest.raises(SystemExit, match=message):
        run_cli(*COMMAND, *options)


def test_train_history_without_validation_images_has_null_accuracy(run_cli):
    np.savez("x.npz", x_train=np.zeros((8, 1, 4, 4), np.uint8), y_train=np.arange(8) % 2)
    history = open_run(run_cli(*COMMAND, "--data", "x.npz")).metadata["history"]
    assert [(record["epoch"], record["validation_accuracy"]) for record in history] == [(1, None), (2, None)]


def test_training_job_history_survives_shared_warmup(tmp_path):
    dataset = load_builtin_dataset("digits")
    # 4 steps per epoch: the warm-up ends within the second epoch, and the schedule within the third.
    profile = PROFILES["quick"].replace_recipe(batch_size=256, steps=10, warmup_fraction=0.6)
    first_job, job = (TrainingJob(profile, NoisyLoss(NormalUniform(0.2, 0.2), "R_S", beta)) for beta in (1, 3))
    unshared = job.create_trainer(dataset, *dataset.load_training_data(profile.recipe.holdout_count), "cpu")
    unshared.run(validation=job._create_validation_set(dataset, unshared))
    store = RunStore(tmp_path / "store")
    first_job.run(dataset, store, "cpu")
    assert job.run(dataset, store, "cpu").metadata["history"] == unshared.history
    assert [record["epoch"] for record in unshared.history] == [1, 2, 3]

    [path] = (store.root / WARMUP_DIRECTORY).glob(f"*/{CHECKPOINT_FILENAME}")
    arrays, header = read_tensors(path)
    write_tensors(path, arrays, {"done": header["done"], "seconds": header["seconds"]})  # As release 0.1.0 wrote it.
    history = TrainingJob(profile, NoisyLoss(job.loss.noise, "R_S", 2)).run(dataset, store, "cpu").metadata["history"]
    assert [record["epoch"] for record in history] == [2, 3]
