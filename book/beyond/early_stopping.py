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
# # Early stopping: a group-sequential test
#
# The smoothing paper runs [CERTIFY](../smoothing/algorithms) with 100,000 noise samples for every image. Most images need far
# fewer: either the class probability is clearly below $\tfrac12$, or the certified radius has almost converged. This page shows
# how to stop sampling early with the same failure probability $\alpha$. It states paperlib's stopping rule in full, implements
# it, and measures what it saves. It builds on [the primer](../smoothing/primer.md) and [the hybrid](../smoothing/hybrid).
#
# ## Optional stopping and α-spending
#
# The obvious method is to recompute the confidence bound as the samples arrive, and to stop when it is good enough. This is
# **optional stopping**, and it is unsound. Each test is another chance of a **type I error**, here a radius that is too large,
# so the total probability exceeds $\alpha$ {cite:p}`armitage1969`.
#
# Clinical trials have the same problem, and a standard solution. A **group-sequential test** examines the data only at a few
# sample sizes that are fixed in advance {cite:p}`pocock1977,obrien1979`. Those before the last are the **interim analyses**. An
# **α-spending** rule {cite:p}`lan1983` divides $\alpha$ among the analyses. We call the sample sizes and their significance
# levels the **schedule**.
#
# ```{prf:proposition} Group-sequential lower bound
# :label: prop-looks
# Select class $A$ on separate samples, and let $p$ be its class probability. Before drawing more, fix sample sizes
# $n_1 < \dots < n_J$ and levels $\alpha_j$ that sum to $\alpha$. Let $L_j$ be the Clopper–Pearson lower bound on $p$ at level
# $\alpha_j$, from the first $n_j$ samples. Stop at any analysis $T$, chosen in any way. Then
#
# $$P\Big(\max_{j \le T} L_j > p\Big) \le \alpha .$$
# ```
#
# ```{prf:proof}
# Define $L_1, \dots, L_J$ on one sequence of $n_J$ samples, whether or not the algorithm draws them all. Then
#
# $$\begin{aligned}
# P\Big(\max_{j \le T} L_j > p\Big) &\le P\Big(\max_{j \le J} L_j > p\Big) \\
#   &\le \sum_{j \le J} P(L_j > p) \\
#   &\le \sum_{j \le J} \alpha_j = \alpha .
# \end{aligned}$$
#
# The first step holds because $T \le J$, and it removes $T$ from the problem. The second is the union bound. For the third, $n_j$
# is fixed, so given $A$ its count among the first $n_j$ samples is binomial, and the Clopper–Pearson guarantee applies.
# ```
#
# The schedule alone makes the certificate sound. The **stopping rule**, which chooses the **stopping time** $T$, may use any
# heuristic: a poor rule loses samples or radius, but cannot raise the failure probability above $\alpha$. The same argument
# covers PREDICT, with its binomial test in place of $L_j$.
#
# The designs for clinical trials use the joint distribution of the test statistics, usually by a normal approximation, to spend
# all of $\alpha$. The union bound is more conservative, but it holds at every sample size and for every $p$.
#
# ## One primary analysis for each probability
#
# The union bound charges every input for every analysis, although an input's radius comes from the one at which it stops. That
# analysis is predictable from $p$: a Gaussian radius converges more slowly as $p$ approaches 1, so a larger $p$ stops later. A
# lower bound is the result of testing every candidate value of $p$, and it fails only if the *true* value is rejected. Each
# candidate may therefore spend $\alpha$ in its own way. We give it one **primary analysis**, which gets nearly all.
#
# ```{prf:proposition} Lower bound from primary tests
# :label: prop-primary
# In the same setting, also fix a level $\alpha^*$ and **thresholds** $0 = t_0 \le t_1 \le \dots \le t_J = 1$. Let $L^*_j$ be the
# Clopper–Pearson lower bound at level $\alpha^*$, from the first $n_j$ samples. On stopping at any analysis $T$, let
#
# $$\begin{aligned}
# M_j &= \max(L^*_j, t_{j-1}), \\
# B &= \min\big(\{t_T\} \cup \{M_j : j \le T,\ M_j < t_j\}\big).
# \end{aligned}$$
#
# Then $P(B > p) \le \alpha^*$.
# ```
#
# ```{prf:proof}
# If $p = 1$, then $B \le p$. Otherwise, let $i$ be the index with $t_{i-1} \le p < t_i$. It depends on $p$ and on the thresholds,
# and not on the samples. We show that $L^*_i \le p$ implies $B \le p$, wherever sampling stops.
#
# - If $T < i$, then $B \le t_T \le t_{i-1} \le p$.
# - If $T \ge i$, then $M_i \le p < t_i$, since $L^*_i$ and $t_{i-1}$ are both at most $p$. So $M_i$ is in the set, and
#   $B \le M_i \le p$.
#
# Hence $P(B > p) \le P(L^*_i > p)$. As $n_i$ is fixed, the Clopper–Pearson guarantee bounds that by $\alpha^*$.
# ```
#
# In words, $B$ is the smallest candidate that its primary test has not rejected. Suppose that we continue while $L^*_j \ge t_j$.
# Then $B \ge L^*_T$: the result is as good as a single test at level $\alpha^*$, however many analyses came before.
#
# Some inputs stop elsewhere, such as those near $p = \tfrac12$, which need more samples to avoid abstaining. For them, every
# analysis keeps a small level $\alpha_j$. paperlib reports $\max(B, \max_{j \le T} L_j)$. By the two propositions and the union
# bound, it exceeds $p$ with probability at most $\alpha^* + \sum_j \alpha_j$, which the schedule sets to $\alpha$.
#
# The [two-class bound](two_class_bound) applies this construction twice, at half the levels: to $p$, and to the probability that a
# sample is not the runner-up class. For the second it has only lower bounds on the counts. That is sound, since the result never
# decreases when a count increases.

