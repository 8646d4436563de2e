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
# # Assumption 1: data that a few balls can cover
#
# [Algorithm 1](algorithm_1) abstains wherever it has no training point nearby. For high coverage, the features must
# concentrate on a region that the training set can fill. {cite:t}`balcan2021` state this as a covering condition, under
# which [Theorem 5.3](theorem_5_3) bounds the abstention rate by $\delta$. This page shows which distributions satisfy it,
# and at what sample size.
#
# ```{prf:assumption} 1, a cover by balls of sufficient mass
# :nonumber:
# :label: assumption-1
# Let $\delta, \beta \in (0, 1)$. There are $N$ balls of radius $\tau/2$ in feature space whose union has probability mass
# at least $1 - \delta$, and each of which has mass at least
#
# $$p_{\min} = \frac{C_0}{m}\left(n_2 \log m + \log\frac{4N}{\beta}\right).$$
#
# Here $m$ is the number of training points, $n_2$ the feature dimension, and $C_0$ an absolute constant.
# ```
#
# The balls may overlap, and the algorithm does not need to find them. In our extracted text, the covered distribution is
# that of one class, while the balls' masses are under the distribution of all features. We read this as a cover of every
# class, with $N$ counting all the balls, which is what Theorem 5.3 needs. Labels then play no part.
#
# The paper does not specify $C_0$. We use $C_0 = 1$, which is enough for Theorem 5.3. Our proof of that theorem also works
# without the term $n_2 \log m$. We call that weaker assumption the **dimension-free form**.
#
# ## When it holds, and when it fails
#
# The assumption is in effect a condition on the sample size. Both propositions are the book's own.
#
# ```{prf:proposition} Balls of small mass can be dropped
# :label: prop-light-balls
# Suppose that $M$ balls of radius $\tau/2$ cover a mass of at least $1 - \delta_0$, with $\delta_0 < \delta$.
# Then those of mass at least $(\delta - \delta_0)/M$ cover at least $1 - \delta$. Hence every distribution satisfies
# Assumption 1, for any $\tau > 0$, once $m$ is large enough.
# ```
#
# ```{prf:proof}
# At most $M$ balls are dropped, each of mass below $(\delta - \delta_0)/M$. By the union bound, the cover loses at most
# $\delta - \delta_0$. For any distribution, some bounded set has mass $1 - \delta/2$, and finitely many balls cover it.
# Their number does not depend on $m$, while $p_{\min} \to 0$ as $m$ grows.
# ```
#
# What matters is thus the **covering number**, the least such $M$. It depends on the data's intrinsic dimension, and not
# on $n_2$. A curve of length $L$ needs at most $\lceil L/\tau \rceil$ balls. A distribution that spreads in every direction
# needs exponentially many.
#
# ```{prf:proposition} An isotropic Gaussian needs a large radius or a huge sample
# :label: prop-gaussian-cover
# Let the features be $N(0, I/n_2)$, so that their norm is about 1. No ball of radius $\tau/2$ has more mass than the
# central one, which has $q = P(\chi^2_{n_2} \le n_2 u)$ with $u = \tau^2/4$.
#
# 1. If $q \ge \max(1 - \delta,\, p_{\min})$, the assumption holds with $N = 1$. For $\tau > 2$, $q \to 1$ as $n_2$ grows.
# 2. If $\tau < 2$, then $q \le (u\,e^{1 - u})^{n_2/2}$. Even the dimension-free form needs $m > 1/q$, which is exponential
#    in $n_2$.
# ```
#
# ```{prf:proof}
# Rotate so that the ball's centre lies on the first axis, and condition on the other coordinates. The ball's section is an
# interval, whose length does not depend on the centre. A normal variable gives an interval the most mass when it is
# centred at 0. So the central ball has the largest mass.
#
# Part 1 is then the definition, and the law of large numbers for $\chi^2_{n_2}/n_2$. In part 2, $u < 1$. For $s > 0$, a
# Chernoff bound gives
#
# $$\begin{aligned}
# q &\le e^{s n_2 u/2}\,E\,e^{-s\chi^2_{n_2}/2} \\
# &= e^{s n_2 u/2}\,(1 + s)^{-n_2/2} .
# \end{aligned}$$
#
# The minimiser $s = 1/u - 1$ gives the stated bound, whose base $u\,e^{1 - u}$ is below 1. Finally, each ball needs a mass
# of $\log(4N/\beta)/m > 1/m$, so $q > 1/m$.
# ```

# %% tags=["parameters"]
tau = 0.25  # for the curve, a semicircle of radius 1
delta = 0.05
beta = 0.1
n2 = 128
m = 1000  # training points from the Gaussian
draws = 4000  # Monte Carlo samples
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from paperbook import pages
from paperlib.abstention.neighbors import AbstainingNeighbors
from paperlib.abstention.subspaces import random_subspaces

