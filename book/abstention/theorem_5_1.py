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
# # Theorem 5.1: abstention defeats a random subspace
#
# This is the paper's main positive result. Without abstention, some class is vulnerable along about half of all directions
# or more ([Theorem 4.1](theorem_4_1)). [Algorithm 1](algorithm_1) predicts only within $\tau$ of a training point. So the
# adversary's subspace must hit one of a few small balls, and the probability of that falls exponentially with the
# dimension. This page proves the bound with an explicit constant, checks it against the exact attack, and completes the
# paper's own proof sketch.
#
# Fix the training set, and a test point with features $x \in \mathbb{R}^{n_2}$. In the [threat model](threat_model), the
# adversary gets a uniform subspace $S$ of dimension $n_3 < n_2$, and may move $x$ anywhere in $x + S$. The robust error
# at $x$, written $\mathcal{E}^x_{\mathrm{adv}}$, is the probability that some point of $x + S$ gets a wrong label. An
# abstention is not an error, and worst-case changes to pixels are not covered.
#
# ```{prf:theorem} 5.1, robust error
# :nonumber:
# :label: thm-5-1
# Let there be $m$ training points, and let the other-class points lie at least $r > 0$ from $x$.
# For every $\tau$, Algorithm 1 with $\sigma = 0$ has
#
# $$\mathcal{E}^x_{\mathrm{adv}} \le m\left(\frac{\sqrt{e}\,\tau}{r\sqrt{1 - n_3/n_2}}\right)^{n_2 - n_3}.$$
# ```
#
# {cite:t}`balcan2021` state this with an unspecified constant $c$ in place of $\sqrt{e}$, with a second term
# $m\,c_0^{\,n_2 - n_3}$ for some $c_0 < 1$, and for $\tau = o\big(r\sqrt{1 - n_3/n_2}\big)$. The form above is the book's
# own. It needs neither the second term nor the condition on $\tau$, so it implies the paper's statement.
#
# ## Proof
#
# Write $k = n_2 - n_3$ for the codimension of $S$, and $I_t(a, b)$ for the distribution function of
# $\mathrm{Beta}(a, b)$, which is 1 for $t \ge 1$. The **hit probability** of one ball has a closed form. Its upper bound
# is the tail bound for random projections that proves the Johnson–Lindenstrauss lemma {cite:p}`dasgupta2003`.
#
# ```{prf:lemma} The hit probability of one ball
# :label: lem-passing-near
# Let $z$ lie at distance $D > 0$ from $x$, and put $t = (\tau/D)^2$. Then
#
# $$\begin{aligned}
# &P\big(\operatorname{dist}(z,\, x + S) < \tau\big) \\
# &\quad = I_t\!\left(\frac{k}{2}, \frac{n_3}{2}\right) \le \left(\frac{e\,t\,n_2}{k}\right)^{k/2}.
# \end{aligned}$$
# ```
#
# ```{prf:proof}
# The idea: rotating the subspace at random is equivalent to rotating the point at random.
#
# *The exact value.* The distance is the length of the component of $z - x$ that is orthogonal to $S$. By rotation
# invariance, we may fix $S$ as the span of the last $n_3$ axes, and give $z - x$ the direction of a standard normal
# vector. Let $X$ and $Y$ be the sums of squares of that vector's first $k$ and last $n_3$ coordinates. They are
# independent $\chi^2$ variables, so
#
# $$\begin{aligned}
# \frac{\operatorname{dist}(z,\, x + S)^2}{D^2} &= \frac{X}{X + Y} \\
# &\sim \mathrm{Beta}\!\left(\frac{k}{2}, \frac{n_3}{2}\right).
# \end{aligned}$$
#
# *The upper bound.* Put $q = k/n_2$, the mean of this distribution. If $t \ge q$ the bound exceeds 1, and if $t = 0$ both
# sides are 0, so let $0 < t < q$. The event is $Z > 0$, where $Z = tY - (1 - t)X$. We use a **Chernoff bound**, which is
# Markov's inequality applied to $e^{\lambda Z/2}$. A $\chi^2$ variable $W$ with $d$ degrees of freedom has
# $E\,e^{sW/2} = (1 - s)^{-d/2}$ for $s < 1$. So for $0 < \lambda < 1/t$, by independence,
#
# $$\begin{aligned}
# &P(Z > 0) \le E\,e^{\lambda Z/2} \\
# &\quad = \big(1 + \lambda(1 - t)\big)^{-k/2}\,(1 - \lambda t)^{-n_3/2}.
# \end{aligned}$$
#
# The minimiser is $\lambda = \frac{q - t}{t(1 - t)}$, which is in that range. Substituting it gives
#
# $$\begin{aligned}
# P(Z > 0) &\le \left(\frac{t}{q}\right)^{k/2}\left(\frac{1 - t}{1 - q}\right)^{n_3/2} \\
# &\le \left(\frac{t}{q}\right)^{k/2}\left(1 + \frac{k}{n_3}\right)^{n_3/2} \\
# &\le \left(\frac{e\,t}{q}\right)^{k/2}.
# \end{aligned}$$
#
# The second line uses $1 - t \le 1$ and $1 - q = n_3/n_2$. The third uses $1 + u \le e^u$.
# ```
#
# ```{prf:proof}
# *Of the theorem.* A wrong label at a point of $x + S$ needs an other-class point within $\tau$ of it. Let the other-class
# points lie at distances $D_i \ge r$ from $x$. By the union bound and the lemma,
#
# $$\begin{aligned}
# \mathcal{E}^x_{\mathrm{adv}} &\le \sum_i I_{(\tau/D_i)^2}\!\left(\frac{k}{2}, \frac{n_3}{2}\right) \\
# &\le m\,I_{(\tau/r)^2}\!\left(\frac{k}{2}, \frac{n_3}{2}\right),
# \end{aligned}$$
#
# since there are at most $m$ terms, and $I_t$ increases with $t$. The lemma's upper bound at $t = (\tau/r)^2$ finishes the
# proof.
# ```

