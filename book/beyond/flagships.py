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
# # Training for the radius
#
# The paper's regularizer asks a network's outputs on noisy copies to agree, and the certified radius improves as a side
# effect. This page tries two more direct ideas: a loss that estimates the radius, and a first layer that exploits the
# bounded support of uniform noise. The resulting networks ship as the two **flagships**, `cifar10-nu-0.50` and
# `cifar10-nu-1.00`. Neither idea is in the paper, and [the tables](../smoothing/method) use neither.
#
# ## A loss that estimates the radius
#
# Training to maximize the certified radius is the idea of MACER {cite:p}`zhai2020`, which makes the radius differentiable
# by averaging softmax outputs over noisy copies. We estimate it from the logits instead, with two copies. The
# **logit margin** $m$ is the true class's logit minus the runner-up class's, at a noisy copy of an image.
#
# ```{prf:proposition} The radius is a signal-to-noise ratio
# :label: prop-radius-reward
# With two classes, suppose that under $N(0, \sigma^2 I)$ the logit margin $m$ is normal, with mean $\mu > 0$ and
# standard deviation $s$. Then [Theorem 1](../smoothing/theorem_1) certifies the radius $\sigma\mu/s$.
# ```
#
# ```{prf:proof}
# The base classifier is correct when $m > 0$. Since $(m - \mu)/s$ is standard normal, that has probability
# $p = \Phi(\mu/s)$. Theorem 1 then gives the radius $\sigma\Phi^{-1}(p) = \sigma\mu/s$.
# ```
#
# A real network's margin is only roughly normal. That can make training less effective, but it cannot make a certificate
# wrong, since certification estimates the class probability directly. Each training image gets two Gaussian copies and
# one uniform copy, at the $\sigma$ values that will certify it, and the loss is
#
# $$
# L = \frac{1 - p_y^{\,q}}{q} - \beta \operatorname{clip}\!\left(\frac{\hat\mu}{\hat s},\, 0,\, 3.8\right).
# $$
#
# - The first term is the **generalized cross-entropy** of {cite:t}`zhang2018`, averaged over the two noises. Here $p_y$ is
#   the softmax output for the true class, and $q = 0.7$. Unlike cross-entropy it is bounded, so an image that stays
#   misclassified contributes little gradient.
# - $\hat\mu$ is the mean margin of an image's two Gaussian copies. Two samples are too few to estimate that image's
#   standard deviation, so $\hat s^2$ is the sample variance averaged over the batch.
# - The clip is smooth. Its limits are those of the radius: 0 for a misclassified image, and $3.8\sigma$ at most from 100,000
#   samples. We call the clipped ratio the **reward**.

# %% tags=["parameters"]
sigma = 1.0  # for the checks; the flagships keep their own noise levels
margin = 1.5  # the distance to a half-space's boundary
copies = 20_000  # in each check's batch
seed = 0

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

from paperbook import pages
from paperbook.comparisons import METRICS, RunSample, estimate_contrast
from paperbook.display import estimate_change, format_estimate, report_claim
from paperbook.flagships import FLAGSHIPS
from paperbook.published import find_published_row
from paperbook.simulation import create_half_space
from paperbook.table_runs import TableRuns
from paperbook.tables import HEADLINES, TableBuilder
from paperlib import Gaussian, Uniform
from paperlib.models.stems import ExtremesStem, IntervalStem
from paperlib.models.weight_files import resolve_weights_path
from paperlib.reporting import plots
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.smoothing.radius_loss import MAX_Z_SCORE, compute_radius_reward
from paperlib.storage.tensor_file import read_header
from paperlib.training.config import get_profile
from paperlib.utils.stats import HOLDS, estimate_mean

pages.begin(globals())

# %% [markdown]
# For a linear classifier the logit margin is exactly normal, and the radius is the distance to the boundary. The reward
# must then be that distance over $\sigma$. The smooth clip moves it by at most $(\ln 2)/2$, and by much less away from its
# two limits.

