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
# # The two-class bound
#
# [CERTIFY](../smoothing/algorithms) bounds only the top class's probability $p_A$. It assumes the worst about the rest: that the
# runner-up class has all of $1 - p_A$. With ten classes, it seldom does. A class with probability 0.6 is much more robust against
# four classes with 0.1 each than against one with 0.4, and {prf:ref}`thm-gaussian` already allows for that. This page adds the
# missing upper confidence bound on the runner-up's probability $p_B$, and measures the radius that it gains. {cite:t}`voracek2024`
# also divides $\alpha$ between these two classes.
#
# ```{prf:proposition} Two-class bound
# :label: prop-two-class
# Select class $A$ on separate samples, and fix [a schedule of analyses](early_stopping) whose levels $\alpha_j$ sum to $\alpha$.
# At analysis $j$, compute two Clopper–Pearson bounds at level $\alpha_j/2$: a lower bound from the count of $A$, and an upper
# bound from the largest count of another class. Let $\underline p_A$ and $\overline p_B$ be the tightest such bounds when
# sampling stops. Except with probability $\alpha$, the Gaussian-smoothed classifier predicts $A$ at $x + \delta$ whenever
#
# $$\|\delta\|_2 < \frac{\sigma}{2}\big(\Phi^{-1}(\underline p_A) - \Phi^{-1}(\overline p_B)\big).$$
#
# For the uniform-smoothed classifier with half-width $\lambda$, the condition is
#
# $$\|\delta\|_1 < \lambda\,(\underline p_A - \overline p_B).$$
# ```
#
# One might expect a Bonferroni correction over all the classes. None is needed: only the true runner-up's probability must be
# bounded, even though we do not know which class that is.
#
# ```{prf:proof}
# **The bounds.** Given $A$, let $B$ be the most probable other class. It does not depend on the estimation samples, so its count at
# analysis $j$ is binomial, and the upper bound from that count fails with probability at most $\alpha_j/2$. The largest count of
# another class is at least that of $B$, and the bound increases with the count. So the bound that we compute fails no more often,
# and when it holds for $B$, it holds for every less probable class. By the union bound, as in {prf:ref}`prop-looks`, all the lower
# and upper bounds hold except with probability $\sum_j (\alpha_j/2 + \alpha_j/2) = \alpha$. Suppose that they do.
#
# **The radii.** The Gaussian radius is {prf:ref}`thm-gaussian`. Under uniform noise, the proof of {prf:ref}`thm-uniform` bounds the
# total variation distance by $\|\delta\|_1/2\lambda$. No class probability changes by more than that, so for each class $c \ne A$,
#
# $$\begin{aligned}
# &p_A(x + \delta) - p_c(x + \delta) \\
# &\quad \ge \underline p_A - \overline p_B - \|\delta\|_1/\lambda ,
# \end{aligned}$$
#
# which is positive within the radius.
# ```
#
# The proposition does not need $p_A > \tfrac12$. Nor does PREDICT, which tests the top class against the runner-up. Nor does
# {prf:ref}`prop-hybrid`, which needs only that each component predicts its class within its own radius.
#
# The option is `certify(images, two_class=True)`, or `evidence.certificate(two_class=True)` on stored votes. A run stores the other
# classes' counts only at its last analysis. For an earlier one, paperlib uses the smaller of two numbers that cannot be too low:
# the largest of those final counts, and the number of votes against $A$ at that analysis.

# %% tags=["parameters"]
profile = "laptop"  # of the trained models in the last section; or quick
sigma = 0.5  # of both noises on the synthetic classifier
top = 0.45  # the synthetic classifier's probability of A
rival = 0.15  # its probability of the runner-up class
trials = 5000  # independent runs in the coverage check
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.stats import norm, uniform

from paperbook import pages
from paperbook.simulation import simulate_votes
from paperbook.table_runs import TableRuns
from paperbook.tables import build_full_budget_rows
from paperlib import Gaussian, PaperlibError, Uniform
from paperlib.jobs.defaults import NoiseLevels
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.smoothing.stopping import MaxRadiusRule
from paperlib.training.config import get_profile
from paperlib.utils.stats import (
    compute_lower_bound,
    compute_upper_bound,
    estimate_mean,
)
from paperlib.utils.validation import check_int

pages.begin(globals())
if not 0 < rival < top < 1 - rival:
    raise PaperlibError(
        "top and rival must satisfy 0 < rival < top and top + rival < 1, "
        f"got top = {top} and rival = {rival}. Try top = 0.6 and rival = 0.1"
    )
trials = check_int("trials", trials, minimum=1000)  # The control needs this many.

# %% [markdown]
# For example, take 1,000 samples and $\alpha = 0.001$. Let $A$ have 600 votes, and the runner-up 100.

