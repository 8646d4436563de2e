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
# # Lemma 3: its kurtosis, with a correction
#
# The paper chooses its training noise by [excess kurtosis](kurtosis), $K = \mu_4/\mu_2^2 - 3$, where $\mu_i$ is the $i$th central
# moment. Lemma 3 gives $K$ for the Normal-Uniform noise $Z = X + Y$ of {prf:ref}`lem-density`.
#
# In our extracted text of the paper, the denominator has $\lambda^2/2$ where it needs $\lambda^2/3$. We have not seen the PDF, so
# the fault may be the extraction's and not the authors'. The same proof finds the variance $\sigma^2 + \lambda^2/3$, and the values
# in the paper's [Table 3](table_3) are those of the corrected form.
#
# ```{prf:lemma} Kurtosis, corrected
# :label: lem-kurtosis
#
# $$\begin{aligned}
# K(Z) &= \frac{3\sigma^4 + 2\sigma^2\lambda^2 + \lambda^4/5}{(\sigma^2 + \lambda^2/3)^2} - 3 \\
#   &= -\frac65\left(\frac{\sigma_U^2}{\sigma_N^2 + \sigma_U^2}\right)^2
# \end{aligned}$$
# ```
#
# ```{prf:proof}
# $X$ and $Y$ are independent and symmetric about 0, so every term with an odd power has mean 0.
# Their even moments are $EX^2 = \sigma^2$, $EX^4 = 3\sigma^4$, $EY^2 = \lambda^2/3$ and $EY^4 = \lambda^4/5$. Hence
#
# $$\begin{aligned}
# \mu_2 &= \sigma^2 + \lambda^2/3, \\
# \mu_4 &= EX^4 + 6\,EX^2\,EY^2 + EY^4 \\
#   &= 3\sigma^4 + 2\sigma^2\lambda^2 + \lambda^4/5 .
# \end{aligned}$$
#
# Then $\mu_4 - 3\mu_2^2 = -\tfrac{2}{15}\lambda^4$, and $\lambda^2 = 3\sigma_U^2$ gives the second form.
# ```

# %% tags=["parameters"]
sigma = None  # another name for sigma_n
sigma_n = None  # standard deviation of the Gaussian term; 1.0 if unset
sigma_u = 0.866  # standard deviation of the uniform term
draws = 2_000_000  # samples in each simulation
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import sympy as sp
from IPython.display import display
from scipy.stats import kurtosis

from paperbook import pages
from paperbook.sigma_parameter import resolve_sigma
from paperlib import NormalUniform

pages.begin(globals())
sigma_n = resolve_sigma(sigma, "sigma_n", sigma_n, default=1.0)
noise = NormalUniform(sigma_n, sigma_u)

# %% [markdown]
# ## Derived by sympy
#
# The only inputs are the two densities. sympy computes each formula that follows a cell.
#
# **Step 1.** A moment of $Z$ is an integral of $(x + y)^k$ against both densities. Integrate over $y$ first, which gives
# the conditional moments given $X = x$.

# %%
x, y = sp.symbols("x y", real=True)
sig, lam = sp.symbols("sigma lambda", positive=True)
normal_pdf = sp.exp(-(x**2) / (2 * sig**2)) / (sig * sp.sqrt(2 * sp.pi))
uniform_pdf = 1 / (2 * lam)

conditional_moments = {}
for order in (1, 2, 4):
    integral = sp.Integral((x + y) ** order * uniform_pdf, (y, -lam, lam))
    conditional_moments[order] = sp.expand(integral.doit())
    display(sp.Eq(integral, conditional_moments[order]))

# %% [markdown]
# **Step 2.** Integrate each against the Gaussian density. The first result is the mean. It is 0, so the others are central moments.

# %%
moments = {}
for order, polynomial in conditional_moments.items():
    integrand = sp.expand(polynomial * normal_pdf)
    moments[order] = sp.expand(sp.integrate(integrand, (x, -sp.oo, sp.oo)))
    display(sp.Eq(sp.Symbol(f"mu_{order}"), moments[order]))
assert moments[1] == 0

# %% [markdown]
# **Step 3.** Substitute them in the definition of $K$.

# %%
K = sp.Symbol("K")
derived = moments[4] / moments[2] ** 2 - 3
sp.Eq(K, derived)

# %% [markdown]
# **Step 4.** Factor it. The Gaussian term cancels from the numerator.

# %%
sp.Eq(K, sp.factor(derived))

# %% [markdown]
# **Step 5.** Write it with the two standard deviations, $\sigma = \sigma_N$ and $\lambda = \sqrt3\,\sigma_U$.

# %%
std_n, std_u = sp.symbols("sigma_N sigma_U", positive=True)
standardized = sp.factor(derived.subs({sig: std_n, lam: sp.sqrt(3) * std_u}))
sp.Eq(K, standardized)

# %% [markdown]
# Both forms of the corrected lemma equal this. The extracted form does not, as one special case shows: with no Gaussian term
# the noise is uniform, so $K$ must be $-6/5$. The extracted form gives $-11/5$, though no distribution has $K < -2$.

