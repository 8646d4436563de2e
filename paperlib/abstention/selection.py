"""Model selection for Algorithm 1: an estimator that cross-validates τ, and a scorer for scikit-learn's searches."""

from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.model_selection import KFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from paperlib.abstention.measuring import measure_tradeoff
from paperlib.abstention.neighbors import AbstainingNeighbors, translate_sklearn_errors
from paperlib.abstention.outliers import OutlierFilter
from paperlib.abstention.search import NeighborSearch
from paperlib.abstention.tradeoff import Tradeoff
from paperlib.errors import PaperlibError
from paperlib.utils.rng import Purpose, create_rng, resolve_seed
from paperlib.utils.typing import IntArray
from paperlib.utils.validation import check_int, check_positive, check_probability

if TYPE_CHECKING:
    from paperlib.inference.devices import DeviceLike


class AbstainingNeighborsCV(AbstainingNeighbors):
    """`AbstainingNeighbors` whose threshold is chosen in `fit`, by cross-validation.

    Each held-out point is classified and attacked against its fold's training points only, after outlier removal on
    those alone. One threshold is chosen on all held-out points together. The estimator is then fitted on all points.

    A budget is approximate. The folds share training points, so their distances are not exchangeable with a new
    point's, and the final fit has more points than any fold. With `sigma` = 0, more points only shorten distances,
    so on average it abstains somewhat less often than `budget`, and the attacker has more targets than `tradeoff_`
    shows. More folds reduce both gaps. With `sigma` > 0, more points also remove more, and the gap can have either
    sign. For an exact budget, call `Tradeoff.tau_for_abstention` on separate validation points. Neither method is
    valid on points that the encoder was trained on.

    Args:
        cost: Choose the τ that minimizes robust error + `cost` × abstention. It is 1 if `budget` is None too.
        budget: Choose instead the smallest τ whose cross-validated abstention probability is at most this.
            It needs at least 1/`budget` − 1 points.
        sigma: The distance for outlier removal, as in `AbstainingNeighbors`.
        n3: The dimension of the attacker's random subspaces.
        cv: A number of shuffled folds, a scikit-learn splitter, or a list of (training, held-out) index arrays.
        seed: Seeds the shuffle and the subspaces. None draws a new seed in each `fit`.
        abstain_label: What `predict` returns to abstain, as in `AbstainingNeighbors`.
        device: Where large searches and line attacks filter the points, as in `AbstainingNeighbors`.

    Attributes:
        tau_: The chosen threshold.
        tradeoff_: The `Tradeoff` of the held-out points, in the order of the folds. Its loss at `tau_` is
            optimistic, since `tau_` was chosen on it.
        classes_: The labels seen in `fit`, sorted.
        abstain_label_: The label that marks an abstention.
        kept_: For each training point, whether outlier removal kept it in the final fit.
    """

    def __init__(
        self,
        *,
        cost: float | None = None,
        budget: float | None = None,
        sigma: float = 0.0,
        n3: int = 1,
        cv: Any = 5,
        seed: int | None = 0,
        abstain_label: Any = None,
        device: "DeviceLike" = "cpu",
    ) -> None:
        self.cost = cost
        self.budget = budget
        self.sigma = sigma
        self.n3 = n3
        self.cv = cv
        self.seed = seed
        self.abstain_label = abstain_label
        self.device = device

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Choose `tau_` by cross-validation, then fit on all points.

        Args:
            X: Training features of shape [m, n2], as an array, a data frame or a tensor.
            y: Their labels, of shape [m]. All numbers or all text.

        Returns:
            The fitted estimator.
        """
        points, class_indices = self._start_fit(X, y)
        cost = check_positive("cost", 1.0 if self.cost is None else self.cost)
        if self.budget is not None:
            check_probability("budget", self.budget)
            if self.cost is not None:
                raise PaperlibError(f"pass cost or budget, not both: got cost={self.cost} and budget={self.budget}")
        self.tradeoff_ = self._cross_validate(points, class_indices)
        if np.isinf(self.tradeoff_.distance).all():
            raise PaperlibError(f"sigma={self.sigma} deletes every training point, so every threshold abstains")
        if self.budget is None:
            self.tau_ = self.tradeoff_.best_tau(cost)
        else:
            self.tau_ = self.tradeoff_.tau_for_abstention(self.budget)
        self._store_inliers(points, class_indices)
        return self

    def get_tau(self) -> float:
        """Return the threshold that `predict` uses.

        Returns:
            `tau_`.
        """
        check_is_fitted(self)
        return self.tau_

    def _cross_validate(self, points: np.ndarray, class_indices: IntArray) -> Tradeoff:
        n3 = check_int("n3", self.n3, maximum=points.shape[1])
        rng = create_rng(resolve_seed(self.seed), Purpose.SPLITTING)
        tradeoffs = []
        for train_rows, held_out_rows in self._list_folds(points, class_indices, int(rng.integers(2**32))):
            outlier_filter = OutlierFilter(points[train_rows], class_indices[train_rows], self.device)
            kept_rows = train_rows[outlier_filter.get_kept_mask(self.sigma)]
            tradeoff = measure_tradeoff(
                NeighborSearch(points[kept_rows], device=self.device),
                class_indices[kept_rows],
                points[held_out_rows],
                class_indices[held_out_rows],
                n3,
                seed=int(rng.integers(2**53)),
            )
            tradeoffs.append(tradeoff)
        return Tradeoff.concatenate(tradeoffs)

    def _list_folds(self, points: np.ndarray, class_indices: IntArray, seed: int) -> list[tuple[IntArray, IntArray]]:
        """Return each fold's training rows and held-out rows, checked to be disjoint."""
        with translate_sklearn_errors():
            if isinstance(self.cv, Real):
                splitter = KFold(check_int("cv", self.cv, minimum=2), shuffle=True, random_state=seed)
            else:
                splitter = check_cv(self.cv, class_indices, classifier=True)
            splits = list(splitter.split(points, class_indices))
        all_rows = np.arange(len(points))
        folds = []
        for train_index, held_out_index in splits:
            try:
                train_rows = all_rows[train_index]
                held_out_rows = all_rows[held_out_index]
            except IndexError as error:
                raise PaperlibError(f"cv must yield indices of the {len(points)} points: {error}") from error
            shared_count = len(np.intersect1d(train_rows, held_out_rows))
            if shared_count or not len(train_rows) or not len(held_out_rows):
                raise PaperlibError(
                    "cv must yield disjoint, non-empty training and held-out rows, "
                    f"got {len(train_rows)} and {len(held_out_rows)} with {shared_count} in common"
                )
            folds.append((train_rows, held_out_rows))
        if not folds:
            raise PaperlibError("cv must yield at least one fold, got none")
        return folds


