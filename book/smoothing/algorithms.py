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
# # PREDICT and CERTIFY: the Monte Carlo algorithms
#
# {prf:ref}`thm-gaussian` needs the class probability $p_A$, an integral over every pixel's noise that has no closed form for a
# neural network. {cite:t}`cohen2019` give two Monte Carlo algorithms, which sample the noise instead. PREDICT evaluates the
# smoothed classifier $g$, and CERTIFY also returns a radius. Each may abstain, and each is wrong with probability at most $\alpha$.
# This page states both, implements them, and compares the implementation with paperlib's.
#
# Both start from **votes**: draw noisy copies $x + \varepsilon$, and count how often the base classifier $f$ returns each class.
#
# ```{prf:algorithm} PREDICT(f, σ, x, n, α)
# :nonumber:
# :label: alg-predict
# 1. Count the votes on $n$ noisy copies of $x$.
# 2. Let $A$ be the class with the most votes, $k_A$. Let the runner-up class have $k_B$.
# 3. Test for a tie: compute the two-sided p-value of $k_A$ under $\mathrm{Binomial}(k_A + k_B, \tfrac12)$.
# 4. If the p-value is at most $\alpha$, return $A$. Otherwise, abstain.
# ```
#
# ```{prf:algorithm} CERTIFY(f, σ, x, n₀, n, α)
# :nonumber:
# :label: alg-certify
# 1. **Selection.** Count the votes on $n_0$ noisy copies of $x$. Let $A$ be the class with the most.
# 2. **Estimation.** Count the votes $k$ for $A$ on $n$ new noisy copies.
# 3. Compute the one-sided **Clopper–Pearson lower confidence bound** $\underline p$ {cite:p}`clopper1934`, which solves
#    $P\big(\mathrm{Binomial}(n, \underline p) \ge k\big) = \alpha$. If $k = 0$, it is 0.
# 4. If $\underline p > \tfrac12$, return $A$ and the radius $\sigma\,\Phi^{-1}(\underline p)$. Otherwise, abstain.
# ```
#
# ```{prf:proposition} Failure probabilities
# :nonumber:
# :label: prop-monte-carlo
# Except with probability $\alpha$ over its noise samples:
#
# 1. CERTIFY abstains, or returns a class that $g$ predicts everywhere within the returned $\ell_2$ radius;
# 2. PREDICT abstains, or returns $g(x)$.
# ```
#
# ```{prf:proof}
# **CERTIFY.** The estimation samples are independent of the selection samples. So, given $A$, the count $k$ is
# $\mathrm{Binomial}(n, p_A)$. The binomial upper tail increases with the success probability, so $\underline p > p_A$ only if
# $k$ lies in an upper tail of probability below $\alpha$. Otherwise {prf:ref}`thm-gaussian` applies, with the bounds
# $\underline p$ for $A$ and $1 - \underline p$ for every other class. A wrong selection is therefore harmless: it leads to an abstention.
#
# **PREDICT.** Suppose that it returns $C \ne g(x)$. Then $C$ leads the runner-up significantly, and so it leads $g(x)$, which has
# no more votes than the runner-up. Given the two classes' total, the count of $C$ is binomial with a success probability of at
# most $\tfrac12$, so that lead has probability at most $\alpha/2$. A union bound over $C$ proves the claim for up to three
# classes. {cite:t}`cohen2019` show that it holds for any number, by a result on rank verification that we do not prove here.
# ```
#
# The probability is over the algorithm's own samples, for one input. It says nothing about whether $g(x)$ is the true label.

# %% tags=["parameters"]
sigma = 0.5  # standard deviation of the Gaussian noise
margin = 0.1  # distance from x to the boundary of a half-space
n = 1000  # estimation samples of CERTIFY
n0 = 100  # selection samples of CERTIFY
n_predict = 100  # samples of PREDICT
alpha = 0.05  # failure probability; large, so that failures occur in a few trials
trials = 200  # independent runs of each algorithm
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.stats import binom, binomtest, norm

