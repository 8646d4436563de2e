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
# # Figure 5: robustness against abstention
#
# A classifier that always abstains never errs, so a robust error means nothing without its abstention rate. [Table 1](table_1) samples
# a few thresholds. The paper's Figure 5 sweeps them all, and plots **robust accuracy**, $1 - \mathcal E_{\rm adv}$, against the abstention
# rate $\mathcal D_{\rm nat}$. It is the adversarial counterpart of selective classification's risk–coverage curve, where coverage is
# $1 - \mathcal D_{\rm nat}$, except that errors are counted among all test points and not only the covered ones. The curve does not
# depend on the features' scale, so it can compare encoders, and values of $\sigma$.
#
# ```{prf:proposition} The whole curve from one attack
# :label: prop-curve
# Fix $\sigma$. Let test point $i$ have nearest distance $d_i$ and [critical threshold](threat_model) $\tau_i$. Then
# $\mathcal D_{\rm nat}(\tau)$ is the fraction of points with $d_i \ge \tau$, and $\mathcal E_{\rm adv}(\tau)$ the fraction
# with $\tau_i < \tau$. As $\tau$ grows, the curve moves only left and down, in at most two steps per point.
# ```
#
# ```{prf:proof}
# The kept training points depend on $\sigma$ alone, and so do $d_i$ and $\tau_i$. Algorithm 1 abstains exactly when
# $d_i \ge \tau$, and the attack succeeds exactly when $\tau_i < \tau$. Each of these changes once as $\tau$ grows: the first
# from true to false, and the second from false to true.
# ```
#
# {cite:t}`balcan2021` state the monotonicity in §6. Computing the curve exactly from two numbers per point is the book's own method.

# %% tags=["parameters"]
profile = "gpu"  # the shipped encoders, on any device; or quick, or paper
encoders = "supervised,self-supervised"
sigma = None  # one or more; unset, 0 and Table 1's two matched thresholds
abstention = 0.3  # where the curves are compared
n3 = 1
images = None  # evenly spaced test images; unset, all of them
seed = 0
data = None  # a local copy of CIFAR-10
device = None

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

from paperbook import pages
from paperbook.experiments import find_matched_taus
from paperbook.published import get_published_table
from paperlib.jobs.attack import AttackJob
from paperlib.jobs.encoder_recipes import ENCODERS
from paperlib.reporting.plots import LINE_STYLES
from paperlib.utils.stats import Estimate, estimate_mean, estimate_proportion

pages.begin(globals())
encoders = pages.parse_names("encoders", encoders, ENCODERS)
sigmas = None if sigma is None else pages.parse_numbers("sigma", sigma)
job = AttackJob(profile, images=images, seed=seed, data=data, device=device)

results = {}  # By encoder, and then by σ.
for name in encoders:
    row_sigmas = sorted(sigmas or [0, *find_matched_taus(job, name)])
    results[name] = {s: job.measure_tradeoff(name, s, n3) for s in row_sigmas}
    print(results[name][row_sigmas[0]].caption)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Robust accuracy against abstention rate for each encoder, with one curve for each sigma. Each curve falls gently as abstention falls, and drops to zero only where abstention ends."}}
figure, panels = plt.subplots(1, len(results), sharey=True, squeeze=False)
for axes, name in zip(panels[0], results, strict=True):
    for index, (s, result) in enumerate(results[name].items()):
        points = result.tradeoff
        taus = points.list_thresholds()
        style = LINE_STYLES[index % len(LINE_STYLES)]
        label = f"σ = {s:g}, keeps {result.kept_count / result.fitted_count:.0%}"
        accuracy = 1 - points.robust_error(taus)
        axes.plot(points.abstention(taus), accuracy, style, label=label)
    axes.set_title(f"{name}, profile {job.get_encoder_profile(name)}")
    axes.set(xlabel="abstention rate", ylim=(0, 1.01))
    axes.legend(loc="lower right")
panels[0, 0].set_ylabel("robust accuracy")
title = f"Measured on {job.image_count:,} images"
figure.suptitle(title, size="medium")
plt.show()

# %% [markdown]
# ## The curves at one abstention rate
#
# Outlier removal lowers the robust error at a fixed $\tau$, but it also abstains more, and a smaller $\tau$ would do both. Only a
# comparison at equal abstention shows whether it helps. Each curve's $\tau$ is set on the test images' distances, without their labels.
# Brackets are 95% intervals over images, which treat that $\tau$ as fixed.

# %%
curves = {name: {} for name in results}
for name in results:
    print(f"{name}, abstaining on {abstention:.0%}:")
    for s, result in results[name].items():
        if not result.kept_count:
            print(f"  σ = {s:g} deletes every point")
            continue
        points = result.tradeoff
        curves[name][s] = points
        rates = points.at(points.tau_for_abstention(abstention))
        print(f"  σ = {s:g}: robust error {rates.robust_error:.1%}")
        # The comparison is fair only if every curve abstains equally often.
        assert abs(rates.abstention.value - abstention) < 3 / len(points)

# %% [markdown]
# ## Do the claims hold?
#
# The paper's §7.2 describes the curves in words, so the numerical criteria are ours.
#
# - **Without abstention, robust accuracy is roughly zero.** We require less than 10% as $\tau \to \infty$, for every encoder.
# - **Robust accuracy is good at a small abstention rate.** The paper's Table 1 has one row with $\sigma = 0$ and a small positive
#   abstention rate. We require each encoder to do as well as that row, at the same rate.

# %% tags=["hide-input"]
CAUSE = "Our encoders differ from the paper's in size or training recipe."


