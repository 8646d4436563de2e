"""Accuracy and average certified radius (ACR), with 95% intervals over images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paperlib.errors import PaperlibError
from paperlib.smoothing.evidence import Certificate
from paperlib.smoothing.norms import DEFAULT_NORMS
from paperlib.smoothing.votes import ABSTAIN
from paperlib.utils.stats import Estimate, estimate_mean, estimate_proportion
from paperlib.utils.typing import FloatArray
from paperlib.utils.validation import check_choice


@dataclass(frozen=True)
class CertificationMetrics:
    """Per-image results. `radii` maps each available norm to radii, which are 0 for incorrect predictions."""

    correct: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    radii: dict[str, FloatArray]
    is_acr_understated: bool = False  # Whether sampling stopped at a list of radii, short of each image's best.

    @classmethod
    def from_predictions(cls, predicted: ArrayLike, true_labels: ArrayLike, **radii: ArrayLike) -> Self:
        """Compare `predicted` with `true_labels`. Each keyword gives the certified radii in the norm that it names."""
        predicted = np.asarray(predicted)
        true_labels = np.asarray(true_labels)
        if predicted.shape != true_labels.shape or not true_labels.size:
            raise PaperlibError(
                f"true_labels must be non-empty with the shape {predicted.shape} of predicted, got {true_labels.shape}"
            )
        correct = (predicted == true_labels) & (predicted != ABSTAIN)
        return cls(
            correct, predicted == ABSTAIN, {norm: np.where(correct, values, 0.0) for norm, values in radii.items()}
        )

    @classmethod
    def from_certificate(
        cls, certificate: Certificate, true_labels: ArrayLike, norms: Sequence[str] = DEFAULT_NORMS
    ) -> Self:
        """Compare `certificate` with `true_labels` in `norms`. A hybrid's metrics include its constant radii."""
        radii = {norm: certificate.get_radii(norm) for norm in norms}
        if len(certificate.evidence.components) > 1:
            radii |= {f"constant_{norm}": certificate.get_radii(f"constant_{norm}") for norm in norms}
        return cls.from_predictions(certificate.label, true_labels, **radii)

    @property
    def accuracy(self) -> Estimate:
        """The fraction of images with the correct label. An abstention counts as incorrect."""
        return estimate_proportion(self.correct)

    def acr(self, norm: str) -> Estimate:
        """Return the average certified radius in `norm`."""
        estimate = estimate_mean(self.radii[check_choice("norm", norm, self.radii)])
        return replace(estimate, low=0.0) if estimate.low < 0 else estimate

    def certified_accuracy(self, norm: str, radii: ArrayLike) -> FloatArray:
        """Return, for each of `radii`, the fraction of images that are correct with at least that radius in `norm`."""
        sorted_radii = np.sort(self.radii[check_choice("norm", norm, self.radii)][self.correct])
        return (len(sorted_radii) - np.searchsorted(sorted_radii, radii)) / len(self.correct)

    def summarize(self) -> dict[str, Any]:
        """Return the metrics and their intervals under the keys of the JSON report."""
        summary: dict[str, Any] = {"images": len(self.correct), "abstained": float(self.abstained.mean())}
        estimates = {"accuracy": self.accuracy} | {f"acr_{norm}": self.acr(norm) for norm in self.radii}
        for name, estimate in estimates.items():
            interval = None if math.isnan(estimate.low) else [estimate.low, estimate.high]
            summary |= {name: estimate.value, f"{name}_interval": interval}
        if self.is_acr_understated:
            summary["acr_understated"] = True
        return summary
