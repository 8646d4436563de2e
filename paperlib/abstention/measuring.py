"""From features to a `Tradeoff`: each query's nearest neighbor, and the attack along its own random subspace."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paperlib.abstention.attack import Attacker
from paperlib.abstention.outliers import OutlierFilter
from paperlib.abstention.search import NeighborSearch, check_device
from paperlib.abstention.subspaces import random_subspaces
from paperlib.abstention.tradeoff import Tradeoff
from paperlib.abstention.validation import check_class_labels, check_finite_array, encode_labels
from paperlib.errors import PaperlibError
from paperlib.utils.progress import create_progress_bar
from paperlib.utils.rng import Purpose, create_rng, resolve_seed
from paperlib.utils.typing import FloatArray, IntArray
from paperlib.utils.validation import check_int, check_non_negative

if TYPE_CHECKING:
    from paperlib.inference.devices import DeviceLike

_BLOCK_SIZE = 200  # Queries whose subspaces come from one random stream. Stored runs depend on it.


class Neighborhood:
    """Labeled training features, on which Algorithm 1 can be measured at any σ.

    The distances between classes, which every σ needs, are computed once.

    Args:
        features: Shape [m, n2].
        labels: Shape [m]. All integers or all text.
        device: Where large searches and line attacks filter the points, as in `AbstainingNeighbors`.
    """

    def __init__(self, features: ArrayLike, labels: ArrayLike, device: "DeviceLike" = "cpu") -> None:
        check_device(device)
        self.device = device
        self.points = check_finite_array("features", features, 2)
        labels = check_class_labels(labels)
        if labels.shape != self.points.shape[:1] or not self.points.size:
            raise PaperlibError(
                "features and labels must have non-empty shapes (m, n2) and (m,), "
                f"got {self.points.shape} and {labels.shape}"
            )
        self.classes, self.class_indices = np.unique(labels, return_inverse=True)
        self._outlier_filter = OutlierFilter(self.points, self.class_indices, device)

    def get_kept_mask(self, sigma: float) -> NDArray[np.bool_]:
        """Return whether each training point is kept by outlier removal at `sigma`."""
        return self._outlier_filter.get_kept_mask(sigma)

    def sigma_edges(self, low: float, high: float) -> FloatArray:
        """Split a range of σ into strips, within each of which the same training points are kept.

        Args:
            low: The smallest σ.
            high: The largest σ.

        Returns:
            `low`, each σ in between at which a point is removed, and `high`. Strip k is (edges[k], edges[k + 1]].
        """
        if not check_non_negative("low", low) < check_non_negative("high", high):
            raise PaperlibError(f"the range of sigma must have low < high, got {low} and {high}")
        return np.unique(np.append(self._outlier_filter.separation.clip(low, high), [low, high]))

    def measure(
        self, queries: ArrayLike, labels: ArrayLike, sigma: float = 0.0, n3: int = 1, seed: int | None = None
    ) -> Tradeoff:
        """Classify each query, and attack it along one uniformly random subspace.

        Args:
            queries: Shape [count, n2]. They should not be training points.
            labels: Their true labels, of shape [count].
            sigma: Training points strictly nearer than this to another class are removed first.
            n3: The dimension of the subspaces.
            seed: Seeds the subspaces, which are the same for every `sigma`. None draws a new seed.

        Returns:
            A `Tradeoff`, which gives the error and abstention rates at every τ.
        """
        queries = check_finite_array("queries", queries, 2)
        n2 = self.points.shape[1]
        if queries.shape[1] != n2 or not len(queries):
            raise PaperlibError(f"expected one or more queries of {n2} features, got shape {queries.shape}")
        true_classes = encode_labels(labels, self.classes, len(queries))
        n3 = check_int("n3", n3, maximum=n2)
        seed = resolve_seed(seed)
        kept_mask = self.get_kept_mask(sigma)
        kept = slice(None) if kept_mask.all() else kept_mask  # A slice avoids a copy.
        search = NeighborSearch(self.points[kept], device=self.device)
        return measure_tradeoff(search, self.class_indices[kept], queries, true_classes, n3, seed)


def measure_tradeoff(
    search: NeighborSearch, class_indices: IntArray, queries: np.ndarray, true_classes: IntArray, n3: int, seed: int
) -> Tradeoff:
    """Classify and attack validated `queries`, against the points of `search`, whose classes are `class_indices`."""
    distances, indices = search.find_nearest(queries)
    is_wrong = (np.append(class_indices, -1)[indices] != true_classes) & (indices >= 0)
    attacker = Attacker(search.points, class_indices, search.find_line_candidates)
    critical_taus = np.empty(len(queries))
    rival_distances = np.empty(len(queries))
    for rows, directions in iterate_subspaces(len(queries), queries.shape[1], n3, seed):
        attack = attacker.run(queries[rows], true_classes[rows], directions)
        critical_taus[rows] = attack.critical_tau
        rival_distances[rows] = attack.rival
    return Tradeoff.from_arrays(distances, critical_taus, is_wrong, rival_distances)


def iterate_subspaces(count: int, n2: int, n3: int, seed: int) -> Iterator[tuple[slice, FloatArray]]:
    """Yield the rows of each block of `count` queries and a uniform subspace for each row, with a progress bar."""
    with create_progress_bar("Attacking", count) as progress_bar:
        for start in range(0, count, _BLOCK_SIZE):
            size = min(_BLOCK_SIZE, count - start)
            rng = create_rng(seed, Purpose.ATTACK, start // _BLOCK_SIZE)
            yield slice(start, start + size), random_subspaces(size, n2, n3, rng)
            progress_bar.update(size)
