"""The norms of certified radii, and the radii that a certificate in one norm implies in the others."""

from paperlib.utils.typing import FloatArray

NORMS = ("l1", "l2", "linf")
DEFAULT_NORMS = ("l1", "l2")  # The paper's norms, which reports show unless asked for others.
DEFAULT_LINF_RADII = tuple(level / 255 for level in (1, 2, 4, 8))
_INVERSE_ORDERS = {"l1": 1.0, "l2": 0.5, "linf": 0.0}


def convert_radii(radii: FloatArray, source_norm: str, target_norm: str, dim: int) -> FloatArray:
    """Return the radii of the largest `target_norm` balls inside the `source_norm` balls of `radii`.

    For orders p ≤ q in `dim` dimensions, ‖δ‖_q ≤ ‖δ‖_p ≤ dim^(1/p − 1/q)·‖δ‖_q.
    """
    return radii / dim ** max(0.0, _INVERSE_ORDERS[source_norm] - _INVERSE_ORDERS[target_norm])