pages.begin(globals())
assert 0 < tau < 4, f"set tau in (0, 4) for the semicircle, got {tau=}"
assert n2 >= 2, f"set n2 to at least 2 for the semicircle, got {n2=}"
assert 0 < delta < 1, f"set delta in (0, 1), got {delta=}"
assert 0 < beta < 1, f"set beta in (0, 1), got {beta=}"
rng = np.random.default_rng(seed)

# %% [markdown]
# ## A curve
#
# The data lie on a semicircle in a random plane of $\mathbb{R}^{n_2}$, with a density that decays towards one end. A ball
# centred on the circle covers the angles within $2\arcsin(\tau/4)$ of its centre, so we know each ball's mass exactly. We
# cover the whole curve ($\delta_0 = 0$), drop the balls of mass below $\delta/M$, and count sampled points in the rest.

# %%
angle_distribution = stats.beta(2, 5, scale=np.pi)
plane_basis = random_subspaces(1, n2, 2, rng)[0]


def embed_angles(angles):
    return np.column_stack([np.cos(angles), np.sin(angles)]) @ plane_basis.T


def cover_semicircle(threshold):
    """Return the center angles and masses of balls of radius threshold / 2."""
    step = 4 * np.arcsin(threshold / 4)
    edges = step * np.arange(np.ceil(np.pi / step) + 1)
    return edges[:-1] + step / 2, np.diff(angle_distribution.cdf(edges))


center_angles, masses = cover_semicircle(tau)
is_kept = masses >= delta / len(masses)
points = embed_angles(angle_distribution.rvs(draws, random_state=rng))
centers = embed_angles(center_angles)
is_in_ball = cdist(points, centers) <= tau / 2
is_covered = is_in_ball[:, is_kept].any(1)
covered_mass = min(1, masses[is_kept].sum())
print(f"{is_kept.sum()} of {len(masses)} balls are kept")
print(f"covered mass {covered_mass:.4f}, simulated {is_covered.mean():.4f}")

assert pages.is_count_consistent(is_in_ball.sum(0), draws, masses)
assert pages.is_count_consistent(is_covered.sum(), draws, covered_mass)
assert covered_mass >= 1 - delta

# Control: with the cutoff δ in place of δ/M, the covered mass is below 1 − δ.
_, control_masses = cover_semicircle(0.25)
assert control_masses[control_masses >= 0.05].sum() < 1 - 0.05

# %% [markdown]
# At which sample size do these balls reach the mass $p_{\min}$? Only the paper's form depends on the ambient dimension.


# %%
def find_min_sample_size(mass, ball_count, dimension):
    """Return the m from which p_min <= mass, by fixed-point iteration."""
    previous_size = 0
    size = 3
    while size > previous_size:
        previous_size = size
        numerator = dimension * np.log(size) + np.log(4 * ball_count / beta)
        size = int(np.ceil(numerator / mass))
    return size


paper_size = find_min_sample_size(masses[is_kept].min(), is_kept.sum(), n2)
free_size = find_min_sample_size(masses[is_kept].min(), is_kept.sum(), 0)
print(f"the paper's form: m ≥ {paper_size:,}")
print(f"dimension-free form: m ≥ {free_size:,}")
pages.verdict(
    "checked numerically",
    "Features on a curve satisfy the abstention paper's covering condition, "
    "Assumption 1, once the training set is large enough.",
    source="book",
    ours=f"At τ = {tau:g}, {is_kept.sum()} balls cover {covered_mass:.1%} of a "
    f"semicircle in {n2} dimensions, and a simulation agrees. They need "
    f"m ≥ {paper_size:,}, or {free_size:,} without the term n2·log m.",
    note="The sample sizes use C₀ = 1, our choice for an unspecified constant.",
)

# %% [markdown]
# The difference matters at the scale of the paper's experiments. With $n_2 = 512$ and $m = 50{,}000$, the term
# $n_2 \log m / m$ alone is 0.11. So with our choice $C_0 = 1$, ten equally likely classes that each fill their own ball
# fall just short of the paper's form. They satisfy the dimension-free form easily, so Theorem 5.3's conclusion still holds
# for them.

# %%
free_mass = np.log(4 * 10 / 0.1) / 50_000
paper_mass = free_mass + 512 * np.log(50_000) / 50_000
print(f"p_min at β = 0.1: {paper_mass:.4f}, or {free_mass:.5f} dimension-free")
assert free_mass < 1 / 10 < paper_mass

