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
# # Table 3: does the noise's shape matter?
#
# Normal-Uniform noise has a shape as well as a strength. Its [excess kurtosis](kurtosis) $K$ lies between the Gaussian's
# 0 and the uniform's $-1.2$, and the paper trains at $K = -0.22$. Its Table 3 tries $K = -0.39$, finds lower accuracy and
# no larger radii, and concludes that a mildly negative kurtosis is best.
#
# That second row keeps $\sigma_N$ and raises $\sigma_U$, so its noise also has a 15% larger standard deviation. Shape
# and strength are therefore **confounded**: the table cannot say which of them caused the change. This page repeats the
# table, and adds two experiments of the book's own that hold the variance fixed. One is a sweep over $K$. The other is a
# control for the paper's central claim, that Normal-Uniform training noise is key to its results.
#
# [How the tables are made](method) explains the metrics, our smaller set-up, the intervals and the verdicts.
#
# ```bash
# papermill book/smoothing/table_3.ipynb out.ipynb -p profile quick -p sigma 0.25
# ```

# %% tags=["parameters"]
profile = None  # quick, laptop, gpu or paper; unset, gpu if stored or on CUDA
sigma = None  # another name for sigma_n
sigma_n = None  # unset, 1 for the table and 0.5 for the control
sigma_u = None  # each σ left unset scales with sigma_n, at the paper's ratios
cert_sigma_n = None
cert_sigma_u = None
kurtoses = None  # the sweep; unset, whichever of four values are stored
train_control = False  # whether to train the control's networks if not stored
seeds = 1  # the number of seeds
n = None  # samples per image and noise; unset, the profile's
images = None  # evenly spaced test images; unset, the profile's
alpha = 0.001
early_stop = True
seed = 0  # the first seed
data = None  # a local copy of CIFAR-10
device = None

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np

from paperbook import pages, tables
from paperbook.comparisons import METRICS
from paperbook.display import Table, estimate_change, report_claim
from paperbook.published import get_published_table
from paperbook.sigma_parameter import resolve_sigma
from paperbook.tables import HIGH_NOISE_LEVELS, TableBuilder
from paperlib import Uniform, load_model
from paperlib.jobs.defaults import NoiseLevels
from paperlib.reporting import plots
from paperlib.smoothing.losses import NoisyLoss
from paperlib.utils.stats import FAILS

pages.begin(globals())
options = {"alpha": alpha, "early_stop": early_stop, "seed": seed, "seeds": seeds}
overrides = {
    "sigma_u": sigma_u,
    "cert_sigma_n": cert_sigma_n,
    "cert_sigma_u": cert_sigma_u,
}
sigmas = NoiseLevels.from_sigma_n(
    resolve_sigma(sigma, "sigma_n", sigma_n, default=1.0),
    HIGH_NOISE_LEVELS,
    **overrides,
)
first_noise, second_noise = tables.build_kurtosis_pair(sigmas)


def build_rows(settings, complete):
    default_kurtoses = tables.KURTOSES if complete else []
    values = pages.parse_numbers("kurtoses", kurtoses, default_kurtoses)
    noises = [
        tables.create_noise_with_kurtosis(kurtosis, first_noise.sigma)
        for kurtosis in values
    ]
    # The sweep must vary the shape alone.
    assert np.allclose([noise.kurtosis for noise in noises], values, atol=2e-3)
    assert np.allclose([noise.sigma for noise in noises], first_noise.sigma, 1e-3)
    builder = TableBuilder.from_profile(settings, n, images, **options)
    return builder.build_table_3(sigmas, [first_noise, second_noise, *noises])


table = Table.select("Table 3", build_rows, profile, data, device)
print(table.runs.plan)

# %% [markdown]
# ## The table
#
# The first two rows follow the paper's, and any others, trained or not, belong to the sweep. No row has a regularizer.
# Each label gives the training noise's excess kurtosis and its total standard deviation.

# %% tags=["hide-input"]
names = {
    loss: f"K = {loss.noise.kurtosis:.2f}, σ = {loss.noise.sigma:.3f}"
    for loss in table.rows
}
table.show(names=names)
first_row = table[NoisyLoss(first_noise)]
second_row = table[NoisyLoss(second_noise)]
sweep_rows = {
    loss.noise.kurtosis: table[loss]
    for loss in table.rows
    if loss.noise not in (first_noise, second_noise)
}

