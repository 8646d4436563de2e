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
# # Theorem 6.2: learning the threshold online
#
# The best $\tau$ [depends on the data](theorem_6_1), so {cite:t}`balcan2021` learn it. The difficulty is that the loss is a step
# function of $\tau$: it is neither convex nor Lipschitz, and has no gradient to follow. This page shows that it can be learned all
# the same, provided that its discontinuities do not concentrate. That property is called dispersion.
#
# ## The online problem
#
# Test points arrive in $T$ batches of $b$, and the learner chooses $\tau_t$ before it sees batch $t$. Give each test point one random
# subspace of feature space. Two numbers then determine its loss at every $\tau$: its distance $d$ to the nearest training point, and
# the [critical threshold](threat_model) $\tau_c$ above which the attack along that subspace succeeds. A batch's loss is
#
# $$\ell_t(\tau) = \frac1b \sum_{\text{batch } t} \big(\mathbf 1[\tau > \tau_c] + c\,\mathbf 1[\tau \le d]\big).$$
#
# Its expectation is $g(\tau)$, it lies in $[0, H]$ with $H = 1 + c$, and it has at most $2b$ discontinuities. Write
# $L_t = \ell_1 + \dots + \ell_t$. The **regret** is the learner's total loss minus that of the best fixed threshold in hindsight:
#
# $$R_T = \sum_{t=1}^T \ell_t(\tau_t) - \min_\tau L_T(\tau).$$
#
# If $R_T$ grows more slowly than $T$, the learner's average loss approaches the best threshold's.
#
# ## Dispersion
#
# For arbitrary step functions, that is impossible. Let an adversary put each round's discontinuity at the midpoint of the thresholds
# that have lost nothing so far, and toss a coin for the side that loses. Any learner loses half of the rounds in expectation, while an interval of length
# $2^{-T}$ loses none. {cite:t}`balcan2018` give a condition that excludes this.
#
# ```{prf:definition} Dispersion
# :label: def-dispersion
# The losses $\ell_1, \dots, \ell_T$ are **$(w, J)$-dispersed** on a set of intervals of width $w$ if, in each of those intervals, at
# most $J$ of the losses have a discontinuity.
# ```
#
# Their definition ranges over all balls of radius $w$. We need it only on one cover of the range. Dispersion replaces Lipschitz continuity:
# moving $\tau$ within an interval changes at most $J$ of the $T$ losses. So the learner need not find the best threshold, only
# its interval. Narrow intervals have a small $J$ but take longer to find, and $w$ of order $1/\sqrt T$ balances the two.
#
# ## The paper's theorem, and the book's
#
# The paper assumes $\tau = o(\min\{m^{-1/n_2}, r\})$ and a smooth, positive data density bounded by $\kappa$. It states that, with
# probability $1 - \delta$, the continuous multiplicative-weights algorithm of {cite:t}`balcan2018` has expected regret
#
# $$O\left(\sqrt{n_2 T \log\frac{\kappa R T m b}{\delta\, r^{n_2 - n_3}}}\right),$$
#
# where $R$ is the training set's diameter and $r$ is the least distance between classes. Such a result needs two steps:
# smooth data give dispersed losses, and dispersed losses give low regret. The paper's algorithm and proof are in an appendix that our copy lacks.
#
# **The theorem below is therefore not the paper's.** It proves the second step with explicit constants. For the first, it assumes
# that $d$ and $\tau_c$ have bounded densities, where the paper starts from the density of the data. It confirms the paper's rate in $T$,
# but not the dependence on $n_2$, $n_3$, $m$ or $b$.
#
# ```{prf:algorithm} Exponential weights on an interval
# :nonumber:
# :label: alg-exponential-weights
# Fix a range $[0, \tau_{\max}]$ and a width $w < \tau_{\max}$. Put $L_0 = 0$, and take the step size
#
# $$\eta = \frac1H\sqrt{\frac{8 \ln(\tau_{\max}/w)}{T}}.$$
#
# In round $t$:
#
# 1. Draw $\tau_t$ from the density proportional to $e^{-\eta L_{t-1}(\tau)}$.
# 2. Observe the batch, incur $\ell_t(\tau_t)$, and set $L_t = L_{t-1} + \ell_t$.
# ```
#
# ```{prf:theorem} Regret under dispersion, the book's counterpart of Theorem 6.2
# :nonumber:
# :label: thm-6-2
# Let $E$ average over the learner's draws, and put
#
# $$B = H\sqrt{\frac{T}{2}\ln\frac{\tau_{\max}}{w}}.$$
#
# 1. For any batches, and any interval $I$ of width $w$ in the range,
#
#    $$\sum_t E\,\ell_t(\tau_t) - \operatorname*{mean}_{I} L_T \le B.$$
#
# 2. Cover the range with $N = \lceil \tau_{\max}/w \rceil$ such intervals. If the losses are $(w, J)$-dispersed on them, then $E\,R_T \le B + HJ$.
# 3. Let the batches be independent, let each $d$ and $\tau_c$ have density at most $K$ on the range, and take $w = \tau_{\max}/\sqrt T$.
#    With probability at least $1 - \delta$, the losses are $(w, J)$-dispersed with
#
#    $$J = 4bK\tau_{\max}\sqrt T + \ln\frac{N}{\delta},$$
#
#    and so
#
#    $$E\,R_T \le H\Big(\tfrac12\sqrt{T \ln T} + J\Big).$$
#
#    The mean of $E\,R_T$ over the batches obeys the same bound with $\delta = 1$.
# ```
#
# ```{prf:proof}
# The idea: the total weight shrinks whenever the learner loses, but a good interval keeps it from shrinking far.
#
# **Part 1.** Let $W_t = \int e^{-\eta L_t}$ over the range, so that $W_0 = \tau_{\max}$. As $\tau_t$ has the density
# $e^{-\eta L_{t-1}}/W_{t-1}$, Hoeffding's lemma for a variable in $[0, H]$ gives
#
# $$\begin{aligned}\ln\frac{W_t}{W_{t-1}} &= \ln E\,e^{-\eta \ell_t(\tau_t)} \\
# &\le -\eta\,E\,\ell_t(\tau_t) + \frac{\eta^2H^2}{8}.\end{aligned}$$
#
# Restricting the integral to $I$ and applying Jensen's inequality gives
#
# $$\ln\frac{W_T}{W_0} \ge \ln\frac{w}{\tau_{\max}} - \eta \operatorname*{mean}_I L_T.$$
#
# Sum the first inequality over $t$, compare it with the second, and divide by $\eta$:
#
# $$\begin{aligned}&\sum_t E\,\ell_t(\tau_t) - \operatorname*{mean}_I L_T \\
# &\qquad\le \frac{\ln(\tau_{\max}/w)}{\eta} + \frac{\eta H^2 T}{8}.\end{aligned}$$
#
# Our $\eta$ minimises the right side, and makes each term $B/2$.
#
# **Part 2.** Let $I$ be the closed interval of the cover that contains the best $\tau$. A loss with no discontinuity in $I$ is constant
# on it. At most $J$ losses have one, and each varies by at most $H$. So $\operatorname{mean}_I L_T \le \min L_T + HJ$, and part 1 applies.
#
# **Part 3.** By a union bound over its $2b$ discontinuities, a loss has one in a given interval with probability at most $p = 2bKw$.
# The number $X$ of such losses is a sum of $T$ independent indicators, so
#
# $$E\,e^X \le \big(1 + (e - 1)p\big)^T \le e^{2pT}.$$
#
# Here and below, $E$ averages over the batches. Let $X_{\max}$ be the largest $X$ of the $N$ intervals. A maximum is at most the sum, so
# $E\,e^{X_{\max}} \le N e^{2pT}$. Markov's inequality gives $X_{\max} \le 2pT + \ln(N/\delta) = J$ with probability at least $1 - \delta$,
# and Jensen's gives $E X_{\max} \le 2pT + \ln N$. Substitute each into part 2.
# ```

