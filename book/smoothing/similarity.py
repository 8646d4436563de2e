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
# # The similarity regularizer
#
# The base classifier is trained under [Normal-Uniform noise](lemma_1), but certified under Gaussian noise and under uniform
# noise. [The hybrid](hybrid) abstains where its two components disagree, so training should make the network's outputs similar under
# all three. This page defines the regularizer with which {cite:t}`nandi2023` do that, and shows what a small value of it guarantees.
#
# Write $F_{NU}$, $F_N$ and $F_U$ for the softmax outputs on three independent noisy copies of an image, drawn at the training
# $\sigma_N$ and $\sigma_U$. The paper's Eqs. 5 and 6 define two Kullback–Leibler divergences, and the **similarity regularizer** $R_S$ is their sum:
#
# $$\begin{aligned}
# R_N &= \mathrm{KL}(F_{NU} \,\|\, F_N), \\
# R_U &= \mathrm{KL}(F_{NU} \,\|\, F_U), \\
# R_S &= R_N + R_U .
# \end{aligned}$$
#
# The training loss is $\mathrm{CE}(F_{NU}, y) + \beta R_S$. It never compares $F_N$ with $F_U$ directly, yet it bounds their
# difference. This statement is the book's own.
#
# ```{prf:proposition} A small $R_S$ brings the two outputs close
# :label: prop-similarity
# For every class $c$,
#
# $$|F_N(c) - F_U(c)| \le \sqrt{R_S} .$$
# ```
#
# ```{prf:proof}
# **Pinsker's inequality** bounds the total variation distance between distributions $P$ and $Q$ by $\sqrt{\mathrm{KL}(P \,\|\, Q)/2}$. So
#
# $$\begin{aligned}
# &|F_N(c) - F_U(c)| \\
# &\quad \le |F_N(c) - F_{NU}(c)| + |F_{NU}(c) - F_U(c)| \\
# &\quad \le \sqrt{R_N/2} + \sqrt{R_U/2} \\
# &\quad \le \sqrt{R_N + R_U} .
# \end{aligned}$$
#
# The three steps are the triangle inequality, Pinsker's inequality for each term, and the concavity of the square root.
# ```
#
# This bounds softmax outputs, not predictions. Near a tie, two close outputs can still select different classes.

# %% tags=["parameters"]
classes = 10  # classes of each random output
trials = 2_000  # random triples of outputs
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.stats import entropy

from paperbook import pages
from paperlib.smoothing.losses import similarity_loss

pages.begin(globals())


def compute_regularizer(*outputs):
    """Return the training code's sum of KL(first output ‖ each other output)."""
    logits = [torch.tensor(np.log([output])) for output in outputs]
    return similarity_loss(*logits).item()


# %% [markdown]
# ## A worked case
#
# The training code must match SciPy's KL divergence, in the stated direction.

# %%
f_nu = [0.8, 0.2]
f_n = [0.4, 0.6]
f_u = [0.6, 0.4]
r_n = compute_regularizer(f_nu, f_n)
r_u = compute_regularizer(f_nu, f_u)
r_s = compute_regularizer(f_nu, f_n, f_u)
reversed_r_s = entropy(f_n, f_nu) + entropy(f_u, f_nu)
print(f"R_N = {r_n:.6f}, R_U = {r_u:.6f}, R_S = {r_s:.6f}")

assert np.allclose([r_n, r_u], [entropy(f_nu, f_n), entropy(f_nu, f_u)])
assert np.isclose(r_s, r_n + r_u)
assert not np.isclose(r_s, reversed_r_s)
pages.verdict(
    "checked numerically",
    "paperlib's similarity regularizer R_S is the sum of the two KL divergences "
    "in the smoothing paper's Eqs. 5 and 6.",
    source="book",
    ours=f"On a worked case, the training code and SciPy both give {r_s:.6f}. "
    f"The reversed divergences would give {reversed_r_s:.6f}.",
)

# %% [markdown]
# ## The bound holds, and is tight
#
# Test it on random outputs. Then let $F_N$ and $F_U$ deviate from a tie in opposite directions, where it is nearly an equality.

# %%
rng = np.random.default_rng(seed)
base_logits = 3 * rng.normal(size=(trials, 1, classes))
scales = rng.random((trials, 1, 1))
logits = base_logits + scales * rng.normal(size=(trials, 3, classes))
outputs = torch.tensor(logits).softmax(-1).numpy()
penalties = np.array([compute_regularizer(*triple) for triple in outputs])
differences = np.abs(outputs[:, 1] - outputs[:, 2]).max(1)
assert np.all(differences <= np.sqrt(penalties))

tie_penalty = compute_regularizer([0.5, 0.5], [0.51, 0.49], [0.49, 0.51])
tightness = 0.02 / np.sqrt(tie_penalty)
assert 0.999 < tightness <= 1
pages.verdict(
    "checked numerically",
    "A network's softmax outputs under Gaussian and under uniform noise differ by "
    "at most √R_S in every class, where R_S is the similarity regularizer.",
    source="book",
    ours=f"It holds for {trials:,} random triples of outputs. Near a tie, the "
    f"difference is {tightness:.2%} of the bound.",
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "A scatter plot of the difference between the Gaussian and uniform outputs against R_S. Every point lies under the square-root curve."}}
figure, axes = plt.subplots()
axes.plot(
    penalties, differences, ".", markersize=2.5, alpha=0.5, label="random outputs"
)
grid = np.linspace(0, 1, 300)
axes.plot(grid, np.sqrt(grid), label=r"$\sqrt{R_S}$")
axes.set(xlabel="$R_S$", ylabel="largest $|F_N - F_U|$", xlim=(0, 1), ylim=(0, 1))
axes.legend(markerscale=3)
plt.show()

# %% [markdown]
# Any network whose output does not depend on the noise has $R_S = 0$, whether it is always correct or ignores its input. So the
# regularizer need not cost accuracy in principle. But the second kind is far easier to find, and a large $\beta$ can drive training towards it.
# [Table 1](table_1) measures the trade-off.
#
# ## What to try
#
# - Train with one term: `paperlib train --profile quick --loss R_N`.
#
# ```{admonition} Exercise
# Does $R_N$ alone bound the difference between $F_N$ and $F_U$? If not, how large can the difference be when $R_N = 0$?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# $R_N$ does not depend on $F_U$. Take $F_{NU} = F_N = (0.99, 0.01)$ and $F_U = (0.01, 0.99)$. Then $R_N = 0$ and the difference is
# 0.98, while $R_U = 0.98\ln 99 \approx 4.5$. The difference can be arbitrarily near 1, so one term gives no guarantee. It may still
# work in practice, if the network responds similarly to both noises anyway: [Table 2](table_2) measures that.
# ```

# %% tags=["hide-cell"]
confident = [0.99, 0.01]
opposite = [0.01, 0.99]
assert np.isclose(compute_regularizer(confident, confident), 0)
assert np.isclose(
    compute_regularizer(confident, confident, opposite), 0.98 * np.log(99)
)