# %%
numerator = 3 * sig**4 + 2 * sig**2 * lam**2 + lam**4 / 5
corrected = numerator / (sig**2 + lam**2 / 3) ** 2 - 3
extracted = numerator / (sig**2 + lam**2 / 2) ** 2 - 3
variance_fraction = std_u**2 / (std_n**2 + std_u**2)

assert sp.cancel(derived - corrected) == 0
assert sp.cancel(standardized + sp.Rational(6, 5) * variance_fraction**2) == 0
pages.verdict(
    "proved symbolically",
    "With the variance σ² + λ²/3 in its denominator, Lemma 3 gives the excess "
    "kurtosis of Normal-Uniform noise, which is −1.2·(σ_U²/(σ_N² + σ_U²))².",
    source="smoothing",
    location="§2, Lemma 3",
    ours="sympy derives it by integrating the joint density's moments.",
)

assert derived.subs(sig, 0) == sp.Rational(-6, 5)
assert extracted.subs(sig, 0) == sp.Rational(-11, 5)
pages.verdict(
    "misprinted",
    "In our extracted text, the kurtosis of Normal-Uniform noise has the "
    "denominator (σ² + λ²/2)².",
    source="smoothing",
    location="§2, Lemma 3",
    published="(σ² + λ²/2)², which gives K = −2.2 for uniform noise",
    ours="(σ² + λ²/3)², which gives the correct K = −1.2",
    note="This may be a fault of the text extraction: we have not seen the PDF. "
    "The kurtoses in the paper's Table 3 follow the corrected form.",
)

# %% [markdown]
# ## Checked by simulation
#
# The sample kurtosis must be within four standard errors of the corrected form. At the $\sigma$ values of the paper's Table 3,
# it must reject the extracted form. The standard error comes from splitting the samples into 100 batches.


# %%
def estimate_kurtosis(noise):
    """Return the sample excess kurtosis of `noise`, and its standard error."""
    batches = noise.sample((100, draws // 100), seed).astype(float)
    standard_error = kurtosis(batches, axis=1).std(ddof=1) / np.sqrt(100)
    return kurtosis(batches, axis=None), standard_error


def evaluate_formula(formula, noise):
    values = {sig: noise.sigma_n, lam: noise.uniform.half_width}
    return float(formula.subs(values))


estimate, standard_error = estimate_kurtosis(noise)
print(f"simulated {estimate:.3f} ± {standard_error:.3f}")
print(f"corrected {evaluate_formula(corrected, noise):.4f}")
print(f"extracted {evaluate_formula(extracted, noise):.4f}")

assert np.isclose(noise.kurtosis, evaluate_formula(derived, noise))
assert abs(estimate - evaluate_formula(corrected, noise)) < 4 * standard_error

paper_noise = NormalUniform(1, 0.866)
estimate, standard_error = estimate_kurtosis(paper_noise)
assert abs(estimate - evaluate_formula(extracted, paper_noise)) > 4 * standard_error

# %% tags=["hide-input"] mystnb={"image": {"alt": "Kurtosis against the ratio of the two sigmas. Simulated points lie on the corrected curve. The curve of the extracted form is far below and crosses minus two."}}
figure, axes = plt.subplots()
ratios = np.linspace(0.01, 4, 200)
for formula, line_style, name in [
    (corrected, "-", "corrected"),
    (extracted, "--", "as extracted"),
]:
    curve = sp.lambdify(lam, formula.subs(sig, 1))
    axes.plot(ratios, curve(np.sqrt(3) * ratios), line_style, label=name)
simulated_ratios = np.arange(0.5, 4.1, 0.5)
estimates = [estimate_kurtosis(NormalUniform(1, r))[0] for r in simulated_ratios]
axes.plot(simulated_ratios, estimates, "ko", markersize=4, label="simulated")
axes.axhline(-2, color="gray", linestyle=":", label="lower bound on any K")
axes.set(xlabel=r"$\sigma_U / \sigma_N$", ylabel="excess kurtosis")
axes.legend(ncols=2)
plt.show()

# %% [markdown]
# ## What to try
#
# - With $\sigma_N = 1$, set `sigma_u = 1.155`, the second row of Table 3. The paper lists −0.39.
# - Double both $\sigma$ values. Why does nothing change?
#
# ```{admonition} Exercise
# The paper's $K = -0.22$ is less than a fifth of the way from the Gaussian's 0 to the uniform's $-1.2$. It comes from
# $\lambda = 1.5\,\sigma_N$. What fraction of that noise's variance is the uniform term's? What fraction gives $K = -0.6$?
# ```
#
# ```{admonition} Solution
# :class: dropdown
# Here $\sigma_U^2 = \lambda^2/3 = \tfrac34\sigma_N^2$, so the fraction is $\tfrac37$, or 43%. It enters $K$ squared, so
# $K = -0.6$ needs a fraction of $1/\sqrt2$, or 71%. A sum is closer to Gaussian than its terms suggest. This is the
# effect behind the central limit theorem, with only two terms.
# ```

# %% tags=["hide-cell"]
for fraction, expected in [(3 / 7, -0.22), (np.sqrt(0.5), -0.6)]:
    unit_noise = NormalUniform(np.sqrt(1 - fraction), np.sqrt(fraction))
    assert round(evaluate_formula(derived, unit_noise), 2) == expected
