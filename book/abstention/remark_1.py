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
# # Remark 1: learning against a biased adversary
#
# A real adversary's subspace need not be uniformly distributed. This page shows that the online learner needs no model of the bias, and that
# the bias enters its regret bound only through logarithms.
#
# As in [Theorem 5.2](theorem_5_2), the adversary is **$\kappa$-bounded** if, at every test point, its subspace has density at most $\kappa$
# relative to the uniform distribution. (In the paper's Theorem 6.2 the same letter bounds the density of the *data*.)
# {cite:t}`balcan2021` remark that their results on learning $\tau$ extend to such an adversary. They refer to a Corollary H.3, which our
# copy lacks, so this statement and its proof are the book's own.
#
# ```{prf:proposition} Remark 1, a κ-bounded adversary
# :nonumber:
# :label: prop-remark-1
# Replace the uniform adversary by a $\kappa$-bounded one, in the validation batches and at test time alike.
#
# 1. The abstention rate is unchanged, and the robust error grows by a factor of at most $\kappa$.
# 2. Parts 1 and 2 of {prf:ref}`the regret bound <thm-6-2>` are unchanged, and so is [Corollary 6.3](corollary_6_3).
# 3. Part 3 holds with $\kappa K$ in place of $K$. With the narrower width $w = \tau_{\max}/(\kappa\sqrt T)$, the losses are $(w, J)$-dispersed with
#
#    $$J = 4bK\tau_{\max}\sqrt T + \ln\frac{\lceil \kappa\sqrt T\rceil}{\delta},$$
#
#    and the expected regret is at most
#
#    $$H\left(\sqrt{\tfrac T2 \ln\big(\kappa\sqrt T\big)} + J\right).$$
# ```
#
# ```{prf:proof}
# The idea: no event becomes more than $\kappa$ times as likely.
#
# Fix a test point, and let $f \le \kappa$ be the density of its subspace. With $E$ and $P$ taken under the uniform distribution, a set
# $\mathcal A$ of subspaces has probability
#
# $$E[f\,\mathbf 1_{\mathcal A}] \le \kappa\,P(\mathcal A).$$
#
# 1. Take for $\mathcal A$ the subspaces with $\tau_c < \tau$, and average over test points. The distance $d$ does not depend on the subspace.
# 2. Those proofs never use the distribution of the subspace.
# 3. Take for $\mathcal A$ the subspaces whose $\tau_c$ is in a given interval. This shows that $\tau_c$ has density at most $\kappa K$. A loss
#    then has a discontinuity in an interval of width $w$ with probability at most $p = 2b\kappa Kw$. Dividing $w$ by $\kappa$ restores the
#    uniform adversary's $p$, and changes only $\ln(\tau_{\max}/w)$ and the number of intervals.
# ```

# %% tags=["parameters"]
kappa = 4.0
m = 10  # training points on each segment
c = 1.0
seed = 0

# %%
from functools import cache

import matplotlib.pyplot as plt
import numpy as np

from paperbook import pages
from paperlib.abstention.neighbors import AbstainingNeighbors
from paperlib.abstention.online import learn
from paperlib.abstention.subspaces import random_subspaces
from paperlib.abstention.tradeoff import Tradeoff

pages.begin(globals())
rng = np.random.default_rng(seed)

# %% [markdown]
# ## The factor κ is attained
#
# Take the [two segments](figure_4), with $D = 1$ and $r = 2$. The worst $\kappa$-bounded adversary keeps its line within $\pi/(2\kappa)$ of
# their axis. For $\tau \le r/2$, its attack on a test point at distance $L$ from the other class's training points succeeds with probability
#
# $$\min\Big(1,\; \kappa\cdot\frac2\pi\arcsin\frac\tau L\Big).$$
#
# Dispersion needs the factor to hold on each interval, so we count the exact attack's critical thresholds in five intervals. At
# $\kappa = 4$ the counts must reject the formula without $\kappa$.

# %%
ROUNDS = 500
BATCH_SIZE = 4
TAU_MAX = 1.0


def sample_points(labels):
    positions = rng.random(len(labels)) + 3 * labels
    return np.column_stack([positions, np.zeros(len(labels))]), labels


model = AbstainingNeighbors().fit(*sample_points(np.repeat([0, 1], m)))
queries, labels = sample_points(rng.integers(2, size=ROUNDS * BATCH_SIZE))


@cache
def run_attack(kappa):
    lines = random_subspaces(len(labels), 2, 1, seed, kappa=kappa, toward=[1, 0])
    attack = model.attack(queries, labels, lines)
    distance, _ = model.nearest(queries)
    return Tradeoff.from_arrays(distance, attack.critical_tau, rival=attack.rival)


def compute_robust_error(taus, kappa, L):
    uniform_errors = 2 / np.pi * np.arcsin(taus[:, None] / L)
    return np.minimum(1, kappa * uniform_errors).mean(1)