# %% tags=["parameters"]
profile = "laptop"  # of the trained model in the last two sections; or quick
sigma = 0.5  # of the Gaussian noise on the synthetic classifiers
margin = 0.5  # distance to the half-space's boundary in the worked example
n = 100_000  # the most samples per noise, wherever the rule is simulated
alpha = 0.001  # failure probability, likewise
trials = (
    20_000  # independent runs in the coverage check, which fixes its own n and α
)
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import betaincinv, betaln
from scipy.stats import binom, norm

from paperbook import pages
from paperbook.simulation import simulate_votes
from paperbook.table_runs import TableRuns
from paperbook.tables import build_stopping_rows
from paperlib import Gaussian, Uniform
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.smoothing.stopping import MaxRadiusRule, TargetRadiusRule
from paperlib.training.config import get_profile
from paperlib.utils.stats import approximate_beta_quantile, approximate_lower_bound
from paperlib.utils.validation import check_int, check_positive

pages.begin(globals())
margin = check_positive("margin", margin)
trials = check_int("trials", trials, minimum=100)
gaussian = Gaussian(sigma)
uniform = Uniform(1.2 * sigma)
N0 = 100  # Selection samples per noise.

# %% [markdown]
# ## The failure probability, checked
#
# At $p = \tfrac12$ every certificate is false. The probability of issuing one can be computed exactly: propagate the distribution
# of the count from one analysis to the next, and remove the counts that certify. Take $\alpha = 0.001$ and at most 10,000 samples.


# %%
def compute_type_1_error(sample_sizes, alpha_levels):
    """Return the probability that some analysis certifies, if p = 1/2."""
    count_pmf = np.ones(1)  # Of the runs that have not certified yet.
    previous_size = 0
    for size, level in zip(sample_sizes, alpha_levels, strict=True):
        increment = size - previous_size
        increment_pmf = binom.pmf(np.arange(increment + 1), increment, 0.5)
        count_pmf = np.convolve(count_pmf, increment_pmf)
        count_pmf[int(binom.isf(level, size, 0.5)) + 1 :] = 0
        previous_size = size
    return 1 - count_pmf.sum()


schedule = MaxRadiusRule(n=10_000, n0=N0, alpha=0.001).schedule
fixed_error = compute_type_1_error([10_000], [0.001])
tie_levels = np.array(schedule.alpha_levels)
primary_index = np.searchsorted(schedule.thresholds, 0.5, side="right")
tie_levels[primary_index] = schedule.primary_level  # It implies the smaller level.
spending_error = compute_type_1_error(schedule.sample_sizes, tie_levels)
optional_error = compute_type_1_error(range(100, 10_001, 100), [0.001] * 100)
print(f"{fixed_error:.5f}  one analysis, at 10,000 samples")
print(f"{spending_error:.5f}  paperlib's schedule")
print(f"{optional_error:.5f}  a test at level α every 100 samples")

