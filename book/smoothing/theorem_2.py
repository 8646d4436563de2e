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
# # Theorem 2: the uniform radius
#
# Uniform noise gives a radius in $\ell_1$ that is often larger than [the Gaussian one](theorem_1). The noise fills a cube, and a small
# shift of the cube moves little probability mass, so no class probability can change much. The theorem is due to {cite:t}`yang2020`.
# The book names every noise by its standard deviation, so `Uniform(σ)` has the half-width $\lambda = \sqrt3\,\sigma$.
#
# ```{prf:theorem} Uniform radius
# :label: thm-uniform
# Let $\varepsilon$ be uniform on $[-\lambda, \lambda]^d$. If class $A$ has probability $p > \tfrac12$
# at $x$, then $g(x + \delta) = A$ whenever
#
# $$\|\delta\|_1 < R = 2\lambda\,(p - \tfrac12).$$
# ```
#
# The proof bounds the **total variation distance** between the noise distributions at $x$ and at $x + \delta$: the largest difference
# between the probabilities that they give to any one set.
#
# ```{prf:proof}
# **The overlap.** Put $a_i = |\delta_i| / 2\lambda$, which is below 1 within the radius. Along axis $i$, the cubes around $x$ and
# $x + \delta$ overlap in a fraction $1 - a_i$ of their side. So they overlap in a fraction
#
# $$\begin{aligned}
# \prod_i (1 - a_i) &\ge 1 - \sum_i a_i \\
#   &= 1 - \|\delta\|_1 / 2\lambda
# \end{aligned}$$
#
# of their volume. The inequality follows by induction from $(1 - a)(1 - b) \ge 1 - a - b$, for $a, b \ge 0$.
#
# **The radius.** The two distributions have the same density on the overlap, so their total variation distance is the mass outside it,
# at most $\|\delta\|_1 / 2\lambda$. At $x + \delta$, class $A$ therefore has probability at least $p - \|\delta\|_1 / 2\lambda$.
# Within the radius that exceeds $\tfrac12$, so no other class is as probable.
# ```
#
# By the Cauchy–Schwarz inequality, $\|\delta\|_1 \le \sqrt d\,\|\delta\|_2$, so $R/\sqrt d$ is an $\ell_2$ radius. For
# CIFAR-10, $\sqrt d \approx 55$, so uniform noise alone certifies almost nothing in $\ell_2$.
# The exact overlap gives [a slightly larger $\ell_2$ radius](../beyond/uniform_l2), and
# [a larger $\ell_1$ radius for pixels in $[0, 1]$](../beyond/box_constraint).

# %% tags=["parameters"]
sigma = 0.5  # standard deviation of the uniform noise
margin = 0.3  # where the boundary crosses the first axis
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
from paperlib import Gaussian, Smoothed, Uniform
from paperlib.utils.stats import compute_lower_bound
from paperlib.utils.validation import check_positive

pages.begin(globals())
margin = check_positive("margin", margin)
noise = Uniform(sigma)
half_width = noise.half_width

# %% [markdown]
# ## The radius is tight along an axis
#
# For a shift along one axis, the bound on the overlap is an equality. With the boundary $z_1 = \text{margin}$, the
# theorem returns the margin, up to the largest radius that it can give, $\lambda$.

# %%
p = noise.cdf(margin)
radius = noise.l1_radius(p)
print(f"p = {p:.6f}, R = {radius:.6f}")
print(f"with σ mistaken for λ, {2 * sigma * (p - 0.5):.3f}")

assert np.isclose(radius, min(margin, half_width))
assert noise.cdf(margin - 0.999 * radius) > 0.5
if margin <= half_width:  # The prediction changes just beyond the radius.
    assert noise.cdf(margin - 1.001 * radius) < 0.5

# %% [markdown]
# The proof's key step is the overlap. Simulate it for a shift along several axes at once.

# %%
delta = half_width * np.array([0.4, -0.3, 0.2, 0.0])
is_inside = (np.abs(noise.sample((n, 4), seed) - delta) <= half_width).all(1)
overlap = np.prod(1 - np.abs(delta) / (2 * half_width))
bound = 1 - np.abs(delta).sum() / (2 * half_width)
print(f"overlap {overlap:.3f}, simulated {is_inside.mean():.3f}, bound {bound:.3f}")

