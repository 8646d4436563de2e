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
# # Theorem 5.2: adversaries with bounded density
#
# [Theorem 5.1](theorem_5_1) gives the adversary a uniformly random subspace of feature space, but a real one may favour
# some directions. This page shows that the guarantee degrades in proportion. If no subspace is more than $\kappa$ times as
# likely as under the uniform distribution, the robust error grows by at most the factor $\kappa$.
#
# ```{prf:definition} Bounded adversary
# :label: def-bounded-adversary
# An adversary is **$\kappa$-bounded** if its subspace has density at most $\kappa$ with respect to the uniform
# distribution on $n_3$-dimensional subspaces. The density may depend on the test point and the training set.
# ```
#
# So $\kappa \ge 1$, and $\kappa = 1$ is the uniform adversary. The main text of {cite:t}`balcan2021` does not name the
# reference measure, so this is our reading. The choice matters: with respect to surface area, even the uniform density
# would depend on the dimension.
#
# ```{prf:theorem} 5.2, bounded adversaries
# :nonumber:
# :label: thm-5-2
# In the setting of Theorem 5.1, a $\kappa$-bounded adversary causes at most $\kappa$ times the robust error of the
# uniform one. In particular,
#
# $$\mathcal{E}^x_{\mathrm{adv}} \le \kappa\,m\left(\frac{\sqrt{e}\,\tau}{r\sqrt{1 - n_3/n_2}}\right)^{n_2 - n_3}.$$
#
# The factor is tight: if the uniform adversary succeeds with probability $p$, some $\kappa$-bounded one succeeds with
# probability $\min(1, \kappa p)$.
# ```
#
# The paper states the bound as $O(\kappa\,\mathbf{E})$, where $\mathbf{E}$ is the bound of Theorem 5.1. Our text has no
# proof. The constant 1, the tightness and the proof are the book's own.
#
# ```{prf:proof}
# The idea is a **change of measure**: the set of successful subspaces does not depend on how they are drawn.
#
# *The bound.* Let $W$ be the set of subspaces in which the attack succeeds. Let $\mu$ be the uniform distribution, so that
# $p = \mu(W)$, and let $h \le \kappa$ be the adversary's density. Its success probability is
#
# $$\int_W h \, d\mu \le \kappa\,\mu(W),$$
#
# and Theorem 5.1 bounds $\mu(W)$.
#
# *Tightness.* Put as much density on $W$ as is allowed. If $\kappa p \ge 1$, take $h = 1/p$ on $W$ and 0 elsewhere.
# Otherwise take $h = \kappa$ on $W$, and $h = (1 - \kappa p)/(1 - p) \le 1$ elsewhere. Both integrate to 1, and they give
# $W$ the probabilities 1 and $\kappa p$.
# ```
#
# The change of measure uses nothing about Algorithm 1, so it applies to any probability over subspaces.
# [Remark 1](remark_1) uses it again.

# %% tags=["parameters"]
kappa = 10.0
n2 = 6
n3 = 4
tau = 0.07  # the other-class point is at distance 1
draws = 1000  # subspaces for the exact attack
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np

from paperbook import pages
from paperlib.abstention.neighbors import AbstainingNeighbors
from paperlib.abstention.subspaces import (
    compute_hit_probability,
    compute_robust_error_bound,
    random_subspaces,
)

pages.begin(globals())
assert 1 <= n3 < n2, f"set n3 in [1, n2 - 1], got {n3=}, {n2=}"
assert 0 < tau <= 0.5, (
    f"set tau in (0, 0.5], so that the two classes' balls are disjoint, got {tau=}"
)
rng = np.random.default_rng(seed)

# %% [markdown]
# ## In the plane
#
# Put a same-class point at $x = 0$ and an other-class point at $e_1$, with $\tau = 0.1$. A line at angle $\theta$ to $e_1$
# succeeds when $|\sin\theta| < \tau$. A uniform line has $\theta$ uniform within $\pm\pi/2$, so
# $p = \frac{2}{\pi}\arcsin\tau$. A line that is uniform within $\pm\pi/8$ has $\kappa = 4$. The exact attack's success
# rate must agree with $4p$, and reject $p$.


