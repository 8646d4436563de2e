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
# # Table 4: the baselines under each certifier
#
# The hybrid certificate applies to any base classifier. Could an existing network give good radii in both norms, with no
# new way of training? The paper's Table 4 tries three baselines: training under Gaussian noise {cite:p}`cohen2019`, the
# same with the [consistency loss](equation_2) {cite:p}`jeong2020`, and training under uniform noise {cite:p}`yang2020`. It
# certifies each with Gaussian noise, with uniform noise and with the hybrid, all at the training $\sigma$.
#
# Its §3.4 reports three findings.
#
# 1. The hybrid adds little to a Gaussian-trained network.
# 2. **Transfer** between the noises is asymmetric. A Gaussian-trained network stays accurate under uniform noise, but a
#    uniform-trained network fails under Gaussian noise.
# 3. Every baseline trails the paper's own training.
#
# [How the tables are made](method) explains the metrics, our smaller set-up, the intervals and the verdicts.
#
# ```bash
# papermill book/smoothing/table_4.ipynb out.ipynb -p profile quick -p sigma 0.25
# ```

# %% tags=["parameters"]
profile = None  # quick, laptop, gpu or paper; unset, gpu if stored or on CUDA
sigma = None  # unset, 0.5, and also 0.25 if it is stored
baselines = None  # unset, all three if stored, and otherwise gaussian and uniform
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

import matplotlib.pyplot as plt
import numpy as np

from paperbook import pages
from paperbook.comparisons import estimate_contrast
from paperbook.display import Table, estimate_change, report_claim
from paperbook.published import get_published_table
from paperbook.tables import BASELINES, TableBuilder
from paperlib.jobs.defaults import NoiseLevels
from paperlib.reporting import plots
from paperlib.utils.stats import Estimate

pages.begin(globals())
options = {"alpha": alpha, "early_stop": early_stop, "seed": seed, "seeds": seeds}
PAPER_LEVELS = [0.25, 0.5]


def build_rows(settings, complete):
    builder = TableBuilder.from_profile(settings, n, images, **options)
    default_names = BASELINES if complete else ["gaussian", "uniform"]
    names = pages.parse_names("baselines", baselines, BASELINES, default_names)
    default_levels = PAPER_LEVELS if complete else [0.5]
    rows = {}
    for level in pages.parse_numbers("sigma", sigma, default_levels):
        rows |= builder.build_table_4(level, names)
    return rows


table = Table.select("Table 4", build_rows, profile, data, device)
print(table.runs.plan)

# %% [markdown]
# ## The table
#
# Each baseline trains from random weights under its own noise, and one run serves its three rows. The Gaussian-smoothed
# and the uniform-smoothed classifier are each certified as if alone, with failure probability $\alpha / 2$, and the
# hybrid combines those two certificates.

# %% tags=["hide-input"]
table.show(components=["gaussian", "uniform", None])
losses_by_level = {}
for loss in table.rows:
    name = loss.name if loss.beta else loss.noise.kind
    losses_by_level.setdefault(loss.noise.sigma, {})[name] = loss

# %% tags=["hide-input"] mystnb={"image": {"alt": "The hybrid's certified accuracy against radius after each way of training, for one level of noise."}}
for level, losses in losses_by_level.items():
    curves = {name: table[loss][0].metrics for name, loss in losses.items()}
    figure = plots.plot_certified_accuracy(curves)
    figure.suptitle(f"σ = {level:g}. {table.short_caption}", fontsize="medium")
    plt.show()

# %% [markdown]
# ## What the hybrid adds
#
# The uniform $\ell_1$ radius exceeds the Gaussian one only at moderate class probabilities, where both are small. So if a
# network has about the same class probabilities under both noises, the hybrid can add little. Training has more effect:
# the consistency loss raises the probabilities themselves.

# %% tags=["hide-input"]
SUPPLEMENT = "Nandi et al. 2023 supplement"
recipe = table.runs.profile.recipe
setup_text = (
    f"We train {recipe.architecture} for {recipe.epochs} epochs on "
    f"{table.runs.dataset.source}. The paper trains ResNet-110 for 300."
)
citation = {"source": "smoothing", "location": "§3.4, Table 4"}


def get_paper_row(level, baseline, certifier):
    """Return the paper's figures. A `certifier` of None is the hybrid."""
    training = "gaussian+consistency" if baseline == "consistency" else baseline
    kinds = [certifier] if certifier else ["gaussian", "uniform"]
    rows = get_published_table(SUPPLEMENT, "Table 4", f"{training} {level:.2f}")
    return rows[" + ".join(f"{kind} {level:.2f}" for kind in kinds)]


