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
# # The learned threshold, on real features
#
# In §6, {cite:t}`balcan2021` describe two ways to choose $\tau$ from data: fix a budget for the abstention rate, or minimise the loss
# $g = \mathcal E_{\rm adv} + c\,\mathcal D_{\rm nat}$. They analyse [an online learner](../abstention/theorem_6_2) for the second, and
# their main text has no experiment on either. This page gives each a finite-sample guarantee, and tries both. Thresholds are chosen on
# validation images that neither the encoder nor the classifier was fitted to, and scored on the test images. The propositions and
# experiments are the book's own, and the adversary perturbs features along random subspaces.

# %% tags=["parameters"]
profile = "gpu"  # the shipped encoders, on any device; or quick, or paper
encoders = "supervised,self-supervised"
cost = 0.5
batch_size = 8
sigma = 0.0
n3 = 1
seed = 0
data = None  # a local copy of CIFAR-10
device = None

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.display import display
from scipy.stats import beta, betabinom

from paperbook import pages
from paperlib.abstention.online import learn
from paperlib.abstention.tradeoff import Tradeoff
from paperlib.jobs.attack import AttackJob, measure_validation_and_test
from paperlib.jobs.encoder_recipes import ENCODERS
from paperlib.utils.stats import estimate_proportion

pages.begin(globals())
encoders = pages.parse_names("encoders", encoders, ENCODERS)
job = AttackJob(profile, seed=seed, data=data, device=device)

splits = {}
for name in encoders:
    validation, test = measure_validation_and_test(job, name, sigma, n3)
    assert validation.kept_count, (
        f"sigma = {sigma:g} deletes every {name} training point. Lower sigma"
    )
    splits[name] = (validation.tradeoff, test.tradeoff)
    print(validation.caption, test.caption, sep="\n")

# %% [markdown]
# ## From an abstention budget
#
# Suppose that we may abstain on at most a fraction $d^*$ of natural inputs. Robust error is non-decreasing in $\tau$, so we want the
# least threshold within that budget. The paper suggests a quantile of the nearest-neighbour distances. With a small correction to its
# rank, that quantile has an exact guarantee. The argument is that of **split conformal prediction** {cite:p}`papadopoulos2002`, with the
# distance as the nonconformity score. `Tradeoff.tau_for_abstention` and `paperlib abstain --budget` implement it.
#
# ```{prf:proposition} The abstention budget
# :label: prop-budget
# Fix the training set and $\sigma$. Let $n$ validation points and one new point be exchangeable, with nearest distances
# $d_1, \dots, d_n$ and $d_{n+1}$. Suppose that
#
# $$k = \lfloor d^*(n + 1) \rfloor$$
#
# is at least 1, with $d^* < 1$. Put $\hat\tau$ just above the $k$-th largest of $d_1, \dots, d_n$.
#
# 1. Algorithm 1 abstains on the new point with probability at most
#
#    $$\frac{k}{n + 1} \le d^*.$$
#
#    If ties have probability 0, the probability equals $k/(n + 1)$, and any lower order statistic exceeds the budget.
# 2. If the distances are independent draws from one continuous distribution, then over validation sets
#
#    $$\mathcal D_{\rm nat}(\hat\tau) \sim \mathrm{Beta}(k,\, n + 1 - k).$$
# ```
#
# ```{prf:proof}
# The idea: the new distance is equally likely to have any rank among the $n + 1$.
#
# 1. The classifier abstains when $d_{n+1}$ is strictly above the $k$-th largest validation distance, that is, when fewer than $k$ of
#    the other $n$ distances are at least $d_{n+1}$. Call any index with this property *extreme*. At most $k$ of the $n + 1$ indices are
#    extreme, since the smallest of $k + 1$ would have $k$ others at least as large. Without ties, exactly $k$ are. By exchangeability,
#    every index is extreme with the same probability, which is therefore at most $k/(n + 1)$. The next order statistic gives
#    $(k + 1)/(n + 1)$, which exceeds $d^*$ by the definition of $k$.
# 2. Let $S(\tau) = P(d > \tau)$. By the probability integral transform, the $S(d_i)$ are independent and uniform on $[0, 1]$. As $S$ is
#    non-increasing, $\mathcal D_{\rm nat}(\hat\tau)$ is the $k$-th smallest of them, which has that beta distribution.
# ```
#
# Part 1 is an average over validation sets. By part 2, the rate for *your* validation set has a standard deviation of about
# $\sqrt{d^*(1 - d^*)/n}$, and for large $n$ it exceeds the budget about half of the time. The guarantee also needs $\sigma$ to be fixed
# before the validation points are seen, and it says nothing about perturbed inputs.
#
# Part 1 can be checked exactly. Take 25 distances, and let each in turn be the new point. With $d^* = 0.1$, exactly $k = 2$ must be
# rejected, and at most 2 if there are ties. The uncorrected rule, which takes the least threshold within the budget *on the validation
# points*, must exceed the budget. Part 2 is checked by simulation.