# %%
standard_gaussian = Gaussian(1)
one_class_radius = standard_gaussian.l2_radius(
    compute_lower_bound(600, 1000, 0.001)
)
two_class_radius = standard_gaussian.l2_radius(
    compute_lower_bound(600, 1000, 0.0005),
    rival=compute_upper_bound(100, 1000, 0.0005),
)
print(f"one class: {one_class_radius:.4f} σ; two classes: {two_class_radius:.4f} σ")
assert np.allclose(
    [one_class_radius, two_class_radius], [0.1284, 0.6122], atol=5e-5
)

# %% [markdown]
# ## The radius is tight
#
# Let the base classifier predict $A$ in the left tail of the first coordinate, and $B$ in the right tail. Divide the interval
# between them among many improbable classes. A shift to the right then takes probability mass from $A$, and gives it to $B$, as fast
# as the noise allows. So $B$ must overtake $A$ exactly at the radius. The output compares it with the one-class radius.

# %%
half_width = Uniform(sigma).half_width
distributions = {
    Gaussian(sigma): norm(0, sigma),
    Uniform(sigma): uniform(-half_width, 2 * half_width),
}


def compute_class_probabilities(distribution, shift):
    """Return the probabilities of A and B after a shift along the first axis."""
    p_a = distribution.cdf(distribution.ppf(top) - shift)
    p_b = distribution.sf(distribution.isf(rival) - shift)
    return p_a, p_b


for noise, distribution in distributions.items():
    radius = noise.l1_radius(top, rival)
    print(f"{noise}: R = {radius:.4f}, against {noise.l1_radius(top):.4f}")
    assert np.greater(*compute_class_probabilities(distribution, 0.999 * radius))
    assert np.less(*compute_class_probabilities(distribution, 1.001 * radius))
pages.verdict(
    "checked numerically",
    "Given the probabilities of the top and runner-up classes, the two-class "
    "radius is tight under Gaussian and under uniform noise.",
    source="book",
    ours=f"With probabilities {top} and {rival}, a worst-case classifier changes "
    "its prediction within 0.1% of the radius, under each noise.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Under Gaussian and under uniform noise, the probability of A falls and that of B rises with the shift. They cross at the edge of the shaded, certified range."}}
figure, panels = plt.subplots(1, 2, sharey=True)
for axes, (noise, distribution) in zip(panels, distributions.items(), strict=True):
    radius = noise.l1_radius(top, rival)
    shifts = np.linspace(0, 2 * radius, 200)
    p_a, p_b = compute_class_probabilities(distribution, shifts)
    axes.plot(shifts, p_a, "-", label="A")
    axes.plot(shifts, p_b, "--", label="B")
    axes.axhline(0.5, color="gray", linestyle=":")
    axes.axvspan(0, radius, color="C2", alpha=0.2)
    axes.set(title=noise, xlabel="shift (certified: shaded)", xlim=(0, shifts[-1]))
panels[0].set(ylabel="class probability", ylim=(0, None))
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
plt.show()

# %% [markdown]
# ## The two bounds hold simultaneously
#
# Run the library's sampling loop on these class probabilities, and count the runs in which either bound is wrong. At
# $\alpha = 0.1$, failures are frequent enough to measure. The control gives each bound all of $\alpha$, and must fail too often.

# %%
COVERAGE_ALPHA = 0.1
remaining_mass = 1 - top - rival
other_class_count = int(2 * remaining_mass / rival) + 1
other_probabilities = np.full(other_class_count, remaining_mass / other_class_count)
probabilities = np.r_[top, rival, other_probabilities]


def simulate_failure_rate(alpha, early_stop):
    rule = MaxRadiusRule(n=10_000, n0=100, alpha=alpha, early_stop=early_stop)
    trial_probabilities = {standard_gaussian: np.tile(probabilities, (trials, 1))}
    [votes] = simulate_votes(rule, trial_probabilities, seed=seed).components
    lower_bounds, upper_bounds = votes.compute_two_class_bounds(rule.schedule)
    labels = votes.get_selected_classes()
    p_selected = probabilities[labels]
    p_best_other = np.where(labels == 0, rival, top)
    return np.mean((lower_bounds > p_selected) | (upper_bounds < p_best_other))


fixed_rate = simulate_failure_rate(COVERAGE_ALPHA, early_stop=False)
early_rate = simulate_failure_rate(COVERAGE_ALPHA, early_stop=True)
control_rate = simulate_failure_rate(2 * COVERAGE_ALPHA, early_stop=False)