# %%
noise = Gaussian(sigma).sample((2, copies, 2), seed)
noisy = torch.from_numpy(noise) + torch.tensor([-float(margin), 0])
logits = create_half_space(0)(noisy.flatten(0, 1)).unflatten(0, (2, -1)).detach()
labels = torch.zeros(copies, dtype=torch.long)
reward = float(compute_radius_reward(logits, labels))
expected = np.clip(margin / sigma, 0, MAX_Z_SCORE)

distance_to_limit = min(expected, MAX_Z_SCORE - expected)
clip_error = np.log1p(np.exp(-2 * distance_to_limit)) / 2
assert abs(reward - expected) < clip_error + 0.05 + 12 / np.sqrt(copies)
# Scaling the logits changes no prediction, so it must not change the reward.
assert np.isclose(compute_radius_reward(100 * logits, labels), reward, atol=1e-3)
pages.verdict(
    "checked numerically",
    "For a linear classifier, the flagships' training reward estimates the "
    "certified radius in units of σ.",
    source="book",
    ours=f"reward {reward:.2f}, radius over σ {expected:.2f}",
)

# %% [markdown]
# ## Uniform noise hides less than its σ suggests
#
# A convolution averages pixels, and under Gaussian noise the mean is the unbiased estimator of least variance. Uniform
# noise has bounded support, so the extreme pixels of a patch are far more informative. The **midrange** is the average of
# the largest and the smallest value.
#
# ```{prf:proposition} The midrange beats the mean
# :label: prop-midrange
# Add independent uniform noise of standard deviation $\sigma$ to $k$ pixels of one value. Their mean estimates that value
# with variance $\sigma^2/k$. Their midrange is also unbiased, and has variance
#
# $$
# \frac{6\sigma^2}{(k+1)(k+2)} .
# $$
# ```
#
# ```{prf:proof}
# The noise is symmetric about 0, so both estimators are unbiased. Let $A$ and $B$ be the minimum and the maximum of $k$
# uniform samples on $[0, 1]$. By the moments of uniform order statistics, each has variance $kc$ and their covariance is
# $c$, where $1/c = (k+1)^2(k+2)$. So
#
# $$
# \begin{aligned}
# \operatorname{Var}\frac{A + B}{2} &= \frac{kc + kc + 2c}{4} \\
# &= \frac{1}{2(k+1)(k+2)} .
# \end{aligned}
# $$
#
# The noise's support has width $2\sqrt3\,\sigma$, which multiplies the variance by $12\sigma^2$.
# ```
#
# The layer `ExtremesStem` appends each channel's maximum and minimum over 3 × 3 and 5 × 5 pixels to its input. The check
# runs it on a constant patch. Under Gaussian noise the midrange must be worse than the mean.

# %%
variances = {}
for noise in (Uniform(sigma), Gaussian(sigma)):
    patches = torch.from_numpy(noise.sample((copies, 1, 5, 5), seed))
    _, *extremes = ExtremesStem()(patches)[:, :, 2, 2].T
    for k, maximum, negated_minimum in ((9, *extremes[:2]), (25, *extremes[2:])):
        midrange = (maximum - negated_minimum) / 2
        variance = float(midrange.square().mean()) / sigma**2
        variances[noise.kind, k] = {"mean": 1 / k, "midrange": variance}
        if isinstance(noise, Uniform):
            expected = 6 / ((k + 1) * (k + 2))
            assert abs(variance / expected - 1) < 10 / np.sqrt(copies)
        else:
            assert variance > 1 / k
pages.verdict(
    "checked numerically",
    "Under uniform noise, the midrange of k equal pixels has variance "
    "6σ²/((k + 1)(k + 2)), against σ²/k for their mean.",
    source="book",
    ours=f"{variances['uniform', 25]['midrange']:.4f} σ² in a simulation at "
    f"k = 25, where the formula gives {expected:.4f} σ²",
)
frame = pd.DataFrame(variances).T.rename_axis(["noise", "pixels"])
frame.rename_axis(columns="variance over σ²").round(4)

