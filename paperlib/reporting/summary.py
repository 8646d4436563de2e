"""Summaries of runs and logs as JSON-compatible dicts, with paired comparisons between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from paperlib.errors import PaperlibError
from paperlib.jobs.results import VOTES_FILENAME, CertificationResult
from paperlib.reporting.certification_log import CertificationLog, read_log
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.smoothing.evidence import RADIUS_NAMES
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.smoothing.norms import DEFAULT_LINF_RADII, NORMS
from paperlib.smoothing.votes import StopReason
from paperlib.storage.run_store import RECORD_FILENAME, Run
from paperlib.utils.stats import estimate_mean
from paperlib.utils.typing import IntArray
from paperlib.utils.validation import check_choice, check_positive

DEFAULT_RADII = tuple(quarters / 4 for quarters in range(1, 9))
Summary = dict[str, Any]
_LOG_GUARANTEE = "as claimed by the log's authors"
_BOX_CONDITION = "in ℓ1, only if the input and the perturbed input both lie in [0, 1]"
# Runs that differ in one of these differ in their radii whatever the model, so their difference is not tested.
_PAIRED_SETTINGS = ("data", "split", "n", "n0", "alpha", "early_stop", "price", "radii", "norm", "options")


def get_default_radii(norm: str) -> tuple[float, ...]:
    """Return the positive radii that a report in `norm` shows by default."""
    return DEFAULT_LINF_RADII if norm.endswith("linf") else DEFAULT_RADII


def resolve_run_directory(path: Path) -> Path:
    """Return the run directory if `path` is a run's record, votes or weights, and else `path`."""
    is_run_weights = path.suffix == ".safetensors" and path.with_name(RECORD_FILENAME).is_file()
    return path.parent if is_run_weights or path.name in (RECORD_FILENAME, VOTES_FILENAME) else path


@dataclass(frozen=True)
class ReportEntry:
    """The per-image results of a stored run or of a log. `result` is None for a log."""

    path: Path
    metrics: CertificationMetrics
    true_labels: IntArray
    index: IntArray | None
    result: CertificationResult | None = None
    log: CertificationLog | None = None
    log_sigma: float | None = None  # From the user, since a log does not record it.

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open a run directory, a file inside one, or a log."""
        path = resolve_run_directory(path)
        if not path.is_dir():
            log = read_log(path)
            return cls(path, log.metrics, log.true_labels, log.index, log=log)
        return cls.from_result(CertificationResult.from_run(Run.open(path)))

    @classmethod
    def from_result(cls, result: CertificationResult) -> Self:
        return cls(result.run.directory, result.metrics, result.true_labels, result.index, result)

    def with_options(self, options: CertificateOptions, norm: str = "l2") -> Self:
        """Add `options` to those of a certification run, and `norm` to its metrics. Other entries are unchanged."""
        if not (self.result and self.result.is_certification):
            return self
        names = [*self.result.options.enabled_names, *options.enabled_names]
        norms = list(dict.fromkeys([*self.result.norms, norm.removeprefix("constant_")]))
        return self.from_result(replace(self.result, options=CertificateOptions.from_names(names), norms=norms))

    def with_log_sigma(self, sigma: float) -> Self:
        return replace(self, log_sigma=check_positive("sigma", sigma))

    @property
    def sigmas(self) -> tuple[float, ...]:
        """The σ of each component's noise. It is empty for a log without `log_sigma`."""
        if self.result:
            return tuple(noise["sigma"] for noise in self.result.run.config["noises"])
        return () if self.log_sigma is None else (self.log_sigma,)

    @property
    def may_abstain(self) -> bool:
        """Whether the classifier may abstain within its radii, as a hybrid may."""
        if self.result:
            return len(self.result.evidence.components) > 1
        return bool(self.log and self.log.may_abstain)

    @property
    def is_box_constrained(self) -> bool:
        """Whether the ℓ1 radii cover only perturbed inputs in [0, 1]."""
        if self.result:
            return self.result.options.box
        return bool(self.log and self.log.is_box_constrained)

    def describe_guarantee(self, norm: str = "l2") -> str:
        """Describe what the radii in `norm` guarantee."""
        box_conditions = [_BOX_CONDITION] if self.is_box_constrained else []
        if self.result and self.may_abstain and norm not in NORMS:
            return "; ".join(["within the radius, the hybrid keeps this class and never abstains", *box_conditions])
        if self.result:
            return self.result.certificate.guarantee
        conditions = ["within the radius, the hybrid answers this class or abstains"] if self.may_abstain else []
        return ", ".join([*conditions, *box_conditions, _LOG_GUARANTEE])

    def compute_metrics(self, norm: str) -> CertificationMetrics:
        """Return the metrics in `norm` alone. Raise PaperlibError if this entry has no such radii."""
        if self.result:
            radii = self.result.certificate.get_radii(norm)
        else:
            log_norm = norm if self.may_abstain else norm.removeprefix("constant_")
            if log_norm not in self.metrics.radii:
                available = " and ".join(self.metrics.radii) or "none"
                raise PaperlibError(f"{self.path} must have radii in {norm}, got {available}")
            radii = self.metrics.radii[log_norm]
        return replace(self.metrics, radii={norm: np.where(self.metrics.correct, radii, 0.0)})

    def summarize(self, radii: Sequence[float] = DEFAULT_RADII) -> Summary:
        """Return the metrics, the certified accuracy at each of `radii`, and a run's settings."""
        summary: Summary = {"path": str(self.path)}
        if self.result:
            summary["caption"] = self.result.caption
        if self.metrics.radii:
            summary["guarantee"] = self.describe_guarantee()
        summary |= self.metrics.summarize()
        for norm in sorted(self.metrics.radii.keys() & NORMS):
            accuracies = self.metrics.certified_accuracy(norm, radii).tolist()
            curve = {f"{radius:g}": accuracy for radius, accuracy in zip(radii, accuracies, strict=True)}
            summary[f"certified_accuracy_{norm}"] = curve
        if self.result:
            summary |= _summarize_run(self.result)
        return summary

    def format_log(self, norm: str) -> str:
        """Format a run as a log of its radii in `norm`. Each image's time is proportional to its evaluations."""
        if not self.result:
            raise PaperlibError(f"{self.path} is a log already")
        certificate = self.result.certificate
        radii = {norm.removeprefix("constant_"): certificate.get_radii(check_choice("norm", norm, RADIUS_NAMES))}
        log = CertificationLog(
            self.index,
            self.true_labels,
            certificate.label,
            radii,
            may_abstain=self.may_abstain and norm in NORMS,
            is_box_constrained=self.is_box_constrained and "l1" in radii,
        )
        seconds = self.result.run.metadata["seconds"] * certificate.evaluations / certificate.evaluations.sum()
        return log.format_text(seconds)

    def get_unequal_settings(self, other: "ReportEntry") -> list[str]:
        """Return the settings that rule out a paired comparison with `other`. A log's are unknown."""
        if not (self.result and other.result):
            return []
        # A renamed file is the same data.
        own_config, other_config = (
            result.run.config
            | {"data": result.run.config["data"]["fingerprint"], "options": result.options.enabled_names}
            for result in (self.result, other.result)
        )
        return [key for key in _PAIRED_SETTINGS if own_config.get(key) != other_config.get(key)]

    def is_same_result(self, other: "ReportEntry") -> bool:
        """Return whether both entries are one log file, or runs of one model with the same settings and seed."""
        if not (self.result and other.result):
            return self.path.resolve() == other.path.resolve()
        has_same_seed = self.result.evidence.seed == other.result.evidence.seed
        return has_same_seed and self.result.run.config == other.result.run.config

    def has_same_images(self, other: "ReportEntry") -> bool:
        """Return whether both entries have the same image indices and true labels."""
        if self.index is None or other.index is None:
            return False
        return np.array_equal(self.index, other.index) and np.array_equal(self.true_labels, other.true_labels)