def report_claim(claim, estimate, ours, above=0.0, cause=CAUSE, **details):
    """Display the verdict on §7.2's `claim` that the true value exceeds `above`."""
    status = pages.status_of(estimate, above)
    pages.verdict(
        status,
        claim,
        source="abstention",
        location="§7.2, Figure 5",
        ours=ours,
        cause="" if status == "reproduced" else cause,
        **details,
    )


def get_weakest(estimates):
    return min(estimates.values(), key=lambda estimate: estimate.low)


def format_estimates(estimates, spec):
    return "; ".join(f"{key}: {value:{spec}}" for key, value in estimates.items())


unfiltered = {name: curves[name][0] for name in curves if 0 in curves[name]}
if unfiltered:
    errors = {
        name: estimate_proportion(np.isfinite(points.critical))
        for name, points in unfiltered.items()
    }
    report_claim(
        "As τ → ∞, the nearest-neighbour classifier stops abstaining and its "
        "robust accuracy falls to roughly 0.",
        get_weakest(errors),
        f"Robust error, {format_estimates(errors, '.1%')}",
        above=0.9,
        published="Robust accuracy of roughly 0%",
        note="The book's criterion is a robust error above 90%.",
    )

table = get_published_table(
    "Balcan et al. (submission)", "Table 1", "self-supervised"
)
paper_row = table["neighbours tau=3 sigma=0"]
paper_accuracy = 1 - paper_row["robust_error_pct"] / 100
paper_rate = paper_row["abstention_pct"] / 100
for name, points in unfiltered.items():
    tau = np.quantile(points.distance, 1 - paper_rate)
    accuracy = estimate_proportion(points.critical >= tau)
    natural_error = points.natural_error(tau)
    report_claim(
        f"On {name} features, robust accuracy is good even at a small abstention "
        "rate.",
        accuracy,
        f"{accuracy:.1%} at {paper_rate:.1%} abstention, with σ = 0",
        above=paper_accuracy,
        cause=f"{CAUSE} This one's natural error is already {natural_error:.1%}.",
        published="Good accuracy, with no number given",
        note=f"The book's criterion is {paper_accuracy:.1%}, which the paper's "
        "self-supervised encoder reaches at this abstention rate in Table 1.",
    )

# %% [markdown]
# The remaining comparisons are paired over images, at equal abstention.
#
# - **A small $\sigma$ helps.** The second-smallest $\sigma$ must beat the smallest, for every encoder.
# - **Too large a $\sigma$ may hurt.** One example suffices, so we take the encoder whose largest $\sigma$ loses most clearly to its
#   next largest. That is a selection among several tests, so the interval has a Bonferroni correction.
# - **Labels help.** The paper claims this at a fixed $\tau$, where [its own table disagrees](table_1). We test it at equal abstention,
#   as the book's reading.


# %% tags=["hide-input"]
def estimate_gain(before, after):
    """Estimate the paired gain in robust accuracy, at equal abstention."""
    errors_before = before.critical < before.tau_for_abstention(abstention)
    errors_after = after.critical < after.tau_for_abstention(abstention)
    return estimate_mean(errors_before.astype(float) - errors_after)


def apply_bonferroni(estimate, test_count):
    half_width = (
        estimate.half_width * norm.isf(0.025 / test_count) / norm.isf(0.025)
    )
    value = estimate.value
    return Estimate(value, value - half_width, value + half_width)


gains = {}
losses = {}
for name, by_sigma in curves.items():
    if len(by_sigma) > 1:
        low, high = list(by_sigma)[:2]
        label = f"{name}, σ from {low:g} to {high:g}"
        gains[label] = estimate_gain(by_sigma[low], by_sigma[high])
    if len(by_sigma) > 2:
        low, high = list(by_sigma)[-2:]
        label = f"{name}, σ from {low:g} to {high:g}"
        losses[label] = estimate_gain(by_sigma[high], by_sigma[low])

setting = f"at {abstention:.0%} abstention"
if gains:
    report_claim(
        "Outlier removal with a small σ raises robust accuracy at equal "
        "abstention.",
        get_weakest(gains),
        f"Gain {setting}, {format_estimates(gains, '+.1%')}",
        cause="Our values of σ may be too small or too large for our encoders.",
        published="Higher robust accuracy, with no number given",
    )
if losses:
    label = max(losses, key=lambda label: losses[label].low)
    loss = apply_bonferroni(losses[label], len(losses))
    report_claim(
        "Outlier removal with too large a σ can lower robust accuracy at equal "
        "abstention.",
        loss,
        f"Loss {setting}, {label}: {loss:+.1%}",
        cause="Our largest σ may be too small to show the effect.",
        published="Performance may degrade, with no number given",
        note=f"The clearest of {len(losses)} comparisons, with a Bonferroni "
        "correction.",
    )
if len(unfiltered) == 2:
    gain = estimate_gain(unfiltered["self-supervised"], unfiltered["supervised"])
    status = pages.status_of(gain)
    pages.verdict(
        status,
        "At equal abstention, supervised contrastive features give Algorithm 1 a "
        "higher robust accuracy than self-supervised ones.",
        source="book",
        ours=f"Gain {setting}, with σ = 0: {gain:+.1%}",
        cause="" if status == "reproduced" else CAUSE,
        note="This is the book's reading of the abstention paper's §7.2. The two "
        "encoders also differ in their training recipes.",
    )

# %% [markdown]
# Robust error is against a random subspace of feature space, not worst-case changes to pixels.
#
# ## What to try
#
# - `-p profile quick -p n3 64`. Where does the curve begin to fall?
# - `-p profile quick -p sigma 0,1,2,4`. Which $\sigma$ is too large, and how does the curve show it?
