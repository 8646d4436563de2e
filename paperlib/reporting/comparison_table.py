"""The table that smoothing papers print, σ | method | ACR | certified accuracy by radius, in each format."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from paperlib.errors import sanitize_text
from paperlib.reporting.comparison import Comparison, ComparisonRow
from paperlib.reporting.latex import format_latex_comment, format_latex_name, format_latex_row
from paperlib.reporting.summary import ReportEntry, get_default_radii
from paperlib.reporting.tables import (
    NORM_TITLES,
    escape_html,
    format_csv_table,
    format_html_table,
    format_radius,
    format_text_table,
)
from paperlib.utils.typing import FloatArray
from paperlib.utils.validation import check_choice


@dataclass(frozen=True)
class _Cell:
    """The mean and the sample standard deviation of one figure over a row's entries."""

    mean: float
    standard_deviation: float | None  # None for a single entry.
    is_understated: bool
    scale: int
    decimals: int

    def format_number(self, value: float) -> str:
        return f"{value * self.scale:.{self.decimals}f}"

    def format_text(self, bold_template: str = "{}", plus_minus: str = "±", at_least: str = "≥") -> str:
        text = bold_template.format(self.format_number(self.mean))
        if self.is_understated:
            text = f"{at_least}{text}"
        if self.standard_deviation is not None:
            text += f" {plus_minus} {self.format_number(self.standard_deviation)}"
        return text


@dataclass(frozen=True)
class _TableRow:
    source: ComparisonRow
    cells: list[_Cell]  # The ACR, and then the certified accuracy at each radius.
    is_best: list[bool]

    def format_cells(self, bold_template: str = "{}", plus_minus: str = "±", at_least: str = "≥") -> list[str]:
        return [
            cell.format_text(bold_template if is_best else "{}", plus_minus, at_least)
            for cell, is_best in zip(self.cells, self.is_best, strict=True)
        ]


@dataclass(frozen=True)
class _Table:
    comparison: Comparison
    radii: Sequence[float]
    blocks: list[list[_TableRow]]  # One for each σ.
    latex_names: bool

    @property
    def rows(self) -> list[_TableRow]:
        return [row for block in self.blocks for row in block]

    @property
    def radius_titles(self) -> list[str]:
        return [format_radius(radius, min_decimals=2) for radius in self.radii]


def format_comparison(
    comparison: Comparison, output_format: str, radii: Sequence[float] | None = None, latex_names: bool = False
) -> str:
    """Format `comparison` as one table with notes. `latex_names` leaves the names unescaped in LaTeX."""
    format_table = _FORMATTERS[check_choice("format", output_format, _FORMATTERS)]
    radii = list(dict.fromkeys(radii or (0.0, *get_default_radii(comparison.norm))))
    blocks = [_build_block(list(rows), radii) for _, rows in groupby(comparison.rows, lambda row: row.sigmas)]
    return format_table(_Table(comparison, radii, blocks, latex_names))


def format_sigmas(sigmas: Sequence[float]) -> str:
    """Format a noise level, such as 0.50, or 0.60/0.65 for a hybrid whose components differ."""
    titles = [f"{sigma:.2f}" if round(sigma, 2) == sigma else f"{sigma:g}" for sigma in dict.fromkeys(sigmas)]
    return "/".join(titles) or "?"


def _build_block(rows: list[ComparisonRow], radii: Sequence[float]) -> list[_TableRow]:
    """Compute the rows of one σ. A column's best is its largest printed mean, if that is positive."""
    cell_rows = [_compute_cells(row, radii) for row in rows]
    printed_rows = [[float(cell.format_number(cell.mean)) for cell in cells] for cells in cell_rows]
    maxima = [max(column) for column in zip(*printed_rows, strict=True)]
    is_comparable = len(rows) > 1
    block = []
    for row, cells, values in zip(rows, cell_rows, printed_rows, strict=True):
        is_best = [is_comparable and 0 < value == maximum for value, maximum in zip(values, maxima, strict=True)]
        block.append(_TableRow(row, cells, is_best))
    return block


def _compute_cells(row: ComparisonRow, radii: Sequence[float]) -> list[_Cell]:
    def create_cell(values: FloatArray, radius: float | None, scale: int, decimals: int) -> _Cell:
        standard_deviation = float(values.std(ddof=1)) if len(values) > 1 else None
        return _Cell(float(values.mean()), standard_deviation, row.is_understated(radius), scale, decimals)

    acr_decimals = 5 if row.norm.endswith("linf") else 3
    cells = [create_cell(row.compute_acrs(), None, 1, acr_decimals)]
    for radius, accuracies in zip(radii, row.compute_certified_accuracies(radii).T, strict=True):
        cells.append(create_cell(accuracies, radius, 100, 1))
    return cells


