"""`paperlib abstain`, and the stored attacks on encoders."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from paperlib import AbstainingNeighbors, PaperlibError, load_model
from paperlib.abstention.measuring import Neighborhood
from paperlib.inference.evaluator import Evaluator
from paperlib.jobs import features
from paperlib.jobs.attack import AttackJob
from paperlib.jobs.features import read_features
from paperlib.jobs.lookup import MissingRunError
from paperlib.storage.run_store import METHODS
from paperlib.training.trainer import Trainer


def create_clusters(count=600, seed=0):
    labels = np.arange(count) % 3
    points = np.random.default_rng(seed).normal(size=(count, 6)) + 4 * np.eye(6)[labels]
    return points, np.array(["x", "y", "z"])[labels]


@pytest.fixture
def save_features(tmp_path):
    def save(**arrays):
        path = tmp_path / "features.npz"
        np.savez(path, **arrays)
        return path

    return save


def test_read_features_without_splits_returns_three_stratified_splits(save_features):
    points, labels = create_clusters()
    splits = read_features(save_features(features=points, labels=labels), 0)
    assert {name: len(split) for name, (split, _) in splits.items()} == {"train": 360, "validation": 120, "test": 120}
    assert sorted(np.concatenate([split[:, 0] for split, _ in splits.values()])) == sorted(points[:, 0])
    assert all(set(split) == set("xyz") for _, split in splits.values())
    for name, (split, true_labels) in read_features(
        save_features(Y=labels[:, None], X=np.asfortranarray(points), ids=[1]), 0
    ).items():
        assert np.array_equal(split, splits[name][0])
        assert np.array_equal(true_labels, splits[name][1])


def test_abstain_selects_tau_on_validation_and_reports_on_test(run_cli, save_features):
    train = create_clusters()
    x_val, y_val = create_clusters(199, 1)
    reports = []
    for x_test, y_test in (create_clusters(300, 2), create_clusters(100, 3)):
        path = save_features(x_train=train[0], y_train=train[1], x_val=x_val, y_val=y_val, x_test=x_test, y_test=y_test)
        report = json.loads(run_cli("abstain", path, "--budget", 0.1, "--json"))
        reports.append(report)
        knn = AbstainingNeighbors(report["tau"]).fit(*train)
        assert report["abstention"] == np.mean(knn.predict(x_test) == "abstain")
        assert report["natural_error"] == pytest.approx(1 - knn.score(x_test, y_test) - report["abstention"])
        assert np.sum(knn.predict(x_val) == "abstain") == 19
    assert reports[0]["tau"] == reports[1]["tau"]


def test_abstain_with_tied_features_prints_tau_that_reproduces_rates(run_cli, save_features):
    points = np.random.default_rng(0).integers(2, size=(700, 9))
    labels = np.arange(700) % 2
    path = save_features(X=points[:600], y=labels[:600], test_features=points[600:], Test_Labels=labels[600:])
    text = run_cli("abstain", path, "--budget", 0.1)
    knn = AbstainingNeighbors(float(re.search("tau = (.*?),", text)[1])).fit(*read_features(path, 0)["train"])
    assert "100 test points" in text
    assert re.search(r"abstention +(\S+%)", text)[1] == f"{np.mean(knn.predict(points[600:]) == -1):.1%}"


def test_abstain_with_higher_cost_abstains_less_and_selects_helpful_sigma(run_cli, save_features, tmp_path):
    points, labels = create_clusters()
    x_val, y_val = create_clusters(200, 1)
    labels[:90:3] = "y"
    path = save_features(features=points, labels=labels, x_val=x_val, y_val=y_val)
    low_cost, high_cost = (json.loads(run_cli("abstain", path, "--cost", cost, "--json")) for cost in (0.3, 5))
    assert low_cost["abstention"] > high_cost["abstention"]
    assert low_cost["robust_error"] < high_cost["robust_error"]
    text = run_cli("abstain", path, "--sigma", 0, "--sigma", 2, "--sigma", 99, "--curve", tmp_path / "curve.csv")
    assert "sigma = 2," in text
    assert "not worst-case changes to pixels" in text
    curve = pd.read_csv(tmp_path / "curve.csv").query("sigma == 2")
    assert curve.robust_error.is_monotonic_increasing
    assert curve.abstention.iloc[[0, -1]].tolist() == [1, 0]
    with pytest.raises(SystemExit, match="exists already"):
        run_cli("abstain", path, "--curve", tmp_path / "curve.csv")


@pytest.mark.parametrize(
    ("overrides", "options", "cause"),
    [
        ({}, ["--cost", 1, "--budget", 0.1], "not both"),
        ({}, ["--budget", 5], "between 0 and 1"),
        ({}, ["--budget", 0.001], "at least 999 validation points"),
        ({}, ["--sigma", 99], "deletes every training point"),
        ({}, ["--sigma", "nan"], "sigma must be a finite"),
        ({}, ["--n3", 7], "n3 must be at most 6"),
        ({}, ["--encoder", "supervised"], "takes no --encoder"),
        ({}, ["--device", "toaster"], "cannot use the device"),
        ({"x_test": np.zeros((2, 6))}, [], "x_test and y_test"),
        ({"x_test": np.zeros((1, 5)), "y_test": ["x"]}, [], "queries of 6 features"),
        ({"x_test": np.zeros((1, 6)), "y_test": [0]}, [], "not one of the fitted classes"),
        ({"test_embeddings": np.zeros((1, 6)), "test_targets": ["x"]}, [], "x_test and y_test"),
        ({"X": np.zeros((600, 6))}, [], "one pair of arrays"),
        ({"features": np.full((600, 6), np.nan)}, [], "features must not contain NaN"),
        ({"features": np.zeros((600, 2, 3))}, [], "2 axes"),
        ({"labels": np.zeros(599)}, [], "600 rows"),
        ({"labels": np.zeros(600)}, [], "fewer than two classes"),
        ({"labels": np.arange(600)}, [], "too few points"),
        ({"labels": np.arange(600) / 7}, [], "integers"),
        ({"labels": np.array(["a", "b"] * 300, object)}, [], r"astype\(str\)"),
    ],
)
def test_abstain_with_invalid_file_or_option_names_cause(run_cli, save_features, overrides, options, cause):
    with pytest.raises(SystemExit, match=cause):
        run_cli(
            "abstain",
            save_features(**dict(zip(("features", "labels"), create_clusters(), strict=True)) | overrides),
            *options,
        )


def test_abstain_with_truncated_or_oversized_file_fails(run_cli, save_features, monkeypatch):
    path = save_features(features=np.zeros((99, 99)), labels=np.zeros(99))
    monkeypatch.setattr(features, "MAX_FEATURES_BYTES", 1000)
    with pytest.raises(SystemExit, match="more than the limit"):
        run_cli("abstain", path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(SystemExit, match=r"is damaged or is not an \.npz"):
        run_cli("abstain", path)


@pytest.mark.parametrize("loss", ["simclr", "supcon", "soft-neighbor"])
def test_train_with_each_encoder_loss_separates_classes(run_cli, loss):
    encoder = load_model(run_cli("train", "--profile", "quick", "--loss", loss).strip())
    data = AttackJob("quick").dataset
    with torch.no_grad():
        train, test = ((encoder(torch.tensor(x / 255).float()), y) for x, y in map(data.load_split, ("train", "test")))
    assert test[0].shape == (500, 512)
    assert AbstainingNeighbors().fit(*train).score(*test) > 0.9


@pytest.mark.parametrize("profile", ["laptop", "paper"])
def test_train_with_cifar_encoder_recipe_saves_encoder(run_cli, profile, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(4) % 2
    data_path = tmp_path / "small.npz"
    np.savez(data_path, x_train=images, y_train=labels)
    for loss in ("simclr", "supcon"):
        path = run_cli("train", "--profile", profile, "--loss", loss, "--steps", 1, "--data", data_path).strip()
        assert load_model(path)(torch.rand(2, 3, 32, 32)).shape == (2, 512)
    with pytest.raises(SystemExit, match="does not record its training noise"):
        run_cli("certify", path, "--data", data_path)
    with pytest.raises(SystemExit, match="takes no noise"):
        run_cli("train", "--loss", "simclr", "--sigma-n", 1)


def test_train_simclr_on_laptop_profile_saves_the_fitted_projection(run_cli, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
    np.savez(tmp_path / "small.npz", x_train=images, y_train=np.arange(6) % 2)
    path = run_cli("train", "--loss", "simclr", "--steps", 1, "--data", tmp_path / "small.npz").strip()
    features = load_model(path)(torch.from_numpy(images).movedim(3, 1) / 255)
    assert (features[:, 0] < 0).any()  # The network's own output comes from a ReLU.
    assert features[:, 0].mean().abs() < 1e-2 * features[:, 0].std()


def test_attack_job_seeded_results_match_method_version():
    """If this fails, results have changed: raise that stage's version in run_store.METHODS, then update the figures."""
    job = AttackJob("quick", images=40, steps=5)
    actual = {
        ("attack", METHODS["attack"]): np.log(job.measure_tradeoff("supervised", n3=2).tradeoff.critical).sum(),
        ("probe", METHODS["probe"]): np.log(job.measure_probe("supervised").length_at_margin).sum(),
    }
    assert actual == pytest.approx({("attack", 1): 52.09, ("probe", 2): 63.55}, rel=1e-2)