assert fixed_error <= 0.001
assert spending_error <= 0.001
assert optional_error > 10 * 0.001

# %% [markdown]
# That checks the schedule. To check the sampling loop too, run it on half-spaces at random distances up to $2\sigma$. The true
# radius is the distance, so we can count the certificates that exceed it. At $\alpha = 0.1$, failures are frequent enough to
# measure. Every rule must stay within $\alpha$. The control, optional stopping every 200 samples, must exceed it.

# %%
COVERAGE_ALPHA = 0.1
rng = np.random.default_rng(seed)
distances = rng.uniform(0, 2 * sigma, trials)


def simulate_failure_rate(rule, *noises):
    probabilities = {
        noise: np.c_[noise.cdf(distances), noise.cdf(-distances)]
        for noise in noises
    }
    certificate = simulate_votes(rule, probabilities, seed=seed).certificate()
    return np.mean((certificate.l1 > distances) | (certificate.label == 1))


def simulate_optional_stopping():
    sizes = np.arange(200, 4001, 200)
    p = gaussian.cdf(distances)[:, None]
    counts = rng.binomial(200, p, (trials, len(sizes))).cumsum(1)
    # The lower bound exceeds p exactly when the count's upper tail is below α.
    return np.mean((binom.sf(counts - 1, sizes, p) < COVERAGE_ALPHA).any(1))


budget = {"n": 4000, "n0": N0, "alpha": COVERAGE_ALPHA}
fixed_rule = MaxRadiusRule(**budget, early_stop=False)
single_rule = MaxRadiusRule(**budget)
hybrid_rule = MaxRadiusRule(**budget, component_count=2)
target_rule = TargetRadiusRule(sigma, "l1", **budget, component_count=2)
failure_rates = {
    "Gaussian, fixed budget": simulate_failure_rate(fixed_rule, gaussian),
    "Gaussian, early stopping": simulate_failure_rate(single_rule, gaussian),
    "hybrid, early stopping": simulate_failure_rate(hybrid_rule, gaussian, uniform),
    "hybrid, target radius": simulate_failure_rate(target_rule, gaussian, uniform),
}
control_rate = simulate_optional_stopping()
for name, failure_rate in failure_rates.items():
    print(f"{failure_rate:.3f}  {name}")
print(f"{control_rate:.3f}  optional stopping")

standard_error = np.sqrt(COVERAGE_ALPHA * (1 - COVERAGE_ALPHA) / trials)
max_rate = COVERAGE_ALPHA + 4 * standard_error
assert max(failure_rates.values()) <= max_rate < control_rate
pages.verdict(
    "checked numerically",
    "A group-sequential test with α-spending keeps a certificate's failure "
    "probability within α, wherever sampling stops.",
    source="book",
    ours=f"At α = {COVERAGE_ALPHA}, over {trials:,} simulated half-spaces, the "
    f"failure rate is {failure_rates['Gaussian, early stopping']:.3f}. Testing "
    f"at level α every 200 samples gives {control_rate:.3f}.",
    note="The check allows four standard errors. The page proves the claim.",
)

