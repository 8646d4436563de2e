"""Choosing the first filter of a large search on the CPU, by estimating each one's cost on a few of its queries."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from paperlib.abstention.embedding_filter import MAX_MAGNITUDE, EmbeddingFilter
from paperlib.abstention.low_precision_filter import ExcludedClasses, list_precisions
from paperlib.abstention.projection_filter import ProjectionFilter
from paperlib.abstention.quantized_filter import QuantizedFilter, has_exact_int8_product

_MAX_FEATURES = 2048
_SAMPLE_SIZE = 2048  # Points from which the principal axes and the costs are estimated.
_PROBE_COUNT = 32  # Queries on which the costs are estimated.
_MAX_PROBED_POINTS = 2**16  # Points among which a probe's nearest is found. A subset overestimates the costs.
_POINT_CHUNK_SIZE = 1024
# Costs are in multiplications of a float32 matrix product, for each pair of a query and a point.
_CANDIDATE_COST = 150  # Measuring one pair alone takes as long as this many pairs in a float32 matrix product.
_QUANTIZATION_COST = 100  # And quantizing one point as long as this many.
_OVERFLOW_FRACTION = 0.03  # If a probe keeps this fraction of the points, some other query will overflow.


def plan_filter(points: np.ndarray, queries: np.ndarray, excluded_classes: ExcludedClasses) -> EmbeddingFilter | None:
    """Build the filter that is cheapest for `queries`, set-up included. Return None if the full product is cheaper."""
    n2 = points.shape[1]
    points = np.require(points, None, ["C", "W"])
    if not 8 <= n2 <= _MAX_FEATURES or max(map(abs, torch.from_numpy(points).aminmax())) >= MAX_MAGNITUDE:
        return None
    sample_rows = slice(None, None, max(1, len(points) // _SAMPLE_SIZE))
    probe_rows = slice(None, None, max(1, len(queries) // _PROBE_COUNT))
    center = points[sample_rows].mean(0, np.float64)
    sample = torch.from_numpy(points[sample_rows] - center)
    probes = torch.from_numpy(queries[probe_rows] - center)
    probe_classes = None if excluded_classes is None else (excluded_classes[0][probe_rows], excluded_classes[1])
    nearest_distances = _estimate_nearest_distances(probes, points, center, probe_classes)
    has_bf16 = list_precisions()[0] == "bf16"

    def estimate_candidate_cost(distances: Tensor) -> float:
        is_candidate = distances <= nearest_distances[:, None]
        if probe_classes is not None:
            is_candidate &= torch.from_numpy(probe_classes[0][:, None] != probe_classes[1][sample_rows])
        fractions = is_candidate.float().mean(1)
        # A query that overflows needs the full-width filter, which must then be built.
        overflow_cost = n2 if (fractions > _OVERFLOW_FRACTION).any() else 0
        return _CANDIDATE_COST * n2 * (4 if has_bf16 else 1) * float(fractions.mean()) + overflow_cost

    options: list[tuple[float, Callable[[], EmbeddingFilter | None]]] = [(n2, lambda: None)]
    if not has_bf16 and has_exact_int8_product():
        probe_values = queries[probe_rows].clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        _, distortions = QuantizedFilter(points[sample_rows], center).embed_queries(probe_values)
        cost = n2 * (0.5 + _QUANTIZATION_COST / len(queries))
        cost += estimate_candidate_cost(torch.cdist(probes, sample) - torch.from_numpy(distortions)[:, None])
        options.append((cost, partial(QuantizedFilter, points, center)))
    axes = torch.linalg.eigh(sample.T @ sample)[1].flip(1)[:, : n2 // 2]
    projected_sample = sample @ axes
    projected_probes = probes @ axes
    for width in filter(None, (n2 // 16, n2 // 8, n2 // 4, 3 * n2 // 8, n2 // 2)):
        cost = width * (1 + n2 / len(queries))
        cost += estimate_candidate_cost(torch.cdist(projected_probes[:, :width], projected_sample[:, :width]))
        options.append((cost, partial(ProjectionFilter, points, center, axes[:, :width].numpy())))
    _, build_filter = min(options, key=lambda option: option[0])
    return build_filter()


def _estimate_nearest_distances(
    centered_queries: Tensor, points: np.ndarray, center: np.ndarray, excluded_classes: ExcludedClasses
) -> Tensor:
    """Return each query's distance to its nearest point, with no bound on the error."""
    center = center.astype(points.dtype)
    stride = math.ceil(len(points) / _MAX_PROBED_POINTS)
    chunk_minima = []
    for start in range(0, len(points), stride * _POINT_CHUNK_SIZE):
        chunk = slice(start, start + stride * _POINT_CHUNK_SIZE, stride)
        centered_points = torch.from_numpy(points[chunk] - center)
        distances = torch.cdist(centered_queries.to(centered_points.dtype), centered_points)
        if excluded_classes is not None:
            distances[torch.from_numpy(excluded_classes[0][:, None] == excluded_classes[1][chunk])] = torch.inf
        chunk_minima.append(distances.amin(1))
    return torch.stack(chunk_minima).amin(0)