# %% tags=["parameters"]
rounds = 400  # on the segments; time grows with its square
batch_size = 8
c = 1.0
tau_max = 0.5
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import expit, softmax

from paperbook import pages
from paperlib.abstention.measuring import Neighborhood
from paperlib.abstention.online import ThresholdLearner, learn
from paperlib.abstention.tradeoff import Tradeoff

pages.begin(globals())
assert rounds > 1, f"the step size needs rounds ≥ 2, got {rounds}. Raise rounds"
rng = np.random.default_rng(seed)

# %% [markdown]
# ## Exact sampling
#
# $L_t$ is a step function, so no grid is needed. Choose a piece with probability proportional to its length times $e^{-\eta L}$, then
# draw uniformly within it. With $L = 0$ on $[0, 1]$, $L = 1$ on $(1, 4]$ and $\eta = \ln 3$, the two pieces are equally likely. Omitting
# the lengths would give the first piece $\frac34$.

# %%
learner = ThresholdLearner(4, rounds=1, eta=np.log(3), seed=rng)
learner.update(Tradeoff.from_arrays(distance=[0], critical=[1]))
draws = np.array([learner.draw()[0] for _ in range(2000)])
print(f"fraction of draws in the first piece: {np.mean(draws <= 1):.3f}")

counts, _ = np.histogram(draws, [0, 0.5, 1, 2, 3, 4])
probabilities = [1 / 4, 1 / 4, 1 / 6, 1 / 6, 1 / 6]
assert pages.is_count_consistent(counts, len(draws), probabilities)
assert not pages.is_count_consistent(np.sum(draws <= 1), len(draws), 3 / 4)