# %% [markdown]
# ## The interval stem
#
# A real patch is not constant, but bounded noise constrains each pixel by itself. If the noise is uniform on
# $[-\lambda, \lambda]$, a noisy pixel $y$ implies that the clean one lies in $[y - \lambda, y + \lambda] \cap [0, 1]$. At
# $\sigma = 1.16$, that interval is all of $[0, 1]$ for three pixels in four, and the fourth gives a one-sided bound.
#
# A **stem** is a network's first layer. The flagships' `IntervalStem` outputs those bounds and their 3 × 3 maxima. It
# estimates $\lambda$ from the differences between adjacent pixels, and classifies the noise as uniform if no pixel lies much
# farther out than that $\lambda$ allows. Otherwise it passes the image through. It is a fixed function of one input, and so
# merely part of the base classifier: [Theorem 1](../smoothing/theorem_1) and [Theorem 2](../smoothing/theorem_2) hold even
# when it mistakes the noise.
#
# The check gives it a smooth image. Its bounds must hold up to the error in $\lambda$, and enough of them must be
# informative.

# %%
clean = torch.linspace(0, 1, 32).expand(200, 3, 32, 32)
outputs = {}
for noise in (Uniform(sigma), Gaussian(sigma)):
    noisy = clean + torch.from_numpy(noise.sample(clean.shape, seed))
    outputs[noise.kind] = IntervalStem()(2 * noisy - 1)
    uniform_fraction = outputs[noise.kind][:, -1].mean()
    print(f"{noise}: classified as uniform on {uniform_fraction:.0%} of images")

lower = outputs["uniform"][:, 3:6] / 4
upper = 1 - outputs["uniform"][:, 6:9] / 4
half_width = Uniform(sigma).half_width
tolerance = 0.06 * half_width
assert ((lower - tolerance <= clean) & (clean <= upper + tolerance)).all()
informative_fraction = float(((lower > 0) | (upper < 1)).float().mean())
print(f"Pixels with a bound: {informative_fraction:.0%}")
assert informative_fraction > min(1, 1 / (2 * half_width)) - 0.05

# %% [markdown]
# ## Against the paper
#
# Each flagship is shown with the main paper's [headline row](../smoothing/headline) for the same certification noises. The
# paper's rows cover the whole test set. Ours cover its first 5,000 and 7,500 images, which are in random order. The paper
# gives no interval, so the comparison uses ours alone. The last line is the $\ell_1$ ACR
# [within the pixel range](box_constraint), at its worst case over images. The paper does not use that certificate.

# %% tags=["hide-input"]
profile = get_profile("gpu")
builder = TableBuilder.from_profile(profile)
rows = [flagship.build_row(profile) for flagship in FLAGSHIPS.values()]
results = dict(zip(FLAGSHIPS, TableRuns(rows).compute_results(), strict=True))


def estimate_metrics(sample):
    return {metric: estimate_contrast(metric, (1, [sample])) for metric in METRICS}


def format_metrics(estimates):
    return {
        METRICS[metric]: format_estimate(estimates[metric]) for metric in METRICS
    }


samples = {}
estimates = {}
headline_rows = {}
paper_figures = {}
columns = {}
for name, result in results.items():
    print(result.caption)
    weights_hash = read_header(resolve_weights_path(name))["hash"]
    assert result.run.config["weights"] == weights_hash
    samples[name] = RunSample(result.evidence, result.true_labels)
    estimates[name] = estimate_metrics(samples[name])
    box_metrics = CertificationMetrics.from_certificate(
        result.evidence.certificate(box=True), result.true_labels
    )
    columns[name] = format_metrics(estimates[name])
    columns[name]["box ℓ1 ACR"] = f"{box_metrics.acr('l1').value:.3f}"

    sigmas = FLAGSHIPS[name].sigmas
    [[row]] = builder.build_headline({sigmas: HEADLINES[sigmas]}).values()
    headline_rows[name] = row
    paper_row = find_published_row("headline", row.training.loss, sigmas.certifying)
    paper_figures[name] = {
        "accuracy": paper_row["accuracy_pct"] / 100,
        "l1": paper_row["acr_l1"],
        "l2": paper_row["acr_l2"],
        "mean": (paper_row["acr_l1"] + paper_row["acr_l2"]) / 2,
    }
    columns[f"paper, σ_N = {sigmas.sigma_n:g}"] = {
        METRICS[metric]: f"{value:.3f}"
        for metric, value in paper_figures[name].items()
    }
