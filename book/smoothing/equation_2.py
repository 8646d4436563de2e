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
# # Equation 2: the consistency loss
#
# The certified radius grows with the probability that the base classifier gives the same class under different noise samples.
# **Consistency regularisation** {cite:p}`jeong2020`, the paper's strongest baseline, trains for that agreement directly. This page
# checks our implementation of its loss, and works out what each term does.
#
# Let $F_i$ be the network's softmax output on the $i$th of $m$ noisy copies of an image with label $y$, and let $\hat F$ be their mean.
# Write CE for cross-entropy, KL for the **Kullback–Leibler divergence**, and $H$ for entropy. The loss is
#
# $$\begin{aligned}
# L &= \frac1m \sum_i \mathrm{CE}(F_i, y) \\
#   &\quad + \frac\lambda m \sum_i \mathrm{KL}(\hat F \,\|\, F_i) + \eta\, H(\hat F),
# \end{aligned}$$
#
# with $m = 2$ and $\eta = \tfrac12$ in the paper. Here $\lambda$ is a weight, not the half-width of uniform noise.
# In our extracted text a parenthesis closes the KL term early, which may be a fault of the extraction.
#
# ```{prf:proposition} Why the entropy term is there
# :label: prop-consistency
# The KL term is zero exactly when all copies have the same output, even a uniform one. The KL and entropy
# terms are both zero exactly when all copies give probability 1 to the same class.
# ```
#
# ```{prf:proof}
# By Gibbs' inequality, each $\mathrm{KL}(\hat F \| F_i) \ge 0$, with equality only if $F_i = \hat F$.
# And $H(\hat F) \ge 0$, with equality only if $\hat F$ puts all its mass on one class. A mean of probability vectors does that only
# if each of them does.
# ```
#
# Similar outputs need not give the same prediction: the probabilities 0.51 and 0.49 are close in KL, but select different classes.
# The entropy term moves the outputs away from such ties. [Table 4](table_4) trains with this loss.

# %% tags=["parameters"]
first = 0.8  # the true class's softmax output on the first noisy copy
second = 0.4  # and on the second
weight = 10.0  # λ, the weight of the KL term
eta = 0.5  # η, the weight of the entropy term

# %%
import matplotlib.pyplot as plt
import numpy as np
import sympy as sp
import torch

from paperbook import pages
from paperlib.smoothing.losses import consistency_loss
from paperlib.utils.validation import check_probability

pages.begin(globals())
first = check_probability("first", first)
second = check_probability("second", second)

# %% [markdown]
# ## The formula against the code
#
# Write the loss in sympy for two classes and two copies, on which the true class has the outputs $a$ and $b$. The code that trains our
# networks must match its value and its gradient.

# %%
a, b, lam, eta_symbol = sp.symbols("a b lambda eta", positive=True)


def compute_kl(p, q):
    return p * sp.log(p / q) + (1 - p) * sp.log((1 - p) / (1 - q))


def build_loss(divergence):
    mean = (a + b) / 2
    entropy = -mean * sp.log(mean) - (1 - mean) * sp.log(1 - mean)
    copy_losses = [-sp.log(p) + lam * divergence(mean, p) for p in (a, b)]
    return sum(copy_losses) / 2 + eta_symbol * entropy


loss = build_loss(compute_kl)
values = {a: first, b: second, lam: weight, eta_symbol: eta}
expected_loss = float(loss.subs(values))
expected_gradient = [float(loss.diff(output).subs(values)) for output in (a, b)]

outputs = torch.tensor([first, second], dtype=torch.float64, requires_grad=True)
logits = torch.stack([outputs, 1 - outputs], -1).log()[:, None]
actual_loss = consistency_loss(logits, torch.tensor([0]), weight, eta)
actual_loss.backward()
print(f"L = {actual_loss.item():.6f}")

assert np.isclose(actual_loss.item(), expected_loss)
assert np.allclose(outputs.grad.numpy(), expected_gradient)
pages.verdict(
    "checked numerically",
    "paperlib's consistency loss is the smoothing paper's Eq. 2, with the KL "
    "divergence from the mean output to each noisy copy's.",
    source="book",
    ours="For two classes and two copies, its value and gradient match sympy's.",
)

# %% [markdown]
# KL is not symmetric, so the order of its arguments matters. At the default settings, the reversed order gives a different loss, which
# the check above would reject.

