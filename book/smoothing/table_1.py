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
# # Table 1: what the regularizer gains
#
# Randomized smoothing certifies a large radius only where the base classifier gives the same class under almost all of
# the noise. Cross-entropy does little to reward that, so the paper adds its [similarity regularizer](similarity) with
# weight $\beta$. Its Table 1 trains under Normal-Uniform noise at 13 values of $\beta$, and certifies with
# [the hybrid](hybrid). Its §3.1 finds three regimes:
#
# 1. A small $\beta$ raises the certified radii and lowers accuracy, which is a **robustness–accuracy trade-off**.
# 2. A larger $\beta$ leaves the radii on a plateau.
# 3. At $\beta = 24$, accuracy and radii collapse.
#
# This page tests each, by default on CIFAR-10 {cite:p}`krizhevsky2009`. [How the tables are made](method) defines
# accuracy and the average certified radius (ACR), and explains our smaller set-up, the intervals and the verdicts. The
# radius is the hybrid's larger one: within it, the prediction is the certified class or an abstention.
#
# To run the page at your own $\sigma$, in seconds and with no download:
#
# ```bash
# papermill book/smoothing/table_1.ipynb out.ipynb -p profile quick -p sigma 0.25
# ```

# %% tags=["parameters"]
profile = None  # quick, laptop, gpu or paper; unset, gpu if stored or on CUDA
sigma = None  # another name for sigma_n
sigma_n = None  # the training noise's Gaussian part; unset, 0.5
sigma_u = None  # each σ left unset scales with sigma_n, at the paper's ratios
cert_sigma_n = None  # the certification noises
cert_sigma_u = None
betas = None  # unset, 0, 3 and whichever others of the paper's 13 are stored
seeds = 1  # the number of seeds, for β of 0 and 3
n = None  # samples per image and noise; unset, the profile's
images = None  # evenly spaced test images; unset, the profile's
alpha = 0.001
early_stop = True
seed = 0  # the first seed
data = None  # a local copy of CIFAR-10
device = None

# %% tags=["hide-input"]
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

from paperbook import pages
from paperbook.comparisons import METRICS, estimate_contrast
from paperbook.display import Table, estimate_change, report_claim
from paperbook.published import get_published_table
from paperbook.sigma_parameter import resolve_sigma
from paperbook.tables import BETAS, KEY_BETAS, TableBuilder
from paperlib import Gaussian
from paperlib.jobs.defaults import NoiseLevels
from paperlib.reporting import plots
from paperlib.utils.stats import HOLDS, compute_lower_bound

pages.begin(globals())
sigmas = NoiseLevels.from_sigma_n(
    resolve_sigma(sigma, "sigma_n", sigma_n, default=0.5),
    sigma_u=sigma_u,
    cert_sigma_n=cert_sigma_n,
    cert_sigma_u=cert_sigma_u,
)
options = {"alpha": alpha, "early_stop": early_stop, "seed": seed, "seeds": seeds}


def build_rows(settings, complete):
    values = pages.parse_numbers("betas", betas, BETAS if complete else KEY_BETAS)
    builder = TableBuilder.from_profile(settings, n, images, **options)
    return builder.build_table_1(sigmas, values)


table = Table.select("Table 1", build_rows, profile, data, device)
settings = table.runs.profile
print(", ".join(f"{name} = {value:g}" for name, value in vars(sigmas).items()))
print(table.runs.plan)

# %% [markdown]
# ## The table
#
# Each row trains its own network from random weights, and the caption names that network. Every measured figure is
# recomputed here from the stored Monte Carlo counts.

# %% tags=["hide-input"]
losses = {
    loss.beta: loss for loss in sorted(table.rows, key=lambda loss: loss.beta)
}
table.show(names={loss: f"β = {beta:g}" for beta, loss in losses.items()})
rows = {beta: table[loss] for beta, loss in losses.items()}

# %% tags=["hide-input"] mystnb={"image": {"alt": "Accuracy, l1 ACR and l2 ACR against beta, measured with 95% intervals, beside the published figures."}}
published_table = get_published_table("Nandi et al. 2023 supplement", "Table 1")
paper_rows = dict(zip(BETAS, published_table.values(), strict=True))
has_paper_settings = any(map(table.get_published_row, table.rows))

