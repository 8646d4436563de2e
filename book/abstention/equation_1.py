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
# # Equation 1: a loss that suits the classifier
#
# [Theorem 5.1](theorem_5_1) gives a low robust error when each point is near its own class and far from the others. To train such features,
# {cite:t}`balcan2021` use a differentiable relaxation of the nearest-neighbour rule, the soft nearest-neighbour loss of
# {cite:t}`frosst2019`. This page shows in what sense it relaxes that rule, and how it relates to the standard contrastive losses.
#
# In **contrastive learning**, each point of a batch serves in turn as the **anchor**. Its **positives** are the other points with its
# label, and its **negatives** are the points with another label. Training pulls the anchor towards positives and pushes it from negatives.
#
# ```{prf:definition} Equation 1, the soft nearest-neighbour loss
# :nonumber:
# :label: def-equation-1
# Take features $z_1, \dots, z_m$ with labels, and a temperature $T > 0$. Anchor $i$ selects another point $j$ with probability
#
# $$q_{ij} = \frac{e^{-\|z_i - z_j\|^2/T}}{\sum_{k \ne i} e^{-\|z_i - z_k\|^2/T}} .$$
#
# Let $P_i$ be its set of positives. The loss is the mean over anchors of
#
# $$\ell_i = -\log \sum_{j \in P_i} q_{ij} .$$
# ```
#
# The paper averages over all $m$ points, which presumes that each has a positive. In a minibatch one may have none, and its loss is then
# infinite. paperlib averages over the other anchors, and returns 0 if there are none. Such a point still serves as a negative.
#
# The paper relates this loss to nearest neighbours and to contrastive learning in words. The precise statements and their
# proofs are the book's own. They use the InfoNCE loss of SimCLR {cite:p}`chen2020` and the supervised contrastive loss
# {cite:p}`khosla2020`. Both define $q_{ij}$ as a softmax of cosine similarities divided by a temperature, and average $-\log q_{ij}$ over
# the positives $j$. In SimCLR the only positive is the other augmented view of the same image.
#
# ```{prf:proposition} What Equation 1 measures
# :label: prop-soft-neighbour
# Let anchor $i$ have its nearest positive at distance $d_i$, and its nearest (hardest) negative at distance $r_i$.
#
# 1. As $T \to 0$, $T\ell_i$ tends to a hinge loss:
#
#    $$\begin{aligned}&\big|\,T\ell_i - \max(0, d_i^2 - r_i^2)\,\big| \\ &\qquad\le T\log(m - 1).\end{aligned}$$
#
# 2. For unit vectors, $q_{ij}$ is the softmax of cosine similarities at temperature $T/2$.
# 3. For unit vectors, the supervised contrastive loss of anchor $i$ at temperature $T/2$ is at least
#    $\ell_i + \log|P_i|$, with equality exactly when all its positives are equally far.
# 4. For unit vectors with one positive each, Equation 1 is SimCLR's loss at temperature $T/2$.
# ```
#
# ```{prf:proof}
# 1. By definition, $T\ell_i = A - B$, where
#
#    $$\begin{aligned}A &= T\log\sum_{k \ne i} e^{-\|z_i - z_k\|^2/T}, \\ B &= T\log\sum_{j \in P_i} e^{-\|z_i - z_j\|^2/T}.\end{aligned}$$
#
#    Each sum lies between its largest term and $m - 1$ times that term. So $A$ exceeds $-\min(d_i^2, r_i^2)$, and $B$ exceeds $-d_i^2$, by
#    amounts in $[0, T\log(m - 1)]$. Subtract, and note that $d_i^2 - \min(d_i^2, r_i^2)$ is the hinge.
# 2. For unit vectors $\|z_i - z_j\|^2 = 2 - 2z_i^\top z_j$, and the factor $e^{-2/T}$ cancels in $q_{ij}$.
# 3. By part 2 both losses use the same $q_{ij}$. Jensen's inequality for the convex function $-\log$ gives
#
#    $$\begin{aligned}\operatorname*{mean}_{j \in P_i}\,(-\log q_{ij}) &\ge -\log \operatorname*{mean}_{j \in P_i} q_{ij} \\ &= \ell_i + \log|P_i|.\end{aligned}$$
#
#    The convexity is strict, so equality needs all these $q_{ij}$ to be equal.
# 4. Put $|P_i| = 1$ in part 3.
# ```
#
# By part 1, in the low-temperature limit an anchor's loss is positive only if its hardest negative is nearer than every positive, which is
# when the nearest-neighbour rule misclassifies it. By part 3, the two supervised losses differ: *one* near positive suffices for Equation 1,
# while the supervised contrastive loss attracts all of them. The paper's experiments follow the two contrastive recipes, so we read their
# temperatures as dividing cosine similarities.