# %% [markdown]
# ## The stopping rule
#
# `MaxRadiusRule`, the default of `certify`, continues while more samples are expected to be worth their cost. Its constants are
# design choices, and none affects soundness. Write $\mathrm{CP}(k, n, \alpha)$ for the Clopper–Pearson lower bound. It is the
# $\alpha$-quantile of $\mathrm{Beta}(k, n - k + 1)$, or 0 if $k = 0$, and so it is defined for fractional $k$ too.
#
# **The sampling cost.** $c = 0.16$ is the utility, defined below, that 100,000 samples must add. A larger budget $n$ replaces that
# number, so that raising $n$ still increases the radius. The cost of one sample is $\kappa = c / \max(n, 10^5)$.
#
# **The schedule.** Starting from $n$, divide by $\sqrt2$ ten times and then by 2, for as long as the result is at least 250. Round
# down. The primary tests get $\alpha^* = 0.95\,\alpha$, and the $J$ analyses share the rest equally.
#
# A radius has a sampling error proportional to $1/\sqrt{n_j}$, so the size that balances error and cost is proportional to
# $\kappa^{-2/3}$. Let $m = 1.25\,\kappa^{-2/3}$, which is about 9,100. The thresholds are 0 for $n_j < m$, and then follow a power
# law that was fitted on validation images:
#
# $$t_j = 1 - 0.0088\,\ln(1/\alpha)\,(m / n_j)^{2.75} .$$
#
# The last is $t_J = 1$, and none is below 0.
#
# **The current radii.** At analysis $j$, let $k_j$ be the count of the selected class, and let $b(k_1, \dots, k_j)$ be the bound
# that paperlib reports. Let $R(p)$ be the pair of $\ell_1$ and $\ell_2$ radii that a lower bound $p$ certifies, which is 0 for
# $p \le \tfrac12$. The current radii are $r_j = R(b(k_1, \dots, k_j))$.
#
# **The forecast.** Under the Jeffreys prior, $\mathrm{Beta}(\tfrac12, \tfrac12)$, the posterior of $p$ is
# $\mathrm{Beta}(k_j + \tfrac12,\, n_j - k_j + \tfrac12)$. Represent it by five quadrature nodes: for
# $z_q = -2.2, -1.1, \dots, 2.2$, let $p_q$ be its $\Phi(z_q)$-quantile, with a weight $w_q \propto e^{-z_q^2/2}$. The weights sum
# to 1. If $p = p_q$, the expected count at a later analysis $i$, and the radii there, are
#
# $$\begin{aligned}
# \hat k_{iq} &= k_j + p_q\,(n_i - n_j), \\
# \hat r_{iq} &= R\big(b(k_1, \dots, k_j, \hat k_{j+1,q}, \dots, \hat k_{iq})\big).
# \end{aligned}$$
#
# The decision needs many beta quantiles, and takes them from Paulson's closed-form approximation. Only the certificate needs exact ones.
#
# **The utility.** A certificate's **utility** is its mean radius in units of the noise's $\sigma$, plus a bonus of 0.5 if it
# does not abstain. Without the bonus, the rule would soon abstain near $p = \tfrac12$, where radii are small, and lose accuracy.
#
# $$U(r) = \frac{r^{\ell_1} + r^{\ell_2}}{2\sigma} + 0.5 \cdot \mathbf 1\big[r^{\ell_1} > 0\big].$$
#
# **The decision.** The expected gain and the cost of continuing to analysis $i$ are
#
# $$\begin{aligned}
# G_i &= \sum_q w_q\, U\big(\max(\hat r_{iq}, r_j)\big) - U(r_j), \\
# C_i &= \kappa\,(n_i - n_j),
# \end{aligned}$$
#
# with the maximum taken in each norm. Continue to analysis $j + 1$ if $G_i > C_i$ for some $i > j$, and stop otherwise. The rule
# considers every later $i$ because the next analysis may gain nothing, as when only a much larger sample can exclude $p = \tfrac12$.
#
# **The hybrid.** Each component has the schedule for $\alpha/2$ and the cost $1.5\,c$, and stops separately. If both selected the
# same class, $r_j$ is the larger of their current radii in each norm. A component therefore stops once it is unlikely to improve on
# the other.
#
# The Gaussian component's levels are then multiplied by 1.7, and the uniform one's by 0.3. They still sum to $\alpha$, which is all
# that [the hybrid's guarantee](../smoothing/hybrid) needs. The Gaussian radius is steep in $p$ near 1, so it gains more than the
# uniform radius loses. The fixed budget divides $\alpha$ equally, so for a unanimous vote, or a small $n$, its radius is a little smaller.
#
# ### The implementation
#
# It takes only the radius formulas and the approximate beta quantile from paperlib.

# %%
SAMPLING_COST = 0.16
BONUS = 0.5
DIM = 16  # The input's dimension, on which the uniform ℓ2 radius depends.
Z_SCORES = np.linspace(-2.2, 2.2, 5)
WEIGHTS = norm.pdf(Z_SCORES) / norm.pdf(Z_SCORES).sum()


class Design:
    """The sample sizes, thresholds and cost per sample, given each noise's α."""

    def __init__(self, n, alpha, cost):
        exponents = np.r_[np.arange(0, 5, 0.5), np.arange(5, 30)]
        sizes = (n / 2**exponents).astype(int)
        self.sizes = sizes[sizes >= min(n, 250)][::-1]
        self.kappa = cost / max(n, 100_000)
        m = 1.25 * self.kappa ** (-2 / 3)
        thresholds = 1 + 0.0088 * np.log(alpha) * (m / self.sizes) ** 2.75
        thresholds = np.where(self.sizes < m, 0, thresholds.clip(0))
        self.thresholds = np.r_[thresholds[:-1], 1]