@dataclass(frozen=True)
class RobustLossScorer:
    """A scikit-learn scorer: −(robust error + `cost` × abstention), so that higher is better.

    Pass it as `scoring` to `GridSearchCV` or `cross_val_score`. The default score, accuracy, never decreases with τ,
    so a search on it always favors never abstaining.

    Args:
        cost: The cost of an abstention relative to an error. Positive.
        n3: The dimension of the attacker's random subspaces.
        seed: Seeds the subspaces, so that every candidate meets the same ones.
    """

    cost: float = 1.0
    n3: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        # A search turns a scorer's exception into a NaN score, so invalid arguments are rejected here.
        check_positive("cost", self.cost)
        check_int("n3", self.n3)
        check_int("seed", self.seed, minimum=0)

    def __call__(self, estimator: BaseEstimator, X: ArrayLike, y: ArrayLike) -> float:
        """Attack each query along one random subspace, and score the estimator at its own threshold.

        Args:
            estimator: A fitted `AbstainingNeighbors` or `AbstainingNeighborsCV`, or a pipeline that ends in one.
                The attack is then on the features that reach that last step.
            X: Queries that the estimator was not fitted on.
            y: Their true labels.

        Returns:
            The negated loss, between −(1 + `cost`) and 0.
        """
        while isinstance(estimator, Pipeline):
            if len(estimator) > 1:
                X = estimator[:-1].transform(X)
            estimator = estimator[-1]
        if not isinstance(estimator, AbstainingNeighbors):
            raise PaperlibError(
                f"estimator must be AbstainingNeighbors or a pipeline that ends in it, got {type(estimator).__name__}"
            )
        return -float(estimator.measure(X, y, self.n3, self.seed).loss(estimator.get_tau(), self.cost))
