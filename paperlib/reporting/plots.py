"""The book's plotting style, and the plots of certified accuracy, training and abstention.

Each plot draws into the empty `figure`. Without one, it asks pyplot for a figure, which a notebook then displays.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.mathtext import MathTextParser
from matplotlib.ticker import MaxNLocator

from paperlib.errors import sanitize_text
from paperlib.reporting.comparison_table import format_sigmas
from paperlib.utils.stats import compute_lower_bound, compute_upper_bound
from paperlib.utils.typing import FloatArray

if TYPE_CHECKING:
    from paperlib.abstention.tradeoff import Tradeoff
    from paperlib.reporting.comparison import Comparison
    from paperlib.reporting.history import EpochRecords
    from paperlib.smoothing.metrics import CertificationMetrics


LINE_STYLES = ("-", "--", "-.", ":")  # So that colour is never the only cue.
_FIGURE_SIZE = (7.5, 3.4)
_RADIUS_LABELS = {"l1": r"$\ell_1$ radius", "l2": r"$\ell_2$ radius", "linf": r"$\ell_\infty$ radius"}
_MAX_SIDE_LEGEND_LENGTH = 20  # A legend with longer labels goes below the panels.


def apply_style() -> None:
    """Set matplotlib's process-wide style to the book's."""
    import seaborn as sns  # It is slow to import, and only the style needs it.

    rc_params = {"figure.figsize": _FIGURE_SIZE, "figure.dpi": 120, "figure.constrained_layout.use": True}
    sns.set_theme("paper", "ticks", "colorblind", font_scale=1.1, rc=rc_params | {"legend.frameon": False})
    matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "lines.linewidth": 1.6})


def plot_certified_accuracy(
    metrics_by_name: Mapping[str, "CertificationMetrics"],
    bands: bool = True,
    *,
    latex_names: bool = False,
    figure: Figure | None = None,
) -> Figure:
    """Plot certified accuracy against radius, one panel per norm. `bands` adds pointwise 95% intervals."""
    norms = [norm for norm in _RADIUS_LABELS if any(norm in metrics.radii for metrics in metrics_by_name.values())]
    figure = _prepare_figure(figure)
    [panels] = figure.subplots(1, len(norms), sharey=True, squeeze=False)
    lines = {}
    for axes, norm in zip(panels, norms, strict=True):
        radii = _create_radius_grid([metrics for metrics in metrics_by_name.values() if norm in metrics.radii], norm)
        for index, (name, metrics) in enumerate(metrics_by_name.items()):
            if norm not in metrics.radii:
                continue
            curve = metrics.certified_accuracy(norm, radii)
            image_count = len(metrics.correct)
            lines[name] = _draw_line(axes, radii, curve, index)
            if bands:
                counts = np.rint(curve * image_count)
                low = compute_lower_bound(counts, image_count, 0.025)
                high = compute_upper_bound(counts, image_count, 0.025)
                axes.fill_between(radii, low, high, color=f"C{index}", alpha=0.15, linewidth=0)
        axes.set(xlabel=_RADIUS_LABELS[norm], xlim=(0, radii[-1]))
    panels[0].set(ylabel="certified accuracy", ylim=(0, None))
    _add_legend(figure, [lines[name] for name in metrics_by_name], list(metrics_by_name), latex_names)
    return figure


def plot_comparison(
    comparison: "Comparison", envelope: bool = True, *, latex_names: bool = False, figure: Figure | None = None
) -> Figure:
    """Plot each row's mean certified accuracy, with a band of ± one standard deviation over its entries.

    With `envelope`, a method with several σ has a thin line for each, under a thick line for the best of them.
    """
    radii = _create_radius_grid([metrics for row in comparison.rows for metrics in row.metrics], comparison.norm)
    figure = _prepare_figure(figure)
    axes = figure.subplots()
    lines: list[Line2D] = []
    labels = []
    for name in comparison.names:
        rows = comparison.get_rows(name)
        has_envelope = envelope and len(rows) > 1
        title = f"{name} (understated)" if any(row.is_understated() for row in rows) else name
        for row in rows:
            curves = row.compute_certified_accuracies(radii)
            mean = curves.mean(axis=0)
            line = _draw_line(axes, radii, mean, len(lines))
            if len(curves) > 1:
                spread = curves.std(axis=0, ddof=1)
                axes.fill_between(radii, mean - spread, mean + spread, color=line.get_color(), alpha=0.15, linewidth=0)
            if has_envelope:
                line.set(linewidth=0.8, alpha=0.6)
            else:
                lines.append(line)
                labels.append(f"{title}, σ = {format_sigmas(row.sigmas)}" if row.sigmas else title)
        if has_envelope:
            line = _draw_line(axes, radii, comparison.compute_envelope(name, radii), len(lines))
            line.set(linewidth=2.2, zorder=3)
            lines.append(line)
            labels.append(f"{title}, best σ")
    xlabel = _RADIUS_LABELS[comparison.norm.removeprefix("constant_")]
    if comparison.norm.startswith("constant_"):
        xlabel += " of a constant answer"
    ylabel = f"certified accuracy ({comparison.image_count:,} images)"
    axes.set(xlabel=xlabel, xlim=(0, radii[-1]), ylabel=ylabel, ylim=(0, None))
    _add_legend(figure, lines, labels, latex_names)
    return figure


def plot_histories(
    histories: Mapping[str, "EpochRecords"], *, latex_names: bool = False, figure: Figure | None = None
) -> Figure:
    """Plot the loss, the validation accuracy where there is one, and the learning rate against the epoch."""
    all_records = [record for history in histories.values() for record in history]
    keys = [
        key
        for key in ("loss", "validation_accuracy", "learning_rate")
        if any(record[key] is not None for record in all_records)
    ]
    figure = _prepare_figure(figure)
    [panels] = figure.subplots(1, len(keys), squeeze=False)
    for axes, key in zip(panels, keys, strict=True):
        for index, history in enumerate(histories.values()):
            epochs = np.array([record["epoch"] for record in history])
            values = np.array([record[key] for record in history], dtype=float)  # None becomes NaN, a gap.
            line = _draw_line(axes, epochs, values, index)
            if len(history) == 1:
                line.set_marker("o")
        axes.set(xlabel="epoch", ylabel=key.replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if any(histories):
        _add_legend(figure, panels[0].lines, list(histories), latex_names, is_below=True)
    return figure


def plot_rates(tradeoff: "Tradeoff", tau: float | None = None, *, figure: Figure | None = None) -> Figure:
    """Plot the three rates against τ, and robust error against abstention. `tau` marks one threshold."""
    distances = tradeoff.distance[np.isfinite(tradeoff.distance)]
    critical_taus = tradeoff.critical[np.isfinite(tradeoff.critical)]
    # The critical thresholds have a long tail, which would squeeze the range where abstention changes.
    median_critical_tau = np.median(critical_taus) if len(critical_taus) else 0
    max_tau = 1.05 * max(distances.max(initial=0), median_critical_tau, tau or 0) or 1
    # Each rate is constant on the interval that ends at one of these thresholds.
    taus = np.unique(np.concatenate([[0, max_tau], distances, critical_taus]))
    figure = _prepare_figure(figure)
    rate_axes, tradeoff_axes = figure.subplots(1, 2)
    rates = {
        "abstention": tradeoff.abstention(taus),
        "robust error": tradeoff.robust_error(taus),
        "natural error": tradeoff.natural_error(taus),
    }
    lines = [_draw_line(rate_axes, taus, values, index) for index, values in enumerate(rates.values())]
    for line in lines:
        line.set_drawstyle("steps-pre")
    labels = list(rates)
    rate_axes.set(xlabel="threshold τ", xlim=(0, max_tau), ylabel="fraction of points", ylim=(-0.02, 1.02))
    thresholds = tradeoff.list_thresholds()
    _draw_line(tradeoff_axes, tradeoff.abstention(thresholds), tradeoff.robust_error(thresholds), 1)
    tradeoff_axes.set(xlabel="abstention", xlim=(-0.02, 1.02), ylabel="robust error", ylim=(-0.02, 1.02))
    if tau is not None:
        rate_axes.axvline(tau, color="black", linewidth=0.8)
        lines += tradeoff_axes.plot(tradeoff.abstention(tau), tradeoff.robust_error(tau), "o", color="black")
        labels.append(f"τ = {tau:.4g}")
    figure.legend(lines, labels, loc="outside lower center", ncols=len(labels))
    return figure


def _prepare_figure(figure: Figure | None) -> Figure:
    if figure is None:
        import matplotlib.pyplot as plt  # It selects a backend, which a command must not do.

        figure = plt.figure(figsize=_FIGURE_SIZE)
    figure.set_layout_engine("constrained")  # A legend outside the panels needs it.
    return figure


def _create_radius_grid(all_metrics: Sequence["CertificationMetrics"], norm: str) -> FloatArray:
    max_radius = max(metrics.radii[norm].max() for metrics in all_metrics)
    return np.linspace(0, 1.05 * max_radius or 1, 300)


def _draw_line(axes: Axes, x: np.ndarray, y: np.ndarray, style_index: int) -> Line2D:
    [line] = axes.plot(x, y, LINE_STYLES[style_index % len(LINE_STYLES)], color=f"C{style_index}")
    return line


def _add_legend(
    figure: Figure, lines: Sequence[Line2D], labels: Sequence[str], latex_names: bool, is_below: bool = False
) -> None:
    """Add a legend of users' names, outside the panels. One that goes below them makes the figure taller."""
    placeholders = ["-"] * len(lines)
    if is_below or max(map(len, labels)) > _MAX_SIDE_LEGEND_LENGTH:
        figure.set_figheight(figure.get_figheight() + 0.2 * len(labels))
        legend = figure.legend(lines, placeholders, loc="outside lower center")
    else:
        legend = figure.legend(lines, placeholders, loc="outside right center")
    # matplotlib would read a name's dollar signs as maths, and hide one that begins with an underscore.
    for text, label in zip(legend.texts, map(sanitize_text, labels), strict=True):
        text.set(text=label, parse_math=latex_names and _is_valid_mathtext(label))


def _is_valid_mathtext(text: str) -> bool:
    try:
        MathTextParser("path").parse(text)
    except ValueError:
        return False
    return True
