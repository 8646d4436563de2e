"""Checking the filters on an accelerator against float64 on the host, before their results are trusted."""

from functools import cache

import numpy as np
import torch

from paperlib.abstention.hull_filter import find_line_candidates
from paperlib.abstention.low_precision_filter import Candidates, LowPrecisionFilter
from paperlib.abstention.point_matrix import PointMatrix
from paperlib.inference.devices import force_ieee_float32

_POINT_COUNT = 1000  # Not a multiple of the group size, so that the padding is checked too.
_QUERY_COUNT = 128
_FEATURE_COUNT = 128


@cache
def check_filters(device: torch.device) -> None:
    """Raise RuntimeError unless `device` multiplies in full float32, and both filters keep the points that they must.

    A device that passes is checked only once in a process.
    """
    rng = np.random.default_rng(0)
    points = rng.standard_normal((_POINT_COUNT, _FEATURE_COUNT), np.float32)
    queries, directions = rng.standard_normal((2, _QUERY_COUNT, _FEATURE_COUNT))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    point_classes = np.arange(_POINT_COUNT) % 3
    query_classes = np.arange(_QUERY_COUNT) % 3
    matrix = PointMatrix(points, "fp32", device)
    _check_full_precision(matrix)

    s = np.square(points, dtype=np.float64).sum(1) - 2 * queries @ points.T
    a = directions @ points.T
    rival_indices = np.where(query_classes[:, None] != point_classes, s, np.inf).argmin(1)
    candidates = LowPrecisionFilter(matrix).find_candidates(queries, (query_classes, point_classes))
    _check_candidates("the search", candidates, rival_indices[None])
    nearest_indices = [(s - 2 * t * a).argmin(1) for t in (-1e6, -30, -5, 0, 5, 30, 1e6)]
    candidates = find_line_candidates(matrix, queries, directions, query_classes, point_classes)
    _check_candidates("the line attack", candidates, np.array([rival_indices, *nearest_indices]))


@force_ieee_float32()
def _check_full_precision(matrix: PointMatrix) -> None:
    """Detect TF32, which an environment variable can force. In float32, a product with the identity is exact."""
    identity = torch.eye(_FEATURE_COUNT, dtype=matrix.dtype, device=matrix.device)
    error = float((torch.mm(identity, matrix.values.T) - matrix.values.T).abs().max())
    if error != 0:
        raise RuntimeError(f"a float32 product with the identity has an error of {error:.3g}, expected 0")


def _check_candidates(description: str, candidates: Candidates, expected_indices: np.ndarray) -> None:
    """Raise RuntimeError unless each query's candidates include its column of `expected_indices`."""
    is_candidate = np.zeros((_QUERY_COUNT, _POINT_COUNT), bool)
    is_candidate[candidates.query_indices, candidates.point_indices] = True
    missing_count = np.count_nonzero(~is_candidate[np.arange(_QUERY_COUNT), expected_indices])
    if missing_count:
        raise RuntimeError(f"the filter of {description} dropped {missing_count} nearest points, expected 0")
