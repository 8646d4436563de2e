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
# # Tutorial: from a loss to a table
#
# You have an idea for a training loss. This page trains it and a baseline at two noise levels with several seeds, certifies every
# model, and ends with the LaTeX table and the plot for a paper. It uses scikit-learn's 8 × 8 digits, so it runs in seconds on a CPU.

# %% tags=["parameters"]
sigma = 0.25  # the lower noise level; the higher one is twice this
beta = 3.0  # the weight of the regularizer
seeds = 2  # training runs per method and noise level
epochs = 10
n = 1000  # noise samples per image; papers use 100,000
images = 100  # evenly spaced test images

# %% tags=["hide-cell"]
from paperbook import pages  # The book's check of parameters. Your copy needs none.

pages.begin(globals())

# %% [markdown]
# ## Write the loss
#
# A loss is a function of `(model, images, labels)` that adds its own noise and returns a scalar. The baseline is cross-entropy on one
# noisy copy of each image, as in {cite:t}`cohen2019`. Our example draws two copies, and also penalizes the squared distance between
# their softmax outputs, since a certified radius grows as the predictions under noise agree.

# %%
from torch import nn
from torch.nn.functional import cross_entropy

import paperlib


def create_losses(noise):
    def compute_baseline_loss(model, images, labels):
        return cross_entropy(model(noise.add_to(images)), labels)

    def compute_agreement_loss(model, images, labels):
        first = model(noise.add_to(images))
        second = model(noise.add_to(images))
        penalty = (first.softmax(1) - second.softmax(1)).square().sum(1).mean()
        error = (cross_entropy(first, labels) + cross_entropy(second, labels)) / 2
        return error + beta * penalty

    return {"Baseline": compute_baseline_loss, "Agreement": compute_agreement_loss}


def create_model():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)
    )


# %% [markdown]
# ## Train and certify
#
# `train_model` takes a function that builds the model, so that `seed` fixes the initial weights too. In place of `"digits"`, both
# calls take a `Dataset`, a `DataLoader`, a pair of arrays or [a path](own_data), with pixels in $[0, 1]$.

# %%
results = {"Baseline": [], "Agreement": []}
histories = {}
for noise in [paperlib.Gaussian(sigma), paperlib.Gaussian(2 * sigma)]:
    for name, loss in create_losses(noise).items():
        for seed in range(seeds):
            training = paperlib.train_model(
                create_model,
                "digits",
                loss,
                epochs=epochs,
                seed=seed,
                progress=False,
            )
            smoothed = paperlib.Smoothed(training.model, noise, progress=False)
            evaluation = smoothed.evaluate(
                "digits", n, image_count=images, seed=seed
            )
            results[name].append(evaluation)
        histories[f"{name}, {noise}"] = training.history

# %% [markdown]
# Check the training curves before the certificates. These are from the last seed, and the validation images have the training noise.

# %% mystnb={"image": {"alt": "Loss, validation accuracy and learning rate against the epoch, for both methods at both noise levels."}}
figure = paperlib.plot_training_history(histories)

# %% [markdown]
# ## Print the table
#
# The results of one method at one σ share a row, as the mean ± the standard deviation over seeds. Each column with a number is the
# **certified accuracy** at that $\ell_2$ radius: the percentage of images that are correct with at least that radius. The **average
# certified radius** (ACR) counts 0 for the incorrect ones.

# %% tags=["nbval-ignore-output"]
radii = [0, 0.25, 0.5, 0.75]
print(paperlib.format_results_table(results, radii=radii).partition("\n\n")[0])

# %% [markdown]
# The LaTeX needs `booktabs`, and has the largest mean at each σ in bold. Its comments give what the caption needs: the images, the
# guarantee, `n` and α.

# %% tags=["nbval-ignore-output"]
latex = paperlib.format_results_table(results, "latex", radii=radii)
print(latex)

assert latex.count(r"\midrule") == 2  # One block for each σ.
for evaluations in results.values():
    mean_acr = sum(evaluation.acr() for evaluation in evaluations[:seeds]) / seeds
    assert f"{mean_acr:.3f}" in latex

# %% [markdown]
# ## Plot the envelope
#
# More noise certifies larger radii at a lower accuracy. So papers plot each method's **envelope**, the best certified accuracy over σ at
# each radius. It is the thick line, over a thin line for each σ. `figure.savefig("curves.pdf")` writes it.

# %% mystnb={"image": {"alt": "Certified accuracy against l2 radius for both methods. Each has a thin curve for each noise level and a thick envelope."}}
figure = paperlib.plot_certified_accuracy(results)

# %% [markdown]
# ## Before you claim an improvement
#
# - Bold marks the larger mean, however small the gap. The default settings have too few seeds and images to rank these two losses.
# - The example has twice the baseline's forward passes. Set `beta = 0` to see what the second copy gives without the regularizer.
# - Tune `beta` with `evaluate(..., split="validation")`, and use the test images once.
# - `n` caps the radius, so compare at equal `n`.
#
# `evaluation.save("ours-seed-0")` keeps a result. [Put results in a paper](results) shows how to compare saved runs with other authors'
# certification logs.