figure, panels = plt.subplots(1, 3, sharex=True, figsize=(7.5, 2.9))
columns = [
    ("accuracy", "accuracy_pct", 100),
    ("l1", "acr_l1", 1),
    ("l2", "acr_l2", 1),
]
for axes, (metric, key, scale) in zip(panels, columns, strict=True):
    estimates = [estimate_contrast(metric, (1, row)) for row in rows.values()]
    values = [estimate.value for estimate in estimates]
    half_widths = [estimate.half_width for estimate in estimates]
    axes.errorbar(list(rows), values, half_widths, fmt="o", ms=4, label="measured")
    if has_paper_settings:
        paper_values = [row[key] / scale for row in paper_rows.values()]
        axes.plot(BETAS, paper_values, "s--", ms=3, label="published")
    axes.set(xlabel="β", title=METRICS[metric], ylim=(0, None))
panels[0].legend(loc="lower left")
figure.suptitle(table.short_caption, fontsize="medium")
plt.show()

# %% [markdown]
# A few easy images can lift an average {cite:p}`sun2024`, so read the whole curve too. The **certified accuracy** at
# radius $r$ is the fraction of images that are certified with the true label and a radius of at least $r$. The ACR is
# the area under this curve. The curve ends at the largest radius that $n$ samples can certify.

# %% tags=["hide-input"] mystnb={"image": {"alt": "Measured certified accuracy against radius, in l1 and l2, with one curve and its 95% band for each of a few betas."}}
plotted_betas = [beta for beta in rows if len(rows) <= 4 or beta in (0, 3, 10, 24)]
curves = {f"β = {beta:g}": rows[beta][0].metrics for beta in plotted_betas or rows}
figure = plots.plot_certified_accuracy(curves)
figure.suptitle(table.short_caption, fontsize="medium")
plt.show()

# %% [markdown]
# ## The trade-off
#
# The rows share their images and their noise samples, so the interval of a difference is narrower than those above.

# %% tags=["hide-input"]
citation = {"source": "smoothing", "location": "§3.1, Table 1"}
recipe = settings.recipe
setup_text = (
    f"We train {recipe.architecture} for {recipe.epochs} epochs on "
    f"{table.runs.dataset.source}. The paper trains ResNet-110 for 300."
)
paper_changes = {
    key: paper_rows[3][key] - paper_rows[0][key] for key in paper_rows[0]
}
paper_gain = (
    f"{paper_changes['acr_l1']:+.3f} in ℓ1 ACR and {paper_changes['acr_l2']:+.3f} "
    "in ℓ2 ACR, at β = 3 and σ_N = 0.5"
)
moderate_betas = [beta for beta in rows if 0 < beta <= 20]
if 0 in rows and moderate_betas:
    beta = 3 if 3 in rows else moderate_betas[0]
    changes = {
        metric: estimate_change(metric, rows[0], rows[beta]) for metric in METRICS
    }
    is_default = (sigmas, betas, n, images) == (NoiseLevels(), None, None, None)
    if is_default and settings.name == "gpu":
        assert changes["l1"].verdict() == changes["l2"].verdict() == HOLDS
    report_claim(
        f"The similarity regularizer raises mean ACR, from β = 0 to {beta:g}.",
        changes["mean"],
        **citation,
        published=paper_gain,
        cause=setup_text,
        note=f"By norm: {changes['l1']:+.3f} in ℓ1, {changes['l2']:+.3f} in ℓ2.",
        quantity="change in mean ACR",
        main=True,
    )
    report_claim(
        f"The similarity regularizer lowers accuracy, from β = 0 to {beta:g}.",
        changes["accuracy"],
        -np.inf,
        0,
        **citation,
        published=f"{paper_changes['accuracy_pct']:+.1f}%, from β = 0 to 3 at "
        "σ_N = 0.5",
        cause=setup_text,
        quantity="change in accuracy",
        number_format="+.1%",
    )
else:
    pages.verdict(
        "not tested",
        "The similarity regularizer raises mean ACR and lowers accuracy.",
        **citation,
        published=paper_gain,
        cause="It needs the unregularized row, and a row with β at most 20.",
        main=True,
    )

