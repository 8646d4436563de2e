"""Robust error against abstention, for every τ at once, from two numbers per point. Pure NumPy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paperlib.errors import PaperlibError
from paperlib.utils.stats import Estimate, estimate_proportion
from paperlib.utils.typing import FloatArray
from paperlib.utils.validation import check_non_negative, check_positive, check_probability


@dataclass(frozen=True)
class Rates:
    """The paper's three rates at one τ, with 95% intervals over points and their subspaces.

    Attributes:
        natural_error: The fraction of unperturbed points that get a wrong label.
        robust_error: The fraction of points for which the adversary can cause a wrong label.
        abstention: The fraction of unperturbed points on which the classifier abstains.
    """

    natural_error: Estimate
    robust_error: Estimate
    abstention: Estimate


@dataclass(frozen=True, eq=False)
class Tradeoff:
    """The error and abstention rates of Algorithm 1 on a set of points, at one σ, as functions of τ.

    Indexing with a slice or an array selects points.

    Args:
        distance: Each point's distance to its nearest training point. The classifier predicts when τ exceeds it.
        critical: The threshold above which the attack along the point's own random subspace succeeds.
        wrong: Whether the nearest training point has another class.
        rival: The distance to the nearest training point of another class.
    """

    distance: FloatArray
    critical: FloatArray
    wrong: NDArray[np.bool_]
    rival: FloatArray

    @classmethod
    def from_arrays(
        cls, distance: ArrayLike, critical: ArrayLike, wrong: ArrayLike = False, rival: ArrayLike = math.nan
    ) -> Self:
        """Validate the fields and build a `Tradeoff`.

        Args:
            distance: Non-negative, of shape [points].
            critical: Non-negative, of shape [points].
            wrong: One boolean, or one per point.
            rival: One distance, or one per point.

        Returns:
            The trade-off, with `critical` at most `distance` where `wrong`.
        """
        distance = np.asarray(distance, dtype=np.float64)
        critical = np.asarray(critical, dtype=np.float64)
        if distance.ndim != 1 or distance.shape != critical.shape or not distance.size:
            raise PaperlibError(
                f"distance and critical must both have shape (points,), got {distance.shape} and {critical.shape}"
            )
        if not ((distance >= 0) & (critical >= 0)).all():
            raise PaperlibError(
                f"distance and critical must not be negative or NaN, got minima {distance.min()} and {critical.min()}"
            )
        wrong = np.broadcast_to(np.asarray(wrong, dtype=bool), distance.shape)
        # A zero perturbation is an attack too, and rounding must not hide it.
        critical = np.where(wrong, np.minimum(critical, distance), critical)
        return cls(distance, critical, wrong, np.broadcast_to(np.asarray(rival, dtype=np.float64), distance.shape))

    @classmethod
    def concatenate(cls, tradeoffs: Sequence["Tradeoff"]) -> Self:
        """Pool the points of several trade-offs.

        Args:
            tradeoffs: One or more trade-offs.

        Returns:
            The trade-off of all their points, in order.
        """
        return cls(
            np.concatenate([tradeoff.distance for tradeoff in tradeoffs]),
            np.concatenate([tradeoff.critical for tradeoff in tradeoffs]),
            np.concatenate([tradeoff.wrong for tradeoff in tradeoffs]),
            np.concatenate([tradeoff.rival for tradeoff in tradeoffs]),
        )

    def __len__(self) -> int:
        return len(self.distance)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(self.distance[rows], self.critical[rows], self.wrong[rows], self.rival[rows])

    def natural_error(self, tau: ArrayLike) -> FloatArray:
        """Compute E_nat, the fraction of points that are misclassified without an attack.

        Args:
            tau: One threshold, or an array of them.

        Returns:
            The fraction at each threshold. An abstention is not an error.
        """
        return _count_below(self.distance[self.wrong], tau) / len(self)

    def robust_error(self, tau: ArrayLike) -> FloatArray:
        """Compute E_adv, the fraction of points on which the attack causes a wrong prediction.

        Args:
            tau: One threshold, or an array of them.

        Returns:
            The fraction at each threshold.
        """
        return _count_below(self.critical, tau) / len(self)

    def abstention(self, tau: ArrayLike) -> FloatArray:
        """Compute D_nat, the fraction of points on which the classifier abstains without an attack.

        Args:
            tau: One threshold, or an array of them.

        Returns:
            The fraction at each threshold.
        """
        return (len(self) - _count_below(self.distance, tau)) / len(self)

    def loss(self, tau: ArrayLike, cost: float) -> FloatArray:
        """Compute the paper's objective g = E_adv + c·D_nat.

        Args:
            tau: One threshold, or an array of them.
            cost: c, the cost of an abstention relative to an error. Positive.

        Returns:
            The loss at each threshold.
        """
        return self.robust_error(tau) + check_positive("cost", cost) * self.abstention(tau)

    def compute_mean_loss(self, low: float, width: float, cost: float) -> float:
        """Average the loss over an interval of thresholds, which is the comparator in a regret bound.

        Args:
            low: The start of the interval.
            width: Its length.
            cost: The cost of an abstention relative to an error.

        Returns:
            The exact mean of `loss` over the interval.
        """
        error_fractions = np.clip((low + width - self.critical) / width, 0, 1)
        abstention_fractions = np.clip((self.distance - low) / width, 0, 1)
        return float(np.mean(error_fractions + cost * abstention_fractions))

    def at(self, tau: float) -> Rates:
        """Estimate the three rates at one threshold.

        Args:
            tau: The threshold, which may be ∞.

        Returns:
            `natural_error`, `robust_error` and `abstention`, each with a `value` and a 95% interval `low` to `high`.
        """
        if tau != math.inf:
            tau = check_non_negative("tau", tau)
        is_predicted = self.distance < tau
        return Rates(
            estimate_proportion(is_predicted & self.wrong),
            estimate_proportion(self.critical < tau),
            estimate_proportion(~is_predicted),
        )

    def list_thresholds(self, tau_max: float = math.inf) -> FloatArray:
        """List thresholds at which the rates take all of their values.

        Args:
            tau_max: The largest threshold to consider.

        Returns:
            0, then the midpoint of each interval on which all three rates are constant, in increasing order.
        """
        starts = np.unique(np.concatenate([[0], self.distance, self.critical]))
        starts = starts[starts < tau_max]
        ends = np.append(starts[1:], min(tau_max, 1.1 * starts[-1] or 1))
        # An interval excludes its start, which a rounded midpoint could equal.
        return np.append(0, np.maximum((starts + ends) / 2, np.nextafter(starts, np.inf)))

    def best_tau(self, cost: float, tau_max: float = math.inf) -> float:
        """Find the threshold that minimizes `loss` on these points.

        Args:
            cost: The cost of an abstention relative to an error. Positive.
            tau_max: The largest threshold to consider.

        Returns:
            The smallest of `list_thresholds` that attains the minimum.
        """
        taus = self.list_thresholds(tau_max)
        return float(taus[self.loss(taus, cost).argmin()])

    def tau_for_abstention(self, budget: float) -> float:
        """Find the smallest threshold that abstains on a new point with probability at most `budget`.

        If the new point is exchangeable with these n, its distance is equally likely to have any rank among n + 1.
        So the probability is exact, up to ties. It is an average over the draw of all n + 1 points.

        Args:
            budget: The largest abstention probability allowed, strictly between 0 and 1.

        Returns:
            The threshold.

        Raises:
            PaperlibError: If there are fewer than 1/`budget` − 1 points, or no training point was kept.
        """
        rank = math.floor(check_probability("budget", budget) * (len(self) + 1) + 1e-9)  # From the largest distance.
        if not rank:
            min_count = np.ceil(1 / budget - 1)
            raise PaperlibError(
                f"a budget of {budget:g} needs at least {min_count:,.0f} validation points, got {len(self):,}"
            )
        quantile = np.sort(self.distance)[-min(rank, len(self))]
        if quantile == math.inf:
            raise PaperlibError("sigma deletes every training point, so every threshold abstains")
        return float(np.nextafter(quantile, np.inf))


def _count_below(values: FloatArray, tau: ArrayLike) -> np.ndarray:
    """Count the `values` strictly below each threshold in `tau`."""
    taus = np.asarray(tau, dtype=np.float64)
    if not (taus >= 0).all():
        raise PaperlibError(f"tau must not be negative or NaN, got {taus.min()}")
    return np.searchsorted(np.sort(values), taus)
