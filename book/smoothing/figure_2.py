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
# # Figure 2: from an S to a straight line
#
# The paper's second figure makes the point of [Figure 1](figure_1) with cumulative distribution functions (CDFs). As the uniform term
# widens, the Gaussian's S-shaped CDF approaches the uniform's linear one. This page redraws the figure from {prf:ref}`lem-cdf`, and
# measures the distance. The default settings are those of the paper's caption.

# %% tags=["parameters"]
sigma = None  # another name for left_sigma_n
left_sigma_n = None  # σ_N of the left panel; 0.5 if unset
left_sigma_u = [0.577, 1.5]  # one curve for each σ_U
right_sigma_n = 1.0
right_sigma_u = [1.155, 2.0]

# %%
import matplotlib.pyplot as plt
import numpy as np

from paperbook import pages
from paperbook.sigma_parameter import resolve_sigma
from paperlib import Gaussian, NormalUniform, Uniform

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

# %% mystnb={"image": {"alt": "Two panels of distribution functions. The Gaussian is a steep S, and wider uniform terms give straighter curves."}}
figure, all_axes = plt.subplots(1, 2, figsize=(7.5, 3.8), sharey=True)
for axes, noises in zip(all_axes, panels, strict=True):
    pages.plot_noise_curves(axes, noises, "cdf", 2.8 * noises[-1].sigma)
plt.show()

# %% [markdown]
# ## How straight?
#
# The **Kolmogorov distance** between two distributions is the largest difference between their CDFs. Measure it from each noise to the
# uniform noise of the same variance, so that the scale does not matter. It must fall as $\sigma_U$ rises.

# %%
ranges = []
for noises in panels:
    distances = []
    for noise in noises:
        t = np.linspace(-5, 5, 2001) * noise.sigma
        assert np.all(np.diff(noise.cdf(t)) >= 0)
        distances.append(np.abs(noise.cdf(t) - Uniform(noise.sigma).cdf(t)).max())
        print(f"{noise!s:<28} distance from uniform {distances[-1]:.4f}")
    assert np.all(np.diff(distances) < 0)
    ranges.append(f"from {distances[0]:.3f} to {distances[-1]:.3f}")
pages.verdict(
    "checked numerically",
    "A wider uniform term changes the distribution function of Normal-Uniform "
    "noise from an S to a straight line.",
    source="smoothing",
    location="§2, Figure 2",
    ours="The Kolmogorov distance from uniform noise of equal variance falls "
    f"{ranges[0]} in the left panel, and {ranges[1]} in the right.",
    note="The paper shows the curves. The choice of distance is the book's.",
)

# %% [markdown]
# ## What to try
#
# - At the default settings, the middle curves of the two panels have almost the same distance. What do they have in common?