# %% tags=["hide-input"] mystnb={"image": {"alt": "Certified accuracy against radius for the paper's two rows."}}
curves = {names[loss]: table[loss][0].metrics for loss in list(table.rows)[:2]}
figure = plots.plot_certified_accuracy(curves)
figure.suptitle(table.short_caption, fontsize="medium")
plt.show()

# %% [markdown]
# ## The paper's comparison

# %% tags=["hide-input"]
recipe = table.runs.profile.recipe
setup_text = (
    f"We train {recipe.architecture} for {recipe.epochs} epochs on "
    f"{table.runs.dataset.source}. The paper trains ResNet-110 for 300."
)
paper_first, paper_second = get_published_table(
    "Nandi et al. 2023 supplement", "Table 3"
).values()
paper_changes = {key: paper_second[key] - paper_first[key] for key in paper_first}
paper_gain = (paper_changes["acr_l1"] + paper_changes["acr_l2"]) / 2
change_text = (
    f"Raising σ_U until the training noise's K falls from "
    f"{first_noise.kurtosis:.2f} to {second_noise.kurtosis:.2f}"
)
details = {"source": "smoothing", "location": "§3.3, Table 3", "cause": setup_text}
report_claim(
    f"{change_text} adds under 0.02 to mean ACR.",
    estimate_change("mean", first_row, second_row),
    -np.inf,
    0.02,
    **details,
    published=f"{paper_gain:+.3f}, at σ_N = 1",
    note="The tolerance of 0.02 is the book's.",
    quantity="change in mean ACR",
)
outcome = report_claim(
    f"{change_text} lowers accuracy.",
    estimate_change("accuracy", first_row, second_row),
    -np.inf,
    0,
    **details,
    published=f"{paper_changes['accuracy_pct']:+.1f}%, at σ_N = 1",
    note="The noise's variance rises too, which can explain the change.",
    quantity="change in accuracy",
    number_format="+.1%",
)
if table.get_published_row(NoisyLoss(first_noise)) and images is None:
    assert outcome != FAILS

# %% [markdown]
# ## A sweep at equal variance
#
# The parameter `kurtoses` adds rows with the first row's variance and other shapes. If shape is what matters, they
# should differ from the first row as the paper's second row does.

# %% tags=["hide-input"] mystnb={"image": {"alt": "The change in accuracy and in mean ACR from the paper's choice, against kurtosis, at equal variance and with the paper's extra noise."}}
if sweep_rows:
    figure, panels = plt.subplots(1, 2, figsize=(7.5, 2.9))
    series = [
        ("equal variance", "o", {first_noise.kurtosis: first_row} | sweep_rows),
        ("more noise", "s", {second_noise.kurtosis: second_row}),
    ]
    for axes, metric in zip(panels, ("accuracy", "mean"), strict=True):
        axes.axhline(0, color="grey", linewidth=0.8)
        for label, marker, rows in series:
            changes = [
                estimate_change(metric, first_row, row) for row in rows.values()
            ]
            values = [change.value for change in changes]
            half_widths = [change.half_width for change in changes]
            axes.errorbar(list(rows), values, half_widths, fmt=marker, label=label)
        axes.set(xlabel="excess kurtosis", ylabel=f"change in {METRICS[metric]}")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right center")
    figure.suptitle(table.short_caption, fontsize="medium")
    plt.show()
else:
    pages.verdict(
        "not tested",
        "At equal variance, training noise with a mildly negative kurtosis gives "
        "a higher mean ACR than other shapes.",
        source="book",
        cause="The networks of the sweep are not trained.",
    )
for kurtosis, row in sorted(sweep_rows.items(), reverse=True):
    report_claim(
        f"At equal variance, training noise with K = {first_noise.kurtosis:.2f} "
        f"beats K = {kurtosis:.2f} in mean ACR.",
        estimate_change("mean", row, first_row),
        source="book",
        cause="A convolution or a dense layer makes any noise nearly Gaussian.",
        quantity="difference in mean ACR",
    )

# %% [markdown]
# ## Is Normal-Uniform noise the key?
#
# In §3.4 the paper credits Normal-Uniform training noise with a key role, because its method beats
# [the baselines](table_4). But its method differs from them in the regularizer and in the noise's strength too.
#
# A **control** changes one thing. Ours keeps everything in [Table 1's](table_1) row $\beta = 3$, including the Gaussian
# and the uniform copy that the regularizer uses. It only replaces the Normal-Uniform copy with a Gaussian copy of the
# same variance. If the shape is key, mean ACR should fall.

