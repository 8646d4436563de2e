"""Rows of cells as aligned text, CSV or HTML, and the display form of a norm and of a radius."""

import csv
import html
import io
import math
from collections.abc import Iterable, Sequence

from paperlib.errors import sanitize_text

Table = list[list[str]]  # Rows of cells, starting with the header.
NORM_TITLES = {"l1": "ℓ1", "l2": "ℓ2", "linf": "ℓ∞"}


def format_radius(radius: float, min_decimals: int = 0) -> str:
    """Format `radius` as a decimal, or as a fraction such as 2/255 if it is one and has no short decimal."""
    pixel_levels = round(radius * 255) if radius < 1000 else 0
    # The tolerance allows for the six digits of a radius that is a JSON key.
    if round(radius, 4) != radius and math.isclose(radius * 255, pixel_levels, rel_tol=1e-5):
        return f"{pixel_levels}/255"
    if round(radius, min_decimals) == radius:
        return f"{radius:.{min_decimals}f}"
    return f"{radius:g}"


def format_text_table(table: Table) -> str:
    """Format `table` with left-aligned columns."""
    rows = [list(map(sanitize_text, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_csv_table(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows` as CSV. Numbers keep their full precision, and no text is read as a formula."""
    output = io.StringIO()
    # Quotes keep a name in one cell, whichever separator the spreadsheet expects.
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in rows:
        writer.writerow([_escape_formula(cell) if isinstance(cell, str) else cell for cell in row])
    return output.getvalue().rstrip("\n")


def escape_html(text: str) -> str:
    return html.escape(sanitize_text(text))


def format_html_table(escaped_table: Table) -> str:
    """Format a table whose cells are HTML already."""

    def format_row(row: list[str], tag: str = "td") -> str:
        cells = "".join(f"<{tag}>{cell}</{tag}>" for cell in row)
        return f"<tr>{cells}</tr>"

    header, *rows = escaped_table
    return f"<table>{format_row(header, 'th')}{''.join(map(format_row, rows))}</table>"


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    text = sanitize_text(text)
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text