def compute_bound(count, size, level):
    return np.where(count > 0, betaincinv(count, size - count + 1, level), 0)


def compute_bounds(design, counts, alpha, bound_function):
    """Return b(k_1, …, k_j) for each j, from `counts` [..., analyses reached]."""
    sizes = design.sizes[: counts.shape[-1]]
    t = np.r_[0, design.thresholds[: len(sizes)]]
    secondary = bound_function(counts, sizes, 0.05 * alpha / len(design.sizes))
    M = np.maximum(bound_function(counts, sizes, 0.95 * alpha), t[:-1])
    B = np.minimum(t[1:], np.minimum.accumulate(np.where(t[1:] > M, M, 1), -1))
    return np.maximum(B, np.maximum.accumulate(secondary, -1))


def compute_radii(noise, p):
    return np.stack([noise.l1_radius(p), noise.l2_radius(p, DIM)], axis=-1)


def compute_current_radii(design, noise, counts, alpha, bound_function):
    bounds = compute_bounds(design, counts, alpha, bound_function)
    return compute_radii(noise, bounds[-1])


def compute_utility(noise, radii):
    return radii.mean(-1) / noise.sigma + BONUS * (radii[..., 0] > 0)


def compute_net_gains(design, noise, counts, alpha, radii):
    """Return G − C for each later analysis, given the counts and radii so far."""
    j = len(counts) - 1
    size = design.sizes[j]
    extra_samples = design.sizes[j + 1 :] - size
    p = approximate_beta_quantile(counts[j] + 0.5, size - counts[j] + 0.5, Z_SCORES)
    paths = np.array([np.r_[counts, counts[j] + p_q * extra_samples] for p_q in p])
    bounds = compute_bounds(design, paths, alpha, approximate_lower_bound)
    best_radii = np.maximum(compute_radii(noise, bounds[:, j + 1 :]), radii)
    gains = compute_utility(noise, best_radii) - compute_utility(noise, radii)
    return WEIGHTS @ gains - design.kappa * extra_samples


def run_stopping_rule(design, noises, alphas, labels, counts):
    """Return each component's sample count and radii, for one input.

    Component i selected `labels[i]`, whose count at analysis j is `counts[i, j]`.
    """
    sample_counts = np.zeros(len(noises), int)
    radii = np.zeros((len(noises), 2))
    exact_radii = np.zeros((len(noises), 2))
    is_running = np.ones(len(noises), bool)
    for j, size in enumerate(design.sizes):
        states = {
            i: (design, noises[i], counts[i, : j + 1], alphas[i])
            for i in np.flatnonzero(is_running)
        }
        for i, state in states.items():
            sample_counts[i] = size
            radii[i] = compute_current_radii(*state, approximate_lower_bound)
            exact_radii[i] = compute_current_radii(*state, compute_bound)
        for i, state in states.items():
            joint_radii = radii[labels == labels[i]].max(0)
            is_running[i] = (compute_net_gains(*state, joint_radii) > 0).any()
    return sample_counts, exact_radii


# %% [markdown]
# ### A worked example
#
# Take Gaussian noise and a half-space at distance `margin`, and let every count equal its expectation. The radius approaches the
# margin, so the gain from more samples shrinks. The bound jumps at the primary analysis. The table ends where the rule stops.

# %% tags=["hide-input"]
design = Design(n, alpha, SAMPLING_COST)
expected_counts = np.round(design.sizes * gaussian.cdf(margin))
bounds = compute_bounds(design, expected_counts, alpha, compute_bound)
table = {}
for j, size in enumerate(design.sizes):
    radii = compute_radii(gaussian, bounds[j])
    counts = expected_counts[: j + 1]
    net_gains = compute_net_gains(design, gaussian, counts, alpha, radii)
    table[f"{size:,} samples"] = {
        "threshold": f"{design.thresholds[j]:.4f}",
        "lower bound": f"{bounds[j]:.4f}",
        "radius": f"{radii[1]:.3f}",
        "largest G − C": f"{net_gains.max():+.4f}" if len(net_gains) else "",
    }
    if not (net_gains > 0).any():
        break
