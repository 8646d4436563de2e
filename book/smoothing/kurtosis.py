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
# # Kurtosis: how heavy are the tails?
#
# Two noises can have the same variance and still differ in how often they take extreme values. The paper measures this with the fourth
# moment (its Eqs. 3 and 4), and chooses its training noise by the result. It calls the quantity kurtosis. Because 3 is subtracted,
# the usual name is **excess kurtosis**.
#
# ```{prf:definition} Excess kurtosis
# :label: def-kurtosis
# With the central moments $\mu_i = E\big[(X - EX)^i\big]$, put
#
# $$K(X) = \mu_4 / \mu_2^2 - 3 .$$
#
# A distribution is **platykurtic** if $K < 0$, **mesokurtic** if $K = 0$, and **leptokurtic** if $K > 0$.
# ```
#
# The 3 is the value of $\mu_4/\mu_2^2$ for a Gaussian, so the three names compare a distribution with a Gaussian of the same variance.
#
# ```{prf:proposition} Three facts
# :label: prop-kurtosis
# 1. Shifting or scaling $X$ leaves $K$ unchanged.
# 2. Always $K \ge -2$.
# 3. If $X$ and $Y$ are independent, and $X$ has a fraction $w$ of their total variance, then
#
# $$\begin{aligned}
# K(X + Y) &= w^2 K(X) \\
#   &\quad + (1 - w)^2 K(Y).
# \end{aligned}$$
# ```
#
# ```{prf:proof}
# 1. A shift does not change central moments, and a scale $c$ multiplies both $\mu_4$ and $\mu_2^2$ by $c^4$.
# 2. The difference $\mu_4 - \mu_2^2$ is the variance of $(X - EX)^2$, so it is not negative.
# 3. Centre both variables, and expand $(X + Y)^4$. By independence, each term with a first power has mean 0, which leaves
#    $\mu_4(X) + 6\mu_2(X)\mu_2(Y) + \mu_4(Y)$. Variances add, so the **fourth cumulant** $\mu_4 - 3\mu_2^2 = K\mu_2^2$ adds too.
#    Divide by the square of the total variance.
# ```

# %% tags=["parameters"]
sigma = 1.0  # standard deviation of every noise
draws = 2_000_000  # samples of each noise
seed = 0

# %%
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp
from scipy import stats

from paperbook import pages
from paperlib import Gaussian, NormalUniform, Uniform

pages.begin(globals())
gaussian = Gaussian(sigma)
uniform = Uniform(sigma)

# %% [markdown]
# ## The paper's three examples
#
# The Gaussian is mesokurtic, the uniform distribution is platykurtic, and the Laplace distribution is leptokurtic. The paper gives
# their kurtoses as 0, −1.2 and 3. Each is symmetric, so sympy can integrate over the positive half-line, for any scale $b$.

# %%
x, b = sp.symbols("x b", positive=True)


def derive_kurtosis(density, upper_limit):
    """Return the excess kurtosis of an even, unnormalized `density`."""
    mass, second_moment, fourth_moment = (
        sp.integrate(x**order * density, (x, 0, upper_limit)) for order in (0, 2, 4)
    )
    return sp.simplify(fourth_moment * mass / second_moment**2 - 3)


kurtoses = {
    "Gaussian": derive_kurtosis(sp.exp(-(x**2) / (2 * b**2)), sp.oo),
    "uniform": derive_kurtosis(1, b),
    "Laplace": derive_kurtosis(sp.exp(-x / b), sp.oo),
}
assert kurtoses == {"Gaussian": 0, "uniform": sp.Rational(-6, 5), "Laplace": 3}
assert gaussian.kurtosis == float(kurtoses["Gaussian"])
assert uniform.kurtosis == float(kurtoses["uniform"])
pages.verdict(
    "proved symbolically",
    "Gaussian noise is mesokurtic (K = 0), uniform noise is platykurtic "
    "(K = −1.2), and Laplace noise is leptokurtic (K = 3).",
    source="smoothing",
    location="§1.3",
    ours="sympy derives all three from the densities, for every scale.",
    note="The paper's kurtosis K is usually called excess kurtosis.",
)

# %% [markdown]
# ## Checked by simulation
#
# Each sample kurtosis must be within four standard errors of the exact one. The fourth noise is Normal-Uniform with
# $\sigma_N = \sigma_U$. By the third fact, its $K$ is $\tfrac14 \cdot (-1.2)$.

# %%
normal_uniform = NormalUniform(sigma / np.sqrt(2), sigma / np.sqrt(2))
laplace = stats.laplace(scale=sigma / np.sqrt(2))
kurtoses["NU"] = kurtoses["uniform"] / 4
noises = {
    "Gaussian": gaussian,
    "uniform": uniform,
    "NU": normal_uniform,
    "Laplace": laplace,
}

