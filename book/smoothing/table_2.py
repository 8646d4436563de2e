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
# # Table 2: one KL term, or two?
#
# The [similarity regularizer](similarity) is a sum of two Kullback–Leibler divergences, $R_S = R_N + R_U$. Each compares
# the network's output under Normal-Uniform noise with its output under one certifying noise: Gaussian for $R_N$, and
# uniform for $R_U$. The sum costs three forward passes per step, and either term alone costs two. Is the third pass
# worth its cost?
#
# The paper's Table 2 is an **ablation**: it removes each term in turn, and gives the other a larger weight. Its §3.2
# draws three conclusions.
#
# 1. In most cases, $R_S$ gives the largest radii.
# 2. $R_U$ gives the highest accuracy.
# 3. Of the single terms, $R_N$ is preferable. $R_U$ loses more in $\ell_2$ than $R_N$ loses in $\ell_1$, which the paper
#    attributes to the asymmetric transfer between noises in [Table 4](table_4).
#
# [How the tables are made](method) explains the metrics, our smaller set-up, the intervals and the verdicts.
#
# ```bash
# papermill book/smoothing/table_2.ipynb out.ipynb -p profile quick -p sigma 0.25
# ```

# %% tags=["parameters"]
profile = None  # quick, laptop, gpu or paper; unset, gpu if stored or on CUDA
sigma = None  # another name for sigma_n
sigma_n = None  # unset, 0.5, and also 1 if it is stored
sigma_u = None  # each σ left unset scales with sigma_n, at the paper's ratios
cert_sigma_n = None
cert_sigma_u = None
regularisers = None  # unset, all three if stored, and otherwise R_N and R_S
seeds = 1  # the number of seeds
n = None  # samples per image and noise; unset, the profile's
images = None  # evenly spaced test images; unset, the profile's
alpha = 0.001
early_stop = True
seed = 0  # the first seed
data = None  # a local copy of CIFAR-10
device = None

# %% tags=["hide-input"]
from dataclasses import astuple
from itertools import product

import matplotlib.pyplot as plt
import numpy as np

from paperbook import pages
from paperbook.comparisons import METRICS
from paperbook.display import Table, estimate_change, report_claim
from paperbook.published import get_published_table
from paperbook.tables import HIGH_NOISE_LEVELS, REGULARIZERS, TableBuilder
from paperlib.jobs.defaults import NoiseLevels
from paperlib.reporting import plots
from paperlib.utils.stats import Estimate

pages.begin(globals())
assert sigma is None or sigma_n is None, (
    f"Got sigma = {sigma} and sigma_n = {sigma_n}. Set only one of them."
)
requested_levels = sigma_n if sigma is None else sigma
options = {"alpha": alpha, "early_stop": early_stop, "seed": seed, "seeds": seeds}
overrides = {
    "sigma_u": sigma_u,
    "cert_sigma_n": cert_sigma_n,
    "cert_sigma_u": cert_sigma_u,
}


def build_rows(settings, complete):
    builder = TableBuilder.from_profile(settings, n, images, **options)
    default_names = REGULARIZERS if complete else ["R_N", "R_S"]
    names = pages.parse_names(
        "regularisers", regularisers, REGULARIZERS, default_names
    )
    default_levels = [0.5, 1] if complete else [0.5]
    rows = {}
    for level in pages.parse_numbers("sigma_n", requested_levels, default_levels):
        is_high = level >= HIGH_NOISE_LEVELS.sigma_n
        reference = HIGH_NOISE_LEVELS if is_high else NoiseLevels()
        sigmas = NoiseLevels.from_sigma_n(level, reference, **overrides)
        rows |= builder.build_table_2(sigmas, names)
    return rows


table = Table.select("Table 2", build_rows, profile, data, device)
print(table.runs.plan)

# %% [markdown]
# ## The table

# %% tags=["hide-input"]
table.show()
losses_by_level = {}
for loss in table.rows:
    losses_by_level.setdefault(loss.noise.sigma_n, {})[loss.name] = loss

