"""The rounding error of a filter's scores. This module does not import torch."""

UNDERFLOW_ERROR = 1e-30  # An upper bound on what a score loses to products that underflow.
MAX_SQUARED_NORM = 1e30  # Products of longer vectors could overflow.


def compute_relative_error(n2: int, eps: float, accumulator_eps: float) -> float:
    """Return r such that the error of |z|² − 2q·z is below r·(|q|² + |z|²), and that of q·z below r·|q||z|.

    The bound holds for IEEE arithmetic in any order. It has a margin of 10·`accumulator_eps`, for rounding thresholds.

    Args:
        n2: The length of q and z.
        eps: The machine epsilon of the inputs and the output.
        accumulator_eps: The machine epsilon of a sum of `n2` terms.
    """
    # One sum each for the point's norm, for the product, and for adding the two.
    return (6 * eps + 3 * (n2 + 8) * accumulator_eps) / 2
