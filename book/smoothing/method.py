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
# # How the tables are made
#
# The paper's four tables hold 26 networks. Each is a ResNet-110 that trains for 300 epochs and then makes
# $10^8$ forward passes to certify 500 images. We repeat the experiments on a smaller budget. This page lists every
# short cut, measures those that can be measured, and explains the intervals and verdicts of the table pages.
#
# The tables report two metrics, both of the smoothed classifier.
#
# - **Accuracy**, which the paper calls clean accuracy, is the fraction of test images that are certified with the true
#   label, at any radius.
# - The **average certified radius** (ACR) in a norm is the mean radius over all test images, where a wrong label or an
#   abstention counts as 0. **Mean ACR** is the mean of the $\ell_1$ and the $\ell_2$ ACR.
#
# ## The short cuts
#
# A **profile** is a named set of defaults for training and certification. The tables show the `gpu` profile, and a
# rerun that must train on a CPU uses `laptop`.
#
# | | The paper | `gpu` | `laptop` |
# |---|---|---|---|
# | Network | ResNet-110 | nine layers, with 20% of the multiplications | five convolutions, with 3% |
# | Training | 300 epochs of SGD | 30 epochs of Muon | 72 epochs of Muon, or 40 when a table page trains |
# | Regularizer | at every step | at every step | in the last 22% of the steps |
# | Samples per noise | 100,000 | at most 100,000 | at most 10,000 |
# | Sampling cost | no early stopping | 0.16 | 1.5 |
# | Failure probability $\alpha$ | 0.001 per noise | 0.001 in all | 0.001 in all |
#
# - **One seed.** Every row trains from random weights, under its own noise, once. Our intervals therefore describe
#   these networks, and not the variation from one training run to the next. The paper reports no such variation either.
# - **A small network.** An effect that needs depth or long training can be absent here and real in the paper. The `gpu`
#   learning rate is the better of two on held-out images, and its number of epochs is set by our compute budget.
# - **Networks that are not trained.** We trained only some of the paper's rows, as [listed below](#method-untrained).
# - **Data.** We train on the first 48,000 images of CIFAR-10 {cite:p}`krizhevsky2009` and hold out the other 2,000. We
#   certify every 20th test image. The supplement does not say which 500 images it uses.
# - **Early stopping.** Certification is a [group-sequential test](../beyond/early_stopping). It stops when the expected
#   gain in radius, in units of $\sigma$, no longer covers the **sampling cost**, which is charged per 100,000 samples.
#   Avoiding an abstention counts as a further gain. Stopping loses a little radius, and no validity. The stored `gpu` rows
#   have fewer interim analyses than a rerun would, and no primary tests, so they drew more samples for about the same radii.
# - **Misclassified images.** If neither smoothed classifier selects the true class from its first 100 samples, the
#   image scores 0 whatever the later samples show, so we draw none. This changes neither metric.
# - **Precision.** The stored `gpu` rows evaluate the base classifier in bfloat16, so that is the function they certify.
#
# The `quick` profile trains a dense network on 8 × 8 digits in seconds. It exercises the pages, and is no evidence about
# CIFAR-10. The `paper` profile trains ResNet-110 by the paper's recipe, on a GPU. On a table page, add
# `-p early_stop False -p alpha 0.002` for the paper's sampling too.

# %% tags=["parameters"]
profile = "gpu"  # or quick, which needs no data set
sigma = 1.0  # the noise level of the simulations that check the intervals
trials = 300  # simulated experiments in each of those checks

# %% tags=["hide-input"]
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtr

from paperbook import pages, tables
from paperbook.comparisons import (
    RunSample,
    estimate_contrast,
    estimate_paired_variances,
)
from paperbook.display import Table, format_loss_name
from paperbook.simulation import simulate_votes
from paperbook.table_runs import TableRuns
from paperbook.tables import HIGH_NOISE_LEVELS, TableBuilder
from paperlib import Gaussian
from paperlib.jobs.defaults import NoiseLevels
from paperlib.smoothing.stopping import MaxRadiusRule
from paperlib.training.config import get_profile

pages.begin(globals())
assert trials >= 100, f"trials must be at least 100, got {trials}. Try 300."
settings = get_profile(profile)
builder = TableBuilder.from_profile(settings)

