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
# # Section 5.2: removing outliers
#
# [Theorem 5.1](theorem_5_1) needs every other-class point to be far from the test point, so one mislabelled neighbour
# makes it vacuous. That is why [Algorithm 1](algorithm_1) first deletes every training point that is nearer than $\sigma$
# to another class. This page shows that deletion restores the guarantee under label noise, and that it costs coverage.
#
# {cite:t}`balcan2021` refer here to their Theorem E.1, in an appendix that our text lacks. *The statement and proof below
# are the book's own*, and may differ from that theorem. As before, the adversary has a uniformly random subspace of
# dimension $n_3 < n_2$, and $I$ is the beta distribution function.
#
# ```{prf:proposition} Robust error after outlier removal
# :label: prop-outlier-removal
# Fix any $m$ labelled training points, and let $\rho \ge 0$ and $\tau < \sigma - \rho$. Call a test point
# **supported** if a same-class point, deleted or not, lies within $\rho$ of it. With $t = \big(\tau/(\sigma - \rho)\big)^2$,
#
# $$\begin{aligned}
# \mathcal{E}_{\mathrm{adv}} \le{}& P(\text{not supported}) \\
# &+ m\,I_t\!\left(\frac{n_2 - n_3}{2}, \frac{n_3}{2}\right).
# \end{aligned}$$
#
# The second term is at most the bound of Theorem 5.1 with $r = \sigma - \rho$.
# ```
#
# ```{prf:proof}
# The idea: a same-class point near $x$ causes the deletion of every other-class point near $x$, even if it is deleted too.
#
# Let $x$ be supported by $z$, and let $w$ be an other-class point that remains. Deletion compares $w$ with *all* the
# original points, $z$ among them, so $\|w - z\| \ge \sigma$. By the triangle inequality,
#
# $$\begin{aligned}
# \|w - x\| &\ge \|w - z\| - \|z - x\| \\
# &\ge \sigma - \rho .
# \end{aligned}$$
#
# A wrong prediction needs the subspace to pass within $\tau$ of such a $w$. By {prf:ref}`lem-passing-near`, that has
# probability at most $I_t$ for each $w$. The union bound over at most $m$ of them gives the second term. Bound the robust
# error of an unsupported point by 1, and average over test points.
# ```
#
# Nothing is assumed about the distance between classes, or about the number of wrong labels. But the proposition needs
# $\sigma > \tau$, so it says nothing about the paper's [Table 1](table_1), where $\sigma \le \tau$.

# %% tags=["parameters"]
tau = 0.15
sigma = 0.55
rho = 0.12
n2 = 16
n3 = 1
m = 400
flipped = 4  # training points whose label is flipped
draws = 400  # test points, each with its own subspace
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.distance import cdist

from paperbook import pages
from paperlib.abstention.neighbors import AbstainingNeighbors
from paperlib.abstention.subspaces import compute_hit_probability, random_subspaces

pages.begin(globals())
assert 1 <= n3 < n2, f"set n3 in [1, n2 - 1], got {n3=}, {n2=}"
assert 0 < tau < sigma - rho, (
    f"set tau in (0, sigma - rho), or raise sigma, got {tau=}, {sigma=}, {rho=}"
)
rng = np.random.default_rng(seed)

# %% [markdown]
# ## Both terms are needed
#
# Take $\sigma = 1$, $\rho = \frac14$ and $\tau = \frac38$ in the plane. Put a same-class point at distance $\rho$ on one
# side of $x$, and an other-class point at distance $\sigma - \rho$ on the other. They are exactly $\sigma$ apart, so both
# remain. The attack's success rate must equal $I_t$. As a control, it must exceed the value with $\sigma$ in place of
# $\sigma - \rho$.

# %%
trial_count = 1500
pair_model = AbstainingNeighbors(0.375, sigma=1).fit(
    [[0.25, 0], [-0.75, 0]], [0, 1]
)
lines = random_subspaces(trial_count, 2, 1, seed=1)
queries = np.zeros((trial_count, 2))
critical_taus = pair_model.critical_tau(queries, np.zeros(trial_count, int), lines)
success_count = (critical_taus < 0.375).sum()
expected = compute_hit_probability(0.375 / 0.75, 2, 1)
control_probability = compute_hit_probability(0.375 / 1, 2, 1)
print(f"success rate {success_count / trial_count:.3f}")
print(f"with σ − ρ: {expected:.4f}; with σ: {control_probability:.4f}")

assert pages.is_count_consistent(success_count, trial_count, expected)
assert success_count / trial_count > control_probability
assert not pages.is_count_consistent(
    success_count, trial_count, control_probability
)

# %% [markdown]
# The first term is needed too. A test point of class 0 that coincides with the other-class point is not supported, and it
# is misclassified with no attack at all.

# %%
assert pair_model.predict([[-0.75, 0]]).item() == 1

# %% [markdown]
# ## Label noise
#
# Two classes lie on parallel segments in $\mathbb{R}^{n_2}$, of length 10 and a distance 1 apart. We flip `flipped` of the
# training labels. Then we run the exact attack on the same test points and subspaces, without deletion and with it. The
# fraction of these test points that are not supported estimates the bound's first term.


# %%
def sample_segments(count):
    """Return points and labels. Class y is uniform on [0, 10] × {y}."""
    labels = np.arange(count) % 2
    points = np.zeros((count, n2))
    points[:, 0] = rng.uniform(0, 10, count)
    points[:, 1] = labels
    return points, labels


train_points, train_labels = sample_segments(m)
test_points, test_labels = sample_segments(draws)
train_labels[:flipped] = 1 - train_labels[:flipped]
bases = random_subspaces(draws, n2, n3, rng)