# %% tags=["parameters"]
temperature = 0.5
m = 24  # points in a batch, an even number
n2 = 5
classes = 3
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from paperbook import pages
from paperlib.abstention.losses import simclr_loss, soft_neighbor_loss, supcon_loss

pages.begin(globals())
assert m % 2 == 0, f"pairing the points needs an even m, got {m}. Use {m + 1}"
assert 2 <= classes <= m / 3, (
    f"the checks need 2 ≤ classes ≤ m/3, got classes = {classes} and m = {m}. "
    "Use two or more classes, with at least three points in each"
)
assert n2 >= 2, f"angles between unit vectors need n2 ≥ 2, got {n2}. Raise n2"
rng = np.random.default_rng(seed)

# %% [markdown]
# ## A case to compute by hand
#
# Put A at 0 and 1, and B at 2, with $T = 1$. The first anchor has the loss $\log(1 + e^{-3})$, the second $\log 2$,
# and the third has no positive. Averaging over all three gives $\infty$. Including $k = i$ in the denominator, a common bug, gives a
# different number.


# %%
def compute_anchor_losses(z, y, T, include_self=False):
    """Return each anchor's loss, directly from the definition."""
    scores = -cdist(z, z, "sqeuclidean") / T
    is_other = ~np.eye(len(z), dtype=bool)
    numerators = np.where(is_other & (y[:, None] == y), scores, -np.inf)
    denominators = np.where(is_other | include_self, scores, -np.inf)
    return logsumexp(denominators, 1) - np.logaddexp.reduce(numerators, 1)


def evaluate_loss(loss_function, z, y, T):
    return loss_function(torch.tensor(z), torch.tensor(y), T).item()


three_points = np.array([[0.0], [1.0], [2.0]])
three_labels = np.array([0, 0, 1])
loss = evaluate_loss(soft_neighbor_loss, three_points, three_labels, 1)
all_anchors = compute_anchor_losses(three_points, three_labels, 1).mean()
with_self = compute_anchor_losses(three_points, three_labels, 1, True)[:2].mean()
print(f"library {loss:.6f}, all anchors {all_anchors}, with k = i {with_self:.6f}")

assert np.isclose(loss, (np.log1p(np.exp(-3)) + np.log(2)) / 2)
assert all_anchors == np.inf
assert not np.isclose(loss, with_self)
assert evaluate_loss(soft_neighbor_loss, three_points, np.arange(3), 1) == 0

# %% [markdown]
# ## A random batch
#
# The library must match the definition, and every anchor must satisfy part 1 as the temperature falls.

# %%
z = rng.standard_normal((m, n2))
y = np.arange(m) % classes
loss = evaluate_loss(soft_neighbor_loss, z, y, temperature)
print(f"at T = {temperature:g} the loss is {loss:.4f}")
assert np.isclose(loss, compute_anchor_losses(z, y, temperature).mean())

squared_distances = cdist(z, z, "sqeuclidean") + np.diag(np.full(m, np.inf))
is_same_class = y[:, None] == y
nearest_positive = np.where(is_same_class, squared_distances, np.inf).min(1)
nearest_negative = np.where(is_same_class, np.inf, squared_distances).min(1)
hinge = np.maximum(0, nearest_positive - nearest_negative)
for T in temperature * np.array([1, 0.1, 0.01]):
    deviation = np.abs(T * compute_anchor_losses(z, y, T) - hinge).max()
    assert deviation <= T * np.log(m - 1)
pages.verdict(
    "checked numerically",
    "The soft nearest-neighbour loss is the nearest-neighbour rule, with a softmax "
    "in place of the maximum.",
    source="abstention",
    location="§7, Equation 1",
    ours=f"At T = {T:g}, each of {m} anchors has T times its loss within "
    f"{deviation:.4f} of that rule's hinge loss. The bound is "
    f"{T * np.log(m - 1):.4f}.",
    note="An anchor with no positive in its batch has infinite loss, so we omit it "
    "from the mean.",
)

# %% [markdown]
# Now normalise the points to unit length. In pairs, they must give SimCLR's loss at $T/2$, and not at $T$. In larger classes
# the supervised contrastive loss must be strictly above the bound of part 3.

