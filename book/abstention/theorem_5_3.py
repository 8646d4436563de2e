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
# # Theorem 5.3: the abstention rate on natural data
#
# A classifier that always abstains has no robust error. So [Theorem 5.1](theorem_5_1) bounds only one side of the
# risk–coverage trade-off, and this page bounds the other. [Algorithm 1](algorithm_1) has high coverage if the features
# satisfy [Assumption 1](assumption_1): $N$ balls of radius $\tau/2$ cover a probability mass of at least $1 - \delta$, and
# each has mass at least
#
# $$p = \frac{C_0}{m}\left(n_2 \log m + \log\frac{4N}{\beta}\right).$$
#
# Write $\mathbb B(z, \tau)$ for the closed ball of radius $\tau$ around $z$.
#
# ```{prf:theorem} 5.3, abstention rate
# :nonumber:
# :label: thm-5-3
# Draw $m$ training points $z_1, \dots, z_m$ independently from the feature distribution. Under Assumption 1 with
# $C_0 \ge 1$, with probability at least $1 - \beta/4$ over the draw,
#
# $$P\Big(\bigcup_{i=1}^m \mathbb{B}(z_i, \tau)\Big) \ge 1 - \delta .$$
#
# More precisely, for any lower bound $p$ on the balls' masses, this fails with probability at most $N(1 - p)^m$.
# ```
#
# Our text of {cite:t}`balcan2021` has no proof. The one below, the value of $C_0$ and the last sentence are the book's own.
#
# ```{prf:proof}
# The idea: each ball of the cover contains a training point, and that point's own ball contains the whole of it.
#
# *No ball is empty.* The balls depend on the distribution, and not on the sample. So by independence, all $m$ points miss a
# given ball with probability at most $(1 - p)^m$. By the union bound, some ball is empty with probability at most
#
# $$N(1 - p)^m \le N e^{-pm} \le \frac{\beta}{4}.$$
#
# The first inequality is $1 - p \le e^{-p}$. The second needs only $pm \ge \log(4N/\beta)$.
#
# *Then the training points cover the data.* Two points in a ball of radius $\tau/2$ are at most $\tau$ apart, by the triangle
# inequality. So a ball that contains $z_i$ lies inside $\mathbb{B}(z_i, \tau)$. If none is empty, the union of the
# $\mathbb{B}(z_i, \tau)$ contains the whole cover, whose mass is at least $1 - \delta$.
# ```
#
# The proof never uses the term $n_2 \log m$. Such a term arises in a **uniform convergence** bound, which holds for *all*
# balls at once, and here $N$ fixed balls are enough. So a sample of $m \ge \log(4N/\beta)/p$ points suffices in any
# dimension. For the paper's example $p = \beta/N$, that is $m \ge \frac{N}{\beta}\log\frac{4N}{\beta}$, in place of
# $\Omega\big(\frac{n_2 N}{\beta}\log\frac{n_2 N}{\beta}\big)$.

# %% tags=["parameters"]
balls = 10  # N
m = 60
beta = 0.1
draws = 20_000  # training sets
seed = 0

# %%
from math import comb

import matplotlib.pyplot as plt
import numpy as np

from paperbook import pages
from paperlib.abstention.neighbors import AbstainingNeighbors

pages.begin(globals())
assert balls >= 2, f"set balls to at least 2, got {balls=}"
assert 0 < beta < 1, f"set beta in (0, 1), got {beta=}"
rng = np.random.default_rng(seed)

# %% [markdown]
# ## Distant atoms make the bound tight
#
# An **atom** is a point of positive probability. Let the distribution be $N$ equally likely atoms, more than $\tau$ apart.
# Then $\delta = 0$ and $p = 1/N$, and the classifier abstains exactly on the atoms that the sample missed. This is the
# **coupon collector's problem**. By inclusion–exclusion, the sample misses some atom with probability
#
# $$\sum_{j=1}^{N} (-1)^{j+1}\binom{N}{j}\Big(1 - \frac{j}{N}\Big)^m .$$
#
# The first term is the theorem's bound. A Monte Carlo estimate must agree with the sum.


# %%
def compute_miss_probability(atom_count, sample_size):
    """Return the sum above, in integer arithmetic to avoid cancellation error."""
    terms = (
        (-1) ** (j + 1) * comb(atom_count, j) * (atom_count - j) ** sample_size
        for j in range(1, atom_count + 1)
    )
    return sum(terms) / atom_count**sample_size


