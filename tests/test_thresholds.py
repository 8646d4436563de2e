"""The trade-off for all τ at once, and learning τ and σ from it."""

import numpy as np
import pytest

from paperlib import AbstainingNeighbors, PaperlibError
from paperlib.abstention.measuring import Neighborhood, iterate_subspaces
from paperlib.abstention.online import ThresholdLearner, learn
from paperlib.abstention.tradeoff import Tradeoff

TWO_POINTS = Tradeoff.from_arrays([1, 3] * 400, [2, 4] * 400)


def draw_clusters(seed, count=90):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    return rng.normal(size=(count, 4)) + 2 * np.eye(4)[labels], labels


@pytest.mark.parametrize(("sigma", "n3"), [(0, 1), (1.2, 2), (99, 1)])
def test_measure_matches_estimator_rates_at_every_tau(sigma, n3):
    train = draw_clusters(0)
    (queries, true_labels) = draw_clusters(1)
    tradeoff = Neighborhood(*train).measure(queries, true_labels, sigma, n3, 5)
    knn = AbstainingNeighbors(0, sigma).fit(*train)
    [(_, directions)] = iterate_subspaces(90, 4, n3, 5)
    points = knn.attack(queries, true_labels, directions).point
    for tau in (0, 0.5, 1, 1.7, 50):
        natural, attacked = (knn.set_params(tau=tau).predict(x) for x in (queries, points))
        expected = [np.mean((labels != true_labels) & (labels != -1)) for labels in (natural, attacked)]
        expected.append(np.mean(natural == -1))
        assert [tradeoff.natural_error(tau), tradeoff.robust_error(tau), tradeoff.abstention(tau)] == pytest.approx(
            expected
        )
        assert [rate.value for rate in vars(tradeoff.at(tau)).values()] == pytest.approx(expected)


def test_best_tau_with_strict_thresholds_minimizes_loss():
    assert TWO_POINTS.loss([0, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5], 1).tolist() == [1, 1, 0.5, 0.5, 1, 1, 0.5, 0.5, 1]
    assert [TWO_POINTS.best_tau(cost) for cost in (0.5, 2)] == [1.5, 3.5]
    assert Tradeoff.from_arrays([1], [0.5]).best_tau(0.9) == 0
    assert Tradeoff.from_arrays([1], [np.inf]).loss(Tradeoff.from_arrays([1], [np.inf]).best_tau(1), 1) == 0


def test_tau_for_abstention_meets_budget_on_new_points():
    draws = np.random.default_rng(0).random((2000, 19))
    taus = [Tradeoff.from_arrays(row, row).tau_for_abstention(0.1) for row in draws]
    assert 1 - np.mean(taus) == pytest.approx(0.1, abs=0.006)
    with pytest.raises(PaperlibError, match="at least 99 validation points"):
        Tradeoff.from_arrays(draws[0], draws[0]).tau_for_abstention(0.01)


def test_learner_draw_weights_pieces_by_length():
    learner = ThresholdLearner(4, 10, eta=np.log(3), seed=0)
    learner.update(Tradeoff.from_arrays([0], [1]))
    taus = np.array([learner.draw()[0] for _ in range(4000)])
    assert np.histogram(taus, [0, 0.5, 1, 2.5, 4])[0] / 4000 == pytest.approx([0.25] * 4, abs=0.03)
    assert learner.update(Tradeoff.from_arrays([0], [1])) == pytest.approx(0.5)


def test_learn_regret_matches_known_value():
    history = learn(TWO_POINTS, 2, 5, width=1, seed=0)
    assert (history.regret, history.learner.bound) == pytest.approx((10.365, 35.88), abs=0.005)
    assert abs(history.losses.sum() - history.expected.sum()) < 8
    assert learn(TWO_POINTS, 2, 5, eta=0).regret == pytest.approx(120)
    assert np.mean([TWO_POINTS.loss(history.pick(seed)[0], 1) for seed in range(200)]) < 0.57


def test_learner_total_equals_sum_of_batch_losses():
    rng = np.random.default_rng(0)
    points = Tradeoff.from_arrays(*rng.integers(0, 30, (2, 120)) / 10)
    history = learn(points, 8, 2.5, 0.7, seed=0)
    [(edges, totals)] = history.learner.list_total_losses()
    assert totals == pytest.approx(15 * points.loss((edges[1:] + edges[:-1]) / 2, 0.7))
    assert history.losses == pytest.approx([points[8 * t :][:8].loss(tau, 0.7) for t, tau in enumerate(history.taus)])


def test_learner_with_strips_weights_by_area_and_finds_best_strip():
    learner = ThresholdLearner(5, 10, sigma_edges=[0, 1, 4])
    no_loss = Tradeoff.from_arrays([0], [9])
    unit_loss = Tradeoff.from_arrays([0], [0])
    assert learner.update([no_loss, unit_loss]) == pytest.approx(0.75)
    robust_points = Tradeoff.from_arrays([1, 3] * 400, [9, 9] * 400)
    history = learn([TWO_POINTS, robust_points, TWO_POINTS], 2, 5, sigma_edges=[0, 1, 1.5, 4], seed=0)
    assert ((history.sigmas[-100:] > 1) & (history.sigmas[-100:] <= 1.5) & (history.taus[-100:] > 3)).all()
    assert 0 == history.best_total < history.regret < history.learner.bound
    assert not history.losses[-100:].any()


def test_sigma_edges_mark_changes_of_kept_points():
    neighborhood = Neighborhood(*draw_clusters(0, 30))
    edges = neighborhood.sigma_edges(0.5, 2)
    upper_counts, lower_counts = (
        [neighborhood.get_kept_mask(s).sum() for s in sigmas] for sigmas in (edges[1:], edges[:-1] + 1e-9)
    )
    assert upper_counts == lower_counts
    assert len(set(upper_counts)) == len(upper_counts) > 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Tradeoff.from_arrays([1, np.nan], [1, 1]), "NaN"),
        (lambda: Tradeoff.from_arrays([1], [1, 1]), "distance and critical must both have shape"),
        (lambda: TWO_POINTS.abstention(np.nan), "tau must not"),
        (lambda: TWO_POINTS.best_tau(0), "cost must be positive"),
        (lambda: ThresholdLearner(5, 10).update(TWO_POINTS[:0]), "at least one point"),
        (lambda: learn(TWO_POINTS, 2, np.inf), "tau_max"),
        (lambda: learn(TWO_POINTS, 2, 5, sigma_edges=[0, 1, 2]), "each of 2 strips"),
        (lambda: learn(TWO_POINTS, 2, 5, sigma_edges=[1, 1]), "increasing"),
        (lambda: Neighborhood([[0], [1]], [0.5, 1]), "integers"),
        (lambda: Neighborhood([[0], [1]], [0, 1]).measure([[0]], [0], n3=2), "n3 must be at most 1"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(PaperlibError, match=message):
        call()
