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
# # The hybrid certificate
#
# [Gaussian noise](theorem_1) certifies well in $\ell_2$, and [uniform noise](theorem_2) in $\ell_1$. To get both, {cite:t}`nandi2023` build a
# **Gaussian-smoothed classifier** $g_N$ and a **uniform-smoothed classifier** $g_U$ from one base classifier. We call these the
# **components** of the **hybrid**, which runs [CERTIFY](algorithms) on each and combines the results:
#
# | The two components | The hybrid's certificate |
# |---|---|
# | certify the same class | that class, with the larger radius in each norm |
# | one abstains | the other's |
# | disagree, or both abstain | abstain |
#
# This page works out what that radius guarantees. The supplement does not define the rule, so we take it from `certify.py` in
# [the authors' code](https://github.com/val-iisc/NU-Certified-Robustness/tree/b988c6a357004b77f317350241f819b89e3f5823/code).
# The supplement states no guarantee for it either. The proposition is the book's own, and the three examples clarify the rule:
# they contradict no statement that we have seen from the authors.
#
# ```{prf:proposition} What the hybrid guarantees
# :label: prop-hybrid
# Certify the components at two levels that are fixed in advance and sum to $\alpha$, and let the result be class $A$.
# Except with probability $\alpha$:
#
# 1. within the **larger** radius, at least one component predicts $A$, so a classifier that answers only when
#    both agree returns $A$ **or abstains**;
# 2. within the **smaller** radius (0 if a component abstained), both predict $A$, so the prediction is constant.
#
# Run PREDICT on each component at level $\alpha'$, and answer only if both return the same class. If the certificate holds,
# that procedure satisfies part 1, except with probability $\alpha'$.
# ```
#
# ```{prf:proof}
# Each component's certificate fails with probability at most its level. By the union bound (the Bonferroni correction), both hold
# except with probability $\alpha$. Suppose that they do.
#
# Within the larger radius, the component that supplied it predicts $A$, by {prf:ref}`thm-gaussian` or {prf:ref}`thm-uniform`.
# Within the smaller, the other component does too. The sampled procedure returns another class only if PREDICT returns it for the
# supplying component. That is an error of PREDICT, which has probability at most $\alpha'$.
# ```

# %% tags=["parameters"]
profile = "laptop"  # for the last section; "quick" needs no data set
sigma = None  # σ_N of that section's training noise; Table 1's if unset
n = 100_000  # samples for the synthetic classifier
repeats = 20_000  # trials of each simulation
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from scipy.stats import binom

from paperbook import pages
from paperbook.simulation import simulate_votes
from paperbook.table_runs import TableRuns
from paperbook.tables import build_full_budget_rows, convert_to_prediction
from paperlib import Gaussian, Hybrid, Uniform
from paperlib.jobs.defaults import NoiseLevels
from paperlib.smoothing.stopping import MaxRadiusRule, PredictionRule
from paperlib.smoothing.votes import ABSTAIN
from paperlib.training.config import get_profile
from paperlib.utils.stats import compute_lower_bound
from paperlib.utils.validation import check_positive

pages.begin(globals())
noise_levels = NoiseLevels()
if sigma is not None:
    noise_levels = NoiseLevels.from_sigma_n(check_positive("sigma", sigma))

# %% [markdown]
# ## The hybrid can abstain inside the larger radius
#
# Take 50 dimensions, and both standard deviations equal to 1. Let the base classifier predict $A$ inside the uniform noise's cube or where
# $z_1 < \tfrac12$, and $B$ elsewhere. Gaussian noise nearly always leaves the cube, so the two components have
# different decision boundaries.

# %%
gaussian = Gaussian(1)
uniform = Uniform(1)
dim = 50
half_width = uniform.half_width
CLASS_A = 0
CLASS_B = 1


class CubeOrHalfSpace(torch.nn.Module):
    def forward(self, z):
        is_class_a = (z.abs().amax(1) <= half_width) | (z[:, 0] < 0.5)
        return torch.stack([is_class_a, ~is_class_a], 1).float()


def compute_p_a(noise, t, dim=dim):
    """Return the exact probability of class A at the point t·e₁."""
    p_half_space = noise.cdf(0.5 - t)
    p_axis_inside = noise.cdf(half_width) - noise.cdf(-half_width)
    p_first_axis = noise.cdf(half_width - t) - p_half_space
    return p_half_space + p_first_axis * p_axis_inside ** (dim - 1)


hybrid = Hybrid(CubeOrHalfSpace(), gaussian, uniform, progress=False)
origin = torch.zeros(1, dim)
perturbed = 1.6 * torch.eye(1, dim)
certificate = hybrid.certify(origin, n=n, seed=seed, early_stop=False)
larger_radius = certificate.l1.item()
smaller_radius = certificate.constant_l1.item()
p_perturbed = {noise: float(compute_p_a(noise, 1.6)) for noise in hybrid.noises}
print(f"at 0: class A, ℓ1 radii {larger_radius:.2f} and {smaller_radius:.2f}")
for noise, p in p_perturbed.items():
    print(f"at 1.6·e₁: P(A) is {p:.4f} under {noise}")