shape = (100, draws // 100)  # The 100 batches give the standard error.
for name, noise in noises.items():
    if noise is laplace:
        batches = noise.rvs(shape, random_state=seed)
    else:
        batches = noise.sample(shape, seed).astype(float)
    exact = float(kurtoses[name])
    estimate = stats.kurtosis(batches, axis=None)
    error = stats.kurtosis(batches, axis=1).std(ddof=1) / np.sqrt(100)
    print(f"{name:<9} exact {exact:5.2f}   simulated {estimate:6.3f} ± {error:.3f}")
    assert abs(estimate - exact) < 4 * error
    assert abs(batches.std() / sigma - 1) < 5 / np.sqrt(draws)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Four densities of equal variance, and their tail probabilities on a log scale. Laplace has the heaviest tail and the uniform has none."}}
figure, (left, right) = plt.subplots(1, 2)
z = np.linspace(-4, 4, 801) * sigma
for (name, noise), style in zip(
    noises.items(), ["-", "--", "-.", ":"], strict=True
):
    label = f"{name}, K = {float(kurtoses[name]):g}"
    left.plot(z / sigma, sigma * noise.pdf(z), style, label=label)
    right.semilogy(z[400:] / sigma, 2 * noise.cdf(-z[400:]), style)
left.set(xlabel="z / σ", ylabel="density")
right.set(xlabel="z / σ", ylabel="P(|Z| > z)", ylim=(1e-5, 1.2))
figure.legend(loc="outside upper center", ncols=4)
plt.show()

# %% [markdown]
# ## Does the sign of $K$ order the tails?
#
# The paper explains that a platykurtic distribution produces fewer outliers than a Gaussian, and a leptokurtic one more. That is the
# usual interpretation, and it holds for every noise above. It is not a theorem, because one moment cannot determine a tail. Draw from the
# uniform distribution with probability 0.8, and otherwise from the Laplace. The variances are equal, so this mixture's kurtosis is the
# weighted mean, $-0.36$. Yet it keeps the Laplace's exponential tail.

# %%
thresholds = sigma * np.array([3, 4, 5])
tails = {name: 2 * noise.cdf(-thresholds) for name, noise in noises.items()}
tails["mixture"] = 0.8 * tails["uniform"] + 0.2 * tails["Laplace"]
kurtoses["mixture"] = 0.8 * kurtoses["uniform"] + 0.2 * kurtoses["Laplace"]
for name, tail in tails.items():
    print(
        f"{name:<9} K = {float(kurtoses[name]):5.2f}   P(|Z| > 4σ) = {tail[1]:.1e}"
    )

for lighter, heavier in pairwise(["uniform", "NU", "Gaussian", "Laplace"]):
    assert kurtoses[lighter] < kurtoses[heavier]
    assert np.all(tails[lighter] < tails[heavier])
mixture_kurtosis = float(kurtoses["mixture"])
tail_ratios = tails["mixture"] / tails["Gaussian"]
assert mixture_kurtosis < 0
assert np.all(tail_ratios > 1)
pages.verdict(
    "clarification",
    "A platykurtic distribution produces fewer outliers than a Gaussian, and a "
    "leptokurtic one produces more.",
    source="smoothing",
    location="§1.3",
    ours="It holds at 3σ, 4σ and 5σ for uniform, Normal-Uniform and Laplace noise. "
    f"It is not general: a mixture with K = {mixture_kurtosis:.2f} exceeds "
    f"4σ {tail_ratios[1]:.0f} times as often as a Gaussian.",
    note="The paper gives this as intuition. None of its results depends on it.",
)

# %% [markdown]
# ## What to try
#
# - Use the third fact to get {prf:ref}`lem-kurtosis` in one line.
#
# ```{admonition} Exercise
# Find a distribution with $K = -2$. Then find a mesokurtic one that is nothing like a Gaussian.
# ```
#
# ```{admonition} Solution
# :class: dropdown
# By the proof, $K = -2$ needs $(X - EX)^2$ to be constant, so $X$ takes two values with equal probability. Now let $X$ be Bernoulli with
# parameter $q$, and put $v = q(1 - q)$. Then $\mu_2 = v$ and $\mu_4 = v(1 - 3v)$, so $K = 1/v - 6$. This is 0 at
# $v = \tfrac16$, where $q \approx 0.211$. One number cannot determine a shape. It does so for Normal-Uniform noise only because
# that family has a single shape parameter.
# ```

# %% tags=["hide-cell"]
for q, expected in [(0.5, -2), ((3 - np.sqrt(3)) / 6, 0)]:
    assert np.isclose(stats.bernoulli(q).stats("k"), expected)