# %% [markdown]
# ## What the short cuts cost
#
# At the default settings, the lines below go from the paper's figures for two rows of [Table 1](table_1) to ours, one
# short cut at a time: the `gpu` recipe, the `laptop` recipe, and then a fixed 10,000 samples. The `gpu` networks ship as
# `cifar10-table-1-beta0` and `cifar10-table-1-beta3`. The `laptop` networks ship as `cifar10-nu-0.50-beta0` and
# `cifar10-nu-0.50-beta3`, and the pages about the certifier itself use their runs.

# %% tags=["hide-input"]
small_profile = get_profile("laptop") if profile == "gpu" else settings
rows = tables.build_full_budget_rows(small_profile, NoiseLevels(), [0, 3])
rows += tables.build_full_budget_rows(
    small_profile.replace(n=10_000), NoiseLevels(), [3], early_stop=False
)
small_unregularized, small, capped = TableRuns(rows).compute_results()
table = Table("Table 1", builder.build_table_1(NoiseLevels(), [0, 3]))
[unregularized], [regularized] = table.results.values()
print(regularized.caption, small.caption, sep="\n")

results_by_beta = {
    0: [unregularized, small_unregularized],
    3: [regularized, small, capped],
}
lines = {}
for loss in table.rows:
    beta = int(loss.beta)
    if paper_row := table.get_published_row(loss):
        lines[beta, "published: ResNet-110, n = 100,000"] = [
            paper_row["accuracy_pct"] / 100,
            paper_row["acr_l1"],
            paper_row["acr_l2"],
        ]
    for result in results_by_beta[beta]:
        name = f"{result.run.metadata['profile']}, n = {result.run.config['n']:,}"
        acrs = [result.metrics.acr(norm).value for norm in ("l1", "l2")]
        lines[beta, f"measured: {name}"] = [result.metrics.accuracy.value, *acrs]
frame = pd.DataFrame(lines, index=["accuracy", "ℓ1 ACR", "ℓ2 ACR"]).T
frame.rename_axis(["β", ""]).round(3)


# %%
def compute_mean_acr(evidence):
    return RunSample(evidence, regularized.true_labels).values("mean").mean()


table_acr, small_acr, capped_acr = (
    compute_mean_acr(result.evidence) for result in results_by_beta[3]
)
print(f"At β = 3, the smaller recipe costs {1 - small_acr / table_acr:.1%}.")
print(f"Capping n at 10,000 costs a further {1 - capped_acr / small_acr:.1%}.")
if profile == "gpu":
    assert capped_acr < small_acr < table_acr
    assert abs(table_acr - (paper_row["acr_l1"] + paper_row["acr_l2"]) / 2) < 0.02

# %% [markdown]
# The cap costs most where every sample gives the same class, since the Gaussian radius is then
# $\sigma\Phi^{-1}(\alpha^{1/n})$, which only a larger $n$ can raise. A regularized network has more such images, so a
# `laptop` rerun understates what a regularizer gains.
#
# Early stopping has a cost too, which depends on the profile. To isolate it, take the class frequencies of the row
# $\beta = 3$ as the true class probabilities. Then simulate each profile's stopping rule, and a fixed budget of the
# same $n$. The `paper` profile samples as `gpu` does. At a small $n$ the loss can be slightly negative, since early
# stopping gives the Gaussian component more than half of $\alpha$.

# %% tags=["hide-input"]
probabilities = {}
for component in regularized.evidence.components:
    counts = component.selection + component.counts
    probabilities[component.noise] = counts / counts.sum(1, keepdims=True)

lines = {}
for name in ("gpu", "laptop", "quick"):
    profile_builder = TableBuilder.from_profile(get_profile(name))
    [[row]] = profile_builder.build_table_1(NoiseLevels(), [3]).values()
    rule = MaxRadiusRule(
        n=row.certification.profile.n,
        n0=100,
        alpha=0.001,
        component_count=2,
        sample_cost=row.certification.sample_cost,
    )
    sequential, fixed = (
        simulate_votes(variant, probabilities, regularized.evidence.dim)
        for variant in (rule, replace(rule, early_stop=False))
    )
    acr_loss = 1 - compute_mean_acr(sequential) / compute_mean_acr(fixed)
    work = sequential.count_evaluations().sum() / fixed.count_evaluations().sum()
    assert acr_loss > -0.01
    assert work < 1
    lines[name] = {
        "largest n": f"{rule.n:,}",
        "sampling cost": rule.sample_cost,
        "samples drawn": f"{work:.0%}",
        "mean ACR lost": f"{acr_loss:.1%}",
    }
