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
# # Figure 2: attacking the nearest-neighbour classifier
#
# Figure 2 of {cite:t}`balcan2021` sketches an attack on the nearest-neighbour classifier. The adversary moves a test
# point $x$ along a given line, until it enters the Voronoi cell of an other-class point: a training point whose label is
# not that of $x$. This page draws that figure with the [exact attack](threat_model).
#
# The line need not pass anywhere near that training point, because the outermost cells are unbounded. The next statement,
# the book's own, makes this precise, and says what the threshold $\tau$ of [Algorithm 1](algorithm_1) changes.
#
# ```{prf:proposition} The label at the end of a line
# :label: prop-line-ends
# Let $v$ be a unit vector, and $z_1, \dots, z_m$ distinct training points.
#
# 1. If one point $z_i$ has the largest $v^\top z_i$, it is the nearest to $x + tv$ for all large $t$. If it is an
#    other-class point, the attack succeeds at $\tau = \infty$, wherever $x$ lies.
# 2. In the plane, for a uniform $v$, it is an other-class point with probability $\theta / 2\pi$. Here $\theta$ sums the
#    exterior angles of the training set's convex hull at its other-class vertices.
# 3. With a finite $\tau$, the attack succeeds only if the line passes within $\tau$ of an other-class point. That is not
#    sufficient.
# ```
#
# ```{prf:proof}
# 1. For any other $j$, expanding both squares cancels the term $t^2$:
#
#    $$\begin{aligned}
#    &\|x + tv - z_j\|^2 - \|x + tv - z_i\|^2 \\
#    &\quad = 2t\,v^\top(z_i - z_j) \\
#    &\qquad + \|x - z_j\|^2 - \|x - z_i\|^2 .
#    \end{aligned}$$
#
#    The slope in $t$ is positive, so the difference is positive for all large $t$.
# 2. A linear function attains its maximum at a vertex of the hull. A vertex is the maximiser for the $v$ between the
#    outward normals of its two edges, and the angle between those is its exterior angle. Ties have probability zero.
# 3. A wrong prediction comes from an other-class point nearer than $\tau$. But a same-class point may be nearer still.
#    With A at $(0, 1)$ and B at $(0, 2)$, every point of the first axis is nearer to A.
# ```

# %% tags=["parameters"]
angle = 38.0  # of the adversary's line, in degrees
tau = 0.7
m = 16  # training points, in two classes
draws = 1000  # random lines
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial import ConvexHull

from paperbook import pages
from paperlib.abstention.neighbors import AbstainingNeighbors
from paperlib.abstention.subspaces import random_subspaces

pages.begin(globals())
assert m >= 4, f"set m to at least 4, for two points in each class, got {m=}"
rng = np.random.default_rng(seed)

labels = np.arange(m) % 2  # Class A is 0, and B is 1.
centers = np.array([[-1.6, 0], [1.6, -0.4]])
points = centers[labels] + 0.55 * rng.standard_normal((m, 2))
other_class_points = points[labels == 1]
x = centers[0]
baseline_model = AbstainingNeighbors().fit(points, labels)  # τ = ∞.
abstaining_model = AbstainingNeighbors(tau).fit(points, labels)


def attack_lines(directions):
    """Run the exact attack on x along each of the directions."""
    queries = np.tile(x, (len(directions), 1))
    return baseline_model.attack(queries, [0] * len(directions), directions)


# %% [markdown]
# ## One line
#
# The attack returns the {prf:ref}`critical threshold <def-critical-threshold>` $\tau_c$, and the adversarial point: the
# misclassified point of the line that is nearest to the training data. A grid search along the line, in steps of 0.005,
# must find the same value.

