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
# # Theorem 4.1: without abstention, some class is vulnerable
#
# This is the paper's negative result. A classifier that never abstains must label all the space far from the data, and no
# two classes can each occupy most of it. So some class is vulnerable to an adversary who may
# [move the features any distance](threat_model), however well the classes are separated. No training method or amount of
# data can help. With [Theorem 5.1](theorem_5_1), this separates the classifiers that may abstain from those that may not.
#
# ```{prf:theorem} 4.1, no robustness without abstention
# :nonumber:
# :label: thm-4-1
# Let a measurable classifier $f$ give every point of $\mathbb R^{n_2}$ one of $K \ge 2$ labels. For any distribution of
# features and any $\delta > 0$, some class $y^*$ has the following property. For points $x$ that carry at least
# $1 - \delta$ of that class's probability mass, and a uniform unit vector $v$,
#
# $$\begin{aligned}
# &P\big(\exists\, t > 0 : f(x + tv) \ne y^*\big) \\
# &\quad \ge 1 - \frac1K - \delta \ge \frac12 - \delta .
# \end{aligned}$$
# ```
#
# {cite:t}`balcan2021` state the bound $\tfrac12 - \delta$. The proof below follows their plan, which also gives the term
# $1/K$. They state step 2 without a calculation, and we supply one.
#
# ```{prf:proof}
# The idea: on the scale of a very large ball, all the data lie at its centre. Write $n = n_2$.
#
# *Step 1: a class of small volume.* Choose $r > 0$ so that each class has at least $1 - \delta$ of its mass within $r$ of
# the origin. Let $B$ be the ball of radius $R = r\sqrt n/\delta$ around the origin. The $K$ labels partition $B$, so some
# label $y^*$ occupies at most $1/K$ of its volume.
#
# *Step 2: translating the ball changes little.* Let $\|x\| \le r$. Translation by $x$ slides each chord of $B$ that is
# parallel to $x$ along itself, so a length of at most $r$ leaves $B$. These chords cross an $(n - 1)$-dimensional ball of
# radius $R$. With $V_n = \pi^{n/2}/\Gamma(\frac n2 + 1)$ the volume of the unit ball, the fraction of $x + B$ outside $B$
# is therefore at most
#
# $$\begin{aligned}
# \frac{r\,V_{n-1}R^{n-1}}{V_nR^n}
# &= \frac rR \cdot \frac{\Gamma(\frac n2 + 1)}{\sqrt\pi\,\Gamma(\frac{n + 1}2)} \\
# &\le \frac rR\sqrt{\frac{n + 1}{2\pi}} \\
# &= \delta\sqrt{\frac{n + 1}{2\pi n}} \le \delta .
# \end{aligned}$$
#
# The second line holds because $\log\Gamma$ is convex: at $s = \frac{n + 1}2$, that gives
# $\Gamma(s + \frac12)^2 \le \Gamma(s)\,\Gamma(s + 1) = s\,\Gamma(s)^2$. The third substitutes $R$.
#
# *Step 3: from a point to a direction.* Draw $z$ uniformly from $x + B$. It is labelled $y^*$ only if it lies outside
# $B$, or in the part of $B$ that $y^*$ occupies. By steps 2 and 1, that has probability at most $\delta + 1/K$. The
# direction $v$ from $x$ to $z$ is uniform, by the symmetry of the ball. Whenever $z$ has another label, the attack along
# $v$ succeeds by stopping at $z$.
# ```
#
# The theorem's adversary moves along a **ray**, with $t > 0$. A uniform subspace of any dimension contains a uniform ray,
# so the bound also holds in the threat model.
#
# Where does the proof need a classifier that never abstains? The paper invokes this in step 1, but a class of small
# volume exists either way. It matters in step 3, where "not $y^*$" must be a wrong label, and not an abstention.

# %% tags=["parameters"]
n2 = 8
classes = 3
delta = 0.1
draws = 4000  # random directions
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import betainc

from paperbook import pages
from paperlib.abstention.linear import LinearProbe
from paperlib.abstention.neighbors import AbstainingNeighbors
from paperlib.abstention.subspaces import random_subspaces

pages.begin(globals())
assert classes >= 2, f"set classes to at least 2, got {classes=}"
assert 0 < delta < 0.5, f"set delta in (0, 0.5), got {delta=}"
rng = np.random.default_rng(seed)


def sample_directions(count, n):
    return random_subspaces(count, n, 1, rng)[..., 0]


def sample_ball(count, n, radius):
    return radius * sample_directions(count, n) * rng.random((count, 1)) ** (1 / n)


# %% [markdown]
# ## The constant ½ is tight
#
# Against a linear classifier, a ray succeeds exactly when it points towards the decision boundary. That is half of all
# rays, for both classes. A whole line succeeds almost surely.

