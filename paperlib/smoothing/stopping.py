"""Stopping rules for group-sequential certification and prediction.

Soundness follows from the `Schedule` alone, whose sample sizes and significance levels are fixed before sampling.
A rule only chooses the interim analysis at which to stop, so a poor forecast costs time or radius, never validity.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from paperlib.smoothing.evidence import Evidence
from paperlib.smoothing.noise import CertifyingNoise, Noise
from paperlib.smoothing.norms import NORMS
from paperlib.smoothing.schedule import Schedule
from paperlib.smoothing.votes import ABSTAIN, StopReason, VoteCounts
from paperlib.utils.stats import (
    approximate_beta_quantile,
    approximate_lower_bound,
    compute_lower_bound,
    compute_upper_bound,
)
from paperlib.utils.typing import FloatArray, IntArray
from paperlib.utils.validation import (
    check_bool,
    check_choice,
    check_int,
    check_non_negative,
    check_positive,
    check_probability,
)

FIXED_BUDGET = "fixed budget"
MAX_SAMPLES = 10**9

# The constants of `MaxRadiusRule`. They were chosen on validation votes, and none affects soundness.
_FINE_OCTAVE_COUNT = 5  # From n / 2⁵ on, each sample size is √2 times the previous one.
_PRIMARY_ALPHA_FRACTION = 0.95
_PRIMARY_SIZE_SCALE = 1.25  # The smallest size of a primary analysis, over (cost per sample)^(−2/3).
_THRESHOLD_SCALE = 0.0088  # 1 minus the threshold at that size, over ln(1/alpha).
_THRESHOLD_EXPONENT = 2.75
# Gaussian, then uniform. The Gaussian radius is steep in p near 1, so it gains more from alpha.
_HYBRID_ALPHA_WEIGHTS = (1.7, 0.3)
_HYBRID_COST_FACTOR = 1.5  # At the same cost, the hybrid would keep more of its radius than a single noise.

# A quadrature rule for the posterior of the class probability: its quantiles at five z-scores, and their weights.
_POSTERIOR_Z_SCORES = np.linspace(-2.2, 2.2, 5)
_POSTERIOR_WEIGHTS = np.exp(-(_POSTERIOR_Z_SCORES**2) / 2)
_POSTERIOR_WEIGHTS /= _POSTERIOR_WEIGHTS.sum()


class StoppingRule(ABC):
    """A schedule of analyses, and a policy for stopping at an interim one."""

    name: str  # Stored with the votes, and compared on resuming. It must not change.
    schedule: Schedule
    true_labels: IntArray | None = None
    alpha_weights: tuple[float, ...] | None = None  # Each component's `alpha_weight`, if they are unequal.

    def create_vote_counts(self, noises: Sequence[Noise], input_count: int, class_count: int) -> tuple[VoteCounts, ...]:
        """Return one component for each of `noises`, with no votes."""
        analysis_count = len(self.schedule.sample_sizes)
        return tuple(
            VoteCounts.create_empty(noise, input_count, class_count, analysis_count, alpha_weight)
            for noise, alpha_weight in zip(noises, self.alpha_weights or [1.0] * len(noises), strict=True)
        )

    def find_misclassified(self, evidence: Evidence, rows: IntArray) -> IntArray:
        """Return the `rows` for which no component selected the true label. Without `true_labels`, there are none."""
        if self.true_labels is None:
            return rows[:0]
        selected_classes = np.stack([component.get_selected_classes(rows) for component in evidence.components])
        return rows[(selected_classes != self.true_labels[rows]).all(axis=0)]

    @abstractmethod
    def get_stop_reasons(self, evidence: Evidence, rows: IntArray, analysis_index: int) -> IntArray:
        """Return `StopReason` codes [components, rows] after an interim analysis. Each depends only on its row."""


@dataclass
class MaxRadiusRule(StoppingRule):
    """Continue while some later analysis is expected to add more utility than its samples cost.

    A certificate's utility is the mean of its ℓ1 and ℓ2 radii in units of σ, plus `bonus` if it does not abstain.
    Most of `alpha` goes to primary tests, each at the analysis where sampling should stop if its candidate is true.

    Args:
        n: The maximum number of estimation samples per input and component.
        n0: The number of selection samples per input and component.
        alpha: The failure probability per input, over all components.
        component_count: The number of noises: 1, or 2 for the hybrid.
        early_stop: If False, there is one analysis, at `n` samples.
        joint_stopping: Whether a component stops once the other component's radii dominate its forecast.
            The first component, which is the Gaussian one, then gets 85% of `alpha`. Otherwise each gets half.
        sample_cost: The cost, in utility, of max(`n`, 100,000) samples. A larger `n` thus still buys radius.
            The hybrid's cost is 1.5 times this.
        bonus: The utility of not abstaining.
        true_labels: If set, an input abstains immediately if no component selected its true label. Such an input
            scores 0 whatever its votes, so accuracy and ACR are unchanged.
    """

    n: int
    n0: int
    alpha: float
    component_count: int = 1
    early_stop: bool = True
    joint_stopping: bool = True
    sample_cost: float = 0.16
    bonus: float = 0.5
    true_labels: IntArray | None = None

    def __post_init__(self) -> None:
        # Each component's bound can fail separately, so alpha is divided between them.
        component_alpha = check_probability("alpha", self.alpha) / self.component_count
        sample_sizes = _compute_sample_sizes(self.n, 250, self.early_stop, _FINE_OCTAVE_COUNT)
        n0 = check_int("n0", self.n0, maximum=MAX_SAMPLES)
        is_hybrid = self.component_count == 2
        cost = check_non_negative("sample_cost", self.sample_cost) * (_HYBRID_COST_FACTOR if is_hybrid else 1)
        self._cost_per_sample = cost / max(sample_sizes[-1], 100_000)
        self.schedule = _create_schedule(n0, sample_sizes, component_alpha, spending_exponent=0)
        if self.early_stop:
            self.name = f"best radius, price {self.sample_cost:g}, bonus {self.bonus:g}"
        else:
            self.name = FIXED_BUDGET
        if len(sample_sizes) > 1:
            self.schedule = _add_primary_tests(self.schedule, self._cost_per_sample)
            self.name += ", primary tests"
            if is_hybrid and self.joint_stopping:
                self.alpha_weights = _HYBRID_ALPHA_WEIGHTS

    def get_stop_reasons(self, evidence: Evidence, rows: IntArray, analysis_index: int) -> IntArray:
        components = evidence.components
        schedules = [evidence.schedule.scale_levels(component.alpha_weight) for component in components]
        # The decision needs no exact bound. The certificate computes its own, once.
        lower_bounds = [
            schedule.compute_running_bounds(component.top_class_counts[rows], approximate_lower_bound)[:, -1]
            for component, schedule in zip(components, schedules, strict=True)
        ]
        current_radii = np.stack(
            [component.compute_radii(p, evidence.dim) for component, p in zip(components, lower_bounds, strict=True)]
        )
        # The other component's radii count only if they are for the same class.
        has_same_class = components[0].get_selected_classes(rows) == components[-1].get_selected_classes(rows)
        shares_radii = self.joint_stopping & has_same_class

        stop_reasons = np.full((len(components), len(rows)), StopReason.RUNNING)
        for index, component in enumerate(components):
            is_running = component.stop[rows] == StopReason.RUNNING
            if not is_running.any():
                continue
            top_class_counts = component.top_class_counts[rows[is_running]]
            forecast_bounds = _forecast_lower_bounds(top_class_counts, schedules[index], analysis_index)
            forecast_radii = component.compute_radii(forecast_bounds, evidence.dim)
            own_radii = current_radii[index]
            joint_radii = np.where(shares_radii, current_radii.max(axis=0), own_radii)
            scale = _compute_radius_scale(component, evidence.dim)
            continues_alone = self._should_continue(scale, forecast_radii, own_radii[:, is_running], analysis_index)
            continues_jointly = self._should_continue(scale, forecast_radii, joint_radii[:, is_running], analysis_index)
            own_reasons = np.where(lower_bounds[index][is_running] > 0.5, StopReason.CONVERGED, StopReason.FUTILE)
            stop_reasons[index, is_running] = np.select(
                [~continues_alone, ~continues_jointly], [own_reasons, StopReason.DOMINATED], StopReason.RUNNING
            )
        return stop_reasons

    def _should_continue(
        self, scale: float, forecast_radii: FloatArray, current_radii: FloatArray, analysis_index: int
    ) -> NDArray[np.bool_]:
        """Return, for each row, whether the expected gain in utility exceeds the cost at some later analysis.

        `forecast_radii` is [norms, rows, quantiles, later analyses], and `current_radii` is [norms, rows].
        """

        def compute_utility(radii: FloatArray) -> FloatArray:
            return radii[:2].mean(axis=0) / scale + self.bonus * (radii[0] > 0)

        current_radii = current_radii[..., None, None]
        gains = compute_utility(np.maximum(forecast_radii, current_radii)) - compute_utility(current_radii)
        sample_sizes = np.array(self.schedule.sample_sizes)
        extra_samples = sample_sizes[analysis_index + 1 :] - sample_sizes[analysis_index]
        return (_POSTERIOR_WEIGHTS @ gains > self._cost_per_sample * extra_samples).any(axis=1)


class _FixedRadiiRule(StoppingRule):
    """Stop once each of `radii` in `norm` is certified, or is very unlikely to be.

    One lower confidence bound decides every radius, so a list needs no more of alpha than a single radius does.
    """

    radii: tuple[float, ...]
    norm: str
    # A radius is abandoned once an upper confidence bound at this level excludes it.
    futility_alpha: ClassVar[float]

    def _find_reached(self, radii: FloatArray) -> NDArray[np.bool_]:
        """Return whether `radii` [rows] meet each target, as [targets, rows]. A target of 0 needs no abstention."""
        return (radii >= np.array(self.radii)[:, None]) & (radii > 0)

    def get_stop_reasons(self, evidence: Evidence, rows: IntArray, analysis_index: int) -> IntArray:
        schedule = evidence.schedule
        n = schedule.sample_sizes[-1]
        norm_index = NORMS.index(self.norm)
        is_certified = self._find_reached(evidence.certificate(rows).get_radii(self.norm))
        stop_reasons = []
        for component in evidence.components:
            current_radii = component.compute_radii(component.compute_lower_bounds(schedule, rows), evidence.dim)
            # The radii at the final analysis, if the class probability equals its upper confidence bound.
            optimistic_p = compute_upper_bound(
                component.top_class_counts[rows, analysis_index],
                schedule.sample_sizes[analysis_index],
                self.futility_alpha,
            )
            optimistic_bounds = compute_lower_bound(optimistic_p * n, n, schedule.alpha_levels[-1])
            optimistic_radii = component.compute_radii(optimistic_bounds, evidence.dim)
            is_reached = self._find_reached(current_radii[norm_index])
            is_undecided = self._find_reached(optimistic_radii[norm_index]) & ~is_reached & ~is_certified
            conditions = [is_reached.all(axis=0), is_certified.all(axis=0), ~is_undecided.any(axis=0)]
            reasons = [StopReason.CONVERGED, StopReason.DOMINATED, StopReason.FUTILE]
            stop_reasons.append(np.select(conditions, reasons, StopReason.RUNNING))
        return np.stack(stop_reasons)


@dataclass
class TargetRadiusRule(_FixedRadiiRule):
    """Stop once the certificate reaches `radius` in `norm`, or once a component is very unlikely to reach it.

    `MaxRadiusRule` describes the other arguments.
    """

    radius: float
    norm: str
    n: int
    n0: int
    alpha: float
    component_count: int = 1

    futility_alpha = 0.001

    def __post_init__(self) -> None:
        self.radii = (check_positive("radius", self.radius),)
        self.schedule = _create_target_schedule(self.n, self.n0, self.alpha, self.component_count)
        self.name = f"{check_choice('norm', self.norm, NORMS)} radius {self.radius:g}"


@dataclass
class RadiusListRule(_FixedRadiiRule):
    """Decide certification at each of `radii` in `norm`, for a table of certified accuracy.

    Sampling stops long before an input's best radius is known, so the ACR of these votes is understated.
    `MaxRadiusRule` describes the other arguments.
    """

    radii: tuple[float, ...]
    norm: str
    n: int
    n0: int
    alpha: float
    component_count: int = 1
    true_labels: IntArray | None = None

    futility_alpha = 0.05

    def __post_init__(self) -> None:
        self.radii = tuple(sorted({check_non_negative("radii", radius) for radius in self.radii}))
        self.schedule = _create_target_schedule(self.n, self.n0, self.alpha, self.component_count)
        self.name = f"{check_choice('norm', self.norm, NORMS)} radii {', '.join(map(repr, self.radii))}"


@dataclass
class PredictionRule(StoppingRule):
    """Stop once a binomial test separates the top class from the runner-up.

    The hybrid returns a wrong class only if one particular component errs, so each component gets all of `alpha`.
    """

    n: int
    alpha: float
    early_stop: bool = True

    def __post_init__(self) -> None:
        sample_sizes = _compute_sample_sizes(self.n, minimum=30, early_stop=self.early_stop)
        self.schedule = _create_schedule(0, sample_sizes, check_probability("alpha", self.alpha), spending_exponent=1)
        self.name = "clear winner" if self.early_stop else FIXED_BUDGET

    def get_stop_reasons(self, evidence: Evidence, rows: IntArray, analysis_index: int) -> IntArray:
        labels = np.stack([component.predict_labels(evidence.schedule, rows) for component in evidence.components])
        return np.where(labels == ABSTAIN, StopReason.RUNNING, StopReason.CONVERGED)


def _compute_radius_scale(component: VoteCounts, dim: int) -> float:
    """Return the radius that is worth a utility of 1: σ for a built-in noise.

    A user's noise may have radii on any scale. Its unit is its mean radius at p = Φ(1), which for a Gaussian is σ.
    """
    assert isinstance(component.noise, CertifyingNoise)
    if component.noise.is_builtin:
        return component.noise.sigma
    return float(component.compute_radii(ndtr([1.0]), dim)[:2].mean()) or component.noise.sigma


def _create_target_schedule(n: int, n0: int, alpha: float, component_count: int) -> Schedule:
    """Return a schedule that spends alpha equally, since a fixed radius is usually decided at an early analysis."""
    component_alpha = check_probability("alpha", alpha) / component_count
    sample_sizes = _compute_sample_sizes(n, minimum=40, early_stop=True)
    return _create_schedule(
        check_int("n0", n0, maximum=MAX_SAMPLES), sample_sizes, component_alpha, spending_exponent=0
    )


def _compute_sample_sizes(n: int, minimum: int, early_stop: bool, fine_octave_count: int = 0) -> tuple[int, ...]:
    """Return …, n/4, n/2, n, with no interim size below `minimum`. Without `early_stop`, return only n.

    Each of the last `fine_octave_count` doublings takes two steps, of ratio √2.
    """
    n = check_int("n", n, maximum=MAX_SAMPLES)
    if not check_bool("early_stop", early_stop):
        return (n,)
    interim_sizes = [n // 2**octave for octave in range(1, n.bit_length())]
    interim_sizes += [math.isqrt(n**2 // 2) // 2**octave for octave in range(fine_octave_count)]
    return (*sorted(size for size in interim_sizes if size >= minimum), n)


def _create_schedule(n0: int, sample_sizes: tuple[int, ...], alpha: float, spending_exponent: float) -> Schedule:
    """Spend `alpha` on the analyses in proportion to their sample sizes raised to `spending_exponent`."""
    weights = np.power(sample_sizes, spending_exponent, dtype=np.float64)
    alpha_levels = alpha * (weights / weights.sum())
    return Schedule(n0, sample_sizes, tuple(alpha_levels.tolist()))


def _add_primary_tests(schedule: Schedule, cost_per_sample: float) -> Schedule:
    """Move most of the alpha of `schedule` to primary tests, where a Gaussian radius stops being worth its samples.

    The sampling error of that radius is proportional to 1/√n, so the best n is proportional to cost^(−2/3).
    The error grows as p approaches 1 and with ln(1/alpha), and a power law fits the p at which each n is best.
    """
    relative_sizes = np.array(schedule.sample_sizes[:-1]) * cost_per_sample ** (2 / 3) / _PRIMARY_SIZE_SCALE
    gaps = _THRESHOLD_SCALE * -math.log(schedule.alpha) / np.maximum(relative_sizes, 1) ** _THRESHOLD_EXPONENT
    thresholds = np.where(relative_sizes >= 1, np.maximum(1 - gaps, 0), 0)
    return replace(
        schedule.scale_levels(1 - _PRIMARY_ALPHA_FRACTION),
        primary_level=_PRIMARY_ALPHA_FRACTION * schedule.alpha,
        # Shards must have equal schedules, and the last bit of a power depends on the machine.
        thresholds=(*thresholds.round(10).tolist(), 1.0),
    )


def _forecast_lower_bounds(top_class_counts: IntArray, schedule: Schedule, analysis_index: int) -> FloatArray:
    """Return the lower bounds [rows, quantiles, later analyses] that more samples would add to `top_class_counts`.

    The quantiles are those of the class probability's posterior under the Jeffreys prior, Beta(½, ½).
    """
    sample_size = schedule.sample_sizes[analysis_index]
    extra_samples = np.subtract(schedule.sample_sizes, sample_size)
    counts = top_class_counts[:, analysis_index, None, None]
    p = approximate_beta_quantile(counts + 0.5, sample_size - counts + 0.5, _POSTERIOR_Z_SCORES[:, None])
    expected_counts = np.where(extra_samples > 0, counts + p * extra_samples, top_class_counts[:, None])
    return schedule.compute_running_bounds(expected_counts, approximate_lower_bound)[..., analysis_index + 1 :]
