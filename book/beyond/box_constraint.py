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
# # The box-constrained ℓ1 radius
#
# For a given $\ell_1$ norm, the worst perturbation is concentrated in one pixel. But a valid image has its pixels in $[0, 1]$. Under
# this **box constraint**, a large perturbation must be spread over several pixels, and then it moves less probability mass.
# {cite:t}`voracek2023` use this to certify a larger $\ell_1$ radius under uniform noise. This page proves that result, applies the
# same argument to Gaussian noise, and measures what [the hybrid](../smoothing/hybrid) gains.
#
# Let $R$ be the unconstrained $\ell_1$ radius, from {prf:ref}`thm-uniform`, {prf:ref}`thm-gaussian` or {prf:ref}`prop-two-class`.
# Define the **displacement cost** of changing one coordinate by $a \ge 0$ as
#
# $$h(a) = \begin{cases}
# -\log(1 - a/2\lambda) & \text{uniform}, \\
# a^2 & \text{Gaussian}.
# \end{cases}$$
#
# Here $\lambda$ is the uniform noise's half-width, and $h = \infty$ from $2\lambda$ on. Both costs are convex and increasing. For
# $x \in [0, 1]^d$, the **maximum displacement** of coordinate $i$ within the box is $c_i = \max(x_i, 1 - x_i)$.
#
# ```{prf:proposition} Box-constrained radius
# :label: prop-box
# Displace the coordinates one at a time, each by up to $c_i$, in decreasing order of $c_i$. Stop as the total cost reaches $h(R)$,
# and let $R_{\text{box}}$ be the total displacement. The smoothed classifier's prediction is the same at every
# $x + \delta \in [0, 1]^d$ with $\|\delta\|_1 < R_{\text{box}}$. If $\sum_i h(c_i) < h(R)$, it is the same on the whole box.
# ```
#
# ```{prf:proof}
# **A sufficient condition.** The prediction is unchanged if
#
# $$\sum_i h(|\delta_i|) < h(R).$$
#
# For Gaussian noise this says that $\|\delta\|_2 < R$, and $R$ is also the $\ell_2$ radius. For uniform noise, negate and
# exponentiate both sides:
#
# $$\prod_i \Big(1 - \frac{|\delta_i|}{2\lambda}\Big) > 1 - \frac{R}{2\lambda}.$$
#
# The left side is the overlap of the cubes around $x$ and $x + \delta$. So the total variation distance is below $R/2\lambda$,
# which is all that the proofs of the uniform radii use.
#
# **The greedy perturbation has the largest cost.** Fix $\|\delta\|_1$, with each $|\delta_i| \le c_i$, and number the coordinates
# by decreasing $c_i$. Sort the displacements into decreasing order too. That preserves the cost. It also preserves the
# constraints: the $i$ largest displacements were on $i$ different coordinates, and one of those has a maximum of at most $c_i$.
#
# Next, transfer displacement from the last nonzero coordinate to the first one that is below its maximum, if that one comes earlier.
# This takes $s$ from some $a$ and adds it to some $b \ge a$, so by convexity
#
# $$h(b + s) - h(b) \ge h(a) - h(a - s),$$
#
# and the cost does not fall. Continue until one of the two coordinates reaches its limit, and repeat. After at most $d$ transfers
# we have the statement's greedy perturbation, truncated at the norm $\|\delta\|_1$. Below $R_{\text{box}}$, its cost is less than $h(R)$.
# ```
#
# The option is `certify(images, box=True)`. It rejects inputs outside $[0, 1]$, and its $\ell_1$ radius says nothing about perturbed
# inputs outside. The noise is not clipped, and the $\ell_2$ radius is unchanged. Where the whole box is certified, paperlib reports
# its $\ell_1$ diameter $d$, or $R$ if that is larger.

# %% tags=["parameters"]
profile = "laptop"  # of the trained models in the last section; or quick
sigma = 0.8  # of both noises, in the search and the plot
p = 0.95  # the top class's probability, in the search
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.stats import norm

from paperbook import pages
from paperbook.table_runs import TableRuns
from paperbook.tables import build_full_budget_rows
from paperlib import Gaussian, PaperlibError, Uniform
from paperlib.jobs.defaults import NoiseLevels
from paperlib.smoothing.box_constraint import compute_max_displacements
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.training.config import get_profile
from paperlib.utils.stats import estimate_mean