def format_paper_change(key, before, after, number_format="+.3f", unit=""):
    """Format the paper's change in `key` between (baseline, certifier) pairs."""
    texts = []
    for level in PAPER_LEVELS:
        change = get_paper_row(level, *after)[key]
        change -= get_paper_row(level, *before)[key]
        texts.append(f"{change:{number_format}}{unit} at σ = {level:g}")
    return " and ".join(texts)


for level, losses in losses_by_level.items():
    if "gaussian" not in losses:
        continue
    gaussian_row = table.samples(losses["gaussian"], "gaussian")
    report_claim(
        f"At σ = {level:g}, the hybrid adds under 0.03 to the ℓ1 ACR of a "
        "Gaussian-trained network.",
        estimate_change("l1", gaussian_row, table[losses["gaussian"]]),
        -np.inf,
        0.03,
        **citation,
        published=format_paper_change(
            "acr_l1", ("gaussian", "gaussian"), ("gaussian", None)
        ),
        cause=f"The gain scales with σ, and the tolerance does not. {setup_text}",
        note="The paper calls the gain insignificant, and 0.03 is the book's.",
        quantity="change in ℓ1 ACR",
    )
    if "consistency" in losses:
        consistency_row = table.samples(losses["consistency"], "gaussian")
        report_claim(
            f"At σ = {level:g}, the consistency loss raises the ℓ2 ACR of "
            "Gaussian training.",
            estimate_change("l2", gaussian_row, consistency_row),
            source="smoothing",
            location="Table 4",
            published=format_paper_change(
                "acr_l2", ("gaussian", "gaussian"), ("consistency", "gaussian")
            ),
            cause=setup_text,
            quantity="change in ℓ2 ACR",
        )

# %% [markdown]
# ## Transfer between the noises
#
# Uniform noise has bounded support, so an extreme noisy pixel reveals much about the clean one. A network that learns to
# rely on that is very accurate under uniform noise, and is misled by Gaussian noise, whose tails cross those bounds. A
# Gaussian-trained network has no such cue to lose. This would explain the paper's rows.
#
# To learn the cue, a network must examine single pixels before it averages them. Our `gpu` network has one layer at full
# resolution and trains for 30 epochs. The paper's has 37 such layers and trains for 300. So we should expect a weaker
# effect. [The flagships](../beyond/flagships) get the bounds from a fixed first layer, and they are indeed far more accurate
# under uniform noise than under Gaussian noise.
#
# One trial supports this. The architecture `pointwise-resnet9` differs only in its first layer, a $1 \times 1$ convolution that
# starts as the identity. Trained like this page's uniform baseline at $\sigma = 0.5$, its majority vote was correct on 75% of
# the 2,000 validation images under uniform noise, and on 29% under Gaussian noise. The trial had one seed and 128 samples per
# image. It is not a stored run, and no verdict rests on it.
#
# We measure transfer by the accuracy of each network under the noise that it did not train on.

# %% tags=["hide-input"]
cause = f"A shallow network learns little of uniform noise's bounds. {setup_text}"
transfer_claim = (
    "Gaussian training transfers better to uniform noise than the reverse, by "
    "over 5 points of accuracy."
)
details = citation | {
    "published": format_paper_change(
        "accuracy_pct",
        ("uniform", "gaussian"),
        ("gaussian", "uniform"),
        "+.1f",
        "%",
    )
}
paper_gaps = [
    get_paper_row(level, "gaussian", "uniform")["accuracy_pct"]
    - get_paper_row(level, "uniform", "gaussian")["accuracy_pct"]
    for level in PAPER_LEVELS
]
tested_levels = []
for level, losses in losses_by_level.items():
    if not {"gaussian", "uniform"} <= losses.keys():
        continue
    gap = estimate_change(
        "accuracy",
        table.samples(losses["uniform"], "gaussian"),
        table.samples(losses["gaussian"], "uniform"),
    )
    note = "The paper says far better, and 5 points is the book's threshold."
    if gap.low > 0:
        note += " Our whole interval has the paper's sign."
    if 100 * gap.high < min(paper_gaps):
        note += " Our effect is smaller than the paper's at either σ."
    report_claim(
        f"At σ = {level:g}, {transfer_claim}",
        gap,
        0.05,
        **details,
        cause=cause,
        note=note,
        quantity="difference in accuracy",
        number_format="+.1%",
        main=True,
    )
    tested_levels.append(level)
if not tested_levels:
    reason = "The test needs both the gaussian and the uniform baseline."
    pages.verdict("not tested", transfer_claim, **details, cause=reason, main=True)