# %% [markdown]
# ## Part 1, on a case with a closed form
#
# Repeat one batch of two points, with $(d, \tau_c) = (1, 2)$ and $(3, 4)$. Let $c = 1$, $\tau_{\max} = 5$, $w = 1$ and $T = 400$. The loss
# is $\frac12$ on $(1, 2]$ and $(3, 4]$, and 1 on the other three units of length. An optimal piece has width $w$, so part 1 bounds the
# regret itself. After $t$ rounds the learner draws a suboptimal threshold with probability
#
# $$\frac{3e^{-\eta t/2}}{2 + 3e^{-\eta t/2}},$$
#
# and each such draw adds $\frac12$ to the regret. The library must match the sum of these terms and satisfy the bound. Two controls must
# violate it: the **uniform baseline**, which has $\eta = 0$ and so never updates, and a learner with the sign of $\eta$ reversed.


# %%
def compute_exact_regret(T, sign=1):
    eta = sign * np.sqrt(8 * np.log(5) / T) / 2
    return expit(np.log(3 / 2) - eta * np.arange(T) / 2).sum() / 2


def compute_bound(T):
    return 2 * np.sqrt(T / 2 * np.log(5))


T = 400
repeated = Tradeoff.from_arrays(np.tile([1, 3], T), np.tile([2, 4], T))
run = learn(repeated, 2, tau_max=5, width=1, seed=rng)
baseline = learn(repeated, 2, tau_max=5, width=1, eta=0, seed=rng)
reversed_regret = compute_exact_regret(T, sign=-1)
print(f"regret {run.regret:.3f}, bound {run.learner.bound:.2f}")
print(f"uniform baseline {baseline.regret:.1f}, reversed {reversed_regret:.1f}")

assert np.isclose(run.regret, compute_exact_regret(T))
assert np.isclose(run.learner.bound, compute_bound(T))
assert run.regret < compute_bound(T) < min(baseline.regret, reversed_regret)
# The thresholds that were drawn are suboptimal as often as the formula says.
suboptimal_rate = 2 * compute_exact_regret(T) / T
assert pages.is_count_consistent(np.sum(run.losses == 1), T, suboptimal_rate)
assert all(compute_exact_regret(10**k) < compute_bound(10**k) for k in range(1, 6))