print(f"{gaussian}; true radius {margin}; n = {n:,}, α = {alpha:g}.")
pd.DataFrame(table).T

# %% [markdown]
# ### The same counts give the same decisions
#
# Run `MaxRadiusRule` on simulated inputs that range from a tie to a unanimous vote, and give its counts to the implementation
# above. In the hybrid, each component has its own boundary, so either can have the larger radius, and they can select different
# classes. Every component must stop at the same analysis in both implementations, with the same radii.

# %%
INPUT_COUNT = 100
gaussian_distances = sigma * np.linspace(0, 2, INPUT_COUNT) ** 2
offsets = np.random.default_rng(seed).normal(0, sigma / 4, INPUT_COUNT)
top_probabilities = {
    gaussian: gaussian.cdf(gaussian_distances),
    uniform: uniform.cdf(gaussian_distances + offsets),
}
stopping_sizes = set()
for noises, alphas, cost in [
    ([gaussian], [alpha], SAMPLING_COST),
    ([gaussian, uniform], [0.85 * alpha, 0.15 * alpha], 1.5 * SAMPLING_COST),
]:
    rule = MaxRadiusRule(n, N0, alpha, component_count=len(noises))
    design = Design(n, alpha / len(noises), cost)
    assert np.array_equal(design.sizes, rule.schedule.sample_sizes)
    assert np.allclose(design.thresholds, rule.schedule.thresholds, 0, 1e-9)

    probabilities = {
        noise: np.c_[top_probabilities[noise], 1 - top_probabilities[noise]]
        for noise in noises
    }
    components = simulate_votes(rule, probabilities, DIM, seed).components
    labels = np.stack([votes.get_selected_classes() for votes in components], 1)
    counts = np.stack([votes.top_class_counts for votes in components], 1)
    results = [
        run_stopping_rule(design, noises, alphas, labels[row], counts[row])
        for row in range(INPUT_COUNT)
    ]
    sample_counts, radii = map(np.array, zip(*results, strict=True))
    for index, votes in enumerate(components):
        bounds = votes.compute_lower_bounds(rule.schedule)
        expected_radii = votes.compute_radii(bounds, DIM)[:2].T
        assert np.array_equal(sample_counts[:, index], votes.counts.sum(1))
        assert np.allclose(radii[:, index], expected_radii, atol=1e-6 * sigma)
    stopping_sizes.update(sample_counts.ravel())

pages.verdict(
    "checked numerically",
    "paperlib's default stopping rule computes the schedule, forecast, utility "
    "and sampling cost that the book states.",
    source="book",
    ours="On the same vote counts, a separate implementation stops at the same "
    f"analysis with the same radii, for {INPUT_COUNT} inputs under Gaussian noise "
    f"and under the hybrid. They stop at {len(stopping_sizes)} of the schedule's "
    f"{len(design.sizes)} analyses.",
)

# %% [markdown]
# ## Finer schedules and confidence sequences
#
# More analyses let an input stop nearer its best sample size, but under the union bound each gets less of $\alpha$. A **confidence
# sequence** holds at all sample sizes simultaneously. The one below rejects $p$ once the likelihood of the samples, averaged over the
# Jeffreys prior, is $1/\alpha$ times their likelihood at $p$. That ratio is a nonnegative martingale of mean 1, so by Ville's
# inequality it ever reaches $1/\alpha$ with probability at most $\alpha$.
#
# The table gives each method the same samples: the expected counts, up to the primary analysis of $p$. It shows the Gaussian radius
# that each loses against a single test at that size. The union bounds spend $\alpha$ in proportion to $n_j^{5/4}$.


# %%
def compute_sequence_bound(count, size, level):
    log_mixture = betaln(count + 0.5, size - count + 0.5) - betaln(0.5, 0.5)

    def compute_excess(p):
        log_likelihood = count * np.log(p) + (size - count) * np.log1p(-p)
        return log_mixture - log_likelihood + np.log(level)

    return brentq(compute_excess, 1e-9, count / size)


def compute_spent_level(size, ratio):
    sizes = 100_000 / ratio ** np.arange(np.log(100_000 / 250) / np.log(ratio))
    return 0.001 * size**1.25 / np.sum(sizes**1.25)


