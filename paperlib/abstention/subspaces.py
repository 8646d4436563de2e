"""The adversary's random subspaces (§3.1 and §5.1), and the probability that one passes near a point."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc

from paperlib.abstention.validation import check_finite_array
from paperlib.errors import PaperlibError
from paperlib.utils.stats import invert_beta_cdf
from paperlib.utils.typing import FloatArray
from paperlib.utils.validation import check_int, check_positive


def random_subspaces(
    count: int,
    n2: int,
    n3: int = 1,
    seed: int | np.random.Generator | None = None,
    *,
    kappa: float = 1.0,
    toward: ArrayLike | None = None,
) -> FloatArray:
    """Draw independent random subspaces, uniformly by default.

    Args:
        count: The number of subspaces.
        n2: The dimension of feature space.
        n3: The dimension of each subspace.
        seed: A seed or a generator. None draws a new seed.
        kappa: If above 1, each subspace is uniform on the fraction 1/κ of subspaces at the smallest angle to
            `toward`. That distribution has κ times the uniform density, the maximum that §5.1 allows.
        toward: One non-zero vector [n2], or one per subspace [count, n2]. Required if `kappa` is above 1.

    Returns:
        Orthonormal bases, of shape [count, n2, n3].
    """
    n2 = check_int("n2", n2)
    count = check_int("count", count, minimum=0)
    n3 = check_int("n3", n3, maximum=n2)
    if check_positive("kappa", kappa) < 1 or (kappa > 1 and toward is None):
        raise PaperlibError(f"kappa must be 1, or above 1 if toward is passed, got {kappa}")
    rng = np.random.default_rng(seed)
    gaussian_vectors = rng.standard_normal((count, n2, n3))
    if kappa == 1 or n3 == n2:
        return _orthonormalize(gaussian_vectors)
    assert toward is not None
    target = check_finite_array("toward", toward, 1, 2)
    if target.shape not in ((n2,), (count, n2)) or not target.any(-1).all():
        raise PaperlibError(f"toward must be non-zero, of shape ({n2},) or {(count, n2)}, got shape {target.shape}")
    frame = _orthonormalize(np.concatenate([np.broadcast_to(target, (count, n2))[..., None], gaussian_vectors], 2))
    # Only one basis vector is rotated toward the target. The others are orthogonal to it.
    sine = np.sqrt(invert_beta_cdf((n2 - n3) / 2, n3 / 2, rng.random((count, 1)) / kappa))
    frame[..., 1] = np.sqrt(1 - sine**2) * frame[..., 0] + sine * frame[..., 1]
    return frame[..., 1:]


def _orthonormalize(vectors: FloatArray) -> FloatArray:
    """Apply Gram–Schmidt to the columns. The signs matter: QR alone would bias a line's direction."""
    q, r = np.linalg.qr(vectors)
    return q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None]


def check_directions(directions: ArrayLike, queries: np.ndarray) -> np.ndarray:
    """Return `directions` with shape [queries, n2, n3]. Lines may have shape [queries, n2]."""
    array = check_finite_array("directions", directions, 2, 3)
    if array.shape[:2] != queries.shape or 0 in array.shape[1:]:
        raise PaperlibError(f"directions must have shape ({len(queries)}, {queries.shape[1]}, n3), got {array.shape}")
    return array if array.ndim == 3 else array[..., None]


def compute_bases(directions: np.ndarray) -> FloatArray:
    """Return an orthonormal basis of each span in [count, n2, n3], padded with zero columns if its rank is lower."""
    _, n2, n3 = directions.shape
    # Rescale each direction, so that a short one is not mistaken for rounding error.
    magnitudes = np.abs(directions).max(1, keepdims=True).astype(np.float64)
    rescaled = directions / np.where(magnitudes > 0, magnitudes, 1)
    vectors, singular_values, _ = np.linalg.svd(rescaled, full_matrices=False)
    rank_rtol = max(1e-13 * n2**0.5, 4 * np.finfo(directions.dtype).eps * n3**0.5)
    return vectors * (singular_values > singular_values[:, :1] * rank_rtol)[:, None]


def compute_hit_probability(ratio: ArrayLike, n2: int, n3: int) -> FloatArray:
    """Return the probability that a uniform subspace passes within τ of a point at distance D, for `ratio` = τ/D."""
    ratio = np.clip(np.asarray(ratio, dtype=np.float64), 0, 1)
    n2 = check_int("n2", n2)
    n3 = check_int("n3", n3, maximum=n2)
    if n3 == n2:
        return (ratio > 0).astype(np.float64)
    return betainc((n2 - n3) / 2, n3 / 2, ratio**2)


def compute_robust_error_bound(ratio: ArrayLike, m: int, n2: int, n3: int) -> FloatArray:
    """Return Theorem 5.1's bound for `ratio` = τ/r, capped at 1, with c = √e and no c₀ term."""
    codimension = check_int("n2", n2) - check_int("n3", n3, maximum=n2 - 1)
    base = np.asarray(ratio, dtype=np.float64) * np.sqrt(np.e * n2 / codimension)
    return np.minimum(1, check_int("m", m, minimum=0) * np.clip(base, 0, 1) ** codimension)