# %%
def attack_origin(directions, threshold):
    """Return whether the exact attack on the origin succeeds in each subspace."""
    count, dimension = directions.shape[:2]
    points = [np.zeros(dimension), np.eye(dimension)[0]]
    model = AbstainingNeighbors().fit(points, [0, 1])
    queries = np.zeros((count, dimension))
    return model.critical_tau(queries, np.zeros(count, int), directions) < threshold


trial_count = 1000
angles = rng.uniform(-np.pi / 8, np.pi / 8, trial_count)
lines = np.column_stack([np.cos(angles), np.sin(angles)])
line_successes = attack_origin(lines, 0.1)
p = 2 / np.pi * np.arcsin(0.1)
print(f"p = {p:.6f}, 4p = {4 * p:.6f}, success rate {line_successes.mean():.3f}")

assert np.isclose(compute_hit_probability(0.1, 2, 1), p)
assert pages.is_count_consistent(line_successes.sum(), trial_count, 4 * p)
assert not pages.is_count_consistent(line_successes.sum(), trial_count, p)

# %% [markdown]
# ## In any dimension
#
# Against one other-class point, an optimal $\kappa$-bounded adversary is uniform on the fraction $1/\kappa$ of subspaces
# that pass nearest to it. `random_subspaces` samples that distribution, and its success probability must be
# $\min(1, \kappa p)$. As a control, we concentrate the same distribution around a random vector. That mixture is uniform
# again, so its success probability must be $p$.

# %%
p = compute_hit_probability(tau, n2, n3)
optimal_probability = min(1, kappa * p)
bound = min(1, kappa * compute_robust_error_bound(tau, 2, n2, n3))
target = np.eye(n2)[0]
random_targets = rng.standard_normal((draws, n2))
targeted_bases = random_subspaces(draws, n2, n3, rng, kappa=kappa, toward=target)
control_bases = random_subspaces(
    draws, n2, n3, rng, kappa=kappa, toward=random_targets
)
targeted_successes = attack_origin(targeted_bases, tau)
control_successes = attack_origin(control_bases, tau)
print(f"targeted: success rate {targeted_successes.mean():.3f}", end=", ")
print(f"min(1, κp) = {optimal_probability:.4f}")
print(f"control: success rate {control_successes.mean():.3f}, p = {p:.4f}")
print(f"Theorem 5.2: {bound:.3f} (capped at 1)")

assert pages.is_count_consistent(
    targeted_successes.sum(), draws, optimal_probability
)
assert pages.is_count_consistent(control_successes.sum(), draws, p)
assert optimal_probability <= bound
pages.verdict(
    "checked numerically",
    "An adversary whose subspace has density at most κ raises the bound on the "
    "robust error by a factor of O(κ).",
    source="abstention",
    location="§5.1, Theorem 5.2",
    ours=f"At κ = {kappa:g}, the optimal adversary's success rate is "
    f"{targeted_successes.mean():.3f}, against min(1, κp) = "
    f"{optimal_probability:.3f}, where p = {p:.4f} is the uniform adversary's.",
    note="We take the density relative to the uniform distribution. The page "
    "proves that the factor is then at most κ, and that this is tight.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: a fan of lines through x, aimed at an other-class point; the solid ones cross the small disc around it and the dotted ones miss. Right: on log axes the best adversary's success rises in proportion to kappa until it reaches one, simulated dots lie on that line, and the theorem's bound lies above it."}}
figure, (left, right) = plt.subplots(1, 2)
plotted_indices = np.argsort(angles)[20::40]
for is_success, style, label in [
    (True, "C3-", "succeeds"),
    (False, "C0:", "fails"),
]:
    indices = plotted_indices[line_successes[plotted_indices] == is_success]
    segments = np.multiply.outer([-0.3, 1.3], lines[indices])
    artists = left.plot(segments[..., 0], segments[..., 1], style, linewidth=0.9)
    plt.setp(artists[:1], label=label)