def sample_atom_counts(sample_size):
    """Return the point count of each atom, of shape [draws, balls]."""
    return rng.multinomial(sample_size, np.full(balls, 1 / balls), draws)


counts = sample_atom_counts(m)
has_miss = (counts == 0).any(1)
expected = compute_miss_probability(balls, m)
bound = balls * (1 - 1 / balls) ** m
print(f"simulated {has_miss.mean():.4f}, exact {expected:.6f}, bound {bound:.6f}")

assert pages.is_count_consistent(has_miss.sum(), draws, expected)
assert expected <= bound * (1 + 1e-9)
# Control: without the factor N, the bound fails.
assert compute_miss_probability(10, 60) > (1 - 1 / 10) ** 60

# Algorithm 1 abstains exactly on the missed atoms.
atoms = 2.0 * np.arange(balls)[:, None]
for row in [*counts[has_miss][:20], *counts[~has_miss][:20]]:
    model = AbstainingNeighbors(tau=1).fit(atoms.repeat(row, 0), np.zeros(m, int))
    assert np.array_equal(model.predict(atoms) == model.abstain_label_, row == 0)

sufficient_size = int(np.ceil(balls * np.log(4 * balls / beta)))
failure_probability = compute_miss_probability(balls, sufficient_size)
print(f"m = {sufficient_size} fails with probability {failure_probability:.4f}")
print(f"β/4 = {beta / 4:.4f}")
assert failure_probability <= beta / 4
pages.verdict(
    "checked numerically",
    "Under the covering condition of Assumption 1, the balls of radius τ around "
    "the training points cover 1 − δ of the data, except with probability β/4.",
    source="abstention",
    location="§5.3, Theorem 5.3",
    published=f"a failure probability of at most {beta / 4:.4f} at β = {beta:g}",
    ours=f"{failure_probability:.4f}, for {balls} equally likely atoms and "
    f"m = {sufficient_size}",
    note="This m omits the paper's term n2·log m, which the page proves "
    "unnecessary. A larger m fails less often.",
)

# %% [markdown]
# ## Why the radius is τ/2
#
# Put the data on a sphere in $\mathbb{R}^{200}$, with $m = 2000$ and $\tau = 1$, so that one ball covers everything. At
# radius 0.49 the assumption holds, and the classifier must never abstain. An assumption with balls of radius $\tau$ would
# predict the same at radius 0.99. But random points on that sphere are about $0.99\sqrt2$ apart, and the classifier abstains
# on every test point.

# %%
unit_vectors = rng.standard_normal((2500, 200))
unit_vectors /= np.linalg.norm(unit_vectors, axis=1, keepdims=True)
train_points = unit_vectors[:2000]
test_points = unit_vectors[2000:]
labels = np.zeros(2000, int)


def measure_abstention_rate(radius):
    model = AbstainingNeighbors(tau=1).fit(radius * train_points, labels)
    return np.mean(model.predict(radius * test_points) == model.abstain_label_)


inner_rate = measure_abstention_rate(0.49)
outer_rate = measure_abstention_rate(0.99)
print(
    f"abstention: {inner_rate:.0%} at radius 0.49, {outer_rate:.0%} at radius 0.99"
)
assert inner_rate == 0
assert outer_rate == 1

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: the probability of missing an atom falls exponentially with the sample size; simulated dots lie on the exact curve, which meets the bound. Right: abstention on a sphere is zero up to a radius well past one half of tau, then jumps to one before the radius reaches tau."}}
figure, (left, right) = plt.subplots(1, 2)
sizes = np.unique(
    np.linspace(balls, 1.5 * sufficient_size, 60).astype(int)
).tolist()
probabilities = [compute_miss_probability(balls, size) for size in sizes]
left.semilogy(sizes, probabilities, label="exact")
left.plot(sizes, balls * (1 - 1 / balls) ** np.array(sizes), "--", label="bound")
# A rate of 0 cannot be plotted on a log axis.
miss_rates = [
    (sample_atom_counts(size) == 0).any(1).mean() or np.nan for size in sizes[::8]
]
left.plot(sizes[::8], miss_rates, "ko", markersize=4, label="simulated")
left.axhline(beta / 4, color="grey", linestyle=":", label=r"$\beta/4$")
left.set(xlabel="training points, $m$", ylabel="probability of missing an atom")
left.set_title(f"{balls} distant atoms")
left.legend(loc="upper right")

