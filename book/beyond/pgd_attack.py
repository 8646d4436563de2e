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
# # A gradient attack on the certificate
#
# A certificate states that no [adversarial example](../smoothing/primer.md) lies within its radius. The proofs cover the mathematics
# but not the code: noise of the wrong scale would invalidate every radius without contradicting any theorem. So this page attacks
# the certificates of a trained network. The attack also shows how conservative they are. The certified radius is a lower bound on
# the distance to the smoothed classifier's decision boundary, and the norm of a successful attack is an upper bound.
#
# [CERTIFY and PREDICT](../smoothing/algorithms) are Monte Carlo algorithms, so an attack can occasionally succeed even if the code
# is correct. A test must know how often.
#
# ```{prf:proposition} How often an attack may succeed
# :label: prop-attack
# Certify class $A$ with radius $R$ at level $\alpha$. Let an adversary who knows the model and the certificate choose $\delta$ with
# $\|\delta\|_2 < R$. Then PREDICT at level $\alpha'$, on fresh noise, returns a class other than $A$ at $x + \delta$ with
# probability at most $\alpha + \alpha'$.
# ```
#
# ```{prf:proof}
# Except with probability $\alpha$, the smoothed classifier predicts $A$ on the whole ball, and so at $x + \delta$, however $\delta$
# was chosen. The fresh noise is independent of $\delta$, so PREDICT returns a class other than the smoothed classifier's with
# probability at most $\alpha'$. The union bound adds the two probabilities.
# ```
#
# At the default settings, the page trains a small network on the digits. `-p profile laptop` attacks a shipped model on your copy
# of CIFAR-10, which it downloads if necessary. That takes several minutes.

# %% tags=["parameters"]
profile = "quick"  # quick, laptop or paper
sigma = 0.6  # of the Gaussian noise that certifies; the training noise is fixed
images = 40  # test images to certify
n = 10_000  # the most samples for CERTIFY and for PREDICT
alpha = 0.001  # failure probability of each certificate
steps = 15  # gradient steps in each attack
draws = 48  # noise samples in each gradient estimate
halvings = 7  # bisection steps in the search for the smallest attack
seed = 0
data = None  # a local copy of CIFAR-10
device = None

# %%
import itertools

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.stats import binom, norm

from paperbook import pages
from paperbook.simulation import create_half_space
from paperbook.tables import build_full_budget_rows
from paperlib import Gaussian, PaperlibError, Smoothed, load_model
from paperlib.data.loading import load_builtin_dataset
from paperlib.inference.devices import resolve_device
from paperlib.jobs.defaults import NoiseLevels
from paperlib.smoothing.votes import ABSTAIN
from paperlib.storage.run_store import RunStore
from paperlib.training.config import get_profile
from paperlib.utils.rng import Purpose, create_rng
from paperlib.utils.validation import check_int

pages.begin(globals())
steps = check_int("steps", steps)
draws = check_int("draws", draws)
halvings = check_int("halvings", halvings)
settings = get_profile(profile)
noise = Gaussian(sigma)
dataset = load_builtin_dataset(settings.dataset, data)
device = resolve_device(device)
if profile == "laptop":
    model = load_model("cifar10-nu-0.50-beta3")
else:
    [row] = build_full_budget_rows(settings, NoiseLevels(), betas=[3])
    training_run = row.training.run(dataset, RunStore.open_default(), device)
    model = load_model(training_run.directory)
smoothed = Smoothed(model.to(device), noise, progress=False)

# %% [markdown]
# ## The certificates
#
# We attack the [two-class radius](two_class_bound), which is usually the larger and so the stricter test. paperlib normally uses
# the same noise samples for all images. These common random numbers correlate the certificates' failures, and then their count has
# no binomial bound. So here each image has its own seed. We attack only the images that are certified with their true class.

# %%
pixels, true_labels, _ = dataset.load_evaluation_data(
    "test", images, settings.recipe.holdout_count
)
seeds = itertools.count(seed * 10**6)  # No seed is used twice.
options = {"two_class": True, "early_stop": False}
certificates = [
    smoothed.certify(image[None], n, alpha, seed=next(seeds), **options)
    for image in pixels
]
certified_labels = np.concatenate([result.label for result in certificates])
is_correct = certified_labels == true_labels
if not is_correct.any():
    raise PaperlibError(
        f"no image is certified with its true class at sigma = {sigma}, n = {n} "
        f"and images = {images}. Lower sigma, or raise n or images"
    )