from paperbook import pages
from paperbook.simulation import create_half_space
from paperlib import Gaussian, PaperlibError, Smoothed
from paperlib.smoothing.stopping import PredictionRule
from paperlib.utils.validation import check_int, check_positive

pages.begin(globals())
margin = check_positive("margin", margin)
trials = check_int("trials", trials, minimum=100)
if not 0 < alpha <= 0.1:  # A larger alpha is too near the control's failure rate.
    raise PaperlibError(f"alpha must lie in (0, 0.1], got {alpha}")
min_samples = int(np.log2(2 / alpha)) + 1  # With fewer, every input abstains.
n = check_int("n", n, minimum=min_samples)
n_predict = check_int("n_predict", n_predict, minimum=min_samples)
rng = np.random.default_rng(seed)

# %% [markdown]
# ## The implementation
#
# It uses nothing from paperlib. Sampling is separate from the statistics, so that the statistics can be tested on any counts.

# %%
ABSTAIN = -1


def count_votes(model, x, sigma, sample_count):
    noise = sigma * rng.standard_normal((sample_count, *x.shape))
    logits = model(torch.tensor(x + noise, dtype=torch.float32))
    return np.bincount(logits.argmax(1), minlength=logits.shape[1])


def predict_from_counts(counts, alpha):
    k_b, k_a = np.sort(counts)[-2:]
    p_value = binomtest(k_a, k_a + k_b, p=0.5).pvalue
    return counts.argmax() if p_value <= alpha else ABSTAIN


def certify_from_counts(selection_counts, counts, sigma, alpha):
    label = selection_counts.argmax()
    test = binomtest(counts[label], counts.sum(), alternative="greater")
    p_lower = test.proportion_ci(1 - alpha, method="exact").low
    if p_lower <= 0.5:
        return ABSTAIN, 0.0
    return label, sigma * norm.ppf(p_lower)


def predict(model, sigma, x, n, alpha):
    return predict_from_counts(count_votes(model, x, sigma, n), alpha)


def certify(model, sigma, x, n0, n, alpha):
    selection_counts = count_votes(model, x, sigma, n0)
    counts = count_votes(model, x, sigma, n)
    return certify_from_counts(selection_counts, counts, sigma, alpha)


# %% [markdown]
# ## The same counts give the same result
#
# paperlib returns the counts behind each certificate. Run it with `early_stop=False`, which draws all $n$ samples as above.
# The base classifier returns the largest of five coordinates. The inputs range from a five-way tie to a unanimous vote, so
# both outcomes of each test occur. Every label must be equal, and every radius equal up to the root finder's tolerance.

# %%
scales = sigma * np.geomspace(0.05, 20, 100)
inputs = scales[:, None] * rng.standard_normal((100, 5))
smoothed = Smoothed(torch.nn.Identity(), Gaussian(sigma), progress=False)

certificate = smoothed.certify(inputs, n, alpha, n0=n0, seed=seed, early_stop=False)
[votes] = certificate.evidence.components
results = [
    certify_from_counts(selection_counts, counts, sigma, alpha)
    for selection_counts, counts in zip(votes.selection, votes.counts, strict=True)
]
labels, radii = np.transpose(results)
assert np.array_equal(labels, certificate.label)
assert np.allclose(radii, certificate.l2, rtol=0, atol=1e-6 * sigma)

rule = PredictionRule(n_predict, alpha, early_stop=False)
[votes] = smoothed.sample(inputs, rule, seed).components
predictions = np.array([predict_from_counts(row, alpha) for row in votes.counts])
library_predictions = smoothed.predict(
    inputs, n_predict, alpha, seed=seed, early_stop=False
)
assert np.array_equal(predictions, library_predictions)

