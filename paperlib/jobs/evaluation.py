"""The accuracy and the certified radii of a smoothed classifier on labeled data. Reading them needs no torch."""

import os
import tempfile
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from paperlib.errors import PaperlibError
from paperlib.jobs.results import VOTES_FILENAME, CertificationResult
from paperlib.smoothing.evidence import RADIUS_NAMES, Certificate
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.storage.run_store import RECORD_FILENAME, Run
from paperlib.utils.parsing import parse_radii
from paperlib.utils.stats import Estimate, estimate_proportion
from paperlib.utils.typing import FloatArray, IntArray
from paperlib.utils.validation import check_bool, check_choice


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate` or `load_run`. Every figure is computed from the per-image votes.

    An image counts as correct if it is certified with its true label. The intervals are 95% confidence intervals over
    images. A norm is "l1", "l2" or "linf", or one of these after "constant_" for a hybrid's smaller radius.

    Args:
        result: The votes, the true labels and the settings.
    """

    result: CertificationResult

    def __len__(self) -> int:
        return len(self.true_labels)

    def __repr__(self) -> str:
        figures = [f"images={len(self)}", f"accuracy={self.accuracy:.3f}"]
        if self.result.target_radii:
            figures.append(f"radii={self.result.target_radii}")
        else:
            figures += [f"acr_{norm}={self.acr(norm):.3f}" for norm in ("l1", "l2")]
        return f"Evaluation({', '.join(figures)})"

    @property
    def certificate(self) -> Certificate:
        """The label and the radii of each image. An image that was skipped as misclassified abstains."""
        return self.result.certificate

    @property
    def true_labels(self) -> IntArray:
        """The true label of each image."""
        return self.result.true_labels

    @property
    def indices(self) -> IntArray:
        """The index of each image in its data."""
        return self.result.index

    @property
    def caption(self) -> str:
        """The data, model, noise, n and options behind the figures."""
        return self.result.caption

    @property
    def accuracy(self) -> float:
        """The fraction of images that are correct. An abstention counts as incorrect."""
        return self._metrics.accuracy.value

    @property
    def accuracy_interval(self) -> tuple[float, float]:
        """The Clopper–Pearson interval of `accuracy`."""
        estimate = self._metrics.accuracy
        return estimate.low, estimate.high

    def acr(self, norm: str = "l2") -> float:
        """Compute the average certified radius. It warns if sampling stopped at a list of `radii`.

        Args:
            norm: The norm of the radii.

        Returns:
            The mean radius over all images, counting 0 for an incorrect one.
        """
        return self._estimate_acr(norm).value

    def acr_interval(self, norm: str = "l2") -> tuple[float, float]:
        """Compute the normal interval of `acr`.

        Args:
            norm: The norm of the radii.

        Returns:
            The lower and the upper end. They are NaN for a single image.
        """
        estimate = self._estimate_acr(norm)
        return estimate.low, estimate.high

    def certified_accuracy(self, norm: str, radii: ArrayLike) -> FloatArray | float:
        """Compute the fraction of images that are correct with at least each radius.

        Args:
            norm: The norm of the radii.
            radii: A radius or a list of radii. Each is a number, or text such as "2/255".

        Returns:
            An array with one entry per radius, or a float for a single number.
        """
        fractions = np.array([estimate.value for estimate in self._estimate_certified_accuracy(norm, radii)])
        return float(fractions[0]) if _is_single_radius(radii) else fractions

    def certified_accuracy_interval(self, norm: str, radii: ArrayLike) -> tuple[FloatArray, FloatArray]:
        """Compute the Clopper–Pearson interval of `certified_accuracy` at each radius separately.

        Args:
            norm: The norm of the radii.
            radii: A radius or a list of radii. Each is a number, or text such as "2/255".

        Returns:
            The lower and the upper ends, each shaped as `certified_accuracy` is.
        """
        ends = np.array([(estimate.low, estimate.high) for estimate in self._estimate_certified_accuracy(norm, radii)])
        low, high = ends[0] if _is_single_radius(radii) else ends.T
        return low, high

    def with_options(self, *, two_class: bool = False, box: bool = False, exact_l2: bool = False) -> "Evaluation":
        """Recompute the radii from the same votes, with other options. Choose them before seeing the result.

        Args:
            two_class: Whether to bound the runner-up class too, as in `Smoothed.certify`.
            box: Whether the ℓ1 radii cover only perturbed inputs in [0, 1]. Unless `evaluate` had this option, the
                pixels are not at hand, so the radii are the worst case over inputs in [0, 1].
            exact_l2: Whether to use the exact ℓ2 radius of uniform noise, as in `Smoothed.certify`.

        Returns:
            A new `Evaluation`.
        """
        return Evaluation(self.result.with_options(two_class=two_class, box=box, exact_l2=exact_l2))

    def save(self, path: str | Path, *, overwrite: bool = False) -> Path:
        """Write the votes and the settings as a run, which `load_run` and `paperlib report` read.

        Args:
            path: The directory to create.
            overwrite: Whether to replace a certification run at `path`. Nothing else is ever replaced, and a failed
                write leaves that run intact.

        Returns:
            The directory.

        Raises:
            PaperlibError: If `path` exists and may not be replaced, or cannot be written.
        """
        directory = Path(path).expanduser()
        check_bool("overwrite", overwrite)
        is_existing = os.path.lexists(directory)
        if is_existing:
            if not all((directory / name).is_file() for name in (RECORD_FILENAME, VOTES_FILENAME)):
                raise PaperlibError(f"{directory} exists already and is not a run: choose another path")
            if not overwrite:
                raise PaperlibError(f"{directory} exists already: choose another path, or pass overwrite=True")
        parent = directory if is_existing else directory.parent  # A rename must stay within one file system.
        try:
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=parent) as staging_directory:
                run = Run(Path(staging_directory, "new"), self.result.run.config, dict(self.result.run.metadata))
                replace(self.result, run=run).save(options=self.result.options.enabled_names)
                if is_existing:
                    _replace_run_files(run.directory, directory, Path(staging_directory, VOTES_FILENAME))
                else:
                    run.directory.rename(directory)
        except OSError as error:
            raise PaperlibError(f"cannot write {directory}: {error.strerror}") from error
        return directory

    @cached_property
    def _metrics(self) -> CertificationMetrics:
        radii = {name: self.certificate.get_radii(name) for name in RADIUS_NAMES}
        return CertificationMetrics.from_predictions(self.certificate.label, self.true_labels, **radii)

    def _estimate_acr(self, norm: str) -> Estimate:
        if self.result.target_radii:
            warnings.warn(f"the ACR is understated: {self.result.describe_targets()}", stacklevel=3)
        return self._metrics.acr(norm)

    def _estimate_certified_accuracy(self, norm: str, radii: ArrayLike) -> list[Estimate]:
        image_radii = self._metrics.radii[check_choice("norm", norm, RADIUS_NAMES)]
        thresholds = parse_radii("radii", radii)
        targets = self.result.target_radii
        if targets and (norm != self.result.run.config["norm"] or not set(thresholds) <= set(targets)):
            warnings.warn(f"the certified accuracy is understated: {self.result.describe_targets()}", stacklevel=3)
        return [estimate_proportion(self._metrics.correct & (image_radii >= radius)) for radius in thresholds]


def load_run(path: str | Path) -> Evaluation:
    """Open a certification run. It imports neither torch nor the run's model or noise.

    Args:
        path: A directory that `Evaluation.save` or `paperlib certify` wrote, or a file in it.

    Returns:
        Its `Evaluation`, with the options that it was saved with.

    Raises:
        PaperlibError: If `path` is not a finished certification run, or is damaged.
    """
    directory = Path(path).expanduser()
    if directory.name in (RECORD_FILENAME, VOTES_FILENAME):
        directory = directory.parent
    if not directory.is_dir():
        problem = "is not a run's directory" if directory.exists() else "does not exist"
        raise PaperlibError(f"{directory} {problem}")
    result = CertificationResult.from_run(Run.open(directory))
    result.check_finished()
    result.check_certification()
    return Evaluation(result)


def _replace_run_files(source: Path, target: Path, backup_path: Path) -> None:
    """Move the votes and the record from `source` to `target`. Restore the old votes unless the record was moved."""
    try:
        (target / VOTES_FILENAME).replace(backup_path)
        (source / VOTES_FILENAME).replace(target / VOTES_FILENAME)
        (source / RECORD_FILENAME).replace(target / RECORD_FILENAME)
    finally:
        if backup_path.exists() and (source / RECORD_FILENAME).exists():
            backup_path.replace(target / VOTES_FILENAME)


def _is_single_radius(radii: ArrayLike) -> bool:
    return "," not in radii if isinstance(radii, str) else np.isscalar(radii)
