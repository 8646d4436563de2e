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
# # The threat model, and an exact attack
#
# A robustness guarantee is only as meaningful as its threat model. An encoder can turn a small perturbation of its
# input into a [large perturbation of its features](figure_1), so {cite:t}`balcan2021` (§3.1) let the adversary move the
# features any distance, but only within a random subspace. This page defines that adversary, and computes its optimal
# attack exactly. A measured robust error therefore never depends on the strength of a heuristic search.
#
# ```{prf:definition} Random feature subspace attack
# :label: def-subspace-attack
# A fixed encoder $F$ maps inputs to features in $\mathbb R^{n_2}$. Write $x$ for the features of a test input, and $y$
# for its label. A linear subspace $S$ of dimension $n_3$ is drawn uniformly, independently of all else. The adversary
# knows $S$, $x$, $y$ and the classifier $f$, and picks any point $e$ of $x + S$. The attack **succeeds** if $f(e)$ is a
# label other than $y$. An abstention is not a success.
#
# Three probabilities, over test points and subspaces, describe $f$:
#
# - the **natural error** $\mathcal E_{\rm nat}$, that $f(x)$ is a wrong label;
# - the **robust error** $\mathcal E_{\rm adv}$, that $f(e)$ is a wrong label for some $e \in x + S$;
# - the **abstention rate** $\mathcal D_{\rm nat}$, that $f$ abstains at $x$.
# ```
#
# *Uniformly* means that no rotation changes the distribution of $S$. The span of $n_3$ independent standard normal
# vectors has that distribution. The adversary may pick $e = x$, so $\mathcal E_{\rm adv} \ge \mathcal E_{\rm nat}$ by
# definition. Every guarantee in this part is about this adversary, and none covers worst-case changes to pixels.
#
# ## One number decides the attack
#
# [Algorithm 1](algorithm_1) returns the label of the nearest training point if that is nearer than $\tau$, and otherwise
# abstains. Let $z_1, \dots, z_m$ be the training features that remain after it removes outliers. Call $z_i$ a
# **same-class point** if its label is $y$, and an **other-class point** if not. The **Voronoi cell** of $z_i$ is the set
# of points to which no training point is nearer than $z_i$. Cells include their boundaries, so ties count for the
# adversary, and the robust error below is an upper bound for every way of breaking them.
#
# ```{prf:definition} Critical threshold
# :label: def-critical-threshold
# Let $W$ be the part of $x + S$ that lies in the Voronoi cells of other-class points, and let
# $d(e) = \min_i \|e - z_i\|$. The **critical threshold** is
#
# $$\tau_c(x, S) = \inf_{e \in W} d(e),$$
#
# which is $\infty$ if $W$ is empty.
# ```
#
# The paper's §7.1 says that a convex program gives the exact attack, and refers to an appendix that our text lacks. The
# critical threshold, the next theorem and its proof are the book's own.
#
# ```{prf:theorem} The exact attack
# :label: thm-exact-attack
# The attack can succeed if and only if $\tau > \tau_c$.
#
# Let the columns of $Q$ be an orthonormal basis of $S$, and put
#
# $$\begin{aligned}
# a_i &= Q^\top(z_i - x), \\
# s_i &= \|z_i - x\|^2, \\
# h_i^2 &= s_i - \|a_i\|^2 .
# \end{aligned}$$
#
# For each other-class point $i$, consider the quadratic program in $t \in \mathbb R^{n_3}$
#
# $$\begin{aligned}
# \text{minimise}\quad & \|t - a_i\|^2 + h_i^2 \\
# \text{subject to}\quad & 2(a_j - a_i)^\top t \le s_j - s_i ,
# \end{aligned}$$
#
# with one constraint for each same-class point $j$. An infeasible program has the value $\infty$. Then $\tau_c^2$ is the
# least of these programs' values.
# ```
#
# ```{prf:proof}
# The classifier predicts a wrong label at $e$ exactly when $e \in W$ and $d(e) < \tau$. Such a point exists exactly when
# the infimum of $d$ over $W$ is below $\tau$. That is the first statement.
#
# *What the program means.* Each point of $x + S$ is $e = x + Qt$ for one $t$. Since $Q^\top Q = I$,
#
# $$\begin{aligned}
# \|e - z_i\|^2 &= \|t\|^2 - 2a_i^\top t + s_i \\
# &= \|t - a_i\|^2 + h_i^2 .
# \end{aligned}$$
#
# So the objective is the squared distance from $e$ to $z_i$. In a difference of two squared distances $\|t\|^2$ cancels,
# so constraint $j$ says that $z_i$ is at least as near as $z_j$. Let $v$ be the least value of the programs.
#
# *First, $v \le \tau_c^2$.* If $e \in W$, some other-class $z_i$ is nearest. Then $t$ is feasible for program $i$, with
# objective $d(e)^2$.
#
# *Second, $\tau_c^2 \le v$.* If $t$ is feasible for program $i$, no same-class point is nearer than $z_i$. So the nearest
# point is $z_i$ or another other-class point. In both cases $e \in W$ and $d(e) \le \|e - z_i\|$.
# ```
#
# One attack thus serves every threshold: $\mathcal E_{\rm adv}(\tau) = P(\tau_c < \tau)$. And $h_i$ is the distance from
# $z_i$ to $x + S$, so $h_i^2$ is a lower bound on program $i$. The library skips every program whose bound exceeds the
# best value so far.

