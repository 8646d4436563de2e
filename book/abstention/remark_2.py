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
# # Remark 2: learning τ and σ together
#
# [Algorithm 1](algorithm_1) has a second hyperparameter: its outlier removal deletes every training point that is nearer than
# $\sigma$ to another class. {cite:t}`balcan2021` remark that the analysis of [Theorem 6.2](theorem_6_2) extends to the pair, with the loss
#
# $$g(\tau, \sigma) = \mathcal E_{\rm adv}(\tau, \sigma) + c\,\mathcal D_{\rm nat}(\tau, \sigma),$$
#
# because for a fixed $\tau$ both rates are piecewise constant and monotonic in $\sigma$. The remark inherits the theorem's hypothesis
# $\tau = o(r)$, where $r$ is the least distance between points of different classes. This page proves the monotonicity under that
# hypothesis, shows that the hypothesis is needed, and learns both hyperparameters online.
#
# The remark's lemmas are in an appendix that our copy lacks, so the explicit condition $\tau \le r/2$ and the proofs are the book's own.
#
# ```{prf:proposition} Remark 2, monotonicity in σ
# :nonumber:
# :label: prop-remark-2
# Fix $m$ training points, and let any two of different classes be at least $r$ apart.
#
# 1. At most $m$ values divide the range of $\sigma$ into intervals, called **strips**, within each of which the classifier does not depend on $\sigma$.
# 2. For every $\tau$, $\mathcal D_{\rm nat}$ is non-decreasing in $\sigma$.
# 3. For $\tau \le r/2$, $\mathcal E_{\rm adv}$ is non-increasing in $\sigma$.
# ```
#
# ```{prf:proof}
# The idea: when balls of different classes are disjoint, deleting a point can only turn predictions into abstentions.
#
# 1. Deletion is simultaneous, so a point is kept exactly while $\sigma$ is at most its distance to another class. The kept set
#    therefore shrinks as $\sigma$ grows, and changes only at those $m$ distances.
# 2. The classifier abstains when the nearest kept point is at least $\tau$ away. A minimum over a smaller set cannot be smaller.
# 3. Let $e$ be within $\tau$ of a kept point $z$ of a wrong class. By the triangle inequality, every training point $z'$ of the true class has
#
#    $$\begin{aligned}\|e - z'\| &\ge \|z - z'\| - \|e - z\| \\ &> r - \tau \ge \tau,\end{aligned}$$
#
#    so $e$ is misclassified. Conversely, a misclassified point is within $\tau$ of a kept point of a wrong class. The misclassified
#    region is thus the union of the balls around those points, and by part 1 it shrinks as $\sigma$ grows. An attack that succeeds
#    at one $\sigma$ therefore succeeds at every smaller one, for each test point and subspace.
# ```

# %% tags=["parameters"]
rounds = 400
batch_size = 4
c = 1.0
sigma_max = 0.6
seed = 0

# %%
from functools import cache
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.distance import cdist

from paperbook import pages
from paperlib.abstention.measuring import Neighborhood
from paperlib.abstention.neighbors import AbstainingNeighbors
from paperlib.abstention.online import ThresholdLearner, learn

pages.begin(globals())
assert rounds > 1, f"the step size needs rounds ≥ 2, got {rounds}. Raise rounds"
rng = np.random.default_rng(seed)

# %% [markdown]
# ## The strips
#
# Take the [two segments](figure_4), with $D = 1$, $r = 4$ and six training points on each. Just above each segment, add one outlier
# with the other segment's label. A small $\sigma$ keeps the outliers, and a large one deletes most of the correctly labelled points with them.
#
# `sigma_edges` lists the strips. Algorithm 1 must keep the same points at both ends of a strip, and fewer in the next. We attack 250
# test points in every strip, along the same lines, and treat them as the whole population.


# %%
def place_on_segments(offsets, labels):
    return np.column_stack([offsets + 5 * labels, np.zeros(len(labels))])


