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
# # Figure 1: close inputs, distant features
#
# Why let an adversary move the features *any* distance? Figure 1 of {cite:t}`balcan2021` sketches the reason: a deep
# network can map two close inputs to distant features. This page computes such a map.
#
# A map $F$ has the **Lipschitz constant** $C$ if $\|F(x') - F(x)\| \le C\,\|x' - x\|$ for all inputs. Its **local
# Lipschitz constant** at $x$ is the largest ratio of these two distances, in the limit $x' \to x$. The paper calls deep
# networks *non-Lipschitz*. A finite network of the usual layers does have a Lipschitz constant, so read the word as
# "too large to give a useful bound". The paper states no result here. The following collects standard facts, and part 3
# uses the construction of {cite:t}`telgarsky2015`.
#
# ```{prf:proposition} The Lipschitz constant can grow exponentially with depth
# :label: prop-stretch
# Let $F$ have $L$ layers $h \mapsto \phi(W_l h + b_l)$, where $\phi$ acts on each coordinate and is 1-Lipschitz. Write
# $\|W\|$ for the **spectral norm**, the largest singular value of $W$.
#
# 1. The product $\|W_L\| \cdots \|W_1\|$ is a Lipschitz constant of $F$.
# 2. If $\phi$ is differentiable, the Jacobian of $F$ at $x$ is $J = D_L W_L \cdots D_1 W_1$, where the diagonal matrix
#    $D_l$ holds the derivatives of $\phi$ in layer $l$. The local Lipschitz constant is $\|J\|$, attained along the first
#    right singular vector of $J$.
# 3. Some ReLU network with $L$ hidden layers of two units maps $[0, 1]$ into itself, and maps $0$ and $2^{-L}$ to its
#    opposite ends.
# ```
#
# ```{prf:proof}
# 1. In the difference of two pre-activations, $b_l$ cancels. Then $W_l$ multiplies the distance by at most $\|W_l\|$, and
#    $\phi$ increases no coordinate's difference. Multiply over the layers.
# 2. The chain rule gives $J$. For a unit vector $u$, $\|F(x + \varepsilon u) - F(x)\| / \varepsilon \to \|Ju\|$,
#    and the first right singular vector maximises $\|Ju\|$.
# 3. The **tent map** $t(x) = 2\,\mathrm{relu}(x) - 4\,\mathrm{relu}(x - \tfrac12)$ equals $2x$ on $[0, \tfrac12]$ and
#    $2 - 2x$ on $[\tfrac12, 1]$, so it maps $[0, 1]$ into itself. Apply it $L$ times. Then $0$ stays fixed, and
#    $2^{-L}$ doubles until it reaches $1$.
# ```

# %% tags=["parameters"]
depth = 12  # hidden layers
width = 48
gain = 4.0  # hidden weights have variance gain² / width
step = 0.02  # radius of the circle of inputs around x
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np

from paperbook import pages

pages.begin(globals())
assert 1 <= depth <= 30, (
    f"set depth in [1, 30], where finite differences are accurate, got {depth=}"
)
rng = np.random.default_rng(seed)

# %% [markdown]
# ## A small network
#
# It has random weights, no biases and $\phi = \tanh$. It maps two inputs to two features, so both spaces can be drawn
# without a projection. The features lie in $[-1, 1]^2$, so a large Lipschitz constant is not just a change of units.

# %%
weights = [rng.normal(0, 1, (width, 2))]
weights += list(rng.normal(0, gain / width**0.5, (depth - 1, width, width)))
weights += [rng.normal(0, 0.7 / width**0.5, (2, width))]
x = np.array([0.4, 0.3])


def compute_features(h):
    for weight in weights:
        h = np.tanh(h @ weight.T)
    return h


def compute_jacobians(h):
    """Return the Jacobian of the first l layers at the input h, for each l."""
    jacobians = [np.eye(2)]
    for weight in weights:
        h = np.tanh(weight @ h)
        jacobians.append((1 - h**2)[:, None] * (weight @ jacobians[-1]))
    return jacobians[1:]


# %% [markdown]
# Part 2 must match central finite differences, taken in 720 directions. As a control, the product of the weights without
# the matrices $D_l$ must not.

# %%
angles = np.linspace(0, 2 * np.pi, 721)
directions = np.c_[np.cos(angles), np.sin(angles)]
offsets = 1e-8 * directions
differences = compute_features(x + offsets) - compute_features(x - offsets)
estimate = np.linalg.norm(differences, axis=1).max() / 2e-8

local_constant = np.linalg.norm(compute_jacobians(x)[-1], 2)
linear_constant = np.linalg.norm(np.linalg.multi_dot(weights[::-1]), 2)
print(f"local Lipschitz constant, the greatest stretch at x: {local_constant:.3g}")