# %% tags=["parameters"]
n2 = 8
n3 = 5
per_class = 20  # training points in each of two classes
tau = 0.1  # the nearest other-class point is at distance 1
draws = 2000  # subspaces for the exact attack
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import betainc, betaincinv

from paperbook import pages
from paperlib.abstention.neighbors import AbstainingNeighbors
from paperlib.abstention.subspaces import (
    compute_hit_probability,
    compute_robust_error_bound,
    random_subspaces,
)

pages.begin(globals())
assert 1 <= n3 < n2, f"set n3 in [1, n2 - 1], got {n3=}, {n2=}"
rng = np.random.default_rng(seed)

# %% [markdown]
# ## One other-class point
#
# Take $n_2 = 20$, $n_3 = 16$ and $\tau/D = 0.2$. We draw subspaces, and measure the distance from each to the point. The
# Monte Carlo estimate must agree with the lemma. As controls, it must reject the beta distribution with its parameters
# swapped, and it must exceed the bound with $c = 1$.


# %%
def compute_subspace_distances(bases, points):
    """Return the distance from each linear subspace to each point."""
    squared_distances = (points**2).sum(1) - ((points @ bases) ** 2).sum(2)
    return np.sqrt(squared_distances.clip(0))


trial_count = 20_000
trial_bases = random_subspaces(trial_count, 20, 16, seed=1)
trial_distances = compute_subspace_distances(trial_bases, np.eye(1, 20))[:, 0]
hit_count = (trial_distances < 0.2).sum()
hit_probability = compute_hit_probability(0.2, 20, 16)
point_bound = compute_robust_error_bound(0.2, 1, 20, 16)
swapped_probability = betainc(16 / 2, 4 / 2, 0.2**2)
unit_constant_bound = point_bound / np.sqrt(np.e) ** 4
print(f"simulated {hit_count / trial_count:.4f}, exact {hit_probability:.6f}")
print(f"bound {point_bound:.4f} with c = √e, {unit_constant_bound:.4f} with c = 1")

