"""A filter for one query, in NumPy, whose matrix-vector product is faster than torch's and has less overhead."""

import numpy as np

from paperlib.abstention.error_bounds import MAX_SQUARED_NORM, UNDERFLOW_ERROR, compute_relative_error
from paperlib.utils.typing import IntArray

_MAX_CANDIDATES = 256
_MAX_EXCESS_FAILURES = 4  # Beyond this many more failures than successes, the data needs centering or has many ties.


class SingleQueryFilter:
    """Scores each of `points` [m, n2] by |z|² − 2q·z in their own dtype, with a proven error bound."""

    def __init__(self, points: np.ndarray) -> None:
        self.points = points
        self.squared_norms = np.einsum("ij,ij->i", points, points)
        self.max_squared_norm = float(self.squared_norms.max())
        eps = float(np.finfo(points.dtype).eps)
        self.relative_error = compute_relative_error(points.shape[1], eps, eps)
        self._excess_failure_count = 0

    def find_candidates(self, query: np.ndarray) -> IntArray | None:
        """Return the index of every point that may be nearest to `query` [n2], or None if the filter fails."""
        squared_norm_sum = float(np.square(query, dtype=np.float64).sum()) + self.max_squared_norm
        if squared_norm_sum > MAX_SQUARED_NORM or self._excess_failure_count > _MAX_EXCESS_FAILURES:
            return None
        scores = self.points @ (-2 * query).astype(self.points.dtype)
        scores += self.squared_norms
        error = self.relative_error * squared_norm_sum + UNDERFLOW_ERROR
        candidates = np.flatnonzero(scores <= scores.min() + 2 * error)
        if len(candidates) > _MAX_CANDIDATES:
            self._excess_failure_count += 1
            return None
        self._excess_failure_count -= 1
        return candidates