# %%
def choose_tau(distances, budget):
    points = Tradeoff.from_arrays(distances, np.full(len(distances), np.inf))
    return points.tau_for_abstention(budget)


def choose_uncorrected_tau(distances, budget):
    rejected_count = int(budget * len(distances))
    return np.nextafter(np.sort(distances)[-rejected_count - 1], np.inf)


def count_rejections(distances, rule, budget):
    """Count the points rejected by a threshold chosen on all the others."""
    return sum(
        distance >= rule(np.delete(distances, index), budget)
        for index, distance in enumerate(distances)
    )


rng = np.random.default_rng(seed)
distances = rng.random(25)
rejected_count = count_rejections(distances, choose_tau, 0.1)
uncorrected_count = count_rejections(distances, choose_uncorrected_tau, 0.1)
print(f"rejected: {rejected_count} of 25; uncorrected rule, {uncorrected_count}")
assert rejected_count == 2
assert uncorrected_count / 25 > 0.1
for budget in (0.04, 0.1, 0.2, 0.5, 0.99):
    k = int(budget * 25)
    assert count_rejections(distances, choose_tau, budget) == k
    assert count_rejections(np.ceil(4 * distances), choose_tau, budget) <= k

# For uniform distances, the true abstention rate at τ is 1 − τ.
true_rates = np.array([1 - choose_tau(rng.random(24), 0.1) for _ in range(1000)])
counts, _ = np.histogram(true_rates, beta.ppf(np.linspace(0, 1, 6), 2, 23))
print(f"validation sets that exceed the budget: {np.mean(true_rates > 0.1):.1%}")
assert pages.is_count_consistent(counts, len(true_rates), 1 / 5)
pages.verdict(
    "checked numerically",
    "A threshold just above the ⌊d*(n + 1)⌋-th largest of n validation distances "
    "abstains on a new point with probability at most the budget d*.",
    source="book",
    ours=f"With n = 24 and d* = 10%, the exact probability is "
    f"{rejected_count / 25:.0%}. The uncorrected quantile gives "
    f"{uncorrected_count / 25:.0%}.",
    note="The probability averages over validation sets, which must be "
    "exchangeable with the new point.",
)

# %% [markdown]
# ### Is the choice stable?
#
# The paper's objection to a budget is that $\mathcal D_{\rm nat}$ is not Lipschitz in $\tau$, so a small change in the threshold can
# raise it far above $d^*$. Its slope is minus the density of the distances, and that is large when distances concentrate, as they do in
# high dimension. The proposition is unaffected, since it uses only ranks. The risk arises when $\hat\tau$ is rounded down, or reused on
# features of a slightly different scale.
#
# Below, the budget is 5%. By part 2 the number of rejected test images is beta-binomial, which gives a 95% prediction interval. We then
# lower the threshold by a tenth, and call the choice unstable if that more than doubles the budget.