assert pages.is_count_consistent(hit_count, trial_count, hit_probability)
assert np.isclose(point_bound, (np.e * 0.2**2 * 20 / 4) ** 2)
assert hit_probability < point_bound
assert not pages.is_count_consistent(hit_count, trial_count, swapped_probability)
assert hit_count / trial_count > unit_constant_bound
assert not pages.is_count_consistent(hit_count, trial_count, unit_constant_bound)

# %% [markdown]
# ## The constant is optimal
#
# Without a second term, no constant below $\sqrt{e}$ works in all dimensions. Divide the hit probability by
# $(t\,n_2/k)^{k/2}$, and take two limits. With $B$ the beta function,
#
# $$\begin{aligned}
# \frac{I_t(\frac k2, \frac{n_3}2)}{(t\,n_2/k)^{k/2}}
# &\xrightarrow{\,t \to 0\,} \frac{(k/n_2)^{k/2}}{\frac k2\,B(\frac k2, \frac{n_3}2)} \\
# &\xrightarrow{\,n_3 \to \infty\,} \frac{(k/2)^{k/2}}{\Gamma(\frac k2 + 1)} .
# \end{aligned}$$
#
# The first limit holds because $I_t(a, b) \sim t^a/(a\,B(a, b))$, and the second because $B(a, b) \sim \Gamma(a)\,b^{-a}$.
# So $c^k$ must be at least the last expression. By Stirling's formula, its $k$-th root tends to $\sqrt{e} \approx 1.649$.
# Here is the least $c$ that each of four cases allows.

# %%
for k in (2, 10, 50, 200):
    # With n2 = 100k and τ/D = 0.01, the bound is (c/10)^k.
    min_constant = 10 * compute_hit_probability(0.01, 100 * k, 99 * k) ** (1 / k)
    print(f"k = {k:3}: c ≥ {min_constant:.3f}")
    assert min_constant < np.sqrt(np.e)
assert min_constant > 0.97 * np.sqrt(np.e)
pages.verdict(
    "checked numerically",
    "The abstention paper's Theorem 5.1 holds with c = √e and no second term, and "
    "in that form with no smaller constant.",
    source="book",
    ours=f"At codimension 200, the exact hit probability needs c ≥ "
    f"{min_constant:.3f}, and √e = {np.sqrt(np.e):.3f}.",
    note="The page proves the limit. The check allows 3%, a tolerance that we "
    "chose.",
)

# %% [markdown]
# ## Against the exact attack
#
# Now $x$ lies at the origin, among the same-class points. The other class surrounds it, at distances from 1 to 1.5. For
# each subspace, the library computes the {prf:ref}`critical threshold <def-critical-threshold>`. We check each inequality
# of the proof: a successful attack needs a hit, hits obey the union bound up to four standard errors, and the union bound
# is below the theorem's. The first two rates are Monte Carlo estimates, so they may slightly exceed the union bound.

# %%
radii = np.linspace(1, 1.5, per_class)
other_class_points = (
    radii[:, None] * random_subspaces(per_class, n2, 1, rng)[..., 0]
)
same_class_points = rng.normal(0, 0.3 / np.sqrt(n2), (per_class, n2))
points = np.vstack([same_class_points, other_class_points])
m = len(points)
model = AbstainingNeighbors(tau).fit(points, np.repeat([0, 1], per_class))

bases = random_subspaces(draws, n2, n3, rng)
queries = np.zeros((draws, n2))
critical_taus = model.critical_tau(queries, np.zeros(draws, int), bases)
robust_error = np.mean(critical_taus < tau)
min_distances = compute_subspace_distances(bases, other_class_points).min(1)
is_hit = min_distances < tau
union_bound = min(1, compute_hit_probability(tau / radii, n2, n3).sum())
theorem_bound = compute_robust_error_bound(tau, m, n2, n3)
print(f"robust error    {robust_error:.3f}")
print(f"hit rate        {is_hit.mean():.3f}")
print(f"union bound     {union_bound:.3f}")
print(f"Theorem 5.1     {theorem_bound:.3f} (capped at 1)")

