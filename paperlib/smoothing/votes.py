"""The vote counts of one component, and the confidence bounds and radii that are computed from them.

A vote is one prediction of the base classifier on a noisy input. A component is the classifier smoothed with one
noise: `Smoothed` has one component, and `Hybrid` has two. Each row of an array belongs to one input.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from paperlib.errors import PaperlibError
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.smoothing.noise import CertifyingNoise, Noise, StoredNoise
from paperlib.smoothing.schedule import Schedule
from paperlib.utils.stats import compute_tie_p_value
from paperlib.utils.typing import FloatArray, IntArray

ABSTAIN = -1
RowSelector = IntArray | slice
ALL_ROWS = slice(None)


class StopReason(IntEnum):
    """Why sampling ended for one input under one noise. The values are stored and must not change."""

    RUNNING = 0
    MAX_SAMPLES = 1  # All n samples were drawn.
    CONVERGED = 2  # The result is known, or more samples would add too little radius.
    FUTILE = 3  # More samples are unlikely to certify the input.
    DOMINATED = 4  # The hybrid's other component made more samples redundant. Alone, this one would continue.
    MISCLASSIFIED = 5  # No component selected the true label, and the rule skips such inputs.


def get_radii_key(options: CertificateOptions) -> str:
    """Return the name of the stored array of radii under `options`, such as "radii.two_class.box"."""
    return ".".join(["radii", *options.enabled_names])


@dataclass
class VoteCounts:
    """The votes of one component: how often the base classifier predicted each class under `noise`."""

    noise: Noise
    selection: IntArray  # [inputs, classes]: the votes that select the class.
    counts: IntArray  # [inputs, classes]: the votes that estimate its probability.
    top_class_counts: IntArray  # [inputs, analyses]: the selected class's count at each analysis, or -1 if not reached.
    stop: IntArray  # [inputs]: a StopReason.
    # Radii [inputs, norms] that the counts alone do not determine, under the keys of `get_radii_key`: those of a
    # user's noise, whose code is not stored, and those of the box constraint, whose pixels are not stored.
    stored_radii: dict[str, FloatArray] = field(default_factory=dict, repr=False)
    # The factor on the schedule's levels. The weights of a hybrid's components average 1.
    alpha_weight: float = 1.0

    ARRAYS = ("selection", "counts", "top_class_counts", "stop")

    @classmethod
    def create_empty(
        cls, noise: Noise, input_count: int, class_count: int, analysis_count: int, alpha_weight: float = 1.0
    ) -> Self:
        """Return the counts before any sample is drawn."""
        return cls(
            noise,
            selection=np.zeros((input_count, class_count), dtype=np.int64),
            counts=np.zeros((input_count, class_count), dtype=np.int64),
            top_class_counts=np.full((input_count, analysis_count), -1, dtype=np.int64),
            stop=np.full(input_count, StopReason.RUNNING, dtype=np.int64),
            alpha_weight=alpha_weight,
        )

    def select_rows(self, rows: NDArray[np.bool_] | slice) -> Self:
        """Return the counts of only the inputs in the mask or slice `rows`."""
        arrays = {name: getattr(self, name)[rows] for name in self.ARRAYS}
        return replace(self, **arrays, stored_radii={key: radii[rows] for key, radii in self.stored_radii.items()})

    @classmethod
    def concatenate(cls, shards: Sequence[Self]) -> Self:
        """Return the counts of all the inputs of `shards`, in order."""
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(shard, name) for shard in shards]) for name in cls.ARRAYS
        }
        stored_radii = {
            key: np.concatenate([shard.stored_radii[key] for shard in shards]) for key in shards[0].stored_radii
        }
        return replace(shards[0], **arrays, stored_radii=stored_radii)

    def get_selected_classes(self, rows: RowSelector = ALL_ROWS) -> IntArray:
        """Return each row's most frequent class among the selection samples."""
        return self.selection[rows].argmax(axis=1)

    def compute_lower_bounds(self, schedule: Schedule, rows: RowSelector = ALL_ROWS) -> FloatArray:
        """Return the lower confidence bound on the selected class's probability, from the analyses reached."""
        return schedule.scale_levels(self.alpha_weight).compute_running_bounds(self.top_class_counts[rows])[:, -1]

    def compute_two_class_bounds(
        self, schedule: Schedule, rows: RowSelector = ALL_ROWS
    ) -> tuple[FloatArray, FloatArray]:
        """Return a lower confidence bound for the selected class, and an upper one for every other class.

        Each uses half of every level. Only the runner-up's probability matters, so no union bound over
        classes is needed. The runner-up's count at an analysis is not stored, but it is at most the number of votes
        for other classes at that analysis, and at most the largest current count of another class.
        """
        sample_sizes = schedule.sample_sizes
        schedule = schedule.scale_levels(self.alpha_weight / 2)
        top_class_counts = self.top_class_counts[rows]
        is_selected = np.arange(self.counts.shape[1]) == self.get_selected_classes(rows)[:, None]
        largest_other_count = np.where(is_selected, 0, self.counts[rows]).max(axis=1, keepdims=True)
        runner_up_counts = np.minimum(np.subtract(sample_sizes, top_class_counts), largest_other_count)
        # An upper bound on the runner-up's probability is 1 minus a lower bound on that of its complement.
        complement_counts = np.where(top_class_counts >= 0, np.subtract(sample_sizes, runner_up_counts), -1)
        lower_bounds = schedule.compute_running_bounds(top_class_counts)[:, -1]
        upper_bounds = 1 - schedule.compute_running_bounds(complement_counts)[:, -1]
        return lower_bounds, upper_bounds

    def compute_labels_and_radii(
        self, schedule: Schedule, dim: int, options: CertificateOptions, rows: RowSelector = ALL_ROWS
    ) -> tuple[IntArray, FloatArray]:
        """Return this component's certified labels [rows], and its radii [norms, rows]."""
        if options.two_class:
            p, runner_up_p = self.compute_two_class_bounds(schedule, rows)
            is_certified = p > runner_up_p
        else:
            p = self.compute_lower_bounds(schedule, rows)
            runner_up_p = None
            is_certified = p > 0.5

        labels = np.where(is_certified, self.get_selected_classes(rows), ABSTAIN)
        key = get_radii_key(options)
        noise = self.noise
        assert isinstance(noise, CertifyingNoise)
        is_tabulated = not noise.is_builtin and bool(self.stored_radii) and options.caps is None
        if is_tabulated or isinstance(noise, StoredNoise):
            # Without stored box radii, the unconstrained ones still hold inside the box.
            key = key if key in self.stored_radii else get_radii_key(replace(options, box=False))
            if key not in self.stored_radii:
                raise PaperlibError(f"two_class needs a radius method with the parameter rival, which {noise} lacks")
        if key in self.stored_radii and (options.caps is None or isinstance(noise, StoredNoise)):
            return labels, self.stored_radii[key][rows].T

        radii = noise.compute_radii(p, dim, runner_up_p)
        if options.box:
            max_displacements = np.ones(dim) if options.caps is None else options.caps[rows]
            radii[0] = noise.box_l1_radius(p, max_displacements, runner_up_p)
        if options.exact_l2:
            radii[1] = noise.exact_l2_radius(p, dim, runner_up_p)
        return labels, radii

    def tabulate_radii(self, schedule: Schedule, dim: int, caps: FloatArray | None = None) -> dict[str, FloatArray]:
        """Return entries for `stored_radii`, for every option that the noise supports. With `caps`, `box` is set."""
        assert isinstance(self.noise, CertifyingNoise)
        two_class_values = [False, True] if self.noise.supports_two_class else [False]
        option_sets = [
            CertificateOptions(two_class, caps is not None, exact_l2, caps)
            for two_class in two_class_values
            for exact_l2 in (False, True)
        ]
        return {
            get_radii_key(options): self.compute_labels_and_radii(schedule, dim, options)[1].T
            for options in option_sets
        }

    def compute_radii(self, p: FloatArray, dim: int) -> FloatArray:
        """Return the radii [norms, ...] for the lower confidence bounds `p`."""
        assert isinstance(self.noise, CertifyingNoise)
        return self.noise.compute_radii(p, dim)

    def predict_labels(self, schedule: Schedule, rows: RowSelector = ALL_ROWS) -> IntArray:
        """Return the top class where it leads the runner-up significantly at the latest analysis, else ABSTAIN."""
        counts = self.counts[rows]
        runner_up_counts, top_counts = np.sort(counts, axis=1)[:, -2:].T
        latest_analyses = (self.top_class_counts[rows] >= 0).sum(axis=1) - 1
        alpha_levels = np.take(schedule.alpha_levels, latest_analyses)
        is_significant = compute_tie_p_value(top_counts, runner_up_counts) <= alpha_levels
        return np.where(is_significant, counts.argmax(axis=1), ABSTAIN)
