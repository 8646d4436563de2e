"""Numerical results that soundness depends on, checked against their defining equations."""

import numpy as np
import pytest
from scipy.special import betainc, gammaln, logsumexp

from paperlib import PaperlibError
from paperlib.abstention import least_distance
from paperlib.abstention.least_distance import solve_least_distance
from paperlib.utils.stats import compute_lower_bound, compute_upper_bound


def compute_binomial_tail(k, n, p):
    """Return P(X ≥ k) by summation, which shares no code with the incomplete beta function."""
    i = np.arange(k, n + 1)
    log_terms = gammaln(n + 1) - gammaln(i + 1) - gammaln(n - i + 1) + i * np.log(p) + (n - i) * np.log1p(-p)
    return np.exp(logsumexp(log_terms))


@pytest.mark.parametrize(("k", "n", "expected"), [(143_682, 144_681, 0.992396), (9_090, 10_089, 0.891475)])
def test_lower_bound_at_999_failures_matches_binomial_tail(k, n, expected):
    bound = compute_lower_bound(k, n, 0.001)
    assert bound == pytest.approx(expected, abs=1e-6)
    assert compute_binomial_tail(k, n, bound) == pytest.approx(0.001, rel=1e-6)
    assert compute_upper_bound(n - k, n, 0.001) == pytest.approx(1 - expected, abs=1e-6)


@pytest.mark.parametrize("alpha", [0.05, 0.001, 1e-7])
def test_lower_bound_is_monotone_and_inverts_beta_cdf(alpha):
    n = np.unique([10_089, 100_000, 144_681, *np.geomspace(2_100, 1_200_000, 300).astype(int)])[:, None]
    offsets = np.array([0, 1, 2, 10, 100, 997, 998, 999, 1000, 1001])
    k = np.concatenate([np.broadcast_to(1 + offsets, (len(n), len(offsets))), n // 2, n - offsets[::-1]], 1)
    bound = compute_lower_bound(k, n, alpha)
    assert (np.diff(bound) > 0).all()
    np.testing.assert_allclose(betainc(k, n - k + 1, bound), alpha, rtol=2e-7)


@pytest.mark.parametrize("incorrect_quantile", [0.0, 0.9, 1.0, np.nan])
def test_lower_bound_with_incorrect_scipy_quantile_falls_back_to_bisection(incorrect_quantile, monkeypatch):
    k = np.array([0, 1, 50, 99.5, 100])
    expected = compute_lower_bound(k, 100, 0.001)
    monkeypatch.setattr(
        "paperlib.utils.stats.betaincinv", lambda a, b, probability: np.full(a.shape, incorrect_quantile)
    )
    np.testing.assert_allclose(compute_lower_bound(k, 100, 0.001), expected, rtol=1e-12)


def test_least_distance_with_single_feasible_point_returns_it():
    normals = np.array([[0, 1, -2], [-1, 1, 1], [-1, -2, 1], [0, 1, -2], [-1, -1, 1.0]])
    point, _ = solve_least_distance(normals, normals @ [2, 2, 2], 1.0)
    np.testing.assert_allclose(point, [2, 2, 2], rtol=1e-9)


def test_least_distance_degenerate_solution_is_feasible_with_bounded_norm():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        normals = rng.integers(-2, 3, (rng.integers(4, 14), 3)).astype(float)
        feasible_point = rng.integers(-3, 4, 3)
        point, _ = solve_least_distance(normals, normals @ feasible_point, 1.0)
        assert point @ point <= feasible_point @ feasible_point + 1e-7
        assert (normals @ (point - feasible_point) <= 1e-7).all()


def test_least_distance_unverified_solution_raises(monkeypatch):
    monkeypatch.setattr(least_distance, "nnls", lambda matrix, target, maxiter: (np.zeros(matrix.shape[1]), 0.0))
    with pytest.raises(PaperlibError, match="least-distance program"):
        solve_least_distance(np.eye(2), -np.ones(2), 1.0)
