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
# # Table 1: abstaining on CIFAR-10
#
# Does abstention protect real features? {cite:t}`balcan2021` train two encoders on CIFAR-10 {cite:p}`krizhevsky2009` by
# [contrastive learning](equation_1), one supervised and one self-supervised. On the 512 features of each, they compare
# [Algorithm 1](algorithm_1) with a **linear probe**, a linear classifier fitted to the frozen features. The adversary runs the
# [exact attack](threat_model) along one random line per test image. They report that:
#
# 1. the probe's robust error is 100%, and abstaining near its decision boundaries would not help;
# 2. Algorithm 1's robust error is much lower;
# 3. [outlier removal](outlier_removal) gives a better trade-off between error and abstention.
#
# This page tests the first two claims with our own encoders. The third needs a comparison at equal abstention rates, which
# [Figure 5](figure_5) makes. Robust error here is against random subspaces of feature space, not worst-case changes to pixels.
#
# ```bash
# papermill book/abstention/table_1.ipynb out.ipynb -p profile quick -p tau 1.5 -p sigma 1 -p n3 4
# ```

# %% tags=["parameters"]
profile = "gpu"  # the shipped encoders, on any device; or quick, or paper
encoders = "supervised,self-supervised"
tau = [3, 2]
abstention = [0.022, 0.287]  # for each rate, one more τ that abstains this often
sigma_ratios = [0, 0.9, 1]  # σ as a multiple of τ
sigma = None  # or σ itself, in place of the ratios
n3 = 1
images = None  # evenly spaced test images; unset, all of them
seed = 0
data = None  # a local copy of CIFAR-10
device = None

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.display import display

from paperbook import experiments, pages
from paperbook.published import get_published_table
from paperbook.table_markup import ResultRow, format_result_table
from paperlib.jobs.attack import AttackJob
from paperlib.jobs.encoder_recipes import ENCODERS
from paperlib.storage.tensor_file import read_header
from paperlib.utils.stats import estimate_mean, estimate_proportion

pages.begin(globals())
encoders = pages.parse_names("encoders", encoders, ENCODERS)
taus = pages.parse_numbers("tau", tau)
abstention_rates = pages.parse_numbers("abstention", abstention)
ratios = pages.parse_numbers("sigma_ratios", sigma_ratios)
sigmas = None if sigma is None else pages.parse_numbers("sigma", sigma)
job = AttackJob(profile, images=images, seed=seed, data=data, device=device)

probes = {}
matched_taus = {}
results = {}  # By encoder and τ, and then by σ.
for name in encoders:
    probes[name] = job.measure_probe(name, n3)
    matched_taus[name] = experiments.find_matched_taus(job, name, abstention_rates)
    for t in taus + matched_taus[name]:
        row_sigmas = sorted(sigmas or experiments.compute_sigmas(t, ratios))
        results[name, t] = {
            s: job.measure_tradeoff(name, s, n3) for s in row_sigmas
        }

    recipe = read_header(job.find_encoder_weights(name))["card"]["recipe"]
    print(probes[name].caption)
    print(f"  Architecture {recipe['architecture']!r}, {recipe['epochs']} epochs.")

has_paper_settings = profile != "quick" and n3 == 1 and job.image_count == 10_000
if has_paper_settings:
    print("The paper's encoders are ResNet-18s.")
else:
    print("No published row has these settings, so none is shown.")

# %% [markdown]
# The shipped [encoders](../manual/abstention.md) are smaller than the paper's, and follow our own training recipes. The probe's
# natural error, below, shows how their quality compares.
#
# ## No margin protects a linear probe
#
# The paper makes this remark in §7.1 without proof. The statement and proof are the book's own.
#
# ```{prf:proposition} A probe that abstains by margin
# :label: prop-probe
# Let class $k$ have the logit $w_k^\top e + b_k$, for two or more distinct $w_k$. Let the probe predict only where
# $e$ is at least $\gamma$ from every other class's region. For any $\gamma$, any $x$ and almost every
# direction $v$, some point of the line $x + tv$ is misclassified.
# ```
#
# ```{prf:proof}
# The idea: far along the line only the logits' slopes matter, so its two ends belong to different classes.
#
# For almost every $v$ the slopes $w_k^\top v$ all differ. As $t \to \infty$, the class with the greatest slope has a logit margin over
# every other that grows linearly in $t$, and so does the distance to their regions. As $t \to -\infty$, the same holds for the class
# with the least slope. These are two different classes, so one of them is wrong, and for large $|t|$ its distance exceeds any $\gamma$.
# ```
#
# The check takes a very conservative $\gamma$: the probe's median margin on the training images, so that it abstains on about half of
# the natural images. The columns are the natural error, the robust error and the abstention rate, each as a fraction of all test images.

