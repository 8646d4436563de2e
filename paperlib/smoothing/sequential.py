"""The group-sequential sampling loop: sample up to the next interim analysis, apply the stopping rule, repeat.

The loop is independent of torch. It takes its votes from a `VoteSource`, which may be a network or a simulation.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from paperlib.smoothing.evidence import Evidence
from paperlib.smoothing.noise import Noise
from paperlib.smoothing.stopping import StoppingRule
from paperlib.smoothing.votes import StopReason, VoteCounts
from paperlib.utils.rng import Purpose
from paperlib.utils.typing import IntArray


class VoteSource(Protocol):
    """Counts the base classifier's predictions on noisy inputs."""

    group_size: int  # The number of inputs that are sampled together.

    def count_votes(self, noise: Noise, purpose: Purpose, rows: IntArray, start: int, stop: int) -> IntArray:
        """Return counts [rows, classes] for samples [`start`, `stop`) of the stream of `noise` and `purpose`."""

    def get_stride(self, row_count: int, /) -> int:
        """Return the number of samples per input that one short step draws for `row_count` inputs."""


def collect_votes(evidence: Evidence, rule: StoppingRule, source: VoteSource) -> Iterator[float]:
    """Add votes from `source` to `evidence`, in place, until `rule` has stopped every input.

    `evidence` may be saved at any yield. An input's position in its random stream is the sum of its counts,
    so a resumed run skips no sample and counts none twice.

    Yields:
        The number of completed inputs, including fractions of those in progress.
    """
    for group_start in range(0, evidence.input_count, source.group_size):
        rows = np.arange(group_start, min(group_start + source.group_size, evidence.input_count))
        if evidence.schedule.n0:
            for _ in _select_classes(evidence, rows, source):
                yield group_start
        misclassified_rows = rule.find_misclassified(evidence, rows)
        for component in evidence.components:
            component.stop[misclassified_rows] = StopReason.MISCLASSIFIED
        for _ in _run_analyses(evidence, rule, rows, source):
            yield group_start + _estimate_progress(evidence, rows)
        yield group_start + len(rows)


def _select_classes(evidence: Evidence, rows: IntArray, source: VoteSource) -> Iterator[None]:
    """Draw the `n0` selection samples for the `rows` that have none. Yield after each component."""
    for component in evidence.components:
        pending_rows = rows[~component.selection[rows].any(axis=1)]
        if len(pending_rows):
            component.selection[pending_rows] = source.count_votes(
                component.noise, Purpose.SELECTION, pending_rows, 0, evidence.schedule.n0
            )
            yield


def _run_analyses(evidence: Evidence, rule: StoppingRule, rows: IntArray, source: VoteSource) -> Iterator[None]:
    """Take `rows` through the remaining analyses of the schedule. Yield after each stride."""
    purpose = Purpose.ESTIMATION if evidence.schedule.n0 else Purpose.PREDICTION
    for analysis_index, sample_size in enumerate(evidence.schedule.sample_sizes):
        pending_rows = [_find_pending_rows(component, rows, analysis_index) for component in evidence.components]
        if not any(map(len, pending_rows)):
            continue
        for component, component_rows in zip(evidence.components, pending_rows, strict=True):
            yield from _sample_until(component, purpose, component_rows, sample_size, source)
        _record_analysis(evidence, rule, pending_rows, analysis_index)


def _find_pending_rows(component: VoteCounts, rows: IntArray, analysis_index: int) -> IntArray:
    """Return the `rows` that are still running and have not reached analysis `analysis_index`."""
    is_running = component.stop[rows] == StopReason.RUNNING
    return rows[is_running & (component.top_class_counts[rows, analysis_index] < 0)]


def _sample_until(
    component: VoteCounts, purpose: Purpose, rows: IntArray, sample_size: int, source: VoteSource
) -> Iterator[None]:
    """Sample until each of `rows` has `sample_size` votes. Yield after each stride."""
    while len(rows):
        sample_counts = component.counts[rows].sum(axis=1)
        start = int(sample_counts.min())
        if start >= sample_size:
            return
        lagging_rows = rows[sample_counts == start]
        stride = source.get_stride(len(lagging_rows))
        stop = min(sample_size, (start // stride + 1) * stride)
        component.counts[lagging_rows] += source.count_votes(component.noise, purpose, lagging_rows, start, stop)
        yield


def _record_analysis(evidence: Evidence, rule: StoppingRule, pending_rows: list[IntArray], analysis_index: int) -> None:
    """Store the counts and stop reasons of one analysis, given each component's `pending_rows`.

    This function never yields, so saved evidence contains either all of an analysis or none of it.
    """
    for component, rows in zip(evidence.components, pending_rows, strict=True):
        component.top_class_counts[rows, analysis_index] = component.counts[rows, component.get_selected_classes(rows)]
    analyzed_rows = np.unique(np.concatenate(pending_rows))
    if analysis_index + 1 < len(evidence.schedule.sample_sizes):
        stop_reasons = rule.get_stop_reasons(evidence, analyzed_rows, analysis_index)
    else:
        stop_reasons = np.full((len(pending_rows), len(analyzed_rows)), StopReason.MAX_SAMPLES)
    for component, rows, reasons in zip(evidence.components, pending_rows, stop_reasons, strict=True):
        component.stop[rows] = reasons[np.searchsorted(analyzed_rows, rows)]


def _estimate_progress(evidence: Evidence, rows: IntArray) -> float:
    """Return the fractional number of completed `rows`.

    Later analyses need more samples but have fewer inputs left, so all analyses have the same weight.
    """
    sample_sizes = np.array([0, *evidence.schedule.sample_sizes])
    fractions = np.linspace(0, 1, len(sample_sizes))
    progress = []
    for component in evidence.components:
        sampled_fraction = np.interp(component.counts[rows].sum(axis=1), sample_sizes, fractions)
        progress.append(np.where(component.stop[rows] == StopReason.RUNNING, sampled_fraction, 1))
    return float(np.min(progress, axis=0).sum())
