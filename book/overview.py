"""Draw the figure on the front page and in the README: `python book/overview.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from scipy.ndimage import gaussian_filter

from paperbook.simulation import create_half_space
from paperlib import AbstainingNeighbors, Gaussian, Smoothed
from paperlib.abstention.subspaces import random_subspaces
from paperlib.reporting import plots

GRID_STEP = 0.02
# The grid is wider than the view, so that its edges do not bend the blurred boundary.
TICKS = np.arange(-4, 4, GRID_STEP)
GRID = np.stack(np.meshgrid(TICKS, TICKS), -1).reshape(-1, 2)
CLASS_NAMES = ("A", "B")
CLASS_MARKERS = ("o", "^")
OUTPUT_PATH = Path(__file__).parent / "_static" / "overview.png"


class HorizontalWarp(torch.nn.Module):
    """Shift x by a function of y, which makes a straight boundary irregular."""

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        x, y = points.unbind(1)
        shift = 0.3 * torch.cos(11 * y) - 0.25 * torch.sin(2 * y) - 0.12 * y**2
        return torch.stack([x + shift, y], 1)


def predict_labels(model: torch.nn.Module, points: np.ndarray) -> np.ndarray:
    return model(torch.tensor(points, dtype=torch.float32)).argmax(1).numpy()


def smooth_grid(values: np.ndarray, sigma: float = GRID_STEP) -> np.ndarray:
    """Convolve `values` on GRID with a Gaussian. The default only antialiases."""
    image = values.reshape(len(TICKS), -1).astype(float)
    return gaussian_filter(image, sigma / GRID_STEP)


def draw_regions(axes: Axes, grid_labels: np.ndarray) -> None:
    """Shade each class's decision region. Abstentions stay white."""
    for index in range(len(CLASS_NAMES)):
        region = smooth_grid(grid_labels == index)
        color = f"C{index}"
        axes.contourf(TICKS, TICKS, region, [0.5, 1.5], colors=color, alpha=0.17)


def draw_boundary(axes: Axes, probabilities: np.ndarray, label: str) -> None:
    """Draw the contour on which `probabilities` equals 1/2."""
    axes.contour(TICKS, TICKS, probabilities, [0.5], colors="0.35", linestyles="--")
    axes.plot([], [], "--", color="0.35", label=label)


def draw_points(
    axes: Axes, points: np.ndarray, class_index: int, size: float, label: str
) -> None:
    marker = CLASS_MARKERS[class_index]
    color = f"C{class_index}"
    axes.plot(*points.T, marker, color=color, ms=size, mew=0, label=label)


def draw_smoothing_panel(axes: Axes) -> None:
    """Draw a base classifier, noise samples at the origin, and the certified disc."""
    model = torch.nn.Sequential(HorizontalWarp(), create_half_space(0.75))
    noise = Gaussian(0.5)
    smoothed = Smoothed(model, noise, progress=False)
    certificate = smoothed.certify(torch.zeros(1, 2), seed=0)
    radius = certificate.l2.item()
    base_labels = predict_labels(model, GRID)
    probabilities_of_b = smooth_grid(base_labels, noise.sigma)
    is_in_disc = np.linalg.norm(GRID, axis=1) < radius
    # The disc has adversarial examples for the base classifier only.
    assert certificate.label.item() == 0
    assert base_labels[is_in_disc].any()
    assert probabilities_of_b.ravel()[is_in_disc].max() < 0.5

    draw_regions(axes, base_labels)
    samples = noise.sample((300, 2), 0)
    sample_labels = predict_labels(model, samples)
    for index, name in enumerate(CLASS_NAMES):
        class_samples = samples[sample_labels == index]
        label = f"{len(class_samples) / len(samples):.0%} vote {name}"
        draw_points(axes, class_samples, index, size=2.8, label=label)
    draw_boundary(axes, probabilities_of_b, "where the majority changes")
    circle_style = {"fill": False, "color": "black", "linewidth": 1.6, "zorder": 3}
    axes.add_patch(plt.Circle((0, 0), radius, **circle_style))
    axes.plot([], [], color="black", label=f"certified radius, {radius:.2f}")
    axes.set(title="Smoothing: any direction, a short way")
    axes.set(xlim=(-1.8, 2.2), ylim=(-1.3, 1.3))


def draw_abstention_panel(axes: Axes) -> None:
    """Draw a nearest-neighbor classifier that abstains, and a random attack line."""
    rng = np.random.default_rng(3)
    labels = np.arange(40) % 2
    centers = np.array([[0.0, -0.05], [2.0, -0.4]])
    points = centers[labels] + rng.normal(0, 0.2, (len(labels), 2))
    abstaining = AbstainingNeighbors(tau=0.22).fit(points, labels)
    non_abstaining = AbstainingNeighbors().fit(points, labels)
    subspaces = random_subspaces(1, n2=2, seed=10)
    line = np.linspace(-4, 4, 801)[:, None] * subspaces[0].T
    # The line has adversarial examples for the non-abstaining classifier only.
    assert abstaining.predict([[0, 0]]).item() == 0
    assert abstaining.tau < abstaining.critical_tau([[0, 0]], [0], subspaces).item()
    assert non_abstaining.predict(line).any()

    draw_regions(axes, abstaining.predict(GRID))
    for index, name in enumerate(CLASS_NAMES):
        label = f"training points of {name}"
        draw_points(axes, points[labels == index], index, size=3.6, label=label)
    region_of_b = smooth_grid(non_abstaining.predict(GRID))
    draw_boundary(axes, region_of_b, "boundary if it must answer")
    axes.plot(*line.T, color="black", label="the adversary's line")
    note = "star: the input\nwhite: no answer"
    axes.text(0.03, 0.96, note, va="top", size="small", transform=axes.transAxes)
    axes.set(title="Abstention: a random line, any distance")
    axes.set(xlim=(-1.1, 2.9), ylim=(-1.2, 1.4))


def main() -> None:
    plots.apply_style()
    figure, panels = plt.subplots(1, 2, figsize=(8, 3))
    draw_smoothing_panel(panels[0])
    draw_abstention_panel(panels[1])
    for axes in panels:
        axes.plot(0, 0, "*", color="white", mec="black", mew=1, ms=13, zorder=4)
        axes.set(aspect="equal", xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="0.7")
        axes.legend(
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            ncols=2,
            markerscale=1.7,
            columnspacing=0.8,
            handletextpad=0.4,
        )
    figure.savefig(OUTPUT_PATH, dpi=150, facecolor="white")


if __name__ == "__main__":
    main()
