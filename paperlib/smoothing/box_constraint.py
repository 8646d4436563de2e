"""The certified ℓ1 radius when perturbed inputs are constrained to the box [0, 1]^d, in float64."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from paperlib.errors import PaperlibError
from paperlib.utils.typing import FloatArray

# The radius is steep where a coordinate just reaches its cap, and discontinuous where the last one does. Reducing
# the cost budget by this fraction keeps rounding errors on the conservative side of both.
_SAFETY_MARGIN = 1e-10


def compute_max_displacements(inputs: ArrayLike) -> FloatArray:
    """Return how far each coordinate of `inputs` can move without leaving [0, 1], as [inputs, dim]."""
    values = np.atleast_1d(np.asarray(inputs, dtype=np.float64))
    if not ((values >= 0) & (values <= 1)).all():
        raise PaperlibError(
            f"box=True needs inputs in [0, 1], got values from {values.min():.9g} to {values.max():.9g}"
        )
    return np.maximum(values, 1 - values).reshape(len(values), np.prod(values.shape[1:], dtype=int))


def compute_box_radius(
    unconstrained_radii: FloatArray,
    caps: ArrayLike,
    compute_cost: Callable[[FloatArray], FloatArray],
    invert_cost: Callable[[FloatArray], FloatArray],
) -> FloatArray:
    """Return the certified ℓ1 radii among perturbations δ with |δ_i| ≤ `caps[..., i]`.

    The prediction must be constant for every δ with Σ cost(|δ_i|) < cost(unconstrained radius). The attack with the
    smallest ℓ1 norm then saturates the largest caps first. If saturating all of them stays within the budget, the
    whole box is certified, and the radius is its diameter unless the unconstrained radius is larger.

    Args:
        unconstrained_radii: The ℓ1 radii without the constraint.
        caps: The maximum displacements [..., dim], each at most 1.
        compute_cost: The cost of a displacement along one axis. It is convex, increasing, and 0 at 0.
        invert_cost: The inverse of `compute_cost`.
    """
    caps = np.asarray(caps, dtype=np.float64)
    dim = caps.shape[-1]
    shape = np.broadcast_shapes(np.shape(unconstrained_radii), caps.shape[:-1])
    radii = np.array(np.broadcast_to(unconstrained_radii, shape), dtype=np.float64)
    caps = np.broadcast_to(caps, (*shape, dim))
    for row in np.ndindex(shape):  # One row at a time, so that memory use is independent of the batch size.
        if radii[row] <= caps[row].max():  # The constraint is inactive: one coordinate can move by the whole radius.
            continue
        sorted_caps = np.sort(caps[row])[::-1]
        budget = (1 - _SAFETY_MARGIN) * compute_cost(radii[row])
        cumulative_costs = np.r_[0, compute_cost(sorted_caps).cumsum()]
        saturated_count = np.count_nonzero(cumulative_costs[1:] < budget)
        if saturated_count == dim:
            box_radius = dim
        else:
            box_radius = sorted_caps[:saturated_count].sum() + invert_cost(budget - cumulative_costs[saturated_count])
        radii[row] = max(radii[row], box_radius)
    return radii
