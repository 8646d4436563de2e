"""The command `paperlib report`."""

__lazy_modules__ = [
    "paperlib.reporting.comparison",
    "paperlib.reporting.comparison_table",
    "paperlib.reporting.formatters",
    "paperlib.reporting.history",
    "paperlib.reporting.plot_files",
    "paperlib.reporting.summary",
    "paperlib.smoothing.certificate_options",
    "paperlib.storage.files",
]

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from paperlib.cli.certify import BoxOption, ExactL2Option, TwoClassOption
from paperlib.errors import PaperlibError
from paperlib.reporting.comparison import Comparison
from paperlib.reporting.comparison_table import format_comparison
from paperlib.reporting.formatters import FORMATTERS, format_latex
from paperlib.reporting.history import format_histories, is_training_run, read_history
from paperlib.reporting.plot_files import check_plot_path, create_plot_file
from paperlib.reporting.summary import (
    ReportEntry,
    apply_options,
    get_default_radii,
    resolve_names,
    resolve_run_directory,
    summarize_entries,
)
from paperlib.smoothing.certificate_options import CertificateOptions
from paperlib.storage.files import check_output_path, write_atomically
from paperlib.utils.parsing import parse_radii
from paperlib.utils.validation import check_choice


def report(
    paths: Annotated[
        list[Path],
        Argument(metavar="RUN_OR_TSV...", help="Run directories or certification logs, or else training runs."),
    ],
    output_format: Annotated[
        str | None, Option("--format", help="The output format: text, json, csv, latex or html. [default: text]")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="The same as --format json. Several paths give a list. [default: text]")
    ] = False,
    table: Annotated[
        bool,
        Option(
            "--table",
            help="Print one table of σ, method, ACR and certified accuracy, on the common images. Paths with the "
            "same --name and σ are averaged, and --plot draws each name's best over σ.",
        ),
    ] = False,
    name: Annotated[
        list[str] | None, Option(help="The display name of a path. Repeat it for each. [default: from the path]")
    ] = None,
    latex_names: Annotated[bool, Option("--latex-names", help="Read each --name as LaTeX, and not as text.")] = False,
    sigma: Annotated[
        list[float] | None,
        Option(help="For --table, the σ of the logs. Give it once, or once for each log. [default: unknown]"),
    ] = None,
    radii: Annotated[
        str | None,
        Option(help="The radii of the certified accuracy, such as 0,0.5 or 2/255. [default: 0.25,0.5,…,2 in ℓ2]"),
    ] = None,
    norm: Annotated[
        str,
        Option(
            help="The radius of --table and --export: l2, l1 or linf, or one such as constant_l2. With linf, every "
            "report includes ℓ∞."
        ),
    ] = "l2",
    two_class: TwoClassOption = False,
    box: BoxOption = False,
    exact_l2: ExactL2Option = False,
    plot: Annotated[
        Path | None, Option(help="Draw the curves into this new .pdf, .svg or .png file. [default: none]")
    ] = None,
    export: Annotated[
        Path | None, Option(help="Write one run to this new file, as a certification log. [default: none]")
    ] = None,
) -> None:
    """Recompute accuracy, ACR and certified accuracy, and compare runs and logs. Show a training run's history."""
    if as_json and output_format not in (None, "json"):
        raise PaperlibError("give --json or --format, not both")
    output_format = check_choice("--format", output_format or ("json" if as_json else "text"), FORMATTERS)
    check_plot_path(plot)
    check_output_path(export, "--export")
    if export and len(paths) > 1:
        raise PaperlibError(f"--export writes one run, but got {len(paths)}")
    if export and export == plot:
        raise PaperlibError(f"--plot and --export must be different files, got {plot} for both")
    if sigma and not table:
        raise PaperlibError("--sigma needs --table, which is the only report with a column for σ")
    if latex_names and not name:
        raise PaperlibError("--latex-names needs a --name for each path, got none")
    paths = [resolve_run_directory(path) for path in paths]
    names = resolve_names(paths, name or ())
    radius_values = None if radii is None else parse_radii("--radii", radii)
    options = CertificateOptions(two_class, box, exact_l2)

    if all(map(is_training_run, paths)):
        if table or export or radii or norm != "l2" or options.enabled_names:
            raise PaperlibError(
                f"{paths[0]} is a run of `train`, which holds no votes: it takes no option about certificates"
            )
        print(_report_histories(paths, names, output_format, plot, latex_names))
        return
    entries = apply_options([ReportEntry.open(path) for path in paths], options, norm)
    exported_log = entries[0].format_log(norm) if export else ""
    if table:
        comparison = Comparison.from_entries(list(zip(names, _assign_log_sigmas(entries, sigma), strict=True)), norm)
        output = format_comparison(comparison, output_format, radius_values, latex_names)
        if plot:
            _write_comparison_plot(plot, comparison, latex_names)
    else:
        if norm.endswith("linf") and not any("linf" in entry.metrics.radii for entry in entries):
            raise PaperlibError(f"--norm {norm} needs a certification run or a log in ℓ∞, got neither")
        summaries = summarize_entries(entries, names, radius_values or get_default_radii(norm))
        output = (
            format_latex(summaries, latex_names) if output_format == "latex" else FORMATTERS[output_format](summaries)
        )
        if plot:
            _write_entry_plot(plot, names, entries, latex_names)
    if export:
        write_atomically(export, exported_log.encode())
    print(output)


def _assign_log_sigmas(entries: list[ReportEntry], sigmas: Sequence[float] | None) -> list[ReportEntry]:
    """Give each log among `entries` its value of --sigma."""
    if not sigmas:
        return entries
    log_count = sum(entry.log is not None for entry in entries)
    if not log_count or len(sigmas) not in (1, log_count):
        raise PaperlibError(
            f"give --sigma once, or once for each log, since a run records its own: got {len(sigmas)} "
            f"for {log_count} logs"
        )
    remaining_sigmas = cycle(sigmas)
    return [entry.with_log_sigma(next(remaining_sigmas)) if entry.log else entry for entry in entries]


# The next three import `plots` only on use: matplotlib is optional, and Python before 3.15 ignores __lazy_modules__.
def _report_histories(
    paths: list[Path], names: list[str], output_format: str, plot_path: Path | None, latex_names: bool
) -> str:
    """Return the formatted histories of training runs, and plot them if `plot_path` is set."""
    histories = {name: read_history(path) for name, path in zip(names, paths, strict=True)}
    if len(histories) < len(paths):
        raise PaperlibError("training runs need a different --name for each path")
    output = format_histories(histories, output_format)
    if plot_path:
        from paperlib.reporting import plots

        with create_plot_file(plot_path) as figure:
            plots.plot_histories(histories, latex_names=latex_names, figure=figure)
    return output


def _write_comparison_plot(path: Path, comparison: Comparison, latex_names: bool) -> None:
    from paperlib.reporting import plots

    with create_plot_file(path) as figure:
        plots.plot_comparison(comparison, latex_names=latex_names, figure=figure)


def _write_entry_plot(path: Path, names: list[str], entries: list[ReportEntry], latex_names: bool) -> None:
    from paperlib.reporting import plots

    curves = {name: entry.metrics for name, entry in zip(names, entries, strict=True)}
    if len(curves) < len(entries):
        raise PaperlibError("a plot needs a different --name for each path, or --table to combine them")
    for name, metrics in curves.items():
        if not metrics.radii:
            raise PaperlibError(f"{name} holds predictions, which have no radius to plot")
    with create_plot_file(path) as figure:
        plots.plot_certified_accuracy(curves, latex_names=latex_names, figure=figure)