certified_radii = np.concatenate([result.l2 for result in certificates])[is_correct]
inputs = torch.from_numpy(pixels[is_correct]).to(device)
labels = true_labels[is_correct]
print(f"Profile {profile}; {images} test images of {dataset.source};")
print(f"{model.architecture} network; {noise}; n = {n:,}, α = {alpha:g}.")

# %% [markdown]
# ## The attack
#
# **Projected gradient descent** (PGD) {cite:p}`madry2018` alternates a gradient step on the input with a projection onto the allowed
# perturbations. A vote count has no useful gradient. So, following {cite:t}`salman2019`, we attack the **soft smoothed classifier**,
# which averages the network's softmax output $F$ over $m$ noise samples:
#
# $$G_c(x) = \frac1m \sum_{i=1}^m F_c(x + \varepsilon_i).$$
#
# They minimize $\log G_y$, for the true class $y$. The prediction changes only when another class overtakes $y$, so we minimize the
# margin over the runner-up class:
#
# $$M(x) = \log G_y(x) - \max_{c \ne y} \log G_c(x).$$
#
# For a perturbation of norm $r$, start from $\delta = 0$. Step $t = 1, 2, \dots$ draws new noise, and computes
#
# $$\begin{aligned}
# v &= \delta - \frac{r}{\sqrt t}\,\frac{\nabla M(x + \delta)}{\|\nabla M(x + \delta)\|_2}, \\
# \delta &\leftarrow r\,v / \|v\|_2 .
# \end{aligned}$$
#
# The decreasing step size averages out the Monte Carlo error of the gradient. The perturbed image may leave $[0, 1]$, as the
# certificate allows.
#
# The attack's own samples do not decide its success. It succeeds only if PREDICT, on fresh noise and at $\alpha' = 10^{-6}$,
# returns another class. An abstention is not a success.

# %%
PREDICT_ALPHA = 1e-6
BATCH_SIZE = 20


def normalize_images(batch):
    return torch.nn.functional.normalize(batch, dim=(1, 2, 3), eps=1e-30)


def run_pgd(batch, batch_labels, norms):
    """Return `batch` with adversarial perturbations of the ℓ2 norms `norms`."""
    rng = create_rng(next(seeds), Purpose.ATTACK)
    norms = batch.new_tensor(norms).view(-1, 1, 1, 1)
    identity = torch.eye(model.class_count, dtype=torch.bool, device=device)
    is_true_class = identity[batch_labels]
    delta = torch.zeros_like(batch)
    for step in range(1, steps + 1):
        noise_samples = torch.from_numpy(noise.sample((draws, *batch.shape), rng))
        noisy_batch = batch + delta.requires_grad_() + noise_samples.to(device)
        logits = model(noisy_batch.flatten(0, 1)).view(draws, len(batch), -1)
        # This is log G plus a constant, which cancels in the margin.
        log_scores = logits.log_softmax(2).logsumexp(0)
        runner_up_scores = log_scores.masked_fill(is_true_class, -torch.inf).amax(1)
        margins = log_scores[is_true_class] - runner_up_scores
        [gradient] = torch.autograd.grad(margins.sum(), delta)
        update = norms / np.sqrt(step) * normalize_images(gradient)
        delta = norms * normalize_images(delta.detach() - update)
    return batch + delta


def attack_inputs(norms):
    """Attack each input at its entry of `norms`, and return which ones succeed."""
    starts = range(0, len(inputs), BATCH_SIZE)
    batches = [slice(start, start + BATCH_SIZE) for start in starts]
    perturbed = torch.cat(
        [run_pgd(inputs[rows], labels[rows], norms[rows]) for rows in batches]
    )
    distances = (perturbed - inputs).flatten(1).norm(dim=1).cpu().numpy()
    assert np.allclose(distances, norms, rtol=1e-3, atol=1e-6)
    predictions = smoothed.predict(perturbed, n, PREDICT_ALPHA, seed=next(seeds))
    return (predictions != labels) & (predictions != ABSTAIN)


# %% [markdown]
# Bisection on the norm, between 0 and $12\sigma$, finds the smallest successful attack on each image. It does not use the certified radius.