standard_error = np.sqrt(COVERAGE_ALPHA * (1 - COVERAGE_ALPHA) / trials)
max_rate = COVERAGE_ALPHA + 4 * standard_error
assert max(fixed_rate, early_rate) <= max_rate
assert control_rate > max_rate, (
    f"the control's failure rate must exceed {max_rate:.3f}, got "
    f"{control_rate:.3f} with trials = {trials}. Raise trials"
)
pages.verdict(
    "checked numerically",
    "Confidence bounds on the top class and on the largest other count, at α/2 "
    "each, hold simultaneously except with probability α.",
    source="book",
    ours=f"At α = {COVERAGE_ALPHA}, over {trials:,} simulated runs, the failure "
    f"rate is {fixed_rate:.3f} with a fixed budget and {early_rate:.3f} with early "
    f"stopping. With α for each bound, it is {control_rate:.3f}.",
    note="The check allows four standard errors. The page proves the claim.",
)

# %% [markdown]
# ## The gain on trained models
#
# These models are trained with and without the [similarity regularizer](../smoothing/similarity), whose weight is $\beta$. We
# compute the hybrid's certificates from the same stored votes, with and without the option. The fixed budget is 10,000 samples.
# Each gain in average certified radius (ACR) has a paired 95% interval over images, which omits the Monte Carlo error that the
# images share.

# %% tags=["hide-input"]
settings = get_profile(profile)
rows = build_full_budget_rows(settings, NoiseLevels(), betas=[0, 3])
rows += build_full_budget_rows(
    settings.replace(n=10_000), NoiseLevels(), betas=[3], early_stop=False
)
names = ["β = 0, early stopping", "β = 3, early stopping", "β = 3, fixed budget"]


def format_metrics(metrics):
    return {
        "accuracy": f"{metrics.accuracy.value:.1%}",
        "abstains": f"{metrics.abstained.mean():.1%}",
        "ℓ1 ACR": f"{metrics.acr('l1').value:.3f}",
        "ℓ2 ACR": f"{metrics.acr('l2').value:.3f}",
    }


table = {}
for name, result in zip(names, TableRuns(rows).compute_results(), strict=True):
    print(f"{name}. {result.caption}")
    one_class = result.metrics
    two_class = CertificationMetrics.from_certificate(
        result.evidence.certificate(two_class=True), result.true_labels
    )
    radius_changes = two_class.radii["l2"] - one_class.radii["l2"]
    gain = estimate_mean(radius_changes)
    assert gain.low > 0, f"expected a gain in ℓ2 ACR for {name}, got {gain:.3f}"
    table[name, "one class"] = format_metrics(one_class) | {"ℓ2 gain": ""}
    table[name, "two classes"] = format_metrics(two_class) | {
        "ℓ2 gain": f"{gain:.3f}"
    }
pd.DataFrame(table).T

# %% tags=["hide-input"] mystnb={"image": {"alt": "Each image's change in radius against its one-class radius. Small radii gain most, and the largest lose a little."}}
figure, axes = plt.subplots()
axes.axhline(0, color="gray", linewidth=0.8)
axes.plot(one_class.radii["l2"], radius_changes, "o", markersize=3, alpha=0.6)
axes.set(xlabel=r"one-class $\ell_2$ radius", ylabel="change with two classes")
axes.set_title(f"{name}; profile {profile}, {len(radius_changes)} images")
plt.show()

# %% [markdown]
# The gain goes to images whose remaining probability mass is spread over several classes, and those tend to have small radii. If
# one class has all of that mass, the upper bound adds nothing, and the radius shrinks slightly because $\alpha$ is divided.
#
# Choose the option before seeing the votes. Taking the larger of the two radii afterwards relies on a lower bound at level
# $\alpha$ and an upper bound at level $\alpha/2$, so its failure probability is bounded only by $3\alpha/2$.
#
# Early stopping is sound with this option, but its forecast uses the one-class radius. It soon stops for a class whose probability
# is below $\tfrac12$. That is why, at the default settings, only the fixed budget removes most abstentions.
#
# ```{admonition} Exercise
# A problem has only two classes. What does `two_class=True` do to its radii?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# It shrinks them. The runner-up has all the other votes, so $\overline p_B = 1 - \underline p_A$. The result is the one-class
# radius, but at level $\alpha/2$.
# ```

# %% tags=["hide-cell"]
rule = MaxRadiusRule(n=1000, n0=100, alpha=0.001, early_stop=False)
evidence = simulate_votes(rule, {standard_gaussian: [[0.8, 0.2]]}, seed=seed)
radius = evidence.certificate(two_class=True).l2
count = evidence.components[0].top_class_counts[0]
lower_bound = compute_lower_bound(count, 1000, 0.0005)
assert np.allclose(radius, standard_gaussian.l2_radius(lower_bound))
assert radius < evidence.certificate().l2