circle_style = {"fill": False, "color": "black", "linewidth": 1.4, "zorder": 3}
left.add_patch(plt.Circle((1, 0), 0.1, **circle_style))
left.plot(0, 0, "ko", label="$x$")
left.plot(1, 0, "kX", label="other class")
left.set(aspect="equal", ylim=(-0.55, 0.75), title=r"the plane, $\kappa = 4$")
left.legend(loc="upper left", ncols=2, columnspacing=1)

max_kappa = 4 / max(p, 1e-9)
kappas = np.geomspace(1, max_kappa, 200)
bounds = np.minimum(1, kappas * compute_robust_error_bound(tau, 2, n2, n3))
right.loglog(kappas, np.minimum(1, kappas * p), label=r"$\min(1, \kappa p)$")
right.plot(kappas, bounds, "--", label="Theorem 5.2")
simulated_kappas = np.geomspace(1, max_kappa, 9)
hit_rates = []
for value in simulated_kappas:
    bases = random_subspaces(4000, n2, n3, rng, kappa=value, toward=target)
    squared_distances = 1 - (bases[:, 0] ** 2).sum(1)
    # A rate of 0 cannot be plotted on a log axis.
    hit_rates.append(np.mean(squared_distances < tau**2) or np.nan)
right.plot(simulated_kappas, hit_rates, "ko", markersize=4, label="simulated")
right.set(xlabel=r"$\kappa$", ylabel="robust error")
right.set_title(rf"$n_2 = {n2}$, $n_3 = {n3}$, $\tau/r = {tau}$")
right.legend(loc="lower right")
plt.show()

# %% [markdown]
# ## The cost to the defender
#
# The bound is proportional to $\kappa\,\tau^{n_2 - n_3}$, so multiplying $\tau$ by $\kappa^{-1/(n_2 - n_3)}$ restores the
# bound of Theorem 5.1. In high dimension that is a small change, even for a large $\kappa$.

# %%
scale = 1e6 ** (-1 / 511)
print(f"n2 = 512, n3 = 1, κ = 1,000,000: τ shrinks by {1 - scale:.1%}")
original_bound = compute_robust_error_bound(0.58, 50_000, 512, 1)
scaled_bound = compute_robust_error_bound(0.58 * scale, 50_000, 512, 1)
assert np.isclose(1e6 * scaled_bound / original_bound, 1)

# %% [markdown]
# The same fact limits the theorem. In high dimension, even a wide cone of directions has a tiny uniform probability, so an
# adversary confined to it has an enormous $\kappa$. One that *chooses* its direction, as a gradient attack on pixels does,
# has no finite $\kappa$.
#
# ## What to try
#
# - Set `n2 = 8`. At which $\kappa$ does the solid curve reach 1?
#
# ```{admonition} Exercise
# What is the least $\kappa$ with which an adversary always succeeds against one other-class point? Find it for $n_2 = 6$,
# $n_3 = 4$ and $\tau/r = 0.07$, and then for a line among 512 features with $\tau/r = \tfrac12$.
# ```
#
# ```{admonition} Solution
# :class: dropdown
# It succeeds with probability $\min(1, \kappa p)$, so it needs $\kappa = 1/p$, with $p$ from {prf:ref}`lem-passing-near`. In
# the first case $p = 1 - (1 - 0.07^2)^2$, and $\kappa \approx 102$. In the second, $p$ is below $2^{-511}$, and $\kappa$
# exceeds $10^{155}$. Read $\log_2\kappa$ as the number of bits of control that the adversary has over its direction: it
# needs about one for each feature.
# ```

# %% tags=["hide-cell"]
assert np.isclose(compute_hit_probability(0.07, 6, 4), 1 - (1 - 0.07**2) ** 2)
assert round(1 / compute_hit_probability(0.07, 6, 4)) == 102
assert 1e155 < 1 / compute_hit_probability(0.5, 512, 1) < 1e156