design = Design(100_000, 0.001, SAMPLING_COST)
losses = {}
for p in (0.8, 0.995, 0.99995):
    sizes = design.sizes[: np.searchsorted(design.thresholds, p, side="right") + 1]
    size = sizes[-1]
    count = p * size
    bounds = {
        "primary tests": compute_bounds(design, p * sizes, 0.001, compute_bound)[
            -1
        ],
        "union bound, ratio 2": compute_bound(
            count, size, compute_spent_level(size, 2)
        ),
        "union bound, ratio √2": compute_bound(
            count, size, compute_spent_level(size, 2**0.5)
        ),
        "confidence sequence": compute_sequence_bound(count, size, 0.001),
    }
    single_test_radius = gaussian.l2_radius(compute_bound(count, size, 0.001))
    losses[f"p = {p}, {size:,} samples"] = {
        name: 1 - gaussian.l2_radius(bound) / single_test_radius
        for name, bound in bounds.items()
    }
losses = pd.DataFrame(losses)
assert (losses.idxmin() == "primary tests").all()
losses.map("{:.2%}".format)

# %% [markdown]
# Early stopping aims to lose at most 2% of the radius in all, so these differences decide how many samples it can save. A finer
# schedule pays only with primary tests, whose level does not depend on the number of analyses.

# %% [markdown]
# ## The trade-off between samples and radius
#
# The sampling cost $c$ sets the trade-off. To trace it without running a network, take the model trained with the
# [similarity regularizer](../smoothing/similarity) at $\beta = 3$. Treat each validation image's vote frequencies as its true
# class probabilities, and simulate the hybrid at each $c$. The default was chosen from such a curve and from published
# certification logs, and not from this model's test images.

# %%
runs = TableRuns(build_stopping_rows(get_profile(profile)))
validation, fixed_budget, early_stopping = runs.compute_results()
print(validation.caption)
frequencies = {
    votes.noise: votes.counts / votes.counts.sum(1, keepdims=True)
    for votes in validation.evidence.components
}


def summarize_certificate(certificate, true_labels):
    metrics = CertificationMetrics.from_certificate(certificate, true_labels)
    summary = {
        "passes": certificate.evaluations.mean(),
        "l1": metrics.acr("l1").value,
        "l2": metrics.acr("l2").value,
        "accuracy": metrics.accuracy.value,
    }
    return pd.Series(summary)


def simulate_hybrid(**options):
    rule = MaxRadiusRule(n, N0, alpha, component_count=2, **options)
    evidence = simulate_votes(rule, frequencies, validation.evidence.dim, seed)
    return summarize_certificate(evidence.certificate(), validation.true_labels)


baseline = simulate_hybrid(early_stop=False)
sampling_costs = SAMPLING_COST * 2.0 ** np.arange(-4, 5)
curve = pd.DataFrame(
    [simulate_hybrid(sample_cost=cost) / baseline for cost in sampling_costs],
    index=sampling_costs,
)
assert curve["passes"].max() <= 1
acr_fraction = curve.loc[SAMPLING_COST, ["l1", "l2"]].min()
assert acr_fraction > 0.93, (
    f"the default sampling cost must keep over 93% of the ACR, got "
    f"{acr_fraction:.1%} at n = {n} and alpha = {alpha}. Use their defaults"
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "The percentage of the fixed budget's ACR that early stopping keeps, against the factor by which it reduces the forward passes. The curve falls slowly. A dotted line marks the default sampling cost."}}
figure, axes = plt.subplots()
reduction = 1 / curve["passes"]
axes.plot(reduction, 100 * curve["l1"], "o-", markersize=3, label=r"$\ell_1$ ACR")
axes.plot(reduction, 100 * curve["l2"], "s--", markersize=3, label=r"$\ell_2$ ACR")
axes.axvline(
    reduction[SAMPLING_COST], color="gray", linestyle=":", label="default cost"
)
axes.set(xlabel="times fewer forward passes", ylabel="% of the fixed budget's ACR")
axes.set_title(
    f"Simulated from {len(validation.true_labels)} "
    f"{validation.run.config['split']} images; profile {profile}, n = {n:,}"
)
axes.legend()
plt.show()

# %% [markdown]
# ## Measured on test images
#
# These two runs evaluate that network, with and without early stopping, on the same noise samples. They use the profile's $n$ and
# $\alpha$. The fixed budget is expensive, so it covers at most 200 images, and the table compares the two runs on those.

