import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

from paperlib import Gaussian, NormalUniform, PaperlibError, Uniform, load_model
from paperlib.jobs.training import TrainingJob
from paperlib.models.loading import ModelSpec
from paperlib.models.weight_files import save_model
from paperlib.models.wrappers import Network
from paperlib.smoothing.losses import NoisyLoss, consistency_loss, get_default_beta, similarity_loss
from paperlib.training.config import PROFILES, Recipe
from paperlib.training.trainer import Trainer

NORMAL_UNIFORM = NormalUniform(0.5, 0.433)


def create_logits(*probabilities):
    return torch.tensor(probabilities, dtype=torch.float64).log()[:, None]


def create_recording_model(shape):
    model = nn.Sequential(nn.Flatten(), nn.Linear(np.prod(shape), 2))
    batches = []
    model.register_forward_pre_hook(lambda module, inputs: batches.append(inputs[0].clone()))
    return model, batches


def test_losses_match_reference_values():
    assert consistency_loss(create_logits([0.8, 0.2], [0.4, 0.6]), torch.tensor([0]), 10) == pytest.approx(1.834936)
    assert similarity_loss(*create_logits([0.8, 0.2], [0.4, 0.6], [0.6, 0.4])) == pytest.approx(0.426312, abs=1e-6)


def test_losses_extreme_logits_have_finite_gradients():
    extreme = torch.tensor([[[500.0, -500.0]], [[-500.0, 500.0]]], requires_grad=True)
    (consistency_loss(extreme, torch.tensor([0]), 10) + similarity_loss(*extreme)).backward()
    assert extreme.grad.isfinite().all()


@pytest.mark.parametrize(
    ("name", "noises"),
    [
        ("R_S", [NORMAL_UNIFORM, Gaussian(0.5), Uniform(0.433)]),
        ("R_N", [NORMAL_UNIFORM, Gaussian(0.5)]),
        ("R_U", [NORMAL_UNIFORM, Uniform(0.433)]),
        ("consistency", [NORMAL_UNIFORM, NORMAL_UNIFORM]),
    ],
)
def test_noisy_loss_samples_independent_noises_and_weights_regularizer_by_beta(name, noises):
    model, batches = create_recording_model((1, 50, 50))
    labels = torch.arange(40) % 2
    value = NoisyLoss(NORMAL_UNIFORM, name, 3)(model, torch.zeros(40, 1, 50, 50), labels, np.random.default_rng(0))
    copies = batches[0].view(len(noises), -1)
    assert copies.std(1).tolist() == pytest.approx([noise.sigma for noise in noises], rel=0.01)
    assert (copies.corrcoef() - torch.eye(len(noises))).abs().max() < 0.02
    logits = model(batches[0]).view(len(noises), 40, 2)
    expected_similarity_loss = nn.functional.cross_entropy(logits[0], labels) + 3 * similarity_loss(*logits)
    assert value.item() == pytest.approx(
        (consistency_loss(logits, labels, 3) if name == "consistency" else expected_similarity_loss).item()
    )


def test_trainer_each_epoch_samples_fresh_unclipped_noise():
    model, batches = create_recording_model((1, 40, 40))
    image = np.zeros((1, 1, 40, 40), np.uint8)
    Trainer(model, image, np.array([0]), NoisyLoss(Gaussian(0.5)), Recipe("tiny", 2, 1, "sgd", 0.1), 0, "cpu").run()
    first, second = batches
    assert not torch.isclose(first, second).any()
    assert (first < 0).float().mean() == pytest.approx(0.5, abs=0.05)


def test_trainer_epoch_uses_each_image_once_with_translation_and_flip():
    model, batches = create_recording_model((1, 3, 3))
    images = np.zeros((200, 1, 3, 3), np.uint8)
    images[:, 0, 1, 1] = np.arange(1, 201)
    images[:, 0, 1, 2] = 255
    recipe = Recipe("tiny", 1, 50, "sgd", 0.1, max_translation=1, flip=True)
    Trainer(model, images, np.zeros(200), NoisyLoss(Gaussian(1e-9)), recipe, 0, "cpu").run()
    pixels = (255 * torch.cat(batches)).round().flatten(1)
    image_ids, pixel_indices = (pixels % 255).max(1)
    assert sorted(image_ids.tolist()) == list(range(1, 201))
    assert len(pixel_indices.unique()) == 9
    assert set((pixels.argmax(1) - pixel_indices).tolist()) == {-1, 0, 1}


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_trainer_interrupted_run_resumes_to_identical_weights(optimizer, device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr("paperlib.training.trainer.SAVE_INTERVAL_SECONDS", 0)
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(24, 3, 16, 16), dtype=np.uint8)
    labels = rng.integers(10, size=24)
    recipe = Recipe("compact", 3, 8, optimizer, 0.05, warmup_fraction=0.3, max_translation=2, flip=True)

    def create_trainer():
        torch.manual_seed(0)
        return Trainer(
            Network("compact", (3, 16, 16)), images, labels, NoisyLoss(NORMAL_UNIFORM, "R_S", 3), recipe, 0, device
        )

    def interrupt(module, inputs):
        if stopped.completed_steps == 4:
            raise KeyboardInterrupt

    uninterrupted = create_trainer()
    stopped = create_trainer()
    resumed = create_trainer()
    steps = []
    uninterrupted.run()
    stopped.model.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        stopped.run(tmp_path / "checkpoint")
    resumed.model.register_forward_pre_hook(lambda module, inputs: steps.append(resumed.completed_steps))
    resumed.run(tmp_path / "checkpoint")
    assert steps == [4, 5, 6, 7, 8]
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)


