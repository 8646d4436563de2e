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
# # Playground: choose the threshold
#
# [Algorithm 1](algorithm_1) predicts only within $\tau$ of a training point. A small $\tau$ leaves the adversary little room, but
# rejects natural inputs too. A large one rejects nothing, and almost every attack succeeds. This page lets you explore that trade-off.
# Drag a slider, or tab to it and use the arrow keys.
#
# The curves are measured, from the runs behind [Figure 5](figure_5). Each rate is a fraction of all test images, and an
# abstention is never an error. The second slider is the $\sigma$ of [outlier removal](outlier_removal), which deletes each
# training point that has another class within $\sigma$.

# %% tags=["parameters"]
profile = "gpu"  # the shipped encoders, on any device; or quick, or paper
encoder = "supervised"  # or self-supervised
sigma = None  # one or more; unset, 0 and Table 1's two matched thresholds
abstention = 0.3  # the slider starts at the τ that abstains this often
n3 = 1
images = None  # evenly spaced test images; unset, all of them
seed = 0
data = None  # a local copy of CIFAR-10
device = None

# %% tags=["hide-input"]
import numpy as np

from paperbook import pages
from paperbook.experiments import find_matched_taus
from paperbook.sliders import Axis, Explorer, Frame, Slider
from paperlib.jobs.attack import AttackJob

pages.begin(globals())
sigmas = None if sigma is None else pages.parse_numbers("sigma", sigma)
job = AttackJob(profile, images=images, seed=seed, data=data, device=device)
sigmas = sorted(sigmas or [0, *find_matched_taus(job, encoder)])
results = {s: job.measure_tradeoff(encoder, s, n3) for s in sigmas}
initial_sigma = sigmas[0]
print(results[initial_sigma].caption)

# %% tags=["hide-input", "nbval-ignore-output"]
points = results[initial_sigma].tradeoff
initial_tau = float(f"{points.tau_for_abstention(abstention):.3g}")
steps = np.concatenate([points.distance, points.critical])
low, high = np.quantile(steps[(steps > 0) & np.isfinite(steps)], [0.002, 0.98])
tau_values = [float(f"{tau:.3g}") for tau in np.geomspace(low, high, 160)]
tau_slider = Slider("Threshold τ", tau_values, initial_tau)
taus = np.array(tau_slider.values)


def create_frame(tau, sigma):
    result = results[sigma]
    curves = {
        "robust error": result.tradeoff.robust_error(taus),
        "abstention": result.tradeoff.abstention(taus),
        "natural error": result.tradeoff.natural_error(taus),
    }
    rates = result.tradeoff.at(tau)
    readout = (
        f"Robust error {rates.robust_error:.1%}\n"
        f"Abstention {rates.abstention:.1%}\n"
        f"Natural error {rates.natural_error:.1%}\n"
        f"{result.kept_count:,} of {result.fitted_count:,} training points "
        "are kept."
    )
    return Frame(taus, curves, readout, cursor=tau)


Explorer(
    [tau_slider, Slider("Removal σ", sigmas, initial_sigma)],
    create_frame,
    Axis("threshold τ", log=True),
    Axis("fraction of test images", style=".0%"),
    alt="As τ grows, abstention falls to 0 and robust error rises to 1.",
)

# %% [markdown]
# Brackets are 95% intervals over test images. Robust error is against a random subspace of feature space, not
# worst-case changes to pixels.
#
# ## The check
#
# Every point of every plotted curve must match a direct count ({prf:ref}`prop-curve`). The zero perturbation is an attack too, so
# robust error is never below natural error.

# %%
for s, result in results.items():
    points = result.tradeoff
    curves = create_frame(initial_tau, s).curves
    is_predicted = points.distance < taus[:, None]
    is_attacked = points.critical < taus[:, None]
    is_natural_error = is_predicted & points.wrong
    assert np.allclose(curves["robust error"], is_attacked.mean(1))
    assert np.allclose(curves["abstention"], 1 - is_predicted.mean(1))
    assert np.allclose(curves["natural error"], is_natural_error.mean(1))
    assert np.all(curves["robust error"] >= curves["natural error"])
print(f"The sliders start at τ = {initial_tau:g} and σ = {initial_sigma:g}.")
print(create_frame(initial_tau, initial_sigma).readout)

# %% [markdown]
# ## What to try
#
# - Find the least $\tau$ that abstains on under 1%. What is the robust error there?
# - Suppose that an error costs as much as two abstentions. Which $\tau$ is best? A choice made on these test images has an
#   optimistically biased loss, so [make it on validation images](../beyond/learned_threshold).
# - Raise $\sigma$, then move $\tau$ until the abstention rate is back where it was. Did the robust error fall?
# - Rerun with `-p encoder self-supervised`. At 30% abstention, how much of the robust error is natural error?