pd.DataFrame(columns).fillna("")

# %% tags=["hide-input"]
for name, figures in paper_figures.items():
    comparisons = {}
    for metric, paper_value in figures.items():
        estimate = estimates[name][metric]
        side = "not significant"
        if estimate.low > paper_value:
            side = "above"
        elif estimate.high < paper_value:
            side = "below"
        difference = estimate.value - paper_value
        comparisons[metric] = f"{METRICS[metric]} {difference:+.3f} ({side})"
    for metric in ("accuracy", "l1"):
        assert estimates[name][metric].verdict(figures[metric]) == HOLDS
    assert estimates[name]["l2"].verdict(figures["l2"]) != HOLDS
    pages.verdict(
        "checked numerically",
        f"The flagship {name} exceeds the smoothing paper's row for the same "
        "noises in accuracy and ℓ1 ACR, but not in ℓ2 ACR.",
        source="book",
        ours="ours minus the paper's: " + ", ".join(comparisons.values()),
        note=f"One seed, on {len(samples[name].true_labels):,} of the paper's "
        "10,000 test images. Only our figures have intervals.",
    )
name = "cifar10-nu-1.00"
assert estimates[name]["mean"].verdict(paper_figures[name]["mean"]) == HOLDS

# %% [markdown]
# So the flagships trade some $\ell_2$ radius for accuracy and $\ell_1$ radius. In mean ACR, `cifar10-nu-1.00` is ahead of
# the paper's row, and `cifar10-nu-0.50` is level with it.

# %% tags=["hide-input"] mystnb={"image": {"alt": "Certified accuracy against radius, in l1 and l2, for the two flagships."}}
curves = {name: sample.metrics for name, sample in samples.items()}
figure = plots.plot_certified_accuracy(curves)
counts = " and ".join(f"{len(result.true_labels):,}" for result in results.values())
title = f"Measured: profile gpu, CIFAR-10, {counts} images, n = 100,000"
figure.suptitle(title, fontsize="medium")
plt.show()

# %% [markdown]
# Methods that certify a single norm set the scale. These ACRs are recomputed from their authors' logs of all 10,000 test
# images, with the accuracy in parentheses. None was measured here. We have no such figures for the methods that denoise
# with a diffusion model, so we claim no record.
#
# | Published method | Norm | σ = 0.5 | σ = 1 |
# |---|---|---|---|
# | {cite:t}`sun2024`, ResNet-110 | $\ell_2$ | 0.760 (59.3%) | 0.844 (42.0%) |
# | Uniform noise with stability training {cite:p}`yang2020`, WRN-40-2 | $\ell_1$ | 0.612 (78.8%) | 1.028 (71.0%) |
# | Splitting noise {cite:p}`levine2021`, WRN-40-2 | $\ell_1$ | 0.617 (83.8%) | 1.071 (79.9%) |
#
# ## Against our own rows
#
# Our own headline rows have the paper's loss, and cover every 20th test image. On the images that such a row shares with
# a flagship, the comparison can be paired. It is not an ablation, because the flagship differs in its loss, its network
# and its length of training. The output also shows how far that subset is from all the flagship's images.

# %% tags=["hide-input"]
lines = {}
for name, result in results.items():
    [headline] = TableRuns([headline_rows[name]]).compute_results()
    in_subset = np.isin(result.index, headline.index)
    is_shared = np.isin(headline.index, result.index)
    flagship_sample = RunSample(
        result.evidence.select_rows(in_subset, ""), result.true_labels[in_subset]
    )
    baseline_sample = RunSample(
        headline.evidence.select_rows(is_shared, ""),
        headline.true_labels[is_shared],
    )
    lines[name, "flagship"] = format_metrics(estimate_metrics(flagship_sample))
    lines[name, "R_S"] = format_metrics(estimate_metrics(baseline_sample))
    values = samples[name].values("mean")
    subset_offset = estimate_mean(values[in_subset] - values.mean())
    outcome = report_claim(
        f"The flagship {name} has a higher ℓ1 ACR than our network with the "
        "similarity regularizer, under the same noises.",
        estimate_change("l1", [baseline_sample], [flagship_sample]),
        source="book",
        cause="The networks share few test images.",
        note=f"On these {in_subset.sum()} images, the flagship's mean ACR differs "
        f"from that on all its images by {subset_offset:+.3f}.",
        quantity="difference in ℓ1 ACR",
    )
    assert outcome == HOLDS