inlier_labels = np.repeat([0, 1], 6)
inliers = place_on_segments(np.tile(np.linspace(0.05, 0.95, 6), 2), inlier_labels)
features = np.vstack([inliers, [[0.45, 0.1], [5.3, 0.12]]])
labels = np.append(inlier_labels, [1, 0])
training = Neighborhood(features, labels)
true_labels = rng.integers(2, size=250)
queries = place_on_segments(rng.random(len(true_labels)), true_labels)


@cache
def measure_at(sigma):
    return training.measure(queries, true_labels, sigma, seed=seed)


def count_kept(sigma):
    return AbstainingNeighbors(sigma=sigma).fit(features, labels).kept_.sum()


edges = training.sigma_edges(0, sigma_max)
kept_counts = [count_kept(high) for high in edges[1:]]
print("points kept in each strip:", *kept_counts)
assert kept_counts == [count_kept(np.nextafter(low, np.inf)) for low in edges[:-1]]
assert all(before > after for before, after in pairwise(kept_counts))

# %% [markdown]
# ## Monotonicity under the hypothesis
#
# The proof works point by point, so the check needs no tolerance for sampling error. As $\sigma$ goes from 0 to 0.6, no test point's
# nearest distance may fall. Nor may its [critical threshold](threat_model) $\tau_c$, once capped at $r/2$, which covers every
# $\tau \le r/2$ at once. The outliers make $r$ much smaller than the gap between the segments.

# %%
separation = cdist(features[labels == 0], features[labels == 1]).min()
sweep = [measure_at(high) for high in training.sigma_edges(0, 0.6)[1:]]
distances = np.array([points.distance for points in sweep])
capped = np.minimum([points.critical for points in sweep], separation / 2)
sweep_errors = [points.robust_error(separation / 2) for points in sweep]
print(f"r = {separation:.3f}, and E_adv at τ = r/2 in each strip:")
print(*(f"{error:.3f}" for error in sweep_errors))

assert np.all(np.diff(distances, axis=0) >= -1e-12)
assert np.all(np.diff(capped, axis=0) >= -1e-12)
assert sweep_errors[0] > sweep_errors[-1]  # A constant would pass trivially.
pages.verdict(
    "checked numerically",
    "For a fixed τ that is small relative to the separation r of the classes, "
    "robust error and abstention rate are piecewise constant and monotonic in σ.",
    source="abstention",
    location="§6, Remark 2",
    ours=f"Both are monotonic for each of {len(queries)} test points over "
    f"{len(sweep)} intervals of σ, at every τ ≤ r/2. At τ = r/2, robust error "
    f"falls from {sweep_errors[0]:.3f} to {sweep_errors[-1]:.3f}.",
    note="The remark inherits τ = o(r) from Theorem 6.2. The explicit condition "
    "τ ≤ r/2 and the proof are the book's.",
)

# %% [markdown]
# ## Outside Theorem 6.2's regime
#
# When $\tau > r/2$, a point of the true class can shield part of a wrong point's ball, and deleting it exposes that part.
# Train on A at $(0, 1)$ and on B at $(0, 1.5)$ and $(0, -2)$, so that $r = 0.5$. Test on A at the origin, against a uniform line.
#
# | Range of $\sigma$ | Kept | $\mathcal E_{\rm adv}$ at $\tau = r/2$ | $\mathcal E_{\rm adv}$ at $\tau = 6r$ |
# |---|---|---|---|
# | $[0, 0.5]$ | all three | 0.107 | 0.879 |
# | $(0.5, 3]$ | $(0, -2)$ | 0.080 | 1 |
# | above 3 | none | 0 | 0 |
#
# At $\tau = r/2$, the entries are $\frac2\pi\arcsin(\tau/L)$ from {prf:ref}`Figure 4's formula <prop-segments>`, with $L = 1.5$ and then 2.
#
# At $\tau = 6r = 3$ with all three points, the prediction is B where $y < -0.5$ within 3 of $(0, -2)$, and where $y > 1.25$ within 3 of
# $(0, 1.5)$. The flattest lines that reach these regions pass through their corners, and the lower corners $(\pm\sqrt{27}/2, -1/2)$
# need the least slope. So $\mathcal E_{\rm adv} = 1 - \frac2\pi\arctan(1/\sqrt{27})$. Once only $(0, -2)$ is kept, the origin itself is misclassified.
#
# The exact attack must give all six values.

