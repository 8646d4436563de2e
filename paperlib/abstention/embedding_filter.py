"""Filters that search an embedding of the points first, and then measure the remaining pairs in the data's dtype."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from paperlib.abstention.low_precision_filter import Candidates, ExcludedClasses, LowPrecisionFilter
from paperlib.utils.typing import FloatArray, IntArray

MAX_MAGNITUDE = 1e15  # Below this, no float32 sum of squares overflows.
_PAIR_CHUNK_SIZE = 512


class EmbeddingFilter(ABC):
    """Filters out a point that is farther from the query after embedding than some other point is before it.

    The exact embedding increases no distance. Rounding moves that of x by at most `relative_error`·|x − center|,
    where `relative_error` is `error_factor` times that of a sum of n2 terms. A subclass sets `inner_filter`, which
    searches the embeddings.
    """

    inner_filter: LowPrecisionFilter

    def __init__(self, points: np.ndarray, center: np.ndarray, error_factor: float) -> None:
        self.points = np.require(points, None, ["C", "W"])
        self.center = center.astype(points.dtype)
        n2 = points.shape[1]
        float_info = np.finfo(points.dtype)
        self.relative_error = (n2 + 8) * error_factor * float(float_info.eps)
        self.underflow_error = n2 * float(float_info.tiny) ** 0.5

    @abstractmethod
    def embed_queries(self, queries: np.ndarray) -> tuple[np.ndarray, FloatArray]:
        """Return the embeddings of `queries`, and for each a bound on the distance that they add besides rounding."""

    def ignore_points(self, indices: IntArray) -> None:
        """Exclude these points from every later search."""
        self.inner_filter.ignore_points(indices)

    def find_candidates(self, queries: np.ndarray, excluded_classes: ExcludedClasses) -> Candidates:
        """Find every point that may be a query's nearest, as `LowPrecisionFilter.find_candidates` does."""
        is_in_range = np.abs(queries).max(1) < MAX_MAGNITUDE
        queries = np.ascontiguousarray(np.where(is_in_range[:, None], queries, self.center))
        embeddings, distortions = self.embed_queries(queries)
        query_norms = np.linalg.norm(np.subtract(queries, self.center, dtype=np.float64), axis=1)
        query_errors = 2 * self.relative_error * query_norms + 3 * self.underflow_error

        def compute_search_radii(query_indices: IntArray, point_indices: IntArray) -> FloatArray:
            # The nearest point is within this distance of the query, so within that plus |q| of the center.
            distances = self._approximate_distances(queries, query_indices, point_indices)
            embedded_distances = distances + distortions[query_indices]
            return embedded_distances * (1 + 4 * self.relative_error) + query_errors[query_indices]

        query_indices, point_indices, overflowed = self.inner_filter.find_candidates(
            embeddings, excluded_classes, compute_search_radii
        )
        distances = self._approximate_distances(queries, query_indices, point_indices)
        min_distances = np.full(len(queries), np.inf)
        np.minimum.at(min_distances, query_indices, distances)
        upper_bounds = min_distances * (1 + 3 * self.relative_error) + 3 * self.underflow_error
        kept = is_in_range[query_indices] & (distances <= upper_bounds[query_indices])
        return Candidates(query_indices[kept], point_indices[kept], overflowed | ~is_in_range)

    def _approximate_distances(
        self, queries: np.ndarray, query_indices: IntArray, point_indices: IntArray
    ) -> FloatArray:
        """Measure pairs in the data's dtype. The error is below `relative_error`·distance + `underflow_error`."""
        query_tensor = torch.from_numpy(queries)
        point_tensor = torch.from_numpy(self.points)
        query_chunks = torch.from_numpy(query_indices).split(_PAIR_CHUNK_SIZE)
        point_chunks = torch.from_numpy(point_indices).split(_PAIR_CHUNK_SIZE)
        distances = []
        for query_chunk, point_chunk in zip(query_chunks, point_chunks, strict=True):
            offsets = query_tensor.index_select(0, query_chunk) - point_tensor.index_select(0, point_chunk)
            distances.append(torch.linalg.vector_norm(offsets, dim=1))
        return torch.cat(distances).double().numpy()
