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
# # Gallery: what the network sees
#
# A certified radius is easier to judge once you have seen the noise behind it. This page shows pictures under each noise, with a
# base classifier's votes and the radii that follow. The default model was trained on CIFAR-10, which contains none of the four default
# pictures. A cat and a horse belong to its ten classes. A cup of coffee and a rocket do not: they are **out-of-distribution** inputs.

# %% tags=["parameters"]
model = "cifar10-nu-0.50-beta3"  # a shipped name, or a path to a CIFAR-10 model
sigma = None  # another name for sigma_n
sigma_n = None  # standard deviation of the Gaussian noise; 0.5 if unset
sigma_u = 0.433  # standard deviation of the uniform noise
n = 500  # samples for each picture and noise
alpha = 0.001  # failure probability
seed = 0
photos = None  # a directory of your own PNG or JPEG files

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from scipy.stats import binomtest, norm

from paperbook import pages
from paperbook.sigma_parameter import resolve_sigma
from paperlib import NormalUniform, PaperlibError, Smoothed, load_model
from paperlib.data.source import CIFAR10_CLASS_NAMES
from paperlib.smoothing.stopping import PredictionRule
from paperlib.storage.directories import find_repository_root

pages.begin(globals())
sigma_n = resolve_sigma(sigma, "sigma_n", sigma_n, default=0.5)
default_directory = (find_repository_root() or Path()) / "book/smoothing/photos"
directory = Path(photos or default_directory)
suffixes = (".png", ".jpg", ".jpeg")
paths = sorted(
    path for path in directory.glob("*") if path.suffix.lower() in suffixes
)
if not paths:
    raise PaperlibError(
        f"photos must be a directory with PNG or JPEG files, got {directory}. "
        "Pass one with -p photos DIRECTORY"
    )
crops = [ImageOps.fit(Image.open(path).convert("RGB"), (32, 32)) for path in paths]
images = np.stack(crops).transpose(0, 3, 1, 2).astype(np.float32) / 255

# %% [markdown]
# ## The votes
#
# Gaussian and uniform noise each give a certificate, by [CERTIFY](algorithms). Their sum, Normal-Uniform noise, is what the paper
# trains with. It has no radius for that noise, so there we only run PREDICT.

# %%
normal_uniform = NormalUniform(sigma_n, sigma_u)
network = load_model(model)
options = {"batch_size": 100, "progress": False}

certificates = {}
counts = {}
labels = {}
for noise in (normal_uniform.normal, normal_uniform.uniform):
    smoothed = Smoothed(network, noise, **options)
    certificate = smoothed.certify(images, n, alpha, seed=seed, early_stop=False)
    certificates[noise] = certificate
    counts[noise] = certificate.evidence.components[0].counts
    labels[noise] = certificate.label

rule = PredictionRule(n, alpha, early_stop=False)
evidence = Smoothed(network, normal_uniform, **options).sample(images, rule, seed)
counts[normal_uniform] = evidence.components[0].counts
labels[normal_uniform] = evidence.predict_labels()
label_names = np.array([*CIFAR10_CLASS_NAMES, "abstain"])  # Label -1 is the last.
print(f"Measured: {model} in {evidence.precision}; n = {n:,}; α = {alpha:g}.")

# %% tags=["hide-input"] mystnb={"image": {"alt": "One row for each picture: clean, and then under Gaussian, uniform and Normal-Uniform noise, which all but hide it. Under each noisy copy are the two classes with most votes. The table below gives the predictions and radii."}}
size = (6, 1.95 * len(paths) + 0.3)
figure, grid = plt.subplots(len(paths), 4, figsize=size, squeeze=False)
for row, (clean_axes, *noisy_axes) in enumerate(grid):
    picture = images[row].transpose(1, 2, 0)
    clean_axes.imshow(picture, interpolation="nearest")
    clean_axes.set_xlabel(paths[row].stem, parse_math=False)
    for axes, noise in zip(noisy_axes, counts, strict=True):
        noisy = picture + noise.sample(picture.shape, seed + row)
        axes.imshow(noisy.clip(0, 1), interpolation="nearest")
        votes = counts[noise][row]
        top_classes = np.argsort(-votes, kind="stable")[:2]
        lines = [f"{label_names[c]} {votes[c]:,}" for c in top_classes if votes[c]]
        axes.set_xlabel("\n".join(lines))
for axes, noise in zip(grid[0], ["clean", *counts], strict=True):
    axes.set_title(str(noise).replace("(", "\n("))
for axes in grid.flat:
    axes.set(xticks=[], yticks=[], frame_on=False)
plt.show()

# %% [markdown]
# Each panel is one noise sample, clipped to $[0, 1]$ for display. The network's input is not clipped.
#
# ## The radii
#
# Pixel values lie in $[0, 1]$. For scale, a change of 2.3 of the 255 intensity levels in each of the 3,072 values has an $\ell_2$ norm of 0.5.

# %% tags=["hide-input", "nbval-ignore-output"]
table = {
    (path.stem, type(noise).__name__): {
        "prediction": label_names[certificate.label[row]],
        "ℓ1": f"{certificate.l1[row]:.3f}",
        "ℓ2": f"{certificate.l2[row]:.3f}",
    }
    for row, path in enumerate(paths)
    for noise, certificate in certificates.items()
}
pd.DataFrame.from_dict(table, orient="index")

# %% [markdown]
# Each radius must follow from the counts above, by {prf:ref}`thm-gaussian` or {prf:ref}`thm-uniform`.

# %%
radius_formulas = {
    normal_uniform.normal: lambda p: sigma_n * norm.ppf(p),
    normal_uniform.uniform: lambda p: 2 * np.sqrt(3) * sigma_u * (p - 0.5),
}
for noise, certificate in certificates.items():
    selected_classes = certificate.evidence.components[0].get_selected_classes()
    for row, selected_class in enumerate(selected_classes):
        test = binomtest(
            counts[noise][row, selected_class], n, alternative="greater"
        )
        p = max(test.proportion_ci(1 - alpha).low, 0.5)
        assert np.isclose(certificate.l1[row], radius_formulas[noise](p))
for noise, votes in counts.items():
    assert np.all(votes.sum(1) == n)
    print(f"{noise}: {', '.join(label_names[labels[noise]])}")

# %% [markdown]
# A certificate says that a prediction is stable. It does not say that the prediction is correct. At the default settings, the model
# labels the cat a frog, and that error is certified. So are its labels for the two out-of-distribution pictures.
# A smoothed classifier abstains when no class has a large probability, not when the input is unfamiliar.
# The [second paper's classifier](../abstention/algorithm_1) abstains far from its training data.
#
# ## What to try
#
# - Set `n = 5000`. Which radii grow most, and why?
# - Set `sigma = 1.0`, twice what the default model was trained with. Which classes receive the votes?
# - Point `photos` at a directory of your own.
#
# ## Credits
#
# The pictures are 32 × 32 reductions of sample images in scikit-image {cite:p}`walt2014`.
#
# | Picture | By | Terms |
# |---|---|---|
# | cat | Stefan van der Walt | CC0 |
# | coffee | Rachel Michetti, courtesy of Pikolo Espresso Bar | CC0 |
# | horse | Andreas Preuss | CC0 |
# | rocket | SpaceX | public domain |