# %% tags=["hide-input"]
COLUMNS = {"natural_error": "E_nat", "robust_error": "E_adv", "abstention": "D_nat"}
PAPER_TABLE = {
    name: get_published_table("Balcan et al. (submission)", "Table 1", name)
    for name in ENCODERS
}


def create_row(label, estimates, encoder, paper_row=None):
    measured = [f"{e.value:.1%} ± {100 * e.half_width:.1f}" for e in estimates]
    figures = PAPER_TABLE[encoder].get(paper_row)
    if not (has_paper_settings and figures):
        return ResultRow(label, measured)
    values = [figures.get(f"{key}_pct") for key in COLUMNS]
    published = ["–" if value is None else f"{value:.1f}%" for value in values]
    return ResultRow(label, measured, published)


def show_table(rows):
    display(format_result_table(list(COLUMNS.values()), rows), raw=True)


rows = []
for name, probe in probes.items():
    abstains = probe.margin < probe.required_margin
    events = [probe.wrong, np.isfinite(probe.length), np.zeros_like(abstains)]
    estimates = map(estimate_proportion, events)
    rows.append(create_row(f"{name} probe", estimates, name, "linear probe"))
    events = [
        probe.wrong & ~abstains,
        np.isfinite(probe.length_at_margin),
        abstains,
    ]
    estimates = map(estimate_proportion, events)
    rows.append(create_row(f"{name} probe with a margin", estimates, name))
show_table(rows)

# %%
for probe in probes.values():
    assert np.isfinite(probe.length_at_margin).all()  # The attack always succeeds.
    # No perturbation reaches a boundary sooner than the perpendicular one.
    assert (probe.length >= probe.margin * (1 - 1e-6))[~probe.wrong].all()
    assert (probe.length_at_margin >= probe.length * (1 - 1e-6)).all()
    assert not probe.length[probe.wrong].any()