assert pages.is_count_consistent(is_inside.sum(), n, overlap)
assert overlap >= bound

# %% [markdown]
# ## A certificate from samples
#
# As for Theorem 1, the certificate must be sound, which a fraction $\alpha$ of seeds may violate. It must also be at least the
# radius from a count four standard errors below its mean.

# %%
x = np.zeros((1, 2), np.float32)
smoothed = Smoothed(create_half_space(margin), noise, progress=False)
certificate = smoothed.certify(x, n, alpha, n0=n0, seed=seed, early_stop=False)
certified_radius = certificate.l1.item()
low_count = binom.ppf(norm.sf(4), n, p)
min_radius = noise.l1_radius(compute_lower_bound(low_count, n, alpha))

assert min_radius <= certified_radius <= margin
assert np.isclose(certificate.l2.item(), certified_radius / np.sqrt(2))
pages.verdict(
    "checked numerically",
    "A classifier smoothed with uniform noise on [−λ, λ] keeps its prediction "
    "within the ℓ1 radius 2λ·(p − ½).",
    source="smoothing",
    location="§1.1, Theorem 2",
    ours=f"On a half-space at distance {margin:g}, with λ = {half_width:.3f}, the "
    f"formula gives {radius:.3f}, the smaller of the two. With {n:,} samples, "
    f"paperlib certifies {certified_radius:.3f}.",
    note="The theorem is Yang et al.'s. The page also proves it.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: two overlapping squares of noise, and a certified diamond whose corner touches the boundary. Right: the uniform l1 radius is a straight line that lies above the Gaussian curve until p is near 1."}}
figure, (left, right) = plt.subplots(1, 2)
side = 2 * half_width
for shift, color, name in [
    (0, "C0", "noise at $x$"),
    (certified_radius, "C1", "shifted"),
]:
    corner = (shift - half_width, -half_width)
    square = plt.Rectangle(corner, side, side, color=color, alpha=0.3, label=name)
    left.add_patch(square)
l1_ball = certified_radius * np.array([[1, 0, -1, 0, 1], [0, 1, 0, -1, 0]])
left.plot(*l1_ball, color="black", label="certified")
left.axvline(margin, color="black", linewidth=1)
left.autoscale()
left.set(aspect="equal", xlabel="$z_1$", ylabel="$z_2$")
figure.legend(loc="outside upper left", ncols=3)

probabilities = np.linspace(0.5, 0.999, 300)
for plotted_noise, line_style in [(noise, "-"), (Gaussian(sigma), "--")]:
    radii = plotted_noise.l1_radius(probabilities)
    right.plot(probabilities, radii, line_style, label=str(plotted_noise))
right.set(xlabel="probability of the top class", ylabel=r"$\ell_1$ radius")
right.legend()
plt.show()

# %% [markdown]
# At equal $\sigma$, uniform noise certifies more in $\ell_1$ when the class probability is moderate, and Gaussian noise when it
# is near 1. Neither dominates, which is the reason for [the hybrid](hybrid).
#
# ## What to try
#
# - Set `margin = 2`. Why does the radius stop at $\lambda$, however large `n` is?
#
# ```{admonition} Exercise
# Tilt the boundary to $z_1 + z_2 = \lambda$, which is $\lambda$ from the origin in $\ell_1$. What radius does the
# theorem give at the origin? Is it still tight?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# The boundary cuts a triangle with legs $\lambda$ from a square of side $2\lambda$. So $p = \tfrac78$, and
# $R = \tfrac34\lambda$. The prediction is in fact constant up to $\lambda$, so a quarter is lost. The theorem uses only $p$, and must
# allow for the worst base classifier with that $p$: one whose boundary is perpendicular to an axis.
# ```

# %% tags=["hide-cell"]
class_a_count = np.sum(noise.sample((20_000, 2), 1).sum(1) <= half_width)
assert pages.is_count_consistent(class_a_count, 20_000, 7 / 8)
assert np.isclose(noise.l1_radius(7 / 8), 3 / 4 * half_width)
