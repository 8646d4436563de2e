"""The paper's baseline: a linear probe, which may abstain by margin, and the exact attack on it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from paperlib.abstention.least_distance import solve_least_distance
from paperlib.abstention.subspaces import check_directions, compute_bases
from paperlib.abstention.validation import check_class_labels, check_finite_array, encode_labels
from paperlib.errors import PaperlibError
from paperlib.utils.typing import FloatArray, IntArray
from paperlib.utils.validation import check_non_negative


@dataclass(frozen=True)
class LinearAttack:
    """The result of the attack on a linear probe.

    Attributes:
        length: Shape [queries]. The norm of the smallest successful perturbation, or ∞ if there is none.
        point: Shape [queries, n2]. The perturbed query, or the query itself where `length` is ∞.
    """

    length: FloatArray
    point: FloatArray


class LinearProbe:
    """A linear classifier on features. Class k, counted from 0, has the logit weights[k]·x + biases[k].

    Args:
        weights: Shape [classes, n2], for two or more classes.
        biases: Shape [classes].
    """

    def __init__(self, weights: ArrayLike, biases: ArrayLike) -> None:
        self.weights = check_finite_array("weights", weights, 2).astype(np.float64)
        self.biases = check_finite_array("biases", biases, 1)
        if len(self.weights) < 2 or len(self.weights) != len(self.biases):
            raise PaperlibError(
                "weights and biases must have shapes (classes, n2) and (classes,) with classes >= 2, "
                f"got {self.weights.shape} and {self.biases.shape}"
            )

    @classmethod
    def fit(cls, features: ArrayLike, labels: ArrayLike) -> Self:
        """Fit a probe by logistic regression.

        Args:
            features: Shape [m, n2].
            labels: Shape [m]. They must be 0, 1, 2, …, with none left out.

        Returns:
            A new probe.
        """
        from sklearn.linear_model import LogisticRegression

        points = check_finite_array("features", features, 2)
        labels = check_class_labels(labels)
        if len(labels) != len(points):
            raise PaperlibError(f"labels must have shape ({len(points)},), got {labels.shape}")
        classes = np.unique(labels).tolist()
        if classes != list(range(max(len(classes), 2))):
            raise PaperlibError(f"labels must be 0, 1, 2, … with none left out, got {classes[:10]}")
        center = points.mean(0)
        # Whitening lets the solver converge in a few dozen iterations.
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(points, rowvar=False)))
        whitening = (axes / np.sqrt(variances + 1e-3 * variances.mean() + 1e-30)).astype(points.dtype)
        # An encoder overfits its own training images, so more of them must not weaken the penalty.
        penalty = max(10, len(points) / 500)
        model = LogisticRegression(max_iter=1000)
        if "alpha" in model.get_params():
            model.set_params(alpha=penalty)
        else:
            # GPU images have a scikit-learn from before 1.10, which takes only the penalty's inverse.
            model.set_params(C=1 / penalty)
        model.fit((points - center) @ whitening, labels)
        weights = model.coef_ @ whitening.T
        biases = model.intercept_
        if len(weights) == 1:
            weights = np.vstack([-weights, weights]) / 2
            biases = np.hstack([-biases, biases]) / 2
        return cls(weights, biases - weights @ center)

    def predict(self, features: ArrayLike) -> tuple[IntArray, FloatArray]:
        """Classify each query.

        Args:
            features: Shape [queries, n2].

        Returns:
            Each query's class, and its margin: the Euclidean distance to the nearest decision boundary.
        """
        logits = self._check_queries(features) @ self.weights.T + self.biases
        predictions = logits.argmax(1)
        margins = np.empty(len(logits))
        for label in np.unique(predictions):
            rows = predictions == label
            logit_margins = np.delete(logits[rows, label, None] - logits[rows], label, 1)
            slopes = np.delete(self._compute_slopes(label), label)
            distances = np.divide(logit_margins, slopes, out=np.full(logit_margins.shape, np.inf), where=slopes > 0)
            margins[rows] = distances.min(1)
        return predictions, margins

    def attack(self, features: ArrayLike, labels: ArrayLike, directions: ArrayLike, margin: float = 0) -> LinearAttack:
        """Find each query's smallest perturbation, within its subspace, that causes a wrong prediction.

        Args:
            features: Shape [queries, n2].
            labels: The true classes, of shape [queries].
            directions: Vectors that span each subspace, of shape [queries, n2, n3], or [queries, n2] for lines.
            margin: The margin that the wrong prediction must reach.

        Returns:
            The perturbation's norm `length` and the perturbed `point`, for each query.
        """
        queries = self._check_queries(features)
        margin = check_non_negative("margin", margin)
        classes = np.arange(len(self.weights))
        true_classes = encode_labels(labels, classes, len(queries))
        directions = check_directions(directions, queries)
        slopes = np.array([self._compute_slopes(label) for label in classes.tolist()])
        attack = LinearAttack(np.full(len(queries), np.inf), queries.astype(np.float64))
        for row, (query, true_class) in enumerate(zip(queries, true_classes, strict=True)):
            [basis] = compute_bases(directions[row, None])
            logits = self.weights @ query + self.biases
            projected_weights = self.weights @ basis
            for target in classes[classes != true_class].tolist():
                normals = projected_weights - projected_weights[target]
                normals[np.linalg.norm(normals, axis=1) <= 1e-13 * slopes[target]] = 0
                step, _ = solve_least_distance(normals, logits[target] - logits - margin * slopes[target], 0)
                if step is None:
                    continue
                length = np.linalg.norm(step)
                if length < attack.length[row]:
                    attack.length[row] = length
                    attack.point[row] = query + basis @ step
        return attack

    def _compute_slopes(self, label: int) -> FloatArray:
        """Return the gradient norm of each class's logit minus the logit of `label`."""
        return np.linalg.norm(self.weights - self.weights[label], axis=1)

    def _check_queries(self, features: ArrayLike) -> np.ndarray:
        queries = check_finite_array("features", features, 2)
        if queries.shape[1] != self.weights.shape[1]:
            raise PaperlibError(f"features must have {self.weights.shape[1]} columns, got {queries.shape[1]}")
        return queries