pages.verdict(
    "checked numerically",
    "A linear probe has 100% robust error even if it abstains near its decision "
    "boundaries.",
    source="abstention",
    location="§7.1",
    ours=f"The exact attack succeeds on all {job.image_count:,} test images, "
    "against a probe that abstains below its median training margin.",
    note="This holds for any features, by the book's proposition. It is a check of "
    "the attack, not an experimental finding.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "The probe's robust error against the largest perturbation allowed, on a log scale. With or without a margin, every curve rises to one. The margin only shifts it to the right."}}
figure, panels = plt.subplots(1, len(probes), sharey=True, squeeze=False)
for axes, (name, probe) in zip(panels[0], probes.items(), strict=True):
    norms = np.geomspace(0.1, probe.length_at_margin.max(), 300)
    for lengths, style, label in [
        (probe.length, "-", "probe"),
        (probe.length_at_margin, "--", "with a margin"),
    ]:
        errors = np.sort(lengths).searchsorted(norms, "right") / len(lengths)
        axes.semilogx(norms, errors, style, label=label)
    axes.set_title(f"{name}, profile {job.get_encoder_profile(name)}")
    axes.set(xlabel="largest perturbation norm", ylim=(0, 1.02))
panels[0, 0].set_ylabel("robust error")
panels[0, 0].legend()
title = f"Measured on {job.image_count:,} images"
figure.suptitle(title, size="medium")
plt.show()

# %% [markdown]
# ## Algorithm 1 at fixed thresholds
#
# A threshold is a distance, and the features are not normalised, so each encoder has its own scale. The same $\tau$ therefore means
# something different for our encoders and the paper's. The paper's figures are context, not targets, and we give no verdict on
# them. *Kept* is the fraction of training points that outlier removal keeps.

# %% tags=["hide-input"]
RATIO_LABELS = {0: "0", 0.9: "0.9tau", 1: "tau"}


def show_thresholds(name, our_taus, paper_taus):
    """Show the rows for each of `our_taus`, above the paper's for `paper_taus`."""
    rows = []
    for our_tau, paper_tau in zip(our_taus, paper_taus, strict=True):
        for s, result in results[name, our_tau].items():
            rates = result.tradeoff.at(our_tau)
            estimates = [rates.natural_error, rates.robust_error, rates.abstention]
            kept_fraction = result.kept_count / result.fitted_count
            label = f"{name}, τ = {our_tau:g}, σ = {s:g}, kept {kept_fraction:.0%}"
            ratio_label = RATIO_LABELS.get(round(s / our_tau, 9))
            paper_row = f"neighbours tau={paper_tau:g} sigma={ratio_label}"
            rows.append(create_row(label, estimates, name, paper_row))
    show_table(rows)


for name in encoders:
    show_thresholds(name, taus, taus)

# %% [markdown]
# ## At matched abstention rates
#
# The abstention rate does not depend on the scale, so it makes a fairer point of comparison. With $\sigma = 0$, the paper's
# self-supervised encoder abstains on 2.2% of the images at $\tau = 3$, and on 28.7% at $\tau = 2$. At the default settings, each of our
# thresholds is [chosen to abstain as often](../beyond/learned_threshold) on validation images held out from the training set, and is
# shown with the paper's row for $\tau = 3$ or 2. The paper's supervised encoder abstains on 0.0% at both, which determines no
# threshold, so ours uses the same two rates and has no counterpart.

# %% tags=["hide-input"]
tau_by_rate = dict(
    zip(experiments.PAPER_ABSTENTION, experiments.PAPER_TAUS, strict=True)
)
for name in encoders:
    counterparts = tau_by_rate if name == "self-supervised" else {}
    paper_taus = [counterparts.get(rate, np.nan) for rate in abstention_rates]
    show_thresholds(name, matched_taus[name], paper_taus)

# %% [markdown]
# ## Is the robust error much lower than the probe's?
#
# Almost any threshold does better than 100%, so "much lower" needs a criterion. We take the smallest gap between the probe and
# Algorithm 1 in the paper's own table, and require every encoder to exceed it. We use the first matched threshold and its smallest
# $\sigma$. Both classifiers face the same images and subspaces, so the differences are paired. Brackets are 95% intervals.

# %%
paper_errors = [
    figures["robust_error_pct"]
    for table in PAPER_TABLE.values()
    for row, figures in table.items()
    if row != "linear probe"
]
least_paper_gap = 1 - max(paper_errors) / 100
gaps = []
summaries = []
for name in encoders:
    t = matched_taus[name][0]
    points = next(iter(results[name, t].values())).tradeoff
    is_attacked = points.critical < t
    is_probe_attacked = np.isfinite(probes[name].length)
    gaps.append(estimate_mean(is_probe_attacked.astype(float) - is_attacked))
    summaries.append(
        f"{is_probe_attacked.mean():.0%} against {is_attacked.mean():.1%} on "
        f"{name} features, at {points.abstention(t):.1%} abstention"
    )
    is_natural_error = points.wrong & (points.distance < t)
    attack_only = estimate_proportion(is_attacked & ~is_natural_error)
    print(f"{name}, τ = {t:g}: gap to the probe {gaps[-1]:.1%}")
    print(f"  errors that only the attack finds: {attack_only:.1%}")

paper_summary = "Much lower robust error than the probe's 100%"
if has_paper_settings:
    paper_summary = (
        f"100% against {min(paper_errors)}% to {max(paper_errors)}%, depending on "
        "the encoder, τ and σ"
    )
status = pages.status_of(min(gaps, key=lambda gap: gap.low), above=least_paper_gap)
cause = "Our encoders and their feature scales differ from the paper's."
pages.verdict(
    status,
    "On contrastive features, a linear probe has 100% robust error, and the "
    "abstaining nearest-neighbour classifier has a much lower one.",
    source="abstention",
    location="§7.1, Table 1",
    published=paper_summary,
    ours=f"{'; '.join(summaries)}. {job.image_count:,} images of "
    f"{job.dataset.source}, n3 = {n3}.",
    cause="" if status == "reproduced" else cause,
    note=f"The book's criterion is a gap above {100 * least_paper_gap:.1f} points "
    "for each encoder, the smallest in the paper's table. The encoders are ours.",
    main=True,
)

# %% [markdown]
# The errors that only the attack finds are $\mathcal E_{\rm adv} - \mathcal E_{\rm nat}$. The remainder of the robust error needs no
# adversary, and reflects the encoder's quality.
#
# ## §7.2 against the paper's own table
#
# The paper's §7.2 says that, at a fixed $\tau$, supervised features give both a higher adversarial accuracy and a lower abstention rate.
# Its Table 1 supports only the second part. The following figures are the paper's, not our measurements.

# %% tags=["hide-input"]
settings = [row for row in PAPER_TABLE["supervised"] if row != "linear probe"]
keys = ["robust_error_pct", "abstention_pct"]
supervised, self_supervised = (
    np.array([[PAPER_TABLE[name][row][key] for key in keys] for row in settings])
    for name in ("supervised", "self-supervised")
)
cells = {}
for row, first, second in zip(settings, supervised, self_supervised, strict=True):
    label = (
        row.removeprefix("neighbours ").replace("tau", "τ").replace("sigma", "σ")
    )
    cells[label] = [f"{a}% / {b}%" for a, b in zip(first, second, strict=True)]
print("The paper's Table 1: supervised / self-supervised")
display(pd.DataFrame(cells, ["E_adv", "D_nat"]).T)

# %% [markdown]
# The supervised encoder has the *higher* robust error at every setting. One possible explanation is scale: if its features are closer
# together, then the same $\tau$ is effectively larger, which lowers abstention and raises robust error together. The sentence accompanies
# the paper's Figure 5, which our copy lacks, and it makes sense as a statement about the trade-off. To check that reading, we count the
# self-supervised settings that some supervised setting beats on both rates at once.

# %%
higher_error_count = np.sum(supervised[:, 0] > self_supervised[:, 0])
lower_abstention_count = np.sum(supervised[:, 1] < self_supervised[:, 1])
is_dominated = (supervised[:, None] < self_supervised).all(2).any(0)
assert higher_error_count == lower_abstention_count == len(settings)
assert is_dominated.mean() > 0.5
assert not (self_supervised[:, None] < supervised).all(2).any()
pages.verdict(
    "clarification",
    "At a fixed τ, supervised features give a higher adversarial accuracy and a "
    "lower abstention rate than self-supervised ones.",
    source="abstention",
    location="§7.2, against Table 1",
    published=f"Its Table 1 gives supervised features the higher robust error at "
    f"{higher_error_count} of {len(settings)} settings of τ and σ, such as "
    f"{supervised[0, 0]}% against {self_supervised[0, 0]}%",
    ours="No measurement: this compares the paper's text with its table. The "
    f"claim fits the trade-off, not a fixed τ. Of the {len(settings)} "
    f"self-supervised settings, {is_dominated.sum()} are worse on both rates than "
    "some supervised one, and the reverse never occurs.",
    note="Our extracted text lacks Figure 5, which the sentence accompanies, and "
    "merges the table's headings.",
)

# %% [markdown]
# [Figure 5](figure_5) compares our two encoders at equal abstention rates.
#
# ## Consistency of the stored results
#
# The stored distances must satisfy what the geometry requires of them.

# %%
for results_by_sigma in results.values():
    tradeoffs = [result.tradeoff for result in results_by_sigma.values()]
    # Deleting training points cannot reduce a nearest distance.
    distances = np.array([points.distance for points in tradeoffs])
    assert (distances[1:] >= distances[:-1]).all()
    for points in tradeoffs:
        assert len(points) == job.image_count
        # The search and the attack find the nearest wrong point separately.
        assert np.allclose(
            points.rival[points.wrong], points.distance[points.wrong]
        )
        assert (points.rival >= points.distance * (1 - 1e-9)).all()

# %% [markdown]
# ## What to try
#
# - `-p n3 8 -p images 1000` lets the adversary move in eight dimensions. It encodes CIFAR-10 once with the shipped
#   encoders, and trains nothing. [Larger subspaces](../beyond/subspace_dimension) shows what to expect.
# - [Figure 5](figure_5) shows every $\tau$ at once.
