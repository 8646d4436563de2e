import math

import numpy as np
import pytest
import torch
from torch import nn

from paperlib import Gaussian, Hybrid, PaperlibError, Smoothed, Uniform
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.utils.parsing import parse_radii

DIM = 9
ORIGIN = torch.zeros(1, DIM)


class DiagonalHalfSpace(nn.Module):
    """Class 0 while the mean coordinate is below 0.1. Under symmetric noise, the ℓ∞ radius at the origin is 0.1."""

    def forward(self, x):
        return torch.stack([0.1 - x.mean(1), x.mean(1) - 0.1], 1)


class Cube(nn.Module):
    """Class 0 on [low, high]^d, and class 1 elsewhere: the worst case for uniform noise."""

    def __init__(self, low, high):
        super().__init__()
        self.low = low
        self.high = high

    def forward(self, x):
        is_inside = ((x >= self.low) & (x <= self.high)).all(1)
        return torch.stack([is_inside, ~is_inside], 1).float()


@pytest.mark.parametrize("two_class", [False, True])
def test_gaussian_linf_on_diagonal_half_space_is_sound_and_tight(two_class):
    smoothed = Smoothed(DiagonalHalfSpace(), Gaussian(0.25))
    certificate = smoothed.certify(ORIGIN, 50_000, seed=0, early_stop=False, two_class=two_class)
    assert 0.095 < certificate.linf[0] <= 0.1


@pytest.mark.parametrize("two_class", [False, True])
def test_uniform_linf_with_cube_classifier_is_sound_and_tight(two_class):
    noise = Uniform(0.5)
    width = 2 * noise.half_width
    smoothed = Smoothed(Cube(-noise.half_width, noise.half_width), noise)
    # At ε·(1, …, 1), class 0 has probability (1 − ε/2λ)^d.
    true_radius = width * (1 - 0.5 ** (1 / DIM))
    certificate = smoothed.certify(ORIGIN, 20_000, seed=0, early_stop=False, two_class=two_class)
    assert 0.998 * true_radius < certificate.linf[0] <= true_radius
    assert certificate.linf[0] > 1.3 * certificate.l1[0] / DIM
    assert smoothed.predict(ORIGIN + torch.tensor([[0.9], [1.1]]) * true_radius, 20_000, seed=0).tolist() == [0, 1]


def test_uniform_two_class_linf_equals_tie_of_worst_classifier():
    noise = Uniform(0.5)
    radius = noise.linf_radius(0.6, DIM, rival=0.1)
    # The worst classifier has the top class wherever the cube leaves, and the runner-up wherever it enters.
    moved_mass = (noise.sample((200_000, DIM), seed=0) + radius > noise.half_width).any(1).mean()
    assert 0.6 - moved_mass == pytest.approx(0.1 + moved_mass, abs=0.01)
    assert noise.linf_radius([0.2, 0.5], DIM).tolist() == [0, 0]


def test_certify_at_in_linf_decides_both_sides_of_true_radius():
    smoothed = Smoothed(DiagonalHalfSpace(), Gaussian(0.25))
    assert smoothed.certify_at(ORIGIN, 0.08, "linf", seed=0).certified[0]
    assert not smoothed.certify_at(ORIGIN, 0.101, "linf", seed=0).certified[0]


def test_hybrid_linf_is_in_metrics_only_on_request():
    certificate = Hybrid(DiagonalHalfSpace(), Gaussian(0.25), Uniform(0.25)).certify(
        ORIGIN, 1000, seed=0, early_stop=False
    )
    component_radii = [certificate.alone(kind).linf[0] for kind in ("gaussian", "uniform")]
    assert [certificate.linf[0], certificate.constant_linf[0]] == component_radii
    assert component_radii[0] == pytest.approx(certificate.l2[0] / math.sqrt(DIM))
    assert "acr_linf" not in CertificationMetrics.from_certificate(certificate, [0]).summarize()
    summary = CertificationMetrics.from_certificate(certificate, [0], ["linf"]).summarize()
    assert [summary["acr_linf"], summary["acr_constant_linf"]] == component_radii


def test_parse_radii_accepts_fractions_text_and_arrays():
    assert parse_radii("radii", "0, 2/255,0.5") == (0, 2 / 255, 0.5)
    assert parse_radii("radii", ["8/255", np.float32(1)]) == (8 / 255, 1)
    assert parse_radii("radii", 3) == (3,)


@pytest.mark.parametrize("value", ["", "1/0", "1/", "1/2/3", "-1/255", "nan", "inf", "two", [None]])
def test_parse_radii_with_invalid_value_raises(value):
    with pytest.raises(PaperlibError, match="radii must"):
        parse_radii("radii", value)
