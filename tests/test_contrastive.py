"""The contrastive losses, and the views that they compare."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from paperlib.abstention.augmentations import apply_cutout, draw_random_view
from paperlib.abstention.losses import simclr_loss, soft_neighbor_loss, supcon_loss
from paperlib.data.loading import load_builtin_dataset
from paperlib.jobs.encoder_recipes import create_encoder_training_job
from paperlib.models.wrappers import Network

parametrize_losses = pytest.mark.parametrize("loss", [soft_neighbor_loss, supcon_loss])


@pytest.mark.parametrize("seed", range(5))
def test_losses_equal_their_definitions(seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(12, 3))
    labels = rng.integers(6, size=12)
    unit = z / np.linalg.norm(z, axis=1, keepdims=True)
    soft_neighbor_terms = []
    supcon_terms = []
    for i in range(12):
        others = np.arange(12) != i
        positives = others & (labels == labels[i])
        if positives.any():
            distance_kernel = np.exp(-np.square(z - z[i]).sum(1) / 2)
            cosine_kernel = np.exp(unit @ unit[i] / 2)
            soft_neighbor_terms.append(-np.log(distance_kernel[positives].sum() / distance_kernel[others].sum()))
            supcon_terms.append(-np.log(cosine_kernel[positives] / cosine_kernel[others].sum()).mean())
    z = torch.tensor(z)
    labels = torch.tensor(labels)
    assert soft_neighbor_loss(z, labels, 2).item() == pytest.approx(np.mean(soft_neighbor_terms))
    assert supcon_loss(z, labels, 2).item() == pytest.approx(np.mean(supcon_terms))
    # On unit vectors with one positive each, Eq. 1 at T is SimCLR at T/2.
    image_indices = torch.arange(6).repeat(2)
    assert simclr_loss(z.view(2, 6, 3), 0.25).item() == pytest.approx(
        soft_neighbor_loss(torch.tensor(unit), image_indices, 0.5)
    )


@pytest.mark.parametrize("offset", [0, 1e4])
def test_soft_neighbor_loss_matches_worked_example(offset):
    points = offset + torch.tensor([[0.0], [1.0], [2.0]])
    assert soft_neighbor_loss(points, torch.tensor([0, 0, 1]), 1).item() == pytest.approx(0.370867, abs=1e-6)


@parametrize_losses
@pytest.mark.parametrize("labels", [[2, 2, 5], [1, 2, 3], [4]])
def test_loss_ignores_anchor_without_positive(loss, labels):
    z = torch.eye(len(labels), 3).add(0.1).requires_grad_()
    value = loss(z, torch.tensor(labels), 0.5)
    value.backward()
    assert value.item() == pytest.approx(np.log(2) if labels[0] == 2 else 0)
    assert z.grad.isfinite().all()


@parametrize_losses
def test_loss_on_large_features_does_not_underflow(loss):
    unit = torch.nn.functional.normalize(torch.randn(8, 5, generator=torch.Generator().manual_seed(0)))
    large = (30 * unit).requires_grad_()
    labels = torch.arange(8) % 2
    value = loss(large, labels, 0.07)
    value.backward()
    unit_temperature = 0.07 if loss is supcon_loss else 0.07 / 900  # Eq. 1 does not normalize.
    assert value.item() == pytest.approx(loss(unit, labels, unit_temperature).item(), rel=1e-4)
    assert large.grad.isfinite().all()


def test_random_views_are_distinct_valid_and_sometimes_gray_or_flipped():
    ramp = torch.linspace(0.2, 0.6, 32).expand(1000, 3, 32, 32) * torch.tensor([1, 0.6, 0.3]).view(3, 1, 1)
    views = draw_random_view(ramp, np.random.default_rng(0), 0.2, 0.5, True)
    assert views.shape == ramp.shape
    assert 0 <= views.min() <= views.max() <= 1
    assert len(views.flatten(1).unique(dim=0)) > 950
    assert (views.std(1).amax((1, 2)) < 1e-4).float().mean() == pytest.approx(0.2, abs=0.05)
    assert (views[..., 0].sum((1, 2)) > views[..., -1].sum((1, 2))).float().mean() == pytest.approx(0.5, abs=0.06)


def test_cutout_erases_one_square_at_any_position():
    is_erased = apply_cutout(torch.ones(500, 3, 20, 20), np.random.default_rng(0), 0.3) == 0.5
    row_mask = is_erased.any(3)[:, 0]
    column_mask = is_erased.any(2)[:, 0]
    assert torch.equal(is_erased, (row_mask[:, None, :, None] & column_mask[:, None, None]).expand_as(is_erased))
    assert set(row_mask.sum(1).tolist()) == set(column_mask.sum(1).tolist()) == {3, 4, 5, 6}
    assert is_erased.any(0).all()


@pytest.mark.parametrize("architecture", ["many-view-encoder", "pyramid-encoder", "mirrored-extremes"])
def test_multi_view_network_is_flip_invariant_only_in_eval_mode(architecture):
    network = Network(architecture, classes=512)
    images = torch.rand(4, 3, 32, 32)
    assert not torch.allclose(network(images), network(images.flip(3)), atol=1e-3)
    torch.testing.assert_close(network.eval()(images), network(images.flip(3)))


def test_pyramid_encoder_trains_to_the_same_weights_as_encoder():
    """The shipped self-supervised layers were trained as `encoder`, and are stored as `pyramid-encoder`."""
    job = create_encoder_training_job("laptop", "simclr")
    images = np.random.default_rng(0).integers(256, size=(8, 3, 32, 32), dtype=np.uint8)
    states = []
    for architecture in ("encoder", job.profile.recipe.architecture):
        variant = replace(job, profile=job.profile.replace_recipe(architecture=architecture, batch_size=4, steps=3))
        trainer = variant.create_trainer(load_builtin_dataset("cifar10"), images, np.zeros(8, int), "cpu")
        trainer.run(show_progress=False)
        state = trainer.model.state_dict()
        states.append([state[name] for name in state if not name.endswith(("projection", "offset"))])
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_pyramid_encoder_before_fitting_returns_the_mean_output_of_its_network():
    encoder = Network("pyramid-encoder", classes=16).body.eval()
    gray_images = torch.rand(3, 3, 1, 1).expand(-1, -1, 32, 32)  # All their views are equal.
    torch.testing.assert_close(encoder(gray_images), encoder.network(gray_images))


def test_pyramid_encoder_after_fitting_has_centered_uncorrelated_features_of_decreasing_variance():
    encoder = Network("pyramid-encoder", (3, 16, 16), classes=8).body.eval()
    images = torch.randn(40, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    encoder.fit_projection(images.split(16))
    features = encoder(images).detach().double()
    assert (features.mean(0).abs() < 1e-3 * features.std(0)).all()
    torch.testing.assert_close(features.T.corrcoef(), torch.eye(8).double(), rtol=0, atol=1e-3)
    assert (features.std(0).diff() < 0).all()


def test_random_view_without_jitter_or_flip_only_crops():
    ramp = torch.linspace(0, 1, 8).expand(50, 1, 8, 8)
    views = draw_random_view(ramp, np.random.default_rng(0), 1, 0, False)
    assert (views.diff(dim=3) > 0).all()
    assert (views - ramp).abs().max() < 0.14