# %% [markdown]
# ## Parts 2 and 3, on random batches
#
# Let each batch be one point, with $d$ uniform on $[0, \frac12]$ and $\tau_c$ uniform on $[\frac12, 1]$. Then $K = 2$, and we take
# $c = \tau_{\max} = 1$ and $\delta = 0.001$. We count the discontinuities in each interval, and compare the regret with the complete
# bound of part 3. The horizon is long enough for the bound to be non-vacuous: the uniform baseline must violate it. A repeated batch
# has the same discontinuities in every round, so it must fail the test of dispersion.


# %%
def measure_dispersion(points, interval_count):
    """Return the least J for equal intervals of [0, 1], with b = 1."""
    discontinuities = np.column_stack([points.distance, points.critical])
    indices = (discontinuities * interval_count).astype(int)
    return max((indices == k).any(1).sum() for k in range(interval_count))


N = 45
T = N**2
offsets = np.random.default_rng(seed).random((2, T)) / 2
stream = Tradeoff.from_arrays(offsets[0], 0.5 + offsets[1])
run = learn(stream, 1, tau_max=1, seed=rng.spawn(1)[0])
J = 8 * np.sqrt(T) + np.log(N / 0.001)
bound = 2 * (np.sqrt(T * np.log(T)) / 2 + J)
observed_J = measure_dispersion(stream, N)
baseline_regret = T * stream.compute_mean_loss(0, 1, 1) - run.best_total
print(f"T = {T}: at most {observed_J} discontinuities per interval, J = {J:.0f}")
print(f"regret {run.regret:.0f}, bound {bound:.0f}, baseline {baseline_regret:.0f}")

assert observed_J <= J < measure_dispersion(stream[np.zeros(T, int)], N)
assert run.regret <= run.learner.bound + 2 * observed_J <= bound < baseline_regret
pages.verdict(
    "checked numerically",
    "Exponential weights learn the abstention threshold τ online, with expected "
    "regret O(√(T log T)) over T rounds.",
    source="abstention",
    location="§6, Theorem 6.2",
    published="Regret of order √(T log T), with unstated constants",
    ours=f"Regret {run.regret:.0f} over {T:,} random rounds, against an explicit "
    f"bound of {bound:.0f}. Uniformly random thresholds have regret "
    f"{baseline_regret:.0f}, which violates it.",
    note="The explicit bound and its proof are the book's, and assume bounded "
    "densities for the loss's discontinuities. The paper's dependence on n2, n3, "
    "m and b is not tested: our copy lacks its proof.",
    main=True,
)

# %% [markdown]
# ## On the two segments
#
# Here $d$ and $\tau_c$ come from the exact attack on the [two segments](figure_4), with $m = 50$, $D = 1$ and $r = 10$. For
# $\tau_{\max} \le r/2$, part 3 applies with $K = \max(2m/D,\, 1/r)$. A direct implementation of the algorithm, on a fine grid of
# thresholds, must have the same expected loss as the library's.


# %%
def sample_points(labels):
    positions = rng.random(len(labels)) + 11 * labels
    return np.column_stack([positions, np.zeros(len(labels))]), labels


training = Neighborhood(*sample_points(np.repeat([0, 1], 50)))
labels = rng.integers(2, size=rounds * batch_size)
points = training.measure(*sample_points(labels), seed=seed)
history = learn(points, batch_size, tau_max, c, seed=rng)

grid = tau_max * (np.arange(4000) + 0.5) / 4000
eta = np.sqrt(4 * np.log(rounds) / rounds) / (1 + c)
totals = np.zeros_like(grid)
reference_loss = 0
for start in range(0, len(points), batch_size):
    losses = points[start : start + batch_size].loss(grid, c)
    reference_loss += softmax(-eta * totals) @ losses
    totals += losses
print(f"over {rounds} rounds: regret {history.regret:.1f}")
print(f"uniform baseline {totals.mean() - history.best_total:.1f}")
print(f"B = {history.learner.bound:.1f}")

