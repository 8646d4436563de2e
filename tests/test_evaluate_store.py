"""The votes that `evaluate` saves: when they are reused, when they are deleted, and `Evaluation.save`."""

import errno
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from paperlib import Gaussian, PaperlibError, Smoothed, load_run
from paperlib.jobs.chunk_store import MAX_IDLE_SECONDS
from paperlib.smoothing.vote_counter import VoteCounter

NOISE = Gaussian(0.25)
DATA = (torch.tensor([[20.0, 0.0], [20.1, 0.0]]), torch.tensor([0, 0]))
# The boundary is so far from the data and from every synthetic probe that only many samples reach it.
NOTEBOOK_CELL = """
settings = {"threshold": 30.0}

def classify(inputs):
    return torch.stack([inputs[:, 0] < settings["threshold"], inputs[:, 0] >= settings["threshold"]], 1).float()

class Classifier(torch.nn.Module):
    def forward(self, inputs):
        return classify(inputs)
"""


def run_notebook_cell(code):
    namespace = {"__name__": "__main__", "torch": torch}
    exec(code, namespace)
    return namespace


def create_smoothed():
    return Smoothed(run_notebook_cell(NOTEBOOK_CELL)["classify"], NOISE)


def list_call_directories(tmp_path):
    return list((tmp_path / "home/runs/chunks").iterdir())


@pytest.mark.parametrize("expression", ["classify", "Classifier()"])
def test_evaluate_after_global_dict_changes_gives_new_radii(expression, tmp_path):
    namespace = run_notebook_cell(NOTEBOOK_CELL)
    smoothed = Smoothed(eval(expression, namespace), NOISE)
    options = {"n": 100_000, "seed": 0, "early_stop": False}
    assert smoothed.evaluate(DATA, **options, store=tmp_path).certificate.l2.min() > 0.95
    namespace["settings"]["threshold"] = 21.0
    radii = smoothed.evaluate(DATA, **options, store=tmp_path).certificate.l2
    assert np.array_equal(radii, smoothed.certify(DATA[0], **options).l2)
    assert radii[1] <= 0.9


def test_evaluate_after_library_estimator_is_refitted_gives_new_radii(tmp_path):
    namespace = run_notebook_cell("classify = lambda inputs: torch.from_numpy(tree.predict_proba(inputs.numpy()))")
    namespace["tree"] = DecisionTreeClassifier()
    smoothed = Smoothed(namespace["classify"], NOISE)
    radii = []
    for boundary in (30, 20.3):
        namespace["tree"].fit([[boundary - 1, 0], [boundary + 1, 0]], [0, 1])
        radii.append(smoothed.evaluate(DATA, 1000, seed=0, store=tmp_path).certificate.l2)
    assert radii[0].min() > 0.5
    assert (radii[1] <= [0.3, 0.2]).all()


def test_evaluate_without_seed_draws_new_noise_and_leaves_no_chunks(tmp_path):
    smoothed = create_smoothed()
    assert len({smoothed.evaluate(DATA, 100).certificate.seed for _ in range(2)}) == 2
    assert list_call_directories(tmp_path) == []


def test_evaluate_deletes_interrupted_call_only_after_it_expires(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    smoothed = create_smoothed()
    with monkeypatch.context() as patch:
        patch.setattr(VoteCounter, "count_votes", interrupt)
        with pytest.raises(KeyboardInterrupt):
            smoothed.evaluate(DATA, 200)
    [directory] = list_call_directories(tmp_path)
    smoothed.evaluate(DATA, 100)
    assert list_call_directories(tmp_path) == [directory]
    expired_time = time.time() - MAX_IDLE_SECONDS - 1
    for path in [directory, *directory.iterdir()]:
        os.utime(path, (expired_time, expired_time))
    smoothed.evaluate(DATA, 100)
    assert list_call_directories(tmp_path) == []


@pytest.mark.parametrize(
    "expression",
    [
        "lambda x: sum(model(x + shift) for shift in (0, 0)) / 2",
        "lambda x: Holder.network(x)",
        "lambda x: Holder().predict(x)",
        "torch.no_grad()(lambda x: model(x))",
    ],
    ids=["generator", "class attribute", "method", "decorator"],
)
def test_function_with_indirect_module_evaluates_it_in_evaluation_mode(expression):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).train()
    namespace = run_notebook_cell("class Holder:\n    def predict(self, x): return self.network(x)")
    namespace["model"] = namespace["Holder"].network = model
    points = torch.tensor([[0.5, 0.25]])
    actual = Smoothed(eval(expression, namespace), NOISE).certify(points, 500, seed=0)
    assert actual.l2 == Smoothed(model, NOISE).certify(points, 500, seed=0).l2 > 0
    assert model.training
    assert model[0].num_batches_tracked == 0


@pytest.mark.parametrize("failing_index", range(5))
def test_save_with_overwrite_that_fails_keeps_old_run(failing_index, tmp_path, monkeypatch):
    smoothed = create_smoothed()
    old_evaluation, new_evaluation = (smoothed.evaluate(DATA, n, seed=0) for n in (100, 200))
    path = old_evaluation.save(tmp_path / "mine")
    (path / "plot.pdf").touch()
    replace_file = Path.replace
    targets = []

    def replace_or_fail(source, target):
        targets.append(target)
        if len(targets) == failing_index + 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace_file(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(PaperlibError, match="No space left"):
        new_evaluation.save(path, overwrite=True)
    assert load_run(path).acr() == old_evaluation.acr()
    assert load_run(new_evaluation.save(path, overwrite=True)).acr() == new_evaluation.acr() > old_evaluation.acr()
    assert sorted(file.name for file in path.iterdir()) == ["plot.pdf", "run.json", "votes.npz"]