assert np.isclose(estimate, local_constant, rtol=1e-3, atol=0)
assert not np.isclose(estimate, linear_constant, rtol=1e-3, atol=0)

# %% [markdown]
# Now take perturbations of a visible length. They obey part 1, though that bound is very loose. For scale, compare the
# largest displacement with the distance between the features of two unrelated inputs.

# %%
circle = x + step * directions
circle_features = compute_features(circle)
displacements = np.linalg.norm(circle_features - compute_features(x), axis=1)
upper_bounds = np.cumprod([np.linalg.norm(weight, 2) for weight in weights])

random_features = compute_features(rng.uniform(-1, 1, (600, 2)))
pair_differences = random_features[:300] - random_features[300:]
median_distance = np.median(np.linalg.norm(pair_differences, axis=1))
print(f"a step of {step:g} moves the features by up to {displacements.max():.3g}")
print(f"unrelated inputs have features {median_distance:.2f} apart (median)")
print(f"part 1 gives the Lipschitz constant {upper_bounds[-1]:.1e}")

assert max(displacements.max() / step, local_constant) <= upper_bounds[-1]

# %% [markdown]
# Part 3 is exact in floating point.

# %%
tent_values = np.array([0, 2.0**-depth])
for _ in range(depth):
    tent_values = 2 * tent_values.clip(0) - 4 * (tent_values - 0.5).clip(0)
assert tent_values.tolist() == [0, 1]
pages.verdict(
    "checked numerically",
    "A deep network can map close inputs to distant features.",
    source="abstention",
    location="§1, Figure 1",
    ours=f"A ReLU network of depth {depth} maps inputs 1/{2**depth:,} apart to "
    f"features 1 apart. A random tanh network has the local Lipschitz constant "
    f"{local_constant:.3g}, by its Jacobian and by finite differences.",
    note="The figure is a sketch. Both networks are the book's, and untrained.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: two inputs, x and x prime, almost coincide on a tiny circle. Middle: the circle's image is a long tangled curve, and the two features are far apart. Right: the local Lipschitz constant grows about exponentially with the layer, below a much larger bound."}}
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(7.5, 2.9))
label_box = {"facecolor": "white", "alpha": 0.8, "pad": 0.5, "linewidth": 0}
label_style = {"textcoords": "offset points", "bbox": label_box}
farthest_index = displacements.argmax()
ticks = [-1, 0, 1]
middle.plot(*random_features.T, ".", color="0.8", markersize=2)
inset = left.inset_axes((0.08, 0.08, 0.45, 0.45), xticks=[], yticks=[])
inset.spines[:].set_visible(True)
left.plot(*circle.T, linewidth=1)
for axes, curve, center, labels in [
    (inset, circle, x, ("$x$", "$x'$")),
    (middle, circle_features, compute_features(x), ("$F(x)$", "$F(x')$")),
]:
    axes.plot(*curve.T, linewidth=1)
    axes.plot(*center, "ko", markersize=5)
    axes.plot(*curve[farthest_index], "s", color="C3", markersize=5)
    for label, point in zip(labels, (center, curve[farthest_index]), strict=True):
        axes.annotate(label, point, (4, 5), **label_style)
inset.margins(0.3)
left.indicate_inset_zoom(inset, edgecolor="grey")
for axes, title in [(left, "a circle of inputs"), (middle, "its features")]:
    axes.set(title=title, xlim=(-1, 1), ylim=(-1, 1), xticks=ticks, yticks=ticks)
    axes.set_aspect("equal")

layers = np.arange(1, depth + 2)
layer_constants = [np.linalg.norm(jacobian, 2) for jacobian in compute_jacobians(x)]
right.semilogy(layers, upper_bounds, "--", color="C1", label="bound of part 1")
right.semilogy(layers, layer_constants, "o-C0", markersize=3, label="local, at $x$")
right.set(title="Lipschitz constant", xlabel="layer", box_aspect=1)
right.locator_params(axis="x", integer=True)
right.legend()
plt.show()

# %% [markdown]
# Grey dots are the features of other inputs from the square. At the default settings, the local constant grows about
# exponentially with depth, and drops in the last layer, which keeps only two coordinates.
#
# This explains why the [threat model](threat_model) puts no limit on the *length* of a perturbation. That its *direction*
# is random is a separate assumption. A gradient attack on the pixels does choose a direction, and the paper's guarantees
# do not cover it.
#
# ## What to try
#
# - Set `gain = 0.8`. Why does depth now shrink the circle?
# - Set `step = 0.0001`. The curve becomes an ellipse. What is its semi-major axis?
