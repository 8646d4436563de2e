"""The search's work on duplicates, ties and repeated calls, counted in pairs that are measured in float64."""

import numpy as np
import pytest

from paperlib.abstention import filter_planning, low_precision_filter, search
from paperlib.abstention.search import NeighborSearch, find_duplicate_rows
from paperlib.abstention.single_query_filter import SingleQueryFilter


@pytest.fixture(params=["fp32 fp64", "bf16 fp32 fp64"])
def pair_counts(request, monkeypatch):
    """Record the number of pairs in each float64 measurement."""
    counts = []
    select_nearest = NeighborSearch._select_nearest

    def count_pairs(self, queries, rows, *arguments):
        counts.append(len(rows))
        select_nearest(self, queries, rows, *arguments)

    monkeypatch.setattr(NeighborSearch, "_select_nearest", count_pairs)
    monkeypatch.setattr(low_precision_filter, "list_precisions", lambda device: request.param.split())
    return counts


def assert_equals_brute_force(result, points, queries, is_allowed=True):
    distances = np.array([np.sqrt(np.square(points - query.astype(float)).sum(1)) for query in queries])
    distances = np.where(is_allowed, distances, np.inf)
    np.testing.assert_array_equal(result[0], distances.min(1))
    np.testing.assert_array_equal(result[1], distances.argmin(1))


@pytest.mark.parametrize("excludes_classes", [False, True])
def test_search_with_duplicates_measures_few_pairs(excludes_classes, pair_counts, monkeypatch):
    monkeypatch.setattr(search, "MIN_FILTERED_OPERATIONS", 0)
    rng = np.random.default_rng(0)
    points = rng.normal(size=(5000, 32)).astype(np.float32)
    points[rng.choice(5000, 1000, replace=False)] = 0
    queries = 0.3 * rng.normal(size=(20, 32)).astype(np.float32)
    classes = rng.integers(3, size=5000)
    if excludes_classes:
        result = NeighborSearch(points, classes).find_nearest(queries, classes[:20])
        assert_equals_brute_force(result, points, queries, classes[:20, None] != classes)
    else:
        assert_equals_brute_force(NeighborSearch(points).find_nearest(queries), points, queries)
    assert sum(pair_counts) <= 10 * len(queries)


def test_search_with_distinct_tied_points_measures_only_the_ties(pair_counts, monkeypatch):
    monkeypatch.setattr(search, "MIN_FILTERED_OPERATIONS", 0)
    monkeypatch.setattr(search, "_MAX_TIED_PAIRS", 15_000)
    rng = np.random.default_rng(0)
    points = rng.choice([-2.0, 2.0], (5000, 32))
    points[rng.choice(5000, 600, replace=False)] /= 2
    queries = np.zeros((10, 32))
    assert_equals_brute_force(NeighborSearch(points).find_nearest(queries), points, queries)
    assert sum(pair_counts) == 600 * len(queries)
    assert max(pair_counts) == 600 * 3


def test_search_of_repeated_single_queries_switches_to_a_filter(pair_counts, monkeypatch):
    monkeypatch.setattr(search, "MIN_FILTERED_OPERATIONS", 2**20)
    monkeypatch.setattr(search, "_MIN_SINGLE_QUERY_OPERATIONS", np.inf)
    rng = np.random.default_rng(0)
    points = rng.normal(size=(9000, 32)).astype(np.float32)
    neighbor_search = NeighborSearch(points)
    for query in rng.normal(size=(12, 1, 32)):
        assert_equals_brute_force(neighbor_search.find_nearest(query), points, query)
    assert pair_counts[:3] == [9000] * 3
    assert max(pair_counts[3:]) < 300


def test_search_of_single_query_measures_few_pairs(pair_counts):
    points = np.random.default_rng(0).normal(size=(1001, 32)).astype(np.float32)
    assert_equals_brute_force(NeighborSearch(points[1:]).find_nearest(points[:1]), points[1:], points[:1])
    assert pair_counts == [1]


def test_single_query_filter_after_repeated_failures_stops_multiplying():
    points = np.vstack([np.zeros((300, 4)), np.ones(4)])
    point_filter = SingleQueryFilter(points)
    assert point_filter.find_candidates(points[-1]).tolist() == [300]
    assert [point_filter.find_candidates(points[0]) for _ in range(6)] == [None] * 6
    assert point_filter.find_candidates(points[-1]) is None


def test_declined_projection_is_planned_once(monkeypatch):
    calls = []
    monkeypatch.setattr(filter_planning, "plan_filter", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(search, "MIN_FILTERED_OPERATIONS", 0)
    monkeypatch.setattr(search, "MIN_PLANNED_OPERATIONS", 100)
    points = np.eye(8)
    neighbor_search = NeighborSearch(points)
    neighbor_search.find_nearest(points[:1])
    assert not calls  # A search too small to plan for does not count as a declined plan.
    for _ in range(3):
        neighbor_search.find_nearest(points)
    assert len(calls) == 1


@pytest.mark.parametrize("seed", range(8))
def test_find_duplicate_rows_reports_only_later_copies(seed):
    rng = np.random.default_rng(seed)
    points = rng.integers(3, size=(200, 4)).astype(np.float32)
    points[:, 0] *= [1, 1e12, 1e38, 1e-44][seed // 2]  # The hashes then collide, overflow or underflow.
    classes = rng.integers(3, size=200) if seed % 2 else None
    keys = points if classes is None else np.column_stack([points, classes])
    first_indices = np.unique(keys, axis=0, return_index=True)[1]
    duplicates = find_duplicate_rows(points, classes)
    assert len(duplicates)
    assert not np.isin(duplicates, first_indices).any()
