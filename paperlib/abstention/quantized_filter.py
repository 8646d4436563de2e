"""A cheaper filter, on points rounded to 8-bit integers. Their products are exact, and twice as fast as float32's."""

import logging
from functools import cache

import numpy as np
import torch
from torch import Tensor

from paperlib.abstention.embedding_filter import EmbeddingFilter
from paperlib.abstention.low_precision_filter import TILE_SIZE, LowPrecisionFilter
from paperlib.abstention.point_matrix import CPU, ScoreMatrix
from paperlib.errors import get_first_line
from paperlib.utils.typing import FloatArray

_logger = logging.getLogger(__name__)

_MAX_POINT_LEVEL = 127
# AVX2 adds pairs of products in 16 bits, with saturation. With queries of 7 bits, 2 · 127 · 127 fits.
_MAX_QUERY_LEVEL = 63
_QUERY_ZERO_POINT = 64
_UNCLIPPED_FRACTION = 0.9999  # Of the sample's coordinates. Clipping a few makes the steps of all others finer.
_SAMPLE_SIZE = 256
_MIN_STEP = 1e-15
_ZERO_POINT_ERROR = 0.1  # In steps. It covers a kernel that rounds to float32 before it subtracts the zero point.
_CHUNK_ELEMENTS = 2**18  # In one temporary, which then stays in the cache.


class QuantizedFilter(EmbeddingFilter):
    """Embeds each vector by rounding it. That changes a distance by at most the two residuals, which are measured."""

    def __init__(self, points: np.ndarray, center: np.ndarray) -> None:
        super().__init__(points, center, error_factor=1)
        offsets = np.abs(points[:: max(1, len(points) // _SAMPLE_SIZE)] - self.center)
        step = max(float(np.quantile(offsets, _UNCLIPPED_FRACTION)) / _MAX_QUERY_LEVEL, _MIN_STEP)
        self.matrix = _QuantizedMatrix(self.points, self.center, 1 / step)
        self.inner_filter = LowPrecisionFilter(self.matrix)

    def embed_queries(self, queries: np.ndarray) -> tuple[np.ndarray, FloatArray]:
        scaled = np.subtract(queries, self.center, dtype=np.float64) * self.matrix.scale
        levels = scaled.round().clip(-_MAX_QUERY_LEVEL, _MAX_QUERY_LEVEL)
        residuals = np.linalg.norm(scaled - levels, axis=1) + self.matrix.max_residual + _ZERO_POINT_ERROR
        return levels, residuals / self.matrix.scale


class _QuantizedMatrix(ScoreMatrix):
    """Holds each of (`points` − `center`) · `scale` as integer levels times a step of its own.

    Attributes:
        max_residual: The largest distance by which that moves a point.
    """

    def __init__(self, points: np.ndarray, center: np.ndarray, scale: float) -> None:
        super().__init__(points.shape, torch.float32, CPU)
        self.scale = scale
        self.steps = torch.ones(len(self.squared_norms), dtype=torch.float32, device=CPU)
        self.packed_tiles = []
        residuals = torch.empty(len(points), dtype=torch.float64, device=CPU)
        n2 = points.shape[1]
        chunk_size = max(1, _CHUNK_ELEMENTS // n2)
        for tile_start in range(0, len(points), TILE_SIZE):
            tile_stop = min(tile_start + TILE_SIZE, len(points))
            tile_levels = torch.zeros(len(self.steps[tile_start:][:TILE_SIZE]), n2, dtype=torch.int8, device=CPU)
            for start in range(tile_start, tile_stop, chunk_size):
                chunk = slice(start, min(start + chunk_size, tile_stop))
                scaled = (torch.from_numpy(points[chunk]) - torch.from_numpy(center)).mul_(scale)
                self.steps[chunk] = (scaled.abs().amax(1) / _MAX_POINT_LEVEL).clamp(min=_MIN_STEP)
                steps = self.steps[chunk, None]
                levels = (scaled / steps).round_()
                tile_levels[start - tile_start : chunk.stop - tile_start] = levels
                rounded = levels.mul_(steps)
                self.squared_norms[chunk] = torch.linalg.vector_norm(rounded, dim=1).square()
                residuals[chunk] = torch.linalg.vector_norm(scaled.sub_(rounded), dim=1)
            self.packed_tiles.append(torch.ops.onednn.qlinear_prepack(tile_levels, None))
        self.max_residual = float(residuals.max())
        self.is_too_long = self.has_too_long_point()

    def convert_queries(self, queries: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Take the levels that `QuantizedFilter.embed_queries` returns."""
        levels = torch.from_numpy(queries)
        overflowed = torch.full((len(queries),), self.is_too_long, device=CPU)
        return (levels + _QUERY_ZERO_POINT).to(torch.uint8), levels.square().sum(1), overflowed

    def compute_scores(self, query_values: Tensor, tile: slice, biases: Tensor) -> Tensor:
        return _multiply_int8(query_values, self.packed_tiles[tile.start // TILE_SIZE], -2 * self.steps[tile], biases)


def _multiply_int8(query_values: Tensor, packed_points: Tensor, point_scales: Tensor, biases: Tensor) -> Tensor:
    """Return (`query_values` − the zero point) · pointsᵀ · `point_scales` + `biases`, in float32."""
    queries = query_values, 1.0, _QUERY_ZERO_POINT
    points = packed_points, point_scales, torch.zeros_like(point_scales, dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise(*queries, *points, biases, 1.0, 0, torch.float32, "none", [], "")


@cache
def has_exact_int8_product() -> bool:
    """Return whether this is an x86 CPU on which oneDNN's product, which is private to torch, is exact."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    rng = np.random.default_rng(0)
    queries = rng.choice([-_MAX_QUERY_LEVEL, 1, _MAX_QUERY_LEVEL], (64, 256))
    points = rng.choice([-_MAX_POINT_LEVEL, 1, _MAX_POINT_LEVEL], (128, 256))
    scales = np.resize(np.float32([-2, -0.5, -1]), len(points))
    biases = np.resize(np.float32([3, np.inf]), len(points))
    try:
        packed_points = torch.ops.onednn.qlinear_prepack(torch.from_numpy(points.astype(np.int8)), None)
        query_values = torch.from_numpy((queries + _QUERY_ZERO_POINT).astype(np.uint8))
        scores = _multiply_int8(query_values, packed_points, torch.from_numpy(scales), torch.from_numpy(biases))
    except (AttributeError, RuntimeError) as error:
        _logger.debug("Searching without int8: %s", get_first_line(error))
        return False
    return np.array_equal(scores.numpy(), queries @ points.T * scales + biases)
