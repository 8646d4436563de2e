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
# # Theorem 1: the Gaussian radius
#
# This theorem of {cite:t}`cohen2019` is the foundation of [randomized smoothing](primer). A base classifier $f$ may change its
# prediction under an arbitrarily small perturbation. The smoothed classifier
#
# $$g(x) = \arg\max_c \; P\big(f(x + \varepsilon) = c\big)$$
#
# (the paper's Eq. 1) is constant on a ball whose radius depends only on two class probabilities: the top class's, and that of the
# second most probable, the **runner-up class**. This page proves it, and shows that no larger radius holds.
#
# ```{prf:theorem} Gaussian radius
# :label: thm-gaussian
# Let $\varepsilon \sim N(0, \sigma^2 I)$. Suppose that at $x$ class $A$ has probability at least
# $p_A$, and every other class at most $p_B \le p_A$. Then $g(x + \delta) = A$ whenever $\|\delta\|_2 < R$, where
#
# $$R = \frac{\sigma}{2}\big(\Phi^{-1}(p_A) - \Phi^{-1}(p_B)\big).$$
# ```
#
# The proof looks for the worst base classifier: of all sets with probability $p_A$ at $x$, which has the least at $x + \delta$?
# The **Neyman–Pearson lemma** {cite:p}`neyman1933` answers that it is the set where the **likelihood ratio** of the two noise
# distributions is smallest. For Gaussian noise, that set is a half-space.
#
# ```{prf:proof}
# **The likelihood ratio.** Let $\mu$ and $\nu$ be the distributions of $x + \varepsilon$ and $x + \delta + \varepsilon$. Put
# $r = \|\delta\|_2 / \sigma$, and let $s(z) = \delta^\top (z - x) / (\sigma\|\delta\|_2)$ be the standardised coordinate along
# $\delta$. Then $s$ is $N(0, 1)$ under $\mu$ and $N(r, 1)$ under $\nu$. The ratio of the densities is $e^{rs - r^2/2}$, which
# increases with $s$.
#
# **The Neyman–Pearson step.** Let $S$ be the set where $f$ predicts $A$. Let $H$ be the half-space $\{s \le \Phi^{-1}(p_A)\}$, so
# that $\mu(H) = p_A \le \mu(S)$. Let $t$ be the likelihood ratio on the boundary of $H$. Then
#
# $$\begin{aligned}
# \nu(S) - \nu(H) &= \nu(S \setminus H) - \nu(H \setminus S) \\
#   &\ge t\,\mu(S \setminus H) - t\,\mu(H \setminus S) \\
#   &= t\big(\mu(S) - \mu(H)\big) \ge 0 .
# \end{aligned}$$
#
# Both equalities cancel the mass of $S \cap H$. The inequality holds because the ratio is at least $t$ outside $H$, and at most $t$ inside.
#
# **The radius.** At $x + \delta$, class $A$ therefore has probability at least $\nu(H) = \Phi(\Phi^{-1}(p_A) - r)$. Apply the same step
# to the set where $f$ does *not* predict another class $B$: it leaves $B$ at most $\Phi(\Phi^{-1}(p_B) + r)$. Since $\Phi$ is
# increasing, the first bound exceeds the second exactly when $2r < \Phi^{-1}(p_A) - \Phi^{-1}(p_B)$, that is, when $\|\delta\|_2 < R$.
# ```
#
# paperlib, like the paper, takes $p_B = 1 - p_A$, which gives $R = \sigma\Phi^{-1}(p_A)$. Since
# $\|\delta\|_2 \le \|\delta\|_1$, the same number is an $\ell_1$ radius. [Bounding $p_B$ itself](../beyond/two_class_bound)
# can certify more.

# %% tags=["parameters"]
sigma = 0.5  # standard deviation of the Gaussian noise
margin = 0.3  # distance from x to the boundary of a half-space
n = 100_000  # samples that estimate the class probability
n0 = 10_000  # samples that select the class; many, so that small margins work
alpha = 0.001  # failure probability
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import binom, norm

from paperbook import pages
from paperbook.simulation import create_half_space
from paperlib import Gaussian, PaperlibError, Smoothed
from paperlib.utils.stats import compute_lower_bound

pages.begin(globals())
noise = Gaussian(sigma)
if not 0 < margin < 5 * sigma:  # Beyond 5σ, p_A is too near 1 for float64.
    raise PaperlibError(
        f"margin must lie between 0 and 5·sigma = {5 * sigma:g}, got {margin}. "
        f"Pass a value such as -p margin {sigma:g}"
    )

# %% [markdown]
# ## The radius is tight on a half-space
#
# Let $f$ be a half-space whose boundary lies `margin` from $x$. Then $p_A = \Phi(\text{margin}/\sigma)$,
# and the theorem returns the margin itself. No larger radius can hold, because just past the boundary
# the other class is the more probable. A formula with $\sigma$ in place of $\sigma/2$ would claim twice as much.