# %% tags=["parameters"]
n2 = 6
n3 = 2  # at most 3, for the brute-force check
m = 18  # training points, in three classes
tau = 2.0
queries = 400  # test points
seed = 0

# %%
from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.distance import cdist

from paperbook import pages
from paperlib.abstention.neighbors import AbstainingNeighbors
from paperlib.abstention.subspaces import random_subspaces
from paperlib.abstention.tradeoff import Tradeoff

pages.begin(globals())
assert 1 <= n3 <= min(3, n2), f"set n3 in [1, min(3, n2)], got {n3=}, {n2=}"
assert 6 <= m <= 45, f"set m in [6, 45] for the brute-force check, got {m=}"
rng = np.random.default_rng(seed)

# %% [markdown]
# ## The library solves these programs
#
# Take three Gaussian classes, and one subspace for each test point. A program's solution is the projection of $a_i$ onto
# the intersection of at most $n_3$ constraint hyperplanes, its **active set**. The brute-force solver below tries every
# active set. The library must agree with it.

# %%
centers = 1.2 * rng.standard_normal((3, n2))
train_labels = np.arange(m) % 3
test_labels = np.arange(queries) % 3
train_points = centers[train_labels] + 0.6 * rng.standard_normal((m, n2))
test_points = centers[test_labels] + 0.6 * rng.standard_normal((queries, n2))
bases = random_subspaces(queries, n2, n3, rng)

model = AbstainingNeighbors(tau).fit(train_points, train_labels)
attack = model.attack(test_points, test_labels, bases)
critical_taus = attack.critical_tau


def solve_by_enumeration(x, y, basis):
    """Return the critical threshold, by enumerating each program's active sets."""
    a = (train_points - x) @ basis
    s = np.square(train_points - x).sum(1)
    is_same_class = train_labels == y
    minimum = np.inf
    for i in np.flatnonzero(~is_same_class):
        normals = 2 * (a[is_same_class] - a[i])
        limits = s[is_same_class] - s[i]
        violations = normals @ a[i] - limits
        candidates = [a[i, None]]
        for size in range(1, min(n3, len(limits)) + 1):
            active = np.array(list(combinations(range(len(limits)), size)))
            steps = np.linalg.pinv(normals[active]) @ violations[active, None]
            candidates.append(a[i] - steps[..., 0])
        t = np.concatenate(candidates)
        t = t[(t @ normals.T <= limits + 1e-7).all(1)]
        objectives = np.square(t).sum(1) - 2 * t @ a[i] + s[i]
        minimum = min(minimum, objectives.min(initial=np.inf))
    return np.sqrt(max(minimum, 0))


expected = list(map(solve_by_enumeration, test_points[:15], test_labels, bases))
assert np.allclose(critical_taus[:15], expected, atol=1e-6)

# %% [markdown]
# ## The programs describe the classifier
#
# The next check uses no program. The adversarial point that the attack returns must lie in $x + S$, and its nearest
# neighbour must be an other-class point at distance $\tau_c$. No point of a random search may do better.

# %%
perturbations = (attack.point - test_points)[..., None]
assert np.allclose(bases @ (bases.mT @ perturbations), perturbations)

is_finite = np.isfinite(critical_taus)
distances = cdist(attack.point[is_finite], train_points)
assert (train_labels[distances.argmin(1)] != test_labels[is_finite]).all()
assert np.allclose(distances.min(1), critical_taus[is_finite], rtol=1e-3, atol=1e-3)

for index, x in enumerate(test_points):
    samples = x + 3 * rng.standard_normal((500, n3)) @ bases[index].T
    distances = cdist(samples, train_points)
    is_misclassified = train_labels[distances.argmin(1)] != test_labels[index]
    assert (distances[is_misclassified] >= critical_taus[index] - 1e-9).all()
