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
# # Theorem 6.1: the best threshold on two segments
#
# To choose $\tau$ we need a single objective. As in classification with a reject option {cite:p}`chow1970`, let an error cost 1 and an
# abstention cost $c$, the **rejection cost**. The expected loss is
#
# $$g(\tau) = \mathcal E_{\rm adv}(\tau) + c\,\mathcal D_{\rm nat}(\tau).$$
#
# This page minimises $g$ on the two segments of [Figure 4](figure_4). Even there, the best $\tau$ depends on their length $D$, their gap $r$
# and the number $m$ of training points. That is the argument of {cite:t}`balcan2021` for [learning it from data](theorem_6_2).
#
# The paper's proof is in an appendix that our copy lacks, so the proof and the explicit bounds here are the book's own. We take $m$ points
# in *each* class, and let the adversary move along a whole line. The last section compares the result with the paper's wording.
#
# ```{prf:theorem} 6.1, the best threshold, with explicit bounds
# :nonumber:
# :label: thm-6-1
# Let $D \le r$ and $\beta = 2\pi c r/D$, and average $g$ over training sets. Put
#
# $$\rho_- = \frac{r}{r + 2D}, \quad \rho_+ = \frac{r}{\sqrt{r^2 - D^2/4}},$$
#
# which both tend to 1 when $D = o(r)$.
#
# 1. On $[0, D/2]$, $g$ has exactly one minimiser $\tau^*$.
# 2. If $m > 2/\beta$, then $\tau^* > 0$. If $m \le 2\rho_-/\beta$, then $\tau^* = 0$.
# 3. When $\tau^* > 0$,
#
#    $$\begin{aligned}\frac{\tau^*}{D} &\le \frac1m \ln\frac{\beta m}{2\rho_-}, \\
#    \frac{\tau^*}{D} &\ge \frac12\left[1 - \Big(\frac{2\rho_+}{\beta m}\Big)^{1/m}\right].\end{aligned}$$
#
#    So $\tau^* = \Theta\big(D \log(\beta m)/m\big)$ if $D = o(r)$, $m = \omega(\log\beta)$ and $\beta m$ stays above a constant greater than 2.
# 4. If $m \ge 10\,(1 + \max(0, \ln \beta m))$, every threshold above $D/2$ has a greater loss than $\tau^*$.
# ```
#
# ```{prf:proof}
# The idea: both rates have closed forms, and their sum is convex. Its derivative is a near constant minus a decaying exponential.
#
# **The rates.** Let $s = \tau/D \le \frac12$. The test point lies $Du$ from its segment's inner end, with $u$ uniform on $[0, 1]$.
# The nearest training point of the other class lies $Dv$ from the other inner end, where $v$ is the least of $m$ uniform draws. They are
# $L = r + Du + Dv$ apart, and by [Figure 4](figure_4),
#
# $$\mathcal E_{\rm adv}(\tau) = \frac2\pi\, E \arcsin\frac{\tau}{L}.$$
#
# The classifier abstains when all $m$ points miss the window $(u - s, u + s)$. The part of the window on the segment has length $2s$,
# or $u + s$ when $u < s$, and likewise at the other end. Integrating over $u$ gives
#
# $$\begin{aligned}\mathcal D_{\rm nat}(\tau) &= (1 - 2s)^{m+1} + 2\int_0^s (1 - u - s)^m\,du \\
#   &= \frac{(m - 1)(1 - 2s)^{m+1} + 2(1 - s)^{m+1}}{m + 1}.\end{aligned}$$
#
# **Part 1.** Differentiating both rates gives
#
# $$\begin{aligned}\frac{D}{2c}\,g'(\tau) &= \frac{2\rho(\tau)}{\beta} - h(s), \\
# \rho(\tau) &= E\,\frac{r}{\sqrt{L^2 - \tau^2}}, \\
# h(s) &= (m - 1)(1 - 2s)^m + (1 - s)^m.\end{aligned}$$
#
# As $\rho$ is increasing and $h$ is decreasing, $g$ is strictly convex, so its minimiser is unique.
#
# **Part 2.** By convexity, $\tau^* > 0$ exactly when $g'(0) < 0$. Since $h(0) = m$, that means $m > 2\rho(0)/\beta$. Now
# $\rho(0) = E[r/L]$ and $r \le L \le r + 2D$, so $\rho_- \le \rho(0) \le 1$. The two inequalities give the two claims.
#
# **Part 3.** We bound both terms of $g'$. From $r \le L \le r + 2D$ and $0 \le \tau \le D/2$, and from $1 - 2s \le 1 - s \le e^{-s}$,
#
# $$\begin{gathered}\rho_- \le \rho(\tau) \le \rho_+, \\ m(1 - 2s)^m \le h(s) \le m e^{-ms}.\end{gathered}$$
#
# Write $s^* = \tau^*/D$. A positive minimiser has $g'(\tau^*) \le 0$, or a smaller threshold would be better. So
#
# $$\frac{2\rho_-}{\beta} \le \frac{2\rho(\tau^*)}{\beta} \le h(s^*) \le m e^{-ms^*},$$
#
# and taking logarithms gives the upper bound. The lower bound is below $\frac12$, so it holds if $\tau^* = D/2$. Otherwise
# $g'(\tau^*) \ge 0$, or a larger threshold would be better. So
#
# $$\frac{2\rho_+}{\beta} \ge \frac{2\rho(\tau^*)}{\beta} \ge h(s^*) \ge m(1 - 2s^*)^m,$$
#
# and taking $m$-th roots gives the lower bound. For the order of $\tau^*$, put $y = \ln(\beta m/2)/m$. As $\rho_\pm \to 1$, the
# upper bound is about $y$. The lower one is about $(1 - e^{-y})/2$, which is about $y/2$ because $m = \omega(\log\beta)$ makes $y$ small.
#
# **Part 4.** Robust error is non-decreasing in $\tau$. Also $\arcsin z \ge z$ and $L \le 3r$, so for $\tau > D/2$,
#
# $$g(\tau) \ge \mathcal E_{\rm adv}(D/2) \ge \frac{D}{3\pi r}.$$
#
# It remains to find a smaller threshold that does better. Take $s = \max(0, \ln\beta m)/m$, which is below $\frac1{10}$ by hypothesis.
# Since $\arcsin z \le \pi z/2$ and $L \ge r$, its robust error is at most $Ds/r$. Every window covers a length of at least $s$, so
#
# $$c\,\mathcal D_{\rm nat} \le c\,e^{-ms} \le \frac{c}{\beta m} = \frac{D}{2\pi r m}.$$
#
# Adding the two, and using the hypothesis on $m$,
#
# $$g(\tau^*) \le \frac Dr\Big(s + \frac1m\Big) \le \frac{D}{10r} < \frac{D}{3\pi r}.$$
# ```

