"""Coverage and cost of every stopping mode, and resuming from every step."""

import copy
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import ndtr
from scipy.stats import beta, binom, multinomial

from paperbook.simulation import create_half_space, simulate_votes
from paperlib import Gaussian, Hybrid, PaperlibError, Uniform
from paperlib.data.source import DataSource
from paperlib.jobs.certification_config import CertificationConfig
from paperlib.smoothing.evidence import Evidence
from paperlib.smoothing.schedule import Schedule
from paperlib.smoothing.stopping import MaxRadiusRule, PredictionRule, TargetRadiusRule
from paperlib.smoothing.votes import StopReason, VoteCounts
from paperlib.training.config import get_profile
from paperlib.utils.stats import approximate_beta_quantile, approximate_lower_bound, compute_lower_bound

GAUSSIAN = Gaussian(0.5)
UNIFORM = Uniform(0.6)


def create_binary_probabilities(p):
    return np.c_[p, 1 - np.asarray(p)]


@pytest.mark.parametrize("seed", range(20))
def test_schedule_levels_sum_to_alpha_and_sample_sizes_end_at_n(seed):
    rng = np.random.default_rng(seed)
    n = int(10 ** rng.uniform(0, 9))
    alpha = 10 ** rng.uniform(-9, -0.1)
    component_count = int(rng.integers(1, 3))
    for rule, expected_total in [
        (MaxRadiusRule(n, 100, alpha, component_count), alpha / component_count),
        (TargetRadiusRule(1, "l2", n, 100, alpha, component_count), alpha / component_count),
        (PredictionRule(n, alpha), alpha),
    ]:
        assert rule.schedule.alpha == pytest.approx(expected_total, rel=1e-12)
        assert rule.schedule.sample_sizes[-1] == n
        assert np.all(np.diff([0, *rule.schedule.sample_sizes]) > 0)


@pytest.mark.parametrize("n", [354, 1000, 100_000, 10**9])
@pytest.mark.parametrize("sample_cost", [0, 0.16, 3, 1e9])
def test_max_radius_rule_gives_each_candidate_one_primary_analysis(n, sample_cost):
    schedule = MaxRadiusRule(n, 100, 0.001, sample_cost=sample_cost).schedule
    assert len(schedule.thresholds) == len(schedule.sample_sizes)
    assert np.all(np.diff([0, *schedule.thresholds]) >= 0)
    assert schedule.thresholds[-1] == 1


def test_max_radius_rule_negative_sample_cost_raises():
    with pytest.raises(PaperlibError, match="sample_cost"):
        MaxRadiusRule(1000, 100, 0.001, sample_cost=-1)


@pytest.mark.parametrize(
    ("options", "expected_alphas"),
    [({}, [0.085, 0.015]), ({"early_stop": False}, [0.05, 0.05]), ({"joint_stopping": False}, [0.05, 0.05])],
)
def test_hybrid_component_alphas_sum_to_alpha(options, expected_alphas):
    probabilities = {GAUSSIAN: [[0.7, 0.3]], UNIFORM: [[0.7, 0.3]]}
    certificate = simulate_votes(MaxRadiusRule(1000, 100, 0.1, 2, **options), probabilities, 100).certificate()
    assert certificate.alpha == 0.1
    assert [certificate.alone(kind).alpha for kind in ("gaussian", "uniform")] == expected_alphas


@pytest.mark.parametrize("thresholds", [(0, 0.6, 0.8, 1), (0.55, 0.55, 0.7, 1), (0, 0, 0, 1), (1, 1, 1, 1)])
def test_running_bounds_exact_failure_probability_is_at_most_alpha(thresholds):
    """Enumerate every sequence of counts, and stop at the largest bound, which is the worst stopping rule."""
    schedule = Schedule(1, (9, 18, 27, 36), (0.002,) * 4, 0.092, thresholds)
    increments = np.array(list(itertools.product(range(10), repeat=4)))
    bounds = schedule.compute_running_bounds(increments.cumsum(axis=1)).max(axis=1)
    # The failure probability increases with p between the bound's values, so its maxima lie just below them.
    failure_probabilities = [
        binom.pmf(np.arange(10), 9, p)[increments[bounds > p]].prod(axis=1).sum()
        for p in np.unique(bounds[bounds > 0]) - 1e-9
    ]
    assert 0.09 < max(failure_probabilities) <= 0.1