pages.verdict(
    "checked numerically",
    "The optimal subspace attack on the abstaining nearest-neighbour classifier "
    "can be computed exactly, by convex programs in n3 variables.",
    source="abstention",
    location="§7.1",
    ours=f"At n2 = {n2} and n3 = {n3}, the programs match brute force on "
    f"{len(expected)} test points, and no random search beats them on {queries}.",
    note="The programs are the book's. Our text lacks the paper's appendix.",
)

# %% [markdown]
# The three rates follow from $d(x)$ and $\tau_c$. They must match what `predict` returns at the test points and at the
# adversarial points.

# %%
nearest_distances, nearest_indices = model.nearest(test_points)
is_misclassified = train_labels[nearest_indices] != test_labels
tradeoff = Tradeoff.from_arrays(nearest_distances, critical_taus, is_misclassified)


def measure_error(features):
    """Return the fraction of wrong predictions. An abstention is not one."""
    predictions = model.predict(features)
    is_predicted = predictions != model.abstain_label_
    return np.mean(is_predicted & (predictions != test_labels))


print(f"τ = {tau:g}, n3 = {n3}, on {queries} test points")
print(f"E_nat = {tradeoff.natural_error(tau):.4f}")
print(f"E_adv = {tradeoff.robust_error(tau):.4f}")
print(f"D_nat = {tradeoff.abstention(tau):.4f}")

is_abstention = model.predict(test_points) == model.abstain_label_
assert np.isclose(tradeoff.abstention(tau), is_abstention.mean())
assert np.isclose(tradeoff.natural_error(tau), measure_error(test_points))
assert np.isclose(tradeoff.robust_error(tau), measure_error(attack.point))
assert measure_error(attack.point) >= measure_error(test_points)

# %% tags=["hide-input"] mystnb={"image": {"alt": "The three rates against the threshold. Abstention falls from one to zero. Robust error rises from zero towards one, and stays above natural error."}}
figure, axes = plt.subplots(figsize=(7.5, 2.8))
taus = np.linspace(0, 2.5 * nearest_distances.max(), 400)
for compute_rate, line_style, label in [
    (tradeoff.robust_error, "-", r"robust error $\mathcal{E}_{\rm adv}$"),
    (tradeoff.abstention, "--", r"abstention $\mathcal{D}_{\rm nat}$"),
    (tradeoff.natural_error, "-.", r"natural error $\mathcal{E}_{\rm nat}$"),
]:
    axes.plot(taus, compute_rate(taus), line_style, label=label)
axes.axvline(tau, color="grey", linestyle=":", label=f"τ = {tau:g}")
axes.set(xlabel="threshold τ", ylabel="fraction of test points", xlim=(0, taus[-1]))
figure.legend(loc="outside upper center", ncols=4)
plt.show()

# %% [markdown]
# This is the risk–coverage trade-off under attack: as $\tau$ grows, the abstention rate falls and the robust error rises.
#
# ## Two small cases that need care
#
# For $n_3 = 1$, each constraint is a half-line, so each program's feasible set is an interval. The optimal $t$ is the
# point of that interval nearest to $a_i$.
#
# The authors' released script (`n3_1_robust_accuracy.py` in `dravyanshsharma/adversarial-contrastive`, commit
# `d65eb10`) builds these intervals too. It has two bugs, which act in opposite directions. In both cases below, $x$ is
# the origin, its label is A, the line is the first axis and $\tau = 2$.
#
# 1. **A false positive: A at $(0, 1)$, B at $(0.1, 1.5)$.** The script counts any non-empty interval as a success, without
#    testing that it comes within $\tau$ of the other-class point. Here B is nearest only far away, where the classifier
#    abstains.
# 2. **A false negative: A at $(0, 1)$ and $(0.5, 1)$, B at $(-1, 1.5)$.** The script stores a half-line $(-\infty, p]$
#    with $+\infty$ as its left end, so two of them never intersect. Here it finds no attack, though one exists.
#
# These cases are no evidence against the paper's [Table 1](table_1). As committed, the script attacks 100 test points
# and tries neither $\tau = 2$ nor $\tau = 3$, so those settings did not produce the table. We do not know which code did,
# and we have not measured the bugs' effect on real features.
#
# The cell solves each case in three ways: by the interval, by the library, and by classifying points all along the line.
# Its last four assertions restate the script's logic, and show that it reaches the opposite conclusion.

# %%
cases = [[(0, 1), (0.1, 1.5)], [(0, 1), (0.5, 1), (-1, 1.5)]]  # B is last.
positions = np.linspace(-10, 10, 2001)
line_points = np.outer(positions, [1, 0])


def compute_feasible_interval(case, left_end=-np.inf):
    """Return (low, high), where B is nearest. It is empty if low > high."""
    a = np.array(case)[:, 0]
    s = np.square(case).sum(1)
    low = -np.inf
    high = np.inf
    for a_j, s_j in zip(a[:-1], s[:-1], strict=True):
        boundary = (s_j - s[-1]) / (2 * (a_j - a[-1]))
        if a_j > a[-1]:
            low = max(low, left_end)
            high = min(high, boundary)
        else:
            low = max(low, boundary)
    return low, high


