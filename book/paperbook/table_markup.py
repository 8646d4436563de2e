"""A narrow result table, in which each cell has a measured figure above its published one."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

# The styles are inline, because a notebook viewer has none of the site's style sheets.
_CELL_STYLE = (
    "padding: 0.3em 0.4em; text-align: left; vertical-align: top; white-space: normal; "
    "border-top: 1px solid rgba(128, 128, 128, 0.4)"
)
_CAPTION = "In each cell: our measurement ± half its 95% interval"
_PUBLISHED_CAPTION = ", and below it the paper's figure"


@dataclass(frozen=True)
class ResultRow:
    """A row's label, and one text per column in `measured`. `published` is empty if the paper has no such row."""

    label: str
    measured: Sequence[str]
    published: Sequence[str] = ()


def format_result_table(columns: Sequence[str], rows: Sequence[ResultRow]) -> dict[str, str]:
    """Return the table as a MIME bundle of HTML and plain text."""
    caption = _CAPTION
    if any(row.published for row in rows):
        caption += _PUBLISHED_CAPTION
    header = "".join(f'<th scope="col" style="{_CELL_STYLE}">{escape(name)}</th>' for name in ["row", *columns])
    html_lines = [
        '<table class="results" style="font-size: 0.85em; border-collapse: collapse; table-layout: auto">',
        f'<caption style="caption-side: top; text-align: left; color: inherit">{caption}.</caption>',
        f"<thead><tr>{header}</tr></thead><tbody>",
        *map(_format_html_row, rows),
        "</tbody></table>",
    ]
    text_lines = [_format_text_line("", columns)]
    for row in rows:
        text_lines += [row.label, _format_text_line("  measured", row.measured)]
        if row.published:
            text_lines.append(_format_text_line("  published", row.published))
    return {"text/html": "\n".join(html_lines), "text/plain": "\n".join(text_lines)}


def _format_html_row(row: ResultRow) -> str:
    cells = [f'<th scope="row" style="{_CELL_STYLE}; font-weight: normal">{escape(row.label)}</th>']
    for index, measured in enumerate(row.measured):
        content = escape(measured).replace("± ", "±&nbsp;")
        if row.published:
            content += f'<br><i class="published">paper {escape(row.published[index])}</i>'
        cells.append(f'<td style="{_CELL_STYLE}">{content}</td>')
    return f"<tr>{''.join(cells)}</tr>"


def _format_text_line(label: str, texts: Sequence[str]) -> str:
    return "".join(f"{text:16}" for text in [label, *texts]).rstrip()
