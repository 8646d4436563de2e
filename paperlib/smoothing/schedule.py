"""The schedule of a group-sequential test, and the lower confidence bounds that it gives.

Soundness under early stopping rests on this module alone: its bounds hold wherever sampling stops.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paperlib.utils.stats import compute_lower_bound
from paperlib.utils.typing import FloatArray

BoundFunction = Callable[[ArrayLike, ArrayLike, ArrayLike], FloatArray]


@dataclass(frozen=True)
class Schedule:
    """The analyses of a group-sequential test of a probability p, fixed before any sample is drawn.

    `n0` samples select the class. Analysis j sees the first `sample_sizes[j]` of a separate stream of samples.
    It tests every candidate value of p at level `alpha_levels[j]`. It is also the primary analysis of the candidates
    in [`thresholds[j - 1]`, `thresholds[j]`), which it tests at `primary_level`. The thresholds are nondecreasing
    and end at 1, so each candidate has one primary analysis. Without thresholds, there are no primary tests.

    By the union bound, the true p is rejected with probability at most `alpha`. A lower bound exceeds p only if p is
    rejected, so sampling may stop at any analysis, for any reason.
    """

    n0: int
    sample_sizes: tuple[int, ...]
    alpha_levels: tuple[float, ...]
    primary_level: float = 0.0
    thresholds: tuple[float, ...] = ()

    @property
    def alpha(self) -> float:
        """The sum of the levels at which any one candidate is tested."""
        return sum(self.alpha_levels) + self.primary_level

    def scale_levels(self, factor: float) -> Self:
        """Return this schedule with every level multiplied by `factor`."""
        alpha_levels = tuple(factor * level for level in self.alpha_levels)
        return replace(self, alpha_levels=alpha_levels, primary_level=factor * self.primary_level)

    def compute_running_bounds(self, counts: NDArray, compute_bound: BoundFunction = compute_lower_bound) -> FloatArray:
        """Return the lower confidence bound on p after each analysis. No bound decreases if a count increases.

        Args:
            counts: The number of successes [..., analyses], or -1 at an analysis that was not reached.
            compute_bound: The bound of a single test. A forecast may pass an approximation.

        Returns:
            Bounds [..., analyses], each from the counts up to its analysis. Every smaller candidate is rejected.
        """
        bounds = np.maximum.accumulate(compute_bound(counts, self.sample_sizes, self.alpha_levels), axis=-1)
        if not self.thresholds:
            return bounds
        interval_ends = np.array(self.thresholds)
        interval_starts = np.array([0, *self.thresholds[:-1]])
        # An analysis with an empty interval has no primary test to compute.
        primary_counts = np.where(interval_starts < interval_ends, counts, -1)
        primary_bounds = compute_bound(primary_counts, self.sample_sizes, self.primary_level)
        # The smallest candidate of each interval that its primary test does not reject, or 1 if it rejects them all.
        smallest_candidates = np.maximum(primary_bounds, interval_starts)
        smallest_candidates[smallest_candidates >= interval_ends] = 1
        # Candidates beyond an interval's end have had no primary test yet.
        return np.maximum(bounds, np.minimum(np.minimum.accumulate(smallest_candidates, axis=-1), interval_ends))

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, whose keys must not change."""
        stored = {"n0": self.n0, "looks": self.sample_sizes}
        if not self.thresholds:
            return stored | {"levels": self.alpha_levels}
        # There is no "levels" key, so a version without primary tests refuses these votes instead of misreading them.
        return stored | {
            "secondary_levels": self.alpha_levels,
            "primary_level": self.primary_level,
            "thresholds": self.thresholds,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Return the schedule whose `to_dict` is `stored`."""
        sample_sizes = tuple(stored["looks"])
        if "thresholds" not in stored:
            return cls(stored["n0"], sample_sizes, tuple(stored["levels"]))
        alpha_levels = tuple(stored["secondary_levels"])
        return cls(stored["n0"], sample_sizes, alpha_levels, stored["primary_level"], tuple(stored["thresholds"]))