# %% [markdown]
# ## An isotropic Gaussian
#
# First we check the proposition's formulas. We count sampled points in a central ball and in a shifted one, at $\tau = 2$.
# The shifted ball's mass is a non-central $\chi^2$ probability, and must be the smaller.


# %%
def compute_central_mass(threshold, dimension):
    """Return q, the mass of the central ball of radius threshold / 2."""
    return stats.chi2.cdf(dimension * threshold**2 / 4, dimension)


samples = rng.normal(0, n2**-0.5, (draws, n2))
counts = (cdist(samples, [np.zeros(n2), 0.3 * np.eye(n2)[0]]) <= 1).sum(0)
central_mass = compute_central_mass(2, n2)
shifted_mass = stats.ncx2.cdf(n2, n2, n2 * 0.3**2)
print(f"central ball {central_mass:.3f}, simulated {counts[0] / draws:.3f}")
print(f"shifted ball {shifted_mass:.3f}, simulated {counts[1] / draws:.3f}")

assert pages.is_count_consistent(counts, draws, [central_mass, shifted_mass])
assert shifted_mass < central_mass
u = np.linspace(0.5, 1.99, 150) ** 2 / 4
chernoff_bounds = (u * np.exp(1 - u)) ** (n2 / 2)
assert (compute_central_mass(2 * np.sqrt(u), n2) <= chernoff_bounds).all()

# %% [markdown]
# The assumption is sufficient for high coverage, but not necessary. In high dimension, two independent samples are nearly
# orthogonal, so they lie about $\sqrt2$ apart. Between $\tau = \sqrt2$ and $\tau = 2$ the classifier rarely abstains, though
# no ball has enough mass. Here is $\tau = 1.5$, with $n_2 = 128$ and $m = 1000$.


# %%
def sample_nearest_distances(dimension, train_count):
    """Return the nearest-neighbor distances of 500 Gaussian test points."""
    features = rng.normal(0, dimension**-0.5, (train_count + 500, dimension))
    labels = np.zeros(train_count, int)
    model = AbstainingNeighbors().fit(features[:train_count], labels)
    distances, _ = model.nearest(features[train_count:])
    return distances


q = compute_central_mass(1.5, 128)
coverage = np.mean(sample_nearest_distances(128, 1000) < 1.5)
print(f"the largest mass of a ball is {q:.1e}, yet the coverage is {coverage:.0%}")
assert q < 1 / 1000
assert coverage > 0.99
pages.verdict(
    "checked numerically",
    "The abstention paper's Assumption 1 is not necessary for a low abstention "
    "rate.",
    source="book",
    ours="For 1,000 Gaussian points in 128 dimensions at τ = 1.5, no ball has "
    f"more mass than {q:.1e}, yet the abstention rate is {1 - coverage:.1%}.",
    note="The paper claims only that the assumption is sufficient.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: points on a half circle, covered by a chain of discs; the discs at the sparse end are dashed and dropped. Right: for a Gaussian, the coverage rises to one at a threshold near 1.2, while the largest mass of a ball rises only near 2."}}
figure, (left, right) = plt.subplots(1, 2)
left.plot(*(points[:250] @ plane_basis).T, "k.", markersize=2)
for mask, style, label in [
    (is_kept, {"facecolor": ("C0", 0.25), "edgecolor": "C0"}, "kept"),
    (~is_kept, {"fill": False, "edgecolor": "C3", "linestyle": "--"}, "dropped"),
]:
    patches = [
        left.add_patch(plt.Circle(center, tau / 2, **style))
        for center in centers[mask] @ plane_basis
    ]
    plt.setp(patches[:1], label=label)
left.set(title="a curve, in its plane")
left.set_aspect("equal", adjustable="datalim")
left.legend(loc="lower center", ncols=2)

taus = np.linspace(0.8, 2.6, 300)
coverages = (sample_nearest_distances(n2, m)[:, None] < taus).mean(0)
right.plot(taus, coverages, label="coverage")
right.plot(taus, compute_central_mass(taus, n2), "--", label="largest mass, $q$")
right.set_xticks([1, np.sqrt(2), 2, 2.5], ["1", r"$\sqrt{2}$", "2", "2.5"])
right.set(xlabel=r"$\tau$", ylabel="probability", ylim=(-0.03, 1.2))
right.set_title(f"a Gaussian, $n_2 = {n2}$, $m = {m}$")
right.set_yticks([0, 0.5, 1])
right.legend(loc="upper center", ncols=2, columnspacing=1, borderaxespad=0)
plt.show()

# %% [markdown]
# ## What to try
#
# - Set `n2 = 512`. Which of the two sample sizes for the curve changes? What happens to the two curves on the right?
# - Set `tau = 0.1`. The curve needs about 2.5 times as many balls as at the default. By what factor does $m$ grow?
