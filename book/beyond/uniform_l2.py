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
# # The exact ℓ2 radius of uniform noise
#
# The smoothing paper converts the $\ell_1$ radius of {prf:ref}`thm-uniform` to an $\ell_2$ radius by dividing it by $\sqrt d$. That is
# sound, but it combines two worst cases that cannot both occur. The $\ell_1$ radius is tight for a perturbation along one axis, and
# the inequality $\|\delta\|_1 \le \sqrt d\,\|\delta\|_2$ is tight for one along the diagonal. This page derives the exact $\ell_2$
# radius from the overlap of the two noise cubes. It is larger, but only by a constant factor: the dependence on $d$ belongs to the
# noise, and not to the proof.
#
# ```{prf:proposition} Exact ℓ2 radius
# :label: prop-uniform-l2
# Let the noise be uniform on $[-\lambda, \lambda]^d$. Suppose that at $x$ class $A$ has probability at least $p_A$, and every other
# class at most $p_B < p_A$. Put $t = 1 - (p_A - p_B)/2$. Then the smoothed classifier predicts $A$ at $x + \delta$ whenever
#
# $$\|\delta\|_2 < R = 2\lambda\sqrt d\,\big(1 - t^{1/d}\big).$$
#
# With $p_B = 1 - p_A$, no larger radius holds for all base classifiers.
# ```
#
# The proof shows that, for a given $\ell_2$ norm, the overlap is least when all the coordinates change equally.
#
# ```{prf:proof}
# **The overlap.** Put $a_i = |\delta_i|/2\lambda$. The cubes around $x$ and $x + \delta$ overlap in a fraction
# $V = \prod_i \max(1 - a_i, 0)$ of their volume. The total variation distance is $1 - V$, and no class probability changes by more.
# So $A$ remains the most probable class if $p_A - p_B > 2(1 - V)$, that is, if $V > t$.
#
# **The radius.** Suppose that $V \le t$. We show that $\|\delta\|_2 \ge R$. Scale $\delta$ down until $V = t$, which can only reduce
# its norm, and write $u_i = -\log(1 - a_i)$. The $u_i$ are nonnegative and sum to $-\log t$. Since $t \ge \tfrac12$, each lies in
# $[0, \log 2]$. On that interval $(1 - e^{-u})^2$ is convex, because its second derivative is $2e^{-u}(2e^{-u} - 1) \ge 0$. By
# Jensen's inequality, with $\bar u = -(\log t)/d$ the mean of the $u_i$,
#
# $$\begin{aligned}
# \|\delta\|_2^2 &= 4\lambda^2 \sum_i \big(1 - e^{-u_i}\big)^2 \\
#   &\ge 4\lambda^2 d\,\big(1 - e^{-\bar u}\big)^2 \\
#   &= 4\lambda^2 d\,\big(1 - t^{1/d}\big)^2 = R^2 .
# \end{aligned}$$
#
# **Tightness.** Let $p_B = 1 - p_A$, and let $\delta$ have the norm $R$ along the diagonal, so that $V = t$. The part of the cube around
# $x$ that lies outside the overlap has mass $1 - t = p_A - \tfrac12$. Let the base classifier predict $A$ there, and on a subset of
# the overlap with mass $\tfrac12$. Let it predict $B$ elsewhere. Then $A$ has probability $p_A$ at $x$, and only $\tfrac12$ at
# $x + \delta$, where the two classes tie.
# ```
#
# The option is `certify(images, exact_l2=True)`, or `evidence.certificate(exact_l2=True)` on stored votes. It uses the same
# confidence bounds as the paper's radius, so it needs no more samples and no more of $\alpha$.

# %% tags=["parameters"]
profile = "laptop"  # of the trained models in the last section; or quick
sigma = 0.5  # of the uniform noise on the synthetic classifier
p = 0.95  # that classifier's probability of the top class
dim = 20  # the dimension of its input
draws = 200_000  # noise samples in each Monte Carlo estimate
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from paperbook import pages
from paperbook.table_runs import TableRuns
from paperbook.tables import build_full_budget_rows
from paperlib import PaperlibError, Uniform
from paperlib.jobs.defaults import NoiseLevels
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.training.config import get_profile
from paperlib.utils.stats import estimate_mean
from paperlib.utils.validation import check_int

pages.begin(globals())
if not 0.5 < p <= 1:
    raise PaperlibError(f"p must lie in (0.5, 1], got {p}. Try 0.9")