# %%
BUDGET = 0.05
lowered_rates = {}
for name, (validation, test) in splits.items():
    tau = validation.tau_for_abstention(BUDGET)
    k = int(BUDGET * (len(validation) + 1))
    prediction = betabinom(len(test), k, len(validation) + 1 - k)
    low, high = prediction.ppf([0.025, 0.975]) / len(test)
    lowered_rates[name] = estimate_proportion(test.distance >= 0.9 * tau)
    print(f"{name}, τ = {tau:.3f}: test abstention {test.abstention(tau):.1%}")
    print(f"  prediction interval {low:.1%} to {high:.1%}")

least_rate = min(lowered_rates.values(), key=lambda rate: rate.low)
status = pages.status_of(least_rate, above=2 * BUDGET)
cause = "The nearest distances of our features are widely spread."
pages.verdict(
    status,
    "If τ is chosen to meet an abstention budget, a small change in τ can raise "
    "the abstention rate far above the budget.",
    source="abstention",
    location="§6",
    published="Stated as a possibility, with no number given",
    ours="With a budget of 5%, lowering τ by a tenth gives a rate of "
    + "; ".join(f"{rate:.1%} ({name})" for name, rate in lowered_rates.items()),
    cause="" if status == "reproduced" else cause,
    note="The book's criterion is that this more than doubles the budget, for "
    "every encoder.",
)

# %% [markdown]
# ## From a rejection cost
#
# With all the validation points available at once, the simplest way to minimise $g$ is **empirical risk minimisation**: take the $\tau$
# with the least loss on them. `paperlib abstain` does this by default.
#
# ```{prf:proposition} The best threshold on a sample
# :label: prop-empirical
# Let $\hat\tau$ minimise the loss on $n$ independent points, each with its own subspace. With probability at least $1 - \delta$,
#
# $$\begin{aligned}&g(\hat\tau) - \inf_\tau g(\tau) \\ &\qquad\le 2\,(1 + c)\sqrt{\frac{\ln(4/\delta)}{2n}} .\end{aligned}$$
# ```
#
# ```{prf:proof}
# The idea: both rates are distribution functions, and empirical distribution functions converge uniformly.
#
# We have $\mathcal E_{\rm adv}(\tau) = P(\tau_c < \tau)$ and $1 - \mathcal D_{\rm nat}(\tau) = P(d < \tau)$. Put
# $\epsilon = \sqrt{\ln(4/\delta)/(2n)}$. By the Dvoretzky–Kiefer–Wolfowitz inequality {cite:p}`massart1990`, each is within $\epsilon$ of
# its empirical version at every $\tau$, except with probability $2e^{-2n\epsilon^2} = \delta/2$. By a union bound, the empirical loss
# $\hat g$ is then within $(1 + c)\,\epsilon$ of $g$ everywhere. So for any $\tau$,
#
# $$\begin{aligned}g(\hat\tau) &\le \hat g(\hat\tau) + (1 + c)\,\epsilon \\ &\le \hat g(\tau) + (1 + c)\,\epsilon \\
# &\le g(\tau) + 2\,(1 + c)\,\epsilon,\end{aligned}$$
#
# where the middle step holds because $\hat\tau$ minimises $\hat g$.
# ```
#
# We compare it with the online learner, and with the best threshold in hindsight on the test images. The learner's
# online-to-batch form ([Corollary 6.3](../abstention/corollary_6_3)) takes a random round's $\tau$, so its row is the mean test loss
# over all rounds. The control is the uniform baseline, which never updates.
#
# We take one short cut. The learner's range ends at the median critical threshold of the validation points, or at twice their largest
# distance if that is more, whereas the regret bound assumes a range fixed in advance.

