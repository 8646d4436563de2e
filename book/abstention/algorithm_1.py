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
# # Algorithm 1: predict only near the data
#
# An adversary who may [move the features any distance](threat_model) mostly reaches points far from all training data.
# The defence of {cite:t}`balcan2021` is a nearest-neighbour classifier that abstains there. It has two parameters. The
# **threshold** $\tau$ is the distance at which it starts to abstain. The **separation** $\sigma$ controls **outlier
# removal**, which deletes training points that lie near another class, since each is one more target for the adversary.
#
# ```{prf:algorithm} 1, RobustClassifier(τ, σ)
# :nonumber:
# :label: alg-1
# **Given** training features $z_1, \dots, z_m$ with labels, a threshold $\tau$ and a separation $\sigma$.
#
# 1. Mark every $z_i$ that has a point of another class at distance less than $\sigma$. Delete all marked points.
# 2. For a query $e$, find the nearest remaining point.
# 3. If its distance is less than $\tau$, return its label. Otherwise, or if no point remains, abstain.
# ```
#
# An implementation must settle two details.
#
# - **Distance exactly $\tau$.** The paper's pseudocode tests $< \tau$, while its prose (§3.2, §5) says "at most". For
#   continuous features the difference has probability zero. We follow the pseudocode, so $\tau = 0$ always abstains, as
#   §6 assumes.
# - **Order of deletion.** The test in step 1 ranges over the whole training set, so we delete simultaneously. Deleting
#   sequentially would make the result depend on the order of the points.
#
# The following properties are implicit in the paper. The statement and proof are the book's own.
#
# ```{prf:proposition} Where the classifier predicts
# :label: prop-answer-region
# 1. It predicts a label exactly on the union of the open balls of radius $\tau$ around the remaining points.
# 2. Raising $\tau$ never changes a predicted label. Raising $\sigma$ never turns an abstention into a prediction.
# 3. Each remaining point is at least $\sigma$ from every training point of another class, deleted or not.
# 4. Two queries that get different labels are more than $\sigma - 2\tau$ apart. So if $\sigma > 2\tau$, a band of
#    abstention separates the classes.
# ```
#
# ```{prf:proof}
# 1. The least distance is below $\tau$ exactly when some distance is.
# 2. The nearest remaining point does not depend on $\tau$. A larger $\sigma$ marks every point that a smaller one
#    marks, so the union in part 1 can only shrink.
# 3. Otherwise step 1 would have marked it.
# 4. Let $e$ and $e'$ get their labels from $z$ and $z'$. By part 3, the triangle inequality and step 3,
#
#    $$\begin{aligned}
#    \sigma &\le \|z - z'\| \\
#    &\le \|z - e\| + \|e - e'\| + \|e' - z'\| \\
#    &< 2\tau + \|e - e'\| .
#    \end{aligned}$$
# ```

# %% tags=["parameters"]
tau = 0.5
sigma = 0.45
m = 60  # training points, in two classes
strays = 3  # training points whose label is flipped
seed = 0

# %%
import math

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.distance import cdist

from paperbook import pages
from paperlib.abstention.neighbors import AbstainingNeighbors

pages.begin(globals())
assert 0 <= 2 * strays < m, f"set strays in [0, m / 2), got {strays=}, {m=}"
rng = np.random.default_rng(seed)
ABSTAIN = -1

# %% [markdown]
# ## A reference implementation
#
# Here are the three steps as plain loops. The options `sequential` and `inclusive` select the other reading of each
# detail, for use as controls.


# %%
def find_kept_indices(points, labels, sigma, sequential=False):
    """Return the indices of the points that step 1 does not delete."""
    all_indices = range(len(points))
    kept_indices = list(all_indices)
    for i in all_indices:
        candidates = kept_indices if sequential else all_indices
        other_class = [points[j] for j in candidates if labels[j] != labels[i]]
        if any(math.dist(points[i], z) < sigma for z in other_class):
            kept_indices.remove(i)
    return kept_indices


def predict_label(query, points, labels, tau, inclusive=False):
    """Return the result of steps 2 and 3, given the remaining points."""
    distances = [math.dist(query, z) for z in points]
    min_distance = min(distances, default=math.inf)
    if min_distance < tau or (inclusive and min_distance == tau):
        return labels[distances.index(min_distance)]
    return ABSTAIN


# %% [markdown]
# The library's `AbstainingNeighbors` is a scikit-learn estimator. With labels 0 and 1, it returns −1 to abstain. It must
# agree with the loops, on two Gaussian classes with label noise.