def matches_formula(points, kappa):
    edges = np.linspace(0, TAU_MAX, 6)
    counts, _ = np.histogram(points.critical, edges)
    probabilities = np.diff(compute_robust_error(edges, kappa, points.rival))
    return pages.is_count_consistent(counts, len(points), probabilities)


uniform = run_attack(1.0)
biased = run_attack(kappa)
for name, points in [("uniform", uniform), (f"κ = {kappa:g}", biased)]:
    print(f"{name}: E_adv(0.5) = {points.robust_error(0.5):.3f}")

assert matches_formula(uniform, 1)
assert matches_formula(biased, kappa)
assert not matches_formula(run_attack(4.0), 1)

# %% [markdown]
# Until that probability reaches 1, the loss is $\kappa\,(\mathcal E_{\rm adv} + \frac{c}{\kappa}\mathcal D_{\rm nat})$, with the uniform
# adversary's $\mathcal E_{\rm adv}$. So the bias is equivalent to dividing the rejection cost by $\kappa$. In [Theorem 6.1](theorem_6_1),
# $\beta$ becomes $\beta/\kappa$, and the best threshold decreases.
#
# ## The same learner
#
# The learner sees the adversary's own subspaces in its batches, so only its width $w$ depends on $\kappa$. We measure its regret against
# the best of 200 intervals of width $w$, whose mean losses have a closed form. That regret must be at most the $B$ of
# [Theorem 6.2](theorem_6_2). At $\kappa = 4$ and $c = 1$, the uniform baseline's must exceed it.


# %%
@cache
def run_learner(kappa, c):
    """Return the history, its regret and the uniform baseline's regret."""
    points = run_attack(kappa)
    width = TAU_MAX / (kappa * np.sqrt(ROUNDS))
    history = learn(points, BATCH_SIZE, TAU_MAX, c, width=width, seed=seed)
    starts = np.linspace(0, TAU_MAX - width, 200)
    best_total = ROUNDS * min(
        points.compute_mean_loss(low, width, c) for low in starts
    )
    baseline_total = ROUNDS * points.compute_mean_loss(0, TAU_MAX, c)
    return history, history.expected.sum() - best_total, baseline_total - best_total


history, regret, baseline_regret = run_learner(kappa, c)
bound = (1 + c) * np.sqrt(ROUNDS / 2 * np.log(kappa * np.sqrt(ROUNDS)))
print(f"regret {regret:.1f}, uniform baseline {baseline_regret:.1f}")
print(f"B = {bound:.1f}")
assert np.isclose(history.learner.bound, bound)
assert regret <= bound

fixed_history, regret, baseline_regret = run_learner(4.0, 1.0)
bound = fixed_history.learner.bound
assert regret <= bound < baseline_regret
pages.verdict(
    "checked numerically",
    "The guarantees for learning the threshold τ online extend to an adversary "
    "whose subspace has a bounded density.",
    source="abstention",
    location="§6, Remark 1",
    ours=f"With density at most κ = 4, the regret against the best interval is "
    f"{regret:.1f} over {ROUNDS} rounds, and its bound is {bound:.1f}. Uniformly "
    f"random thresholds have regret {baseline_regret:.1f}.",
    note="The explicit bound is the book's, since our copy lacks the paper's "
    "Corollary H.3.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: measured robust error lies on its formula for the uniform adversary and for the biased one, whose curve is kappa times as steep. Right: the biased adversary's loss has a higher and narrower minimum, and the learner's later draws concentrate there."}}
figure, (left, right) = plt.subplots(1, 2)
taus = np.linspace(0, TAU_MAX, 201)
marked_taus = np.linspace(0, TAU_MAX, 11)
for points, density_bound, style, marker, label in [
    (uniform, 1, "C0--", "C0o", "uniform"),
    (biased, kappa, "C3-", "C3s", rf"$\kappa = {kappa:g}$"),
]:
    errors = compute_robust_error(taus, density_bound, points.rival)
    left.plot(taus, errors, style, label=label)
    left.plot(marked_taus, points.robust_error(marked_taus), marker, markersize=4)
    right.plot(taus, points.loss(taus, c), style, label=label)
left.set(xlabel=r"threshold $\tau$", ylabel="robust error (marks: measured)")
left.legend()
later_taus = history.taus[ROUNDS // 2 :]
bar_style = {"weights": np.full(len(later_taus), 1 / len(later_taus)), "fc": "0.8"}
right.hist(later_taus, taus[::8], label="fraction of later draws", **bar_style)
right.set(xlabel=r"threshold $\tau$", ylabel="loss $g$", ylim=(0, 1.35 * max(c, 1)))
right.legend(loc="upper center")
plt.show()

# %% [markdown]
# ## What to try
#
# - Set `kappa = 16`. The robust error reaches 1 at a small threshold. How much does $B$ grow?
# - Set `kappa = 1`. Why is the uniform baseline's regret so much smaller against the uniform adversary?