assert (critical_taus >= min_distances - 1e-6).all()
if is_hit.mean() > union_bound:
    assert pages.is_count_consistent(is_hit.sum(), draws, union_bound)
assert union_bound <= theorem_bound
pages.verdict(
    "checked numerically",
    "With abstention, the nearest-neighbour classifier's robust error against a "
    "random subspace falls exponentially in the codimension n2 − n3, if τ is "
    "small beside the distance r to other classes.",
    source="abstention",
    location="§5, Theorem 5.1",
    published="at most m·(cτ / (r√(1 − n3/n2)))^(n2 − n3) + m·c₀^(n2 − n3), for "
    "unspecified constants c and c₀",
    ours=f"{robust_error:.3f} under the exact attack, against a bound of "
    f"{theorem_bound:.3f}, at n2 = {n2}, n3 = {n3}, m = {m} and τ/r = {tau:g}",
    note="The page proves the bound with c = √e and no second term. It is loose, "
    "and capped at 1 where it is vacuous. It does not cover worst-case changes to "
    "pixels.",
    main=True,
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Two log-log plots of probability against the threshold. Left, one other-class point: simulated dots lie on the exact curve, below the theorem's bound and above the line for c equal to 1 at small thresholds. Right, many points: the exact attack follows the union bound, and the theorem's bound runs parallel, well above."}}
figure, (left, right) = plt.subplots(1, 2, sharey=True)
ratios = np.geomspace(0.02, 1, 200)
marker_ratios = np.geomspace(0.02, 1, 22)
marker_style = {"color": "black", "marker": "o", "markersize": 3.5, "linestyle": ""}


def plot_empirical_cdf(axes, values, label):
    """Plot the fraction of values below each ratio, omitting counts below 3."""
    counts = (values[:, None] < marker_ratios).sum(0)
    fractions = np.where(counts >= 3, counts / len(values), np.nan)
    axes.plot(marker_ratios, fractions, label=label, **marker_style)


point_bounds = compute_robust_error_bound(ratios, 1, 20, 16)
unit_bounds = compute_robust_error_bound(ratios / np.sqrt(np.e), 1, 20, 16)
left.loglog(ratios, compute_hit_probability(ratios, 20, 16), label="exact")
left.plot(ratios, point_bounds, "--", label="Theorem 5.1")
left.plot(ratios, unit_bounds, ":", color="C3", label="$c = 1$")
plot_empirical_cdf(left, trial_distances, "simulated")
left.set(xlabel=r"$\tau / D$", ylabel="probability", ylim=(1e-4, 1.5))
left.set_title("one point, $n_2 = 20$, $n_3 = 16$")

union_bounds = compute_hit_probability(ratios[:, None] / radii, n2, n3).sum(1)
theorem_bounds = compute_robust_error_bound(ratios, m, n2, n3)
right.loglog(ratios, union_bounds.clip(max=1), label="union bound")
right.plot(ratios, theorem_bounds, "--", label="Theorem 5.1")
plot_empirical_cdf(right, critical_taus, "exact attack")
right.set(xlabel=r"$\tau / r$", title=f"$m = {m}$, $n_2 = {n2}$, $n_3 = {n3}$")
for axes in (left, right):
    axes.set_xticks([0.03, 0.1, 0.3, 1], ["0.03", "0.1", "0.3", "1"])
    axes.legend(loc="lower right", handlelength=1.5)
plt.show()

# %% [markdown]
# ## The paper's own proof: peeling
#
# The paper's main text sketches a different proof. For a line, it compares the surface areas of two spheres, of radii
# $\tau$ and $D$, to get a hit probability of order $(\tau/D)^{n_2 - 1}$. For a subspace it uses a **peeling argument**. It
# draws an orthonormal basis $v_1, \dots, v_{n_3}$ of $S$ one vector at a time, and projects each one out. Each step is then
# a problem about a line, in one dimension fewer. With high probability, the distance that remains after $i$ steps is still
# of order $r\sqrt{(n_2 - i)/n_2}$.
#
# The sketch leaves two things open: the probability that this distance is smaller, and how the $n_3$ steps combine. Our
# text lacks the appendices, so the completion below is the book's own. It shows that *the sketch is sound, and yields the
# two terms that the paper states*. Only the last step needs a bound, since the distance to $x + S$ is what remains after it.
#
# ```{prf:proposition} The peeling bound
# :label: prop-peeling
# For every $\varepsilon \in (0, 1/\sqrt e)$, in the setting of Theorem 5.1,
#
# $$\begin{aligned}
# \mathcal{E}^x_{\mathrm{adv}} \le{}& m\left(\frac{\tau}{\varepsilon\,r\sqrt{k/n_2}}\right)^{k} \\
# &+ m\,\big(\varepsilon\sqrt e\big)^{k}.
# \end{aligned}$$
#
# This is the paper's statement, with $c = 1/\varepsilon$ and $c_0 = \varepsilon\sqrt e$.
# ```
#
# ```{prf:proof}
# Fix an other-class point $z$ at distance $D \ge r$. Project out $v_1, \dots, v_{n_3 - 1}$, and let $D'$ be the length of
# what remains of $z - x$. Put $\ell = \varepsilon D\sqrt{(k + 1)/n_2}$.
#
# *The remaining distance is rarely short.* These vectors span a uniform subspace of codimension $k + 1$. So the lemma, at
# $t = (\ell/D)^2$, gives
#
# $$P(D' < \ell) \le (e\,\varepsilon^2)^{(k + 1)/2} \le \big(\varepsilon\sqrt e\big)^{k}.$$
#
# If $n_3 = 1$, then $D' = D$ and this probability is 0.
#
# *The last vector rarely hits.* Given the others, $v_{n_3}$ spans a uniform line in $k + 1$ dimensions. Put
# $s = (\tau/D')^2$. The line's hit probability is
#
# $$I_s\!\left(\frac k2, \frac12\right) \le I_s\!\left(\frac k2, 1\right) \le \left(\frac{\tau}{D'}\right)^{k}.$$
#
# The first inequality holds because raising the second parameter of a beta distribution moves its mass towards 0. The
# second holds because $I_s(a, 1) = s^a$ on $[0, 1]$. This is the paper's ratio of surface areas, with constant 1.
#
# *Combining them.* A hit needs either $D' < \ell$, or a hit by the last line from a distance
# $D' \ge \ell \ge \varepsilon r\sqrt{k/n_2}$. Add the two probabilities, and take the union bound over at most $m$ points.
# ```
#
# So the paper's second term is the probability that the projection shrinks the distance too much. It comes from the case
# split, and not from the geometry: it stays constant as $\tau \to 0$, while the hit probability tends to 0. Averaging over
# $D'$ instead of splitting on it gives the lemma's exact value.
#
# The cell checks each step on the subspaces of the one-point example, with $\varepsilon = \frac12$. The library
# orthonormalises independent normal vectors in order, which is the paper's construction. Then it checks the bound on a grid.

# %%
epsilon = 0.5
c0 = epsilon * np.sqrt(np.e)

# With n2 = 20 and n3 = 16, projecting out 15 vectors leaves k + 1 = 5 dimensions.
residuals = compute_subspace_distances(trial_bases[..., :15], np.eye(1, 20))[:, 0]
cutoff = epsilon * np.sqrt(5 / 20)
short_probability = compute_hit_probability(cutoff, 20, 15)
short_count = (residuals < cutoff).sum()
assert pages.is_count_consistent(short_count, trial_count, short_probability)
assert short_probability <= c0**4

line_probabilities = compute_hit_probability(0.2 / residuals, 5, 1)
assert (line_probabilities <= (0.2 / residuals) ** 4).all()
peeled_estimate = line_probabilities.mean()
standard_error = line_probabilities.std() / np.sqrt(trial_count)
print(f"mean over D′: {peeled_estimate:.4f}, exact {hit_probability:.4f}")
assert abs(peeled_estimate - hit_probability) < 4 * standard_error

grid_ratios = np.geomspace(1e-3, 1, 60)
for grid_n2, grid_n3 in [(8, 5), (20, 16), (64, 1), (512, 256), (512, 448)]:
    k = grid_n2 - grid_n3
    base = np.minimum(1, grid_ratios / (epsilon * np.sqrt(k / grid_n2)))
    probabilities = compute_hit_probability(grid_ratios, grid_n2, grid_n3)
    assert (probabilities <= base**k + c0**k).all()
pages.verdict(
    "checked numerically",
    "A peeling argument, which adds one direction of the subspace at a time, "
    "proves the two-term bound on the robust error.",
    source="abstention",
    location="§5, proof sketch of Theorem 5.1",
    ours=f"Completed, it gives c = {1 / epsilon:g} with c₀ = {c0:.3f}. Simulated "
    f"peeling gives a hit probability of {peeled_estimate:.4f}, against the exact "
    f"{hit_probability:.4f}.",
    note="The completion is the book's. Our text lacks the paper's appendices.",
)

# %% [markdown]
# ## At the paper's scale
#
# The theorem has the right power of $\tau$, but its constant is for the worst dimensions. For numbers, use the union bound
# $m\,I$ from its proof. With $n_2 = 512$ and $m = 50{,}000$, how large may $\tau/r$ be if the robust error is to stay
# below 1%? ([Larger subspaces](../beyond/subspace_dimension) tries both bounds on real features.)

# %%
per_point_budget = 0.01 / 50_000
for dimension in (1, 64, 256, 448):
    k = 512 - dimension
    theorem_ratio = per_point_budget ** (1 / k) * np.sqrt(k / 512 / np.e)
    union_ratio = np.sqrt(betaincinv(k / 2, dimension / 2, per_point_budget))
    print(f"n3 = {dimension:3}: {theorem_ratio:.3f} by the theorem", end=", ")
    print(f"{union_ratio:.3f} by m·I")

    bound = compute_robust_error_bound(theorem_ratio, 50_000, 512, dimension)
    assert np.isclose(bound, 0.01)
    assert theorem_ratio < union_ratio

# %% [markdown]
# Against a random line, then, the robust error is small once every other-class point is a little more than $\tau$ away.
# One other-class point nearer than $\tau$ makes the bound vacuous, which [outlier removal](outlier_removal) addresses.
# A small $\tau$ also lowers the coverage on natural data, which is the subject of [Theorem 5.3](theorem_5_3).
#
# ## What to try
#
# - Set `n3 = 1` and `tau = 0.9`. The robust error is now below the hit rate. Which training points cause the difference?
#
# ```{admonition} Exercise
# In $\mathbb{R}^3$, an other-class point lies at distance 1 from $x$, and $\tau < 1$. What is the hit probability of a
# random plane through $x$? And of a random line? What does halving a small $\tau$ do to each?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# By Archimedes' theorem on the sphere, one coordinate of a uniform unit vector in $\mathbb{R}^3$ is uniform on $[-1, 1]$.
# The point's distance from the plane is the absolute value of such a coordinate, so the plane hits with probability $\tau$.
# The line hits when the coordinate along it exceeds $\sqrt{1 - \tau^2}$ in absolute value, which has probability
# $1 - \sqrt{1 - \tau^2} \approx \tau^2/2$. Halving $\tau$ halves the first and quarters the second. The power is the
# codimension.
# ```

# %% tags=["hide-cell"]
for dimension, expected in [(2, 0.3), (1, 1 - np.sqrt(1 - 0.3**2))]:
    exercise_bases = random_subspaces(4000, 3, dimension, seed=1)
    distances = compute_subspace_distances(exercise_bases, np.eye(1, 3))
    assert np.isclose(compute_hit_probability(0.3, 3, dimension), expected)
    assert pages.is_count_consistent(np.sum(distances < 0.3), 4000, expected)
