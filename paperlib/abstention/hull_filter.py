"""Filtering out points that are nearest nowhere on a query's line, by a batched Quickhull with a proven error bound.

In the notation of `attack`, only a point on the lower convex hull of the pairs (a, s) is ever nearest. Here a and s
omit the terms that are the same for every point.
"""

import numpy as np
import torch
from torch import Tensor

from paperlib.abstention.error_bounds import UNDERFLOW_ERROR
from paperlib.abstention.low_precision_filter import Candidates, get_max_candidates
from paperlib.abstention.point_matrix import GROUP_SIZE, PointMatrix, select_scores
from paperlib.inference.devices import force_ieee_float32
from paperlib.utils.typing import IntArray

# Pairs of a query and a point in one pass of Quickhull. On the CPU, its temporaries then stay in the cache.
_CPU_CHUNK_PAIRS = 2**19
_ACCELERATOR_CHUNK_PAIRS = 2**23
_MAX_CHORD_COUNT = 16
_TARGET_CANDIDATE_COUNT = 200  # For each query. Measuring this many is cheaper than doubling the chords.
_MAX_SLOPE = 1e20  # Any slope is sound, and with this one no height overflows.


@force_ieee_float32()
def find_line_candidates(
    matrix: PointMatrix, queries: np.ndarray, directions: np.ndarray, query_classes: IntArray, point_classes: IntArray
) -> Candidates:
    """Find every point that may be nearest somewhere on a query's line, or be the query's nearest of another class.

    Args:
        matrix: The points, in float32.
        queries: Shape [count, n2].
        directions: Shape [count, n2]. Each has length 1 or 0.
        query_classes: Shape [count].
        point_classes: Shape [m].

    Returns:
        The pairs, sorted by query and then by point.
    """
    point_count = matrix.point_count
    padding = len(matrix.squared_norms) - point_count
    query_values, squared_norms, overflowed = matrix.convert_queries(queries)
    direction_values = torch.tensor(directions, dtype=matrix.dtype, device="cpu").to(matrix.device)
    products = query_values.new_empty(2 * len(queries), point_count + padding)
    torch.mm(torch.cat([direction_values, -2 * query_values]), matrix.values.T, out=products[:, :point_count])
    products[len(queries) :] += matrix.squared_norms.to(matrix.dtype)
    products[:, point_count:] = products[:, point_count - 1, None]  # The padding repeats the last point.
    a, s = products.split(len(queries))
    max_squared_norm = matrix.squared_norms.max()
    # A norm whose square underflows is below the square root of `UNDERFLOW_ERROR`.
    a_error = (matrix.relative_error * (max_squared_norm + UNDERFLOW_ERROR).sqrt()).to(matrix.dtype)
    s_errors = (matrix.relative_error * (squared_norms + max_squared_norm) + UNDERFLOW_ERROR).to(matrix.dtype)
    device_query_classes = torch.tensor(query_classes, device=matrix.device)
    device_point_classes = torch.tensor(np.pad(point_classes, (0, padding), "edge"), device=matrix.device)

    chunk_pairs = _CPU_CHUNK_PAIRS if matrix.device.type == "cpu" else _ACCELERATOR_CHUNK_PAIRS
    chunk_size = max(1, chunk_pairs // point_count)
    pair_keys = []
    for start in range(0, len(queries), chunk_size):
        chunk = slice(start, start + chunk_size)
        is_true_class = device_query_classes[chunk, None] == device_point_classes
        selections = _select_points(a[chunk], s[chunk], a_error, s_errors[chunk], is_true_class)
        rows, indices = map(torch.cat, zip(*selections, strict=True))
        rows += start
        overflowed |= torch.bincount(rows, minlength=len(queries)) > get_max_candidates(point_count)
        pair_keys.append((rows * point_count + indices.clamp(max=point_count - 1))[~overflowed[rows]])
    query_indices, point_indices = np.divmod(np.unique(torch.cat(pair_keys).cpu().numpy()), point_count)
    return Candidates(query_indices, point_indices, overflowed.cpu().numpy())


def _select_points(
    a: Tensor, s: Tensor, a_error: Tensor, s_errors: Tensor, is_true_class: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Return lists of rows and point indices that together hold each row's candidates. `a` and `s` are [rows, m].

    A point is dropped if it is more than 2·`a_error` inside the range of a, and above every chord between pivots by
    more than the errors. Then two convex combinations of pivots, one on each side of it, both have a smaller exact s.
    One of them is nearer at every t ≥ 0, and the other at every t ≤ 0.
    """
    extremes = _Heights(torch.stack([a, -a, s, s.masked_fill(is_true_class, torch.inf)], 1))
    errors = torch.stack([a_error.expand_as(s_errors), a_error.expand_as(s_errors), s_errors, s_errors], 1)
    # If no point has another class, the last minimum is ∞, and must select nothing.
    extreme_points = extremes.select((extremes.group_minima.amin(2) + 2 * errors).nan_to_num(posinf=0))
    pivots = extremes.find_lowest()[:, :3]
    while True:
        pivot_a, order = a.gather(1, pivots).sort(1)
        pivot_s = s.gather(1, pivots.gather(1, order))
        widths = pivot_a.diff(dim=1)
        slopes = (pivot_s.diff(dim=1) / widths).clamp(-_MAX_SLOPE, _MAX_SLOPE).masked_fill(widths == 0, 0)
        heights = _Heights(torch.addcmul(s[:, None], slopes[..., None], a[:, None], value=-1))
        # The higher end bounds the whole chord, however its slope was rounded.
        thresholds = torch.maximum(pivot_s[:, :-1] - slopes * pivot_a[:, :-1], pivot_s[:, 1:] - slopes * pivot_a[:, 1:])
        thresholds += 2 * (s_errors[:, None] + slopes.abs() * a_error)
        thresholds.masked_fill_(widths == 0, -torch.inf)
        is_last_round = slopes.shape[1] >= _MAX_CHORD_COUNT
        # Each of these groups holds at least one candidate, and counting groups is cheaper.
        group_counts = (heights.group_minima <= thresholds[..., None]).sum((1, 2))
        if is_last_round or group_counts.max() <= _TARGET_CANDIDATE_COUNT:
            rows, indices = heights.select(thresholds)
            if is_last_round or torch.bincount(rows, minlength=1).max() <= _TARGET_CANDIDATE_COUNT:
                return [extreme_points, (rows, indices)]
        pivots = torch.cat([pivots, heights.find_lowest()], 1)


class _Heights:
    """The points' heights [rows, directions, m] along some directions of the (a, s) plane, in groups."""

    def __init__(self, heights: Tensor) -> None:
        self.groups = heights.unflatten(2, (-1, GROUP_SIZE))
        self.group_minima = self.groups.amin(3)

    def find_lowest(self) -> Tensor:
        """Return the index of the lowest point, with shape [rows, directions]."""
        groups = self.group_minima.argmin(2)
        members = self.groups.gather(2, groups[..., None, None].expand(-1, -1, 1, GROUP_SIZE))
        return groups * GROUP_SIZE + members[:, :, 0].argmin(2)

    def select(self, thresholds: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row and point index of each height at or below its `thresholds` [rows, directions]."""
        is_group_selected = (self.group_minima <= thresholds[..., None]).flatten(0, 1)
        rows, indices, _ = select_scores(self.groups.flatten(0, 1), is_group_selected, thresholds.flatten())
        return rows // thresholds.shape[1], indices
