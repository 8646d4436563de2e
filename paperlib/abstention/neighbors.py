"""Algorithm 1 as a scikit-learn estimator."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from paperlib.abstention.attack import Attack, Attacker
from paperlib.abstention.measuring import measure_tradeoff
from paperlib.abstention.outliers import OutlierFilter
from paperlib.abstention.search import NeighborSearch, check_device
from paperlib.abstention.subspaces import check_directions
from paperlib.abstention.tradeoff import Tradeoff
from paperlib.abstention.validation import check_finite_array, check_label_types, encode_labels, to_numpy
from paperlib.errors import PaperlibError
from paperlib.utils.rng import resolve_seed
from paperlib.utils.typing import FloatArray, IntArray
from paperlib.utils.validation import check_int, check_non_negative

if TYPE_CHECKING:
    from paperlib.inference.devices import DeviceLike

_DTYPES = [np.float64, np.float32]
_COPY_CHUNK_BYTES = 2**25
_MAX_COPY_THREADS = 8
_ABSTAIN_INDEX = -1
_UNSEEN_CLASS_INDEX = -2


class AbstainingNeighbors(ClassifierMixin, BaseEstimator):
    """Predicts the nearest training point's label if it is strictly nearer than `tau`, and otherwise abstains.

    Its guarantee is against perturbations along a random subspace of feature space, not worst-case changes to pixels.
    Distances are Euclidean and exact in float64. A tie goes to the training point with the lowest index.

    Args:
        tau: The distance threshold. It is in the features' units, so it has no useful default: ∞ never abstains.
            It may change after `fit`.
        sigma: `fit` first removes, simultaneously, every point strictly nearer than this to another class.
        abstain_label: What `predict` returns to abstain. By default that is "abstain" for text labels, and
            for numbers -1, or one less than the smallest label if some are negative.
        device: Where large searches, outlier removal and attacks along lines filter the points, such as "cuda".
            None takes CUDA or MPS if present. Float64 on the host decides among the remaining points, so the
            results do not depend on it. It may change after `fit`.

    Attributes:
        classes_: The labels seen in `fit`, sorted.
        abstain_label_: The label that marks an abstention.
        kept_: For each training point, whether outlier removal kept it.
    """

    def __init__(
        self, tau: float = math.inf, sigma: float = 0.0, abstain_label: Any = None, device: "DeviceLike" = "cpu"
    ) -> None:
        self.tau = tau
        self.sigma = sigma
        self.abstain_label = abstain_label
        self.device = device

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "kept_")

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Remove the outliers, and store a copy of the remaining training points.

        Args:
            X: Training features of shape [m, n2], as an array, a data frame or a tensor.
            y: Their labels, of shape [m]. All numbers or all text.

        Returns:
            The fitted estimator.
        """
        self.get_tau()  # Reject an invalid tau before any work.
        self._store_inliers(*self._start_fit(X, y))
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Classify each query, or abstain.

        Args:
            X: Queries of shape [queries, n2].

        Returns:
            A label or `abstain_label_` for each query.
        """
        class_indices = self._predict_class_indices(X)
        labels = [*self.classes_.tolist(), self.abstain_label_]
        has_common_dtype = self.classes_.dtype != object and np.array(labels).tolist() == labels
        return np.array(labels, None if has_common_dtype else object)[class_indices]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy. An abstention counts as an error.

        Args:
            X: Queries of shape [queries, n2].
            y: Their true labels, of shape [queries].
            sample_weight: A weight for each query. By default all are equal.

        Returns:
            The weighted fraction of correct predictions.
        """
        predictions = self._predict_class_indices(X)
        weights = np.ones(len(predictions))
        if sample_weight is not None:
            weights = check_finite_array("sample_weight", sample_weight, 1)
        if weights.shape != predictions.shape or not weights.sum() > 0:
            raise PaperlibError(
                f"sample_weight must be {len(predictions)} numbers with a positive sum, "
                f"got {len(weights)} with sum {weights.sum():g}"
            )
        # A fold may hold a class that `fit` never saw. That is a misclassification, not invalid input.
        true_classes = encode_labels(y, self.classes_, len(predictions), unseen_index=_UNSEEN_CLASS_INDEX)
        return float(np.average(predictions == true_classes, weights=weights))

    def nearest(self, X: ArrayLike) -> tuple[FloatArray, IntArray]:
        """Find each query's nearest training point, among those that were kept.

        Args:
            X: Queries of shape [queries, n2].

        Returns:
            The distance to that point, and its row in the `X` of `fit`. They are ∞ and -1 if no point was kept.
        """
        queries = self._check_queries(X)
        distances, indices = self._get_search().find_nearest(queries)
        return distances, np.append(np.flatnonzero(self.kept_), -1)[indices]

    def attack(self, X: ArrayLike, y: ArrayLike, directions: ArrayLike) -> Attack:
        """Run the exact attack on each query, within its own subspace. Ties count for the attacker.

        Args:
            X: Queries of shape [queries, n2].
            y: Their true labels, of shape [queries].
            directions: Vectors that span each subspace, of shape [queries, n2, n3], or [queries, n2] for lines.
                They need not be orthonormal or independent.

        Returns:
            For each query: `critical_tau`, the adversarial `point`, and `rival`, its distance to another class.
        """
        queries = self._check_queries(X)
        true_classes = encode_labels(y, self.classes_, len(queries))
        directions = check_directions(directions, queries)
        search = self._get_search()
        attacker = Attacker(search.points, self._class_indices, search.find_line_candidates)
        return attacker.run(queries, true_classes, directions)

    def critical_tau(self, X: ArrayLike, y: ArrayLike, directions: ArrayLike) -> FloatArray:
        """Compute the threshold above which `attack` causes a wrong prediction. It does not depend on `tau`.

        Args:
            X: Queries of shape [queries, n2].
            y: Their true labels, of shape [queries].
            directions: Vectors that span each subspace, as in `attack`.

        Returns:
            A threshold for each query, or ∞ where no attack succeeds.
        """
        return self.attack(X, y, directions).critical_tau

    def measure(self, X: ArrayLike, y: ArrayLike, n3: int = 1, seed: int | None = None) -> Tradeoff:
        """Classify each query, and attack it along one uniformly random subspace.

        Args:
            X: Queries of shape [queries, n2]. They should not be training points.
            y: Their true labels, of shape [queries]. A class that `fit` never saw is always misclassified.
            n3: The dimension of the subspaces.
            seed: Seeds the subspaces. None draws a new seed.

        Returns:
            A `Tradeoff`, which gives the error and abstention rates at every τ.
        """
        queries = self._check_queries(X)
        true_classes = encode_labels(y, self.classes_, len(queries), unseen_index=_UNSEEN_CLASS_INDEX)
        n3 = check_int("n3", n3, maximum=queries.shape[1])
        return measure_tradeoff(self._get_search(), self._class_indices, queries, true_classes, n3, resolve_seed(seed))

    def get_tau(self) -> float:
        """Return the threshold that `predict` uses.

        Returns:
            `tau`, checked to be non-negative.
        """
        if np.array_equal(self.tau, math.inf):
            return math.inf
        return check_non_negative("tau", self.tau)

    def _start_fit(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, IntArray]:
        """Discard any earlier fit, set the label attributes, and return the points and their class indices."""
        check_non_negative("sigma", self.sigma)
        check_device(self.device)
        self.__dict__.pop("kept_", None)  # If this fit fails, the estimator must not predict from an earlier one.
        with translate_sklearn_errors():
            X, y = validate_data(self, to_numpy(X), check_label_types(y), dtype=_DTYPES)
            try:
                check_classification_targets(y)
                self.classes_, class_indices = np.unique(y, return_inverse=True)
            except TypeError as error:
                raise PaperlibError("labels must be all numbers or all text, with none missing") from error
        # A finite float32 is within the limit, and two more passes over many points would take long.
        is_checked = np.asarray(X).dtype == np.float32 and not get_config()["assume_finite"]
        points = np.asarray(X) if is_checked else check_finite_array("features", X, 2)
        self.abstain_label_ = self._resolve_abstain_label()
        return points, class_indices

    def _store_inliers(self, points: np.ndarray, class_indices: IntArray) -> None:
        kept_mask = OutlierFilter(points, class_indices, self.device).get_kept_mask(self.sigma)
        self._search = NeighborSearch(_copy_rows(points, np.flatnonzero(kept_mask)), device=self.device)
        self._class_indices = class_indices[kept_mask]
        self.kept_ = kept_mask

    def _get_search(self) -> NeighborSearch:
        """Return the search, which is replaced if `device` changed after `fit`."""
        if self._search.device != self.device:
            check_device(self.device)
            self._search = NeighborSearch(self._search.points, device=self.device)
        return self._search

    def _resolve_abstain_label(self) -> Any:
        classes = self.classes_.tolist()
        label = self.abstain_label
        if label is None:
            label = "abstain" if isinstance(classes[0], str | bytes) else min(classes[0], 0) - 1
        if not np.isscalar(label) or label in classes:
            raise PaperlibError(f"abstain_label must be a scalar that is not a class label, got {label!r}")
        return label

    def _check_queries(self, X: ArrayLike) -> np.ndarray:
        if self._is_plain_array(X):
            return check_finite_array("features", X, 2)
        check_is_fitted(self)
        with translate_sklearn_errors():
            return check_finite_array("features", validate_data(self, to_numpy(X), dtype=_DTYPES, reset=False), 2)

    def _is_plain_array(self, X: ArrayLike) -> bool:
        """Return whether `X` would pass scikit-learn's validation unchanged, which takes longer than a small search."""
        if type(X) is not np.ndarray or not self.__sklearn_is_fitted__() or hasattr(self, "feature_names_in_"):
            return False
        return X.dtype in _DTYPES and X.shape[1:] == (self.n_features_in_,) and len(X) > 0

    def _predict_class_indices(self, X: ArrayLike) -> IntArray:
        """Return indices into `classes_`, or `_ABSTAIN_INDEX`."""
        queries = self._check_queries(X)
        tau = self.get_tau()
        distances, indices = self._get_search().find_nearest(queries)
        return np.append(self._class_indices, _ABSTAIN_INDEX)[np.where(distances < tau, indices, -1)]


def _copy_rows(points: np.ndarray, rows: IntArray) -> np.ndarray:
    """Return a copy of `points[rows]`. Page faults take most of a large copy's time, so threads share it."""
    chunk_count = points.nbytes // _COPY_CHUNK_BYTES
    if chunk_count < 2 or not points.flags.c_contiguous:
        return points[rows]
    copy = np.empty((len(rows), points.shape[1]), points.dtype)

    def copy_chunk(chunk_rows: IntArray, destination: np.ndarray) -> None:
        points.take(chunk_rows, 0, destination, mode="clip")  # The default mode would buffer the output.

    with ThreadPoolExecutor(min(_MAX_COPY_THREADS, os.cpu_count() or 1)) as executor:
        list(executor.map(copy_chunk, np.array_split(rows, chunk_count), np.array_split(copy, chunk_count)))
    return copy


@contextmanager
def translate_sklearn_errors() -> Iterator[None]:
    """Raise a ValueError as a one-line PaperlibError, without scikit-learn's advice on other estimators."""
    try:
        yield
    except ValueError as error:
        message = str(error).partition("\nAbstainingNeighbors")[0]
        raise PaperlibError(" ".join(message.split())) from error