def test_two_class_bounds_exact_failure_probability_is_at_most_alpha():
    schedule = Schedule(1, (7, 14, 21), (0.004,) * 3, 0.188, (0.55, 0.75, 1))
    outcomes = np.array([(first, second, 7 - first - second) for first in range(8) for second in range(8 - first)])
    paths = np.array(list(itertools.product(range(len(outcomes)), repeat=3)))
    counts = outcomes[paths].cumsum(axis=1)
    votes = VoteCounts.create_empty(GAUSSIAN, len(paths), 3, 3, alpha_weight=0.5)  # Class 0 is selected.
    bounds = []
    for analysis_index in range(3):
        votes.counts = counts[:, analysis_index]
        votes.top_class_counts[:, analysis_index] = votes.counts[:, 0]
        bounds.append(votes.compute_two_class_bounds(schedule))
    lower_bounds = np.max(bounds, axis=0)[0]
    upper_bounds = np.min(bounds, axis=0)[1]
    failure_probabilities = []
    # The worst cases lie just outside the bounds' values.
    for p, runner_up_p in itertools.product(np.unique(lower_bounds) - 1e-9, np.unique(upper_bounds) + 1e-9):
        if p < 0 or p + runner_up_p > 1:
            continue
        outcome_probabilities = multinomial.pmf(outcomes, 7, [p, runner_up_p, 1 - p - runner_up_p])
        has_failed = (lower_bounds > p) | (upper_bounds < runner_up_p)
        failure_probabilities.append(outcome_probabilities[paths[has_failed]].prod(axis=1).sum())
    assert 0.05 < max(failure_probabilities) <= 0.1


@pytest.mark.parametrize("p", [0.5, 0.6, 0.9, 0.99, 0.999, 0.9999])
def test_default_schedule_bound_exceeds_p_only_if_a_declared_test_rejects_p(p):
    schedule = MaxRadiusRule(100_000, 100, 0.001).schedule
    rng = np.random.default_rng(0)
    increments = np.diff(schedule.sample_sizes, prepend=0)
    # Most of these rates exceed p, so that bounds fall on both sides of it.
    rates = 1 - (1 - p) * rng.uniform(0, 1.1, (300, 1)) ** (2 * p - 0.9)
    counts = rng.binomial(increments, rates).cumsum(axis=1)
    p_values = binom.sf(counts - 1, schedule.sample_sizes, p)
    is_rejected = p_values < schedule.alpha_levels
    primary_index = np.searchsorted(schedule.thresholds, p, side="right")
    is_rejected[:, primary_index] |= p_values[:, primary_index] < schedule.primary_level
    exceeds_p = schedule.compute_running_bounds(counts) > p
    assert 0 < exceeds_p[:, -1].mean() < 1
    assert np.logical_or.accumulate(is_rejected, axis=1)[exceeds_p].all()


def test_approximate_lower_bound_is_close_to_exact_bound():
    counts = 50_000 - np.array([0, 1, 2, 10, 100, 1000, 25_000, 49_000, 50_000, 50_001])
    exact = compute_lower_bound(counts, 50_000, 0.001)
    np.testing.assert_allclose(1 - approximate_lower_bound(counts, 50_000, 0.001), 1 - exact, rtol=0.03)


@pytest.mark.parametrize("count", [0, 1, 200, 399, 400])
def test_approximate_beta_quantile_is_accurate_in_both_tails(count):
    z_scores = np.linspace(-2.2, 2.2, 5)
    parameters = (count + 0.5, 400.5 - count)
    expected = beta.ppf(ndtr(z_scores), *parameters)
    np.testing.assert_allclose(approximate_beta_quantile(*parameters, z_scores), expected, atol=2e-4)


