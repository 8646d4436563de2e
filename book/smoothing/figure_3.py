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
# # Figure 3: shape against kurtosis
#
# The paper trains at a mild excess kurtosis of −0.22, and its third figure shows the density at other values. This page draws
# such a figure, and checks that the kurtosis orders the noises from Gaussian to uniform. To get the noise with a given $K$ between
# $-1.2$ and 0, invert {prf:ref}`lem-kurtosis`. The uniform term's fraction of the variance is
#
# $$\frac{\sigma_U^2}{\sigma_N^2 + \sigma_U^2} = \sqrt{-K/1.2} .$$
#
# The paper's caption lists no values. The defaults are the two of its [Table 3](table_3) and two lower ones. All curves have the same
# variance, so that only the shape differs.

# %% tags=["parameters"]
kurtoses = [-0.22, -0.39, -0.8, -1.1]  # one curve for each excess kurtosis
sigma = 1.0  # standard deviation of the sum

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import quad

from paperbook import pages
from paperlib import Gaussian, NormalUniform, PaperlibError, Uniform

pages.begin(globals())
gaussian = Gaussian(sigma)
uniform = Uniform(sigma)


def create_noise(kurtosis):
    if not -1.2 < kurtosis < 0:
        raise PaperlibError(
            f"kurtoses must lie strictly between -1.2 and 0, got {kurtosis:g}. "
            "Pass a value such as -p kurtoses -0.5"
        )
    fraction = np.sqrt(-kurtosis / 1.2)
    return NormalUniform(sigma * np.sqrt(1 - fraction), sigma * np.sqrt(fraction))


kurtoses = sorted(pages.parse_numbers("kurtoses", kurtoses), reverse=True)
noises = {kurtosis: create_noise(kurtosis) for kurtosis in kurtoses}

# %% mystnb={"image": {"alt": "Densities of equal variance that pass from a Gaussian bell to a uniform rectangle as the kurtosis falls from 0 to minus 1.2."}}
figure, axes = plt.subplots()
z = np.linspace(-3.5, 3.5, 1001) * sigma
axes.plot(z, gaussian.pdf(z), "k--", linewidth=1, label="K = 0 (Gaussian)")
colors = plt.cm.viridis(np.linspace(0.1, 0.85, len(noises)))
for (kurtosis, noise), color in zip(noises.items(), colors, strict=True):
    axes.plot(z, noise.pdf(z), color=color, label=f"K = {kurtosis:g}")
axes.plot(z, uniform.pdf(z), "k:", linewidth=1, label="K = -1.2 (uniform)")
axes.set(xlabel="z", ylabel="density")
axes.legend()
plt.show()

# %% [markdown]
# ## Does each curve have the kurtosis on its label?
#
# Integrate each density numerically, with no use of the lemma. As $K$ falls, the noise must also approach uniform noise in the
# Kolmogorov distance of [Figure 2](figure_2).


# %%
def integrate_moment(noise, order):
    limit = 10 * noise.sigma
    return quad(lambda z: z**order * noise.pdf(z), -limit, limit)[0]


for kurtosis, noise in noises.items():
    variance = integrate_moment(noise, 2)
    integrated = integrate_moment(noise, 4) / variance**2 - 3
    ratio = noise.sigma_u / noise.sigma_n
    print(f"σ_U/σ_N = {ratio:.3f}: K = {integrated:.4f} by quadrature")
    assert np.isclose(variance, sigma**2)
    assert np.isclose(integrated, kurtosis)

distances = [
    np.abs(noise.cdf(z) - uniform.cdf(z)).max()
    for noise in [gaussian, *noises.values()]
]
assert np.all(np.diff(distances) < 0)
pages.verdict(
    "checked numerically",
    "A more negative kurtosis makes Normal-Uniform noise more like uniform noise.",
    source="smoothing",
    location="§3.3, Figure 3",
    ours="The Kolmogorov distance from uniform noise of equal variance falls from "
    f"{distances[0]:.3f} at K = 0 to {distances[-1]:.3f} at K = {kurtoses[-1]:g}.",
    note="The paper shows the curves. The choice of distance is the book's.",
)

# %% [markdown]
# For the two rows of Table 3, the paper sets $\lambda = 1.5\,\sigma_N$ and $\lambda = 2\,\sigma_N$. These must give
# the kurtoses that it lists.

# %%
table_kurtoses = [NormalUniform(1, lam / np.sqrt(3)).kurtosis for lam in (1.5, 2)]
assert np.round(table_kurtoses, 2).tolist() == [-0.22, -0.39]
pages.verdict(
    "checked numerically",
    "Normal-Uniform noise with λ = 1.5·σ_N has excess kurtosis −0.22, and with "
    "λ = 2·σ_N it has −0.39.",
    source="smoothing",
    location="§3.3, Table 3",
    published="-0.22 and -0.39",
    ours=f"{table_kurtoses[0]:.4f} and {table_kurtoses[1]:.4f}",
)

# %% [markdown]
# ## What to try
#
# - Add −1.19 to `kurtoses`. How small is $\sigma_N$ then?