# %% tags=["parameters"]
D = 1.0  # length of each segment
r = 10.0  # gap between them
m = 50  # training points on each
c = 1.0  # rejection cost
seed = 0

# %%
from dataclasses import dataclass, replace

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import roots_sh_legendre

from paperbook import pages
from paperlib.abstention.measuring import Neighborhood
from paperlib.abstention.tradeoff import Tradeoff

pages.begin(globals())
assert 0 < D <= r, (
    f"the theorem needs 0 < D ≤ r, got D = {D} and r = {r}. "
    "Choose a positive D of at most r"
)
assert min(c, m) > 0, f"got c = {c} and m = {m}. Choose positive values for both"
rng = np.random.default_rng(seed)

# %% [markdown]
# ## The formulas
#
# The expectation over $u$ and $v$ is computed by Gauss–Legendre quadrature. The root of the proof's $g'$ must agree with a direct
# minimisation of $g$, and must lie within the theorem's bounds.

# %%
u, u_weights = roots_sh_legendre(16)
q, q_weights = roots_sh_legendre(200)


@dataclass(frozen=True)
class Segments:
    m: int
    D: float
    r: float
    c: float

    @property
    def beta(self):
        return 2 * np.pi * self.c * self.r / self.D

    def compute_mean(self, function):
        """Return the expectation of a function of L."""
        v = 1 - q ** (1 / self.m)
        L = self.r + self.D * (u[:, None] + v)
        return u_weights @ function(L) @ q_weights

    def compute_error(self, tau):
        return 2 / np.pi * self.compute_mean(lambda L: np.arcsin(tau / L))

    def compute_abstention(self, tau):
        m = self.m
        s = tau / self.D
        return ((m - 1) * (1 - 2 * s) ** (m + 1) + 2 * (1 - s) ** (m + 1)) / (m + 1)

    def compute_loss(self, tau):
        return self.compute_error(tau) + self.c * self.compute_abstention(tau)

    def compute_derivative(self, tau):
        m = self.m
        s = tau / self.D
        rho = self.compute_mean(lambda L: self.r / np.sqrt(L**2 - tau**2))
        h = (m - 1) * (1 - 2 * s) ** m + (1 - s) ** m
        return 2 * self.c / self.D * (2 * rho / self.beta - h)

    def find_best_tau(self):
        if self.compute_derivative(0) >= 0:
            return 0.0
        if self.compute_derivative(self.D / 2) <= 0:
            return self.D / 2
        return brentq(self.compute_derivative, 0, self.D / 2)

    def compute_bounds(self):
        rho_minus = self.r / (self.r + 2 * self.D)
        rho_plus = self.r / np.sqrt(self.r**2 - self.D**2 / 4)
        low = (1 - (2 * rho_plus / (self.beta * self.m)) ** (1 / self.m)) / 2
        high = np.log(self.beta * self.m / (2 * rho_minus)) / self.m
        return self.D * max(low, 0), self.D * max(high, 0)


