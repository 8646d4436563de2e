"""Files that release 0.1.0 wrote are still found, opened and resumed, and the hashes that name runs do not change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from paperlib import Gaussian, NormalUniform, Uniform
from paperlib.data.loading import add_preprocessing, load_dataset
from paperlib.data.source import DataSource
from paperlib.jobs.certification import CertificationJob
from paperlib.jobs.certification_config import CertificationConfig
from paperlib.jobs.training import CHECKPOINT_FILENAME, TrainingJob
from paperlib.models.loading import ModelSpec
from paperlib.reporting.summary import ReportEntry
from paperlib.smoothing.evidence import Evidence
from paperlib.smoothing.losses import NoisyLoss
from paperlib.storage.hashing import hash_config
from paperlib.storage.run_store import RunStore
from paperlib.storage.tensor_file import read_header
from paperlib.training.config import Profile, Recipe
from paperlib.training.trainer import Trainer

FIXTURES = Path(__file__).with_name("fixtures") / "format_1"
WEIGHTS = str(FIXTURES / "weights.safetensors")
PROFILE = Profile("quick", "digits", Recipe("tiny", 4, 8, "sgd", 0.1, 1e-4), 300, 4, "fp32")
TRAINING = TrainingJob(PROFILE, NoisyLoss(NormalUniform(0.1, 0.1), "R_S", 3.0))
SAMPLING = CertificationConfig(PROFILE, (Gaussian(0.1), Uniform(0.1)))
SOURCE = DataSource("images.npz", "0123456789abcdef")


@pytest.fixture
def dataset():
    return load_dataset(FIXTURES / "images.npz")


@pytest.fixture
def store(tmp_path):
    return RunStore(shutil.copytree(FIXTURES / "unfinished", tmp_path / "store"))


def test_run_hashes_match_released_values(dataset):
    nondefault_config = CertificationConfig(
        PROFILE, (Uniform(0.2),), image_limit=2, sample_cost=0.3, joint_stopping=False, skip_misclassified=True
    )
    hashes = {
        "certify": hash_config(SAMPLING.build_config("weights", SOURCE)),
        "nondefault": hash_config(nondefault_config.build_config("weights", SOURCE)),
        "warm start": hash_config(TrainingJob(PROFILE, TRAINING.loss, initial_weights=WEIGHTS).build_config(SOURCE)),
        "range and classes": add_preprocessing(
            dataset, value_range=(0.0, 16.0), label_mapping=(1, 0)
        ).source.fingerprint,
    }
    assert hashes == {
        "certify": "ab655010029e",
        "nondefault": "4f4c53c6ca83",
        "warm start": "0aa37349709f",
        "range and classes": "f09591df5891",
    }


def test_build_config_omits_price_only_at_original_default(monkeypatch):
    monkeypatch.setattr(CertificationConfig, "sample_cost", 0.3)
    assert (
        CertificationConfig(PROFILE, SAMPLING.noises, sample_cost=0.3).build_config("weights", SOURCE)["price"] == 0.3
    )


def test_external_model_hash_matches_recorded_value(project_directory):
    Path("mine.py").write_text("import torch\nclass Net(torch.nn.Module):\n    forward = torch.flatten\n")
    assert ModelSpec("mine:Net", mean=(0.5,)).hash == "1150bad39012fe4e"


def test_finished_run_opens_with_same_metrics():
    entry = ReportEntry.open(FIXTURES / "finished_hybrid")
    assert entry.summarize()["acr_l1"] == pytest.approx(0.701, abs=5e-4)
    settings, arrays = entry.result.evidence.pack()
    assert entry.result.run.metadata["evidence"].items() <= json.loads(json.dumps(settings)).items()
    assert arrays.keys() | {"truth", "index"} == entry.result.run.read_arrays("votes.npz").keys()
    assert Evidence.unpack(settings, arrays).pack()[0] == settings


def test_unfinished_training_run_resumes(dataset, store, monkeypatch):
    [checkpoint] = store.root.glob(f"train-*/{CHECKPOINT_FILENAME}")
    saved_step = read_header(checkpoint)["done"]
    steps = []
    take_step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda trainer: steps.append(trainer.completed_steps) or take_step(trainer))
    assert TRAINING.run(dataset, store, "cpu").directory == checkpoint.parent
    assert steps[0] == saved_step > 0


def test_unfinished_sharded_run_resumes(dataset, store, tmp_path):
    [directory] = store.root.glob("certify-*")
    job = CertificationJob(SAMPLING, ModelSpec(WEIGHTS), dataset, "cpu")
    resumed = job.run(store)
    assert resumed.run.directory == directory
    expected = job.run(RunStore(tmp_path / "other"))
    np.testing.assert_allclose(resumed.certificate.l1, expected.certificate.l1, rtol=0.02)
    assert expected.certificate.l1.any()