assert certificate.label.item() == CLASS_A
assert smaller_radius <= gaussian.l1_radius(compute_p_a(gaussian, 0)) < 1.6
assert larger_radius > 1.6
assert p_perturbed[gaussian] < 0.5 < p_perturbed[uniform]
assert hybrid.predict(origin, seed=seed).item() == CLASS_A
assert hybrid.predict(perturbed, n=n, seed=seed).item() == ABSTAIN
pages.verdict(
    "clarification",
    "The hybrid can abstain within its certified radius. Its prediction is "
    "certified constant only within the smaller of its two components' radii.",
    source="smoothing",
    location="the released certify.py",
    ours=f"In a synthetic example, the ℓ1 radii are {smaller_radius:.2f} and "
    f"{larger_radius:.2f}, and the hybrid abstains at distance 1.6.",
    note="The supplement neither defines the hybrid nor claims a constant output.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "The probability of class A along the first axis. Under Gaussian noise it drops below one half just past the smaller radius. Under uniform noise it stays above one half up to the larger radius."}}
figure, axes = plt.subplots()
t = np.linspace(0, 2.4, 300)
for noise, line_style in [(gaussian, "-"), (uniform, "--")]:
    axes.plot(t, compute_p_a(noise, t), line_style, label=str(noise))
axes.axhline(0.5, color="gray", linestyle=":")
for start, stop, opacity, label in [
    (0, smaller_radius, 0.25, "certified: A"),
    (smaller_radius, larger_radius, 0.08, "certified: A or abstain"),
]:
    axes.axvspan(start, stop, alpha=opacity, label=label, color="C2", linewidth=0)
axes.set(xlabel="shift along $e_1$", ylabel="probability of A")
axes.set(xlim=(0, 2.4), ylim=(0, 1))
figure.legend(loc="outside upper center", ncols=4)
plt.show()

# %% [markdown]
# ## A prediction needs both components
#
# The certificate may use one component when the other abstains. The authors' `predict.py` applies the same fallback to predictions,
# and there it is not covered by the certificate. At $1.6\,e_1$, with 100 samples, PREDICT usually abstains on $g_U$ and returns $B$
# on $g_N$. The fallback then returns the wrong class, inside the certified radius. paperlib abstains instead.

# %%
rule = PredictionRule(n=100, alpha=0.001, early_stop=False)
probabilities = {noise: [[p, 1 - p]] * repeats for noise, p in p_perturbed.items()}
evidence = simulate_votes(rule, probabilities, seed=seed)
component_labels = np.stack(
    [votes.predict_labels(evidence.schedule) for votes in evidence.components]
)
has_a = (component_labels == CLASS_A).any(0)
has_b = (component_labels == CLASS_B).any(0)
fallback_error_rate = np.mean(has_b & ~has_a)
error_rate = np.mean(evidence.predict_labels() == CLASS_B)

assert fallback_error_rate > 0.9
assert error_rate <= 0.001
pages.verdict(
    "clarification",
    "The hybrid's certificate covers a sampled prediction only if that prediction "
    "abstains whenever either component does.",
    source="smoothing",
    location="the released predict.py",
    ours="In a synthetic example with 100 samples, falling back on one component "
    f"returns a wrong class within the radius in {fallback_error_rate:.1%} of "
    f"trials. Requiring both does so in {error_rate:.3%}.",
    note="The example is constructed to be a worst case. The paper's certified "
    "radii do not depend on this script.",
)

# %% [markdown]
# ## Two tests need a Bonferroni correction
#
# Take a threshold at distance 0.3 on a line, with both standard deviations equal to $\tfrac12$, $n = 1000$ and $\alpha = 0.05$.
# The larger radius is too large if either radius is. With each component at level $\alpha$, as in the authors' code, that has a
# probability of nearly $2\alpha$. At their default of $\alpha = 0.001$ the bound is 0.002, so the effect is small. paperlib gives each
# component $\alpha/2$ with a fixed budget, and the Gaussian one more [with early stopping](../beyond/early_stopping).

# %%
noises = (Gaussian(0.5), Uniform(0.5))


def compute_failure_probability(component_alpha):
    """Return the exact probability that either radius exceeds the true 0.3."""
    k = np.arange(1001)
    bounds = compute_lower_bound(k, 1000, component_alpha)
    p_both_sound = 1.0
    for noise in noises:
        is_sound = noise.l1_radius(bounds) <= 0.3
        p_both_sound *= binom.pmf(k, 1000, noise.cdf(0.3))[is_sound].sum()
    return 1 - p_both_sound


p_uncorrected = compute_failure_probability(0.05)
p_corrected = compute_failure_probability(0.025)

rule = MaxRadiusRule(
    n=1000, n0=100, alpha=0.05, component_count=2, early_stop=False
)
probabilities = {noise: [noise.cdf([0.3, -0.3])] * repeats for noise in noises}
simulated = simulate_votes(rule, probabilities, seed=seed).certificate()
failure_count = np.sum(simulated.l1 > 0.3)
print(f"exactly {p_uncorrected:.4f} uncorrected and {p_corrected:.4f} corrected")
print(f"paperlib, simulated: {failure_count / repeats:.4f}")

assert p_corrected <= 0.05 < p_uncorrected
assert pages.is_count_consistent(failure_count, repeats, p_corrected)
pages.verdict(
    "clarification",
    "If each component is certified at level α, the hybrid's failure probability "
    "is bounded by 2α, and can exceed α.",
    source="smoothing",
    location="the released certify.py",
    ours=f"On a threshold classifier at α = 0.05, it is {p_uncorrected:.4f}. With "
    f"α/2 for each component, it is {p_corrected:.4f}.",
    note="At the script's default α, the bound is 0.002 in place of 0.001.",
)

# %% [markdown]
# ## The guarantee, checked
#
# The last two sections checked the proposition's two failure probabilities. It remains to check the radii themselves. In the first
# example the class probabilities are known exactly, so test both parts along $e_1$, the direction of the boundary.

# %%
t = np.linspace(0, 2.4, 2401)
predicts_a = np.stack([compute_p_a(noise, t) > 0.5 for noise in hybrid.noises])
assert predicts_a.any(0)[t < larger_radius].all()
assert predicts_a.all(0)[t < smaller_radius].all()

wrong_distance = t[~predicts_a.any(0)].min()  # Both components predict B there.
pages.verdict(
    "checked numerically",
    "With probability at least 1 − α, the hybrid of a Gaussian-smoothed and a "
    "uniform-smoothed classifier returns the certified class or abstains "
    "everywhere within the larger of their radii.",
    source="book",
    ours=f"In a synthetic example, the radius is {larger_radius:.3f} and the first "
    f"wrong class is at {wrong_distance:.3f}. On a threshold classifier at "
    f"α = 0.05, {failure_count / repeats:.1%} of {repeats:,} certificates fail.",
    note="The hybrid is the smoothing paper's. The guarantee needs levels that "
    "sum to α, and a prediction on which both agree. The page proves it.",
    main=True,
)

# %% [markdown]
# ## The two radii of a trained model
#
# This model is trained with the similarity regularizer at $\beta = 3$, as in [Table 1](table_1). The paper's clean accuracy and average
# certified radius (ACR) use the larger radius. The table adds the radii within which the prediction is constant, and the accuracy
# of `predict`, which needs both components to answer.

# %%
[row] = build_full_budget_rows(get_profile(profile), noise_levels, betas=[3])
runs = TableRuns([row, convert_to_prediction(row)])
certified, predicted = runs.compute_results()
print("certify:", certified.caption)
print("predict:", predicted.caption)

metrics = certified.metrics
is_answered = (certified.labels != ABSTAIN) & (predicted.labels != ABSTAIN)
assert np.array_equal(certified.labels[is_answered], predicted.labels[is_answered])
assert 0 < metrics.acr("constant_l2").value < metrics.acr("l2").value

larger_acrs = [f"{metrics.acr(norm):.3f}" for norm in ("l1", "l2")]
smaller_acrs = [f"{metrics.acr(f'constant_{norm}'):.3f}" for norm in ("l1", "l2")]
table = {
    "certify: this class or abstain": [f"{metrics.accuracy:.1%}", *larger_acrs],
    "certify: constant prediction": ["", *smaller_acrs],
    "predict": [f"{predicted.metrics.accuracy:.1%}", "", ""],
}
pd.DataFrame(table, ["accuracy [95%]", "ℓ1 ACR [95%]", "ℓ2 ACR [95%]"]).T

# %% [markdown]
# The constant $\ell_2$ radius is small because it is the uniform-smoothed classifier's. If you need a constant prediction in
# $\ell_2$, use `Smoothed(model, Gaussian(σ))`. With [early stopping](../beyond/early_stopping), a component may stop as soon as it cannot
# raise the larger radius, so the smaller one is understated; `Hybrid.complete` continues it.
#
# ## What to try
#
# - Why can no rule that sees only the two components' outputs safely answer more often than `predict`? Ask which component supplied the radius.
#
# ```{admonition} Exercise
# The synthetic classifier has 50 dimensions. What is the fewest in which the components still disagree at $1.6\,e_1$?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# Uniform noise never leaves the cube along the other axes, so under it $A$ has probability 0.538 in any dimension. Gaussian noise
# stays inside along each with probability $2\Phi(\sqrt3) - 1 = 0.917$, so under it $A$ has probability
# $0.136 + 0.417 \cdot 0.917^{d - 1}$. That is 0.518 at $d = 2$ and 0.486 at $d = 3$, so three are enough. As $d$ grows, the total
# variation distance between the two noises tends to 1, and one component's class probabilities say almost nothing about the other's.
# ```

# %% tags=["hide-cell"]
low_dim_probabilities = compute_p_a(gaussian, 1.6, dim=np.array([2, 3]))
assert np.allclose(low_dim_probabilities, [0.518, 0.486], atol=5e-4)
