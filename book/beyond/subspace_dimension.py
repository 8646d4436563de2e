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
# # Larger subspaces
#
# How quickly does the defence weaken as the adversary gains dimensions, and how well does
# [Theorem 5.1](../abstention/theorem_5_1) predict that? The experiments of {cite:t}`balcan2021` give the adversary one line. For larger
# $n_3$ they refer to an approximate attack, in an appendix that our copy lacks. The [exact attack](../abstention/threat_model) needs no
# approximation, so this page measures the true robust error on real features. The experiment is the book's own. The adversary
# perturbs features, not pixels.
#
# ```{prf:proposition} Robust error is monotonic in the dimension
# :label: prop-dimension
# At any $\tau$ and $\sigma$, the robust error against a uniform subspace is non-decreasing in $n_3$. It is at
# most the mean over test points of $\min(1, B)$, where $B$ is Theorem 5.1's bound at that point's distance $r$ to
# another class.
# ```
#
# ```{prf:proof}
# Couple the two adversaries, by drawing $n_3 + 1$ independent standard normal vectors. By rotational invariance their span is uniform,
# and so is the span of the first $n_3$, which lies inside it. Every attack along the smaller span is therefore one along the larger.
# For the second claim, apply Theorem 5.1 to the kept training points at each test point, and note that no probability exceeds 1.
# ```

# %% tags=["parameters"]
profile = "gpu"  # the shipped encoders, on any device; or quick, or paper
encoders = "supervised,self-supervised"
n3 = [1, 2, 4, 8, 16, 32]
tau = None  # unset, the one that abstains on 2.2% of the validation images
sigma = 0.0
images = 1000  # evenly spaced test images, at most the profile's
seed = 0
data = None  # a local copy of CIFAR-10
device = None

# %%
import matplotlib.pyplot as plt
import numpy as np
from IPython.display import display

from paperbook import pages
from paperbook.experiments import find_matched_taus, measure_by_dimension
from paperbook.table_markup import ResultRow, format_result_table
from paperlib.abstention.subspaces import (
    compute_hit_probability,
    compute_robust_error_bound,
)
from paperlib.jobs.attack import AttackJob
from paperlib.jobs.encoder_recipes import ENCODERS
from paperlib.utils.stats import estimate_mean, estimate_proportion

pages.begin(globals())
encoders = pages.parse_names("encoders", encoders, ENCODERS)
dimensions = sorted(pages.parse_numbers("n3", n3))
job = AttackJob(profile, seed=seed, data=data, device=device)

taus = {}
results = {}  # By encoder, and then by n3.
for name in encoders:
    taus[name] = find_matched_taus(job, name)[0] if tau is None else tau
    results[name] = measure_by_dimension(job, name, dimensions, sigma, images)
    caption = results[name][dimensions[0]].caption.split("; n3")[0]
    print(f"{caption}; τ = {taus[name]:g}, σ = {sigma:g}.")

# %% [markdown]
# ## The attack and two upper bounds
#
# Theorem 5.1's proof has two steps: a union bound over the $m$ training points, and a Chernoff bound on the probability of passing near
# one of them. The **union bound** column stops after the first step, and uses that probability's exact value. Both bounds are capped
# at 1 for each test image, and then averaged.


# %%
def compute_bounds(result, dimension, tau):
    """Return each test point's union bound, and its bound from Theorem 5.1."""
    ratios = tau / result.tradeoff.rival
    m = result.kept_count
    probabilities = compute_hit_probability(ratios, result.n2, dimension)
    theorem_bounds = compute_robust_error_bound(ratios, m, result.n2, dimension)
    return np.minimum(1, m * probabilities), theorem_bounds


