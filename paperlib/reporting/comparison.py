"""Comparing methods across noise levels and seeds, on the images that all of their runs and logs have."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from paperlib.errors import PaperlibError
from paperlib.reporting.summary import ReportEntry
from paperlib.smoothing.evidence import RADIUS_NAMES
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.utils.typing import FloatArray, IntArray
from paperlib.utils.validation import check_choice


@dataclass(frozen=True)
class ComparisonRow:
    """One method at one noise level. Its entries are repeats, such as training seeds."""

    name: str
    sigmas: tuple[float, ...]  # One per component, or none if they are unknown.
    entries: list[ReportEntry]
    metrics: list[CertificationMetrics]  # Of each entry, on the common images.
    norm: str

    def compute_acrs(self) -> FloatArray:
        """Return the average certified radius of each entry."""
        return np.array([metrics.acr(self.norm).value for metrics in self.metrics])

    def compute_certified_accuracies(self, radii: ArrayLike) -> FloatArray:
        """Return the certified accuracies [entries, radii]."""
        return np.array([metrics.certified_accuracy(self.norm, radii) for metrics in self.metrics])

    def is_understated(self, radius: float | None = None) -> bool:
        """Return whether sampling stopped short of the certified accuracy at `radius`, or of the ACR for None."""
        result = self.entries[0].result
        if not (result and result.target_radii):
            return False
        return result.run.config["norm"] != self.norm or radius not in result.target_radii


@dataclass(frozen=True)
class Comparison:
    """Rows in order of σ and then of each method's first appearance. All figures are on `image_count` images."""

    rows: list[ComparisonRow]
    names: list[str]
    norm: str
    image_count: int

    @classmethod
    def from_entries(cls, named_entries: Sequence[tuple[str, ReportEntry]], norm: str = "l2") -> Self:
        """Group the entries by name and σ, and restrict them to their common images.

        Raises:
            PaperlibError: If an entry has no radii in `norm`, the entries do not share images with the same labels,
                or those of one row are not repeats of one experiment.
        """
        check_choice("norm", norm, RADIUS_NAMES)
        entries = [entry for _, entry in named_entries]
        all_metrics = [entry.compute_metrics(norm) for entry in entries]
        common_rows = _select_common_rows(named_entries)
        rows: dict[tuple[str, tuple[float, ...]], ComparisonRow] = {}
        for (name, entry), metrics, selected in zip(named_entries, all_metrics, common_rows, strict=True):
            row = rows.setdefault((name, entry.sigmas), ComparisonRow(name, entry.sigmas, [], [], norm))
            for other in row.entries:
                _check_repeat(name, entry, other)
            row.entries.append(entry)
            radii = {norm: metrics.radii[norm][selected]}
            row.metrics.append(CertificationMetrics(metrics.correct[selected], metrics.abstained[selected], radii))
        names = list(dict.fromkeys(name for name, _ in named_entries))
        for name in names:
            if (name, ()) in rows and sum(other_name == name for other_name, _ in named_entries) > 1:
                raise PaperlibError(
                    f"{name!r} has several results, so its log {rows[name, ()].entries[0].path} needs a sigma, "
                    "which tells seeds from noise levels"
                )
        sorted_rows = sorted(rows.values(), key=lambda row: (not row.sigmas, row.sigmas, names.index(row.name)))
        return cls(sorted_rows, names, norm, len(common_rows[0]))

    def get_rows(self, name: str) -> list[ComparisonRow]:
        return [row for row in self.rows if row.name == name]

    def compute_envelope(self, name: str, radii: ArrayLike) -> FloatArray:
        """Return, at each of `radii`, the best over σ of the method's mean certified accuracy."""
        return np.max([row.compute_certified_accuracies(radii).mean(axis=0) for row in self.get_rows(name)], axis=0)


def _check_repeat(name: str, entry: ReportEntry, other: ReportEntry) -> None:
    """Raise unless averaging `entry` with `other` gives the spread of one experiment."""
    if entry.is_same_result(other):
        raise PaperlibError(f"{name!r} has the same result twice, which would understate its standard deviation")
    if not entry.sigmas:
        return
    differences = [key for key in entry.get_unequal_settings(other) if key != "data"]
    if entry.may_abstain != other.may_abstain or entry.is_box_constrained != other.is_box_constrained:
        differences.append("guarantee")
    if entry.result and other.result and entry.result.run.config["noises"] != other.result.run.config["noises"]:
        differences.append("noises")
    if differences:
        raise PaperlibError(
            f"the results of {name!r} at one σ are averaged, so their settings must be equal, "
            f"but they differ in {', '.join(differences)}: name them differently"
        )


def _select_common_rows(named_entries: Sequence[tuple[str, ReportEntry]]) -> list[IntArray]:
    """Return, for each entry, its rows for the images that every entry has, in one order."""
    entries = [entry for _, entry in named_entries]
    titles = [f"{name!r}" for name, _ in named_entries]
    splits = {entry.result.run.config["split"] for entry in entries if entry.result}
    if len(splits) > 1:
        raise PaperlibError(f"the runs must be on one split, got {' and '.join(sorted(splits))}")
    indices = [entry.index for entry in entries if entry.index is not None]
    if len(indices) < len(entries):
        if not all(np.array_equal(entry.true_labels, entries[0].true_labels) for entry in entries):
            path = next(entry.path for entry in entries if entry.index is None)
            raise PaperlibError(f"{path} has no idx column, so every result must have its labels in the same order")
        return [np.arange(len(entry.true_labels)) for entry in entries]
    common_indices = reduce(np.intersect1d, indices)
    if not len(common_indices):
        raise PaperlibError(f"the results of {', '.join(dict.fromkeys(titles))} have no image index in common")
    common_rows = [np.intersect1d(index, common_indices, return_indices=True)[1] for index in indices]
    expected_labels = entries[0].true_labels[common_rows[0]]
    for title, entry, rows in zip(titles, entries, common_rows, strict=True):
        labels = entry.true_labels[rows]
        mismatches = np.flatnonzero(labels != expected_labels)
        if len(mismatches):
            first = mismatches[0]
            raise PaperlibError(
                f"{titles[0]} and {title} must number their images alike, but image {np.sort(common_indices)[first]} "
                f"has the labels {expected_labels[first]} and {labels[first]}"
            )
    return common_rows
