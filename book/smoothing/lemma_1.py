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
# # Lemma 1: the density of Normal-Uniform noise
#
# {cite:t}`nandi2023` smooth one network with two noises, so they train it under their sum.
# Let $X \sim N(0, \sigma^2)$ and $Y \sim U(-\lambda, \lambda)$ be independent. Then $Z = X + Y$ is
# **Normal-Uniform**, written NU$(\sigma_N, \sigma_U)$ with the standard deviations $\sigma_N = \sigma$ and $\sigma_U = \lambda/\sqrt3$.
# This page derives its density, which the next lemmas build on. $\Phi$ is the standard normal cumulative distribution function.
#
# ```{prf:lemma} Density
# :label: lem-density
#
# $$f_Z(z) = \frac{\Phi\big(\frac{z + \lambda}{\sigma}\big) - \Phi\big(\frac{z - \lambda}{\sigma}\big)}{2\lambda}$$
# ```
#
# ```{prf:proof}
# The density of an independent sum is the **convolution** $\int f_X(z - y) f_Y(y)\,dy$. Here $f_Y$ is
# $1/2\lambda$ on $[-\lambda, \lambda]$ and 0 elsewhere, so the integral is $1/2\lambda$ times the
# probability that $X$ lies between $z - \lambda$ and $z + \lambda$.
# ```
#
# The lemma holds as stated. In our extracted text of the paper, its proof has $t$ for $z$ in two places.

# %% tags=["parameters"]
sigma = None  # another name for sigma_n
sigma_n = None  # standard deviation of the Gaussian term; 0.5 if unset
sigma_u = 0.433  # standard deviation of the uniform term
draws = 1_000_000  # samples in the simulation
seed = 0

# %%
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp
from scipy.integrate import quad

from paperbook import pages
from paperbook.sigma_parameter import resolve_sigma
from paperlib import NormalUniform

pages.begin(globals())
sigma_n = resolve_sigma(sigma, "sigma_n", sigma_n, default=0.5)
noise = NormalUniform(sigma_n, sigma_u)

# %% [markdown]
# ## Derived by sympy
#
# The only inputs are the two densities. sympy computes each formula that follows a cell.
#
# **Step 1.** Write the convolution, over the interval on which $f_Y$ is not 0.

# %%
x, y, z, u = sp.symbols("x y z u", real=True)
sig, lam = sp.symbols("sigma lambda", positive=True)
f_z = sp.Function("f_Z")(z)

normal_pdf = sp.exp(-(x**2) / (2 * sig**2)) / (sig * sp.sqrt(2 * sp.pi))
uniform_pdf = 1 / (2 * lam)
convolution = sp.Integral(normal_pdf.subs(x, z - y) * uniform_pdf, (y, -lam, lam))
sp.Eq(f_z, convolution)

# %% [markdown]
# **Step 2.** Substitute $u = (z - y)/\sigma$. That reverses the interval, so swap the limits and the sign.

# %%
substituted = convolution.transform(y, (z - sig * u, u))
[(_, upper, lower)] = substituted.limits
standardized = sp.Integral(-substituted.function, (u, lower, upper))
sp.Eq(f_z, standardized)

# %% [markdown]
# **Step 3.** Integrate. sympy expresses the result with the error function, erf.

# %%
derived = standardized.doit()
sp.Eq(f_z, sp.together(derived))

# %% [markdown]
# **Step 4.** Rewrite it with $\operatorname{erf}(v) = 2\Phi(\sqrt2\,v) - 1$.

# %%
Phi = sp.Function("Phi")
rewritten = derived.replace(sp.erf, lambda v: 2 * Phi(sp.sqrt(2) * v) - 1)
sp.Eq(f_z, sp.together(rewritten))

# %% [markdown]
# The lemma's formula enters only in this comparison. The library must compute the same function.

# %%
stated = (Phi((z + lam) / sig) - Phi((z - lam) / sig)) / (2 * lam)
assert sp.expand(rewritten - stated) == 0

values = {sig: sigma_n, lam: sp.sqrt(3) * sigma_u}
derived_pdf = sp.lambdify(z, derived.subs(values), "scipy")
grid = np.linspace(-4, 4, 401) * noise.sigma
assert np.allclose(noise.pdf(grid), derived_pdf(grid))
pages.verdict(
    "proved symbolically",
    "Normal-Uniform noise has the density [Φ((z + λ)/σ) − Φ((z − λ)/σ)] / 2λ.",
    source="smoothing",
    location="§2, Lemma 1",
    ours="sympy derives it by convolving the Gaussian and uniform densities.",
)

# %% [markdown]
# ## Checked by simulation
#
# Add Gaussian and uniform samples, and count the sums in 30 bins. Every count must be within four standard errors of the
# density's mass on its bin. As a control, the check must reject a density with $\sigma_U$ in place of $\lambda$, at the paper's $\sigma$ values.


# %%
def matches_histogram(pdf, noise, sample_count):
    """Test `pdf` against a histogram of `sample_count` samples of `noise`."""
    edges = np.linspace(-3, 3, 31) * noise.sigma
    counts, _ = np.histogram(noise.sample(sample_count, seed), edges)
    masses = [quad(pdf, left, right)[0] for left, right in pairwise(edges)]
    return pages.is_count_consistent(counts, sample_count, masses)


assert matches_histogram(derived_pdf, noise, draws)

control_pdf = sp.lambdify(z, derived.subs({sig: 0.5, lam: 0.433}), "scipy")
assert not matches_histogram(control_pdf, NormalUniform(0.5, 0.433), 100_000)
print(f"f(0.5) = {derived_pdf(0.5):.4f}")

# %% tags=["hide-input"] mystnb={"image": {"alt": "A histogram of Normal-Uniform samples under the derived density, beside the narrower densities of the two terms."}}
figure, axes = plt.subplots()
samples = noise.sample(draws, seed)
axes.hist(samples, 80, density=True, color="0.85", label="simulated")
axes.plot(grid, derived_pdf(grid), label="Lemma 1")
for term, line_style in [(noise.normal, "--"), (noise.uniform, ":")]:
    axes.plot(grid, term.pdf(grid), line_style, label=str(term))
axes.set(xlabel="z", ylabel="density", xlim=(grid[0], grid[-1]))
axes.legend()
plt.show()

# %% [markdown]
# ## What to try
#
# - Set `sigma_n = 0.05`. Which of the two terms does the sum resemble?
# - How few samples does `matches_histogram` need to reject the control?