# %% tags=["hide-input"]
control_sigmas = NoiseLevels()
if sigma is not None or sigma_n is not None:
    control_sigmas = NoiseLevels.from_sigma_n(sigmas.sigma_n, **overrides)
builder = TableBuilder.from_profile(table.runs.profile, n, images, **options)
control = Table("Table 1", builder.build_control(control_sigmas), data, device)
claim = (
    "Normal-Uniform training noise plays a key role: it adds over 0.02 to mean "
    "ACR, against Gaussian noise of equal variance."
)
details = {
    "source": "smoothing",
    "location": "§3.4",
    "published": "inferred from the baselines of Table 4, with no such control",
    "note": "The control and the threshold of 0.02 are the book's. Both networks "
    "have the similarity regularizer at β = 3, so the control still trains on one "
    "copy with uniform noise.",
    "main": True,
}
if train_control or not control.runs.list_missing_jobs():
    proposed_loss, control_loss = control.rows
    assert np.isclose(control_loss.noises[0].sigma, proposed_loss.noise.sigma)
    assert control_loss.noises[1:] == proposed_loss.noises[1:]
    control.show(names={proposed_loss: "Normal-Uniform", control_loss: "Gaussian"})
    report_claim(
        claim,
        estimate_change("mean", control[control_loss], control[proposed_loss]),
        0.02,
        **details,
        cause="The gain over the baselines may come from the regularizer and the "
        f"stronger noise, or shape may matter only at greater depth. {setup_text}",
        quantity="difference in mean ACR",
    )
else:
    reason = "The control is not trained at these settings. Set train_control."
    pages.verdict("not tested", claim, **details, cause=reason)

# %% [markdown]
# ## Why shape may matter little
#
# A network first sees its input through linear filters. Let the noise values $z_i$ be independent, with variance
# $\sigma^2$ and excess kurtosis $K$, so that each has the fourth cumulant $K\sigma^4$. Cumulants of independent variables
# add. The output $\sum_i w_i z_i$ of a filter thus has the fourth cumulant $K\sigma^4 \sum_i w_i^4$ and the variance
# $\sigma^2 \sum_i w_i^2$, and its excess kurtosis is
#
# $$
# K \, \frac{\sum_i w_i^4}{\left(\sum_i w_i^2\right)^2} .
# $$
#
# With $k$ equal weights this is $K/k$, as the central limit theorem suggests: a filter that averages many pixels makes
# any such noise nearly Gaussian. The first filters of the `gpu` network span 3 × 3 pixels in three channels, as
# ResNet-110's do. They could single out one pixel. The check measures whether they do, in the shipped network for
# Table 1's row $\beta = 3$, and tests the formula by simulation. It says nothing about the paper's network.

# %%
first_layer = load_model("cifar10-table-1-beta3").body[0][0]
filters = first_layer.weight.detach().flatten(1).numpy()
kurtosis_ratios = (filters**4).sum(1) / (filters**2).sum(1) ** 2

noise = Uniform(1).sample((200_000, filters.shape[1]), 0)
outputs = noise @ filters[kurtosis_ratios.argmax()]
output_kurtosis = np.mean(outputs**4) / np.mean(outputs**2) ** 2 - 3
expected_kurtosis = -1.2 * kurtosis_ratios.max()
assert abs(output_kurtosis - expected_kurtosis) < 4 * np.sqrt(24 / len(outputs))
assert np.median(kurtosis_ratios) < 0.25
pages.verdict(
    "checked numerically",
    "Most first-layer filters of our network for Table 1 keep under a quarter of "
    "the noise's excess kurtosis.",
    source="book",
    ours=f"median {np.median(kurtosis_ratios):.1%} and maximum "
    f"{kurtosis_ratios.max():.1%}, over {len(filters)} filters",
)

# %% [markdown]
# ## What to try
#
# - `-p profile quick -p sigma 0.25 -p kurtoses 0,-1.2 -p train_control True` runs both experiments on the digits.
# - `-p profile paper -p train_control True`, on a GPU, asks the same questions of ResNet-110.
