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
# # Playground: the noise and the radius
#
# Two interactive plots build intuition for the pages that follow. The first shows the noise that the paper trains with. The second
# shows how much radius a Monte Carlo certificate loses by having only $n$ samples. Drag a slider, or tab to it and use the arrow keys.
# Every frame is precomputed, so the page needs no server.

# %% tags=["parameters"]
sigma_n = 0.5  # initial values of the first plot's sliders
sigma_u = 0.433
sigma = 0.5  # standard deviation of both certifying noises in the second plot
share = 0.99  # its initial fraction of votes for the top class
n = 1000  # its initial number of samples
alpha = 0.001  # its initial failure probability

# %% tags=["hide-input"]
from itertools import product

import numpy as np
from scipy.integrate import trapezoid
from scipy.stats import binom

from paperbook import pages
from paperbook.sliders import Axis, Explorer, Frame, Slider
from paperlib import Gaussian, NormalUniform, Uniform
from paperlib.utils.stats import compute_lower_bound
from paperlib.utils.validation import check_int, check_positive, check_probability

pages.begin(globals())
sigma_n = check_positive("sigma_n", sigma_n)
sigma_u = check_positive("sigma_u", sigma_u)
share = check_probability("share", share)
n = check_int("n", n)
alpha = check_probability("alpha", alpha)

fractions = [0.55, 0.6, 0.7, 0.8, 0.9, 0.99, 0.999, 0.9999]
sizes = [step * 10**power for power in range(2, 6) for step in (1, 2, 5)]
normal_slider = Slider("Normal σ", np.arange(1, 21) / 20, sigma_n)
uniform_slider = Slider("Uniform σ", np.arange(3, 13) / 10, sigma_u)
fraction_slider = Slider("Top-class fraction", fractions, share)
size_slider = Slider("Samples n", sizes, n, ",")
alpha_slider = Slider("Failure probability α", np.logspace(-6, -1, 6), alpha)

# %% [markdown]
# ## The shape of the noise
#
# Normal-Uniform noise is the sum of a Gaussian term of standard deviation $\sigma_N$ and a uniform term of standard deviation
# $\sigma_U$. Its density ({prf:ref}`lem-density`) is a rectangle with smoothed edges. The dashed curve is the Gaussian of the same
# variance. The excess kurtosis $K$ ({prf:ref}`lem-kurtosis`) measures the shape, from 0 for a Gaussian to $-1.2$ for uniform noise.


# %% tags=["hide-input", "nbval-ignore-output"]
def create_density_frame(sigma_n, sigma_u):
    noise = NormalUniform(sigma_n, sigma_u)
    curves = {
        "Normal-Uniform": noise.pdf(z),
        "Gaussian, same variance": Gaussian(noise.sigma).pdf(z),
    }
    readout = f"σ = {noise.sigma:.3f} in all; K = {noise.kurtosis:.3f}"
    return Frame(z, curves, readout)


z = np.linspace(-2.5, 2.5, 201) * max(uniform_slider.values[-1], sigma_n)
Explorer(
    [normal_slider, uniform_slider],
    create_density_frame,
    Axis("noise added to one pixel"),
    Axis("density"),
    alt="The density is flat-topped when the normal σ is small, and else a bell.",
)

# %% [markdown]
# At the paper's ratio, $\sigma_U = 0.866\,\sigma_N$, the two curves almost coincide. The top is flat only when
# $\sigma_U$ is well above $\sigma_N$.
#
# The values under the sliders come from closed forms. At every setting, they must match the density's numerically integrated moments.

# %%
for levels in product(normal_slider.values, uniform_slider.values):
    noise = NormalUniform(*levels)
    grid = np.linspace(-8, 8, 4001) * noise.sigma
    mass, variance, fourth_moment = (
        trapezoid(grid**order * noise.pdf(grid), grid) for order in (0, 2, 4)
    )
    integrated = [mass, np.sqrt(variance), fourth_moment / variance**2 - 3]
    assert np.allclose(integrated, [1, noise.sigma, noise.kurtosis], atol=2e-3)
print(f"The sliders start at K = {NormalUniform(sigma_n, sigma_u).kurtosis:.3f}.")

# %% [markdown]
# ## The cost of a finite sample
#
# Suppose that the base classifier returns the top class for a given fraction of $n$ noisy copies. That fraction only estimates the
# class probability, so [CERTIFY](algorithms) uses a lower confidence bound $p$, which is too high with probability at most $\alpha$.
# {prf:ref}`thm-gaussian` turns $p$ into the radius $\sigma\Phi^{-1}(p)$, and {prf:ref}`thm-uniform` into
# $2\sqrt3\,\sigma\,(p - \frac12)$. Both are $\ell_1$ radii, and the Gaussian one also holds in $\ell_2$. The horizontal lines are
# the limits as $n \to \infty$.

# %% tags=["hide-input", "nbval-ignore-output"]
gaussian = Gaussian(sigma)
uniform = Uniform(sigma)
sample_sizes = np.array(size_slider.values)


def compute_bound(fraction, n, alpha):
    return compute_lower_bound(np.rint(fraction * n), n, alpha)


def create_radius_frame(fraction, n, alpha):
    p = compute_bound(fraction, sample_sizes, alpha)
    p_limit = np.full(len(sample_sizes), fraction)
    curves = {
        "Gaussian": gaussian.l1_radius(p),
        "uniform": uniform.l1_radius(p),
        "Gaussian limit": gaussian.l1_radius(p_limit),
        "uniform limit": uniform.l1_radius(p_limit),
    }
    index = size_slider.values.index(n)
    lines = [f"{round(fraction * n):,} votes of {n:,} give p ≥ {p[index]:.5f}."]
    for name in ("Gaussian", "uniform"):
        radius = curves[name][index]
        limit = curves[f"{name} limit"][index]
        outcome = f"radius {radius:.3f} of {limit:.3f}" if radius else "abstain"
        lines.append(f"Under {name} noise: {outcome}.")
    return Frame(sample_sizes, curves, "\n".join(lines), cursor=n)


Explorer(
    [fraction_slider, size_slider, alpha_slider],
    create_radius_frame,
    Axis("samples n", log=True, style=",.0f"),
    Axis(f"certified ℓ1 radius at σ = {sigma:g}"),
    alt="Each radius rises with n to its limit, the uniform one sooner.",
)

# %% [markdown]
# For a fraction near 1, the Gaussian radius keeps growing with $n$, because $\Phi^{-1}$ is steep there. The uniform radius
# is linear in $p$, and converges sooner. [Early stopping](../beyond/early_stopping) exploits this.
#
# At every setting, the bound must be the $p$ at which the observed count, or a larger one, has probability $\alpha$.

# %%
fraction_grid, n_grid, alpha_grid = np.meshgrid(
    fraction_slider.values, size_slider.values, alpha_slider.values
)
bounds = compute_bound(fraction_grid, n_grid, alpha_grid)
tails = binom.sf(np.rint(fraction_grid * n_grid) - 1, n_grid, bounds)
assert np.allclose(tails, alpha_grid, rtol=1e-4, atol=0)
print(create_radius_frame(share, n, alpha).readout)

# %% [markdown]
# ## What to try
#
# - Set both standard deviations of the noise to 0.4, and then both to 0.8. Why is $K$ the same?
# - At a fraction of 0.99 and $n = 1{,}000$, make $\alpha$ ten times smaller. How many more samples restore the radius?
# - At a fraction of 0.55, how many samples does it take to certify anything? Does the noise matter?