def minimize_loss(loss, tau_max):
    options = {"xatol": 1e-9 * tau_max}
    return minimize_scalar(loss, bounds=(0, tau_max), options=options).x


def find_checked_tau(case):
    tau = case.find_best_tau()
    low, high = case.compute_bounds()
    assert abs(minimize_loss(case.compute_loss, case.D / 2) - tau) < 1e-6 * case.D
    assert low <= tau <= high
    return tau


segments = Segments(m, D, r, c)
best_tau = find_checked_tau(segments)
low, high = segments.compute_bounds()
print(f"τ* = {best_tau:.4f}, between {low:.4f} and {high:.4f}")
print(f"g(τ*) = {segments.compute_loss(best_tau):.6f}")

# %% [markdown]
# Here are five fixed cases with $r = 10$. The last column is the ratio of $\tau^*$ to $D\ln(\beta m)/m$. It is almost constant, while
# $\tau^*$ changes thirteenfold.

# %%
settings = [(10, 1, 1), (50, 1, 1), (200, 1, 1), (50, 1, 0.5), (50, 0.5, 1)]
ratios = []
print("   m    D    c        τ*     g(τ*)  ratio")
for count, length, cost in settings:
    case = Segments(count, length, 10, cost)
    tau = find_checked_tau(case)
    ratios.append(tau * count / (length * np.log(case.beta * count)))
    label = f"{count:4} {length:4} {cost:4}"
    print(f"{label}  {tau:.6f}  {case.compute_loss(tau):.6f}   {ratios[-1]:.2f}")
    assert 0.45 < ratios[-1] < 0.5
    # The derivative is increasing, so the minimiser is unique.
    derivatives = [case.compute_derivative(t) for t in np.linspace(0, length / 2)]
    assert np.all(np.diff(derivatives) > 0)

# %% [markdown]
# ## Against Algorithm 1 itself
#
# Draw many small training sets, with $m = 4$, $D = 1$ and $r = 2$. On each, run the nearest-neighbour search and the exact attack at
# $\tau = 0.3$. Both formulas must be within four standard errors, taken over training sets. Three variants must not be: an adversary
# confined to a ray, $m$ points in total, and segments whose ends are ignored.


# %%
def sample_points(case, count):
    """Return `count` points of each class, and their labels."""
    labels = np.repeat([0, 1], count)
    positions = case.D * rng.random(2 * count) + labels * (case.D + case.r)
    return np.column_stack([positions, np.zeros(2 * count)]), labels


def is_mean_consistent(samples, expected):
    standard_error = samples.std(ddof=1) / np.sqrt(len(samples))
    return abs(samples.mean() - expected) < 4 * standard_error


case = Segments(4, 1, 2, 1)
tau = 0.3
rates = []
for _ in range(400):
    training = Neighborhood(*sample_points(case, case.m))
    points = training.measure(
        *sample_points(case, 6), seed=int(rng.integers(2**31))
    )
    rates.append((points.robust_error(tau), points.abstention(tau)))
errors, abstentions = np.transpose(rates)
expected_error = case.compute_error(tau)
expected_abstention = case.compute_abstention(tau)
print(f"E_adv: measured {errors.mean():.3f}, formula {expected_error:.5f}")
print(
    f"D_nat: measured {abstentions.mean():.3f}, formula {expected_abstention:.5f}"
)