# %%
runs = {}
summaries = []
for name, (validation, test) in splits.items():
    finite_taus = validation.critical[np.isfinite(validation.critical)]
    tau_max = max(np.median(finite_taus), 2 * validation.distance.max())
    history = learn(validation, batch_size, tau_max, cost, seed=seed)
    baseline = learn(validation, batch_size, tau_max, cost, eta=0, seed=seed)
    choices = {
        "best in hindsight, on test": [test.best_tau(cost)],
        "best on validation": [validation.best_tau(cost)],
        "online, last quarter": history.taus[-len(history.taus) // 4 :],
        "online to batch": history.taus,
        "uniform baseline": baseline.taus,
    }
    losses = {key: test.loss(taus, cost).mean() for key, taus in choices.items()}
    cells = {
        key: [f"{np.median(taus):.2f}", f"{losses[key]:.3f}"]
        for key, taus in choices.items()
    }
    display(pd.DataFrame(cells, ["median τ", "test loss"]).T.rename_axis(name))
    runs[name] = (history, choices)

    least_loss, empirical_loss, _, online_loss, baseline_loss = losses.values()
    # The proposition at δ = 0.001, and a second term for estimating g on a sample.
    epsilons = np.sqrt(np.log(4000) / (2 * np.array([len(validation), len(test)])))
    assert empirical_loss - least_loss <= 2 * (1 + cost) * epsilons.sum()
    # Always abstaining has the loss `cost`.
    assert empirical_loss < cost or least_loss > 0.9 * cost
    assert history.regret < baseline.regret
    if profile in ("laptop", "gpu"):
        assert online_loss < baseline_loss
        assert empirical_loss - least_loss < 0.02  # Far below the bound.
    summaries.append(
        f"{name}: regret {history.regret:.1f} against {baseline.regret:.1f}, and "
        f"test loss {online_loss:.3f} against {baseline_loss:.3f} (the best "
        f"threshold has {least_loss:.3f})"
    )

pages.verdict(
    "checked numerically",
    "On real features, learning the abstention threshold online by exponential "
    "weights has less regret than uniformly random thresholds.",
    source="book",
    ours=f"With rejection cost {cost:g}, {'; '.join(summaries)}",
    note="The learner's range is set from the same validation points.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Top: the test loss against the threshold, with the best threshold in hindsight and the best on validation marked close together at its minimum. Bottom: the learner's draws, round by round, concentrating near that minimum."}}
layout = {"sharex": "col", "sharey": "row", "squeeze": False, "figsize": (7.5, 5)}
marker_style = {"color": "black", "fillstyle": "none", "markersize": 8}
figure, panels = plt.subplots(2, len(runs), **layout)
for (top, bottom), name in zip(panels.T, runs, strict=True):
    _, test = splits[name]
    history, choices = runs[name]
    taus = np.linspace(0, history.learner.tau_max, 500)
    top.plot(taus, test.loss(taus, cost))
    for key, marker in zip(choices, "o+", strict=False):
        loss = test.loss(choices[key], cost)
        top.plot(choices[key], loss, marker, label=key, **marker_style)
    title = f"{name}, profile {job.get_encoder_profile(name)}"
    top.set_title(title)
    bottom.plot(history.taus, np.arange(len(history.taus)) + 1, ".", markersize=3)
    bottom.set_xlabel("τ")
panels[0, 0].set(ylabel=f"test loss, c = {cost:g}", ylim=(0, None))
panels[1, 0].set_ylabel("round")
entries = panels[0, 0].get_legend_handles_labels()
figure.legend(*entries, loc="outside upper center", ncols=2)
plt.show()

# %% [markdown]
# The online-to-batch loss includes the early rounds, in which the learner had seen little. Online learning suits points that arrive
# one batch at a time, from a distribution that may change. With a fixed validation set, use empirical risk minimisation.
#
# ## What to try
#
# - Set `cost = 0.05`. When is it best to abstain on everything?
# - Set `batch_size = 1`. There are more rounds, each with a noisier loss. Does the online-to-batch loss fall?