distances = cdist(test_points, train_points)
is_same_class = test_labels[:, None] == train_labels
is_supported = ((distances <= rho) & is_same_class).any(1)
unsupported_rate = np.mean(~is_supported)
union_bound = min(1, m * compute_hit_probability(tau / (sigma - rho), n2, n3))
print(f"bound: {unsupported_rate:.4f} not supported + {union_bound:.1e}")

attacks = {}
abstentions = {}
for separation in (0, sigma):
    model = AbstainingNeighbors(tau, separation).fit(train_points, train_labels)
    attacks[separation] = model.attack(test_points, test_labels, bases)
    abstentions[separation] = model.predict(test_points) == model.abstain_label_
    robust_error = np.mean(attacks[separation].critical_tau < tau)
    print(
        f"σ = {separation:.2f}: {np.sum(~model.kept_):3} deleted, robust error "
        f"{robust_error:.4f}, abstention {abstentions[separation].mean():.4f}"
    )

# %% [markdown]
# With deletion, no supported point may have a remaining other-class point within $\sigma - \rho$, and successful attacks on
# supported points must obey the second term. As a control, label noise must violate the first condition without deletion.

# %%
# `rival` is the distance from each test point to the nearest other-class point.
assert (attacks[sigma].rival[is_supported] >= sigma - rho - 1e-9).all()
is_success = attacks[sigma].critical_tau < tau
success_count = is_success[is_supported].sum()
supported_count = is_supported.sum()
if success_count > union_bound * supported_count:
    assert pages.is_count_consistent(success_count, supported_count, union_bound)

if flipped:
    assert (attacks[0].rival[is_supported] < sigma - rho).any(), (
        f"no supported test point is near a flipped label at {draws=}: raise draws"
    )
pages.verdict(
    "checked numerically",
    "With σ > τ, outlier removal bounds the abstaining nearest-neighbour "
    "classifier's robust error without assuming separated classes.",
    source="book",
    ours=f"With {flipped} of {m} labels flipped, the robust error is "
    f"{np.mean(attacks[0].critical_tau < tau):.4f} at σ = 0, and "
    f"{is_success.mean():.4f} at σ = {sigma:g}, where the bound is "
    f"{unsupported_rate + union_bound:.2g}. The abstention rate goes from "
    f"{abstentions[0].mean():.4f} to {abstentions[sigma].mean():.4f}.",
    note="The abstention paper's §5.2 cites its Theorem E.1 for such a bound. Our "
    "text lacks that theorem, so it is not tested.",
)

# %% [markdown]
# ## The loss of coverage
#
# Deletion turns errors into abstentions, and an outlier affects a larger region than before.
#
# ```{prf:proposition} No correct prediction near an outlier
# :label: prop-outlier-price
# If an other-class point, deleted or not, lies within $\sigma - \tau$ of $x$, then Algorithm 1 does not predict the correct
# label at $x$.
# ```
#
# ```{prf:proof}
# A correct prediction needs a remaining same-class point nearer than $\tau$ to $x$. By the triangle inequality, such a
# point is nearer than $\tau + (\sigma - \tau) = \sigma$ to the other-class point. So it was deleted.
# ```
#
# A supported point gets no wrong label either, since $\tau < \sigma - \rho$. So if it is that near an other-class point, the
# classifier must abstain.

# %%
is_near_other_class = ((distances <= sigma - tau) & ~is_same_class).any(1)
must_abstain = is_supported & is_near_other_class
print(
    f"abstention: at least {must_abstain.mean():.4f} by the proposition", end=", "
)
print(f"measured {abstentions[sigma].mean():.4f}")
assert abstentions[sigma][must_abstain].all()

# %% tags=["hide-input"] mystnb={"image": {"alt": "Two panels show the two classes as horizontal lines with a few mislabelled training points marked by triangles. Without deletion, crosses mark successful attacks beside each triangle. With deletion the crosses are gone, and a wider band of abstentions surrounds each triangle."}}
figure, panels = plt.subplots(2, sharex=True, figsize=(7.5, 3.8))
jittered_labels = test_labels + rng.uniform(-0.25, 0.25, draws)
for axes, separation in zip(panels, (0, sigma), strict=True):
    is_success = attacks[separation].critical_tau < tau
    is_abstention = abstentions[separation]
    for mask, marker, size, label in [
        (~is_success & ~is_abstention, ".C7", 2, "correct and robust"),
        (~is_success & is_abstention, "|C0", 5, "abstains"),
        (is_success, "xC3", 5, "attack succeeds"),
    ]:
        style = {"markersize": size, "markeredgewidth": 1, "label": label}
        axes.plot(test_points[mask, 0], jittered_labels[mask], marker, **style)
    outliers = train_points[:flipped, :2] + [0, 0.42]
    axes.plot(*outliers.T, "kv", markersize=5, label="flipped training label")
    axes.set_yticks([0, 1], ["class 0", "class 1"])
    axes.set_title(rf"$\sigma = {separation:g}$", loc="left")
panels[1].set(xlabel="test points along each segment (with vertical jitter)")
figure.legend(*axes.get_legend_handles_labels(), loc="outside upper left", ncols=4)
plt.show()

# %% [markdown]
# So deletion suits rare outliers and a low rejection cost. If a class has a diameter below $\sigma$, one flipped label
# inside it deletes the whole class. [Remark 2](remark_2) is about learning $\sigma$ from data.
#
# ## What to try
#
# - Set `flipped = 40`. The bound on the robust error hardly changes. What is the coverage?
# - Set `sigma = 1.2`, more than the distance between the classes. Why is the robust error zero?
