"""Tables and plots from Python. matplotlib is optional, so only a call to a plot imports it."""

__lazy_modules__ = ["paperlib.abstention.tradeoff", "paperlib.jobs.training_api"]

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paperlib.abstention.tradeoff import Tradeoff
from paperlib.errors import PaperlibError
from paperlib.jobs.evaluation import Evaluation
from paperlib.jobs.training_api import TrainingResult
from paperlib.reporting.comparison import Comparison
from paperlib.reporting.comparison_table import format_comparison
from paperlib.reporting.history import HISTORY_KEYS, EpochRecords, read_history
from paperlib.reporting.plot_files import require_plot_module
from paperlib.reporting.summary import ReportEntry, apply_options, resolve_run_directory
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.utils.parsing import parse_radii
from paperlib.utils.validation import check_bool, check_non_negative

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ResultSource = Evaluation | str | Path


def format_results_table(
    results: Mapping[str, ResultSource | Sequence[ResultSource]],
    output_format: str = "text",
    *,
    radii: Sequence[float | str] | None = None,
    norm: str = "l2",
    sigma: float | Mapping[Any, float] | None = None,
    two_class: bool = False,
    box: bool = False,
    exact_l2: bool = False,
    latex_names: bool = False,
) -> str:
    """Format the table σ | method | ACR | certified accuracy by radius, as `paperlib report --table` does.

    Every figure is on the images that all results have. Results with the same name and σ are repeats, such as seeds,
    and share a row of means ± sample standard deviations. Notes give the image count, the guarantee and the settings.

    Args:
        results: For each method's name, an `Evaluation`, the path of a run or of a log, or a list of them.
        output_format: "text", "latex" (for booktabs), "html", "csv" or "json". LaTeX and HTML have the best at each σ
            in bold.
        radii: The columns. Each is a number, or text such as "2/255". The default is 0 to 2 in steps of 0.25, or 0,
            1/255, 2/255, 4/255 and 8/255 in ℓ∞.
        norm: "l1", "l2" or "linf", or one of these after "constant_" for a hybrid's smaller radius.
        sigma: The σ of every log, or a dict from each log's path to its σ. Only a run records its own.
        two_class: Whether to recompute the runs with a bound on the runner-up class, as in `Smoothed.certify`.
        box: Whether to recompute the runs' ℓ1 radii for perturbed inputs in [0, 1], as in `Evaluation.with_options`.
        exact_l2: Whether to recompute the runs with the exact ℓ2 radius of uniform noise.
        latex_names: Whether the names are LaTeX source. By default they are text, and are escaped.

    Returns:
        The table with its notes, which are comments in LaTeX.

    Raises:
        PaperlibError: If the results have no common images, disagree on a label, or lack radii in `norm`, or if the
            repeats of one row differ in their settings.
    """
    comparison = _compare_results(results, norm, sigma, CertificateOptions.create(two_class, box, exact_l2))
    radius_values = None if radii is None else parse_radii("radii", radii)
    return format_comparison(comparison, output_format, radius_values, check_bool("latex_names", latex_names))


def plot_certified_accuracy(
    results: Mapping[str, ResultSource | Sequence[ResultSource]],
    *,
    norm: str = "l2",
    envelope: bool = True,
    sigma: float | Mapping[Any, float] | None = None,
    two_class: bool = False,
    box: bool = False,
    exact_l2: bool = False,
    latex_names: bool = False,
    figure: "Figure | None" = None,
) -> "Figure":
    """Plot certified accuracy against radius, for the rows of `format_results_table`.

    A row of repeats is drawn as its mean, with a band of ± one sample standard deviation.

    Args:
        results: For each method's name, an `Evaluation`, the path of a run or of a log, or a list of them.
        norm: The norm of the radii, as in `format_results_table`.
        envelope: Whether a method with several σ gets one thick line, the best of them at each radius. Otherwise each
            σ has its own legend entry.
        sigma: The σ of every log, or a dict from each log's path to its σ.
        two_class: As in `format_results_table`.
        box: As in `format_results_table`.
        exact_l2: As in `format_results_table`.
        latex_names: Whether the legend typesets the maths between a name's dollar signs.
        figure: An empty matplotlib figure to draw into. The default is a new one from pyplot.

    Returns:
        The figure.

    Raises:
        PaperlibError: If matplotlib is not installed, or as `format_results_table` does.
    """
    require_plot_module("matplotlib")
    from paperlib.reporting import plots

    comparison = _compare_results(results, norm, sigma, CertificateOptions.create(two_class, box, exact_l2))
    check_bool("latex_names", latex_names)
    return plots.plot_comparison(comparison, check_bool("envelope", envelope), latex_names=latex_names, figure=figure)