distances, _ = AbstainingNeighbors().fit(train_points, labels).nearest(test_points)
radii = np.linspace(0, 1.1, 400)
right.plot(radii, (radii * distances[:, None] >= 1).mean(0))
right.plot([0.49, 0.99], [inner_rate, outer_rate], "ko", markersize=4)
right.axvspan(0, 0.5, color="C2", alpha=0.2)
right.text(0.25, 0.5, "the theorem\napplies", ha="center", va="center")
right.set(xlabel=r"radius / $\tau$", ylabel="abstention rate", xlim=(0, 1.1))
right.set_title("a sphere in 200 dimensions")
plt.show()

# %% [markdown]
# ## From the cover to the abstention rate
#
# The paper concludes that the classifier abstains on at most $\delta$ of natural data. That follows for the rule as §5
# describes it, which deletes nothing and predicts at distances of "at most" $\tau$. To apply it to the pseudocode of
# Algorithm 1, check two conditions.
#
# - **No deletion.** It needs $\sigma = 0$, since [outlier removal](outlier_removal) can empty a ball.
# - **No mass at distance exactly $\tau$.** The theorem's balls are closed, but the pseudocode abstains at distance $\tau$.
#   Within a ball of radius $\tau/2$, only the point opposite $z_i$ can be that far from it. So the conclusion holds if the
#   distribution has no atoms, or if the assumption holds with open balls.
#
# Here is a case of each, with $m = 100$, $\beta = 0.1$, $\delta = 0.001$ and $\tau = 1$. One closed ball contains all the
# data, so the assumption holds. For the first, put two classes at 0 and $\tfrac12$, and take $\sigma = 1$: every point is
# deleted. For the second, put mass 0.998 at 0 and 0.002 at $\tau$. Most samples miss the second atom, and the pseudocode then
# abstains on it, at the rate $0.002 > \delta$. The rule with "at most" predicts there.

# %%
min_mass = (np.log(100) + np.log(4 / 0.1)) / 100
miss_probability = 0.998**100
print(f"the ball needs mass {min_mass:.3f}, and has mass 1")
print(f"{miss_probability:.0%} of samples miss the atom at τ")
assert min_mass < 1
assert miss_probability > 0.1 / 4

pair_labels = np.arange(100) % 2
pair_points = 0.5 * pair_labels[:, None]
model = AbstainingNeighbors(tau=1).fit(pair_points, pair_labels)
assert np.array_equal(model.predict(pair_points), pair_labels)
model = AbstainingNeighbors(tau=1, sigma=1).fit(pair_points, pair_labels)
assert (model.predict(pair_points) == model.abstain_label_).all()

model = AbstainingNeighbors(tau=1).fit(np.zeros((100, 1)), np.zeros(100, int))
assert model.predict([[1.0]]).item() == model.abstain_label_
# The next float above τ turns the test "< τ" into "≤ τ".
assert model.set_params(tau=np.nextafter(1, 2)).predict([[1.0]]).item() == 0
pages.verdict(
    "clarification",
    "Under Assumption 1, the classifier abstains on at most δ of natural data, "
    "with high probability.",
    source="abstention",
    location="§5.3, after Theorem 5.3",
    ours="It holds for the rule that §5 describes, with σ = 0 and distances up to "
    "τ. Algorithm 1's pseudocode can exceed δ if σ > 0, or if an atom lies at "
    "distance exactly τ. The page checks a case of each.",
    note="The second case cannot arise with continuous features.",
)

# %% [markdown]
# The theorem says that the classifier predicts, and not that it is correct. For correctness and robustness, the same $\tau$
# must also be small beside the distance to other classes. [Theorem 6.1](theorem_6_1) balances the two requirements.
#
# ## What to try
#
# - Set `m = 20`. The bound exceeds 1. What is the exact probability of missing an atom?
#
# ```{admonition} Exercise
# Sixty points cover ten equally likely atoms, except with probability below $\beta/4 = 0.025$. Do 600 points do as well for
# a hundred atoms?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# No. Each atom still gets six points on average, and is missed with probability about $e^{-6}$. But there are ten times as
# many atoms, so about one sample in five misses some. Each atom needs $\log 10$ more points to compensate, so
# $m = N\log(4N/\beta) \approx 830$. This is the coupon collector's $N\log N$.
# ```

# %% tags=["hide-cell"]
assert compute_miss_probability(10, 60) < 0.025
assert 0.18 < compute_miss_probability(100, 600) < 0.22
assert (
    compute_miss_probability(100, 830) < 0.025 < compute_miss_probability(100, 800)
)