# %%
labels = np.arange(m) % 2
centers = np.array([[-1.5, -0.4], [1.5, 0.4]])
points = centers[labels] + rng.normal(0, [0.6, 0.9], (m, 2))
labels[:strays] = 1 - labels[:strays]
queries = rng.uniform(-3.5, 3.5, (1000, 2))

model = AbstainingNeighbors(tau, sigma).fit(points, labels)
predictions = model.predict(queries)
is_abstention = predictions == ABSTAIN
kept_indices = find_kept_indices(points, labels, sigma)
print(f"{len(kept_indices)} of {m} points survive σ = {sigma:g}")
print(f"τ = {tau:g} abstains on {is_abstention.sum()} of {len(queries)} queries")

kept_points = points[kept_indices].tolist()
kept_labels = labels[kept_indices].tolist()
expected = [
    predict_label(e, kept_points, kept_labels, tau) for e in queries.tolist()
]
assert np.flatnonzero(model.kept_).tolist() == kept_indices
assert predictions.tolist() == expected
pages.verdict(
    "checked numerically",
    "The library's AbstainingNeighbors implements the abstention paper's "
    "Algorithm 1.",
    source="book",
    ours=f"At τ = {tau:g} and σ = {sigma:g}, it matches a plain implementation on "
    f"{m} training points and {len(queries):,} queries.",
)

# %% [markdown]
# Next we check parts 2 and 4 of the proposition. For part 4 we take $\tau = \sigma/4$, so that the band is wider than
# $\sigma/2$, and we add the training points to the queries.


# %%
def fit_and_predict(tau, sigma, queries):
    return AbstainingNeighbors(tau, sigma).fit(points, labels).predict(queries)


def measure_band_width(separation):
    """Return the least distance between different predictions, at τ = sigma / 4."""
    probes = np.vstack([queries, points])
    probe_labels = fit_and_predict(sigma / 4, separation, probes)
    distances = cdist(probes[probe_labels == 0], probes[probe_labels == 1])
    return distances.min(initial=np.inf)


is_unchanged = fit_and_predict(2 * tau, sigma, queries) == predictions
assert is_unchanged[~is_abstention].all()
assert (fit_and_predict(tau, 2 * sigma, queries)[is_abstention] == ABSTAIN).all()

assert measure_band_width(sigma) > sigma / 2
# Control: where the classes come within sigma / 2, the band needs outlier removal.
if cdist(points[labels == 0], points[labels == 1]).min() <= sigma / 2:
    assert measure_band_width(0) <= sigma / 2

# %% [markdown]
# ## The two details
#
# A random query never lies at distance exactly $\tau$, so that needs its own case. The query $(3, 4)$ is at distance 5
# from the origin. At $\tau = 5$ the library abstains, where "at most" would predict.

# %%
pair = [(0, 0), (20, 0)]
query = (3, 4)
pair_model = AbstainingNeighbors(5).fit(pair, [0, 1])

assert pair_model.predict([query]).item() == ABSTAIN
assert predict_label(query, pair, [0, 1], 5) == ABSTAIN
assert predict_label(query, pair, [0, 1], 5, inclusive=True) == 0
assert pair_model.set_params(tau=5.01).predict([query]).item() == 0
pages.verdict(
    "clarification",
    "Algorithm 1 abstains when the nearest training point is at distance exactly "
    "τ.",
    source="abstention",
    location="Algorithm 1, §3.2 and §5",
    published="The pseudocode predicts below τ, and the prose at distances up to "
    "τ.",
    ours="We follow the pseudocode. At τ = 5, the library abstains at distance 5.",
    note="For continuous features, the two readings differ with probability zero.",
)

# %% [markdown]
# Now put A at 0, and B at 1 and 5, with $\sigma = 1.5$. Simultaneous deletion removes both 0 and 1. Sequential deletion
# keeps whichever of them comes second.

# %%
sequential_results = []
for positions, line_labels in [([0, 1, 5], list("ABB")), ([5, 1, 0], list("BBA"))]:
    line_points = np.c_[positions]
    line_model = AbstainingNeighbors(1, 1.5).fit(line_points, line_labels)
    simultaneous = line_points[line_model.kept_, 0].tolist()
    indices = find_kept_indices(line_points, line_labels, 1.5, sequential=True)
    sequential = line_points[indices, 0].tolist()
    print(f"order {positions}: simultaneous keeps {simultaneous}", end=", ")
    print(f"sequential {sequential}")

    assert simultaneous == [5]
    sequential_results.append(sorted(sequential))