# %% [markdown]
# The trade-off has a simple source. The Gaussian radius $\sigma\Phi^{-1}(p_A)$ grows without bound as the true class's
# probability $p_A$ nears 1, and it is 0 for every $p_A \le \tfrac12$. So ACR rewards making easy images easier, even if
# some hard ones are lost. A regularizer that asks noisy copies to agree, on any class, moves $p_A$ towards 0 and 1.

# %% tags=["hide-input"] mystnb={"image": {"alt": "The fraction of images in each range of the true class's probability, for the lowest beta and for a regularized model."}}
edges = [0, 0.1, 0.5, 0.9, 0.99, 0.999, 1]
bin_labels = [f"{low:g}–{high:g}" for low, high in pairwise(edges)]
positions = np.arange(len(bin_labels))
compared_betas = dict.fromkeys([min(rows), 3 if 3 in rows else max(rows)])
figure, axes = plt.subplots(figsize=(7.5, 2.8))
for index, beta in enumerate(compared_betas):
    sample = rows[beta][0]
    gaussian_component = sample.evidence.components[0]
    counts = gaussian_component.selection + gaussian_component.counts
    p_a = counts[range(len(counts)), sample.true_labels] / counts.sum(1)
    fractions = np.histogram(p_a, edges)[0] / len(p_a)
    style = {"label": f"β = {beta:g}", "hatch": ["", "//"][index]}
    axes.bar(positions + 0.4 * index - 0.2, fractions, 0.4, **style)
axes.set_xticks(positions, bin_labels)
axes.set(xlabel="estimated $p_A$ under Gaussian noise", ylabel="fraction of images")
axes.set_title(table.short_caption, fontsize="medium")
axes.legend()
plt.show()

# %% [markdown]
# ## The plateau
#
# For the larger weights, §3.1 describes steady radii and an accuracy that moves between 52% and 55%. That range is
# approximate: two of the printed rows lie a little below it.

# %% tags=["hide-input"]
accuracies = [paper_rows[beta]["accuracy_pct"] for beta in BETAS if 6 <= beta <= 20]
print(f"Printed accuracy, β = 6 to 20: {min(accuracies)}% to {max(accuracies)}%.")
assert sum(accuracy < 52 for accuracy in accuracies) == 2

claim = "From β = 4 to 20 the radii are on a plateau: mean ACR moves by under 0.03."
paper_drift = np.mean(
    [paper_rows[20][key] - paper_rows[4][key] for key in ("acr_l1", "acr_l2")]
)
details = citation | {
    "published": f"{paper_drift:+.3f} in mean ACR, at σ_N = 0.5",
    "note": "The tolerance of 0.03 is the book's.",
}
if {4, 20} <= rows.keys():
    drift = estimate_change("mean", rows[4], rows[20])
    quantity = "change in mean ACR"
    report_claim(
        claim, drift, -0.03, 0.03, **details, cause=setup_text, quantity=quantity
    )
else:
    if {3, 24} <= rows.keys():
        drift = estimate_change("mean", rows[3], rows[24])
        details["ours"] = f"from β = 3 to 24, mean ACR changes by {drift:+.3f}"
    reason = "The test needs the networks for β = 4 and 20, which are not trained."
    pages.verdict("not tested", claim, **details, cause=reason)

# %% [markdown]
# ## The collapse
#
# A network whose output ignores its input makes the regularizer exactly 0, at a bounded cost in cross-entropy. When
# $\beta$ is large from the first step, training can settle there. Whether it does depends on the optimization, and not
# only on the loss. Our `gpu` recipe has nine layers and Muon, where the paper has 110 layers and SGD. Muon's steps keep
# their size however small the gradient is, which may help it to escape. We have not tested that explanation.

# %% tags=["hide-input"]
claim = "At β = 24, training collapses: accuracy falls below 20%."
collapsed_row = paper_rows[24]
details = citation | {
    "published": f"{collapsed_row['accuracy_pct']}% accuracy and an ACR of "
    f"{collapsed_row['acr_l2']}, at σ_N = 0.5",
    "note": "The threshold of 20% is the book's. The row has one seed.",
    "main": True,
}
if 24 in rows:
    report_claim(
        claim,
        estimate_contrast("accuracy", (1, rows[24])),
        -np.inf,
        0.2,
        **details,
        cause=f"A collapse depends on the network and the optimizer. {setup_text}",
        quantity="accuracy",
        number_format=".1%",
    )