# %%
defaults = {a: 0.8, b: 0.4, lam: 10, eta_symbol: 0.5}
reversed_loss = build_loss(lambda p, q: compute_kl(q, p))
assert np.isclose(float(loss.subs(defaults)), 1.834936)
assert np.isclose(float(reversed_loss.subs(defaults)), 1.769269)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Contours of the loss over the two copies' outputs. Cross-entropy alone is a broad bowl. With the regularizer it becomes a valley along the diagonal."}}
figure, all_axes = plt.subplots(1, 2, sharey=True)
grid = np.meshgrid(*[np.linspace(0.02, 0.98, 150)] * 2)
evaluate_loss = sp.lambdify((a, b, lam, eta_symbol), loss)
panels = {"cross-entropy alone": (0, 0), "Equation 2": (weight, eta)}
style = {"levels": np.linspace(0, 4, 17), "cmap": "viridis_r", "extend": "max"}
for axes, (title, weights) in zip(all_axes, panels.items(), strict=True):
    contours = axes.contourf(*grid, evaluate_loss(*grid, *weights), **style)
    axes.plot(first, second, "wo", markeredgecolor="black")
    axes.set(aspect="equal", title=title, xlabel="true class on copy 1")
all_axes[0].set_ylabel("true class on copy 2")
figure.colorbar(contours, ax=all_axes, label="loss")
plt.show()

# %% [markdown]
# ## Which variance does the entropy term keep above zero?
#
# The paper's §1.2 says that the KL term reduces the variance of the predictions, and that the entropy term keeps the variance from
# reaching 0. There are two variances that this could mean.
#
# **Across noisy copies.** Put $a = \mu + s$ and $b = \mu - s$, so that the two outputs have mean $\mu$ and variance $s^2$. Then
# differentiate the loss with respect to $s$.

# %%
mu, s = sp.symbols("mu s", positive=True)
centered_loss = loss.subs({a: mu + s, b: mu - s})
slope = centered_loss.diff(s)
true_class_term = (1 + lam * mu) * s / (mu**2 - s**2)
other_class_term = lam * (1 - mu) * s / ((1 - mu) ** 2 - s**2)
assert sp.cancel(slope - true_class_term - other_class_term) == 0
sp.Eq(sp.Derivative(sp.Symbol("L"), s), true_class_term + other_class_term)

# %% [markdown]
# Both terms are positive, since $0 < s < \min(\mu, 1 - \mu)$, and they grow with $\lambda$. So the KL term does reduce this variance. But
# $\eta$ does not appear: the entropy depends only on the mean. At any mean, the loss is least at zero variance, in agreement with
# {prf:ref}`prop-consistency`.
#
# **Across classes.** The entries of $\hat F$ have zero variance at the uniform output, $\mu = \tfrac12$. The entropy term is strictly
# concave, with its maximum there, so it does move the output away from that point. The paper's sentence holds in this sense.

# %%
entropy_term = centered_loss.diff(eta_symbol)
assert entropy_term.diff(mu).subs(mu, sp.Rational(1, 2)) == 0
assert sp.cancel(entropy_term.diff(mu, 2) + 1 / (mu * (1 - mu))) == 0
pages.verdict(
    "clarification",
    "In the consistency loss, the entropy term keeps the variance of the "
    "predictions from reaching 0.",
    source="smoothing",
    location="§1.2, Eq. 2",
    ours="The term penalises zero variance across classes, or a uniform output. "
    "It has no effect on the variance across noisy copies: at any mean output, the "
    "loss is least when that variance is 0.",
    note="sympy shows both for two classes and two copies.",
)

# %% [markdown]
# ## What to try
#
# - Train with it: `paperlib train --profile quick --noise gaussian --loss consistency`.
#
# ```{admonition} Exercise
# One network gives the true class 0.9 and 0.3 on the two copies. Another gives it 0.3 on both. With $\eta = \tfrac12$,
# which has the lower loss at $\lambda = 10$? At what $\lambda$ does the order change?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# The first has 0.655 in cross-entropy, 0.337 in entropy and $0.252\,\lambda$ in KL. The second has 1.204, 0.305 and
# 0. So beyond $\lambda \approx 2.06$ the loss prefers the second, which is wrong on *both* copies. A large weight penalises
# inconsistency more than a consistent error, and so trades accuracy for radius.
# ```

# %% tags=["hide-cell"]
inconsistent_loss = loss.subs({a: 0.9, b: 0.3, eta_symbol: 0.5})
consistent_loss = loss.subs({a: 0.3, b: 0.3, eta_symbol: 0.5})
difference = consistent_loss - inconsistent_loss
assert difference.subs(lam, 2.05) > 0 > difference.subs(lam, 2.07)