def summarize_entries(
    entries: Sequence[ReportEntry], names: Sequence[str] = (), radii: Sequence[float] = DEFAULT_RADII
) -> list[Summary]:
    """Return a named summary of each entry.

    An entry with the same images and settings as the first also gets its paired difference in ℓ2 ACR.
    """
    return [
        {"name": name} | entry.summarize(radii) | _compare_entries(entry, entries[0])
        for name, entry in zip(resolve_names([entry.path for entry in entries], names), entries, strict=True)
    ]


def resolve_names(paths: Sequence[Path], names: Sequence[str] = ()) -> list[str]:
    """Return `names`, or by default each path's last part, or the whole path where that is ambiguous."""
    if names and len(names) != len(paths):
        raise PaperlibError(f"give one --name for each path: got {len(names)} for {len(paths)}")
    name_counts = Counter(path.name for path in paths)
    return list(names) or [path.name if name_counts[path.name] == 1 else str(path) for path in paths]


def apply_options(entries: Sequence[ReportEntry], options: CertificateOptions, norm: str) -> list[ReportEntry]:
    """Recompute the certification runs among `entries` with `options`, and with metrics in `norm` too."""
    check_choice("norm", norm, RADIUS_NAMES)
    if options.enabled_names and not any(entry.result and entry.result.is_certification for entry in entries):
        raise PaperlibError(f"{options.enabled_names[0]} needs the votes of a certification run, which a log lacks")
    return [entry.with_options(options, norm) for entry in entries]


def _compare_entries(entry: ReportEntry, baseline: ReportEntry) -> Summary:
    """Return the paired difference in ℓ2 ACR, or the settings that rule it out, or nothing."""
    if unequal_settings := entry.get_unequal_settings(baseline):
        return {"unequal_settings": unequal_settings}
    is_paired = entry is not baseline and entry.has_same_images(baseline) and len(entry.true_labels) > 1
    if not (is_paired and "l2" in entry.metrics.radii and "l2" in baseline.metrics.radii):
        return {}
    difference = estimate_mean(entry.metrics.radii["l2"] - baseline.metrics.radii["l2"])
    return {"change_l2": difference.value, "change_l2_interval": [difference.low, difference.high]}


def _summarize_run(result: CertificationResult) -> Summary:
    """Return the settings and the cost of a stored run."""
    config = result.run.config
    metadata = result.run.metadata
    evidence = result.evidence
    stop_reasons = np.stack([component.stop for component in evidence.components])
    return {
        "profile": metadata["profile"],
        "data": config["data"]["name"],
        **{key: config[key] for key in ("split", "noises", "n", "alpha", "weights")},
        "options": result.options.enabled_names,
        "rule": evidence.rule,
        "seed": evidence.seed,
        "precision": evidence.precision,
        "device": metadata["device"],
        "cut_short": int((stop_reasons == StopReason.DOMINATED).any(axis=0).sum()),
        "given_up": int((stop_reasons[0] == StopReason.MISCLASSIFIED).sum()),
        "evaluations": int(evidence.count_evaluations().sum()),
        "seconds": metadata["seconds"],
    }