else:
    reason = "The network for β = 24 is not trained at these settings."
    pages.verdict("not tested", claim, **details, cause=reason)

# %% [markdown]
# The printed row is consistent with such a **constant classifier**. That classifier is correct on the images of one
# class, each time with the largest radius that 100,000 samples can certify. Its ACR in both norms is therefore its
# accuracy times that radius. Its accuracy must also be the frequency of some class among the test images, which we can
# check if the paper's 500 images are ours.

# %%
max_radius = float(
    Gaussian(0.6).l2_radius(compute_lower_bound(100_000, 100_000, 0.001), 3072)
)
accuracy = collapsed_row["accuracy_pct"] / 100
constant_acr = round(accuracy * max_radius, 3)
assert constant_acr == collapsed_row["acr_l1"] == collapsed_row["acr_l2"]
evidence_text = f"{accuracy:.1%} of {max_radius:.3f} is the printed {constant_acr}"

true_labels = rows[min(rows)][0].true_labels
if has_paper_settings and len(true_labels) == 500:
    [classes] = np.nonzero(np.bincount(true_labels) == round(500 * accuracy))
    assert len(classes) > 0
    class_names = " and ".join(map(str, classes))
    evidence_text += (
        f"; classes {class_names} each have {accuracy:.1%} of our images"
    )
pages.verdict(
    "checked numerically",
    "The row β = 24 of the smoothing paper's Table 1 is consistent with a "
    "constant classifier.",
    source="book",
    ours=evidence_text,
)

# %% [markdown]
# ## Checking the radii
#
# Every figure above rests on the step from counts to radii. The check repeats that step with none of the library's
# arithmetic: SciPy's beta quantile gives the Clopper–Pearson bounds {cite:p}`clopper1934`, and [Theorem 1](theorem_1) and
# [Theorem 2](theorem_2) give the radii.

# %%
for sample in (sample for samples in rows.values() for sample in samples):
    components = sample.evidence.components
    schedule = sample.evidence.schedule
    sample_sizes = np.array(schedule.sample_sizes)
    weights = np.array([[[component.alpha_weight]] for component in components])
    total_level = sum(schedule.alpha_levels) + schedule.primary_level
    assert sample_sizes[-1] == settings.n
    assert len(sample.true_labels) == settings.image_count
    assert np.isclose(weights.sum() * total_level, alpha)

    counts = np.stack([component.top_class_counts for component in components])
    distribution = stats.beta(counts, sample_sizes - counts + 1)
    p = np.nan_to_num(distribution.ppf(weights * schedule.alpha_levels)).max(2)
    if schedule.thresholds:  # The smallest p that its primary test does not reject.
        bounds = np.nan_to_num(distribution.ppf(weights * schedule.primary_level))
        bounds = np.maximum(bounds, [0, *schedule.thresholds[:-1]])
        p = np.maximum(p, np.where(bounds < schedule.thresholds, bounds, 1).min(2))
    p = p.clip(min=0.5)
    gaussian_radii = sigmas.cert_sigma_n * stats.norm.ppf(p[0])
    uniform_radii = 2 * np.sqrt(3) * sigmas.cert_sigma_u * (p[1] - 0.5)
    labels = np.stack([component.selection.argmax(1) for component in components])
    is_wrong = ((labels != sample.true_labels) & (p > 0.5)).any(0)
    for norm, divisor in [("l1", 1), ("l2", np.sqrt(sample.evidence.dim))]:
        radii = np.maximum(gaussian_radii, uniform_radii / divisor)
        assert np.allclose(sample.metrics.radii[norm], np.where(is_wrong, 0, radii))

# %% [markdown]
# ## What to try
#
# - `-p cert_sigma_n 0.5` certifies the shipped weights at another $\sigma$, with no training.
# - `-p profile quick -p betas 0,3,4,20,24` tests all three regimes on the digits.
# - [Rerunning a page](../manual/rerun.md) lists what each change costs.