# %% tags=["hide-input"] mystnb={"image": {"alt": "Certified accuracy against radius under each regularizer, for one level of noise."}}
for level, losses in losses_by_level.items():
    curves = {name: table[loss][0].metrics for name, loss in losses.items()}
    figure = plots.plot_certified_accuracy(curves)
    figure.suptitle(f"$σ_N$ = {level:g}. {table.short_caption}", fontsize="medium")
    plt.show()

# %% [markdown]
# ## Where the paper's figures show each effect
#
# A replication should look for an effect where the original found it. The paper has two levels of noise, and they rank
# the regularizers differently.

# %% tags=["hide-input"]
published_table = get_published_table("Nandi et al. 2023 supplement", "Table 2")
paper_rows = {}  # By σ_N, then by regularizer, then by metric.
for label, row in published_table.items():
    level_text, _, name, _ = label.removeprefix("NU(").split()
    paper_rows.setdefault(float(level_text), {})[name] = {
        "accuracy": row["accuracy_pct"] / 100,
        "l1": row["acr_l1"],
        "l2": row["acr_l2"],
        "mean": (row["acr_l1"] + row["acr_l2"]) / 2,
    }


def compute_paper_gap(level, better, worse, metric):
    return paper_rows[level][better][metric] - paper_rows[level][worse][metric]


for level, metric in product(paper_rows, METRICS):
    values = {name: row[metric] for name, row in paper_rows[level].items()}
    ranking = sorted(values, key=values.get, reverse=True)
    text = " > ".join(f"{name} {values[name]:.4f}" for name in ranking)
    print(f"Printed, σ_N = {level:<4g}{METRICS[metric]:<10}{text}")

gaps = {
    level: compute_paper_gap(level, "R_U", "R_S", "accuracy")
    for level in paper_rows
}
assert gaps[0.5] < 0 < gaps[1]
assert not any("R_U" in label for label in list(published_table)[2:4])
pages.verdict(
    "clarification",
    "R_U is more accurate than R_S in the printed rows for σ_N = 1, but not in "
    "those for σ_N = 0.5.",
    source="smoothing",
    location="§3.2, Table 2",
    published="R_U gives higher accuracy than R_S; no noise level is named.",
    ours=f"the printed differences are {gaps[1]:+.1%} and {gaps[0.5]:+.1%}",
    note="They amount to a few of the 500 images. We read extracted text.",
)

# %% [markdown]
# The first two conclusions describe the rows for $\sigma_N = 1$. The third describes those for $\sigma_N = 0.5$; at
# $\sigma_N = 1$, $R_N$ is still ahead in $\ell_2$, but the two losses are about equal.
#
# ## Our comparisons
#
# The asymmetry in the third conclusion is a statement about mean ACR. Write $a_1$ and $a_2$ for the two ACRs, and $\bar a$
# for their mean. Then $R_U$'s loss in $\ell_2$, less $R_N$'s loss in $\ell_1$, is
#
# $$
# \begin{aligned}
# &[a_2(R_N) - a_2(R_U)] - [a_1(R_U) - a_1(R_N)] \\
# &\qquad = 2\,[\bar a(R_N) - \bar a(R_U)] .
# \end{aligned}
# $$
#
# So each conclusion says that two differences between rows are positive.

# %% tags=["hide-input"]
# Each conclusion: the better regularizer, the worse ones, and the metrics.
CONCLUSIONS = [
    ("R_S", ["R_N", "R_U"], ["mean"]),
    ("R_U", ["R_S", "R_N"], ["accuracy"]),
    ("R_N", ["R_U"], ["l2", "mean"]),
]
paper_levels = {
    loss.noise.sigma_n for loss in table.rows if table.get_published_row(loss)
}
differences = {}
for level, losses in losses_by_level.items():
    print(f"σ_N = {level:g}: differences, with 95% intervals")
    for better, worse_names, metrics in CONCLUSIONS:
        for worse, metric in product(worse_names, metrics):
            if not {better, worse} <= losses.keys():
                continue
            key = (level, better, worse, metric)
            differences[key] = estimate_change(
                metric, table[losses[worse]], table[losses[better]]
            )
            line = f"  {better} − {worse}, {METRICS[metric]:<10}"
            line += f"{differences[key]:+.3f}"
            if level in paper_levels:
                line += f"   paper {compute_paper_gap(*key):+.3f}"
            print(line)