assert sequential_results == [[1, 5], [0, 5]]
pages.verdict(
    "clarification",
    "Algorithm 1 deletes all its outliers simultaneously.",
    source="abstention",
    location="Algorithm 1, line 2",
    published="The deletion test ranges over all training points, in no stated "
    "order.",
    ours="On three points in two orders, simultaneous deletion keeps the same "
    "point, and sequential deletion keeps different pairs.",
)

# %% [markdown]
# ## What each parameter does
#
# With $\tau = \infty$, each training point labels its whole Voronoi cell. A finite threshold cuts each cell down to a
# ball. The separation removes a mislabelled point, and also the correctly labelled points around it, because the test is
# symmetric in the two classes. [Outlier removal](outlier_removal) bounds the robust error that remains, and shows the
# loss of coverage.

# %% tags=["hide-input"] mystnb={"image": {"alt": "Three maps of two classes. The plain nearest-neighbour classifier labels the whole plane, with islands around mislabelled points. The threshold keeps only discs around the data. The separation then deletes the mislabelled points and their neighbours."}}
figure, panels = plt.subplots(1, 3, sharey=True, figsize=(7.5, 3.1))
ticks = np.linspace(-3.5, 3.5, 160)
grid = np.stack(np.meshgrid(ticks, ticks), -1).reshape(-1, 2)
settings = [(np.inf, 0), (tau, 0), (tau, sigma)]
for axes, (threshold, separation) in zip(panels, settings, strict=True):
    grid_labels = fit_and_predict(threshold, separation, grid).reshape(
        len(ticks), -1
    )
    is_kept = np.isin(np.arange(m), find_kept_indices(points, labels, separation))
    for label, (marker, line_style) in enumerate([("o", "-"), ("^", "--")]):
        mask = (grid_labels == label).astype(float)
        color = f"C{label}"
        if mask.any():
            axes.contourf(ticks, ticks, mask, [0.5, 1.5], colors=color, alpha=0.2)
            style = {"colors": color, "linestyles": line_style, "linewidths": 0.9}
            axes.contour(ticks, ticks, mask, [0.5], **style)
        class_points = points[is_kept & (labels == label)]
        axes.plot(*class_points.T, marker, c=color, ms=3.5, label=f"class {label}")
    axes.plot(*points[~is_kept].T, "kx", ms=4, mew=0.8, label="deleted")
    title = f"τ = {threshold:g}, σ = {separation:g}".replace("inf", "∞")
    axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    axes.set(xlim=ticks[[0, -1]], ylim=ticks[[0, -1]])
    axes.spines[:].set_visible(True)
axes.fill([], [], facecolor="white", edgecolor="black", label="abstains")
legend_entries = axes.get_legend_handles_labels()
figure.legend(*legend_entries, loc="outside lower center", ncols=4, markerscale=1.5)
plt.show()

# %% [markdown]
# ## What to try
#
# - Set `strays = 0` and `sigma = 1.2`. Find the band of abstention that part 4 guarantees.
#
# ```{admonition} Exercise
# On a line, class A has a training point at each of $0, 1, \dots, 20$, and one outlier of class B lies at 10.5. Let
# $\tau = 1$. What does the classifier return between 0 and 20 when $\sigma = 0$? And when $\sigma = 3$?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# With $\sigma = 0$ it predicts B on $(10.25, 10.75)$, and A elsewhere. With $\sigma = 3$ the outlier is deleted, and so are
# the six points of A from 8 to 13. The balls around 7 and 14 are open, so it abstains on $[8, 13]$. A length $\tfrac12$ of
# errors has become a length 5 of abstentions. A $\sigma$ just above $\tfrac12$ also removes the outlier, and abstains on a
# length of only 1.
# ```

# %% tags=["hide-cell"]
line_points = np.c_[[*range(21), 10.5]]
line_labels = [0] * 21 + [1]
line_queries = np.c_[np.arange(2000) + 0.5] / 100
for separation, error_length, abstention_length in [
    (0, 0.5, 0),
    (3, 0, 5),
    (0.6, 0, 1),
]:
    line_model = AbstainingNeighbors(1, separation).fit(line_points, line_labels)
    line_predictions = line_model.predict(line_queries)
    assert np.sum(line_predictions == 1) / 100 == error_length
    assert np.sum(line_predictions == ABSTAIN) / 100 == abstention_length