# %%
three_points = Neighborhood([[0, 1], [0, 1.5], [0, -2]], ["A", "B", "B"])
exact_errors = {
    0.25: [2 / np.pi * np.arcsin(0.25 / 1.5), 2 / np.pi * np.arcsin(0.25 / 2), 0],
    3: [1 - 2 / np.pi * np.arctan(27**-0.5), 1, 0],
}
line_count = 1000
origins = np.zeros((line_count, 2))
attacks = [
    three_points.measure(origins, ["A"] * line_count, sigma, seed=seed)
    for sigma in (0.5, 1, 4)
]
errors = {}
for tau, expected in exact_errors.items():
    counts = np.array([np.sum(points.critical < tau) for points in attacks])
    errors[tau] = counts / line_count
    print(f"τ = {tau:4}: measured E_adv", *(f"{e:.3f}" for e in errors[tau]))
    assert pages.is_count_consistent(counts, line_count, expected)

assert errors[0.25][0] > errors[0.25][1] > errors[0.25][2]
assert errors[3][0] < errors[3][1] > errors[3][2]
pages.verdict(
    "checked numerically",
    "If τ exceeds half the separation r of the classes, the robust error of "
    "Algorithm 1 need not be monotonic in σ.",
    source="book",
    ours="On three training points with τ = 6r, it is "
    + ", then ".join(f"{error:.3f}" for error in errors[3])
    + " as σ grows.",
    note="This is outside the hypothesis of the abstention paper's Remark 2, so it "
    "does not contradict the remark.",
)

# %% [markdown]
# The distinction matters in practice. On real features the classes overlap, so a useful $\tau$ is far above $r/2$, and bisection on
# $\sigma$ has no guarantee there.
#
# ## Learning both
#
# Exponential weights need no monotonicity. Within a strip the loss is a step function of $\tau$ alone, so a batch's loss is
# constant on rectangles, and the learner can sample exactly.
#
# ```{prf:proposition} Regret for the pair (τ, σ)
# :label: prop-joint-regret
# Let $L_t$ be the sum of the first $t$ losses, each in $[0, H]$. Draw $(\tau_t, \sigma_t)$ from the density proportional to
# $e^{-\eta L_{t-1}}$ on a rectangle. For any batches, and any box that covers a fraction $a$ of its area,
#
# $$\begin{aligned}&\sum_t E\,\ell_t(\tau_t, \sigma_t) - \operatorname*{mean}_{\rm box} L_T \\
# &\qquad\le \frac{\ln(1/a)}{\eta} + \frac{\eta H^2 T}{8}.\end{aligned}$$
#
# With $\eta = \sqrt{8\ln(T)/T}/H$, this is at most $H\sqrt{T\ln(T)/2}$ whenever $a \ge 1/T$.
# ```
#
# ```{prf:proof}
# Repeat part 1 of {prf:ref}`the proof for τ alone <thm-6-2>`, with areas in place of lengths. The upper bound on the total weight is
# unchanged. For the lower bound, Jensen's inequality on the box gives
#
# $$W_T/W_0 \ge a\exp\big(-\eta\operatorname*{mean}_{\rm box} L_T\big).$$
# ```
#
# To compare with the best single pair, take a box as tall as that pair's strip, and use dispersion in $\tau$. With a fixed training
# set the discontinuities in $\sigma$ are not dispersed, since they are the same in every round. A thin strip enters through $\ln(1/a)$ instead.
#
# A rectangle's weight is its *area* times $e^{-\eta L}$. So before any data, a strip three times as tall as another must be drawn three times as often.

# %%
learner = ThresholdLearner(1, rounds, sigma_edges=[0, 1, 4], seed=rng)
thin_strip_count = sum(learner.draw()[1] <= 1 for _ in range(1000))
assert pages.is_count_consistent(thin_strip_count, 1000, 1 / 4)
assert not pages.is_count_consistent(thin_strip_count, 1000, 1 / 2)

# %% [markdown]
# Run the learner on random batches from the segments with outliers, with $\tau$ up to 1. The proposition holds for every box, so we
# cut each strip into ten boxes and take the least of their bounds on the total loss. The learner must satisfy it. In a fixed case with the
# default settings, the uniform baseline ($\eta = 0$) must violate it.


