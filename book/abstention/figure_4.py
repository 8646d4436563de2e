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
# # Figure 4: two segments, solved exactly
#
# A small threshold $\tau$ abstains on natural points, and a large one admits adversarial examples. This page computes both rates
# exactly, on the example that {cite:t}`balcan2021` use for their §6. The next five pages all build on it.
#
# Classes A and B are uniform on two segments of length $D$, which lie on one line in the plane with a gap $r$ between them. We give each
# class $m$ training points. The adversary receives a uniformly random line through the test point, and may move any distance along it.
# The paper's calculation is in an appendix that our copy lacks, so this derivation is the book's own.
#
# ```{prf:proposition} Both rates, for one training set
# :nonumber:
# :label: prop-segments
# Run [Algorithm 1](algorithm_1) with $\sigma = 0$ and $\tau \le r/2$.
#
# 1. Let the test point be at distance $L$ from the nearest training point of the other class, and let its line make
#    an angle $\theta$ with the segments. The attack succeeds exactly when $L\,|\sin\theta| < \tau$, which has probability
#
#    $$\frac2\pi \arcsin\frac{\tau}{L}.$$
#
# 2. The training points divide their segment into two end gaps $e_1, e_2$ and inner gaps $a_1, \dots, a_{m-1}$. With
#    $z_+ = \max(z, 0)$, the abstention rate on that segment is
#
#    $$\begin{aligned}\frac1D\Big[&(e_1 - \tau)_+ + (e_2 - \tau)_+ \\ &+ \sum_i (a_i - 2\tau)_+\Big].\end{aligned}$$
# ```
#
# ```{prf:proof}
# The idea: the classifier predicts only inside discs of radius $\tau$, and discs of different classes are disjoint.
#
# 1. By the triangle inequality, a point within $\tau$ of a training point of the wrong class is more than $r - \tau \ge \tau$ from every
#    one of the true class, so it is misclassified. No other point is. The attack therefore succeeds exactly when its line enters a wrong
#    disc. The line passes a point at distance $L'$ along the axis at distance $L'|\sin\theta|$, so if it enters any wrong
#    disc, it enters the nearest. Its angle is uniform on an interval of length $\pi$, and the attack succeeds for the
#    angles within $\arcsin(\tau/L)$ of zero.
# 2. The other class is at least $r$ away, so only the segment's own training points are within $\tau$. Each covers a length $\tau$ to
#    either side. An inner gap is covered from both its ends, and an end gap from one.
# ```

# %% tags=["parameters"]
D = 1.0  # length of each segment
r = 1.0  # gap between them
m = 4  # training points on each
tau = 0.15
queries = 3000
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np

from paperbook import pages
from paperlib.abstention.neighbors import AbstainingNeighbors
from paperlib.abstention.subspaces import random_subspaces

pages.begin(globals())
assert 0 < tau <= r / 2, (
    f"the formulas need 0 < tau ≤ r/2, got tau = {tau} and r = {r}. "
    f"Choose a positive tau of at most {r / 2:g}"
)
rng = np.random.default_rng(seed)


def embed_on_axis(positions):
    return np.column_stack([positions, np.zeros(len(positions))])


def create_test_positions(count):
    """Return evenly spaced positions on A, which is [−D, 0]. B is [r, r + D]."""
    return -D * (np.arange(count) + 0.5) / count


a = np.sort(rng.uniform(-D, 0, m))
b = np.sort(rng.uniform(r, r + D, m))
model = AbstainingNeighbors(tau).fit(embed_on_axis([*a, *b]), np.repeat([0, 1], m))

# %% [markdown]
# ## The robust error
#
# The library's [exact attack](threat_model) is general, and uses nothing about segments. For each test point and line it returns the
# critical threshold $\tau_c$, above which the attack succeeds. Wherever that or $L|\sin\theta|$ is below $r/2$, the two must be equal.
# The success rate must match the arcsine formula.

# %%
x = create_test_positions(queries)
lines = random_subspaces(queries, 2, 1, rng)
critical_taus = model.critical_tau(embed_on_axis(x), np.zeros(queries, int), lines)
line_distances = (b[0] - x) * np.abs(lines[:, 1, 0])
assert np.allclose(
    np.minimum(critical_taus, r / 2), np.minimum(line_distances, r / 2)
)


def compute_robust_error(tau):
    return np.mean(2 / np.pi * np.arcsin(tau / (b[0] - x)))


success_count = np.sum(critical_taus < tau)
measured_error = success_count / queries
print(
    f"E_adv: measured {measured_error:.4f}, formula {compute_robust_error(tau):.4f}"
)
assert pages.is_count_consistent(success_count, queries, compute_robust_error(tau))

# %% [markdown]
# A subspace is a whole line, so the adversary may move either way along it. One confined to a ray would succeed half as often.
# That factor of two matters in [Theorem 6.1](theorem_6_1), and the measured rate must reject the ray's formula.

