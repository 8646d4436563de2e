"""The preprocessing step of Algorithm 1: remove every training point within σ of another class."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from paperlib.abstention.search import NeighborSearch
from paperlib.utils.typing import FloatArray, IntArray
from paperlib.utils.validation import check_non_negative

if TYPE_CHECKING:
    from paperlib.inference.devices import DeviceLike


class OutlierFilter:
    """Selects, for any σ, the rows of `points` [m, n2] that Algorithm 1 keeps. Their classes are `class_indices`."""

    def __init__(self, points: np.ndarray, class_indices: IntArray, device: "DeviceLike" = "cpu") -> None:
        self.points = points
        self.class_indices = class_indices
        self.device = device

    @cached_property
    def separation(self) -> FloatArray:
        """Each point's distance to the nearest point of another class, which is the largest σ that keeps it."""
        search = NeighborSearch(self.points, self.class_indices, self.device)
        return search.find_nearest(self.points, self.class_indices)[0]

    def get_kept_mask(self, sigma: float) -> NDArray[np.bool_]:
        """Return whether each point is kept at `sigma`. A `sigma` of 0 needs no search."""
        if check_non_negative("sigma", sigma) == 0:
            return np.ones(len(self.points), bool)
        return self.separation >= sigma