pd.DataFrame(lines).T

# %% [markdown]
# ## At another σ
#
# The stem adapts to the noise's width, but the layers after it have seen only one $\sigma$. Here `cifar10-nu-1.00`, which
# trained under Gaussian(1) and Uniform(1.16), certifies validation images under each noise alone. At equal $\sigma$ it is
# far more accurate under uniform noise. That is the value of the bounds, and it supports the explanation of the
# asymmetry in [Table 4](../smoothing/table_4).

# %% tags=["hide-input"]
sweep_rows = FLAGSHIPS["cifar10-nu-1.00"].build_sigma_sweep(profile)
sweep_results = TableRuns(list(sweep_rows.values())).compute_results()
setup_text, _, _ = sweep_results[0].caption.partition("; Gaussian")
print(f"{setup_text}; n = {sweep_results[0].run.config['n']}.")
accuracies = {}
for level, result in zip(sweep_rows, sweep_results, strict=True):
    accuracies[f"σ = {level:g}"] = {
        kind: RunSample(
            result.evidence, result.true_labels, kind
        ).metrics.correct.mean()
        for kind in ("gaussian", "uniform")
    }
assert accuracies["σ = 1.16"]["uniform"] > accuracies["σ = 1.16"]["gaussian"] + 0.15
pd.DataFrame(accuracies).rename_axis("accuracy under").map("{:.1%}".format)

# %% [markdown]
# (flagship-cards)=
# ## Model cards
#
# | | `cifar10-nu-0.50` | `cifar10-nu-1.00` |
# |---|---|---|
# | Certify with | `Gaussian(0.6)` and `Uniform(0.65)` | `Gaussian(1.0)` and `Uniform(1.16)` |
# | β | 0.4 | 1 |
#
# - **Network.** `interval-resnet`: the stem, then seven convolutions, with 1.5 million weights and 15% of ResNet-110's
#   multiplications.
# - **Training.** From random weights, with one seed, for 160 epochs of Muon at 0.02 and Adam at 0.01, in batches of 500 with
#   3-pixel translations and flips. The first 30% of the steps use plain cross-entropy, with half of each batch under each
#   noise.
# - **Data.** The first 48,000 training images of CIFAR-10 {cite:p}`krizhevsky2009`, and nothing else. The loss and the
#   recipes were chosen on the other 2,000, where a larger β trades accuracy for $\ell_2$ radius.
# - **Use.** Each is the base classifier of a `Hybrid`, on CIFAR-10 images in [0, 1]. Neither is meant for clean images.
# - **Limits.** Training for an average radius sacrifices hard images {cite:p}`sun2024`, and accuracy varies widely between
#   classes.

# %% tags=["hide-input"]
for name, result in results.items():
    by_class = pd.Series(result.metrics.correct).groupby(result.true_labels).mean()
    print(f"{name}: class accuracy {by_class.min():.0%} to {by_class.max():.0%}")

# %% [markdown]
# ## What to try
#
# - `paperlib train --profile quick --loss radius --sigma-n 0.3` trains with this loss on the digits, in seconds. Certify
#   it beside the default loss, and try `--beta 3`.
# - Set `sigma = 0.1`. Why does the stem then classify Gaussian noise as uniform, and why is no certificate at risk?
# - Set `margin = 0`. Why does the smooth clip still reward an image on the boundary, and why should it?
# - A real patch is not constant. At what contrast does its midrange stop being the better estimate of the central pixel?