@pytest.mark.parametrize("noises", [[GAUSSIAN], [UNIFORM], [GAUSSIAN, UNIFORM]], ids=str)
@pytest.mark.parametrize(
    "create_rule",
    [
        lambda component_count: MaxRadiusRule(20_000, 100, 0.1, component_count, early_stop=False),
        lambda component_count: MaxRadiusRule(20_000, 100, 0.1, component_count),
        lambda component_count: MaxRadiusRule(20_000, 100, 0.1, component_count, sample_cost=3),
        lambda component_count: TargetRadiusRule(0.3, "l1", 20_000, 100, 0.1, component_count),
    ],
    ids=["fixed", "default", "high sample cost", "target radius"],
)
@pytest.mark.parametrize("margin", [0, 0.3])
def test_stopping_rule_radius_exceeds_margin_at_most_alpha_of_the_time(noises, create_rule, margin):
    probabilities = {noise: create_binary_probabilities([noise.cdf(margin)] * 4000) for noise in noises}
    evidence = simulate_votes(create_rule(len(noises)), probabilities)
    rate = np.mean(evidence.certificate().l1 > margin)
    two_class_rate = np.mean(evidence.certificate(two_class=True).l1 > margin)
    assert rate > 0.002
    assert max(rate, two_class_rate) <= 0.1 + 3 * np.sqrt(0.09 / 4000)


def test_prediction_rule_tie_error_rate_is_at_most_alpha():
    rate = np.mean(
        simulate_votes(PredictionRule(5000, 0.1), {GAUSSIAN: [[0.45, 0.45, 0.1]] * 4000}).predict_labels() != -1
    )
    assert 0.01 < rate <= 0.1


@pytest.mark.parametrize(
    ("gaussian", "uniform", "label", "predicted"),
    [(0.9, 0.8, 0, 0), (0.9, 0.5, 0, -1), (0.5, 0.1, 1, -1), (0.9, 0.1, -1, -1), (0.5, 0.5, -1, -1)],
)
def test_hybrid_rule_combines_component_labels_and_radii(gaussian, uniform, label, predicted):
    probabilities = {GAUSSIAN: create_binary_probabilities([gaussian]), UNIFORM: create_binary_probabilities([uniform])}
    certificate = simulate_votes(
        MaxRadiusRule(10_000, 100, 0.001, 2, early_stop=False), probabilities, dim=100
    ).certificate()
    alone = [certificate.alone(kind) for kind in ("gaussian", "uniform")]
    assert certificate.label.item() == label
    assert certificate.l1 == (label != -1) * max(component.l1 for component in alone)
    assert certificate.l2 == (label != -1) * max(component.l2 for component in alone)
    assert certificate.constant_l1 == (predicted != -1) * min(component.l1 for component in alone)
    assert simulate_votes(PredictionRule(10_000, 0.001), probabilities).predict_labels().item() == predicted


@pytest.mark.parametrize("n", [1000, 10_000, 100_000])
@pytest.mark.parametrize(("mean_z_score", "min_radius_fraction"), [(0.8, 0.95), (1.5, 0.97), (2.5, 0.98)])
def test_early_stopping_weak_and_strong_models_retain_radius(mean_z_score, min_radius_fraction, n):
    z = np.random.default_rng(0).normal(mean_z_score, mean_z_score / 1.5, 1000)
    probabilities = {
        GAUSSIAN: create_binary_probabilities(ndtr(z)),
        UNIFORM: create_binary_probabilities(ndtr(0.9 * z)),
    }
    fixed, early = (
        simulate_votes(MaxRadiusRule(n, 100, 0.001, 2, early_stop), probabilities, 3072).certificate()
        for early_stop in (False, True)
    )
    assert early.l1.mean() >= min_radius_fraction * fixed.l1.mean()
    assert early.l2.mean() >= min_radius_fraction * fixed.l2.mean()
    assert np.mean(early.label == -1) <= np.mean(fixed.label == -1) + 0.015
    assert early.evaluations.sum() < fixed.evaluations.sum() / (4 if n == 100_000 else 1)


