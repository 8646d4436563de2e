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
# # Corollary 6.3: from online to batch
#
# A deployed classifier needs one threshold, not a sequence. **Online-to-batch conversion** provides it: run the learner of
# [Theorem 6.2](theorem_6_2) on validation data, and keep the threshold of one round, chosen uniformly at random. Low regret then
# becomes low **excess loss** $g(\hat\tau) - g(\tau^*)$ on new data.
#
# {cite:t}`balcan2021` bound the excess loss by their regret bound divided by $T$. Our copy has no proof, so the proof and the explicit
# form here are the book's own. As in [Theorem 6.1](theorem_6_1), the paper's $\tau^*$ "maximizes" $g$, and we read it as the minimiser.
#
# ```{prf:corollary} 6.3, a random round's threshold
# :nonumber:
# :label: cor-6-3
# Fix the training set. Let the $T$ validation batches be independent and identically distributed, with $g(\tau) = E\,\ell_t(\tau)$ and
# losses in $[0, H]$. Let $\tau^*$ minimise $g$ on $[0, \tau_{\max}]$, and let $\hat\tau$ be uniform on $\tau_1, \dots, \tau_T$. Write
# $R_T$ for the regret and $\Delta$ for the excess loss, each averaged over the learner's draws and the choice of round. Then over the batches,
#
# $$0 \le E\,\Delta \le \frac{E\,R_T}{T},$$
#
# and with probability at least $1 - \delta$,
#
# $$\Delta \le \frac{R_T}{T} + H\sqrt{\frac{2\ln(1/\delta)}{T}}.$$
#
# Under part 3 of {prf:ref}`the regret bound <thm-6-2>`, both are $O\big(\sqrt{\log(T)/T}\big)$ for a fixed $\delta$.
# ```
#
# ```{prf:proof}
# The idea: $\tau_t$ is chosen before batch $t$ is seen, so that batch gives an unbiased estimate of its loss.
#
# Let $p_t$ be the density of $\tau_t$, which depends only on earlier batches, and put
#
# $$\begin{aligned}X_t = {}&\int \big[g(\tau) - \ell_t(\tau)\big]\,p_t(\tau)\,d\tau \\ &- \big[g(\tau^*) - \ell_t(\tau^*)\big].\end{aligned}$$
#
# Batch $t$ is independent of the earlier ones, so given them $X_t$ has mean 0: the $X_t$ are martingale differences. Each lies in an
# interval of length $2H$. By the definition of $X_t$, and because the best threshold in hindsight loses no more than $\tau^*$ does,
#
# $$\begin{aligned}T\Delta &= \sum_t \Big[\int \ell_t\,p_t - \ell_t(\tau^*)\Big] + \sum_t X_t \\ &\le R_T + \sum_t X_t.\end{aligned}$$
#
# Taking expectations gives the first claim. By the Azuma–Hoeffding inequality, $\sum_t X_t$ exceeds $H\sqrt{2T\ln(1/\delta)}$ with
# probability at most $\delta$, which gives the second.
# ```

# %% tags=["parameters"]
rounds = 400  # on the segments
batch_size = 4
m = 10  # training points on each segment
c = 1.0
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import sem

from paperbook import pages
from paperlib.abstention.measuring import Neighborhood
from paperlib.abstention.online import learn
from paperlib.abstention.tradeoff import Tradeoff

pages.begin(globals())
assert rounds >= 100, (
    f"a reliable standard error needs rounds ≥ 100, got {rounds}. Raise rounds"
)
rng = np.random.default_rng(seed)

# %% [markdown]
# ## A random round, not the average
#
# Take the two-point batch of [Theorem 6.2](theorem_6_2), whose loss is $\frac12$ on $(1, 2]$ and $(3, 4]$, and 1 elsewhere. Every batch
# is the same, so $\Delta = R_T/T$ exactly. We run the learner five times, choose 80 thresholds from each run, and count the suboptimal
# ones. Each has an excess loss of $\frac12$.

# %%
T = 400
pair = Tradeoff.from_arrays(distance=[1, 3], critical=[2, 4])
repeated = pair[np.tile([0, 1], T)]
runs = [learn(repeated, 2, tau_max=5, width=1, seed=rng) for _ in range(5)]
chosen_taus = [run.pick(rng)[0] for run in runs for _ in range(80)]
excesses = pair.loss(chosen_taus, 1) - 0.5
mean_regret = runs[0].regret / T
print(f"mean excess loss {excesses.mean():.3f}, R_T/T = {mean_regret:.4f}")

suboptimal_count = np.count_nonzero(excesses)
assert pages.is_count_consistent(suboptimal_count, len(excesses), 2 * mean_regret)

# %% [markdown]
# For a convex loss, the average of $\tau_1, \dots, \tau_T$ would do at least as well, by Jensen's inequality. This loss is not convex.
# The average falls between the two optimal pieces, and its excess loss is above even the bound $B/T$ on $R_T/T$.

# %%
average_taus = np.array([run.taus.mean() for run in runs])
average_excesses = pair.loss(average_taus, 1) - 0.5
bound = runs[0].learner.bound / T
print(f"average threshold {average_taus.mean():.1f}")
print(f"its excess loss {average_excesses.mean():.3f}, B/T = {bound:.4f}")
assert mean_regret < bound < average_excesses.min()

