"""Exact nearest neighbors. Matrix products only filter out points, and float64 subtraction decides."""

import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from paperlib.abstention.single_query_filter import SingleQueryFilter
from paperlib.errors import get_first_line
from paperlib.utils.typing import FloatArray, IntArray

# The filters import torch, so they are imported only when a search is large enough to need one.
if TYPE_CHECKING:
    import torch

    from paperlib.abstention.embedding_filter import EmbeddingFilter
    from paperlib.abstention.low_precision_filter import Candidates, ExcludedClasses, LowPrecisionFilter
    from paperlib.abstention.point_matrix import PointMatrix
    from paperlib.inference.devices import DeviceLike

_logger = logging.getLogger(__name__)

# The size of a search is its number of operations: queries × points × features.
MIN_FILTERED_OPERATIONS = 2**24  # A smaller total does not amortize building a filter or importing torch.
MIN_PLANNED_OPERATIONS = 2**33  # A smaller search does not amortize planning a first filter.
_MIN_EMBEDDED_QUERIES = 64  # Fewer are faster without that filter, whose tiles are small.
_MIN_SINGLE_QUERY_OPERATIONS = 2**12  # A smaller search of one query is faster by brute force.
_MIN_ACCELERATED_SINGLE_QUERY_OPERATIONS = 2**22  # A smaller one is faster on the host.
_MIN_REPEATED_OPERATIONS = 2**18  # A smaller search is faster by brute force than through a filter that exists.
_MIN_LINE_FILTER_SHAPE = (1000, 16)  # With fewer points or features, the line attack is faster without a filter.
_QUERY_BATCH_SIZE = 1024
_MAX_TIED_PAIRS = 2**22  # Bounds the memory of the last filter, which lists every tie.
_CHUNK_ELEMENTS = 2**17  # In one batch of subtractions, which then stays in the cache.


