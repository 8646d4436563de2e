"""Tests that require a CUDA device."""

import copy
import json

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from paperlib import Gaussian, Hybrid, NormalUniform, Smoothed, Uniform, load_model
from paperlib.abstention.losses import ContrastiveLoss
from paperlib.inference import cuda_rewrites
from paperlib.inference.evaluator import create_evaluator
from paperlib.models.wrappers import Network
from paperlib.smoothing import noise_stream
from paperlib.smoothing.losses import NoisyLoss, compute_noisy_logits
from paperlib.smoothing.radius_loss import RadiusLoss
from paperlib.training.config import Recipe
from paperlib.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize("noise", [Gaussian(0.5), Uniform(0.433), NormalUniform(0.5, 0.433)], ids=str)
def test_training_noise_on_gpu_has_expected_distribution(noise):
    zeros = torch.zeros(20, 1, 50, 50, device="cuda")
    draws = (
        compute_noisy_logits(nn.Flatten(), [zeros] * 2, [noise] * 2, np.random.default_rng(0)).view(2, -1).cpu().numpy()
    )
    assert stats.kstest(draws.ravel(), noise.cdf).pvalue > 0.001
    assert abs(np.corrcoef(draws)[0, 1]) < 0.02


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 5e-3), ("bf16", 4e-2)])
@pytest.mark.parametrize("name", ["cifar10-nu-0.50", "cifar10-nu-1.00"])
def test_evaluator_on_gpu_has_error_within_precision(name, precision, tolerance):
    model = load_model(name)
    batch = 0.5 + 0.6 * torch.randn(256, 3, 32, 32, generator=torch.manual_seed(0))
    exact = copy.deepcopy(model).double()(batch.double()).detach()
    with create_evaluator(model, batch, precision, "cuda") as evaluator:
        logits = evaluator.compute_logits(batch.cuda().contiguous(memory_format=evaluator.layout))
    assert (logits.cpu() - exact).norm() < tolerance * exact.norm()
    assert all(weight.is_cpu for weight in model.parameters())


@pytest.mark.parametrize("batch_size", [None, 300])
def test_certify_on_gpu_with_host_noise_matches_cpu_votes(batch_size, monkeypatch):
    monkeypatch.setattr(noise_stream, "can_sample_on_device", lambda noise, device: False)
    model = load_model("cifar10-nu-0.50-beta0")
    images = torch.rand(5, 3, 32, 32, generator=torch.manual_seed(0))
    cpu_evidence, gpu_evidence = (
        Hybrid(model, Gaussian(0.6), Uniform(0.65), device=device, batch_size=batch_size)
        .certify(images, 1000, seed=0, early_stop=False)
        .evidence
        for device in ("cpu", "cuda")
    )
    for cpu_votes, gpu_votes in zip(cpu_evidence.components, gpu_evidence.components, strict=True):
        assert np.abs(cpu_votes.counts - gpu_votes.counts).sum() <= 2
        assert (gpu_votes.counts.sum(1) == 1000).all()


@pytest.mark.parametrize("noise", [Gaussian(0.5), Uniform(0.5)], ids=str)
def test_certify_half_space_on_gpu_gives_nearly_its_margin(noise, caplog):
    model = nn.Linear(100, 2, bias=False).requires_grad_(False)
    model.weight.copy_(torch.tensor([[1.0], [-1.0]]) * torch.eye(1, 100))
    margins = np.linspace(0.3, 0.8, 6, dtype=np.float32)
    inputs = margins[:, None] * np.eye(1, 100, dtype=np.float32)
    certificate = Smoothed(model, noise, device="cuda").certify(inputs, 10**6, seed=0, early_stop=False)
    assert (0.98 * margins < certificate.l1).all()
    assert (certificate.l1 <= margins).all()
    assert not caplog.messages


def test_certify_on_gpu_after_weight_change_prepares_again():
    model = load_model("cifar10-nu-0.50-beta0").cuda()
    hybrid = Hybrid(model, Gaussian(0.6), Uniform(0.65), precision="bf16")
    image = torch.rand(1, 3, 32, 32, generator=torch.manual_seed(0))
    *_, bias = model.parameters()
    for label in (3, 7):
        bias.data.copy_(1000 * torch.eye(10)[label])
        assert hybrid.predict(image, 100).tolist() == hybrid.predict(image, 100).tolist() == [label]


@pytest.mark.parametrize("compiled", [False, True])
def test_certify_in_fused_bf16_matches_fp32_votes(compiled, monkeypatch, caplog):
    monkeypatch.setattr(cuda_rewrites, "COMPILE_MIN_PASSES", 0 if compiled else 10**9)
    model = load_model("cifar10-nu-1.00")
    images = torch.rand(20, 3, 1, 1, generator=torch.manual_seed(0)).expand(-1, -1, 32, 32)
    exact, fast = (
        Hybrid(model, Gaussian(1), Uniform(1.16), device="cuda", precision=precision)
        .certify(images, 5000, seed=0, early_stop=False)
        .evidence
        for precision in ("fp32", "bf16")
    )
    assert not caplog.messages
    for expected, actual in zip(exact.components, fast.components, strict=True):
        assert np.abs(expected.counts - actual.counts).max() <= 100


def test_commands_use_gpu_by_default(run_cli, project_directory):
    run_cli("train", "--profile", "quick", "--epochs", 20, "--out", "digits.safetensors")
    run_cli("certify", "digits.safetensors", "-n", 1000)
    records = [json.loads(path.read_text())["facts"] for path in project_directory.glob("home/runs/*/run.json")]
    assert [record["device"] for record in records] == [torch.cuda.get_device_name()] * 2
    [run] = project_directory.glob("home/runs/certify*")
    assert json.loads(run_cli("report", run, "--json"))["accuracy"] > 0.6


def make_cuda_trainer(loss, optimizer="muon"):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(256, 3, 32, 32), dtype=np.uint8)
    recipe = Recipe("compact", 2, 64, optimizer, 0.02, max_translation=2, flip=True)
    torch.manual_seed(0)
    model = loss.add_head(Network("compact", classes=loss.get_output_count(10)))
    return Trainer(model, images, rng.integers(10, size=256), loss, recipe, 0, "cuda")


@pytest.mark.parametrize(
    ("loss", "optimizer"),
    [
        (NoisyLoss(NormalUniform(0.5, 0.433), "R_S", 3), "muon"),
        (NoisyLoss(Gaussian(0.5), "consistency", 10), "sgd"),
        (RadiusLoss(Gaussian(0.6), Uniform(0.65)), "muon"),
        (ContrastiveLoss("simclr", 0.5, cutout_size=0.3), "muon"),
    ],
    ids=str,
)
def test_trainer_with_cuda_graph_matches_eager_losses(loss, optimizer, caplog):
    captured = make_cuda_trainer(loss, optimizer)
    eager = make_cuda_trainer(loss, optimizer)
    eager.capturable = False
    losses = [[float(trainer.step()) for _ in range(8)] for trainer in (captured, eager)]
    assert not caplog.messages
    assert losses[0] == pytest.approx(losses[1], rel=0.02, abs=0.02)


def test_trainer_with_synchronizing_loss_falls_back_to_eager(caplog):
    class SynchronizingLoss(NoisyLoss):
        def __call__(self, model, images, labels, rng):
            return super().__call__(model, images, labels, rng) + 0 * labels.sum().item()

    make_cuda_trainer(SynchronizingLoss(Gaussian(0.5))).run()
    assert "without a CUDA graph" in caplog.messages[0]
