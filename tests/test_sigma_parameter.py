"""The page parameter `sigma`, as another name for a page's main noise level."""

import pytest

from paperbook.sigma_parameter import resolve_sigma
from paperlib import PaperlibError


@pytest.mark.parametrize(("sigma", "sigma_n", "expected"), [(None, None, 0.5), (0.25, None, 0.25), (None, 2, 2.0)])
def test_resolve_sigma_with_at_most_one_value_returns_it_or_the_default(sigma, sigma_n, expected):
    assert resolve_sigma(sigma, "sigma_n", sigma_n, default=0.5) == expected


@pytest.mark.parametrize(
    ("sigma", "sigma_n", "message"),
    [
        (0.25, 0.5, r"got sigma = 0\.25 and sigma_n = 0\.5"),
        (0, None, "^sigma must be positive, got 0"),
        (None, "wide", "^sigma_n must be a finite number, got 'wide'"),
    ],
)
def test_resolve_sigma_with_invalid_values_names_them(sigma, sigma_n, message):
    with pytest.raises(PaperlibError, match=message):
        resolve_sigma(sigma, "sigma_n", sigma_n, default=0.5)