def test_attack_job_reuses_pretrained_encoder_features_and_runs(fake_cifar10_directory, monkeypatch):
    def forbid_call(owner, method):
        monkeypatch.setattr(owner, method, lambda *_, **__: pytest.fail(f"{method} ran"))

    def measure(sigma):
        return AttackJob(images=5, data=fake_cifar10_directory).measure_tradeoff("supervised", sigma)

    forbid_call(Trainer, "step")
    assert "features, trained on CIFAR-10;" in measure(0).caption
    forbid_call(Evaluator, "compute_logits")
    first = measure(0.01)
    forbid_call(Neighborhood, "measure")
    assert np.array_equal(measure(0.01).tradeoff.critical, first.tradeoff.critical)
    with pytest.raises(MissingRunError):
        AttackJob(images=5, data=fake_cifar10_directory, seed=1, read_only=True).measure_tradeoff("supervised")


def test_attack_job_when_frozen_raises_for_missing_run(monkeypatch):
    monkeypatch.setenv("PAPERLIB_FROZEN", "1")
    with pytest.raises(PaperlibError, match=r"'attack supervised sigma=0\.123 n3=1' is not committed"):
        AttackJob().measure_tradeoff("supervised", 0.123)


def test_attack_job_with_points_of_another_run_raises():
    job = AttackJob("quick", images=5, steps=1)
    for n3 in (1, 2):
        job.measure_tradeoff("supervised", n3=n3)
    shutil.copy(*sorted(job.store.root.glob("attack-*/points.npz")))
    with pytest.raises(PaperlibError, match="belongs to another run"):
        job.measure_tradeoff("supervised", n3=2)


def test_abstain_without_data_uses_committed_runs(run_cli):
    report = json.loads(run_cli("abstain", "--encoder", "self-supervised", "--budget", 0.05, "--json"))
    assert (report["validation_points"], report["test_points"]) == (2000, 10_000)
    assert report["abstention"] == pytest.approx(0.05, abs=0.02)


def test_reproduce_abstention_lists_computes_and_reuses_runs(run_cli):
    command = ["reproduce", "--profile", "quick", "--only", "abstention", "--steps", 2, "--images", 2]
    assert "lacks 'train tiny supcon" in run_cli(*command, "--dry-run")
    assert "the learned threshold, self-supervised: computed" in run_cli(*command)
    assert "stored already" in run_cli(*command, "--dry-run")
