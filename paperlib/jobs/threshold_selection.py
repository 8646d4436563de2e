"""Choosing the abstention threshold τ and the outlier-removal parameter σ on validation points."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from paperlib.abstention.measuring import Neighborhood
from paperlib.abstention.tradeoff import Tradeoff
from paperlib.errors import PaperlibError
from paperlib.jobs.features import LabeledFeatures, read_features
from paperlib.utils.rng import Purpose, derive_seed
from paperlib.utils.typing import FloatArray
from paperlib.utils.validation import check_positive, check_probability

if TYPE_CHECKING:
    from paperlib.inference.devices import DeviceLike

GUARANTEE = "against moves along a random subspace of feature space, not worst-case changes to pixels"
CURVE_COLUMNS = ("sigma", "tau", "natural_error", "robust_error", "abstention")


@dataclass(frozen=True)
class SelectionCriterion:
    """Minimize robust error plus `cost` times abstention, or robust error with abstention at most `budget`."""

    cost: float | None
    budget: float | None

    @classmethod
    def from_options(cls, cost: float | None, budget: float | None) -> Self:
        """Validate --cost and --budget. With neither, the cost is 1."""
        if budget is None:
            return cls(check_positive("cost", 1 if cost is None else cost), None)
        if cost is not None:
            raise PaperlibError("give --cost or --budget, not both")
        return cls(None, check_probability("budget", budget))

    def select_threshold(self, tradeoff: Tradeoff) -> tuple[float, float]:
        """Return the best τ on `tradeoff`, and the value of the objective at it."""
        if self.budget is not None:
            tau = _round_threshold(tradeoff.tau_for_abstention(self.budget), tradeoff)
            return tau, float(tradeoff.robust_error(tau))
        assert self.cost is not None
        tau = _round_threshold(tradeoff.best_tau(self.cost), tradeoff)
        return tau, float(tradeoff.loss(tau, self.cost))


@dataclass(frozen=True)
class ThresholdCandidates:
    """For each σ, one classifier's trade-off on validation points and on test points."""

    tradeoffs: dict[float, tuple[Tradeoff, Tradeoff]]
    caption: str

    @classmethod
    def from_splits(
        cls,
        splits: dict[str, LabeledFeatures],
        description: str,
        sigmas: list[float],
        n3: int,
        seed: int,
        device: "DeviceLike",
    ) -> Self:
        """Fit the "train" split, and attack the "validation" and "test" splits along independent subspaces."""
        neighborhood = Neighborhood(*splits["train"], device)
        validation_seed = derive_seed(seed, Purpose.VALIDATION)
        tradeoffs = {}
        for sigma in sigmas:
            validation = neighborhood.measure(*splits["validation"], sigma, n3, validation_seed)
            test = neighborhood.measure(*splits["test"], sigma, n3, seed)
            tradeoffs[sigma] = validation, test
        train_count, feature_count = neighborhood.points.shape
        caption = (
            f"{len(splits['test'][1]):,} test points of {description}, against {train_count:,} training points; "
            f"{feature_count} features; n3 = {n3}."
        )
        return cls(tradeoffs, caption)

    @classmethod
    def from_file(cls, path: Path, sigmas: list[float], n3: int, seed: int, device: "DeviceLike") -> Self:
        """Measure the features in the .npz file at `path`."""
        return cls.from_splits(read_features(path, seed), str(path), sigmas, n3, seed, device)

    def recommend(self, criterion: SelectionCriterion) -> dict[str, Any]:
        """Select τ and σ on the validation points alone, and return the test rates as `abstain --json` prints them."""
        selections = {
            sigma: criterion.select_threshold(validation)
            for sigma, (validation, _) in self.tradeoffs.items()
            if np.isfinite(validation.distance).any()
        }
        if not selections:
            raise PaperlibError("sigma deletes every training point, so every threshold abstains: lower it")
        best_sigma = min(selections, key=lambda sigma: selections[sigma][1])
        tau, _ = selections[best_sigma]
        validation, test = self.tradeoffs[best_sigma]
        summary: dict[str, Any] = {
            "caption": self.caption,
            "tau": tau,
            "sigma": best_sigma,
            "cost": criterion.cost,
            "budget": criterion.budget,
            "validation_points": len(validation),
            "test_points": len(test),
            "guarantee": GUARANTEE,
        }
        rates = test.at(tau)
        estimates = {
            "natural_error": rates.natural_error,
            "robust_error": rates.robust_error,
            "abstention": rates.abstention,
        }
        for key, estimate in estimates.items():
            summary[key] = estimate.value
            summary[f"{key}_interval"] = [estimate.low, estimate.high]
        summary["curve"] = [
            {
                "tau": threshold,
                "natural_error": float(test.natural_error(threshold)),
                "robust_error": float(test.robust_error(threshold)),
                "abstention": float(test.abstention(threshold)),
            }
            for threshold in _select_curve_thresholds(validation)
        ]
        return summary

    def compute_curves(self) -> FloatArray:
        """Return a row of `CURVE_COLUMNS` for each σ, and each τ at which a rate on the test points changes."""
        blocks = []
        for sigma, (_, test) in self.tradeoffs.items():
            taus = test.list_thresholds()
            sigmas = np.full(len(taus), sigma)
            blocks.append(np.c_[sigmas, taus, test.natural_error(taus), test.robust_error(taus), test.abstention(taus)])
        return np.vstack(blocks)


def _round_threshold(tau: float, tradeoff: Tradeoff) -> float:
    """Round `tau` up to the fewest digits that change no rate, so that the printed value is the evaluated one."""
    for digit_count in range(4, 18):
        rounded_tau = float(Context(digit_count, ROUND_CEILING).create_decimal(tau))
        if tradeoff.at(rounded_tau) == tradeoff.at(tau):
            return rounded_tau
    return tau


def _select_curve_thresholds(validation: Tradeoff) -> list[float]:
    """Return thresholds that range from abstaining on half of the points to losing most to the attack."""
    taus = np.quantile(validation.distance, [0.5, 0.8, 0.9, 0.95, 0.99, 1]).tolist()
    critical_taus = validation.critical[np.isfinite(validation.critical)]
    if len(critical_taus):
        taus += [tau for tau in np.quantile(critical_taus, [0.5, 0.9]) if tau > taus[-1]]
    return sorted({float(f"{tau:.4g}") for tau in taus})