assert np.isclose(history.expected.sum(), reference_loss, rtol=0.01)
assert not np.isclose(history.expected.sum(), totals.mean(), rtol=0.01), (
    f"at rounds = {rounds} the learner's loss is within 1% of the uniform "
    "baseline's. Raise rounds"
)

# %% [markdown]
# We do not assert the bound here, because at the default settings even the uniform baseline satisfies it. A learner with an excess loss
# of $\Delta$ per round exceeds $B$ only when
#
# $$T > \frac{H^2 \ln(\tau_{\max}/w)}{2\Delta^2}.$$
#
# On the two-point batch the baseline has $\Delta = 0.3$, and 36 rounds are enough. On the segments, at the default settings, most thresholds
# are nearly as good as the best: $\Delta$ is about 0.03, and it takes some ten thousand rounds.
# [A later page](../beyond/learned_threshold) runs the learner on real features.

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: regret against the horizon on log axes. The learner stays below the bound, while the uniform baseline and the learner with its sign reversed grow linearly and cross it. Right: on the segments, the learner's density starts flat, soon drops the smallest thresholds, and tilts slowly towards the best one."}}
figure, (left, right) = plt.subplots(1, 2)
horizons = np.geomspace(4, 10_000, 40).astype(int)
for sign, style, label in [
    (-1, "C3-.", "sign reversed"),
    (0, "C1--", "uniform baseline"),
    (1, "C0-", "learner"),
]:
    regrets = [compute_exact_regret(horizon, sign) for horizon in horizons]
    left.loglog(horizons, regrets, style, label=label)
left.loglog(horizons, compute_bound(horizons), "k:", label="bound $B$")
left.set(xlabel="horizon $T$", ylabel="expected regret", title="two-point batch")
left.legend()

for round_count, style in [(0, ":"), (rounds // 10, "--"), (rounds, "-")]:
    totals = np.zeros_like(grid)
    if round_count:
        totals = round_count * points[: round_count * batch_size].loss(grid, c)
    density = softmax(-eta * totals) * len(grid) / tau_max
    right.plot(grid, density, style, c="C0", label=f"after {round_count} rounds")
best_tau = points.best_tau(c, tau_max)
right.plot(best_tau, 0, "k^", clip_on=False, zorder=3, label="best in hindsight")
right.set(xlabel=r"threshold $\tau$", ylabel="the learner's density")
right.set(title="two segments", ylim=(0, None))
right.legend()
plt.show()

# %% [markdown]
# ## What to try
#
# - Set `rounds = 1600`. The uniform baseline's regret grows fourfold. How much do the learner's regret and $B$ grow?
# - Set `tau_max = 5`. Why does the learner gain so much more over the baseline?
#
# ```{admonition} Exercise
# Why randomise? *Follow the leader* plays the threshold with the least loss so far, and the larger one in a tie. With
# $\tau \le 2$ and $c = 1$, find batches of one point on which its regret is $T/2$.
# ```
#
# ```{admonition} Solution
# :class: dropdown
# Alternate a point with $(d, \tau_c) = (0, 1)$, which costs 1 when $\tau > 1$, and one with $(1, 3)$, which costs 1 when
# $\tau \le 1$. The leader is always the side that is about to lose, so its total loss is $T$. Any fixed $\tau > 0$ loses $T/2$. Exponential
# weights favour the leader only slightly, and satisfy the bound $B$. Following the leader is safe when the points are independent draws,
# as in [the best threshold on a sample](../beyond/learned_threshold).
# ```

# %% tags=["hide-cell"]
stream = Tradeoff.from_arrays(np.tile([0, 1], 50), np.tile([1, 3], 50))
losses = np.array([stream[[t]].loss([1.5, 0.5], 1) for t in range(100)])
leaders = (losses.cumsum(0) - losses).argmin(1)
run = learn(stream, 1, tau_max=2, width=1, seed=0)
assert losses[np.arange(100), leaders].sum() - run.best_total == 50
assert run.regret < run.learner.bound < 50