def _list_notes(table: _Table, has_bold: bool) -> list[str]:
    """Return the sentences of a caption: the images, the notation, the guarantees, and each row's settings."""
    comparison = table.comparison
    entries = [entry for row in comparison.rows for entry in row.entries]
    images = f"{comparison.image_count:,} images"
    largest_count = max(len(entry.true_labels) for entry in entries)
    if largest_count > comparison.image_count:
        images = f"the {images} common to all results (the largest has {largest_count:,})"
    norm_title = NORM_TITLES[comparison.norm.removeprefix("constant_")]
    notes = [f"Average certified radius (ACR), and certified accuracy (%) at each {norm_title} radius, on {images}."]
    if len(entries) > len(comparison.rows):
        notes.append("± is the sample standard deviation over a row's runs.")
    if has_bold and any(any(row.is_best) for row in table.rows):
        notes.append("Bold marks the largest mean at each σ. It is not a significance test.")
    if any(cell.is_understated for row in table.rows for cell in row.cells):
        notes.append("≥ marks a figure that is understated, because sampling stopped at a list of radii.")
    if len({entry.result.run.config["data"]["fingerprint"] for entry in entries if entry.result}) > 1:
        notes.append("The runs read different copies or subsets of the data. Images are matched by index and label.")
    names_by_guarantee: dict[str, dict[str, None]] = {}
    for row in comparison.rows:
        for entry in row.entries:
            names_by_guarantee.setdefault(entry.describe_guarantee(comparison.norm), {})[row.name] = None
    for guarantee, names in names_by_guarantee.items():
        subject = f" of {', '.join(names)}" if len(names_by_guarantee) > 1 else ""
        notes.append(f"Guarantee{subject}: {guarantee}.")
    for row in comparison.rows:
        run_count = f", {len(row.entries)} runs" if len(row.entries) > 1 else ""
        notes.append(f"{row.name}, σ = {format_sigmas(row.sigmas)}{run_count}: {_describe_settings(row)}")
    return [sanitize_text(note) for note in notes]


def _describe_settings(row: ComparisonRow) -> str:
    def describe_entry(entry: ReportEntry) -> str:
        if entry.result:
            return entry.result.caption
        return "A log, whose n and data are unknown, with its radii as logged."

    return " ".join(dict.fromkeys(map(describe_entry, row.entries)))


def _describe_guarantees(row: ComparisonRow) -> str:
    return "; ".join(dict.fromkeys(entry.describe_guarantee(row.norm) for entry in row.entries))


def _format_text(table: _Table) -> str:
    rows = [[format_sigmas(row.source.sigmas), row.source.name, *row.format_cells()] for row in table.rows]
    body = format_text_table([["σ", "method", "ACR", *table.radius_titles], *rows])
    return "\n".join([body, "", *_list_notes(table, has_bold=False)])


def _format_html(table: _Table) -> str:
    rows = [
        [format_sigmas(row.source.sigmas), escape_html(row.source.name), *row.format_cells("<b>{}</b>")]
        for row in table.rows
    ]
    notes = "".join(f"<li>{escape_html(note)}</li>" for note in _list_notes(table, has_bold=True))
    return f"{format_html_table([['σ', 'method', 'ACR', *table.radius_titles], *rows])}\n<ul>{notes}</ul>"


def _format_latex(table: _Table) -> str:
    lines = [format_latex_comment(note) for note in _list_notes(table, has_bold=True)]
    lines += [
        r"% Requires \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{ll{'c' * (len(table.radii) + 1)}}}",
        r"\toprule",
        format_latex_row([r"$\sigma$", "Method", "ACR", *table.radius_titles]),
    ]
    for block in table.blocks:
        lines.append(r"\midrule")
        for row in block:
            sigma_title = format_sigmas(row.source.sigmas) if row is block[0] else ""
            cells = row.format_cells(r"\textbf{{{}}}", r"$\pm$", r"$\geq$")
            lines.append(format_latex_row([sigma_title, format_latex_name(row.source.name, table.latex_names), *cells]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _format_csv(table: _Table) -> str:
    columns = ["acr", *(f"certified_accuracy_{radius:g}" for radius in table.radii)]
    header = ["sigma", "name", "runs", "images", "norm"]
    header += [f"{column}{suffix}" for column in columns for suffix in ("", "_sd", "_understated")]
    rows: list[Sequence[object]] = [[*header, "guarantee", "caption"]]
    for row in table.rows:
        source = row.source
        counts = [len(source.entries), table.comparison.image_count]
        values = [value for cell in row.cells for value in (cell.mean, cell.standard_deviation, cell.is_understated)]
        descriptions = [_describe_guarantees(source), _describe_settings(source)]
        rows.append([format_sigmas(source.sigmas), source.name, *counts, source.norm, *values, *descriptions])
    return format_csv_table(rows)


def _format_json(table: _Table) -> str:
    comparison = table.comparison
    rows = []
    for row in table.rows:
        acr, *accuracies = row.cells
        rows.append(
            {
                "name": row.source.name,
                "sigmas": row.source.sigmas,
                "runs": len(row.source.entries),
                "acr": acr.mean,
                "acr_sd": acr.standard_deviation,
                "acr_understated": acr.is_understated,
                "certified_accuracy": [cell.mean for cell in accuracies],
                "certified_accuracy_sd": [cell.standard_deviation for cell in accuracies],
                "certified_accuracy_understated": [cell.is_understated for cell in accuracies],
                "guarantee": _describe_guarantees(row.source),
                "caption": _describe_settings(row.source),
            }
        )
    content = {
        "norm": comparison.norm,
        "images": comparison.image_count,
        "radii": table.radii,
        "rows": rows,
        "envelopes": {name: comparison.compute_envelope(name, table.radii).tolist() for name in comparison.names},
        "notes": _list_notes(table, has_bold=False),
    }
    return json.dumps(content, indent=1)


_FORMATTERS: dict[str, Callable[[_Table], str]] = {
    "text": _format_text,
    "json": _format_json,
    "csv": _format_csv,
    "latex": _format_latex,
    "html": _format_html,
}