# %%
normal = np.eye(n2)[0]
half_space = LinearProbe([-normal, normal], [0, 0])  # Class 1 is where z₁ > 0.
ray_labels, _ = half_space.predict(normal + 1e9 * sample_directions(draws, n2))
ray_count = np.sum(ray_labels == 0)
attack = half_space.attack([normal] * 200, [1] * 200, sample_directions(200, n2))
line_rate = np.isfinite(attack.length).mean()
print(f"half-space: success rate {ray_count / draws:.3f} on rays", end=", ")
print(f"{line_rate:.3f} on lines")

assert pages.is_count_consistent(ray_count, draws, 1 / 2)
assert line_rate == 1
pages.verdict(
    "checked numerically",
    "A long enough perturbation along almost any line crosses a linear decision "
    "boundary.",
    source="abstention",
    location="§4",
    ours=f"All 200 random lines cross it, and {ray_count / draws:.1%} of "
    f"{draws:,} random rays, where half are expected.",
)

# %% [markdown]
# ## Some class, not every class
#
# Give one class the unit disc, and the other the rest of the plane. From inside, every ray succeeds. From distance 2 the
# disc subtends an angle of $2\arcsin\frac12 = 60^\circ$, so one ray in six succeeds. The outer class thus beats the
# theorem's bound, at the inner one's expense. [Figure 3](figure_3) shows the same effect with a bent boundary.

# %%
# Points of the plane are complex numbers.
offsets = np.outer(sample_directions(4000, 2) @ [1, 1j], np.linspace(0, 3, 200))
exit_count = np.sum((np.abs(0.5 + offsets) > 1).any(1))
entry_count = np.sum((np.abs(2 + offsets) <= 1).any(1))
print(f"disc: success rate {exit_count / 4000:.3f} from inside", end=", ")
print(f"{entry_count / 4000:.3f} from outside")

assert exit_count == 4000
assert pages.is_count_consistent(entry_count, 4000, 1 / 6)
# A bound for every class would require a rate of at least 0.4 at δ = 0.1.
assert entry_count < 0.4 * 4000
assert not pages.is_count_consistent(entry_count, 4000, 0.4)

# %% [markdown]
# ## Step 2, exactly
#
# Two balls whose centres are $r$ apart overlap in two spherical caps. Together the caps make a ball less a central slab of
# width $r$. So the fraction of $x + B$ outside $B$ is that of the slab, $I_{(r/2R)^2}(\frac12, \frac{n + 1}2)$. Here
# $I_t(a, b)$ is the **regularised incomplete beta function**, the distribution function of $\mathrm{Beta}(a, b)$. This
# value must match a Monte Carlo estimate, and stay below $\delta$. As a control, it must exceed $\delta$ in high
# dimension if $R$ lacks the factor $\sqrt n$.


# %%
def compute_outside_fraction(n, radius):
    """Return the fraction of a ball that a unit translation moves outside it."""
    return betainc(0.5, (n + 1) / 2, (0.5 / radius) ** 2)


radius = np.sqrt(n2) / delta
translated_points = normal + sample_ball(10 * draws, n2, radius)
is_outside = np.linalg.norm(translated_points, axis=1) > radius
expected = compute_outside_fraction(n2, radius)
print(f"outside B: {is_outside.mean():.4f} simulated, {expected:.4f} exact")
assert pages.is_count_consistent(is_outside.sum(), 10 * draws, expected)

dimensions = np.arange(1, 513)
scaled_fractions = compute_outside_fraction(dimensions, np.sqrt(dimensions) / delta)
unscaled_fractions = compute_outside_fraction(dimensions, 1 / delta)
assert (scaled_fractions <= delta).all()
assert unscaled_fractions[-1] > delta

# %% [markdown]
# ## The proof, run on a classifier
#
# Take the nearest-neighbour classifier on tight clusters around random unit vectors. Find $y^*$ as in step 1, and attack
# each of its points as in step 3. The theorem must hold, up to four standard errors. Then let the same classifier abstain.

# %%
labels = np.repeat(np.arange(classes), 5)
points = sample_directions(classes, n2)[labels] + sample_ball(len(labels), n2, 0.05)
model = AbstainingNeighbors().fit(points, labels)

radius = np.linalg.norm(points, axis=1).max() * np.sqrt(n2) / delta
ball_labels = model.predict(sample_ball(draws, n2, radius))
y_star = np.bincount(ball_labels, minlength=classes).argmin()
class_points = points[labels == y_star]
ray_rate = min(
    np.mean(model.predict(x + sample_ball(draws, n2, radius)) != y_star)
    for x in class_points
)
bound = 1 - 1 / classes - delta
print(
    f"class {y_star}: least success rate on rays {ray_rate:.3f}; bound {bound:.3f}"
)
assert ray_rate >= bound - 4 * np.sqrt(0.5 / draws)

