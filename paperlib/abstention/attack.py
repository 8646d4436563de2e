"""The exact attack on Algorithm 1, along a subspace of any dimension.

Notation: in a query's subspace, training point i has coordinates a[:, i], and its squared distance from the query
is s[i]. Its squared distance from the subspace's point t is then |t|² − 2a·t + s.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from paperlib.abstention.least_distance import solve_least_distance
from paperlib.abstention.subspaces import compute_bases
from paperlib.utils.typing import FloatArray, IntArray

_TIE_RTOL = 1e-11  # Squared distances that agree to this relative tolerance are a tie, which counts for the attacker.
_STRICT_RTOL = 1e-8  # The relative margin by which a returned point is nearer its wrong-class neighbor, if possible.
_PARALLEL_RTOL = 1e-26  # A squared normal below this fraction of the squared distances is only rounding error.
_BRUTE_FORCE_LIMIT = 24  # Up to this many points are compared pairwise.
_MAX_PRODUCT_SIZE = 2**24  # Elements in the result of one matrix product.
_MAX_FILTERED_PAIRS = 2**25  # Of a query and a point, in one call of a line filter.
_MAX_RECENTERINGS = 3

_Constraints = tuple[FloatArray, FloatArray]  # The a and s of true-class points, or of convex combinations of them.
# Takes queries, their lines' unit directions, their classes and the points' classes. Returns for each query None, or
# sorted indices that include every point that is nearest somewhere on its line, and its nearest of another class.
LineFilter = Callable[[np.ndarray, FloatArray, IntArray, IntArray], list[IntArray | None]]


@dataclass(frozen=True)
class Attack:
    """The result of the exact attack, with one entry per query.

    Attributes:
        critical_tau: Shape [queries]. The attack succeeds exactly when τ exceeds it.
        point: Shape [queries, n2]. The adversarial point, in the query's subspace. Its nearest training point has
            another class and is marginally farther than `critical_tau`. Where only a tie can be reached, `predict`
            may break it either way. Where `critical_tau` is ∞, it is the query.
        rival: Shape [queries]. The query's distance to the nearest point of another class, the paper's r.
    """

    critical_tau: FloatArray
    point: FloatArray
    rival: FloatArray


class _Problem(NamedTuple):
    query: FloatArray
    basis: FloatArray
    indices: IntArray  # The points that `a` and `s` describe.
    a: FloatArray
    s: FloatArray
    true_class_slice: slice


class Attacker:
    """Attacks the nearest-neighbor rule on `points` [m, n2], whose classes are `class_indices` [m].

    On a line, `line_filter` or a matrix product only selects candidates, and float64 subtraction decides.
    """

    def __init__(self, points: np.ndarray, class_indices: IntArray, line_filter: LineFilter) -> None:
        self.points = points
        self.class_indices = class_indices
        self.line_filter = line_filter
        self.order = np.argsort(class_indices, kind="stable")  # In this order, each class is one slice.
        self.sorted_classes = class_indices[self.order]

    def run(self, queries: np.ndarray, true_classes: IntArray, directions: np.ndarray) -> Attack:
        """Attack each of `queries` [count, n2] along the span of its `directions` [count, n2, n3]."""
        attack = Attack(np.full(len(queries), np.inf), queries.astype(np.float64), np.full(len(queries), np.inf))
        if not len(self.points):
            return attack
        is_line = directions.shape[2] == 1
        iterate_problems = self._iterate_line_problems if is_line else self._iterate_full_problems
        batch_size = self._get_product_batch_size(directions.shape[2])
        if is_line:
            batch_size = max(1, _MAX_FILTERED_PAIRS // max(self.points.shape))
        for start in range(0, len(queries), batch_size):
            batch = slice(start, start + batch_size)
            problems = iterate_problems(
                attack.point[batch].copy(), true_classes[batch], compute_bases(directions[batch])
            )
            for row, problem in enumerate(problems, start):
                attack.rival[row] = np.sqrt(np.delete(problem.s, problem.true_class_slice).min(initial=np.inf))
                attack.critical_tau[row], attack.point[row] = self._attack_query(problem)
        return attack

    @cached_property
    def _centered_points(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The center, the points' offsets from it in `order`, and their squared norms."""
        center = self.points.mean(0, dtype=np.float64)
        offsets = self.points[self.order] - center
        return center, offsets, np.einsum("ij,ij->i", offsets, offsets)

    def _get_product_batch_size(self, n3: int) -> int:
        return max(1, _MAX_PRODUCT_SIZE // (max(self.points.shape) * (1 + n3)))

    def _iterate_full_problems(
        self, queries: FloatArray, true_classes: IntArray, bases: FloatArray
    ) -> Iterator[_Problem]:
        """Yield each query's problem on all points."""
        batch_size = self._get_product_batch_size(bases.shape[2])
        for start in range(0, len(queries), batch_size):
            center, centered_points, squared_norms = self._centered_points
            centered_queries = queries[start : start + batch_size] - center
            # One matrix product gives the terms of both s and a, for the whole batch.
            vectors = np.concatenate([-2 * centered_queries[:, None], bases[start : start + batch_size].mT], 1)
            products = vectors.reshape(-1, vectors.shape[2]) @ centered_points.T
            products = products.reshape(*vectors.shape[:2], -1)
            for row, (x, product) in enumerate(zip(centered_queries, products, strict=True), start):
                s = product[0]
                s += squared_norms
                s += x @ x
                a = product[1:]
                a -= (x @ bases[row])[:, None]
                # The product suffers cancellation for points much nearer to the query than the center is.
                near_indices = np.flatnonzero(s < 1e-3 * (x @ x))
                if len(near_indices):
                    offsets = self.points[self.order[near_indices]] - queries[row]
                    s[near_indices] = np.einsum("ij,ij->i", offsets, offsets)
                    a[:, near_indices] = (offsets @ bases[row]).T
                true_class_slice = slice(*self.sorted_classes.searchsorted([true_classes[row], true_classes[row] + 1]))
                yield _Problem(queries[row], bases[row], self.order, a, s, true_class_slice)

    def _iterate_line_problems(
        self, queries: FloatArray, true_classes: IntArray, bases: FloatArray
    ) -> Iterator[_Problem]:
        """Yield each query's problem on its candidates, whose a and s do not depend on how they were selected."""
        index_lists = self.line_filter(queries, bases[..., 0], true_classes, self.class_indices)
        is_unfiltered = np.array([indices is None for indices in index_lists])
        full_problems = self._iterate_full_problems(
            queries[is_unfiltered], true_classes[is_unfiltered], bases[is_unfiltered]
        )
        for query, true_class, basis, filtered_indices in zip(queries, true_classes, bases, index_lists, strict=True):
            indices = _select_line_candidates(next(full_problems)) if filtered_indices is None else filtered_indices
            is_true_class = self.class_indices[indices] == true_class
            indices = np.concatenate([indices[is_true_class], indices[~is_true_class]])
            a, s = _compute_coordinates(self.points[indices] - query, basis)
            yield _Problem(query, basis, indices, a, s, slice(0, np.count_nonzero(is_true_class)))

    def _attack_query(self, problem: _Problem) -> tuple[float, FloatArray]:
        """Return the critical threshold and the adversarial point of one query."""
        query, basis, indices, a, s, true_class_slice = problem
        shift = np.zeros_like(query)
        for _ in range(_MAX_RECENTERINGS):
            solution = _solve_subspace_problem(a, s, true_class_slice)
            if solution is None:
                return np.inf, query
            offset = self.points[indices[solution.target_index]] - query - shift
            squared_tau = np.square(offset - basis @ solution.boundary_t).sum()
            adversarial_point = query + (shift + basis @ solution.interior_t)
            if not 1e4 * squared_tau < offset @ offset < 1e20 * squared_tau:
                break
            # The tie tolerance scales with the distance from the origin. This solution is far from it, so recenter.
            shift = shift + basis @ solution.boundary_t
            a, s = _compute_coordinates(self.points[indices] - query - shift, basis)
        return np.sqrt(squared_tau), adversarial_point


def _compute_coordinates(offsets: FloatArray, basis: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return a and s. Unlike in a matrix product, the rounding of each row does not depend on the other rows."""
    return np.einsum("kj,ij->ki", basis.T, offsets), np.einsum("ij,ij->i", offsets, offsets)


def _select_line_candidates(problem: _Problem) -> IntArray:
    """Return what a `LineFilter` does, from a problem on all points."""
    if len(problem.s) <= _BRUTE_FORCE_LIMIT:
        return np.sort(problem.indices)
    rival_s = problem.s.copy()
    rival_s[problem.true_class_slice] = np.inf
    return np.unique(problem.indices[np.append(_find_hull_candidates(problem.a[0], problem.s), rival_s.argmin())])


class _Solution(NamedTuple):
    target_index: int  # The wrong-class point that becomes the nearest neighbor at the smallest distance.
    boundary_t: FloatArray  # Where it does so, possibly in a tie.
    interior_t: FloatArray  # A nearby t where it is strictly nearest, or `boundary_t` if there is none.


def _solve_subspace_problem(a: FloatArray, s: FloatArray, true_class_slice: slice) -> _Solution | None:
    """Return the optimal attack in one subspace, or None if no attack succeeds."""
    if len(a) > 1:
        return _SubspaceProblem(a, s, true_class_slice).find_minimum()
    if len(s) <= _BRUTE_FORCE_LIMIT:
        return _solve_line_pairwise(a[0], s, true_class_slice)
    indices = _find_hull_candidates(a[0], s)
    true_class_slice = slice(*indices.searchsorted([true_class_slice.start, true_class_slice.stop]))
    if len(indices) <= _BRUTE_FORCE_LIMIT:
        solution = _solve_line_pairwise(a[0, indices], s[indices], true_class_slice)
    else:
        solution = _SubspaceProblem(a[:, indices], s[indices], true_class_slice).find_minimum()
    if solution is None:
        return None
    return solution._replace(target_index=indices[solution.target_index])


def _solve_line_pairwise(a: FloatArray, s: FloatArray, true_class_slice: slice) -> _Solution | None:
    """Solve `_SubspaceProblem` on a line, where each true-class point bounds a target's t from one side."""
    # The axes are: the tolerance for ties or for strict success, the target, and the true-class point.
    target_s = np.multiply.outer([1 - 2 * _TIE_RTOL, 1 + 2 * _STRICT_RTOL], s)[..., None]
    limits = s[true_class_slice] - target_s
    normals = 2 * (a[true_class_slice] - a[:, None])
    is_parallel = normals**2 <= _PARALLEL_RTOL * (s[true_class_slice] + s[:, None])
    bounds = limits / np.where(is_parallel, 1, normals)
    lower = bounds.max(2, where=(normals < 0) & ~is_parallel, initial=-np.inf)
    upper = bounds.min(2, where=(normals > 0) & ~is_parallel, initial=np.inf)
    t = np.minimum(np.maximum(a, lower), upper)
    values = s - a**2 + (t - a) ** 2
    values[(lower > upper) | (is_parallel & (limits < 0)).any(2)] = np.inf
    values[:, true_class_slice] = np.inf
    target_index = int(values[0].argmin())
    boundary_value, interior_value = values[:, target_index]
    if boundary_value == np.inf:
        return None
    boundary_t, interior_t = t[:, target_index, None]
    is_strict = interior_value < _get_strict_cutoff(boundary_value, s[target_index])
    return _Solution(target_index, boundary_t, interior_t if is_strict else boundary_t)


def _get_strict_cutoff(tie_value: float, target_s: float) -> float:
    """Return the squared distance beyond which a strict success is too far from the tie, which is then the attack."""
    return tie_value + 1e-3 * (abs(tie_value) + target_s)


def _find_hull_candidates(a: FloatArray, s: FloatArray) -> IntArray:
    """Return the sorted indices of a superset of the lower convex hull of the points (a, s).

    On a line, only a point of that hull is ever nearest. Quickhull discards most others.
    """
    indices = np.arange(len(s))
    leftmost = a.argmin()
    rightmost = a.argmax()
    vertices = {a[index]: s[index] for index in (leftmost, s.argmin(), rightmost)}
    max_abs_a = max(-a[leftmost], a[rightmost])
    max_s = s.max()
    while len(indices) > _BRUTE_FORCE_LIMIT and 1 < len(vertices) <= _BRUTE_FORCE_LIMIT:
        x, y = np.array(sorted(vertices.items())).T
        slopes = (y[1:] - y[:-1]) / (x[1:] - x[:-1])
        intercepts = y[1:] - slopes * x[1:] + 100 * _TIE_RTOL * (max_s + np.abs(slopes) * max_abs_a)
        heights = np.multiply.outer(-slopes, a)
        heights += s
        previous_vertex_count = len(vertices)
        lowest = heights.argmin(1)
        vertices.update(zip(a[lowest], s[lowest], strict=True))
        kept = np.flatnonzero((heights <= intercepts[:, None]).any(0))
        a = a[kept]
        s = s[kept]
        indices = indices[kept]
        if len(vertices) == previous_vertex_count:
            break
    return indices


class _SubspaceProblem:
    """The attack in one query's subspace.

    A wrong-class point is a successful target at t if no true-class point is nearer to t.
    """

    def __init__(self, a: FloatArray, s: FloatArray, true_class_slice: slice) -> None:
        self.a = a
        self.s = s
        self.true_class_slice = true_class_slice
        self.true_a = a[:, true_class_slice]
        self.true_s = s[true_class_slice]

    def find_minimum(self) -> _Solution | None:
        """Find the target that succeeds at the smallest distance, by best-first search.

        The multipliers of each solved program aggregate true-class points into one constraint that every other
        target must meet too. That raises their lower bounds, so few programs are solved.
        """
        a = self.a
        indices = np.arange(len(self.s))
        squared_norms = np.einsum("ij,ij->j", a, a)
        squared_heights = self.s - squared_norms  # Above the subspace.
        lower_bounds = squared_heights.copy()
        lower_bounds[self.true_class_slice] = np.inf
        best_value = np.inf
        best_index = -1
        best_t = None
        constraints = self._get_initial_constraints()
        while len(indices):
            if constraints is not None:
                new_bounds = _compute_lower_bounds(a, squared_norms, squared_heights, *constraints)
                np.maximum(lower_bounds, new_bounds, out=lower_bounds)
            position = lower_bounds.argmin()
            if not lower_bounds[position] < best_value:
                break
            target_index = int(indices[position])
            value, t, constraints = self._solve_target(target_index, best_value, _TIE_RTOL)
            if t is not None:
                best_value = value
                best_index = target_index
                best_t = t
            lower_bounds[position] = np.inf
            is_viable = lower_bounds < best_value
            if 2 * np.count_nonzero(is_viable) < len(indices):
                kept = np.flatnonzero(is_viable)
                a = a[:, kept]
                squared_norms = squared_norms[kept]
                squared_heights = squared_heights[kept]
                lower_bounds = lower_bounds[kept]
                indices = indices[kept]
        if best_t is None:
            return None
        cutoff = _get_strict_cutoff(best_value, self.s[best_index])
        _, interior_t, _ = self._solve_target(best_index, cutoff, -_STRICT_RTOL)
        return _Solution(best_index, best_t, best_t if interior_t is None else interior_t)

    def _get_initial_constraints(self) -> _Constraints | None:
        """Return every true-class point if the problem is small, and otherwise the one nearest the query."""
        if not len(self.true_s):
            return None
        if len(self.s) <= _BRUTE_FORCE_LIMIT:
            return self.true_a, self.true_s
        nearest = [int(self.true_s.argmin())]
        return self.true_a[:, nearest], self.true_s[nearest]

    def _solve_target(
        self, target_index: int, cutoff: float, tie_tolerance: float
    ) -> tuple[float, FloatArray | None, _Constraints | None]:
        """Minimize the squared distance at which one target succeeds, adding constraints only once violated.

        Returns:
            The minimum and its t, or ∞ and None if it is not below `cutoff`; and the aggregate constraint.
        """
        target_a = self.a[:, target_index]
        target_s = self.s[target_index] * (1 - 2 * tie_tolerance)
        squared_height = self.s[target_index] - target_a @ target_a
        t = target_a
        value = squared_height
        aggregate_constraint = None
        active = np.empty(0, np.intp)
        max_added = 4 * len(target_a) + 12
        while value < cutoff:
            scores = self.true_s - (2 * t) @ self.true_a
            scores[active] = np.inf
            violated = np.flatnonzero(scores < target_s - 2 * t @ target_a)
            if not len(violated):
                return value, t, aggregate_constraint
            if len(violated) > max_added:
                violated = violated[np.argpartition(scores[violated], max_added)[:max_added]]
            active = np.concatenate([active, violated])
            a = self.true_a[:, active]
            s = self.true_s[active]
            normals = 2 * (a.T - target_a)
            normals[np.einsum("ij,ij->i", normals, normals) <= _PARALLEL_RTOL * (s + target_s)] = 0
            step, multipliers = solve_least_distance(normals, s - target_s - normals @ target_a, target_s**0.5)
            total = multipliers.sum()
            aggregate_constraint = None
            if total:
                aggregate_constraint = a @ multipliers[:, None] / total, s @ multipliers[:, None] / total
            if step is None:
                break
            t = target_a + step
            value = squared_height + step @ step
        return np.inf, None, aggregate_constraint


def _compute_lower_bounds(
    a: FloatArray, squared_norms: FloatArray, squared_heights: FloatArray, true_a: FloatArray, true_s: FloatArray
) -> FloatArray:
    """Return each target's smallest squared distance under the tightest one of the constraints (`true_a`, `true_s`)."""
    true_squared_norms = np.square(true_a).sum(0)[:, None]
    true_s = true_s[:, None]
    squared_separations = (-2 * true_a.T) @ a
    squared_separations += squared_norms
    squared_separations += true_squared_norms
    # Ties and rounding may only lower the bound.
    violations = squared_heights * (1 - 4 * _TIE_RTOL) - 4 * _TIE_RTOL * squared_norms - squared_separations
    violations -= true_s * (1 + 4 * _TIE_RTOL) - true_squared_norms
    np.maximum(violations, 0, out=violations)
    squared_separations += 1e-14 * (true_squared_norms + squared_norms) + (1e-30 * true_s + 1e-300)
    with np.errstate(over="ignore"):
        violations *= violations / squared_separations
    return squared_heights + violations.max(0) / 4