assert is_mean_consistent(errors, expected_error)
assert is_mean_consistent(abstentions, expected_abstention)
assert not is_mean_consistent(errors, expected_error / 2)
assert not is_mean_consistent(
    abstentions, replace(case, m=2).compute_abstention(tau)
)
assert not is_mean_consistent(abstentions, (1 - 2 * tau) ** case.m)

# %% [markdown]
# ## Is it the minimum?
#
# The loss is flat near its minimum, so its derivative gives the more powerful test. For one training set, [Figure 4](figure_4) gives the
# derivative directly: each uncovered inner gap shrinks at rate 2, and each uncovered end gap at rate 1. In the table's second case, the mean
# derivative over 20,000 training sets must be zero at $\tau^*$, and not at the minimiser of any of the three variants.

# %%
case = Segments(50, 1, 10, 1)
set_count = 20_000
gaps = np.diff(np.sort(rng.random((set_count, case.m))), prepend=0, append=1)
end_gaps = gaps[:, [0, -1]]
inner_gaps = gaps[:, 1:-1]
L = case.r + rng.random(set_count) + rng.random((set_count, case.m)).min(1)


def simulate_derivatives(tau):
    coverage_rates = 2 * (inner_gaps > 2 * tau).sum(1) + (end_gaps > tau).sum(1)
    return 2 / np.pi / np.sqrt(L**2 - tau**2) - coverage_rates


losses = {
    "the theorem": case.compute_loss,
    "a ray": lambda t: case.compute_error(t) / 2 + case.compute_abstention(t),
    "m in total": replace(case, m=25).compute_loss,
    "ends ignored": lambda t: case.compute_error(t) + (1 - 2 * t) ** case.m,
}
for name, loss in losses.items():
    tau = minimize_loss(loss, 0.5)
    derivatives = simulate_derivatives(tau)
    print(f"{name:12}  τ = {tau:.5f}, simulated g′ = {derivatives.mean():+.3f}")
    assert is_mean_consistent(derivatives, 0) == (name == "the theorem")

pages.verdict(
    "checked numerically",
    "On two segments of length D with m training points, the best abstention "
    "threshold is unique, and of order D·log(βm)/m.",
    source="abstention",
    location="§6, Theorem 6.1",
    ours=f"In five cases it is {min(ratios):.2f} to {max(ratios):.2f} times "
    "D·ln(βm)/m. The formulas agree with simulations of Algorithm 1.",
    note="The proof and the bounds are the book's, for m points per class.",
)

# %% [markdown]
# ## Reading the paper's statement
#
# **The theorem holds for the minimiser.** The paper defines $\tau^*$ as the arg max of $g$, here and in [Corollary 6.3](corollary_6_3). But $g$ is a
# loss. In the same case, its maximum on $[0, D/2]$ is at $\tau = 0$, where the classifier always abstains.

# %%
values = np.array([case.compute_loss(tau) for tau in np.linspace(0, 0.5, 101)])
least_loss = case.compute_loss(case.find_best_tau())
assert values.argmax() == 0
pages.verdict(
    "misprinted",
    "The best abstention threshold τ* maximises g, the robust error plus c times "
    "the abstention rate.",
    source="abstention",
    location="§6, Theorem 6.1 and Corollary 6.3",
    published="τ* is the arg max of g",
    ours=f"It holds for the arg min. In our example the maximum is {values.max():.4f}, "
    f"at τ = 0. The minimum, {least_loss:.4f}, is at a τ of the theorem's order.",
)

# %% [markdown]
# **A ray or a line.** The paper has $\tau^* > 0$ for $m > 1/\beta$, where we have $m > 2/\beta$. Its example speaks of a random
# *direction*. If the adversary moves only forwards along it, the robust error halves, which is equivalent to doubling $c$, and the paper's
# condition is right. Its §3.1 lets the adversary use a whole subspace, and that reading gives ours. The order of $\tau^*$ is the same in
# both. To see the difference, take a very low rejection cost: $D = 1$, $r = 100$ and $c = 10^{-4}$.

# %%
case = Segments(1, 1, 100, 1e-4)
print(f"1/β = {1 / case.beta:.1f}, 2/β = {2 / case.beta:.1f}")
for count in (15, 20, 31, 40):
    line_tau = find_checked_tau(replace(case, m=count))
    ray_tau = find_checked_tau(replace(case, m=count, c=2 * case.c))
    print(f"m = {count}: τ* = {line_tau:.5f} for a line, {ray_tau:.5f} for a ray")
    assert (line_tau > 0) == (count > 2 / case.beta)
    assert (ray_tau > 0) == (count > 1 / case.beta)
