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
# # Lemma 2: its distribution function
#
# Let $Z = X + Y$ be Normal-Uniform, as in {prf:ref}`lem-density`. Its **cumulative distribution function** (CDF) is
# $F_Z(t) = P(Z \le t)$. This page derives it in closed form, which gives the exact class probability of a threshold classifier under
# the training noise. Write $\phi$ and $\Phi$ for the standard normal density and CDF.
#
# ```{prf:lemma} Distribution function
# :label: lem-cdf
# With $G(u) = u\,\Phi(u) + \phi(u)$,
#
# $$F_Z(t) = \tfrac{\sigma}{2\lambda}\Big[G\big(\tfrac{t + \lambda}{\sigma}\big) - G\big(\tfrac{t - \lambda}{\sigma}\big)\Big].$$
# ```
#
# ```{prf:proof}
# Given $Y = y$, the event $Z \le t$ has probability $\Phi((t - y)/\sigma)$. Average this over
# $y \in [-\lambda, \lambda]$, and substitute $u = (t - y)/\sigma$:
#
# $$F_Z(t) = \frac{\sigma}{2\lambda} \int_{(t - \lambda)/\sigma}^{(t + \lambda)/\sigma} \Phi(u)\,du .$$
#
# Since $\phi'(u) = -u\,\phi(u)$, we have $G' = \Phi$, and the result follows.
# ```
#
# The lemma holds as stated. In our extracted text of the paper, its proof has $P[X \le t]$ for $P[Z \le t]$, and $dx$ for $dz$.

# %% tags=["parameters"]
sigma = None  # another name for sigma_n
sigma_n = None  # standard deviation of the Gaussian term; 0.5 if unset
sigma_u = 0.433  # standard deviation of the uniform term
draws = 1_000_000  # samples in the simulation
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import sympy as sp
from IPython.display import Math

from paperbook import pages
from paperbook.sigma_parameter import resolve_sigma
from paperlib import Gaussian, NormalUniform

pages.begin(globals())
sigma_n = resolve_sigma(sigma, "sigma_n", sigma_n, default=0.5)
noise = NormalUniform(sigma_n, sigma_u)

# %% [markdown]
# ## Derived by sympy
#
# The only inputs are the two densities. sympy evaluates both integrals, and computes each formula that follows a cell.
#
# **Step 1.** By definition, $F_Z(t)$ is the mass of the joint density on $x + y \le t$.

# %%
x, y, t, s, u = sp.symbols("x y t s u", real=True)
sig, lam = sp.symbols("sigma lambda", positive=True)
F_z = sp.Function("F_Z")(t)

normal_pdf = sp.exp(-(x**2) / (2 * sig**2)) / (sig * sp.sqrt(2 * sp.pi))
uniform_pdf = 1 / (2 * lam)
joint_pdf = normal_pdf * uniform_pdf
sp.Eq(F_z, sp.Integral(joint_pdf, (x, -sp.oo, t - y), (y, -lam, lam)))

# %% [markdown]
# **Step 2.** Integrate over $x$. sympy is slow with $t - y$ as a limit, so integrate up to a new symbol $s$, and then put $s = t - y$.
# The result contains the error function, which `rewrite_with_normal` displays as $\Phi$.

# %%
Phi = sp.Function("Phi")
phi = sp.Function("phi")


def rewrite_with_normal(expression):
    """Apply erf(v) = 2Φ(√2·v) − 1 and exp(−u²/2) = √(2π)·φ(u)."""
    expression = expression.replace(sp.erf, lambda v: 2 * Phi(sp.sqrt(2) * v) - 1)
    return expression.subs(sp.exp(-(u**2) / 2), sp.sqrt(2 * sp.pi) * phi(u))


inner_integral = sp.integrate(joint_pdf, (x, -sp.oo, s)).rewrite(sp.erf)
integrand = sp.factor_terms(sp.simplify(inner_integral)).subs(s, t - y)
outer_integral = sp.Integral(integrand, (y, -lam, lam))
sp.Eq(F_z, rewrite_with_normal(outer_integral))

# %% [markdown]
# **Step 3.** Substitute $u = (t - y)/\sigma$. That reverses the interval, so swap the limits and the sign.

# %%
substituted = outer_integral.transform(y, (t - sig * u, u))
[(_, upper, lower)] = substituted.limits
standardized = sp.Integral(-substituted.function, (u, lower, upper))
sp.Eq(F_z, rewrite_with_normal(standardized))