dim = check_int("dim", dim)
draws = check_int("draws", draws)
noise = Uniform(sigma)
half_width = noise.half_width
rng = np.random.default_rng(seed)

# %% [markdown]
# For example, take $\lambda = 2$, $p_A = 0.9$, $p_B = 0.1$ and CIFAR-10's $d = 3072$.

# %%
example_noise = Uniform(2 / np.sqrt(3))
paper_radius = example_noise.l2_radius(0.9, 3072)
exact_radius = example_noise.exact_l2_radius(0.9, 3072)
print(f"the paper's {paper_radius:.6f}, exact {exact_radius:.6f}")
assert np.allclose(
    [paper_radius, exact_radius], [0.028868, 0.036863], rtol=0, atol=1e-6
)

# %% [markdown]
# ## The worst-case classifier ties at the radius
#
# Build a base classifier like the proof's, at $x = 0$. It predicts $B$ outside the cube, and in one corner that has mass $1 - p$.
# Elsewhere it predicts $A$. Along the diagonal towards that corner, a Monte Carlo estimate of the probability of $A$ must fall to
# $\tfrac12$ at the exact radius.

# %%
paper_radius = noise.l2_radius(p, dim)
exact_radius = noise.exact_l2_radius(p, dim)
corner_start = half_width * (1 - 2 * (1 - p) ** (1 / dim))


def count_votes_for_a(distance):
    z = noise.sample((draws, dim), rng) + distance / np.sqrt(dim)
    return np.sum((z <= half_width).all(1) & ~(z > corner_start).all(1))


origin_count = count_votes_for_a(0)
paper_count = count_votes_for_a(paper_radius)
exact_count = count_votes_for_a(exact_radius)
print(f"The estimated probability of A is {origin_count / draws:.3f} at x,")
print(f"{paper_count / draws:.3f} at the paper's radius, {paper_radius:.4f},")
print(f"{exact_count / draws:.3f} at the exact radius, {exact_radius:.4f}.")
assert pages.is_count_consistent([origin_count, exact_count], draws, [p, 0.5])

# %% [markdown]
# So no larger radius holds. To check that this one does, try random directions that range from nearly diagonal to nearly one axis.
# At the distance $R$, none may have an overlap below $t = \tfrac32 - p$.

# %%
DIRECTION_COUNT = 10_000
min_overlap = 1.5 - p
magnitudes = np.abs(rng.standard_normal((DIRECTION_COUNT, dim)))
directions = magnitudes ** rng.uniform(0, 4, (DIRECTION_COUNT, 1))
directions /= np.linalg.norm(directions, axis=1, keepdims=True)


def compute_overlaps(perturbations):
    return np.clip(1 - np.abs(perturbations) / (2 * half_width), 0, 1).prod(-1)


stated_radius = 2 * half_width * np.sqrt(dim) * (1 - min_overlap ** (1 / dim))
assert np.isclose(exact_radius, stated_radius)
assert compute_overlaps(exact_radius * directions).min() >= min_overlap - 1e-12
pages.verdict(
    "checked numerically",
    "Under uniform noise of half-width λ in d dimensions, a class of probability "
    "p has the exact certified ℓ2 radius 2λ√d (1 − (3/2 − p)^(1/d)).",
    source="book",
    ours=f"At d = {dim} and p = {p}, it is {exact_radius:.4f}, and the ℓ1 radius "
    f"over √d is {paper_radius:.4f}. A worst-case classifier's estimated class "
    f"probability there is {exact_count / draws:.3f}, and none of "
    f"{DIRECTION_COUNT:,} random directions is worse than the diagonal.",
    note="The check allows four standard errors. The page proves the claim.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: in two dimensions the certified perturbations form a diamond with bulging sides. The paper's disc touches the straight l1 diamond inside it, and the larger exact disc touches the bulges. Right: the ratio of the two radii grows with the probability and the dimension, to about 1.39."}}
