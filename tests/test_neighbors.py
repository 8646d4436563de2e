"""Algorithm 1 against a brute-force float64 loop, and as a scikit-learn estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from paperlib import AbstainingNeighbors, PaperlibError
from paperlib.abstention import (
    filter_planning,
    low_precision_filter,
    point_matrix,
    projection_filter,
    quantized_filter,
    search,
)


def plan_random_projection(points, queries, excluded_classes):
    """Project on random axes. They drop a third of the dimensions, or none, where only rounding separates a tie."""
    n2 = points.shape[1]
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(n2, n2)))[0][:, : n2 - n2 // 3]
    return projection_filter.ProjectionFilter(points, points[0], axes) if np.abs(points).max() < 1e15 else None


def plan_quantization(points, queries, excluded_classes):
    return quantized_filter.QuantizedFilter(points, points[0]) if np.abs(points).max() < 1e15 else None


needs_int8 = pytest.mark.skipif(not quantized_filter.has_exact_int8_product(), reason="no int8 kernel")
SEARCH_PATHS = [None, "fp32 fp64", "bf16 fp32 fp64", "fp64", "projection fp32", "projection bf16", "plan fp64"]


@pytest.fixture(params=[*SEARCH_PATHS, pytest.param("quantized fp32", marks=needs_int8)])
def search_path(request, monkeypatch):
    """Search with no filter, and with each chain of filters on tiles small enough that there are several."""
    if request.param:
        monkeypatch.setattr(search, "MIN_FILTERED_OPERATIONS", 0)
        chain = [name for name in request.param.split() if name[-1].isdigit()]
        for module in (low_precision_filter, projection_filter, filter_planning):
            monkeypatch.setattr(module, "list_precisions", lambda device=None: chain)
        if request.param.startswith(("projection", "quantized", "plan")):
            monkeypatch.setattr(search, "MIN_PLANNED_OPERATIONS", 0)
        if "projection" in request.param:
            monkeypatch.setattr(filter_planning, "plan_filter", plan_random_projection)
        if "quantized" in request.param:
            monkeypatch.setattr(filter_planning, "plan_filter", plan_quantization)
        if "plan" in request.param:
            monkeypatch.setattr(filter_planning, "_CANDIDATE_COST", 0)
        for name, value in {"TILE_SIZE": 32, "GROUP_SIZE": 8, "_MAX_CANDIDATES": 12, "_MIN_TILE_QUERIES": 8}.items():
            for module in (low_precision_filter, point_matrix, quantized_filter):
                if hasattr(module, name):
                    monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(search, "_QUERY_BATCH_SIZE", 17)


def draw_ill_conditioned_problem(seed):
    """Draw points, labels and queries with ties, duplicates, far clusters, offsets and extreme scales."""
    rng = np.random.default_rng(seed)
    m = rng.integers(1, 120)
    n2 = rng.choice([1, 2, 3, 40])
    vectors = rng.integers(-2, 3, (m + 40, n2)) if seed % 2 else rng.normal(size=(m + 40, n2))
    vectors = vectors + rng.choice([0, 1e3, 1e7]) * rng.integers(2, size=(m + 40, 1)) + rng.choice([0, 5e5])
    vectors[rng.integers(m + 40, size=15)] = vectors[rng.integers(m, size=15)]
    vectors[-1] *= rng.choice([1, 1e25])
    vectors = vectors.astype(np.float32) if seed % 3 else vectors * rng.choice([1e-40, 1, 1e40])
    return vectors[:m], rng.integers(3, size=m), vectors[m:]


def compute_distances(queries, points):
    return np.sqrt(np.square(queries[:, None].astype(float) - points.astype(float)).sum(2))


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("seed", range(24))
def test_estimator_equals_brute_force(seed, search_path):
    points, labels, queries = draw_ill_conditioned_problem(seed)
    separation = np.where(labels[:, None] != labels, compute_distances(points, points), np.inf).min(1)
    for sigma in (0, min(np.sort(separation)[len(separation) // 2], 1e99)):
        kept = separation >= sigma
        distance_matrix = np.where(kept, compute_distances(queries, points), np.inf)
        tau = np.sort(distance_matrix.min(1))[20]
        knn = AbstainingNeighbors(tau, sigma).fit(points, labels)
        assert np.array_equal(knn.kept_, kept)
        distance, index = knn.nearest(queries)
        assert np.array_equal(distance, distance_matrix.min(1))
        assert np.array_equal(index, distance_matrix.argmin(1))
        assert np.array_equal(
            knn.predict(queries), np.where(distance_matrix.min(1) < tau, labels[distance_matrix.argmin(1)], -1)
        )


def test_nearest_far_from_origin_is_exact(search_path):
    points = (500_000 + 100 * np.arange(40, dtype=np.float32))[:, None].repeat(3, 1)
    knn = AbstainingNeighbors(1).fit(points, np.arange(40) % 2)
    assert knn.nearest(points)[0].tolist() == [0] * 40
    assert knn.nearest(points + 1)[0].tolist() == [knn.nearest([x + 1])[0].item() for x in points] == [3**0.5] * 40


def test_predict_at_exactly_tau_abstains(search_path):
    assert [AbstainingNeighbors(tau).fit([[0, 0]], [7]).predict([[3, 4]]).item() for tau in (5, 5.01, 0)] == [-1, 7, -1]


def test_outlier_removal_is_simultaneous_and_may_remove_all(search_path):
    points = [[0], [1], [5]]
    labels = ["a", "b", "b"]
    assert AbstainingNeighbors(sigma=1.5).fit(points, labels).kept_.tolist() == [False, False, True]
    assert AbstainingNeighbors(sigma=1).fit(points, labels).kept_.all()
    empty = AbstainingNeighbors(sigma=9).fit(points, labels)
    assert empty.predict([[0]]).tolist() == ["abstain"]
    assert [values.item() for values in empty.nearest([[0]])] == [np.inf, -1]
    assert empty.critical_tau([[0]], ["a"], [[[1]]]).item() == np.inf


def test_filter_under_autocast_is_exact_and_restores_settings():
    rng = np.random.default_rng(0)
    points, queries = (1 + 1e-3 * rng.normal(size=(count, 64)).astype(np.float32) for count in (5000, 60))
    points[::2] *= -1
    initial_precision = torch.backends.mkldnn.matmul.fp32_precision
    with torch.autocast("cpu"):
        knn = AbstainingNeighbors().fit(points, np.arange(5000) % 3)
        index = knn.nearest(queries)[1]
    assert index.tolist() == [np.square(points - q.astype(float)).sum(1).argmin() for q in queries]
    assert torch.backends.mkldnn.matmul.fp32_precision == initial_precision
    assert np.array_equal(pickle.loads(pickle.dumps(knn)).nearest(queries)[1], index)


def test_projection_filter_with_rounding_error_keeps_nearest():
    """Far out along a dropped axis, a projection errs by more than the gap between neighbors."""
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(40, 40)))[0]
    points = (1e4 * axes[:, -1] + 0.002 * rng.normal(size=(100, 40))).astype(np.float32)
    queries = points.copy()
    queries[:, 0] = np.nextafter(points[:, 0], np.float32(np.inf))
    point_filter = projection_filter.ProjectionFilter(points, np.zeros(40), axes[:, :30])
    query_indices, point_indices, overflowed = point_filter.find_candidates(queries, None)
    assert not overflowed.any()
    assert set(query_indices[query_indices == point_indices].tolist()) == set(range(100))


@needs_int8
@pytest.mark.parametrize("rounds_queries", [False, True])
def test_quantized_filter_with_rounding_away_from_query_keeps_nearest(rounds_queries):
    """Rounding the query, or else its nearest point, makes the second point the nearer one."""
    points = np.zeros((3, 64))
    query = np.zeros(64)
    if rounds_queries:  # The queries' step is 1, and a point with equal coordinates is stored exactly.
        points[:] = [[0.9], [0.05], [63]]
        query[:] = 0.49
    else:  # The points' step is 1, and the query is stored exactly.
        points[:, 0] = 127
        points[:2, 1:] = [[0.51], [0]]
        points[1, 1:21] = 1
        points[2, 1:] = 127
        query[0] = 127
    point_filter = quantized_filter.QuantizedFilter(points, np.zeros(64))
    assert compute_distances(query[None], points).argmin() == 0
    assert point_filter.find_candidates(query[None], None).point_indices.tolist() == [0]


@pytest.mark.parametrize(
    ("decay", "has_int8", "expected_type"),
    [
        (0.7, False, projection_filter.ProjectionFilter),
        (1, False, type(None)),
        pytest.param(0.7, True, projection_filter.ProjectionFilter, marks=needs_int8),
        pytest.param(1, True, quantized_filter.QuantizedFilter, marks=needs_int8),
    ],
)
def test_plan_projects_only_decaying_spectrum(decay, has_int8, expected_type, monkeypatch):
    monkeypatch.setattr(search, "MIN_PLANNED_OPERATIONS", 0)
    monkeypatch.setattr(filter_planning, "has_exact_int8_product", lambda: has_int8)
    monkeypatch.setattr(filter_planning, "list_precisions", lambda: ["fp32"])
    rng = np.random.default_rng(0)
    transform = np.linalg.qr(rng.normal(size=(64, 64)))[0] * decay ** np.arange(64)[:, None]
    points, queries = ((rng.normal(size=(count, 64)) @ transform + 5).astype(np.float32) for count in (9000, 1000))
    neighbor_search = search.NeighborSearch(points)
    with torch.autocast("cpu"):
        index = neighbor_search.find_nearest(queries)[1]
    assert index[:60].tolist() == [np.square(points - q.astype(float)).sum(1).argmin() for q in queries[:60]]
    assert type(neighbor_search._embedding_filter) is expected_type
    assert bool(neighbor_search._low_precision_filters) == (expected_type is type(None))


@pytest.mark.parametrize("seed", range(24))
def test_nearest_of_single_queries_equals_brute_force(seed, monkeypatch):
    monkeypatch.setattr(search, "_MIN_SINGLE_QUERY_OPERATIONS", 0)
    points, _, queries = draw_ill_conditioned_problem(seed)
    knn = AbstainingNeighbors().fit(points, np.zeros(len(points)))
    distances, indices = np.hstack([knn.nearest(query[None]) for query in queries])
    assert np.array_equal(distances, compute_distances(queries, points).min(1))
    assert np.array_equal(indices, compute_distances(queries, points).argmin(1))


@pytest.mark.parametrize("chunk_bytes", [500, 2**25])
def test_predict_after_caller_overwrites_features_is_unchanged(chunk_bytes, search_path, monkeypatch):
    monkeypatch.setattr("paperlib.abstention.neighbors._COPY_CHUNK_BYTES", chunk_bytes)
    points = np.random.default_rng(0).normal(size=(100, 8)).astype(np.float32)
    queries = points.copy()
    knn, unfiltered_knn = (AbstainingNeighbors(sigma=sigma).fit(points, np.arange(100) % 3) for sigma in (1.5, 0))
    points[:] = 0
    assert unfiltered_knn.nearest(queries)[1].tolist() == list(range(100))
    assert 0 < knn.kept_.sum() < 100
    assert np.array_equal(knn.nearest(queries[knn.kept_])[1], np.flatnonzero(knn.kept_))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [AbstainingNeighbors(), AbstainingNeighbors(3.0, 0.01)], ids=str)
def test_estimator_passes_sklearn_checks(estimator):
    assert sum(result["status"] == "passed" for result in check_estimator(estimator)) > 40


@pytest.mark.parametrize(
    ("labels", "abstain_label"),
    [
        (["a", "b"], "abstain"),
        (pd.Series(["cat", "dog"], dtype="category"), "abstain"),
        (np.array([3, 255], np.uint8), -1),
        ([-1, 1], -2),
        ([False, True], -1),
        ([1.0, 2.0], -1),
        (np.array([2**63 + 1, 2**63 + 2], np.uint64), -1),
    ],
)
def test_default_abstain_label_differs_from_every_class(labels, abstain_label):
    knn = AbstainingNeighbors(1).fit([[0], [10]], labels)
    assert knn.predict([[0], [10], [5]]).tolist() == [*labels, abstain_label]
    assert knn.score([[0], [10], [5]], [labels[0], labels[0], labels[0]]) == pytest.approx(1 / 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_estimator_accepts_tensors(dtype):
    points = torch.eye(2, dtype=dtype, requires_grad=True)
    labels = torch.arange(2)
    knn = AbstainingNeighbors(1).fit(points, labels)
    assert knn.score(points, labels) == 1
    assert knn.critical_tau(points, labels, points.flip(0)) == pytest.approx([1, 1])


def test_score_counts_abstention_as_error():
    knn = AbstainingNeighbors(1, abstain_label="?").fit([[0], [10]], [0, 1])
    assert knn.predict([[0], [5]]).tolist() == [0, "?"]
    assert AbstainingNeighbors(1).fit([[0], [10]], [0, 1]).score([[5], [0]], [-1, 0], [3, 1]) == 0.25


def test_estimator_works_in_pipeline_under_grid_search():
    rng = np.random.default_rng(0)
    labels = np.array(["cat", "dog"] * 30)
    points = 100 * (rng.normal(size=(60, 2)) + 8 * (labels == "cat")[:, None])
    pipeline = make_pipeline(StandardScaler(), AbstainingNeighbors())
    grid_search = GridSearchCV(pipeline, {"abstainingneighbors__tau": [0.001, 1]}).fit(points, labels)
    assert (grid_search.best_score_, *grid_search.predict([[0, 0], [800, 800], [1e5, 0]])) == (
        1,
        "dog",
        "cat",
        "abstain",
    )


def test_fit_copies_points_and_failed_fit_resets_estimator():
    points = np.array([[0.0], [10.0]])
    knn = AbstainingNeighbors(1).fit(points, [0, 1])
    points += 100
    assert knn.predict([[0]]).item() == 0
    with pytest.raises(PaperlibError, match="not a class label"):
        knn.fit(points, ["abstain", "vote"])
    with pytest.raises(ValueError, match="not fitted"):
        knn.predict([[0]])


@pytest.mark.parametrize(
    ("options", "points", "labels", "message"),
    [
        ({"tau": -1}, [[0]], [0], "tau must not be negative"),
        ({"tau": np.nan}, [[0]], [0], "tau must be a finite number"),
        ({"tau": "3"}, [[0]], [0], "tau must be a finite number"),
        ({"sigma": np.inf}, [[0]], [0], "sigma must be a finite number"),
        ({"abstain_label": 0}, [[0]], [0], "abstain_label must be"),
        ({}, [[np.nan]], [0], "contains NaN.$"),
        ({}, [[1e200]], [0], "beyond"),
        ({}, [0, 1], [0, 1], "2D array"),
        ({}, [[0], [1]], [0], "inconsistent numbers"),
        ({}, [[0], [1]], [0.5, 1.5], "continuous"),
        ({}, [[0], [1]], [0, np.nan], "NaN"),
        *(({}, [[0], [1]], ["a", other], "none missing") for other in (None, np.nan, pd.NA, 1)),
    ],
)
def test_fit_with_invalid_input_raises(options, points, labels, message):
    with pytest.raises(PaperlibError, match=message):
        AbstainingNeighbors(**options).fit(points, labels)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda knn: knn.predict([[0, np.inf]]), "infinity"),
        (lambda knn: knn.score([[0, 0]], [0], [np.nan]), "sample_weight"),
        (lambda knn: knn.predict([[0]]), "expecting 2 features"),
        (lambda knn: knn.set_params(tau=np.nan).predict([[0, 0]]), "tau"),
        (lambda knn: knn.score([[0, 0]], ["0"]), "not one of the fitted classes"),
        (lambda knn: knn.critical_tau([[0, 0]], [2], [[1, 0]]), "not one of the fitted classes"),
        (lambda knn: knn.critical_tau([[0, 0]], [0, 1], [[1, 0]]), "one true label"),
        (lambda knn: knn.critical_tau([[0, 0]], [0], [[[1, 0]]]), r"shape \(1, 2, n3\)"),
        (lambda knn: knn.critical_tau([[0, 0]], [0], [[np.nan, 0]]), "directions must not contain NaN"),
    ],
)
def test_query_with_invalid_input_raises(call, message):
    with pytest.raises(PaperlibError, match=message):
        call(AbstainingNeighbors(1).fit([[0, 0], [1, 1]], [0, 1]))
