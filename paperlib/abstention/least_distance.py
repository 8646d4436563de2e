"""The quadratic program behind both attacks: the point of a polyhedron nearest the origin."""

import numpy as np
from scipy.optimize import nnls

from paperlib.errors import PaperlibError
from paperlib.utils.typing import FloatArray

# Relative to the program's scale. Beyond this distance, float64 cannot tell a thin polyhedron from an empty one.
_MAX_DISTANCE_RATIO = 1e6
_KKT_RTOL = 1e-11
_RIDGES = (1e-8, 1e-7, 1e-6)  # Each relaxes a constraint by its square, times the multiplier.


def solve_least_distance(normals: FloatArray, limits: FloatArray, scale: float) -> tuple[FloatArray | None, FloatArray]:
    """Find the shortest u with normals·u ≤ limits.

    This is Lawson and Hanson's least-distance program, on SciPy's active-set solver.

    Args:
        normals: Shape [constraints, dimensions].
        limits: Shape [constraints].
        scale: A typical length of the problem.

    Returns:
        u, or None if the constraints are infeasible, and the constraints' multipliers.
    """
    constraint_count, dimension = normals.shape
    if limits.min() >= 0:
        return np.zeros(dimension), np.zeros(constraint_count)
    norms = np.sqrt(np.einsum("ij,ij->i", normals, normals))
    is_infeasible = (norms == 0) & (limits < 0)
    if is_infeasible.any():
        return None, is_infeasible.astype(np.float64)
    norms[norms == 0] = 1
    violations = -limits / norms
    scale = max(scale, violations.max())
    matrix = np.empty((dimension + 1, constraint_count))
    matrix[:-1] = normals.T / -norms
    # A face beyond the largest possible solution is never active, and unclipped it would dominate the others.
    matrix[-1] = np.maximum(violations / scale, -2 * _MAX_DISTANCE_RATIO)
    target = np.zeros(dimension + 1)
    target[-1] = 1
    weights = _solve_nnls(matrix, target)
    residual = np.linalg.norm(matrix @ weights - target)
    if residual * _MAX_DISTANCE_RATIO < 1:
        return None, weights / norms
    return matrix[:-1] @ weights * (scale / residual**2), weights / norms


def _solve_nnls(matrix: FloatArray, target: FloatArray) -> FloatArray:
    """Return the w ≥ 0 that minimizes |matrix·w − target|, verified.

    `nnls` can fail silently on linearly dependent columns. It is then run with a ridge that makes them independent.
    """
    column_count = matrix.shape[1]
    for ridge in (0, *_RIDGES):
        system = matrix, target
        if ridge:
            system = np.vstack([matrix, ridge * np.eye(column_count)]), np.pad(target, (0, column_count))
        weights = nnls(*system, maxiter=100 * column_count)[0]
        if _is_optimal(matrix, target, weights):
            return weights
    raise PaperlibError(f"nnls cannot solve a least-distance program with {column_count} nearly dependent constraints")


def _is_optimal(matrix: FloatArray, target: FloatArray, weights: FloatArray) -> bool:
    """Return whether `weights` meet the KKT conditions, or prove infeasibility within `_MAX_DISTANCE_RATIO`."""
    residual = target - matrix @ weights
    descent = residual @ matrix
    violation = np.where(weights > 0, np.abs(descent), descent)
    tolerance = _KKT_RTOL * (1 + np.abs(matrix[-1])) * (1 + min(weights.sum(), 1e4))
    return bool(residual @ residual * _MAX_DISTANCE_RATIO**2 < 1 or (violation <= tolerance).all())