for name, outputs in [("CERTIFY", labels), ("PREDICT", predictions)]:
    abstention_count = np.sum(outputs == ABSTAIN)
    print(f"{name}: equal on {len(inputs)} inputs, {abstention_count} abstentions")
    assert 0 < abstention_count < len(inputs)
pages.verdict(
    "checked numerically",
    "Without early stopping, paperlib's certify and predict compute Cohen et "
    "al.'s CERTIFY and PREDICT.",
    source="book",
    ours="On the same vote counts, an independent implementation gives the same "
    f"labels and radii for all {len(inputs)} inputs.",
)

# %% [markdown]
# ## End to end, they have the same distribution
#
# Equal statistics would not reveal a fault in the sampling, such as a wrong $\sigma$. So run both implementations many times,
# each with its own noise, on a half-space whose boundary is `margin` from $x$. There $p_A = \Phi(\text{margin}/\sigma)$, and the
# true radius is the margin. Record the radius certified for the correct class, or 0 for any other result.

# %%
model = create_half_space(margin)
x = np.zeros(2, np.float32)
smoothed = Smoothed(model, Gaussian(sigma), progress=False)

radii = {"this page": [], "paperlib": []}
predictions = {"this page": [], "paperlib": []}
for trial_seed in rng.integers(2**32, size=trials):
    label, radius = certify(model, sigma, x, n0, n, alpha)
    radii["this page"].append(radius if label == 0 else 0.0)
    predictions["this page"].append(predict(model, sigma, x, n_predict, alpha))

    options = {"seed": trial_seed, "early_stop": False}
    certificate = smoothed.certify(x[None], n, alpha, n0=n0, **options)
    radii["paperlib"].append(
        certificate.l2[0] if certificate.label[0] == 0 else 0.0
    )
    [label] = smoothed.predict(x[None], n_predict, alpha, **options)
    predictions["paperlib"].append(label)

# %% [markdown]
# The exact distribution follows from binomial sums. The radius exceeds $r$ if selection picks the correct class, and the count
# $k$ rejects $p_A \le \Phi(r/\sigma)$ at level $\alpha$. At 25 values of $r$, each implementation's frequency must be within four
# standard errors of that probability. At $r = \text{margin}$, it is the probability of too large a radius.

# %%
p_a = norm.cdf(margin / sigma)


def compute_exceedance_probability(radius):
    """Return the probability that CERTIFY gives class 0 more than `radius`."""
    k = np.arange(n + 1)
    is_rejected = binom.sf(k - 1, n, norm.cdf(radius / sigma)) < alpha
    selection_probability = binom.sf(np.ceil(n0 / 2) - 1, n0, p_a)
    rejection_probability = np.average(is_rejected, weights=binom.pmf(k, n, p_a))
    return selection_probability * rejection_probability


def matches_exact_distribution(samples):
    counts = np.sum(np.array(samples)[:, None] > thresholds, axis=0)
    return pages.is_count_consistent(counts, trials, exact_probabilities)


thresholds = margin * np.linspace(0, 1.2, 25)
exact_probabilities = [compute_exceedance_probability(r) for r in thresholds]
failure_probability = compute_exceedance_probability(margin)
print(f"P(radius > {margin:g}) = {failure_probability:.4f} at α = {alpha:g}")
assert failure_probability <= alpha

for name, samples in radii.items():
    failure_count = np.sum(np.array(samples) > margin)
    print(f"{name}: too large in {failure_count} of {trials} trials")
    assert matches_exact_distribution(samples)

# %% [markdown]
# The check must reject a wrong algorithm. The control omits the confidence bound, and uses the **plug-in estimate** $k/n$.
# That exceeds $p_A$ about half of the time.

# %%
estimates = [count_votes(model, x, sigma, n)[0] / n for _ in range(trials)]
plug_in_radii = sigma * norm.ppf(np.maximum(estimates, 0.5))
print(f"plug-in: too large in {np.sum(plug_in_radii > margin)} of {trials} trials")
assert not matches_exact_distribution(plug_in_radii)