case_taus = []
case_successes = []
for case in cases:
    case_model = AbstainingNeighbors(2).fit(case, ["A"] * (len(case) - 1) + ["B"])
    [tau_c] = case_model.critical_tau([[0, 0]], ["A"], [[1, 0]])
    low, high = compute_feasible_interval(case)
    a_b, h_b = case[-1]
    is_success = "B" in case_model.predict(line_points)
    print(f"B is nearest on [{low:.3f}, {high:.3f}]", end=", ")
    print(f"τ_c = {tau_c:.4f}, success: {is_success}")

    assert np.isclose(tau_c, np.hypot(np.clip(a_b, low, high) - a_b, h_b))
    assert is_success == (tau_c < 2)
    assert tau_c > h_b + 1e-3  # The distance to the line is only a lower bound.
    case_taus.append(tau_c)
    case_successes.append(is_success)

assert np.allclose(case_taus, [6.3789, 1.5052], atol=1e-4)
assert np.less(*compute_feasible_interval(cases[0]))
assert not case_successes[0]
assert np.greater(*compute_feasible_interval(cases[1], left_end=np.inf))
assert case_successes[1]
pages.verdict(
    "checked numerically",
    "The interval logic of the abstention paper's released attack script can "
    "report an attack that does not exist, and miss one that does.",
    source="book",
    ours=f"At τ = 2, it reports success where the critical threshold is "
    f"{case_taus[0]:.4f}, and failure where it is {case_taus[1]:.4f}.",
    note="We restate the logic and do not run the script. Its committed settings "
    "are not Table 1's, and the effect on real features is not measured.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Distance to the nearest A and to B along the line, in the two cases. In the first, B is nearer only where both distances are far above the threshold. In the second, B is nearer on an interval that dips below the threshold."}}
figure, panels = plt.subplots(1, 2)
axis_limits = [(-2, 9, 9), (-3.5, 2, 4)]
for index, (axes, case) in enumerate(zip(panels, cases, strict=True)):
    distances = cdist(line_points, case)
    x_min, x_max, y_max = axis_limits[index]
    low, high = np.clip(compute_feasible_interval(case), x_min, x_max)
    axes.axvspan(low, high, color="grey", alpha=0.2, lw=0, label="B is nearest")
    axes.plot(positions, distances[:, :-1].min(1), label="to A")
    axes.plot(positions, distances[:, -1], "--", label="to B")
    axes.axhline(2, color="black", linestyle=":", linewidth=1, label="τ = 2")
    optimal_t = np.clip(case[-1][0], low, high)
    axes.plot(optimal_t, case_taus[index], "k*", markersize=10, label=r"$\tau_c$")
    axes.set(xlim=(x_min, x_max), ylim=(0, y_max))
    axes.set_xlabel("position $t$ on the line")
    outcome = "succeeds" if case_successes[index] else "fails"
    axes.set_title(f"Case {index + 1}: the attack {outcome}")
panels[0].set_ylabel("distance")
legend_entries = panels[0].get_legend_handles_labels()
figure.legend(*legend_entries, loc="outside upper center", ncols=5)
plt.show()

# %% [markdown]
# ## What to try
#
# - Set `n3 = 1`, then `n3 = 3`. Which of the three rates changes?
#
# ```{admonition} Exercise
# Let $S$ be the whole space, so that $n_3 = n_2$. What is $\tau_c$? Why does removing one dimension change that?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# The adversary can move onto an other-class point, where $d(e) = 0$. So $\tau_c = 0$, and the attack succeeds at every
# $\tau > 0$. With one dimension fewer, $x + S$ is a random hyperplane, which almost surely misses every training point.
# Then $\tau_c \ge \min h_i > 0$, over the other-class points. The defence depends on the **codimension** $n_2 - n_3$, the
# number of directions that the adversary cannot use. That number is the exponent in [Theorem 5.1](theorem_5_1).
# ```

# %% tags=["hide-cell"]
exercise_points = rng.standard_normal((6, 3))
exercise_model = AbstainingNeighbors().fit(exercise_points, np.arange(6) % 2)
origin = np.zeros((1, 3))
[full_space_tau] = exercise_model.critical_tau(origin, [0], [np.eye(3)])
[plane_tau] = exercise_model.critical_tau(origin, [0], [np.eye(3, 2)])
assert full_space_tau < 1e-6
assert plane_tau >= np.abs(exercise_points[1::2, 2]).min() - 1e-6