# %%
unit_vectors = z / np.linalg.norm(z, axis=1, keepdims=True)
views = torch.tensor(unit_vectors).reshape(2, m // 2, n2)
pair_labels = np.arange(m) % (m // 2)
pair_loss = evaluate_loss(
    soft_neighbor_loss, unit_vectors, pair_labels, temperature
)
simclr_at_half_T = simclr_loss(views, temperature / 2).item()
simclr_at_T = simclr_loss(views, temperature).item()
assert np.isclose(pair_loss, simclr_at_half_T)
assert not np.isclose(pair_loss, simclr_at_T)

anchor_losses = compute_anchor_losses(unit_vectors, y, temperature)
bound = np.mean(anchor_losses + np.log(is_same_class.sum(1) - 1))
loss = evaluate_loss(supcon_loss, unit_vectors, y, temperature / 2)
print(f"supervised contrastive loss {loss:.4f}, lower bound {bound:.4f}")
assert loss > bound + 1e-9

# The vertices of a regular simplex are equally far apart, so they attain the bound.
vertices = np.eye(6)
vertex_labels = np.arange(6) % 2
bound = evaluate_loss(soft_neighbor_loss, vertices, vertex_labels, temperature)
loss = evaluate_loss(supcon_loss, vertices, vertex_labels, temperature / 2)
assert np.isclose(loss, bound + np.log(2))
pages.verdict(
    "checked numerically",
    "In self-supervised learning, the soft nearest-neighbour loss is the InfoNCE "
    "loss.",
    source="abstention",
    location="§7, Equation 1",
    ours=f"On pairs of unit vectors it is {pair_loss:.4f} at temperature T. "
    f"SimCLR's loss is {simclr_at_half_T:.4f} at T/2, and {simclr_at_T:.4f} at T.",
    note="The temperatures differ by a factor of 2, because one divides squared "
    "distances and the other cosine similarities.",
)

# %% [markdown]
# ## What the losses do
#
# On the left, an anchor moves from a positive at 0 towards a negative at 1. On the right, points on the unit circle follow gradient descent on
# each loss, from the same start and with the same step size, at $T = 0.2$. Each class starts in two clusters.

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: the loss times the temperature approaches a hinge as the temperature falls. Middle: under Equation 1 the two clusters of each class stay apart. Right: under the supervised contrastive loss they merge."}}
figure, (left, *panels) = plt.subplots(1, 3, figsize=(7.5, 3))
positions = np.linspace(0, 1, 61)
batches = [np.c_[[position, 0, 1]] for position in positions]
for T, style in [(1, "-."), (0.3, "--"), (0.1, "-")]:
    curve = [T * compute_anchor_losses(b, three_labels, T)[0] for b in batches]
    left.plot(positions, curve, style, color="C2", label=f"T = {T:g}")
left.plot(positions, np.maximum(0, 2 * positions - 1), "k:", label="limit")
left.set(xlabel="the anchor's position", ylabel=r"$T\,\ell_i$", title="Part 1")
left.legend()

initial_degrees = np.repeat([55, 125, 235, 305], 3) + np.tile([-8, 0, 8], 4)
labels = torch.arange(12) // 6
objectives = [
    ("Equation 1", soft_neighbor_loss, 0.2),
    ("Supervised contrastive", supcon_loss, 0.1),
]
for axes, (title, loss_function, T) in zip(panels, objectives, strict=True):
    trajectory = [torch.tensor(np.radians(initial_degrees))]
    for _ in range(40):
        angles = trajectory[-1].clone().requires_grad_()
        features = torch.stack([angles.cos(), angles.sin()], 1)
        loss_function(features, labels, T).backward()
        trajectory.append(trajectory[-1] - 0.08 * angles.grad)
    degrees = np.degrees(torch.stack(trajectory).numpy())
    for k, (style, name) in enumerate([("-", "class A"), ("--", "class B")]):
        class_degrees = degrees[:, 6 * k : 6 * k + 6]
        axes.plot(class_degrees, style, color=f"C{k}", linewidth=1)
        axes.text(40, class_degrees[-1].max() + 10, name, ha="right")
    axes.set(title=title, xlabel="step", ylim=(0, 360), yticks=range(0, 361, 90))
panels[0].set_ylabel("angle in degrees")
plt.show()

# %% [markdown]
# ## What to try
#
# - Set `classes = 8`. Each anchor has fewer positives. What happens to the gap in part 3?
#
# ```{admonition} Exercise
# Multiply all features by $s$. What happens to the loss? Can a network lower it in this way, and is it then more robust?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# Squared distances grow by $s^2$, so the loss is the old one at temperature $T/s^2$. If every anchor's nearest point is a positive,
# the loss falls to 0 as $s$ grows. Yet nothing is gained: $\tau$ must grow by $s$ to keep the abstention rate, and
# [Theorem 5.1](theorem_5_1) depends only on $\tau/r$. Normalising the features removes this degenerate solution. The arbitrary scale is also
# why one $\tau$ means different things for the encoders of [Table 1](table_1).
# ```

# %% tags=["hide-cell"]
scaled_loss = evaluate_loss(soft_neighbor_loss, 3 * z, y, temperature)
expected_loss = evaluate_loss(soft_neighbor_loss, z, y, temperature / 9)
assert np.isclose(scaled_loss, expected_loss)
separated = np.c_[[0.0, 1, 2.5, 3.5]]
labels = np.array([0, 0, 1, 1])
assert evaluate_loss(soft_neighbor_loss, separated, labels, 1) > 0.1
assert evaluate_loss(soft_neighbor_loss, 10 * separated, labels, 1) < 1e-9