class NeighborSearch:
    """Finds the nearest of `points` [m, n2] to each query. Ties go to the lowest index.

    `point_classes` [m] are needed only by searches that exclude each query's own class. The filters run on `device`,
    and may share the memory of `points`, which must therefore not change.
    """

    def __init__(self, points: np.ndarray, point_classes: IntArray | None = None, device: "DeviceLike" = "cpu") -> None:
        self.points = points
        self.point_classes = point_classes
        self.device = device
        self._total_operations = 0
        self._is_planned = False
        self._embedding_filter: EmbeddingFilter | None = None
        self._low_precision_filters: dict[str, LowPrecisionFilter[PointMatrix]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the data, since the filters are caches."""
        return type(self), (self.points, self.point_classes, self.device)

    def find_nearest(self, queries: np.ndarray, query_classes: IntArray | None = None) -> tuple[FloatArray, IntArray]:
        """Find each query's nearest point.

        Args:
            queries: Shape [count, n2].
            query_classes: Shape [count]. If passed, a query ignores the points of its own class.

        Returns:
            The distances and the indices, which are ∞ and -1 where there is no point.
        """
        distances = np.full(len(queries), np.inf)
        indices = np.full(len(queries), -1, np.intp)
        if not len(queries) * self.points.size:
            return distances, indices
        if len(queries) == 1 and query_classes is None and self._should_use_single_query_filter():
            candidates = self._single_query_filter.find_candidates(queries[0])
            if candidates is not None:
                self._select_nearest(queries, np.zeros_like(candidates), candidates, distances, indices)
                return distances, indices
        rows = np.arange(len(queries))
        if self._should_filter(len(queries)):
            rows = self._run_on_device(lambda: self._search_filtered(queries, query_classes, distances, indices))
        self._search_brute_force(queries, rows, query_classes, distances, indices)
        return distances, indices

    def find_line_candidates(
        self, queries: np.ndarray, directions: np.ndarray, query_classes: IntArray, point_classes: IntArray
    ) -> list[IntArray | None]:
        """Return each query's points from `hull_filter.find_line_candidates`, or None where no filter helps."""
        if np.less(self.points.shape, _MIN_LINE_FILTER_SHAPE).any() or not self._should_filter(len(queries)):
            return [None] * len(queries)
        from paperlib.abstention.hull_filter import find_line_candidates

        def run_filter() -> "Candidates":
            matrix = self._get_filter("fp32").matrix
            return find_line_candidates(matrix, queries, directions, query_classes, point_classes)

        query_indices, point_indices, overflowed = self._run_on_device(run_filter)
        index_lists = np.split(point_indices, query_indices.searchsorted(np.arange(1, len(queries))))
        return [None if overflowed[row] else indices for row, indices in enumerate(index_lists)]

    def _should_use_single_query_filter(self) -> bool:
        if self.points.size >= _MIN_ACCELERATED_SINGLE_QUERY_OPERATIONS:
            return self.device == "cpu" or self._filter_device.type == "cpu"
        return self.points.size >= _MIN_SINGLE_QUERY_OPERATIONS

    def _should_filter(self, query_count: int) -> bool:
        """Count a search toward the total, and return whether it should use the filters."""
        operations = query_count * self.points.size
        if operations < _MIN_REPEATED_OPERATIONS:
            return operations >= MIN_FILTERED_OPERATIONS
        # Many small searches amortize building a filter as one large search does.
        self._total_operations += operations
        return self._total_operations >= MIN_FILTERED_OPERATIONS

    @cached_property
    def _filter_device(self) -> "torch.device":
        from paperlib.inference.devices import resolve_device

        return resolve_device(self.device)

    def _run_on_device[Result](self, run_filters: Callable[[], Result]) -> Result:
        """Call `run_filters`. If an accelerator fails its check or raises, log why, and use the CPU from then on."""
        if self._filter_device.type != "cpu":
            from paperlib.abstention.device_check import check_filters
            from paperlib.abstention.point_matrix import CPU

            try:
                check_filters(self._filter_device)
                return run_filters()
            except (RuntimeError, TypeError) as error:  # MPS raises TypeError for a dtype that it lacks.
                _logger.warning("Searching on the CPU, not on %s: %s", self._filter_device, get_first_line(error))
                self._filter_device = CPU
                self._low_precision_filters.clear()
        return run_filters()

    @cached_property
    def _single_query_filter(self) -> SingleQueryFilter:
        return SingleQueryFilter(self.points)

    @cached_property
    def _duplicate_indices(self) -> IntArray:
        """Points that always lose a tie to an identical one, and that the filters therefore ignore."""
        return find_duplicate_rows(self.points, self.point_classes)

    def _get_excluded_classes(self, query_classes: IntArray | None, rows: IntArray | slice) -> "ExcludedClasses":
        if query_classes is None:
            return None
        assert self.point_classes is not None
        return query_classes[rows], self.point_classes

    def _get_embedding_filter(self, queries: np.ndarray, query_classes: IntArray | None) -> "EmbeddingFilter | None":
        """Return the first filter, if one lowers the cost. The first large search chooses it for all later ones."""
        is_large = len(queries) * self.points.size >= MIN_PLANNED_OPERATIONS
        # On an accelerator, the full product takes less time than planning.
        if is_large and self._filter_device.type == "cpu" and not self._is_planned:
            from paperlib.abstention.filter_planning import plan_filter

            excluded_classes = self._get_excluded_classes(query_classes, slice(None))
            self._embedding_filter = plan_filter(self.points, queries, excluded_classes)
            self._is_planned = True
            if self._embedding_filter is not None:
                self._embedding_filter.ignore_points(self._duplicate_indices)
        return self._embedding_filter if is_large or len(queries) >= _MIN_EMBEDDED_QUERIES else None

    def _get_filter(self, precision: str) -> "LowPrecisionFilter[PointMatrix]":
        """Return the filter of `precision`, building it on first use."""
        if precision not in self._low_precision_filters:
            from paperlib.abstention.low_precision_filter import LowPrecisionFilter
            from paperlib.abstention.point_matrix import CPU, PointMatrix

            device = CPU if (precision, self._filter_device.type) == ("fp64", "mps") else self._filter_device
            point_filter = LowPrecisionFilter(PointMatrix(self.points, precision, device))
            point_filter.ignore_points(self._duplicate_indices)
            self._low_precision_filters[precision] = point_filter
        return self._low_precision_filters[precision]

    def _iterate_filters(
        self, first_filter: "EmbeddingFilter | None"
    ) -> Iterator[tuple["LowPrecisionFilter | EmbeddingFilter", int]]:
        """Yield each filter and its batch size, from the cheapest to the most precise."""
        from paperlib.abstention.low_precision_filter import list_precisions

        if first_filter is not None:
            yield first_filter, _QUERY_BATCH_SIZE
        for precision in list_precisions(self._filter_device):
            batch_size = _QUERY_BATCH_SIZE
            if precision == "fp64":
                batch_size = min(batch_size, max(1, _MAX_TIED_PAIRS // len(self.points)))
            yield self._get_filter(precision), batch_size

    def _search_filtered(
        self, queries: np.ndarray, query_classes: IntArray | None, distances: FloatArray, indices: IntArray
    ) -> IntArray:
        """Fill in `distances` and `indices`. Return the rows for which every filter overflowed."""
        rows = np.arange(len(queries))
        for point_filter, batch_size in self._iterate_filters(self._get_embedding_filter(queries, query_classes)):
            overflowed_rows = []
            for start in range(0, len(rows), batch_size):
                batch_rows = rows[start : start + batch_size]
                excluded_classes = self._get_excluded_classes(query_classes, batch_rows)
                candidates = point_filter.find_candidates(queries[batch_rows], excluded_classes)
                pair_rows = batch_rows[candidates.query_indices]
                self._select_nearest(queries, pair_rows, candidates.point_indices, distances, indices)
                overflowed_rows.append(batch_rows[candidates.overflowed])
            rows = np.concatenate(overflowed_rows)
            if not len(rows):
                break
        return rows

    def _search_brute_force(
        self,
        queries: np.ndarray,
        rows: IntArray,
        query_classes: IntArray | None,
        distances: FloatArray,
        indices: IntArray,
    ) -> None:
        """Fill in `distances` and `indices` at `rows`, by comparing those queries with every point."""
        batch_size = max(1, _CHUNK_ELEMENTS // len(self.points))
        for start in range(0, len(rows), batch_size):
            batch_rows = rows[start : start + batch_size]
            excluded_classes = self._get_excluded_classes(query_classes, batch_rows)
            if excluded_classes is None:
                is_allowed = np.ones((len(batch_rows), len(self.points)), bool)
            else:
                is_allowed = excluded_classes[0][:, None] != excluded_classes[1]
            query_indices, point_indices = np.nonzero(is_allowed)
            self._select_nearest(queries, batch_rows[query_indices], point_indices, distances, indices)

    def _select_nearest(
        self, queries: np.ndarray, rows: IntArray, candidates: IntArray, distances: FloatArray, indices: IntArray
    ) -> None:
        """Measure the pairs (`rows`, `candidates`) in float64, and record the nearest candidate of each row."""
        pair_distances = np.empty(len(rows))
        chunk_size = max(1, _CHUNK_ELEMENTS // queries.shape[1])
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            # Indexing inside the ufunc's call takes mypy minutes.
            chunk_queries = queries[rows[chunk]]
            chunk_points = self.points[candidates[chunk]]
            offsets = np.subtract(chunk_queries, chunk_points, dtype=np.float64)
            pair_distances[chunk] = np.sqrt(np.square(offsets, out=offsets).sum(1))
        np.minimum.at(distances, rows, pair_distances)
        is_nearest = pair_distances == distances[rows]
        indices[rows[is_nearest]] = len(self.points)
        np.minimum.at(indices, rows[is_nearest], candidates[is_nearest])


def check_device(device: "DeviceLike") -> None:
    """Raise PaperlibError if `device` is unusable. None and "cpu" need no import of torch."""
    if device not in (None, "cpu"):
        from paperlib.inference.devices import resolve_device

        resolve_device(device)


def find_duplicate_rows(points: np.ndarray, classes: IntArray | None = None) -> IntArray:
    """Return indices of rows that equal an earlier row, of the same class if `classes` are passed.

    Rows are sorted by a hash, and each is compared exactly with its predecessor. A collision or a rounding difference
    in the hash can therefore hide a duplicate, which costs only time, but never reports a false one.
    """
    coefficients = np.asarray(np.random.default_rng(0).standard_normal(points.shape[1]), points.dtype)
    with np.errstate(all="ignore"):
        # Not a BLAS call, whose threads would keep spinning while torch's run the filter.
        hashes = np.einsum("ij,j->i", points, coefficients)
    # A stable sort is several times slower, so it gets only the rows whose hash repeats.
    order = np.argsort(hashes)
    positions = np.flatnonzero(hashes[order[1:]] == hashes[order[:-1]])
    order = np.unique(order[np.append(positions, positions + 1)])
    # Of two rows with equal keys, the predecessor then has the lower index.
    order = order[np.lexsort([hashes[order]] if classes is None else [hashes[order], classes[order]])]
    has_equal_keys = hashes[order[1:]] == hashes[order[:-1]]
    if classes is not None:
        has_equal_keys &= classes[order[1:]] == classes[order[:-1]]
    rows = order[1:][has_equal_keys]
    predecessors = order[:-1][has_equal_keys]
    is_duplicate = np.empty(len(rows), bool)
    chunk_size = max(1, _CHUNK_ELEMENTS // points.shape[1])
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        is_duplicate[chunk] = (points[rows[chunk]] == points[predecessors[chunk]]).all(1)
    return rows[is_duplicate]