# %% [markdown]
# **Step 4.** Find an antiderivative. This is where the lemma's $G$ appears.

# %%
antiderivative = sp.integrate(standardized.function, u)
normal_antiderivative = sp.factor(rewrite_with_normal(antiderivative))
indefinite_integral = rewrite_with_normal(sp.Integral(standardized.function, u))
sp.Eq(indefinite_integral, normal_antiderivative)

# %% [markdown]
# **Step 5.** Evaluate it at the two limits, and subtract. The two lines are the contributions of the upper and the lower limit.

# %%
at_upper = normal_antiderivative.subs(u, upper)
at_lower = normal_antiderivative.subs(u, lower)
Math(
    rf"\begin{{aligned}} {sp.latex(F_z)} &= {sp.latex(at_upper)} \\"
    rf" &\quad - {sp.latex(at_lower)} \end{{aligned}}"
)

# %% [markdown]
# The lemma's formula enters only in this comparison. The result's derivative must also be Lemma 1's density, and the library must
# compute the same function.

# %%
G = sp.Lambda(u, u * Phi(u) + phi(u))
stated = sig / (2 * lam) * (G((t + lam) / sig) - G((t - lam) / sig))
assert sp.expand(at_upper - at_lower - stated) == 0

derived = antiderivative.subs(u, upper) - antiderivative.subs(u, lower)
lemma_1 = (Phi((t + lam) / sig) - Phi((t - lam) / sig)) / (2 * lam)
assert sp.expand(rewrite_with_normal(derived.diff(t)) - lemma_1) == 0

values = {sig: sigma_n, lam: sp.sqrt(3) * sigma_u}
derived_cdf = sp.lambdify(t, derived.subs(values), "scipy")
grid = np.linspace(-3, 3, 25) * noise.sigma
assert np.allclose(noise.cdf(grid), derived_cdf(grid))
print(f"F(0.5) = {derived_cdf(0.5):.4f}")
print(f"a Gaussian of equal variance gives {Gaussian(noise.sigma).cdf(0.5):.4f}")
pages.verdict(
    "proved symbolically",
    "Normal-Uniform noise has the distribution function "
    "(σ/2λ)·[G((t + λ)/σ) − G((t − λ)/σ)], where G(u) = uΦ(u) + φ(u).",
    source="smoothing",
    location="§2, Lemma 2",
    ours="sympy derives it by integrating the joint density over both variables.",
)

# %% [markdown]
# ## Checked by simulation
#
# At 25 points, the **empirical CDF**, the fraction of samples at or below $t$, must be within four standard errors of $F_Z(t)$.
# The control is a Gaussian of equal variance. At the paper's $\sigma$ values its CDF is never more than 0.01 away, and a million samples must reject it.


# %%
def count_samples_below(noise, points, sample_count):
    samples = np.sort(noise.sample(sample_count, seed))
    return samples.searchsorted(points, side="right")


counts = count_samples_below(noise, grid, draws)
assert pages.is_count_consistent(counts, draws, noise.cdf(grid))

paper_noise = NormalUniform(0.5, 0.433)
points = np.linspace(-2, 2, 25)
control_cdf = Gaussian(paper_noise.sigma).cdf(points)
paper_counts = count_samples_below(paper_noise, points, 10**6)
assert np.abs(control_cdf - paper_noise.cdf(points)).max() < 0.01
assert not pages.is_count_consistent(paper_counts, 10**6, control_cdf)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: the empirical CDF lies on the lemma's curve. Right: after subtracting the CDF of a Gaussian of equal variance, it follows the lemma's small oscillation and not zero."}}
figure, (left, right) = plt.subplots(1, 2)
fine_grid = np.linspace(grid[0], grid[-1], 300)
for axes, baseline in [(left, np.zeros_like), (right, Gaussian(noise.sigma).cdf)]:
    exact = derived_cdf(fine_grid) - baseline(fine_grid)
    empirical = counts / draws - baseline(grid)
    axes.plot(fine_grid, exact, label="Lemma 2")
    axes.plot(grid, empirical, "o", markersize=3, label="simulated")
left.set(xlabel="t", ylabel="P(Z ≤ t)")
right.axhline(0, color="gray", linestyle=":")
right.set(xlabel="t", ylabel="minus a Gaussian of equal variance")
left.legend()
plt.show()

# %% [markdown]
# ## What to try
#
# - Raise `sigma_u` to 1.5. How large does the difference on the right become?
# - Let $\lambda \to 0$ with `sp.limit(derived, lam, 0)`. Which distribution function is left?