# %%
p = noise.cdf(margin)
radius = sigma / 2 * (norm.ppf(p) - norm.ppf(1 - p))
print(f"p_A = {p:.6f}, R = {radius:.6f}")

assert np.isclose(radius, margin)
assert np.isclose(noise.l2_radius(p), radius)
# At distance t toward the boundary, class A has probability P(ε < margin − t).
assert noise.cdf(margin - 0.999 * radius) > 0.5 > noise.cdf(margin - 1.001 * radius)

# %% [markdown]
# ## A certificate from samples
#
# For a real network $p_A$ is unknown. [CERTIFY](algorithms) selects the class with $n_0$ noisy copies, and counts its
# $k$ predictions on $n$ new ones. It then replaces $p_A$ by the Clopper–Pearson lower confidence bound: the $p$ at which a count of
# $k$ or more has probability $\alpha$. So the radius is too large with probability at most $\alpha$.

# %%
bound = compute_lower_bound(990, 1000, 0.001)
print(f"990 votes of 1,000 give p_A ≥ {bound:.6f}")
# The bound is one-sided. A two-sided one would have a tail of 0.0005.
assert np.isclose(binom.sf(989, 1000, bound), 0.001)

# %% [markdown]
# On the half-space the certificate must be **sound**: at most the true radius, which a fraction $\alpha$ of seeds may violate. It
# must also be useful: at least the radius from a count four standard errors below its mean.

# %%
x = np.zeros((1, 2), np.float32)
smoothed = Smoothed(create_half_space(margin), noise, progress=False)
certificate = smoothed.certify(x, n, alpha, n0=n0, seed=seed, early_stop=False)
certified_radius = certificate.l2.item()
low_count = binom.ppf(norm.sf(4), n, p)
min_radius = noise.l2_radius(compute_lower_bound(low_count, n, alpha))

assert min_radius <= certified_radius <= margin
pages.verdict(
    "checked numerically",
    "A Gaussian-smoothed classifier keeps its prediction within the ℓ2 radius "
    "(σ/2)·(Φ⁻¹(p_A) − Φ⁻¹(p_B)).",
    source="smoothing",
    location="§1.1, Theorem 1",
    ours=f"On a half-space at distance {margin:g}, the formula gives {radius:.3f}, "
    f"and the prediction changes just beyond it. With {n:,} samples, paperlib "
    f"certifies {certified_radius:.3f}.",
    note="The theorem is Cohen et al.'s. The page also proves it.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: Gaussian samples around x, with a certified disc that almost touches the boundary. Right: the class probability falls to one half at the margin."}}
figure, (left, right) = plt.subplots(1, 2)
samples = noise.sample((600, 2), seed)
is_class_a = samples[:, 0] <= margin
for mask, marker, name in [(is_class_a, "o", "f = A"), (~is_class_a, "x", "f = B")]:
    left.plot(*samples[mask].T, marker, markersize=2.5, alpha=0.5, label=name)
left.axvline(margin, color="black", linewidth=1)
outline = {"fill": False, "color": "black", "linewidth": 1.6, "zorder": 3}
left.add_patch(plt.Circle((0, 0), certified_radius, label="certified", **outline))
left.set(aspect="equal", xlabel="$z_1$", ylabel="$z_2$")
figure.legend(loc="outside upper left", ncols=3, markerscale=2)

distances = np.linspace(0, 2 * margin, 200)
right.plot(distances, noise.cdf(margin - distances))
right.axhline(0.5, color="gray", linestyle=":")
right.axvspan(0, certified_radius, color="C2", alpha=0.2)
right.set(
    xlabel="shift towards the boundary (certified: shaded)",
    ylabel="probability of A",
    xlim=(0, 2 * margin),
)
plt.show()

# %% [markdown]
# ## What to try
#
# - Set `n = 1000`. How much of the margin does the certificate lose?
#
# ```{admonition} Exercise
# Suppose that all $n$ samples give the same class. What radius is certified? With $\alpha = 0.001$, how much do you gain by raising
# $n$ from $10^5$ to $10^7$?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# That outcome has probability $p^n$. Setting it to $\alpha$ gives the bound $\alpha^{1/n}$, so
# $R = \sigma\Phi^{-1}(\alpha^{1/n})$, however far away the boundary is. That is $3.81\sigma$ at $n = 10^5$ and
# $4.83\sigma$ at $10^7$. A hundred times the samples give 27% more radius, because the Gaussian tail decays so fast.
# A much larger radius needs a larger $\sigma$.
# ```

# %% tags=["hide-cell"]
sample_sizes = np.array([10**5, 10**7])
max_bounds = compute_lower_bound(sample_sizes, sample_sizes, 0.001)
assert np.allclose(max_bounds**sample_sizes, 0.001)
assert np.allclose(noise.l2_radius(max_bounds) / sigma, [3.81, 4.83], atol=0.005)