# %%
success_count = np.sum(critical_taus < r / 2)
line_error = compute_robust_error(r / 2)
assert pages.is_count_consistent(success_count, queries, line_error)
assert not pages.is_count_consistent(success_count, queries, line_error / 2), (
    f"queries = {queries} cannot distinguish a line from a ray. Raise queries"
)

# %% [markdown]
# ## The abstention rate
#
# On evenly spaced test points, `predict` can differ from the formula by at most one point in each gap. A formula that
# omits the two end gaps must differ by more, at a threshold small enough to leave an end uncovered.

# %%
end_gaps = np.array([a[0] + D, -a[-1]])
inner_gaps = np.diff(a)


def compute_abstention(tau, end_gaps=end_gaps):
    return (
        (end_gaps - tau).clip(0).sum() + (inner_gaps - 2 * tau).clip(0).sum()
    ) / D


def measure_abstention(tau, count=20_000):
    test_points = embed_on_axis(create_test_positions(count))
    predictions = model.set_params(tau=tau).predict(test_points)
    return np.mean(predictions == model.abstain_label_)


tolerance = (m + 1) / 20_000
measured_rate = measure_abstention(tau)
print(f"D_nat: measured {measured_rate:.3f}, formula {compute_abstention(tau):.3f}")
assert abs(measured_rate - compute_abstention(tau)) <= tolerance

small_tau = min(end_gaps.max(), r) / 2
rate_without_ends = compute_abstention(small_tau, end_gaps=np.zeros(2))
assert abs(measure_abstention(small_tau) - rate_without_ends) > tolerance, (
    f"at m = {m} the end gaps are too short to measure. Lower m"
)
pages.verdict(
    "checked numerically",
    "On the two segments of the abstention paper's Figure 4, Algorithm 1's robust "
    "error and abstention rate have closed forms for τ up to half the gap.",
    source="book",
    ours=f"At τ = {tau:g}, the robust error is {measured_error:.4f} against the "
    f"formula's {compute_robust_error(tau):.4f}, and the abstention rate is "
    f"{measured_rate:.3f} against {compute_abstention(tau):.3f}.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Top: two segments on one line, with a disc around each training point. A narrow double wedge of lines through a test point of A meets the nearest disc of B. Bottom: as the threshold grows, abstention falls and robust error rises, and measured points lie on both curves."}}
figure, (top, bottom) = plt.subplots(2, figsize=(7.5, 5), height_ratios=(1, 1.2))
for positions, start, marker, color, name in [
    (a, -D, "o", "C0", "A"),
    (b, r, "s", "C1", "B"),
]:
    top.plot([start, start + D], [0, 0], color=color)
    top.plot(
        *embed_on_axis(positions).T, marker, c=color, label=f"training, {name}"
    )
    for position in positions:
        top.add_patch(plt.Circle((position, 0), tau, color=color, alpha=0.2))
test_position = -D / 2
height = max(2.2 * tau, (r + 2 * D) / 10)
span = np.array([-D - 1.5 * tau, test_position, r + D + 1.5 * tau])
edge = (span - test_position) * np.tan(np.arcsin(tau / (b[0] - test_position)))
wedge_style = {"facecolor": "0.93", "edgecolor": "0.3", "ls": "--", "zorder": 0}
top.fill_between(span, -edge, edge, label="successful lines", **wedge_style)
top.plot(test_position, 0, "k*", markersize=10, label="test point")
for start, length, name in [(-D, D, "$D$"), (0, r, "$r$"), (r, D, "$D$")]:
    arrow = {"arrowstyle": "<->", "color": "black", "shrinkA": 0, "shrinkB": 0}
    top.annotate("", (start, -height), (start + length, -height), arrowprops=arrow)
    top.text(start + length / 2, -1.1 * height, name, ha="center", va="top")
top.set(aspect="equal", xlim=span[[0, -1]], ylim=(-1.4 * height, height))
top.axis("off")
top.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4)

taus = np.linspace(0, r / 2, 200)
bottom.plot(taus, [compute_abstention(t) for t in taus], "C2-", label="abstention")
errors = [compute_robust_error(t) for t in taus]
bottom.plot(taus, errors, "C3--", label="robust error")
marked_taus = np.linspace(0, r / 2, 11)
rates = [
    (measure_abstention(t, 2000), np.mean(critical_taus < t)) for t in marked_taus
]
marks = bottom.plot(marked_taus, rates, "ko", markersize=3.5)
marks[0].set_label("measured on Algorithm 1")
bottom.axvline(tau, color="grey", linestyle=":", label=r"the $\tau$ drawn above")
bottom.set(xlabel=r"threshold $\tau$", ylabel="fraction of A's test points")
bottom.legend()
plt.show()

# %% [markdown]
# The two rates have different length scales. Abstention falls over the spacing of the training points, about $D/m$, and robust error rises
# over the gap between the classes, $r$. [Theorem 6.1](theorem_6_1) averages both over training sets and finds the best $\tau$.
#
# ## What to try
#
# - Set `m = 20`. Why does abstention vanish, while the robust error rises only a little?
# - Set `r = 3`. By what factor does the robust error fall, and why is it less than 3?