# %% [markdown]
# ## With random batches
#
# Attack 1,500 points of the [two segments](figure_4), with $D = 1$ and $r = 2$, and treat them as the whole population. Then $g$ is known
# exactly, and batches are drawn with replacement.
#
# At a few hundred rounds the Azuma–Hoeffding term is so large that any threshold would pass. We therefore test the proof's sharper
# steps, on the thresholds that were drawn. The mean of $X_t$ must be within four standard errors of zero, and the excess loss at most
# $R_T/T$ plus four standard errors. The conversion is valid for any learner, even one that learns nothing. So at the default
# settings, that limit must also be below the uniform baseline's excess loss.


# %%
def sample_points(count):
    labels = np.repeat([0, 1], count)
    positions = rng.random(2 * count) + 3 * labels
    return np.column_stack([positions, np.zeros(2 * count)]), labels


def measure_conversion(population, rows, taus, c, tau_max):
    """Return the excess loss, R_T/T and each X_t. `rows` is [T, b]."""
    best_tau = population.best_tau(c, tau_max)
    steps = zip(rows, taus, strict=True)
    losses = np.array([population[row].loss([t, best_tau], c) for row, t in steps])
    excesses = population.loss(taus, c) - population.loss(best_tau, c)
    stream = population[rows.ravel()]
    mean_regret = losses[:, 0].mean() - stream.loss(stream.best_tau(c, tau_max), c)
    return excesses.mean(), mean_regret, excesses - (losses[:, 0] - losses[:, 1])


population = Neighborhood(*sample_points(m)).measure(*sample_points(750), seed=seed)
least_loss = population.loss(population.best_tau(c, tau_max=1), c)
rows = rng.integers(len(population), size=(rounds, batch_size))
history = learn(population[rows.ravel()], batch_size, 1, c, seed=rng)
excess, mean_regret, X = measure_conversion(population, rows, history.taus, c, 1)
limit = mean_regret + 4 * sem(X)
baseline_excess = population.compute_mean_loss(0, 1, c) - least_loss
print(f"least g {least_loss:.3f}; over {rounds} rounds, excess loss {excess:.3f}")
print(f"R_T/T = {mean_regret:.3f}, limit {limit:.3f}")
print(f"uniform baseline's excess loss {baseline_excess:.3f}")

assert abs(X.mean()) < 4 * sem(X)
assert excess <= limit
if (batch_size, m, c) == (4, 10, 1) and rounds >= 400:
    assert limit < baseline_excess
pages.verdict(
    "checked numerically",
    "The threshold of a uniformly random round of the online learner has an "
    "expected excess loss of at most its regret divided by the number of rounds.",
    source="abstention",
    location="§6, Corollary 6.3",
    ours=f"Over {rounds:,} rounds the excess loss is {excess:.3f}, and the regret "
    f"per round is {mean_regret:.3f}. A uniformly random threshold has an excess "
    f"loss of {baseline_excess:.3f}.",
    note=f"The check allows four standard errors, which is {4 * sem(X):.3f}. As "
    "for Theorem 6.2, only the rate in the number of rounds is confirmed.",
)

# %% [markdown]
# The order of play matters. Draw the two points of the first example one at a time, at random, and let a learner fit its threshold to
# each point *before* incurring that point's loss. This is data leakage. The learner loses nothing, so its regret is negative, but that
# says nothing about new data, and both checks fail.

# %%
rows = rng.integers(2, size=(T, 1))
leaked_taus = [pair[row].best_tau(1, tau_max=5) for row in rows]
excess, mean_regret, X = measure_conversion(pair, rows, leaked_taus, 1, 5)
print(f"with leakage: excess loss {excess:.3f}, R_T/T = {mean_regret:.3f}")

assert abs(X.mean()) > 4 * sem(X)
assert excess > mean_regret + 4 * sem(X)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Two loss curves, each above a histogram of the thresholds drawn. Left: the draws concentrate at two separate minima, and their average lands on the maximum between. Right: on the segments the draws concentrate around the one minimum."}}
layout = {"sharex": "col", "height_ratios": (2, 1), "figsize": (7.5, 4)}
figure, panels = plt.subplots(2, 2, **layout)
for (top, bottom), points, cost, tau_max, taus, title in [
    (panels[:, 0], pair, 1, 5, runs[0].taus, "two-point batch"),
    (panels[:, 1], population, c, 1, history.taus, "two segments"),
]:
    grid = np.linspace(0, tau_max, 1001)
    top.plot(grid, points.loss(grid, cost), label="$g$")
    compute_mean_loss = points.loss(taus, cost).mean()
    top.axhline(
        compute_mean_loss, color="C2", ls="--", label="a random round's mean loss"
    )
    average_loss = points.loss(taus.mean(), cost)
    top.plot(taus.mean(), average_loss, "kX", ms=8, label="the average threshold")
    top.set(title=title, ylabel="loss", ylim=(0, 1.1 * max(cost, 1)))
    bottom.hist(taus, np.linspace(0, tau_max, 26), color="0.6")
    bottom.set(xlabel=r"threshold $\tau$", ylabel="rounds")
figure.legend(*top.get_legend_handles_labels(), loc="outside upper center", ncols=3)
plt.show()

# %% [markdown]
# On the segments $g$ is nearly convex, and averaging does no harm. A random round's guarantee does not depend on the shape of $g$.
#
# ## What to try
#
# - Set `rounds = 1600`. Does the excess loss halve?
# - Set `batch_size = 1`. Each round sees a quarter of the data. Why does the excess loss change so little?
