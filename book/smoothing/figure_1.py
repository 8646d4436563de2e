# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Figure 1: from a bell to a plateau
#
# The paper's first figure shows that a wider uniform term flattens the density of Normal-Uniform noise. So one family of training
# noises interpolates between the two certifying noises. This page redraws the figure from {prf:ref}`lem-density`, and measures the
# flatness. The default settings are those of the paper's caption.

# %% tags=["parameters"]
sigma = None  # another name for left_sigma_n
left_sigma_n = None  # σ_N of the left panel; 0.5 if unset
left_sigma_u = [0.577, 1.5]  # one curve for each σ_U
right_sigma_n = 0.12
right_sigma_u = [0.144, 0.25]

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import quad

from paperbook import pages
from paperbook.sigma_parameter import resolve_sigma
from paperlib import Gaussian, NormalUniform

pages.begin(globals())
left_sigma_n = resolve_sigma(sigma, "left_sigma_n", left_sigma_n, default=0.5)


def create_noises(sigma_n, sigma_u_values):
    """Return a Gaussian noise, and its sums with ever wider uniform noises."""
    sums = [NormalUniform(sigma_n, sigma_u) for sigma_u in sorted(sigma_u_values)]
    return [Gaussian(sigma_n), *sums]


panels = [
    create_noises(left_sigma_n, pages.parse_numbers("left_sigma_u", left_sigma_u)),
    create_noises(
        right_sigma_n, pages.parse_numbers("right_sigma_u", right_sigma_u)
    ),
]

# %% mystnb={"image": {"alt": "Two panels of densities. In each, the Gaussian is a tall bell, and wider uniform terms give lower and flatter curves."}}
figure, all_axes = plt.subplots(1, 2, figsize=(7.5, 3.8))
for axes, noises in zip(all_axes, panels, strict=True):
    pages.plot_noise_curves(axes, noises, "pdf", 2.8 * noises[-1].sigma)
plt.show()

# %% [markdown]
# ## Is it flatter, or only wider?
#
# A wider Gaussian has a lower peak too, so the measure must not depend on the scale. We define **flatness** as the density one
# standard deviation from the mean, divided by the density at the mean. It is $e^{-1/2} = 0.607$ for any Gaussian and 1 for uniform
# noise, and it must rise with $\sigma_U$. Each curve must also integrate to 1, and have the variance $\sigma_N^2 + \sigma_U^2$.


# %%
def integrate_moment(noise, order):
    limit = 10 * noise.sigma
    return quad(lambda z: z**order * noise.pdf(z), -limit, limit)[0]


ranges = []
for noises in panels:
    flatnesses = [noise.pdf(noise.sigma) / noise.pdf(0) for noise in noises]
    assert np.isclose(flatnesses[0], np.exp(-0.5))
    assert np.all(np.diff(flatnesses) >= 0)
    assert flatnesses[-1] > flatnesses[0]
    ranges.append(f"from {flatnesses[0]:.3f} to {flatnesses[-1]:.3f}")
    for noise, flatness in zip(noises, flatnesses, strict=True):
        print(f"{noise!s:<28} flatness {flatness:.3f}")
        assert np.isclose(integrate_moment(noise, 0), 1)
        assert np.isclose(integrate_moment(noise, 2), noise.sigma**2)
pages.verdict(
    "checked numerically",
    "A wider uniform term changes the density of Normal-Uniform noise from a bell "
    "to a plateau.",
    source="smoothing",
    location="§2, Figure 1",
    ours="The density at one standard deviation, relative to the peak, rises "
    f"{ranges[0]} in the left panel, and {ranges[1]} in the right.",
    note="The paper shows the curves. The measure of flatness is the book's.",
)

# %% [markdown]
# ## What to try
#
# - Set `left_sigma_u = [0.433]`, the paper's training noise. Could you tell it from a Gaussian by eye?