# %% [markdown]
# A conclusion holds if the smaller of its differences is positive, so each verdict reports that one. We give no verdict
# against a conclusion at a noise level where the paper's own figures do not show it.

# %% tags=["hide-input"]
recipe = table.runs.profile.recipe
cause = (
    f"We train {recipe.architecture} for {recipe.epochs} epochs, and the paper "
    "ResNet-110 for 300. A small network may not tell the two noises apart."
)


def format_claim(better, worse_names, metrics):
    metric_names = " and ".join(METRICS[metric] for metric in metrics)
    return f"{better} beats {' and '.join(worse_names)} in {metric_names}."


def list_outside_intervals(keys):
    """List the paper's differences that lie outside our intervals."""
    return [
        f"The paper's {compute_paper_gap(*key):+.3f} in {METRICS[key[-1]]} lies "
        f"outside our {differences[key]:+.3f}, though it has its own error."
        for key in keys
        if key[0] in paper_levels
        and not differences[key].low
        <= compute_paper_gap(*key)
        <= differences[key].high
    ]


for better, worse_names, metrics in CONCLUSIONS:
    comparisons = list(product([better], worse_names, metrics))
    paper_gaps = {
        level: min(compute_paper_gap(level, *pair) for pair in comparisons)
        for level in paper_rows
    }
    paper_text = " and ".join(
        f"{gap:+.4f} at σ_N = {level:g}" for level, gap in paper_gaps.items()
    )
    details = {
        "source": "smoothing",
        "location": "§3.2, Table 2",
        "published": f"smaller difference {paper_text}",
    }
    other_results = []
    is_tested = False
    for level, losses in losses_by_level.items():
        keys = [(level, *comparison) for comparison in comparisons]
        keys = [key for key in keys if key in differences]
        if not keys:
            continue
        # The minimum of the lower limits is positive only if every one is.
        limits = np.min([astuple(differences[key]) for key in keys], axis=0)
        smaller = Estimate(*limits)
        if level in paper_levels and paper_gaps[level] <= 0:
            text = f"smaller difference {smaller:+.3f} at σ_N = {level:g}"
            other_results.append(text)
            continue
        trained_names = [name for name in worse_names if name in losses]
        report_claim(
            f"At σ_N = {level:g}, {format_claim(better, trained_names, metrics)}",
            smaller,
            **details,
            cause=cause,
            note=" ".join(list_outside_intervals(keys)),
            quantity="smaller difference",
        )
        is_tested = True
    if not is_tested:
        effect_level = max(paper_gaps, key=paper_gaps.get)
        reason = "The networks that it compares are not all trained."
        if other_results:
            reason = (
                f"The paper's figures show this only at σ_N = {effect_level:g}, "
                "and those networks are not trained."
            )
        pages.verdict(
            "not tested",
            "Among the KL regularizers, "
            + format_claim(better, worse_names, metrics),
            **details,
            ours="; ".join(other_results),
            cause=reason,
        )

# %% [markdown]
# At the default settings, our three networks cannot be told apart. That is to be expected if a network responds to
# Gaussian and uniform noise in nearly the same way, for then $R_N$ and $R_U$ are nearly the same penalty.
# [Table 3](table_3) gives a reason why ours may.
#
# ## What to try
#
# - `-p sigma 1 -p regularisers R_N,R_U,R_S` trains the three networks on which the first two conclusions rest.
# - The three noisy copies differ in strength as well as shape, since
#   $\sigma_U < \sigma_N < \sqrt{\sigma_N^2 + \sigma_U^2}$. Set `sigma_u` equal to `sigma_n`. Should any difference between
#   $R_N$ and $R_U$ remain?
