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
# # The headline rows: what does more noise gain?
#
# The noise level is the main hyperparameter of randomized smoothing. A certified radius is proportional to $\sigma$ at a
# given class probability, but more noise hides the image and lowers that probability. The main paper
# {cite:p}`nandi2023` traces this trade-off with seven networks, each trained with the
# [similarity regularizer](similarity) and certified with [the hybrid](hybrid). In its rows, accuracy falls steadily as the
# noise grows, while the radii rise and then level off.
#
# This page repeats those rows, and sets the paper's results beside other methods'. [How the tables are made](method)
# explains the metrics, our smaller set-up, the intervals and the verdicts.
#
# ```bash
# papermill book/smoothing/headline.ipynb out.ipynb -p profile quick -p sigma 0.1,0.25
# ```

# %% tags=["parameters"]
profile = None  # quick, laptop, gpu or paper; unset, gpu if stored or on CUDA
sigma = None  # another name for sigma_n
sigma_n = None  # one per row; unset, 0.2, 0.5 and any others that are stored
sigma_u = None  # each σ left unset scales from the paper's nearest row
cert_sigma_n = None
cert_sigma_u = None
beta = None  # unset, that of the paper's nearest row
seeds = 1  # the number of seeds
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
import pandas as pd

from paperbook import pages
from paperbook.comparisons import METRICS, estimate_contrast
from paperbook.display import Table, estimate_change, report_claim
from paperbook.published import get_published_table
from paperbook.tables import HEADLINES, TableBuilder, resolve_headline_level
from paperlib.reporting import plots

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
    default_levels = [row.sigma_n for row in HEADLINES] if complete else [0.2, 0.5]
    levels = pages.parse_numbers("sigma_n", requested_levels, default_levels)
    betas = {}
    for level in sorted(levels):
        betas |= resolve_headline_level(level, beta, **overrides)
    builder = TableBuilder.from_profile(settings, n, images, **options)
    return builder.build_headline(betas)


table = Table.select("headline", build_rows, profile, data, device)
print(table.runs.plan)

# %% [markdown]
# ## The rows
#
# Each label gives the training noise and $\beta$, and then the Gaussian and the uniform $\sigma$ of certification. The
# paper's headline figures cover all 10,000 test images of CIFAR-10. At the default settings ours cover every 20th, and
# the intervals allow for that.

# %% tags=["hide-input"]
names = {}
for loss, [row, *_] in table.rows.items():
    gaussian, uniform = row.certification.noises
    training = f"NU({loss.noise.sigma_n:g}, {loss.noise.sigma_u:g})"
    certification = f"{gaussian.sigma:g}, {uniform.sigma:g}"
    names[loss] = f"{training}, β = {loss.beta:g} → {certification}"
table.show(names=names)
rows = {loss.noise.sigma_n: table[loss] for loss in table.rows}

# %% [markdown]
# ## Accuracy against radius
#
# Each point is a row, labeled by $\sigma_N$, with its 95% intervals. At the paper's settings the figure adds the paper's
# rows, and three methods that train ResNet-110 for $\ell_2$ alone: consistency {cite:p}`jeong2020`, CAT-RS
# {cite:p}`jeong2023`, and that of {cite:t}`sun2024`. We plot only their radii, labeled by their Gaussian $\sigma$.

# %% tags=["hide-input"] mystnb={"image": {"alt": "Accuracy against average certified radius in l1 and l2, for the measured rows and the paper's. Below, the l2 radii of three other methods."}}
PEER_SOURCES = {
    "consistency": "Jeong and Shin 2020",
    "CAT-RS": "Jeong et al. 2023",
    "Sun et al.": "Sun et al. 2024",
}
peer_acrs = {
    name: {
        float(training.split()[-1]): row["acr_l2"]
        for training, row in get_published_table(source, "peer").items()
    }
    for name, source in PEER_SOURCES.items()
}
published_table = get_published_table("Nandi et al. 2023 main paper", "headline")
paper_rows = {
    float(training.removeprefix("NU(").split()[0]): row
    for training, row in published_table.items()
}
has_paper_settings = any(map(table.get_published_row, table.rows))