def test_max_radius_rule_records_each_stop_reason():
    probabilities = {
        GAUSSIAN: [[0.35, 0.35, 0.3], [0.8, 0.2, 0], [1, 0, 0]],
        UNIFORM: [[0.35, 0.35, 0.3], [0.8, 0.2, 0], [0.99, 0.01, 0]],
    }
    gaussian, uniform = simulate_votes(MaxRadiusRule(100_000, 100, 0.001, 2), probabilities, 3072).components
    assert gaussian.stop[0] == uniform.stop[0] == StopReason.FUTILE
    assert gaussian.counts[0].sum() < 500
    assert uniform.stop[1:].tolist() == [StopReason.CONVERGED, StopReason.DOMINATED]
    assert gaussian.stop[2] == StopReason.MAX_SAMPLES


@pytest.mark.parametrize("n", [1000, 100_000, 10**7])
@pytest.mark.parametrize("alpha", [1e-5, 0.001, 0.05])
@pytest.mark.parametrize("noises", [[GAUSSIAN], [GAUSSIAN, UNIFORM]], ids=str)
def test_max_radius_rule_unanimous_vote_uses_all_samples(noises, alpha, n):
    evidence = simulate_votes(MaxRadiusRule(n, 100, alpha, len(noises)), dict.fromkeys(noises, ((1, 0),)))
    assert evidence.components[0].counts.sum() == n


def test_evidence_with_primary_tests_keeps_radii_when_stored_or_sharded():
    probabilities = dict.fromkeys([GAUSSIAN, UNIFORM], create_binary_probabilities(np.linspace(0.5, 1, 20)))
    evidence = simulate_votes(MaxRadiusRule(100_000, 100, 0.001, 2), probabilities, 3072)
    settings, arrays = evidence.pack()
    assert "levels" not in settings["schedule"]  # Released versions require this key, so they refuse the votes.
    stored = Evidence.unpack(json.loads(json.dumps(settings)), arrays)
    merged = Evidence.concatenate([stored.select_rows(rows, "") for rows in (slice(5), slice(5, 20))], "")
    for name in ("l1", "l2", "constant_l1"):
        np.testing.assert_array_equal(merged.certificate().get_radii(name), evidence.certificate().get_radii(name))
    merged.clear()
    assert [component.alpha_weight for component in merged.components] == [1.7, 0.3]


def test_build_config_has_stopping_version_only_with_primary_tests():
    default = CertificationConfig(get_profile("laptop"), (GAUSSIAN, UNIFORM))
    variants = [replace(default, **change) for change in ({"early_stop": False}, {"radii": (1,)}, {"stage": "predict"})]
    source = DataSource("images.npz", "0123456789abcdef")
    versions = [config.build_config("weights", source).get("stopping") for config in (default, *variants)]
    assert versions == [2, None, None, None]


@pytest.mark.parametrize("rule", [MaxRadiusRule(8000, 100, 0.001, 2), PredictionRule(500, 0.001)], ids=lambda r: r.name)
def test_sample_resumed_from_any_snapshot_gives_identical_votes(rule):
    hybrid = Hybrid(create_half_space(0), GAUSSIAN, UNIFORM)
    x = torch.linspace(-2, 2, 110)[:, None] * torch.tensor([1.0, 0])
    snapshots = []
    _, expected = hybrid.sample(
        x, rule, seed=0, on_step=lambda evidence: snapshots.append(copy.deepcopy(evidence))
    ).pack()
    assert len(snapshots) > 10
    for snapshot in snapshots:
        settings, arrays = snapshot.pack()
        _, resumed = hybrid.sample(x, rule, resume=Evidence.unpack(json.loads(json.dumps(settings)), arrays)).pack()
        np.testing.assert_equal(resumed, expected)