pd.DataFrame(lines).T.rename_axis(columns="simulated")

# %% [markdown]
# (method-untrained)=
# ## The networks that are not trained
#
# A table page shows only the rows whose runs are stored. A claim that needs any other row is marked *not tested*.
# Naming the row in the page's parameters trains it.

# %% tags=["hide-input"]
paper_tables = {
    "Table 1": builder.build_table_1(NoiseLevels(), tables.BETAS),
    "Table 2": builder.build_table_2(NoiseLevels())
    | builder.build_table_2(HIGH_NOISE_LEVELS),
    "Table 3": builder.build_table_3(
        HIGH_NOISE_LEVELS, tables.build_kurtosis_pair(HIGH_NOISE_LEVELS)
    ),
    "Table 4": builder.build_table_4(0.25) | builder.build_table_4(0.5),
    "Headline rows": builder.build_headline(tables.HEADLINES),
}
for title, table_rows in paper_tables.items():
    missing_rows = Table(title, table_rows).runs.list_missing_rows()
    stored_count = len(table_rows) - len(missing_rows)
    print(f"{title}: {stored_count} of {len(table_rows)} rows stored for {profile}")
    for row in missing_rows:
        print(f"  missing: {format_loss_name(row.training.loss)}")

# %% [markdown]
# ## Intervals
#
# Every estimate is a weighted sum of rows: one row for a table's entry, and the difference of two for a comparison. Its
# 95% interval runs between the 2.5% and 97.5% quantiles of 4,000 simulated values, each of which adds three independent
# errors. The tables print half of the interval's width.
#
# **1. The choice of test images.** We use a **paired bootstrap**. It forms the weighted sum for each image, and then
# resamples the images with replacement. An image that is hard for every network cancels in a difference, so a
# comparison is sharper than the entries that it compares.
#
# **2. Monte Carlo error.** A class probability is estimated from finitely many noise samples. All images of a run see
# the same samples, a scheme called **common random numbers**, so their errors are correlated and need not average out.
# We add a normal error whose variance depends on the case.
#
# - *One run alone.* We assume the worst, which is perfect correlation. Move every image's count up by one binomial
#   standard deviation, and then down. Half the resulting range of the metric is the standard error.
# - *Several runs with one seed.* These share their samples too, up to scale, so part of the error cancels in a
#   difference. How much cancels depends on the networks, and we estimate it by **batch means**, as follows.
#
# To first order, the error of the weighted sum is linear in the counts (the **delta method**). Each noise's samples
# come in $B$ independent batches: those that select the class, and those between consecutive interim analyses. Let
# batch $b$ have $m_b$ samples, and let $T_b$ be the linear combination of its counts. If one sample contributes the
# variance $v$, then approximately
#
# $$
# \sum_{b=1}^{B} \frac{(T_b - m_b \bar T)^2}{m_b} \sim v\,\chi^2_{B-1},
# $$
#
# where $\bar T = \sum_b T_b / \sum_b m_b$. No correlation between images or runs is assumed, since $T_b$ includes them
# all. There are few batches, so each simulated value divides this sum by its own $\chi^2$ quantile, as Student's $t$
# does. The result is capped at the variance under perfect correlation.
#
# Images stop at different analyses, so we repeat this for each batch, with the images that reached it and the batches
# up to it. The variances of the batches add, as do those of the two noises. Runs with different schedules have no
# batches in common, and their standard errors add instead. We neglect the effect of the stopping rule on the
# distribution of the counts.
#
# **3. The training seed.** If every row in the sum has several seeds, their standard error enters through Student's
# $t$. The stored rows have one seed, so this term is absent from the book's intervals.
#
# The first and third errors already contain part of the second, which makes the interval conservative.
#
# ## Verdicts
#
# A claim states a range for an estimate, such as "the difference is positive".
#
# | Verdict | Meaning |
# |---|---|
# | reproduced | The whole interval is in the range. For the book's own claim, this reads *checked numerically*. |
# | differs in our set-up | None of it is. Given the short cuts, that does not refute the paper. |
# | too close to call | The interval allows either answer. |
# | not tested | The rows that the claim needs are not trained. |
#
# Where the paper uses words such as "insignificant", the book chooses a number, and the verdict says so. We make no
# correction for multiple comparisons.
#
# ## Checking the Monte Carlo error
#
# The worst case does occur. Put 500 points in front of one half-space. If the noise samples happen to point towards its
# boundary, every point's count falls at once. Our standard error must then cover the true standard deviation over
# repeated runs, which the variation between images does not.