# %%
print(fixed_budget.caption)
true_labels = fixed_budget.true_labels
common_rows = slice(len(true_labels))
assert np.array_equal(fixed_budget.index, early_stopping.index[common_rows])
fixed_summary = summarize_certificate(fixed_budget.certificate, true_labels)
early_summary = summarize_certificate(
    early_stopping.evidence.certificate(common_rows), true_labels
)
ratios = early_summary / fixed_summary
common_reduction = 1 / ratios["passes"]
mean_passes = early_stopping.certificate.evaluations.mean()
overall_reduction = fixed_summary["passes"] / mean_passes
comparison = (
    f"On {len(true_labels)} images, {common_reduction:.2f}× fewer passes keep "
    f"{ratios['l1']:.1%} of the ℓ1 ACR and {ratios['l2']:.1%} of the ℓ2 ACR. "
    f"On all {len(early_stopping.true_labels)}, there are "
    f"{overall_reduction:.2f}× fewer passes."
)

if profile == "laptop":  # The claim is about this profile's shipped model.
    assert overall_reduction >= 6
    assert common_reduction >= 6
    assert ratios[["l1", "l2"]].min() >= 0.98
    assert fixed_summary["accuracy"] - early_summary["accuracy"] <= 0.005
    pages.verdict(
        "checked numerically",
        "On a CIFAR-10 hybrid with n = 100,000, early stopping needs under a sixth "
        "of the forward passes, and keeps 98% of the average certified radius.",
        source="book",
        ours=comparison,
        note="One small network and one noise seed. The thresholds are the book's.",
    )
else:
    print(comparison)

table = {
    "fixed budget": fixed_summary,
    "early stopping": early_summary,
}
formatted_table = {
    name: {
        "passes per image": f"{summary['passes']:,.0f}",
        "ℓ1 ACR": f"{summary['l1']:.3f}",
        "ℓ2 ACR": f"{summary['l2']:.3f}",
        "accuracy": f"{summary['accuracy']:.1%}",
    }
    for name, summary in table.items()
}
pd.DataFrame(formatted_table).T

# %% [markdown]
# ## Related work
#
# Sequential testing for randomized smoothing is not new. Three papers are close to this page, and we have not benchmarked against them.
#
# - {cite:t}`horvath2022` certify a radius that is chosen in advance. They sample in stages, divide $\alpha$ among the stages, and
#   stop once the radius is certified or out of reach. paperlib's `certify_at` solves the same problem, with `TargetRadiusRule`:
#   its sample sizes halve down to 40, and its levels are equal.
# - {cite:t}`chen2022` choose a sample size for each input, so as to limit the radius that is lost. `MaxRadiusRule` has a similar
#   aim, and revises its choice at every analysis.
# - {cite:t}`voracek2024` uses confidence sequences, which need no budget $n$.
#   One of them is a union bound over geometrically spaced sample sizes, as in the first proposition.
#
# ## What to try
#
# - Set `n = 10_000`. The cost per sample stays the same, so why does the simulated saving shrink?
# - Set `margin = 0.01`, and then `margin = 2`. Where does the worked example stop, and which term of $U$ keeps it sampling?
# - If only one radius matters, call `hybrid.certify_at(images, 0.5)`. Simulate `TargetRadiusRule` on `frequencies`, and count its passes.
#
# ```{admonition} Exercise
# The selected class has 90% of 100,000 votes, and $\alpha = 0.001$. Which reduces its Gaussian radius more: a tenth of $\alpha$,
# as ten analyses with equal levels would leave it, or a tenth of the samples?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# The bound lies about $z\sqrt{p(1 - p)/n}$ below the observed frequency, where $z = \Phi^{-1}(1 - \alpha)$. A tenth of $\alpha$
# raises $z$ only from 3.09 to 3.72, and loses about 0.3% of the radius. A tenth of the samples widens the gap $\sqrt{10}$ times,
# and loses about 3%. So interim analyses cost little, and so does stopping at one. Near $p = 1$, both cost more.
# ```

# %% tags=["hide-cell"]
sizes = np.array([100_000, 100_000, 10_000])
radii = gaussian.l2_radius(
    compute_bound(0.9 * sizes, sizes, [0.001, 0.0001, 0.001])
)
assert np.allclose(1 - radii[1:] / radii[0], [0.003, 0.03], rtol=0.15)