# %% [markdown]
# PREDICT has three outcomes here: the correct class, the wrong class and an abstention. Their probabilities are binomial sums too.

# %%
k = np.arange(n_predict + 1)
p_values = 2 * binom.sf(np.maximum(k, n_predict - k) - 1, n_predict, 0.5)
outcomes = np.where(p_values <= alpha, np.where(2 * k > n_predict, 0, 1), ABSTAIN)
masses = binom.pmf(k, n_predict, p_a)
wrong_probability = masses[outcomes == 1].sum()
assert wrong_probability <= alpha

for outcome, description in [(0, "correct"), (1, "wrong"), (ABSTAIN, "abstain")]:
    probability = np.average(outcomes == outcome, weights=masses)
    counts = [labels.count(outcome) for labels in predictions.values()]
    print(
        f"{description:<8} exact {probability:.4f}, "
        f"this page {counts[0] / trials:.4f}, paperlib {counts[1] / trials:.4f}"
    )
    assert pages.is_count_consistent(counts, trials, probability)
pages.verdict(
    "checked numerically",
    "On a half-space, paperlib's certify and predict follow the exact "
    "distributions of CERTIFY and PREDICT, and fail with probability at most α.",
    source="book",
    ours=f"{trials} runs of each agree with the binomial sums. At α = {alpha:g}, "
    f"the radius is too large with probability {failure_probability:.4f}, and the "
    f"prediction is wrong with probability {wrong_probability:.4f}.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "The probability that the certified radius exceeds r. Both implementations follow the exact curve, which is below alpha at the true radius. The plug-in estimate lies to the right, and is near one half there."}}
figure, axes = plt.subplots()
grid = margin * np.linspace(0, 1.6, 200)
exact_curve = [compute_exceedance_probability(r) for r in grid]
axes.plot(grid, exact_curve, color="0.75", linewidth=4, label="exact")
curves = radii | {"plug-in estimate": plug_in_radii}
for (name, samples), style in zip(curves.items(), ["-", "--", "-."], strict=True):
    frequencies = np.mean(np.array(samples)[:, None] > grid, axis=0)
    axes.plot(grid, frequencies, style, label=name)
axes.axvline(margin, color="black", linewidth=1, label="true radius")
axes.axhline(alpha, color="gray", linestyle=":", label="α")
axes.set(xlabel="r", ylabel="P(certified radius > r)", xlim=(0, grid[-1]))
axes.legend()
plt.show()

# %% [markdown]
# ## What paperlib adds
#
# With uniform noise, only step 4 of CERTIFY changes: the radius is that of {prf:ref}`thm-uniform`. [The hybrid](hybrid) runs
# CERTIFY once for each noise. By default paperlib also [stops sampling early](../beyond/early_stopping), with the same guarantee.
#
# ## What to try
#
# - Set `n0 = 5`. The curves start lower, but the failure probability stays below $\alpha$. Why?
# - Set `n = 10_000`. How much nearer to the margin do the radii come?
#
# ```{admonition} Exercise
# With $\alpha = 0.001$, what is the smallest $n$ at which CERTIFY can return a class? And PREDICT?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# The best case is a unanimous vote. CERTIFY then has $\underline p = \alpha^{1/n}$, which exceeds $\tfrac12$ once
# $2^{-n} < \alpha$, so $n = 10$. PREDICT has the two-sided p-value $2 \cdot 2^{-n}$, so it needs $n = 11$.
# ```

# %% tags=["hide-cell"]
for sample_count, expected in [(9, (-1, -1)), (10, (0, -1)), (11, (0, 0))]:
    unanimous = np.array([sample_count, 0])
    label, _ = certify_from_counts(unanimous, unanimous, sigma, 0.001)
    assert (label, predict_from_counts(unanimous, 0.001)) == expected