# %%
@cache
def run_learner(T, batch_size, c, sigma_max):
    """Return the history, the bound on its total loss, and the baseline's loss."""
    edges = training.sigma_edges(0, sigma_max)
    rows = rng.integers(len(true_labels), size=T * batch_size)
    streams = [measure_at(high)[rows] for high in edges[1:]]
    history = learn(streams, batch_size, 1, c, sigma_edges=edges, seed=rng)

    eta = np.sqrt(8 * np.log(T) / T) / (1 + c)
    assert np.isclose(history.learner.eta, eta)
    strips = list(zip(streams, np.diff(edges) / sigma_max, strict=True))
    bound = eta * (1 + c) ** 2 * T / 8 + min(
        T * stream.compute_mean_loss(low, 0.1, c) - np.log(0.1 * height) / eta
        for stream, height in strips
        for low in np.arange(10) / 10
    )
    baseline = sum(
        height * stream.compute_mean_loss(0, 1, c) for stream, height in strips
    )
    return history, bound, T * baseline


history, bound, baseline = run_learner(rounds, batch_size, c, sigma_max)
total = history.expected.sum()
print(f"total loss {total:.0f}, bound {bound:.0f}, uniform baseline {baseline:.0f}")
assert total <= bound

taus = np.linspace(0, 1, 201)
losses = np.array([measure_at(high).loss(taus, c) for high in edges[1:]])
best_strip, best_column = np.unravel_index(losses.argmin(), losses.shape)
low, high = edges[best_strip : best_strip + 2]
print(f"least g is {losses.min():.3f}, for σ in ({low:.3f}, {high:.3f}]")
print(f"least g with no deletion is {losses[0].min():.3f}")

fixed_history, bound, baseline = run_learner(400, 4, 1.0, 0.6)
total = fixed_history.expected.sum()
assert total <= bound < baseline
pages.verdict(
    "checked numerically",
    "The threshold τ and the outlier-removal distance σ can be learned together "
    "online.",
    source="abstention",
    location="§6, Remark 2",
    ours=f"Over 400 rounds the expected total loss is {total:.0f}, against a "
    f"bound of {bound:.0f}. Uniformly random choices lose {baseline:.0f}.",
    note="The algorithm and the explicit bound are the book's, since our copy "
    "lacks the paper's appendices.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: robust error against sigma on the three points. At tau equal to half the separation it only steps down. At six times the separation it steps up from 0.88 to 1, and then down to 0. Right: a map of the loss over tau and sigma, made of horizontal strips. The learner's later draws concentrate in the lightest region, just above the sigma that deletes both outliers."}}
figure, (left, right) = plt.subplots(1, 2, width_ratios=(1, 1.35))
steps = three_points.sigma_edges(0, 4)
stair_style = {"baseline": None, "linewidth": 1.6}
left.stairs(errors[3], steps, color="C3", label=r"$\tau = 6r$", **stair_style)
left.stairs(errors[0.25], steps, ls="--", label=r"$\tau = r/2$", **stair_style)
left.set(xlabel=r"$\sigma$", ylabel="robust error", title="three points")
left.legend(loc="center left")

mesh = right.pcolormesh(taus, edges, losses[:, 1:], cmap="Blues", vmin=0)
later = slice(rounds // 2, None)
right.plot(
    history.taus[later], history.sigmas[later], "k.", ms=2.5, label="later draws"
)
star_style = {"markersize": 12, "markerfacecolor": "white", "label": "least loss"}
right.plot(taus[best_column], (low + high) / 2, "k*", **star_style)
right.set(xlabel=r"$\tau$", ylabel=r"$\sigma$", title="segments with two outliers")
right.legend(loc="upper right", frameon=True, framealpha=0.9)
figure.colorbar(mesh, label="loss $g$")
plt.show()

# %% [markdown]
# ## What to try
#
# - Set `sigma_max = 0.1`, too small to delete an outlier. How much larger is the least loss?
# - Set `c = 0.2`, a low rejection cost. Where do the draws concentrate?
