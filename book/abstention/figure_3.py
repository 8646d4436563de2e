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
# # Figure 3: bending the boundary only moves the risk
#
# Half of all random rays cross a linear decision boundary. Could a bent one do better? Figure 3 of {cite:t}`balcan2021`
# illustrates [Theorem 4.1](theorem_4_1) with three boundaries: one straight, and one bent each way. We bend ours at a
# corner, so that the attack's success probabilities have a closed form. This example is the book's own.
#
# ```{prf:proposition} A wedge
# :label: prop-wedge
# Let class A occupy a wedge of the plane with opening angle $\theta \in (0, 2\pi)$, and class B the rest. Take a point of
# each class on the wedge's axis of symmetry. A uniform ray from it reaches the other class with probability
#
# $$p_A = 1 - \frac{\theta}{2\pi}, \qquad p_B = \frac{\theta}{2\pi} .$$
#
# So $p_A + p_B = 1$, and one of them is at least $\tfrac12$. Where a ray succeeds with probability $p$, a uniform line
# succeeds with probability $\min(1, 2p)$.
# ```
#
# ```{prf:proof}
# Put the corner at the origin, and measure polar angles from the axis inside A, so that A is where the angle is below
# $\theta/2$. By symmetry, we may take the angle $\varphi$ of the ray's direction to be uniform on $(0, \pi)$.
#
# *Rays.* Along a ray, the polar angle changes monotonically and tends to $\varphi$. From A's point it rises from $0$, so
# the ray enters B exactly when $\varphi > \theta/2$. From B's point it falls from $\pi$, so the ray enters A exactly when
# $\varphi < \theta/2$. These events have the probabilities $p_A$ and $p_B$.
#
# *Lines.* A line is two rays, at angles $\varphi$ and $\pi - \varphi$. The successful angles form an interval of length
# $p\pi$ at one end of $(0, \pi)$, so the second ray adds its mirror image at the other end. Their union has length
# $\min(\pi, 2p\pi)$.
# ```

# %% tags=["parameters"]
opening = 90.0  # angle of the wedge, in degrees
distance = 1.0  # from the corner to each of the two points
draws = 4000  # random directions
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np

from paperbook import pages
from paperlib.abstention.subspaces import random_subspaces

pages.begin(globals())
assert 0 < opening < 360, f"set opening in (0, 360) degrees, got {opening=}"
assert distance > 0, f"set distance above 0, got {distance=}"

# %% [markdown]
# ## A Monte Carlo check
#
# Points of the plane are complex numbers here. The simulation uses only the classifier, and none of the proof. It
# classifies points along each ray, at geometrically growing distances, and tests for a change of label.

# %%
step_lengths = distance * np.geomspace(0.01, 1e8, 30)
test_points = {"A": distance, "B": -distance}
directions = random_subspaces(draws, 2, 1, seed)[..., 0] @ [1, 1j]


def is_class_a(z, degrees):
    return np.abs(np.angle(z, deg=True)) < degrees / 2


def attack_rays(x, rays, degrees):
    """Return whether each ray from x reaches the other class."""
    ray_points = x + np.outer(rays, step_lengths)
    return (is_class_a(ray_points, degrees) != is_class_a(x, degrees)).any(1)


ray_rates = {}
for class_name, p in [("A", 1 - opening / 360), ("B", opening / 360)]:
    x = test_points[class_name]
    ray_successes = attack_rays(x, directions, opening)
    line_successes = ray_successes | attack_rays(x, -directions, opening)
    ray_rates[class_name] = ray_successes.mean()
    print(f"success rate from {class_name}:")
    print(f"  rays  {ray_successes.mean():.3f} (exactly {p:.3f})")
    print(f"  lines {line_successes.mean():.3f} (exactly {min(1, 2 * p):.3f})")

    assert pages.is_count_consistent(ray_successes.sum(), draws, p)
    assert pages.is_count_consistent(line_successes.sum(), draws, min(1, 2 * p))
pages.verdict(
    "checked numerically",
    "Bending a decision boundary to protect one class leaves the other vulnerable.",
    source="abstention",
    location="§4, Figure 3",
    ours=f"At a wedge of {opening:g}°, a random ray succeeds with rate "
    f"{ray_rates['A']:.3f} from inside and {ray_rates['B']:.3f} from outside. The "
    "exact probabilities sum to 1.",
    note="The figure is a sketch, and the wedge is the book's example.",
)

# %% [markdown]
# As controls, the simulation must reject two misreadings at a right angle: that half of the rays succeed against *every*
# class, and that a line is no better than a ray.

# %%
control_rays = random_subspaces(2000, 2, 1, seed)[..., 0] @ [1, 1j]
ray_successes = attack_rays(test_points["B"], control_rays, 90)
line_successes = ray_successes | attack_rays(test_points["B"], -control_rays, 90)

assert ray_successes.mean() < 0.5
assert not pages.is_count_consistent(ray_successes.sum(), 2000, 1 / 2)
assert not pages.is_count_consistent(line_successes.sum(), 2000, 1 / 4)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Three boundaries: bent around class A, straight, and bent around class B. A fan of rays surrounds a point of each class, with successful rays solid. Most rays succeed against the enclosed class, few against the other, and half against each at the straight boundary."}}
figure, panels = plt.subplots(1, 3, figsize=(7.5, 3.4))
plotted_rays = np.exp(2j * np.pi * (np.arange(24) + 0.5) / 24)
style_by_success = {
    True: {"color": "black", "linewidth": 1.2},
    False: {"color": "grey", "linewidth": 0.9, "linestyle": ":"},
}
limits = (-1.8 * distance, 1.8 * distance)
for axes, degrees in zip(panels, (opening, 180, 360 - opening), strict=True):
    arc = 4 * distance * np.exp(1j * np.radians(degrees) * np.linspace(-0.5, 0.5))
    wedge = np.r_[0, arc]
    axes.set_facecolor(("C1", 0.12))
    axes.fill(wedge.real, wedge.imag, facecolor=("C0", 0.3), edgecolor="black")
    captions = []
    for class_name, x in test_points.items():
        successes = attack_rays(x, plotted_rays, degrees)
        for ray, is_success in zip(plotted_rays, successes, strict=True):
            ends = x + distance * ray * np.array([0.2, 0.6])
            axes.plot(ends.real, ends.imag, **style_by_success[bool(is_success)])
        axes.text(x, 0, class_name, ha="center", va="center", weight="bold")
        success_rate = attack_rays(x, directions, degrees).mean()
        captions.append(f"$p_{class_name}$ = {success_rate:.0%}")
    axes.set(xlim=limits, ylim=limits, aspect="equal", xticks=[], yticks=[])
    axes.set(title=f"θ = {degrees:g}°", xlabel=",  ".join(captions[::-1]))
    axes.spines[:].set_visible(True)
axes.plot([], [], label="reaches the other class", **style_by_success[True])
axes.plot([], [], label="stays in its class", **style_by_success[False])
figure.legend(loc="outside lower center", ncols=2)
plt.show()

# %% [markdown]
# Against rays, one class's gain is exactly the other's loss. Against the whole lines of the [threat model](threat_model),
# the attack on the enclosed class succeeds almost surely. The remedy is to leave most of the space unlabelled, as
# [Algorithm 1](algorithm_1) does.
#
# ## What to try
#
# - Set `opening = 10`. How robust is B, and how robust is A?
# - Set `distance = 1000`. Why does a wide margin change nothing?