def plot_training_history(history: Any, *, latex_names: bool = False, figure: "Figure | None" = None) -> "Figure":
    """Plot the loss, the validation accuracy and the learning rate against the epoch.

    Args:
        history: A `TrainingResult`, its `history`, or the directory of a run of `paperlib train`. To compare several,
            a dict from names to any of these.
        latex_names: Whether the legend typesets the maths between a name's dollar signs.
        figure: An empty matplotlib figure to draw into. The default is a new one from pyplot.

    Returns:
        The figure.

    Raises:
        PaperlibError: If matplotlib is not installed, or `history` has no epoch.
    """
    require_plot_module("matplotlib")
    from paperlib.reporting import plots

    sources = history if isinstance(history, Mapping) and history else {"": history}
    histories = {str(name): _open_history(source) for name, source in sources.items()}
    return plots.plot_histories(histories, latex_names=check_bool("latex_names", latex_names), figure=figure)


def plot_tradeoff(tradeoff: Tradeoff, tau: float | None = None, *, figure: "Figure | None" = None) -> "Figure":
    """Plot the error and abstention rates against the threshold τ, and robust error against abstention.

    Args:
        tradeoff: The result of `AbstainingNeighbors.measure`, or the `tradeoff_` of an `AbstainingNeighborsCV`.
        tau: A finite threshold to mark, such as the selected one.
        figure: An empty matplotlib figure to draw into. The default is a new one from pyplot.

    Returns:
        The figure.

    Raises:
        PaperlibError: If matplotlib is not installed, or an argument is invalid.
    """
    require_plot_module("matplotlib")
    from paperlib.reporting import plots

    if not isinstance(tradeoff, Tradeoff):
        raise PaperlibError(f"tradeoff must be a Tradeoff, such as `measure` returns, got a {type(tradeoff).__name__}")
    return plots.plot_rates(tradeoff, None if tau is None else check_non_negative("tau", tau), figure=figure)


def _compare_results(results: object, norm: str, sigma: object, options: CertificateOptions) -> Comparison:
    if not isinstance(results, Mapping):
        raise PaperlibError(
            f"results must be a dict from names to evaluations or paths, got a {type(results).__name__}"
        )
    if not results:
        raise PaperlibError("results must have at least one method, got an empty dict")
    names = []
    entries = []
    for name, value in results.items():
        sources = value if isinstance(value, list | tuple) else [value]
        if not sources:
            raise PaperlibError(f"results[{name!r}] must have at least one evaluation or path, got none")
        names += [str(name)] * len(sources)
        entries += [_open_entry(name, source) for source in sources]
    entries = apply_options(_assign_log_sigmas(entries, sigma), options, norm)
    return Comparison.from_entries(list(zip(names, entries, strict=True)), norm)


def _open_entry(name: object, source: object) -> ReportEntry:
    if isinstance(source, Evaluation):
        return ReportEntry.from_result(source.result)
    if isinstance(source, str | Path):
        return ReportEntry.open(Path(source).expanduser())
    raise PaperlibError(f"results[{name!r}] must hold results of `evaluate` or paths, got a {type(source).__name__}")


def _assign_log_sigmas(entries: list[ReportEntry], sigma: Any) -> list[ReportEntry]:
    if sigma is None:
        return entries
    log_paths = [entry.path.resolve() for entry in entries if entry.log]
    if not log_paths:
        raise PaperlibError(f"sigma is only for logs, since a run records its own, got {sigma!r} and no log")
    sigma_by_path = dict.fromkeys(log_paths, sigma)
    if isinstance(sigma, Mapping):
        sigma_by_path = {Path(str(path)).expanduser().resolve(): value for path, value in sigma.items()}
    for path in sigma_by_path:
        if path not in log_paths:
            raise PaperlibError(f"each key of sigma must be the path of a log in results, got {path}")
    return [
        entry.with_log_sigma(sigma_by_path[entry.path.resolve()]) if entry.path.resolve() in sigma_by_path else entry
        for entry in entries
    ]


def _open_history(source: object) -> EpochRecords:
    if isinstance(source, str | Path):
        return read_history(resolve_run_directory(Path(source).expanduser()))
    if not isinstance(source, list | tuple):  # Checked first, since TrainingResult loads torch.
        if not isinstance(source, TrainingResult):
            raise PaperlibError(
                f"history must be a TrainingResult, its history or a run's path, got a {type(source).__name__}"
            )
        source = source.history
    if not source:
        raise PaperlibError("history must have at least one epoch, got none")
    for record in source:
        if not (isinstance(record, Mapping) and record.keys() >= set(HISTORY_KEYS)):
            raise PaperlibError(f"each epoch of history must be a dict of {', '.join(HISTORY_KEYS)}, got {record!r}")
    return source
