"""The points as an operand of low-precision matrix products on a device, with a proven bound on their error."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from paperlib.abstention.error_bounds import MAX_SQUARED_NORM, compute_relative_error
from paperlib.inference.devices import DTYPES, get_widest_dtype

CPU = torch.device("cpu")
GROUP_SIZE = 64  # Points that are filtered out together, by their minimum score.
_MIN_UNSCALED_VARIANCE = 1e-12  # Below this, `UNDERFLOW_ERROR` could dominate the error bound.
_MAX_UNCENTERED_RATIO = 16  # Of the mean's squared norm to the variance. The error bound grows with it.
_CHUNK_ELEMENTS = 2**17  # In one float64 temporary, which then stays in the cache.
_SAMPLE_SIZE = 512  # Points from which the center is estimated.


class ScoreMatrix(ABC):
    """Points of `shape` [m, n2] on `device`, centered and multiplied by `scale`, whose products are in `dtype`.

    Attributes:
        relative_error: The bound from `compute_relative_error`. Thresholds are computed in `bound_dtype`.
        squared_norms: Of the stored points, followed by zeros up to a multiple of `GROUP_SIZE`.
    """

    scale: float

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.point_count, n2 = shape
        self.device = device
        self.dtype = dtype
        self.accumulator_dtype = torch.promote_types(dtype, torch.float32)
        self.bound_dtype = get_widest_dtype(device, torch.float64)
        accumulator_eps = torch.finfo(self.accumulator_dtype).eps
        self.relative_error = compute_relative_error(n2, torch.finfo(dtype).eps, accumulator_eps)
        padded_count = self.point_count + -self.point_count % GROUP_SIZE
        self.squared_norms = torch.zeros(padded_count, dtype=self.bound_dtype, device=device)

    @abstractmethod
    def convert_queries(self, queries: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Return `queries` as an operand, their squared norms, and a mask of those whose scores could overflow."""

    @abstractmethod
    def compute_scores(self, query_values: Tensor, tile: slice, biases: Tensor) -> Tensor:
        """Return `biases` − 2q·z for the points in `tile`. The biases of the padding are ∞."""

    def has_too_long_point(self) -> bool:
        """Return whether a point's scores could overflow."""
        return not self.squared_norms.max() <= MAX_SQUARED_NORM


class PointMatrix(ScoreMatrix):
    """Holds `points` in `precision`, as `values` = (points − `center`) · `scale`.

    Centering the data keeps the norms and so the error bound small, whatever its offset. On the CPU, points that need
    no centering, scaling or conversion are not copied.
    """

    def __init__(self, points: np.ndarray, precision: str, device: torch.device = CPU) -> None:
        super().__init__(points.shape, DTYPES[precision], device)
        sample = points[:: max(1, len(points) // _SAMPLE_SIZE)]
        mean = sample.mean(0, dtype=np.float64)
        if not self._store_unchanged(points, sample, mean):
            self._store_centered(points, mean)

    def convert_queries(self, queries: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        values, squared_norms = self._center(queries)
        overflowed = squared_norms > MAX_SQUARED_NORM
        values[overflowed] = 0
        squared_norms[overflowed] = 0
        return values.to(self.device), squared_norms.to(self.bound_dtype).to(self.device), overflowed.to(self.device)

    def compute_scores(self, query_values: Tensor, tile: slice, biases: Tensor) -> Tensor:
        points = self.values[tile]
        scores = query_values.new_empty(len(query_values), len(biases))
        scores[:, len(points) :].fill_(torch.inf)
        torch.addmm(biases[: len(points)], query_values, points.T, alpha=-2, out=scores[:, : len(points)])
        return scores

    def _store_unchanged(self, points: np.ndarray, sample: np.ndarray, mean: np.ndarray) -> bool:
        """Use `points` as they are, if that is safe and keeps the error bound small. Return whether it did."""
        if not points.flags.carray or torch.from_numpy(points).dtype != self.dtype:
            return False
        squared_offset = np.square(mean).sum()
        variance = np.einsum("ij,ij->", sample, sample, dtype=np.float64) / len(sample) - squared_offset
        if variance < max(_MIN_UNSCALED_VARIANCE, squared_offset / _MAX_UNCENTERED_RATIO):
            return False
        self.center = np.zeros_like(mean)
        self.scale = 1.0
        self.values = torch.from_numpy(points).to(self.device)
        self.squared_norms[: len(points)] = torch.linalg.vector_norm(self.values, dim=1).to(self.bound_dtype).square()
        return not self.has_too_long_point()

    def _store_centered(self, points: np.ndarray, center: np.ndarray) -> None:
        self.center = center
        max_offset = max(float((points.max(0) - center).max()), float((center - points.min(0)).max()))
        self.scale = 1 / max(max_offset, 1e-100)
        # NumPy requests huge pages for a large array, so filling it causes fewer page faults than with `torch.empty`.
        storage = np.empty((len(points), points.shape[1] * self.dtype.itemsize), np.uint8)
        values = torch.from_numpy(storage).view(self.dtype)
        squared_norms = torch.empty(len(points), dtype=self.bound_dtype, device=CPU)
        chunk_size = max(1, _CHUNK_ELEMENTS // points.shape[1])
        for start in range(0, len(points), chunk_size):
            chunk = slice(start, start + chunk_size)
            values[chunk], squared_norms[chunk] = self._center(points[chunk])
        self.values = values.to(self.device)
        self.squared_norms[: len(points)] = squared_norms.to(self.device)

    def _center(self, vectors: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the centered and scaled `vectors` in `dtype`, and their squared norms in float64, on the CPU."""
        centered = torch.from_numpy(np.subtract(vectors, self.center, order="C")).mul_(self.scale)
        return centered.to(self.dtype), torch.linalg.vector_norm(centered, dim=1).square_()


def select_scores(group_scores: Tensor, is_group_selected: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the row, point index and value of each score that is at most its row's threshold.

    Args:
        group_scores: Shape [rows, groups, `GROUP_SIZE`].
        is_group_selected: Shape [rows, groups]. Only these groups are read.
        thresholds: Shape [rows].
    """
    rows, groups = torch.nonzero(is_group_selected, as_tuple=True)
    member_scores = group_scores[rows, groups].to(thresholds.dtype)
    pairs, members = torch.nonzero(member_scores <= thresholds[rows, None], as_tuple=True)
    return rows[pairs], groups[pairs] * GROUP_SIZE + members, member_scores[pairs, members]
