"""Confidence intervals for weighted sums of table rows, over images, Monte Carlo noise and training seeds."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import numpy as np
from scipy.special import chdtri

from paperlib.errors import PaperlibError
from paperlib.smoothing.evidence import Evidence
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.smoothing.votes import VoteCounts
from paperlib.utils.stats import Estimate
from paperlib.utils.typing import FloatArray, IntArray
from paperlib.utils.validation import check_choice

METRICS = {"accuracy": "accuracy", "l1": "ℓ1 ACR", "l2": "ℓ2 ACR", "mean": "mean ACR"}
_RESAMPLE_COUNT = 4000


@dataclass(frozen=True, eq=False)
class RunSample:
    """One model's vote counts, certified by the hybrid or by one `component` ("gaussian" or "uniform") alone."""

    evidence: Evidence
    true_labels: IntArray
    component: str | None = None

    @cached_property
    def metrics(self) -> CertificationMetrics:
        certificate = self.evidence.certificate()
        if self.component:
            certificate = certificate.alone(self.component)
        return CertificationMetrics.from_certificate(certificate, self.true_labels)

    def values(self, metric: str) -> FloatArray:
        """Return each image's value of `metric`, a key of `METRICS`."""
        if check_choice("metric", metric, METRICS) == "accuracy":
            return self.metrics.correct.astype(float)
        return np.mean([self.metrics.radii[norm] for norm in ("l1", "l2") if metric in (norm, "mean")], axis=0)

    def estimate_noise_error(self, metric: str) -> float:
        """Return the worst-case Monte Carlo standard error of this row: all its counts are perfectly correlated."""
        kinds = tuple(votes.noise.kind for votes in self.list_components())
        return float(self.compute_sensitivity(metric, kinds).mean())

    def list_components(self) -> list[VoteCounts]:
        """Return the vote counts on which the certificates depend."""
        return [votes for votes in self.evidence.components if self.component in (None, votes.noise.kind)]

    def compute_sensitivity(self, metric: str, kinds: tuple[str, ...]) -> FloatArray:
        """Return each image's change in `metric` per standard deviation of its counts under the noises of `kinds`."""
        if kinds not in self._shifted_samples:
            self._shifted_samples[kinds] = (self._shift_counts(kinds, 1), self._shift_counts(kinds, -1))
        high, low = self._shifted_samples[kinds]
        return (high.values(metric) - low.values(metric)) / 2

    @cached_property
    def _shifted_samples(self) -> dict[tuple[str, ...], tuple["RunSample", "RunSample"]]:
        return {}

    def _shift_counts(self, kinds: Collection[str], sign: int) -> "RunSample":
        """Return a copy whose top-class counts under the noises of `kinds` differ by one standard deviation."""
        sample_sizes = np.array(self.evidence.schedule.sample_sizes)
        components = []
        for votes in self.list_components():
            counts = votes.top_class_counts
            if votes.noise.kind in kinds:
                deviations = np.sqrt((counts * (1 - counts / sample_sizes)).clip(0))
                shifted_counts = np.rint(counts + sign * deviations).clip(0, sample_sizes)
                counts = np.where(counts < 0, -1, shifted_counts).astype(int)
            components.append(replace(votes, top_class_counts=counts))
        return replace(self, evidence=replace(self.evidence, components=tuple(components)))


Term = tuple[float, Sequence[RunSample]]  # A weight, and a row's samples in the order of their seeds.
WeightedSample = tuple[float, RunSample]


def estimate_contrast(metric: str, *terms: Term) -> Estimate:
    """Estimate a weighted sum of rows, with a 95% interval. It uses as many seeds as the row with the fewest has.

    The interval adds three independent errors:

    1. The images: a paired bootstrap.
    2. The Monte Carlo noise. All images of a run share its draws, so this error need not shrink with the image
       count. Runs with one certification seed share their draws too, and `estimate_paired_variances` measures the
       error of their weighted sum. A run that shares its seed with no other has `RunSample.estimate_noise_error`.
    3. The training seed, if there are several: Student's t. With one seed, the interval is about these networks only.

    The first and third include part of the second, which makes the interval conservative.

    Raises:
        PaperlibError: If the rows do not have the same true labels.
    """
    return _estimate_contrast(metric, tuple((weight, tuple(samples)) for weight, samples in terms))


@lru_cache(maxsize=256)  # A RunSample is hashed by identity.
def _estimate_contrast(metric: str, terms: tuple[Term, ...]) -> Estimate:
    seed_count = min(len(samples) for _, samples in terms)
    true_labels = terms[0][1][0].true_labels
    values = np.zeros((seed_count, len(true_labels)))
    groups: dict[int, list[WeightedSample]] = defaultdict(list)  # By certification seed.
    for weight, samples in terms:
        for index, sample in enumerate(samples[:seed_count]):
            if not np.array_equal(sample.true_labels, true_labels):
                raise PaperlibError("terms must have the same images, got rows with different true_labels")
            values[index] += weight * sample.values(metric)
            groups[sample.evidence.seed].append((weight / seed_count, sample))

    noise_variances = np.zeros(_RESAMPLE_COUNT)
    for group in groups.values():
        if len(group) > 1:
            noise_variances += estimate_paired_variances(metric, group)
        else:
            [(weight, sample)] = group
            noise_variances += (weight * sample.estimate_noise_error(metric)) ** 2

    rng = np.random.default_rng(0)
    image_values = values.mean(0)
    draws = np.array([rng.choice(image_values, len(image_values)).mean() for _ in range(_RESAMPLE_COUNT)])
    draws += rng.normal(0, np.sqrt(noise_variances))
    if seed_count > 1:
        draws += rng.standard_t(seed_count - 1, _RESAMPLE_COUNT) * values.mean(1).std(ddof=1) / np.sqrt(seed_count)
    low, high = np.quantile(draws, [0.025, 0.975])
    return Estimate(float(image_values.mean()), float(low), float(high))


