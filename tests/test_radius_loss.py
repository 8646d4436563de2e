"""The flagships' loss and first layer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from paperlib import Gaussian, PaperlibError, Uniform, load_model
from paperlib.jobs.defaults import resolve_noises
from paperlib.models.loading import ModelSpec
from paperlib.models.stems import ExtremesStem, IntervalStem
from paperlib.models.weight_files import save_model
from paperlib.models.wrappers import Network
from paperlib.smoothing.radius_loss import MAX_Z_SCORE, RadiusLoss, compute_radius_reward, generalized_cross_entropy

LOSS = RadiusLoss(Gaussian(0.6), Uniform(0.3))


@pytest.mark.parametrize(("distance", "reward"), [(-3, 0), (1.9, 1.9), (9, MAX_Z_SCORE)])
@pytest.mark.parametrize("scale", [0.1, 50])
def test_radius_reward_half_space_equals_radius_at_any_logit_scale(distance, reward, scale):
    margins = distance + torch.randn(2, 20_000, generator=torch.manual_seed(0))
    logits = scale * torch.stack([torch.full_like(margins, -99), margins + 7, torch.full_like(margins, 7)], -1)
    assert compute_radius_reward(logits, torch.ones(20_000, dtype=torch.long)).item() == pytest.approx(reward, abs=0.04)


def test_radius_reward_constant_logits_have_finite_gradient():
    logits = torch.zeros(2, 4, 3, requires_grad=True)
    compute_radius_reward(logits, torch.arange(4) % 3).backward()
    assert logits.grad.isfinite().all()


def test_generalized_cross_entropy_matches_reference_values():
    logits = torch.tensor([[[0.25, 0.75], [0.64, 0.36]], [[1e-30, 1], [0.5, 0.5]]]).log()
    labels = torch.arange(2)
    assert generalized_cross_entropy(logits, labels, 0.5).tolist() == pytest.approx([0.9, 2 - 0.5**0.5])
    assert generalized_cross_entropy(logits[:1], labels, 0).item() == pytest.approx(-np.log(0.25 * 0.36) / 2)


@pytest.mark.parametrize(("loss", "sigmas"), [(LOSS, [0.6, 0.6, 0.3]), (LOSS.warmup_loss, [0.6, 0.3])])
def test_radius_loss_samples_both_certifying_noises(loss, sigmas):
    model = nn.Sequential(nn.Flatten(), nn.Linear(2500, 2))
    batches = []
    model.register_forward_pre_hook(lambda module, inputs: batches.append(inputs[0]))
    loss(model, torch.zeros(40, 1, 50, 50), torch.arange(40) % 2, np.random.default_rng(0))
    [copies] = (batch.reshape(len(sigmas), -1) for batch in batches)
    assert len(batches[0]) == 40 * loss.view_count
    assert copies.std(1).tolist() == pytest.approx(sigmas, rel=0.02)
    assert copies[-1].abs().max() <= LOSS.uniform.half_width


def test_radius_loss_consistency_adds_divergence_of_gaussian_copies_only():
    probabilities = torch.tensor([[0.8, 0.2], [0.4, 0.6], [0.01, 0.99]])  # Two Gaussian copies, then the uniform one.
    divergence = sum(0.6 * np.log(0.6 / p) + 0.4 * np.log(0.4 / (1 - p)) for p in (0.8, 0.4)) / 2
    without_term, with_term = (
        loss(lambda _: probabilities.log(), torch.zeros(1, 1, 2, 2), torch.tensor([0]))
        for loss in (LOSS, replace(LOSS, consistency=3))
    )
    assert float(with_term - without_term) == pytest.approx(3 * divergence, rel=1e-4)
    assert replace(LOSS, beta=0, consistency=3).view_count == 3


def test_radius_loss_max_z_score_limits_the_reward():
    logits = torch.tensor([[20.0, 0], [21, 0], [20, 0]])  # A z-score of 29.
    loss = replace(LOSS, beta=2, max_z_score=5)
    assert float(loss(lambda _: logits, torch.zeros(1, 1, 2, 2), torch.tensor([0]))) == pytest.approx(-10, abs=1e-3)


@pytest.mark.parametrize("name", ["consistency", "max_z_score"])
def test_radius_loss_option_enters_run_hash_only_when_set(name):
    loss = replace(LOSS, **{name: 5})
    assert loss.to_dict() == LOSS.to_dict() | {name: 5}
    assert name not in LOSS.to_dict()
    assert loss.warmup_loss == LOSS.warmup_loss
    with pytest.raises(PaperlibError, match=name):
        replace(LOSS, **{name: -1})


def test_train_radius_loss_records_noises_in_model_card(run_cli, project_directory):
    run_cli("train", "--profile=quick", "--epochs=2", "--loss=radius", "--sigma-n=0.3", "--out=m.safetensors")
    assert resolve_noises(ModelSpec("m.safetensors"), None, None) == (Gaussian(0.3), Uniform(0.325))
    with pytest.raises(SystemExit, match="takes no --noise"):
        run_cli("train", "--loss", "radius", "--noise", "gaussian")
    with pytest.raises(PaperlibError, match="q must be at most 1"):
        RadiusLoss(Gaussian(1), Uniform(1), q=2)


@pytest.mark.parametrize("shape", [(2, 3, 32, 32), (1, 1, 1, 7), (3, 2, 4, 2)])
def test_extremes_stem_matches_max_pooling(shape):
    x = torch.randn(shape, generator=torch.manual_seed(0)) - 5  # Below any padding with zeros.
    pooled = [nn.functional.max_pool2d(sign * x, size, 1, size // 2) for size in (3, 5) for sign in (1, -1)]
    assert torch.equal(ExtremesStem()(x), torch.cat([x, *pooled], 1))


@pytest.mark.parametrize("sigma", [0.5, 0.65, 1.16, 2])
def test_interval_stem_detects_noise_type_and_bounds_each_pixel(sigma):
    clean = torch.linspace(-1, 1, 32).expand(50, 3, 32, 32)
    noisy = clean + 2 * torch.from_numpy(Gaussian(sigma).sample(clean.shape, 0))
    estimate, others = IntervalStem()(noisy).split([3, 13], 1)
    torch.testing.assert_close(estimate, noisy / 2)
    assert not others.any()

    noise = Uniform(2 * sigma)
    noisy = clean + torch.from_numpy(noise.sample(clean.shape, 0))
    output = IntervalStem()(noisy)
    assert output[:, -1].all()
    exact = torch.cat([noisy, -noisy], 1).sub(noise.half_width - 1).relu()
    torch.testing.assert_close(output[:, 3:9] / 2, exact, rtol=0, atol=0.05 * noise.half_width)
    torch.testing.assert_close(IntervalStem()(noisy[:1]), output[:1])


def test_save_model_fp16_halves_file_and_preserves_large_variances(tmp_path):
    model = Network("interval-resnet").eval()
    model.body[1][1].running_var.fill_(1e6)
    for name, fp16 in [("full", False), ("half", True)]:
        save_model(model, tmp_path / name, fp16)
    assert (tmp_path / "half").stat().st_size < 0.51 * (tmp_path / "full").stat().st_size
    torch.testing.assert_close(load_model(tmp_path / "half").state_dict(), model.state_dict(), rtol=1e-3, atol=1e-6)
