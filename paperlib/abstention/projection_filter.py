"""A cheaper filter, on the points' leading principal axes. A projection never increases a distance."""

import numpy as np
import torch

from paperlib.abstention.embedding_filter import EmbeddingFilter
from paperlib.abstention.low_precision_filter import LowPrecisionFilter, list_precisions
from paperlib.abstention.point_matrix import PointMatrix
from paperlib.inference.devices import force_ieee_float32
from paperlib.utils.typing import FloatArray

_POINT_CHUNK_SIZE = 4096


class ProjectionFilter(EmbeddingFilter):
    """Embeds the points by their coordinates along `axes` [n2, width], which are orthonormal."""

    def __init__(self, points: np.ndarray, center: np.ndarray, axes: np.ndarray) -> None:
        super().__init__(points, center, error_factor=axes.shape[1] ** 0.5)
        self.axes = axes.astype(points.dtype)
        self.inner_filter = LowPrecisionFilter(PointMatrix(self._project(points), list_precisions()[0]))

    def embed_queries(self, queries: np.ndarray) -> tuple[np.ndarray, FloatArray]:
        return self._project(queries), np.zeros(len(queries))

    @force_ieee_float32()
    def _project(self, vectors: np.ndarray) -> np.ndarray:
        projected = np.empty((len(vectors), self.axes.shape[1]), np.result_type(vectors, self.axes))
        axes = torch.from_numpy(np.ascontiguousarray(self.axes, projected.dtype))
        for start in range(0, len(vectors), _POINT_CHUNK_SIZE):
            chunk = slice(start, start + _POINT_CHUNK_SIZE)
            torch.mm(torch.from_numpy(vectors[chunk] - self.center), axes, out=torch.from_numpy(projected[chunk]))
        return projected