def label_point(axes, level, point, offset):
    style = {"textcoords": "offset points", "ha": "center", "fontsize": "x-small"}
    axes.annotate(f"{level:g}", point, offset, **style)


layout = [["l1", "l2"], ["legend", "peers"]]
figure, panels = plt.subplot_mosaic(
    layout, height_ratios=[3, 1], figsize=(7.5, 4.8)
)
accuracies = [estimate_contrast("accuracy", (1, row)) for row in rows.values()]
for norm in ("l1", "l2"):
    axes = panels[norm]
    acrs = [estimate_contrast(norm, (1, row)) for row in rows.values()]
    axes.errorbar(
        [acr.value for acr in acrs],
        [accuracy.value for accuracy in accuracies],
        xerr=[acr.half_width for acr in acrs],
        yerr=[accuracy.half_width for accuracy in accuracies],
        fmt="o-",
        ecolor="0.8",
        elinewidth=0.8,
        label="measured",
    )
    for level, acr, accuracy in zip(rows, acrs, accuracies, strict=True):
        label_point(axes, level, (acr.value, accuracy.value), (-10, -10))
    if has_paper_settings:
        points = {
            level: (row[f"acr_{norm}"], row["accuracy_pct"] / 100)
            for level, row in paper_rows.items()
        }
        x, y = np.transpose(list(points.values()))
        axes.plot(x, y, "s--", label="published: ResNet-110")
        for level, point in points.items():
            label_point(axes, level, point, (12, 3))
    axes.set(xlabel=METRICS[norm], ylabel="accuracy")
    axes.margins(x=0.08)

axes = panels["peers"]
if has_paper_settings:
    axes.sharex(panels["l2"])
    for index, acrs in enumerate(peer_acrs.values()):
        axes.plot(acrs.values(), [index] * len(acrs), "D:", color="0.35")
        for level, acr in acrs.items():
            label_point(axes, level, (acr, index), (0, 5))
    axes.set_yticks(range(len(peer_acrs)), peer_acrs)
    axes.set(xlabel="published ℓ2 ACR", ylim=(-0.5, len(peer_acrs)))
else:
    axes.axis("off")
panels["legend"].axis("off")
panels["legend"].legend(*panels["l1"].get_legend_handles_labels(), loc="center")
figure.suptitle(table.short_caption, fontsize="medium")
plt.show()

# %% [markdown]
# An average hides where each row is best. Little noise gives the highest certified accuracy at small radii, and cannot
# certify large ones at all. So choose $\sigma$ for the radius that the application needs.

# %% tags=["hide-input"] mystnb={"image": {"alt": "Certified accuracy against radius, in l1 and l2, for each level of noise."}}
curves = {f"σ_N = {level:g}": row[0].metrics for level, row in rows.items()}
figure = plots.plot_certified_accuracy(curves, bands=len(curves) < 3)
figure.suptitle(table.short_caption, fontsize="medium")
plt.show()

# %% [markdown]
# ## Does the trade-off hold?
#
# The rows share their images, so the change between two rows has a narrower interval than either row. As in the paper,
# $\beta$ and the certification noises change along with $\sigma_N$.

# %% tags=["hide-input"]
steps = {}
for low, high in pairwise(rows):
    steps[f"σ_N {low:g} → {high:g}"] = {
        METRICS[metric]: f"{estimate_change(metric, rows[low], rows[high]):+.3f}"
        for metric in ("accuracy", "mean")
    }
pd.DataFrame(steps).T if steps else print("A change needs two noise levels.")

