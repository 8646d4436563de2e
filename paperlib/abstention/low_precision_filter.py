"""Filtering out points that cannot be nearest, by a low-precision matrix product with a proven error bound."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from paperlib.abstention.error_bounds import UNDERFLOW_ERROR
from paperlib.abstention.point_matrix import CPU, GROUP_SIZE, ScoreMatrix, select_scores
from paperlib.inference.devices import force_ieee_float32, supports_native_bf16
from paperlib.utils.typing import FloatArray, IntArray

TILE_SIZE = 4096  # Points in one matrix product. A multiple of the group size.
_MIN_TILE_QUERIES = 64  # With fewer queries, tiles are proportionally larger, to amortize the overhead of each.
_ACCELERATOR_TILE_FACTOR = 16  # The host waits for the device in each tile.
# A query with more candidates than both of these is cheaper at the next precision.
_MAX_CANDIDATES = 256
_MAX_CANDIDATE_FRACTION = 1 / 64

ExcludedClasses = tuple[IntArray, IntArray] | None  # A class for each query, and for each point.


class Candidates(NamedTuple):
    """Pairs of a query and a point that may be its nearest."""

    query_indices: IntArray
    point_indices: IntArray
    overflowed: NDArray[np.bool_]  # For each query, whether the filter failed on it. It then has no pairs.


def list_precisions(device: torch.device = CPU) -> list[str]:
    """List the precisions to use on `device`, from the fastest to the most precise.

    The error bound excludes 16-bit types on an accelerator, whose matrix units may truncate or reduce in low precision.
    """
    if device.type == "cpu" and supports_native_bf16(device):
        return ["bf16", "fp32", "fp64"]
    return ["fp32", "fp64"]


def get_max_candidates(point_count: int) -> int:
    """Return the number of candidates above which a query is cheaper at the next precision."""
    return max(_MAX_CANDIDATES, int(_MAX_CANDIDATE_FRACTION * point_count))


class LowPrecisionFilter[Matrix: ScoreMatrix]:
    """Scores each point z of `matrix` for a query q by |z|² − 2q·z, minus the largest possible error."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.group_max_squared_norms = matrix.squared_norms.view(-1, GROUP_SIZE).amax(1)
        # Each point's squared norm, minus its term of the error bound. A point with ∞ is never a candidate.
        self.biases = (matrix.squared_norms * (1 - matrix.relative_error)).to(matrix.dtype)
        self.biases[matrix.point_count :].fill_(torch.inf)

    def ignore_points(self, indices: IntArray) -> None:
        """Exclude these points from every later search."""
        self.biases.index_fill_(0, torch.tensor(indices, device=self.matrix.device), torch.inf)

    @force_ieee_float32()
    def find_candidates(
        self,
        queries: np.ndarray,
        excluded_classes: ExcludedClasses,
        compute_search_radii: Callable[[IntArray, IntArray], FloatArray] | None = None,
    ) -> Candidates:
        """Find every point that may be a query's nearest.

        Args:
            queries: Shape [count, n2].
            excluded_classes: If not None, a query ignores the points of its own class.
            compute_search_radii: Pass this if "nearest" is meant in another space. It takes the query indices and
                point indices of some pairs. For each pair, it bounds how far from the query, in this space, the
                nearest point can then lie. It needs `matrix` on the CPU.
        """
        matrix = self.matrix
        query_values, squared_norms, overflowed = matrix.convert_queries(queries)
        if excluded_classes is not None:
            query_classes, point_classes = (torch.tensor(classes, device=matrix.device) for classes in excluded_classes)
        # No nearest point scores above its query's upper bound.
        upper_bounds = torch.full_like(squared_norms, torch.finfo(matrix.accumulator_dtype).max)
        candidate_counts = torch.zeros_like(overflowed, dtype=torch.long)
        tile_size, max_candidates = self._get_limits(len(queries), is_embedded=compute_search_radii is not None)
        tile_results = []
        for tile_index, start in enumerate(range(0, len(self.biases), tile_size)):
            tile = slice(start, start + tile_size)
            scores = matrix.compute_scores(query_values, tile, self.biases[tile])
            if excluded_classes is not None:
                is_excluded = query_classes[:, None] == point_classes[tile]
                scores[:, : is_excluded.shape[1]].masked_fill_(is_excluded, torch.inf)
            group_scores = scores.view(len(queries), -1, GROUP_SIZE)
            group_minima = group_scores.amin(2).to(matrix.bound_dtype)

            if compute_search_radii is None:
                max_squared_norms = self.group_max_squared_norms[start // GROUP_SIZE : tile.stop // GROUP_SIZE]
                errors = 2 * matrix.relative_error * (squared_norms[:, None] + max_squared_norms) + UNDERFLOW_ERROR
                upper_bounds = torch.minimum(upper_bounds, (group_minima + errors).amin(1))
            else:
                minima, groups = group_minima.min(1)
                [rows] = torch.nonzero((minima <= upper_bounds) & ~overflowed, as_tuple=True)
                best_points = start + groups[rows] * GROUP_SIZE + group_scores[rows, groups[rows]].argmin(1)
                radii = torch.from_numpy(compute_search_radii(rows.numpy(), best_points.numpy())) * matrix.scale
                bounds = radii.square() * (1 + matrix.relative_error) - squared_norms[rows] * (
                    1 - 2 * matrix.relative_error
                )
                upper_bounds[rows] = torch.minimum(upper_bounds[rows], bounds + UNDERFLOW_ERROR)

            is_group_selected = (group_minima <= upper_bounds[:, None]) & ~overflowed[:, None]
            rows, tile_indices, pair_scores = select_scores(group_scores, is_group_selected, upper_bounds)
            del scores, group_scores  # The next tile then reuses their memory, which is in the cache.
            tile_results.append((rows, start + tile_indices, pair_scores))
            candidate_counts += torch.bincount(rows, minlength=len(queries))
            overflowed |= candidate_counts > max_candidates + tile_index  # Each tile may add a new minimum.
            if overflowed.all():
                break

        query_indices, point_indices, pair_scores = map(torch.cat, zip(*tile_results, strict=True))
        kept = (pair_scores <= upper_bounds[query_indices]) & ~overflowed[query_indices]
        return Candidates(*(tensor.cpu().numpy() for tensor in (query_indices[kept], point_indices[kept], overflowed)))

    def _get_limits(self, query_count: int, is_embedded: bool) -> tuple[int, int]:
        """Return the tile size, and the number of candidates above which a query overflows."""
        point_count = len(self.biases)
        if is_embedded:
            # Each tile tightens the search radius once, and an embedding keeps a fixed fraction of the points.
            return TILE_SIZE, _MAX_CANDIDATES * math.ceil(point_count / TILE_SIZE)
        tile_size = TILE_SIZE * max(1, _MIN_TILE_QUERIES // query_count)
        if self.matrix.device.type != "cpu":
            tile_size *= _ACCELERATOR_TILE_FACTOR
        if self.matrix.dtype == torch.float64:
            return tile_size, point_count  # No precision follows, so every tied point is listed.
        return tile_size, get_max_candidates(point_count)