if uniform_loss := losses_by_level.get(0.5, {}).get("uniform"):
    report_claim(
        "At σ = 0.5, a uniform-trained network's accuracy under Gaussian noise "
        "is below 20%.",
        estimate_contrast("accuracy", (1, table.samples(uniform_loss, "gaussian"))),
        -np.inf,
        0.2,
        source="smoothing",
        location="Table 4",
        published=f"{get_paper_row(0.5, 'uniform', 'gaussian')['accuracy_pct']}%",
        cause=cause,
        note="The threshold of 20% is the book's.",
        quantity="accuracy",
        number_format=".1%",
    )
if sigma is None and 0.25 not in losses_by_level:
    pages.verdict(
        "not tested",
        "The findings on the baselines also hold at σ = 0.25.",
        **citation,
        published="the same pattern as at σ = 0.5, with a smaller asymmetry",
        cause="The three baselines for σ = 0.25 are not trained.",
    )

# %% [markdown]
# ## The baselines against the paper's method
#
# The third finding compares the baselines at $\sigma = 0.5$ with [Table 1's](table_1) row $\beta = 3$, all under the hybrid.
# The claim holds if that row's smallest advantage is positive.

# %% tags=["hide-input"]
builder = TableBuilder.from_profile(table.runs.profile, n, images, **options)
proposed = Table("Table 1", builder.build_table_1(NoiseLevels(), [3]), data, device)
paper_row = get_published_table(SUPPLEMENT, "Table 1")["NU(0.50 0.433) R_S beta=3"]
best_baseline = get_paper_row(0.5, "consistency", None)
paper_gap = np.mean(
    [paper_row[key] - best_baseline[key] for key in ("acr_l1", "acr_l2")]
)
details = citation | {
    "published": f"{paper_gap:+.3f} over the best baseline, consistency training",
    "main": True,
}
claim = "The paper's training at β = 3 beats the baselines at σ = 0.5 in mean ACR."
if 0.5 in losses_by_level and not proposed.runs.list_missing_jobs():
    [proposed_loss] = proposed.rows
    gaps = {
        name: estimate_change("mean", table[loss], proposed[proposed_loss])
        for name, loss in losses_by_level[0.5].items()
    }
    gap_texts = [f"{gap.value:+.3f} over {name}" for name, gap in gaps.items()]
    report_claim(
        claim,
        Estimate(*np.min([astuple(gap) for gap in gaps.values()], axis=0)),
        **details,
        cause=setup_text,
        note=f"By baseline: {', '.join(gap_texts)}. The noise levels differ too.",
        quantity="smallest difference",
    )
else:
    reason = "It needs the baselines at σ = 0.5, and Table 1's stored row β = 3."
    pages.verdict("not tested", claim, **details, cause=reason)

# %% [markdown]
# The paper infers from this comparison that Normal-Uniform noise plays a key role. But the two sides differ in three ways:
# the noise's shape, the regularizer, and the noise's strength. Table 1's network trains at a standard deviation of 0.66
# and is certified at 0.6 and 0.65, and [more noise trades accuracy for radius](headline).
# [Table 3's control](table_3) changes the shape alone.
#
# ## Checking the hybrid's rows
#
# Wherever both smoothed classifiers are correct, the hybrid's radius must be the larger of their radii. And the uniform
# $\ell_2$ radius must be the $\ell_1$ radius over $\sqrt{d}$, for $d$ input coordinates, which is why that entry is so small.

# %%
for loss in table.rows:
    hybrid, gaussian, uniform = (
        table.samples(loss, certifier)[0]
        for certifier in (None, "gaussian", "uniform")
    )
    both_correct = gaussian.metrics.correct & uniform.metrics.correct
    assert both_correct.any()
    for norm in ("l1", "l2"):
        expected = np.maximum(gaussian.values(norm), uniform.values(norm))
        assert (hybrid.values(norm) == expected)[both_correct].all()
    dim = uniform.evidence.dim
    assert np.allclose(uniform.values("l2") * np.sqrt(dim), uniform.values("l1"))

# %% [markdown]
# The same rule settles a fault in our extracted text of the table. It has two rows for consistency training under uniform
# certification at $\sigma = 0.25$, with $\ell_1$ ACRs of 0.201 and 0.291, and $\ell_2$ ACRs of 0.005 and 0.003. Divided by
# $\sqrt{3072}$, the first two are 0.0036 and 0.0053. Only 0.291 with 0.005 survives rounding, so the book quotes that pair.
#
# ## What to try
#
# - For which $p$ is the uniform radius $2\sqrt{3}\sigma(p - \tfrac12)$ larger than the Gaussian radius $\sigma\Phi^{-1}(p)$?
#   Use the largest difference to bound what the hybrid can add.
# - `-p profile quick -p sigma 0.3` trains a dense network on the digits. Does uniform training transfer there?
