"""The two-class bound, the box and the exact ℓ2 radius: known values, tightness and error rates."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.stats import norm

from paperbook.simulation import create_half_space, simulate_votes
from paperlib import Gaussian, Hybrid, PaperlibError, Smoothed, Uniform
from paperlib.smoothing.box_constraint import compute_max_displacements
from paperlib.smoothing.evidence import Evidence
from paperlib.smoothing.schedule import Schedule
from paperlib.smoothing.stopping import MaxRadiusRule, PredictionRule, TargetRadiusRule
from paperlib.smoothing.votes import ABSTAIN, StopReason, VoteCounts
from paperlib.utils.stats import compute_lower_bound, compute_upper_bound

WIDE_UNIFORM = Uniform(2 / math.sqrt(3))  # λ = 2.
ALL_OPTIONS = {"two_class": True, "box": True, "exact_l2": True}
parametrize_noise = pytest.mark.parametrize("noise", [Gaussian(1), WIDE_UNIFORM], ids=str)


def create_evidence(noise, counts, top_class_counts, sample_sizes=(1000,), alpha_levels=(0.001,)):
    """Return evidence for one input, whose selected class is 0."""
    votes = VoteCounts(
        noise,
        np.eye(1, len(counts), dtype=int),
        np.array([counts]),
        np.array([top_class_counts]),
        np.array([StopReason.MAX_SAMPLES]),
    )
    return Evidence((votes,), Schedule(1, sample_sizes, alpha_levels), "", 0, "exact", "none", 4, "")


def compute_slab_probabilities(noise, lower, upper, displacement=0.0):
    """Return class probabilities for class 0 at z < `lower`, class 1 at z > `upper`, and eight classes between."""
    top_p = noise.cdf(lower - displacement)
    runner_up_p = noise.cdf(displacement - upper)
    return np.r_[top_p, runner_up_p, np.full(8, (1 - top_p - runner_up_p) / 8)]


def compute_overlap(noise, displacements):
    return np.clip(1 - np.abs(displacements) / (2 * noise.half_width), 0, 1).prod(-1)


def test_two_class_radius_matches_reference_values():
    evidence = create_evidence(Gaussian(1), [600, 100, 100, 100, 100], [600])
    assert evidence.certificate(two_class=True).l2 == pytest.approx(0.6122, abs=5e-5)
    assert evidence.certificate().l2 == pytest.approx(0.1284, abs=5e-5)
    assert WIDE_UNIFORM.l1_radius(0.6, 0.1) == pytest.approx(1.0)


@parametrize_noise
def test_two_class_radius_is_tight_for_worst_case_classifier(noise):
    radius = noise.l1_radius(*compute_slab_probabilities(noise, -0.2, 1.0)[:2])
    assert radius == pytest.approx(0.4)
    assert [compute_slab_probabilities(noise, -0.2, 1.0, scale * radius).argmax() for scale in (0.999, 1.001)] == [0, 1]
    assert not noise.l2_radius([0, 0, 0.3, 0.3, 1], 4, [0, 1, 0.3, 0.4, 1]).any()


@parametrize_noise
def test_two_class_bound_with_two_classes_equals_one_class_bound_at_half_alpha(noise):
    # The first analysis gives the larger bound.
    arguments = {"sample_sizes": (500, 1000), "counts": [800, 200], "top_class_counts": [480, 800]}
    two_class_certificate = create_evidence(noise, alpha_levels=(0.002, 0.004), **arguments).certificate(two_class=True)
    assert two_class_certificate.l1 == pytest.approx(
        create_evidence(noise, alpha_levels=(0.001, 0.002), **arguments).certificate().l1
    )


def test_two_class_bounds_use_only_reached_analyses():
    sample_sizes = (100, 1000)
    alpha_levels = (0.002, 0.008)

    def compute_bounds(counts, top_class_counts):
        evidence = create_evidence(WIDE_UNIFORM, counts, top_class_counts, sample_sizes, alpha_levels)
        return np.ravel(evidence.components[0].compute_two_class_bounds(evidence.schedule))

    p = compute_lower_bound(60, 100, 0.001).item()
    assert compute_bounds([60, 20, 20], [60, -1]) == pytest.approx([p, compute_upper_bound(20, 100, 0.001)])
    # A run saved between analyses has later votes in its counts. They can only weaken the bound.
    assert compute_bounds([90, 30, 30], [60, -1]) == pytest.approx([p, compute_upper_bound(30, 100, 0.001)])
    assert compute_bounds([500, 200, 200], [60, -1]) == pytest.approx([p, 1 - p])
    assert compute_bounds([0, 0, 0], [-1, -1]).tolist() == [0, 1]


def test_two_class_selected_class_behind_runner_up_abstains():
    certificate = create_evidence(WIDE_UNIFORM, [300, 600, 100], [300]).certificate(**ALL_OPTIONS)
    assert (certificate.label, certificate.l1, certificate.l2) == (ABSTAIN, 0, 0)


def test_certificate_misclassified_input_abstains():
    probabilities = {noise: [[0.9, 0.05, 0.05]] * 2 for noise in (Gaussian(1), WIDE_UNIFORM)}
    evidence = simulate_votes(MaxRadiusRule(1000, 100, 0.001, 2, true_labels=np.array([0, 1])), probabilities, dim=4)
    certificate = evidence.certificate(**ALL_OPTIONS)
    assert evidence.components[0].stop[1] == StopReason.MISCLASSIFIED
    assert certificate.label.tolist() == [0, ABSTAIN]
    assert certificate.l1[1] == certificate.l2[1] == 0


@pytest.mark.parametrize("component_count", [1, 2])
@pytest.mark.parametrize(
    "create_rule",
    [
        lambda component_count: MaxRadiusRule(2000, 100, 0.2, component_count, early_stop=False),
        lambda component_count: MaxRadiusRule(2000, 100, 0.2, component_count, sample_cost=2),
        lambda component_count: TargetRadiusRule(0.1, "l1", 2000, 100, 0.2, component_count),
    ],
    ids=["fixed", "early", "target radius"],
)
def test_two_class_bounds_joint_failure_rate_is_at_most_alpha(create_rule, component_count):
    trial_count = 3000
    noises = (Gaussian(1), WIDE_UNIFORM)[:component_count]
    probabilities = {noise: np.tile(compute_slab_probabilities(noise, 0.2, 1.0), (trial_count, 1)) for noise in noises}
    evidence = simulate_votes(create_rule(component_count), probabilities)
    failed = np.zeros(trial_count, bool)
    for component in evidence.components:
        p, runner_up_p = component.compute_two_class_bounds(evidence.schedule)
        failed |= (p > probabilities[component.noise][:, 0]) | (runner_up_p < probabilities[component.noise][:, 1])
    certificate = evidence.certificate(two_class=True)
    assert 0 < failed.mean() <= 0.2 + 4 * math.sqrt(0.2 * 0.8 / trial_count)
    assert (certificate.l1[~failed] <= 0.6).all()
    assert np.median(certificate.l1) > max(0.3, np.median(evidence.certificate().l1))


def test_hybrid_certified_without_majority_predicts_that_class_or_abstains():
    gaussian = Gaussian(1)
    boundaries = {Gaussian(1): (-0.2, 0.6), WIDE_UNIFORM: (-0.2, 1.6)}

    def create_probabilities(displacement, trial_count):
        return {
            noise: np.tile(compute_slab_probabilities(noise, *boundaries[noise], displacement), (trial_count, 1))
            for noise in boundaries
        }

    evidence = simulate_votes(MaxRadiusRule(100_000, 1000, 0.001, 2, early_stop=False), create_probabilities(0, 1))
    certificate = evidence.certificate(two_class=True)
    assert (evidence.certificate().label, certificate.label) == (ABSTAIN, 0)
    assert 0.15 < certificate.constant_l1 <= 0.2 < 0.65 < certificate.l1 <= 0.7
    assert compute_slab_probabilities(gaussian, *boundaries[gaussian], certificate.l1.item()).argmax() == 1
    predictions = [
        set(simulate_votes(PredictionRule(10_000, 1e-6), create_probabilities(displacement, 200)).predict_labels())
        for displacement in (0, 0.65, 1)
    ]
    assert predictions == [{0}, {ABSTAIN}, {1}]


def test_box_radius_matches_reference_values():
    caps = compute_max_displacements([[0.0] * 4, [0.5] * 4, [1.0] * 4])
    assert WIDE_UNIFORM.l1_radius(0.9, 0.1) == pytest.approx(1.6)
    assert WIDE_UNIFORM.box_l1_radius(0.9, caps, 0.1) == pytest.approx([1.8, 1.917493, 1.8], abs=1e-6)
    assert Gaussian(1).box_l1_radius(norm.cdf(1.5), caps) == pytest.approx([2.5, 4, 2.5])


@pytest.mark.parametrize("noise", [Gaussian(0.5), Uniform(0.2), Uniform(0.9), Uniform(1.3)], ids=str)
@pytest.mark.parametrize("p", [0.6, 0.9, 0.99])
def test_box_radius_matches_grid_search(noise, p):
    x = np.array([0.45, 0.9, 0.3])
    steps = 40
    displacements = np.stack(np.meshgrid(*[np.linspace(0, 1, steps + 1)] * 3), -1).reshape(-1, 3) - x
    if isinstance(noise, Gaussian):
        perturbed_p = norm.cdf(norm.ppf(p) - np.linalg.norm(displacements, axis=1) / noise.sigma)
    else:
        perturbed_p = p - (1 - compute_overlap(noise, displacements))
    shortest = np.abs(displacements[perturbed_p <= 0.5]).sum(1).min(initial=3)
    assert shortest - 1.01 / steps <= noise.box_l1_radius(p, compute_max_displacements([x])) <= shortest + 1e-12


@parametrize_noise
@pytest.mark.parametrize("dim", [1, 2, 3, 50])
def test_box_radius_is_at_least_l1_radius_and_smallest_for_unit_caps(noise, dim):
    p = np.linspace(0, 0.9999, 200)
    worst_case_radii = noise.box_l1_radius(p, np.ones(dim))
    input_radii = noise.box_l1_radius(p, compute_max_displacements(np.random.default_rng(0).random((200, dim))))
    assert (noise.l1_radius(p) <= worst_case_radii).all()
    assert (worst_case_radii <= input_radii).all()
    assert np.isfinite(input_radii).all()
    assert (np.diff(worst_case_radii) >= 0).all()
    assert not input_radii[p <= 0.5].any()


def test_box_radius_tied_corner_is_not_certified():
    for dim in range(2, 30):
        tie = 1.5 - (1 - 0.5 / 24) ** dim  # λ = 12, and every coordinate of a grey input moves by ½.
        assert Uniform(12 / math.sqrt(3)).box_l1_radius(tie, np.full(dim, 0.5)) <= dim / 2
        assert Gaussian(1).box_l1_radius(norm.cdf(math.sqrt(dim) / 2), np.full(dim + 1, 0.5)) <= dim / 2


def test_exact_l2_radius_matches_reference_values():
    assert WIDE_UNIFORM.exact_l2_radius(0.9, 3072, 0.1) == pytest.approx(0.036863, abs=1e-6)
    assert WIDE_UNIFORM.exact_l2_radius(0.9, 1) == pytest.approx(1.6)
    assert WIDE_UNIFORM.exact_l2_radius(1, 10**15) / WIDE_UNIFORM.l2_radius(1, 10**15) == pytest.approx(2 * math.log(2))
    assert not WIDE_UNIFORM.exact_l2_radius([0, 0.5], 9).any()
    assert Gaussian(1).exact_l2_radius(0.9, 9) == Gaussian(1).l2_radius(0.9)


@pytest.mark.parametrize(("dim", "p"), list(itertools.product([1, 2, 3, 20], [0.51, 0.8, 1])))
def test_exact_l2_radius_is_sound_and_tight_on_the_diagonal(dim, p):
    directions = np.r_[np.ones((1, dim)), np.eye(dim), np.random.default_rng(0).random((2000, dim)) ** 3]
    displacements = (
        WIDE_UNIFORM.exact_l2_radius(p, dim) * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    )
    perturbed_p = p - (1 - compute_overlap(WIDE_UNIFORM, displacements))
    assert [perturbed_p[0], perturbed_p.min()] == pytest.approx([0.5, 0.5], abs=1e-12)


@pytest.fixture
def hybrid():
    return Hybrid(create_half_space(6, [1, 0, 0, 0]), Gaussian(1.5), Uniform(1), progress=False)


INPUTS = np.array([[0.5, 0.5, 0.4, 0.6], [0, 1, 0, 1]], np.float32)


def test_certificate_options_on_stored_votes_match_certify(hybrid):
    default_certificate, strong_certificate = (
        hybrid.certify(INPUTS, 2000, seed=0, **options) for options in ({}, ALL_OPTIONS)
    )
    stored = Evidence.unpack(*default_certificate.evidence.pack())
    recomputed = stored.certificate(**ALL_OPTIONS, inputs=INPUTS)
    for name in ("label", "l1", "l2", "constant_l1", "constant_l2", "evaluations"):
        assert np.array_equal(getattr(recomputed, name), getattr(strong_certificate, name))
    assert (
        stored.certificate(np.array([1]), **ALL_OPTIONS, inputs=INPUTS).constant_l1 == strong_certificate.constant_l1[1]
    )
    worst_case_radii = stored.certificate(**ALL_OPTIONS).constant_l1
    assert default_certificate.constant_l1[0] < worst_case_radii[0] < strong_certificate.constant_l1[0]
    assert worst_case_radii[1] == strong_certificate.constant_l1[1]
    assert "[0, 1]" in strong_certificate.guarantee
    assert "or abstains" in strong_certificate.guarantee
    assert "[0, 1]" not in default_certificate.guarantee
    assert strong_certificate.alpha == default_certificate.alpha


def test_complete_and_alone_preserve_options(hybrid):
    certificate = hybrid.certify(INPUTS, 20_000, seed=0, **ALL_OPTIONS)
    assert (certificate.evidence.components[1].stop == StopReason.DOMINATED).any()
    alone = hybrid.complete(INPUTS, certificate).alone("uniform")
    rule = MaxRadiusRule(20_000, 100, 0.001, component_count=2)
    rule.alpha_weights = rule.alpha_weights[1:]  # The uniform component's schedule, for that noise alone.
    evidence = Smoothed(hybrid.model, Uniform(1)).sample(INPUTS, rule, seed=0)
    single = evidence.certificate(inputs=INPUTS, **ALL_OPTIONS)
    assert np.array_equal([alone.l1, alone.l2], [single.l1, single.l2])
    assert alone.guarantee == single.guarantee
    assert (alone.l2 > 1.2 * alone.evidence.certificate().l2).all()


def test_certify_invalid_options_raise_before_sampling(hybrid, monkeypatch):
    evidence = hybrid.certify(INPUTS, 100, seed=0).evidence
    assert len(hybrid.certify(torch.empty(0, 4), **ALL_OPTIONS)) == 0
    monkeypatch.setattr(hybrid, "sample", None)
    for outside in (INPUTS + 1e-6, INPUTS - 1e-6):
        with pytest.raises(PaperlibError, match=r"inputs in \[0, 1\]"):
            hybrid.certify(outside, box=True)
    for name in ALL_OPTIONS:
        with pytest.raises(PaperlibError, match=f"{name} must be True or False"):
            hybrid.certify(INPUTS, **{name: "false"})
    for inputs, message in [
        (INPUTS[:1], "these votes"),
        (INPUTS[:, :3], "these votes"),
        (INPUTS * np.nan, "needs inputs in"),
    ]:
        with pytest.raises(PaperlibError, match=message):
            evidence.certificate(box=True, inputs=inputs)
