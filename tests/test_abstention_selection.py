"""Choosing τ by cross-validation, and the scorer for robust error plus the cost of abstention."""

import math
import pickle

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GridSearchCV, LeaveOneOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

from paperlib import AbstainingNeighbors, PaperlibError
from paperlib.abstention.selection import AbstainingNeighborsCV, RobustLossScorer

# Leave-one-out distances: 1, 1, 2, 3 and 4 in class a, and 5, 5, 6 and 7 in class b.
LINE_POINTS = np.array([0, 1, 3, 6, 10, 100, 105, 111, 118], float)[:, None]
LINE_LABELS = np.array(list("aaaaabbbb"))


def draw_segments(count, seed=0):
    """Draw two unit segments of one line in the plane, 10 apart. A random line passes within τ with chance O(τ)."""
    labels = np.arange(count) % 2
    positions = np.random.default_rng(seed).random(count) + 11 * labels
    return np.column_stack([positions, np.zeros(count)]), labels


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_cv_estimator_passes_sklearn_checks():
    assert sum(result["status"] == "passed" for result in check_estimator(AbstainingNeighborsCV(cost=2, cv=2))) > 40


@pytest.mark.parametrize(("budget", "quantile"), [(0.1, 7), (0.2, 6), (0.5, 4)])
def test_budget_selects_quantile_of_held_out_distances(budget, quantile):
    estimator = AbstainingNeighborsCV(budget=budget, cv=LeaveOneOut()).fit(LINE_POINTS, LINE_LABELS)
    assert estimator.tradeoff_.distance.tolist() == [1, 1, 2, 3, 4, 5, 5, 6, 7]
    assert estimator.tau_ == np.nextafter(quantile, np.inf)
    assert estimator.predict([[-quantile], [-quantile - 0.01], [118]]).tolist() == ["a", "abstain", "b"]


@pytest.mark.parametrize(("cost", "expected_tau"), [(0.5, 0), (2, 7.35)])
def test_cost_on_a_line_selects_known_threshold(cost, expected_tau):
    """In one dimension the attack succeeds at every τ > 0, so the loss is `cost` at 0 and at least 1 elsewhere."""
    estimator = AbstainingNeighborsCV(cost=cost, cv=LeaveOneOut()).fit(LINE_POINTS, LINE_LABELS)
    assert estimator.tau_ == pytest.approx(expected_tau)


def test_cost_on_segments_is_nearly_optimal_on_new_points():
    estimator = AbstainingNeighborsCV().fit(*draw_segments(200))
    tradeoff = estimator.measure(*draw_segments(400, seed=1), seed=1)
    assert tradeoff.loss(estimator.tau_, 1) < tradeoff.loss(tradeoff.best_tau(1), 1) + 0.03 < 0.1
    assert AbstainingNeighborsCV().fit(*draw_segments(200)).tau_ == estimator.tau_


def test_budget_on_new_points_is_met_conservatively():
    """On a segment, the chance of no neighbor within τ is about exp(−2mτ), so 5 folds turn b into b^(5/4)."""
    queries, _ = draw_segments(1000, seed=99)
    rates = []
    for seed in range(8):
        estimator = AbstainingNeighborsCV(budget=0.3, seed=seed).fit(*draw_segments(150, seed))
        rates.append(np.mean(estimator.predict(queries) == -1))
    assert np.mean(rates) == pytest.approx(0.3**1.25, abs=0.04)


def test_outlier_removal_in_a_fold_ignores_held_out_points():
    points = [[0], [1], [10], [20]]
    estimator = AbstainingNeighborsCV(cost=2, sigma=2, cv=[([0, 2, 3], [1])]).fit(points, [0, 1, 1, 0])
    assert (estimator.tradeoff_.distance.item(), estimator.tradeoff_.wrong.item()) == (1, True)
    assert estimator.kept_.tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": 1, "budget": 0.5}, "not both"),
        ({"cost": 0}, "cost must be positive"),
        ({"budget": 1}, "budget must"),
        ({"budget": 0.01}, "at least 99"),
        ({"n3": 2}, "n3 must be at most 1"),
        ({"sigma": 1000}, "deletes every training point"),
        ({"cv": 1}, "cv must"),
        ({"cv": 10}, "n_samples=9"),
        ({"cv": []}, "at least one fold"),
        ({"cv": [([0, 1, 8], [-1])]}, "1 in common"),
        ({"cv": [([0, 1], [9])]}, "indices of the 9 points"),
    ],
)
def test_cv_fit_with_invalid_options_raises_and_resets_estimator(options, message):
    estimator = AbstainingNeighborsCV().fit(LINE_POINTS, LINE_LABELS)
    with pytest.raises(PaperlibError, match=message):
        estimator.set_params(**options).fit(LINE_POINTS, LINE_LABELS)
    with pytest.raises(ValueError, match="not fitted"):
        estimator.predict(LINE_POINTS)


@pytest.mark.parametrize(("tau", "expected_score"), [(0, -0.4), (2, -1.2), (math.inf, -1)])
def test_scorer_on_a_line_matches_known_loss(tau, expected_score):
    estimator = AbstainingNeighbors(tau).fit(LINE_POINTS, LINE_LABELS)
    scorer = pickle.loads(pickle.dumps(RobustLossScorer(cost=0.4)))
    assert scorer(estimator, [[-1], [-3]], ["a", "unseen"]) == pytest.approx(expected_score)


def test_scorer_in_the_plane_matches_hit_probability():
    """A random line through the query passes within τ of a point at distance D with probability 2·asin(τ/D)/π."""
    pipeline = make_pipeline(FunctionTransformer(lambda points: np.divide(points, 10)), AbstainingNeighbors(2))
    pipeline.fit([[0, 0], [100, 0]], [0, 1])
    score = RobustLossScorer()(pipeline, np.zeros((1000, 2)), np.zeros(1000, int))
    assert -score == pytest.approx(2 * math.asin(0.2) / math.pi, abs=0.03)


def test_grid_search_with_scorer_selects_finite_threshold():
    grid = {"tau": [math.inf, 5, 0.2, 1e-4]}
    assert GridSearchCV(AbstainingNeighbors(), grid, cv=2).fit(*draw_segments(100)).best_params_ == {"tau": math.inf}
    grid_search = GridSearchCV(AbstainingNeighbors(), grid, scoring=RobustLossScorer(), cv=2)
    assert grid_search.fit(*draw_segments(100)).best_params_ == {"tau": 0.2}


def test_scorer_with_invalid_input_raises():
    with pytest.raises(PaperlibError, match="cost must be positive"):
        RobustLossScorer(cost=-1)
    with pytest.raises(PaperlibError, match="got DummyClassifier"):
        RobustLossScorer()(DummyClassifier(), LINE_POINTS, LINE_LABELS)