# %%
v = np.array([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
attack = attack_lines([v])
[tau_c] = attack.critical_tau
[adversarial_point] = attack.point
outcome = "is fooled" if tau_c < tau else "is not fooled"
print(f"at {angle:g}°, τ_c = {tau_c:.3f}, so τ = {tau:g} {outcome}")

line_points = x + np.outer(np.linspace(-20, 20, 8001), v)
distances, indices = baseline_model.nearest(line_points)
grid_minimum = distances[labels[indices] == 1].min(initial=np.inf)
assert tau_c <= grid_minimum + 1e-9
assert min(grid_minimum, 10) <= tau_c + 0.005  # The grid resolves τ_c up to 10.
assert (abstaining_model.predict([adversarial_point]).item() == 1) == (tau_c < tau)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Two maps of the same data and line. Left: with no threshold, the line from x crosses into the region of class B, far from any B point. Right: with a threshold, predictions are confined to discs around the data, and the classifier abstains at the same point."}}
figure, panels = plt.subplots(1, 2, figsize=(7.5, 3.5))
x_ticks = np.linspace(-3.6, 3.6, 220)
y_ticks = np.linspace(-2.2, 3.2, 165)
grid = np.stack(np.meshgrid(x_ticks, y_ticks), -1).reshape(-1, 2)
for axes, model in zip(panels, (baseline_model, abstaining_model), strict=True):
    grid_labels = model.predict(grid).reshape(len(y_ticks), -1)
    for label, (marker, name) in enumerate([("o", "A"), ("^", "B")]):
        mask = (grid_labels == label).astype(float)
        color = f"C{label}"
        axes.contourf(x_ticks, y_ticks, mask, [0.5, 1.5], colors=color, alpha=0.2)
        axes.plot(*points[labels == label].T, marker, color=color, ms=4, label=name)
    axes.plot(*line_points[[0, -1]].T, "k--", linewidth=0.9, label="$x + S$")
    is_misclassified = model.predict(line_points) == 1
    segment = np.where(is_misclassified[:, None], line_points, np.nan)
    axes.plot(*segment.T, color="C3", linewidth=3.5, label="predicted B")
    axes.plot(*x, "ks", markersize=5, label="$x$")
    if np.isfinite(tau_c):
        _, [nearest_index] = baseline_model.nearest([adversarial_point])
        ends = np.c_[adversarial_point, points[nearest_index]]
        axes.plot(*ends, "k:", linewidth=1.2, label=r"$\tau_c$")
        axes.plot(
            *adversarial_point, "k*", markersize=10, label="adversarial point"
        )
    axes.set(xlim=x_ticks[[0, -1]], ylim=y_ticks[[0, -1]], xticks=[], yticks=[])
    axes.set_aspect("equal")
    axes.spines[:].set_visible(True)
panels[0].set_title("τ = ∞: never abstains")
panels[1].set_title(f"τ = {tau:g}: abstains in the white region")
legend_entries = axes.get_legend_handles_labels()
figure.legend(*legend_entries, loc="outside lower center", ncols=7, columnspacing=1)
plt.show()

# %% [markdown]
# ## Random lines
#
# For parts 1 and 2, classify a very distant point in each direction, with $\tau = \infty$. The fraction of wrong labels
# must match the hull's angles. A line has two ends, and may also cross an other-class cell in between, so the exact attack
# must succeed at least as often.

# %%
directions = random_subspaces(draws, 2, 1, rng)[..., 0]
end_labels = baseline_model.predict(x + 1e8 * directions)
assert (end_labels == labels[(directions @ points.T).argmax(1)]).all()

vertex_indices = ConvexHull(points).vertices  # In counterclockwise order.
vertices = points[vertex_indices] @ [1, 1j]
edges = np.roll(vertices, -1) - vertices
exterior_angles = np.angle(edges / np.roll(edges, 1))
expected = exterior_angles[labels[vertex_indices] == 1].sum() / (2 * np.pi)
is_wrong_end = end_labels == 1
assert pages.is_count_consistent(is_wrong_end.sum(), draws, expected)

critical_taus = attack_lines(directions).critical_tau
assert np.isfinite(critical_taus[is_wrong_end]).all()

success_rate = np.isfinite(critical_taus).mean()
print(f"wrong label at one end: {is_wrong_end.mean():.3f}, expected {expected:.3f}")
print(f"success rate at τ = ∞: {success_rate:.3f}")
print(f"success rate at τ = {tau:g}: {np.mean(critical_taus < tau):.3f}")
assert success_rate > 0, f"no line succeeds at {draws=}: raise draws"
pages.verdict(
    "checked numerically",
    "A perturbation along a random line can make the nearest-neighbour classifier "
    "predict a wrong label.",
    source="abstention",
    location="§3.2, Figure 2",
    ours=f"Between two clusters in the plane, {success_rate:.1%} of {draws:,} "
    f"lines do. One given end is misclassified on {is_wrong_end.mean():.1%}, "
    f"where the convex hull predicts {expected:.1%}.",
    note="The figure is a sketch, and the data are the book's.",
)

# %% [markdown]
# For part 3, $\tau_c$ is never below the distance from the line to the nearest other-class point. The proof's example
# shows that the two can differ: that distance is 2, yet the attack fails at every threshold.

# %%
normals = directions @ [[0, 1], [-1, 0]]
line_distances = np.abs(normals @ (other_class_points - x).T).min(1)
assert (critical_taus >= line_distances - 1e-9).all()

occluded_model = AbstainingNeighbors().fit([[0, 1], [0, 2]], [0, 1])
assert occluded_model.critical_tau([[0, 0]], [0], [[1, 0]]).item() == np.inf

# %% [markdown]
# In the plane, a random line still hits a disc fairly often. In high dimension it almost never hits a ball, which is
# [Theorem 5.1](theorem_5_1).
#
# ## What to try
#
# - Set `angle = 10`. Does the threshold still help?
# - Raise `tau` to just above the printed $\tau_c$. Where does the first wrong prediction appear?