def test_trainer_microbatches_give_the_full_batch_gradient():
    images = np.random.default_rng(0).random((10, 1, 2, 2), np.float32)
    labels = np.arange(10) % 2
    weights = []
    for microbatch_size in (None, 3):
        torch.manual_seed(0)
        model, _ = create_recording_model((1, 2, 2))
        recipe = Recipe("tiny", 2, 10, "sgd", 0.5, cpu_microbatch_size=microbatch_size)
        Trainer(model, images, labels, NoisyLoss(Gaussian(1e-9)), recipe, 0, "cpu").run()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


def test_trainer_divergence_raises():
    images = np.full((4, 1, 2, 2), 1e30, np.float32)
    recipe = Recipe("tiny", 5, 4, "sgd", 1e9)
    with pytest.raises(PaperlibError, match="diverged"):
        Trainer(Network("tiny", (1, 2, 2)), images, np.arange(4), NoisyLoss(NORMAL_UNIFORM), recipe, 0, "cpu").run()


@pytest.mark.parametrize(("name", "millions"), [("resnet110", 1.731), ("resnet18", 11.174)])
def test_resnet_parameter_count_matches_reference(name, millions):
    assert sum(weight.numel() for weight in Network(name).parameters()) / 1e6 == pytest.approx(millions, abs=0.001)


def test_save_model_preserves_normalization_and_noise(tmp_path):
    model = Network("compact", mean=(0.1, 0.2, 0.7), std=(0.5, 0.25, 2)).to(memory_format=torch.channels_last).eval()
    model.card = {"loss": NoisyLoss(Gaussian(0.12)).to_dict()}
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    x = torch.rand(2, 3, 32, 32)
    normalized = (x - torch.tensor([0.1, 0.2, 0.7]).view(3, 1, 1)) / torch.tensor([0.5, 0.25, 2]).view(3, 1, 1)
    torch.testing.assert_close(loaded(x), model.body(normalized))
    other = Network("compact")
    other.card = model.card
    other.load_state_dict(model.state_dict())
    assert save_model(other, tmp_path / "other") != save_model(model, tmp_path / "same")
    assert loaded.card["loss"]["noise"] == {"kind": "gaussian", "sigma": 0.12}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.unlink(), "neither a file nor a shipped model"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"flip"), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'format\\": 1', b'format\\": 9')), "newer paperlib"),
        (lambda path: torch.save(nn.Linear(2, 2), path), "not a safetensors file"),
    ],
)
def test_load_model_corrupt_file_raises_one_line_error(corrupt, message, tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(Network("tiny"), path)
    corrupt(path)
    with pytest.raises(PaperlibError, match=message) as error:
        load_model(path)
    assert str(path) in str(error.value)
    assert "\n" not in str(error.value)


def test_training_job_custom_model_has_no_warmup():
    job = TrainingJob(PROFILES["laptop"], NoisyLoss(Gaussian(0.5), "consistency", 10))
    custom_job = job.with_custom_model(ModelSpec("mine:net"))
    assert custom_job.profile.recipe.warmup_fraction == 0
    descriptions = [
        training_job.profile.recipe.describe(1000, training_job.loss, training_job.loss.warmup_loss)
        for training_job in (job, custom_job)
    ]
    assert "Gaussian(0.5) for the first 78%, then Gaussian(0.5) consistency" in descriptions[0]
    assert descriptions[1].endswith("; the loss Gaussian(0.5) consistency β=10.")


def test_trainer_dropout_model_is_reproducible_and_preserves_global_rng_state(monkeypatch):
    seed_all_gpus = Mock()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seed_all_gpus)
    images = np.ones((4, 1, 4, 4), np.float32)
    recipe = Recipe("tiny", 2, 4, "sgd", 0.1)
    initial_model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(16, 2))
    weights = []
    for _ in range(2):
        model = copy.deepcopy(initial_model)
        torch.rand(1)  # Each run starts from a different global state.
        expected_state = torch.get_rng_state()
        Trainer(model, images, np.arange(4) % 2, NoisyLoss(Gaussian(1)), recipe, 0, "cpu", is_builtin_model=False).run()
        assert torch.equal(torch.get_rng_state(), expected_state)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    seed_all_gpus.assert_not_called()


@pytest.mark.parametrize(
    ("noise", "expected"),
    [(Gaussian(0.25), 20), (Uniform(0.25), 20), (Gaussian(0.5), 10), (NormalUniform(0.1, 0.1), 10)],
)
def test_default_beta_consistency_is_doubled_for_low_certifying_noise(noise, expected):
    assert get_default_beta("consistency", noise) == expected


@pytest.mark.parametrize("channel_count", [1, 3])
def test_pointwise_stem_starts_as_signed_copies_of_channels(channel_count):
    filters = Network("pointwise-resnet9", (channel_count, 8, 8)).body[0][0].weight.detach()[:, :, 0, 0]
    identity = torch.eye(channel_count)
    expected = torch.cat([identity, -identity] * 2)
    torch.testing.assert_close(filters[: len(expected)], expected, rtol=0, atol=0.1)