pages.verdict(
    "clarification",
    "On two segments, the best abstention threshold is positive once the number m "
    "of training points exceeds 1/β.",
    source="abstention",
    location="§6, Theorem 6.1",
    published="m > 1/β, against a random direction",
    ours="This holds if the adversary moves along a ray. Against the whole line of "
    "§3.1, the condition is m > 2/β. The threshold's order is the same.",
    note="That m counts the points of each class is the book's assumption.",
)

# %% [markdown]
# **The example of a rejection cost.** Just before the theorem, the paper suggests $c = \frac12$ for someone who would accept one more
# percentage point of abstention for two fewer of error. That trade changes $g$ by $c - 2$ points, so it breaks even at $c = 2$. At
# $c = \frac12$ it is accepted too, but so are up to four points of abstention. We check this on 100 points, where lowering $\tau$ from 2 to 1
# prevents two errors and adds some abstentions.


# %%
def compute_loss_change(abstention_count, cost):
    indices = np.arange(100)
    distances = np.where(indices < abstention_count, 1.5, 0.5)
    points = Tradeoff.from_arrays(distances, np.where(indices >= 98, 1.5, np.inf))
    return points.loss(1, cost) - points.loss(2, cost)


assert np.isclose(compute_loss_change(1, cost=2), 0)
assert compute_loss_change(1, cost=0.5) < -0.01
assert np.isclose(compute_loss_change(4, cost=0.5), 0)
pages.verdict(
    "misprinted",
    "A rejection cost of c = ½ expresses a trade of one point of abstention for "
    "two points of robust error.",
    source="abstention",
    location="§6",
    published="c = ½",
    ours="That trade breaks even at c = 2. At c = ½, four points of abstention do.",
    note="No result depends on this example.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Left: the loss against the threshold, on a log scale. It follows the falling cost of abstention, then the rising robust error, with its minimum between. Right: the best threshold falls with the number of training points, between the theorem's two bounds."}}
figure, (left, right) = plt.subplots(1, 2)
taus = np.linspace(0, min(D / 2, 4 * best_tau or D), 200)
errors = np.array([segments.compute_error(t) for t in taus])
abstention_costs = c * segments.compute_abstention(taus)
least_loss = segments.compute_loss(best_tau)
left.plot(taus, errors + abstention_costs, linewidth=2.6, label="$g$")
left.plot(taus, errors, "--", label="robust error")
left.plot(taus, abstention_costs, "-.", label=r"$c\,\times$ abstention")
left.plot(best_tau, least_loss, "k*", markersize=10, label=r"$\tau^*$")
left.set(xlabel=r"threshold $\tau$", ylabel="loss", yscale="log")
left.set_ylim(bottom=least_loss / 20)
left.legend()

min_count = max(10, 4 / segments.beta)
counts = np.geomspace(min_count, 200 * min_count, 30).round()
cases = [replace(segments, m=int(count)) for count in counts]
lows, highs = np.transpose([case.compute_bounds() for case in cases])
right.loglog(counts, highs, ":", color="0.3", label="upper bound")
right.loglog(counts, [case.find_best_tau() for case in cases], label=r"$\tau^*$")
right.loglog(counts, lows, "--", color="0.3", label="lower bound")
right.set(xlabel="training points per class, $m$", ylabel="threshold")
right.legend()
plt.show()

# %% [markdown]
# ## What to try
#
# - Set `c = 0.0005`, so that $1/\beta < m < 2/\beta$. What is the best that the classifier can do?
#
# ```{admonition} Exercise
# Take $m = 50$ and $D = c = 1$, and move the classes from $r = 10$ to $r = 1000$. Why does $\tau^*$ not even double?
# What would another factor of 100 do?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# At $\tau^*$ the two rates' derivatives cancel. That of the robust error is about $2/(\pi r)$, which becomes a hundred times smaller. But
# that of the abstention rate decays exponentially in $\tau$, so a fixed step in $\tau$ divides it by 100 too. Each factor of 100 adds
# about 0.07: $\tau^*$ goes from 0.077 to 0.149, and then to 0.224. Once the gaps between training points are covered, a larger
# threshold has almost nothing left to gain.
# ```

# %% tags=["hide-cell"]
best_taus = [find_checked_tau(Segments(50, 1, gap, 1)) for gap in (10, 1000, 1e5)]
assert np.allclose(best_taus, [0.077, 0.149, 0.224], atol=5e-4)