queries = np.repeat(class_points, 100, 0)
critical_taus = model.critical_tau(
    queries, [y_star] * 500, sample_directions(500, n2)
)
line_rate = np.isfinite(critical_taus).mean()
print(f"success rate on lines: {line_rate:.3f} with no abstention")
print(f"success rate on lines: {np.mean(critical_taus < 0.2):.3f} with τ = 0.2")
assert line_rate >= bound - 4 * np.sqrt(0.25 / 500)
pages.verdict(
    "checked numerically",
    "No classifier that never abstains is robust: for most points of some class, "
    "a random direction leads to a wrong label with probability at least ½ − δ.",
    source="abstention",
    location="§4, Theorem 4.1",
    published=f"a success probability of at least {0.5 - delta:.3f} at δ = "
    f"{delta:g}",
    ours=f"{ray_rate:.3f}, the least success rate over the class's points, "
    "against a nearest-neighbour classifier with "
    f"{classes} classes in {n2} dimensions",
    note=f"The page proves 1 − 1/K − δ for K classes, here {bound:.3f}. The check "
    "allows four standard errors.",
    main=True,
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: a large ball around the origin and a slightly shifted copy around x, over three class regions. The smallest region is marked y star. Right: the fraction of the ball that the shift moves outside it stays below delta in every dimension when the radius grows with the root of the dimension, and exceeds it otherwise."}}
figure, (left, right) = plt.subplots(1, 2, width_ratios=[1, 1.25])
plane_points = np.array([[0.9, 0.3], [0.1, 0.6], [-0.3, -0.6]])
radius = np.sqrt(2) / 0.3  # The data lie within r = 1, and δ = 0.3.
ticks = np.linspace(-1.35 * radius, 1.35 * radius, 240)
grid = np.stack(np.meshgrid(ticks, ticks), -1)
plane_model = AbstainingNeighbors().fit(plane_points, [0, 1, 2])
grid_labels = plane_model.predict(grid.reshape(-1, 2)).reshape(grid.shape[:2])
is_in_ball = np.linalg.norm(grid, axis=2) < radius
smallest_class = np.bincount(grid_labels[is_in_ball]).argmin()
x = plane_points[smallest_class]
for class_index in range(3):
    mask = (grid_labels == class_index).astype(float)
    color = f"C{class_index}"
    left.contourf(ticks, ticks, mask, [0.5, 1.5], colors=color, alpha=0.2)
    left.contour(ticks, ticks, mask, [0.5], colors="grey", linewidths=0.5)
for center, line_style, label in [((0, 0), "-", "$B$"), (x, "--", "$x + B$")]:
    style = {"fill": False, "color": "black", "linestyle": line_style}
    left.add_patch(plt.Circle(center, radius, linewidth=1.3, label=label, **style))
left.text(*0.65 * grid[grid_labels == smallest_class].mean(0), "$y^*$", fontsize=14)
left.plot(0, 0, "k+", markeredgewidth=1, label="origin")
left.plot(*x, "ko", markersize=4, label="$x$")
left.set(aspect="equal", title="Three classes in the plane, δ = 0.3")
left.set_axis_off()
left.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4, columnspacing=0.8)

right.semilogx(dimensions, scaled_fractions, label=r"$R = r\sqrt{n_2}/\delta$")
right.semilogx(dimensions, unscaled_fractions, "--", label=r"$R = r/\delta$")
right.axhline(delta, color="grey", linestyle=":", label=f"δ = {delta:g}")
right.set(xlabel="dimension $n_2$", ylabel="fraction of $x + B$ outside $B$")
right.set_ylim(0, None)
right.legend()
plt.show()

# %% [markdown]
# [Theorem 5.1](theorem_5_1) explains why abstention lowers the success rate.
#
# ## What to try
#
# - Set `n2 = 2`, then `n2 = 30`. Which of the two success rates on lines depends more on the dimension?
#
# ```{admonition} Exercise
# The half-space shows that $1 - 1/K$ is tight for $K = 2$. Find a classifier that shows it for every $K$.
# ```
#
# ```{admonition} Solution
# :class: dropdown
# Divide the plane into $K$ equal sectors around the origin. Each is a convex cone. A ray from a point inside stays inside
# exactly when its direction lies in the sector, which has probability $1/K$. So the attack succeeds with probability
# $1 - 1/K$ at every point of every class, wherever the data lie. In more dimensions, classify by the first two coordinates.
# ```

# %% tags=["hide-cell"]
distant_points = 1 + 1e9 * random_subspaces(2000, 2, 1, seed=1)[..., 0] @ [1, 1j]
for sector_count in (2, 3, 10):
    exit_count = np.sum(np.abs(np.angle(distant_points)) > np.pi / sector_count)
    assert pages.is_count_consistent(exit_count, 2000, 1 - 1 / sector_count)