# %% tags=["hide-input"]
recipe = table.runs.profile.recipe
setup_text = (
    f"We train {recipe.architecture} for {recipe.epochs} epochs on "
    f"{table.runs.dataset.source}. The paper trains ResNet-110 for 300."
)
citation = {"source": "smoothing", "location": "main paper, headline rows"}
note = "The claim is the book's summary of the printed rows."
paper_acrs = {
    level: (row["acr_l1"] + row["acr_l2"]) / 2 for level, row in paper_rows.items()
}
if steps:
    low = min(rows)
    high = max(rows)
    paper_change = paper_rows[1]["accuracy_pct"] - paper_rows[0.2]["accuracy_pct"]
    report_claim(
        f"From σ_N = {low:g} to {high:g}, accuracy falls.",
        estimate_change("accuracy", rows[low], rows[high]),
        -np.inf,
        0,
        **citation,
        published=f"{paper_change:+.1f}%, from σ_N = 0.2 to 1",
        cause=setup_text,
        note=note,
        quantity="change in accuracy",
        number_format="+.1%",
    )
    report_claim(
        f"From σ_N = {low:g} to {high:g}, mean ACR grows.",
        estimate_change("mean", rows[low], rows[high]),
        **citation,
        published=f"{paper_acrs[1] - paper_acrs[0.2]:+.3f}, from σ_N = 0.2 to 1",
        cause=setup_text,
        note=note,
        quantity="change in mean ACR",
    )

claim = "From σ_N = 0.75 to 1, mean ACR levels off: it gains under 0.02."
details = citation | {
    "published": f"{paper_acrs[1] - paper_acrs[0.75]:+.3f}",
    "note": f"{note} The tolerance of 0.02 is the book's too.",
}
if {0.75, 1} <= rows.keys():
    gain = estimate_change("mean", rows[0.75], rows[1])
    quantity = "change in mean ACR"
    report_claim(
        claim, gain, -np.inf, 0.02, **details, cause=setup_text, quantity=quantity
    )
else:
    levels = " or ".join(f"{level:g}" for level in (0.75, 1) if level not in rows)
    reason = f"No network is trained for σ_N = {levels}."
    pages.verdict("not tested", claim, **details, cause=reason)

# %% [markdown]
# ## The printed rows against other methods
#
# Certifying two norms at once is of little use if it costs much in $\ell_2$. The paper's best $\ell_2$ ACR is above that of
# consistency training, which came before it, and below those of two methods for $\ell_2$ alone.
# [Our flagships](../beyond/flagships) try another loss. All the figures in this section are printed ones.

# %%
best_acrs = {name: max(acrs.values()) for name, acrs in peer_acrs.items()}
best_acrs["this paper"] = max(row["acr_l2"] for row in paper_rows.values())
ranking = sorted(best_acrs, key=best_acrs.get)
print(" < ".join(f"{name} {best_acrs[name]}" for name in ranking))
assert ranking[:2] == ["consistency", "this paper"]

# %% [markdown]
# In our copy of the figures, [one row disagrees with itself](errata-headline): its average is not the mean of its two ACRs.
# Any of the three figures could be the wrong one, and our own interval is too wide to tell.

# %%
printed_mean = 0.771
row = paper_rows[0.6]
assert abs(paper_acrs[0.6] - printed_mean) > 0.001  # Beyond rounding error.
pages.verdict(
    "misprinted",
    "The row NU(0.6, 0.52) prints an average that is not the mean of its two ACRs.",
    **citation,
    published=f"{row['acr_l1']:.3f} and {row['acr_l2']:.3f}, with the average "
    f"{printed_mean}",
    ours=f"the mean of the first two is {paper_acrs[0.6]:.3f}",
    note="We cannot tell which figure is wrong, and the fault may be in our "
    "copy of the figures. No conclusion depends on it.",
)

# %% [markdown]
# ## What to try
#
# - The paper certifies most rows with more Gaussian noise than the Gaussian part of their training noise. Set
#   `sigma_n = 0.5` and `cert_sigma_n = 0.5`. That row's weights ship, so nothing trains. Which way does the point move?
# - `-p profile quick -p sigma 0.1,0.2,0.4,0.8` traces the trade-off on the digits. Where do the radii peak?