# %% tags=["nbval-ignore-output"]
lower_norms = np.zeros(len(inputs))
upper_norms = np.full(len(inputs), 12.0 * sigma)
attack_norms = np.full(len(inputs), np.inf)
for _ in range(halvings):
    midpoints = (lower_norms + upper_norms) / 2
    is_successful = attack_inputs(midpoints)
    attack_norms[is_successful] = midpoints[is_successful]
    lower_norms = np.where(is_successful, lower_norms, midpoints)
    upper_norms = np.where(is_successful, midpoints, upper_norms)

has_attack = np.isfinite(attack_norms)
median_ratio = np.median(attack_norms[has_attack] / certified_radii[has_attack])
print(
    f"An attack succeeds on {has_attack.sum()} of {len(inputs)} certified images."
)
print(f"Its median norm is {median_ratio:.1f} times the certified radius.")

# %% tags=["hide-input"] mystnb={"image": {"alt": "The norm of each image's smallest attack against its certified radius. The points lie above the diagonal, outside the shaded region that the certificates exclude, and mostly below a line of twice the slope."}}
figure, axes = plt.subplots(figsize=(5.5, 3.8))
limits = np.array([0, 1.05 * certified_radii.max()])
points = (certified_radii[has_attack], attack_norms[has_attack])
axes.plot(*points, "o", markersize=4, label="an image")
axes.fill_between(limits, limits, color="C2", alpha=0.2, label="certified")
axes.plot(limits, 2 * limits, "--", color="C3", label="twice the radius")
axes.set(xlabel=r"certified $\ell_2$ radius", ylabel="norm of the smallest attack")
axes.set(xlim=limits, ylim=(0, None))
axes.set_title(f"Profile {profile}; {has_attack.sum()} images; {noise}, n = {n:,}")
axes.legend()
plt.show()

# %% [markdown]
# ## The test and its positive control
#
# Attack each image once more, just inside its radius. A certificate is **violated** if this attack, or one from the search, succeeds
# within the radius. Each certificate fails independently with probability at most $\alpha$, so we compare the number of violations
# with a binomial quantile, at the tail probability of four standard errors. We neglect PREDICT's errors, which add at most
# $10^{-6}$ for each attack.
#
# A weak attack would pass this test too. So we repeat it with every radius doubled, which is the effect of writing $\sigma$ for
# $\sigma/2$ in {prf:ref}`thm-gaussian`. The test must reject those radii.


# %% tags=["nbval-ignore-output"]
def count_violations(radii):
    return np.sum(attack_inputs(0.999 * radii) | (attack_norms < radii))


max_violations = int(binom.isf(norm.sf(4), images, alpha))
violation_count = count_violations(certified_radii)
control_count = count_violations(2 * certified_radii)
print(
    f"{violation_count} certificates are violated, and α allows {max_violations}."
)
print(f"With each radius doubled, {control_count / len(inputs):.0%} are violated.")

# %%
assert violation_count <= max_violations
assert control_count > max_violations, (
    f"the control must violate more than {max_violations} doubled radii, got "
    f"{control_count} with images = {images} and steps = {steps}. Raise either"
)
pages.verdict(
    "checked numerically",
    "A projected gradient descent attack on a trained network succeeds within "
    "paperlib's certified ℓ2 radii no more often than α allows.",
    source="book",
    ours=f"On {images} test images of {dataset.source}, under {noise}, the number "
    f"of violated certificates is within the limit of {max_violations}. With the "
    "radii doubled, it exceeds the limit.",
    note="An attack can refute a certificate, but cannot prove one. The limit is "
    "the binomial quantile that corresponds to four standard errors.",
)

# %% [markdown]
# The gap between the points and the diagonal has four sources. The radius assumes the worst-case base classifier. It uses confidence
# bounds in place of the class probabilities. PREDICT abstains near a tie, so an attack must go some way past the decision boundary.
# And PGD is a local search, which may miss the nearest adversarial example.
#
# ```{admonition} Exercise
# Suppose that an abstention counted as a success. Would the proposition still hold?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# No. Just inside a tight radius, the two class probabilities are almost equal. PREDICT then nearly always abstains, though the
# certificate is true. A half-space is an example.
# ```

# %% tags=["hide-cell"]
half_space = Smoothed(create_half_space(sigma), noise, progress=False)
origin = np.zeros((1, 2), np.float32)
near_boundary = np.array([[0.999 * sigma, 0]], np.float32)
assert half_space.predict(origin, 1000, PREDICT_ALPHA, seed=seed) == 0
assert half_space.predict(near_boundary, 1000, PREDICT_ALPHA, seed=seed) == ABSTAIN