estimates = {name: [] for name in encoders}
rows = []
for name in encoders:
    for dimension, result in results[name].items():
        is_attacked = result.tradeoff.critical < taus[name]
        union_bounds, theorem_bounds = compute_bounds(result, dimension, taus[name])
        assert (union_bounds <= theorem_bounds + 1e-12).all()
        # Where the bound all but excludes an attack, none may be found.
        assert not is_attacked[union_bounds < 1e-7].any()
        assert estimate_mean(union_bounds - is_attacked).high >= 0

        row = [estimate_proportion(is_attacked)]
        row += [estimate_mean(union_bounds), estimate_mean(theorem_bounds)]
        estimates[name].append(row)
        cells = [f"{e.value:.1%} ± {100 * e.half_width:.1f}" for e in row]
        rows.append(ResultRow(f"{name}, n3 = {dimension:g}", cells))

    # With eight times the dimensions, the attack succeeds at smaller thresholds.
    medians = [np.median(r.tradeoff.critical) for r in results[name].values()]
    assert dimensions[-1] < 8 * dimensions[0] or medians[-1] < 0.9 * medians[0]

columns = ["robust error", "union bound", "Theorem 5.1"]
display(format_result_table(columns, rows), raw=True)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Robust error against the subspace's dimension, for each encoder. The exact attack starts near the natural error and rises. The union bound and Theorem 5.1's lie above it."}}
figure, panels = plt.subplots(1, len(encoders), sharey=True, squeeze=False)
for axes, name in zip(panels[0], encoders, strict=True):
    errors, unions, theorems = zip(*estimates[name], strict=True)
    points = results[name][dimensions[0]].tradeoff
    axes.plot(
        dimensions, [e.value for e in errors], "o-", ms=4, label="exact attack"
    )
    lows = [e.low for e in errors]
    highs = [e.high for e in errors]
    axes.fill_between(dimensions, lows, highs, alpha=0.2, linewidth=0)
    axes.plot(dimensions, [e.value for e in unions], "--", label="union bound")
    axes.plot(dimensions, [e.value for e in theorems], "-.", label="Theorem 5.1")
    natural_error = points.natural_error(taus[name])
    axes.axhline(natural_error, linestyle=":", color="grey", label="natural error")
    axes.set(xscale="log", xlabel="$n_3$", ylim=(0, 1.02))
    axes.set_xticks(dimensions, [f"{dimension:g}" for dimension in dimensions])
    axes.set_xticks([], minor=True)
    encoder_profile = job.get_encoder_profile(name)
    axes.set_title(f"{name}, τ = {taus[name]:g}, profile {encoder_profile}")
panels[0, 0].set_ylabel("robust error")
entries = panels[0, 0].get_legend_handles_labels()
figure.legend(*entries, loc="outside upper center", ncols=4)
plt.show()

# %% [markdown]
# ## Is the bound informative?
#
# A bound of 1 is **vacuous**: it is true of any classifier. For small $n_3$, the union bound becomes vacuous at a test point once another
# class is within about $\tau$ of it, and the theorem's within about $\sqrt e\,\tau \approx 1.65\,\tau$. Both ignore the training points
# of the true class, which are usually nearer still and shield the wrong ones. We count the images with a vacuous bound at the smallest $n_3$.

# %%
vacuous_rates = []
summaries = []
for name in encoders:
    result = results[name][dimensions[0]]
    _, theorem_bounds = compute_bounds(result, dimensions[0], taus[name])
    vacuous_rates.append(estimate_proportion(theorem_bounds == 1))
    rates = result.tradeoff.at(taus[name])
    summaries.append(
        f"{name}, at {rates.abstention.value:.1%} abstention: vacuous on "
        f"{vacuous_rates[-1]:.1%}, with a robust error of "
        f"{rates.robust_error.value:.1%}"
    )

status = pages.status_of(min(vacuous_rates, key=lambda rate: rate.low), above=0.5)
cause = "At this τ, many test images are far from every other class."
pages.verdict(
    status,
    "On real features, at a threshold that seldom abstains, the abstention paper's "
    "Theorem 5.1 gives a vacuous bound for most test images.",
    source="book",
    ours=f"With n3 = {dimensions[0]:g}, {'; '.join(summaries)}",
    cause="" if status == "reproduced" else cause,
    note="This does not contradict the theorem, which the paper states for τ much "
    "smaller than the distance to another class. The constant √e is the book's.",
)

# %% [markdown]
# ## What to try
#
# - `-p profile quick -p n3 1,64,256,480`. At which dimension does the defence fail?
# - Halve `tau`. The bound becomes informative. What happens to the abstention rate, in [Figure 5](../abstention/figure_5)?