figure, (region_axes, ratio_axes) = plt.subplots(1, 2)
ticks = np.linspace(-1.05, 1.05, 301) * noise.l1_radius(p)
overlaps = compute_overlaps(np.stack(np.meshgrid(ticks, ticks), -1))
region_axes.contourf(
    ticks, ticks, overlaps, [min_overlap, 2], colors="C2", alpha=0.2
)
corners = noise.l1_radius(p) * np.array([[1, 0, -1, 0, 1], [0, 1, 0, -1, 0]])
region_axes.plot(*corners, ":", color="gray", label=r"$\ell_1$ ball")
angles = np.linspace(0, 2 * np.pi, 200)
circle = np.stack([np.cos(angles), np.sin(angles)])
region_axes.plot(*noise.exact_l2_radius(p, 2) * circle, lw=1.1, label="exact")
region_axes.plot(*noise.l2_radius(p, 2) * circle, "--", lw=1.1, label="the paper's")
region_axes.set(xlabel=r"$\delta_1$ (certified: shaded)", ylabel=r"$\delta_2$")
region_axes.set(aspect="equal")
figure.legend(loc="outside upper left", ncols=3)

probabilities = np.linspace(0.501, 1, 200)


def compute_radius_ratios(dim):
    exact_radii = noise.exact_l2_radius(probabilities, dim)
    return exact_radii / noise.l2_radius(probabilities, dim)


for d, line_style in [(3072, "-"), (5, "--"), (2, "-.")]:
    ratios = compute_radius_ratios(d)
    ratio_axes.plot(probabilities, ratios, line_style, c="black", label=f"d = {d}")
ratio_axes.set(xlabel="probability of the top class")
ratio_axes.set(ylabel="exact radius / the paper's")
ratio_axes.legend()
plt.show()

# %% [markdown]
# ## The gain on trained models
#
# These models are trained with and without the [similarity regularizer](../smoothing/similarity), whose weight is $\beta$.
# [Early stopping](early_stopping) ends one component's sampling once the other dominates it, so the uniform-smoothed classifier
# appears separately only for the fixed budget of 10,000 samples. Each gain in average certified radius (ACR) has a paired 95%
# interval over images, which omits the Monte Carlo error that the images share.

# %% tags=["hide-input"]
settings = get_profile(profile)
rows = build_full_budget_rows(settings, NoiseLevels(), betas=[0, 3])
rows += build_full_budget_rows(
    settings.replace(n=10_000), NoiseLevels(), betas=[3], early_stop=False
)
names = ["β = 0, early stopping", "β = 3, early stopping", "β = 3, fixed budget"]


def compare_radii(converted, exact, true_labels, expect_gain=False):
    """Check the ℓ2 radii of two certificates, and return a row of the table."""
    radii, exact_radii = (
        CertificationMetrics.from_certificate(certificate, true_labels).radii["l2"]
        for certificate in (converted, exact)
    )
    assert ((radii <= exact_radii) & (exact_radii <= 2 * np.log(2) * radii)).all()
    if expect_gain:
        assert exact_radii.mean() > radii.mean()
    return {
        "ℓ2 ACR": f"{radii.mean():.4f}",
        "exact": f"{exact_radii.mean():.4f}",
        "gain": f"{estimate_mean(exact_radii - radii):z.4f}",
        "images that gain": f"{np.mean(exact_radii > radii):.1%}",
    }


table = {}
for name, result in zip(names, TableRuns(rows).compute_results(), strict=True):
    print(f"{name}. {result.caption}")
    converted = result.certificate
    exact = result.evidence.certificate(exact_l2=True)
    table[name, "hybrid"] = compare_radii(converted, exact, result.true_labels)
    if name == names[-1]:
        table[name, "Uniform alone"] = compare_radii(
            converted.alone("uniform"),
            exact.alone("uniform"),
            result.true_labels,
            expect_gain=True,
        )
pd.DataFrame(table).T

# %% [markdown]
# The uniform-smoothed classifier gains. At the default settings [the hybrid](../smoothing/hybrid) gains almost nothing, because its
# Gaussian-smoothed classifier has a far larger $\ell_2$ radius. The uniform radius is exact, so no other proof from $p_A$ alone can
# close that gap.
#
# ```{admonition} Exercise
# By what factor, at most, does the exact radius exceed the paper's?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# By $2\log 2 \approx 1.386$. The ratio is $d\,(1 - t^{1/d})/(1 - t)$. Its numerator increases with $d$ towards $-\log t$, and
# $-\log t/(1 - t)$ is largest at the least $t$, which is $\tfrac12$.
# ```

# %% tags=["hide-cell"]
ratios = [compute_radius_ratios(d) for d in (1, 2, 10, 3072, 10**6)]
assert 2 * np.log(2) - 1e-6 < np.max(ratios) < 2 * np.log(2)
