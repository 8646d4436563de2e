"""Confidence bounds, tests and interval estimates, in float64."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainc, betaincinv, ndtri

from paperlib.utils.typing import FloatArray

_QUANTILE_RTOL = 1e-7  # Of the probability. Rounding the quantile to float64 costs up to this much at n = 10⁹.
_TAIL_PROBABILITY = 0.025  # On each side of a 95% confidence interval.
_NORMAL_QUANTILE = 1.96  # The standard normal quantile for that tail.

# The results of `Estimate.verdict`.
HOLDS = "holds"
FAILS = "does not hold"
UNDECIDED = "too close to call"


def invert_beta_cdf(a: ArrayLike, b: ArrayLike, probability: ArrayLike) -> FloatArray:
    """Return the x with `betainc(a, b, x)` = `probability`, verified against that equation.

    SciPy's `betaincinv` is wrong for some arguments, such as a or b = 1000. Those are solved again by bisection.
    """
    a, b, probability = np.broadcast_arrays(a, b, probability)
    quantile = np.asarray(betaincinv(a, b, probability))
    residual = np.abs(betainc(a, b, quantile) - probability)
    failed = ~(residual <= _QUANTILE_RTOL * probability)  # A NaN residual fails too.
    if failed.any():
        quantile[failed] = _bisect_beta_cdf(a[failed], b[failed], probability[failed])
    return quantile


def _bisect_beta_cdf(a: NDArray, b: NDArray, probability: NDArray) -> FloatArray:
    """Return the largest float64 x with `betainc(a, b, x)` ≤ `probability`.

    Positive floats sort like their bit patterns, so each step determines one bit.
    """
    bits = np.zeros(len(a), np.int64)
    for bit_index in reversed(range(62)):
        candidate = bits | (1 << bit_index)
        bits = np.where(betainc(a, b, candidate.view(np.float64)) <= probability, candidate, bits)
    return bits.view(np.float64)


def compute_lower_bound(k: ArrayLike, n: ArrayLike, alpha: ArrayLike) -> FloatArray:
    """Return the one-sided Clopper–Pearson lower bound on p, given `k` successes in `n` trials.

    For k ~ Binomial(n, p), the bound exceeds p with probability at most `alpha`. The arguments broadcast.
    """
    k, n, alpha = np.broadcast_arrays(np.asarray(k, dtype=np.float64), np.asarray(n, dtype=np.float64), alpha)
    bounds = np.zeros(k.shape)
    is_positive = k > 0  # The beta distribution is undefined at k = 0, where the bound is 0.
    bounds[is_positive] = invert_beta_cdf(k[is_positive], (n - k + 1)[is_positive], alpha[is_positive])
    return bounds


def approximate_beta_quantile(a: NDArray, b: NDArray, z_score: NDArray) -> FloatArray:
    """Approximate the quantile of Beta(`a`, `b`) at Φ(`z_score`), in closed form. It is for forecasts only.

    This is Paulson's approximation: the variable is A / (A + B) for gamma variables A and B, whose cube roots are
    nearly normal. A quantile beyond the range of that model is 0 or 1.
    """
    a_variance = 1 / (9 * a)
    b_variance = 1 / (9 * b)
    a_mean = 1 - a_variance
    b_mean = 1 - b_variance
    # The ratio r of the cube roots of B/b and A/a solves r·a_mean − b_mean = −z·√(b_variance + r²·a_variance).
    # Each tail takes the form of that quadratic's root that has no cancellation.
    a_term = a_mean**2 - z_score**2 * a_variance
    b_term = b_mean**2 - z_score**2 * b_variance
    discriminant = np.maximum(a_variance * b_mean**2 + b_variance * a_term, 0)
    mixed_term = a_mean * b_mean + np.abs(z_score) * np.sqrt(discriminant)
    is_upper_tail = z_score > 0
    numerator = np.where(is_upper_tail, np.maximum(b_term, 0), mixed_term)
    denominator = np.where(is_upper_tail, mixed_term, np.maximum(a_term, 0))
    a_weight = a * denominator**3
    return a_weight / (a_weight + b * numerator**3)


def approximate_lower_bound(k: ArrayLike, n: ArrayLike, alpha: ArrayLike) -> FloatArray:
    """Approximate `compute_lower_bound` at a small fraction of its cost. It is for forecasts, and certifies nothing."""
    k = np.asarray(k, dtype=np.float64)
    positive_k = np.maximum(k, 1)
    return np.where(k > 0, approximate_beta_quantile(positive_k, n - positive_k + 1, ndtri(alpha)), 0)


def compute_upper_bound(k: ArrayLike, n: ArrayLike, alpha: ArrayLike) -> FloatArray:
    """Return the one-sided Clopper–Pearson upper bound, which is below p with probability at most `alpha`."""
    return 1 - compute_lower_bound(np.asarray(n) - np.asarray(k), n, alpha)


def compute_tie_p_value(top_count: ArrayLike, runner_up_count: ArrayLike) -> FloatArray:
    """Return the two-sided binomial p-value of the hypothesis that the two leading classes are equally likely.

    Requires `top_count` ≥ `runner_up_count`.
    """
    return np.minimum(1.0, 2 * betainc(np.maximum(top_count, 1e-9), np.add(runner_up_count, 1), 0.5))


@dataclass(frozen=True)
class Estimate:
    """A point estimate `value` with its 95% confidence interval [`low`, `high`]."""

    value: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def verdict(self, above: float = 0.0, below: float = math.inf) -> str:
        """Test the claim that `above` < true value < `below`.

        Returns:
            HOLDS if the claim is true for the entire confidence interval, FAILS if it is false for the entire
            interval, and UNDECIDED otherwise. An interval of NaN is UNDECIDED.
        """
        if above < self.low and self.high < below:
            return HOLDS
        if self.high <= above or below <= self.low:
            return FAILS
        return UNDECIDED


def estimate_proportion(outcomes: NDArray[np.bool_]) -> Estimate:
    """Estimate the probability of True from independent `outcomes`, with a Clopper–Pearson interval."""
    k = int(outcomes.sum())
    n = len(outcomes)
    low = float(compute_lower_bound(k, n, _TAIL_PROBABILITY))
    high = float(compute_upper_bound(k, n, _TAIL_PROBABILITY))
    return Estimate(k / n, low, high)


def estimate_mean(values: FloatArray) -> Estimate:
    """Estimate the mean of independent `values`, with a normal interval. The interval is NaN for a single value."""
    mean = float(values.mean())
    if len(values) < 2:
        return Estimate(mean, math.nan, math.nan)
    half_width = _NORMAL_QUANTILE * float(values.std(ddof=1)) / math.sqrt(len(values))
    return Estimate(mean, mean - half_width, mean + half_width)