pages.begin(globals())
if not 0.5 < p < 1:
    raise PaperlibError(f"p must lie strictly between 0.5 and 1, got {p}. Try 0.9")
gaussian = Gaussian(sigma)
uniform = Uniform(sigma)

# %% [markdown]
# For example, take uniform noise with $\lambda = 2$, and $p = 0.9$. Then $R = 1.6$, and the overlap may fall to 0.6. In a black
# image, changing one pixel by 1 takes the overlap to 0.75, and changing a second by 0.8 takes it to 0.6. So $R_{\text{box}} = 1.8$.
# In a mid-gray image no pixel can change by more than $\tfrac12$, so the radius is larger still.

# %%
example_noise = Uniform(2 / np.sqrt(3))
max_displacements = compute_max_displacements([[0.0] * 4, [0.5] * 4])
black_radius, gray_radius = example_noise.box_l1_radius(0.9, max_displacements)
print(f"unconstrained {example_noise.l1_radius(0.9):.6f}")
print(f"black image {black_radius:.6f}, gray image {gray_radius:.6f}")
assert np.allclose([black_radius, gray_radius], [1.8, 1.917493], rtol=0, atol=1e-6)

# %% [markdown]
# ## A grid search agrees
#
# Take a random image of three pixels, and try every image on a fine grid. Each axis of the grid includes the pixel's own value, so
# that a pixel can stay unchanged. For each perturbation, compute the least probability that any base classifier leaves the top
# class. Under Gaussian noise the Neyman–Pearson lemma gives it, and under uniform noise it is $p$ minus the total variation
# distance. The smallest perturbation that leaves at most $\tfrac12$ must lie at the radius, to within one step of the grid.

# %%
STEP_COUNT = 100
x = np.random.default_rng(seed).random(3)
pixel_values = [np.r_[np.linspace(0, 1, STEP_COUNT + 1), pixel] for pixel in x]
grid = np.stack(np.meshgrid(*pixel_values), -1).reshape(-1, 3)
displacements = np.abs(grid - x)
overlaps = np.clip(1 - displacements / (2 * uniform.half_width), 0, 1).prod(1)
worst_probabilities = {
    gaussian: norm.cdf(norm.ppf(p) - np.linalg.norm(displacements, axis=1) / sigma),
    uniform: p - (1 - overlaps),
}
comparisons = []
for noise, worst_p in worst_probabilities.items():
    [box_radius] = noise.box_l1_radius(p, compute_max_displacements([x]))
    attack_norm = displacements[worst_p <= 0.5].sum(1).min(initial=np.inf)
    print(
        f"{noise}: plain {noise.l1_radius(p):.3f}, box {box_radius:.3f}, "
        f"search {attack_norm:.3f}"
    )
    if np.isfinite(attack_norm):
        assert box_radius <= attack_norm <= box_radius + 1 / STEP_COUNT
        comparisons.append(
            f"{box_radius:.3f} against {attack_norm:.3f} for {noise}"
        )
    else:
        assert box_radius >= len(x)
        comparisons.append(f"the whole box against no attack for {noise}")