# %%
rng = np.random.default_rng(0)
distances = rng.uniform(0.2, 1.5, 500)  # To the boundary, in units of sigma.
sample_count = 1000
p = ndtr(distances)
rule = MaxRadiusRule(sample_count, 100, 0.001, early_stop=False)
evidence = simulate_votes(rule, {Gaussian(sigma): np.c_[p, 1 - p]})
[component] = evidence.components
true_labels = component.get_selected_classes()

acrs = []
for _ in range(trials):
    noise = np.sort(rng.standard_normal(sample_count))
    component.top_class_counts[:, 0] = np.searchsorted(noise, distances)
    sample = RunSample(evidence, true_labels)
    acrs.append(sample.values("l2").mean())

true_error = np.std(acrs)
estimated_error = sample.estimate_noise_error("l2")
image_error = sample.values("l2").std() / np.sqrt(len(distances))
print(f"True standard deviation over runs  {true_error:.3f}")
print(f"Our Monte Carlo standard error     {estimated_error:.3f}")
print(f"Standard error over images         {image_error:.3f}")
assert image_error < true_error < 1.15 * estimated_error
assert estimate_contrast("l2", (1, [sample])).half_width > 1.96 * 0.87 * true_error

# %% [markdown]
# For a difference, take two half-spaces at the same distances, and certify both with the same samples. The cosine of
# the angle between their normals sets how much of the error cancels. The true difference in ACR is 0, so an interval
# from the Monte Carlo term alone should contain 0 in about 95% of the trials, or more.

# %%
distances = np.linspace(0.6, 1.5, 4)
p = ndtr(distances)
rule = MaxRadiusRule(4000, 100, 0.001)
template = simulate_votes(rule, {Gaussian(sigma): np.c_[p, 1 - p]})
n0 = rule.schedule.n0
analysis_indices = np.array(rule.schedule.sample_sizes) - 1


def certify_half_space(projections):
    """Return the run whose noise has these projections on the normal."""
    is_correct = projections < distances[:, None]
    selected = is_correct[:, :n0].sum(1)
    component = replace(
        template.components[0],
        selection=np.c_[selected, n0 - selected],
        top_class_counts=is_correct[:, n0:].cumsum(1)[:, analysis_indices],
    )
    evidence = replace(template, components=(component,))
    return RunSample(evidence, np.zeros(len(distances), int))


lines = {}
for cosine in (0, 0.99):
    differences = []
    errors = []
    covered_count = 0
    for _ in range(trials // 2):
        x, y = rng.standard_normal((2, n0 + rule.n))
        first = certify_half_space(x)
        second = certify_half_space(cosine * x + np.sqrt(1 - cosine**2) * y)
        difference = np.mean(second.values("l2") - first.values("l2"))
        variances = estimate_paired_variances("l2", [(1, second), (-1, first)])
        tail_probability = ndtr(-abs(difference) / np.sqrt(variances)).mean()
        covered_count += tail_probability > 0.025
        differences.append(difference)
        errors.append(np.sqrt(np.median(variances)))
    coverage = covered_count / len(differences)
    lines[cosine] = [np.std(differences), np.median(errors), coverage]
    assert 0.6 < np.median(errors) / np.std(differences) < 1.6
    assert coverage > 0.95 - 3 * np.sqrt(0.95 * 0.05 / len(differences))

pages.verdict(
    "checked numerically",
    "The tables' 95% intervals cover the Monte Carlo error of a difference "
    "between two runs that share their noise samples.",
    source="book",
    ours=f"coverage {lines[0][2]:.0%} and {lines[0.99][2]:.0%} for orthogonal and "
    f"nearly parallel half-spaces, in {len(differences)} simulations each",
    note="In these simulations no input stops early.",
)
columns = ["true error", "median estimate", "coverage"]
pd.DataFrame(lines, index=columns).T.rename_axis(columns="cosine").round(4)

# %% [markdown]
# ## What to try
#
# - In a real network, different images lie near different boundaries. Certify one network at several seeds, and compare
#   the spread of its ACR with `RunSample.estimate_noise_error`. How conservative is the worst case?
# - Run [Table 1](table_1) with `-p profile quick -p seeds 3`. How much does the training seed widen the intervals?