def estimate_paired_variances(metric: str, samples: Sequence[WeightedSample]) -> FloatArray:
    """Estimate the Monte Carlo variance of a weighted sum of runs with one certification seed, by batch means.

    A stream of draws depends only on the seed, the purpose and the noise kind. These runs therefore see the same
    Gaussian draws up to scale, and the same uniform draws, and the two kinds are independent. Equal draws do not imply
    equal errors, since two networks respond to different directions. So no correlation is assumed: it is measured.

    To first order, the error is a weighted sum of the top-class counts (the delta method). The selection draws and
    the draws between consecutive interim analyses are independent batches, with the same boundaries in every run.
    The variation of the weighted sum from batch to batch estimates its variance per draw, with every correlation
    between images and between runs included.

    There are few batches, so the result is a distribution, as in Student's t: the sum of squares over chi-squared
    quantiles, at most the Cauchy–Schwarz bound. Without early stopping there are only two batches, and much of the
    distribution can be at that bound. Runs with different schedules have no common batches, so their standard errors
    add. The effect of the stopping rule on the counts' distribution is neglected.

    Returns:
        Evenly spaced quantiles of the variance, one for each bootstrap resample.
    """
    variances = np.zeros(_RESAMPLE_COUNT)
    for kind in sorted({votes.noise.kind for _, sample in samples for votes in sample.list_components()}):
        groups: dict[tuple[int, ...], list[tuple[FloatArray, VoteCounts]]] = defaultdict(list)  # By batch sizes.
        for weight, sample in samples:
            schedule = sample.evidence.schedule
            batch_sizes = (schedule.n0, *np.diff(schedule.sample_sizes, prepend=0))
            for votes in sample.list_components():
                if votes.noise.kind == kind:
                    sensitivities = weight * sample.compute_sensitivity(metric, (kind,)) / len(sample.true_labels)
                    groups[batch_sizes].append((sensitivities, votes))
        errors = [np.sqrt(_estimate_stream_variances(np.array(sizes), runs)) for sizes, runs in groups.items()]
        variances += np.sum(errors, axis=0) ** 2
    return variances


def _estimate_stream_variances(batch_sizes: IntArray, runs: Sequence[tuple[FloatArray, VoteCounts]]) -> FloatArray:
    """Return quantiles of the variance due to one noise kind. Batch 0 is the selection draws.

    Each run comes with its images' effects on the weighted sum, per standard deviation of their counts.
    """
    sensitivities = np.concatenate([run_sensitivities for run_sensitivities, _ in runs])
    cumulative_counts = np.concatenate([votes.top_class_counts for _, votes in runs])
    selection_counts = np.concatenate([votes.selection.max(1) for _, votes in runs])
    batch_counts = np.column_stack([selection_counts, np.diff(cumulative_counts, prepend=0)])
    last_batches = (cumulative_counts >= 0).sum(1)
    sample_sizes = np.cumsum(batch_sizes[1:])[last_batches - 1]
    probabilities = cumulative_counts.max(1).clip(0) / sample_sizes
    vote_deviations = np.sqrt(probabilities * (1 - probabilities))
    count_deviations = vote_deviations * np.sqrt(sample_sizes)
    slopes = np.divide(sensitivities, count_deviations, out=np.zeros(len(sensitivities)), where=count_deviations > 0)

    variances = np.zeros(_RESAMPLE_COUNT)
    for batch in range(1, len(batch_sizes)):
        # Only the images that reached this batch depend on it, and they have counts for every earlier batch.
        is_active = last_batches >= batch
        sizes = batch_sizes[: batch + 1]
        totals = slopes[is_active] @ batch_counts[is_active, : batch + 1]
        sum_of_squares = np.sum((totals - sizes * totals.sum() / sizes.sum()) ** 2 / sizes)
        upper_bound = (np.abs(slopes[is_active]) @ vote_deviations[is_active]) ** 2
        # The estimates share their batches, so all take the same quantile.
        variances += sizes[-1] * np.minimum(sum_of_squares / _compute_chi_squared_quantiles(batch), upper_bound)
    return variances


@cache
def _compute_chi_squared_quantiles(degrees_of_freedom: int) -> FloatArray:
    return chdtri(degrees_of_freedom, (np.arange(_RESAMPLE_COUNT) + 0.5) / _RESAMPLE_COUNT)