pages.verdict(
    "checked numerically",
    "For perturbed images in [0, 1], the box-constrained ℓ1 radius is sound and "
    "tight, under Gaussian and under uniform noise.",
    source="book",
    ours="On three pixels, the radius matches the smallest attack in a grid "
    f"search: {', and '.join(comparisons)}.",
    note="The uniform case is due to Voráček and Hein (2023). The tolerance is "
    f"the grid's step, {1 / STEP_COUNT}.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "The l1 radius against the top class's probability, for each noise: unconstrained, for a black image and for a gray one. The curves separate once the unconstrained radius exceeds a pixel's maximum displacement, and far more under Gaussian noise."}}
figure, panels = plt.subplots(1, 2)
probabilities = np.linspace(0.5, 0.99, 300)
for axes, noise in zip(panels, (uniform, gaussian), strict=True):
    black_radii = noise.box_l1_radius(probabilities, np.full(3072, 1.0))
    gray_radii = noise.box_l1_radius(probabilities, np.full(3072, 0.5))
    axes.plot(probabilities, noise.l1_radius(probabilities), label="unconstrained")
    axes.plot(probabilities, black_radii, "--", label="black image")
    axes.plot(probabilities, gray_radii, "-.", label="gray image")
    axes.set(title=noise, xlabel="probability of the top class", ylim=(0, None))
panels[0].set(ylabel=r"$\ell_1$ radius")
panels[0].legend()
plt.show()

# %% [markdown]
# The constraint has no effect until $R$ exceeds the largest $c_i$. Beyond that, the gain depends on the curvature of $h$. The uniform
# cost is nearly linear, so spreading a perturbation changes little. The Gaussian cost is quadratic, so $R_{\text{box}}$ grows like $R^2$.
#
# ## The gain on trained models
#
# These models are trained with and without the [similarity regularizer](../smoothing/similarity), whose weight is $\beta$. Their
# runs store votes and no pixels, so `evidence.certificate(box=True)` takes the worst case over images, $c_i = 1$. An image's own
# pixels can only increase these figures. [Early stopping](early_stopping) ends one component's sampling once the other dominates it,
# so the components appear separately only for the fixed budget of 10,000 samples. Each gain in average certified radius (ACR) has
# a paired 95% interval over images, which omits the Monte Carlo error that the images share.

# %% tags=["hide-input"]
settings = get_profile(profile)
rows = build_full_budget_rows(settings, NoiseLevels(), betas=[0, 3])
rows += build_full_budget_rows(
    settings.replace(n=10_000), NoiseLevels(), betas=[3], early_stop=False
)
names = ["β = 0, early stopping", "β = 3, early stopping", "β = 3, fixed budget"]


def compare_radii(unconstrained, constrained, true_labels):
    """Check the ℓ1 radii of two certificates, and return a row of the table."""
    radii, box_radii = (
        CertificationMetrics.from_certificate(certificate, true_labels).radii["l1"]
        for certificate in (unconstrained, constrained)
    )
    assert (box_radii >= radii).all()
    assert np.array_equal(box_radii > radii, radii > 1)
    return {
        "ℓ1 ACR": f"{radii.mean():.3f}",
        "in the box": f"{box_radii.mean():.3f}",
        "gain": f"{estimate_mean(box_radii - radii):.3f}",
        "images that gain": f"{np.mean(box_radii > radii):.1%}",
    }


table = {}
for name, result in zip(names, TableRuns(rows).compute_results(), strict=True):
    print(f"{name}. {result.caption}")
    unconstrained = result.certificate
    constrained = result.evidence.certificate(box=True)
    true_labels = result.true_labels
    table[name, "hybrid"] = compare_radii(unconstrained, constrained, true_labels)
    if name == names[-1]:
        for kind in ("gaussian", "uniform"):
            table[name, f"{kind.capitalize()} alone"] = compare_radii(
                unconstrained.alone(kind), constrained.alone(kind), true_labels
            )
pd.DataFrame(table).T

# %% [markdown]
# Only the images whose radius already exceeds 1 gain. At the default settings, the hybrid's gain comes from the Gaussian-smoothed
# classifier. The box-constrained ACR assumes a weaker adversary than the paper's $\ell_1$ ACR, so it is not comparable with the
# published figures.
#
# ```{admonition} Exercise
# A Gaussian certificate has the $\ell_2$ radius $R$, and every $c_i$ is 1. Find $R_{\text{box}}$ in closed form. When is it
# exactly $R^2$?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# A full displacement costs 1, so a total cost of $R^2$ covers $k = \lfloor R^2 \rfloor$ of them, and $\sqrt{R^2 - k}$ of one more.
# So $R_{\text{box}} = k + \sqrt{R^2 - k}$, if $k < d$. This is at least $R^2$, with equality when $R^2$ is an integer.
# ```

# %% tags=["hide-cell"]
radii = np.linspace(0.05, 3.95, 40)
saturated_counts = np.floor(radii**2)
expected_radii = saturated_counts + np.sqrt(radii**2 - saturated_counts)
box_radii = Gaussian(1).box_l1_radius(norm.cdf(radii), np.ones(3072))
assert np.allclose(box_radii, expected_radii, rtol=1e-4)
assert np.isclose(Gaussian(1).box_l1_radius(norm.cdf(2), np.ones(3072)), 4)
