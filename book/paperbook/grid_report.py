"""The one-file report of a grid: its certificates in one table, then the page's text with every output side by side."""

import base64
import io
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from nbformat import NotebookNode

from paperbook.offline_html import render_document, render_markdown
from paperbook.page_execution import find_error
from paperbook.parameter_grid import Point, format_point
from paperlib.reporting import plots
from paperlib.reporting.formatters import format_html
from paperlib.reporting.summary import ReportEntry, summarize_entries

_STYLE = """
body { font: 16px/1.55 system-ui, sans-serif; margin: 2em min(2em, 4vw); color: #222; background: white }
table { border-collapse: collapse; border: 0; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: .2em .8em; border: 0; border-bottom: 1px solid #ddd; text-align: left }
header { padding: .1em 1em; background: #eaf3fa; border-left: 4px solid #0173b2 }
blockquote { margin: 1em 0; padding: .1em 1em; background: #f6f6f6; border-left: 4px solid #de8f05 }
.prose { max-width: 48em }
.prose, .certificates { overflow-x: auto }
.row { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(34em, 100%), 1fr)); gap: 1.5em; margin: 1em 0 }
.row > div { overflow-x: auto; font-size: 13px; border-top: 2px solid #0173b2 }
pre { white-space: pre-wrap } img { max-width: 100% } .error { color: #b00020 }
"""
_MAX_CURVES = 8


def render_report(page: Path, points: Sequence[Point], notebooks: Sequence[NotebookNode]) -> str:
    """Return the HTML that compares `notebooks`, which are `page` executed at each of `points`."""
    varied_names = [name for name in points[0] if any(point[name] != points[0][name] for point in points)]
    labels = [format_point({name: point[name] for name in varied_names}) for point in points]
    fixed_values = format_point({name: value for name, value in points[0].items() if name not in varied_names})
    title = f"{page.stem}, rerun"
    sections = [
        f"<header><p><strong>{escape(title)}.</strong>",
        f"Compared: {escape(', '.join(varied_names))}." if varied_names else "",
        f"Throughout: {escape(fixed_values)}." if fixed_values else "",
        "Outputs, plots and verdicts are recomputed. Numbers in the text refer to the defaults.</p>",
    ]
    for label, notebook in zip(labels, notebooks, strict=True):
        if error := find_error(notebook):
            sections.append(f'<p class="error">{escape(f"Failed: {label or page.stem}. {error}")}</p>')
    sections.append("</header>")
    sections += _render_certificates(labels, notebooks)
    for cells in zip(*(notebook.cells for notebook in notebooks), strict=True):
        sections.append(_render_cells(labels, cells))
    return render_document(title, _STYLE, "\n".join(sections))


def _render_certificates(labels: Sequence[str], notebooks: Sequence[NotebookNode]) -> Iterator[str]:
    """Yield one table and one plot of the runs that a table page lists in its outputs' metadata."""
    entries = {
        "; ".join(filter(None, (label, row_name))): ReportEntry.open(Path(run_directory))
        for label, notebook in zip(labels, notebooks, strict=True)
        for cell in notebook.cells
        for output in cell.get("outputs", [])
        for row_name, run_directory in output.get("metadata", {}).get("paperlib", {}).get("runs", [])
    }
    if not entries:
        return
    # The page's own tables give these intervals, which also allow for the noise and the training seed.
    no_intervals = dict.fromkeys(("accuracy_interval", "acr_l1_interval", "acr_l2_interval"))
    summaries = [summary | no_intervals for summary in summarize_entries(list(entries.values()), list(entries))]
    yield f'<h2>All certificates</h2><div class="certificates">{format_html(summaries)}</div>'
    if len(entries) <= _MAX_CURVES:
        plots.apply_style()
        png = io.BytesIO()
        plots.plot_certified_accuracy({name: entry.metrics for name, entry in entries.items()}).savefig(png)
        alt_text = "Certified accuracy against radius, for each row above"
        yield _render_image(base64.b64encode(png.getvalue()).decode(), alt_text)


def _render_cells(labels: Sequence[str], cells: Sequence[NotebookNode]) -> str:
    """Render the same cell of every notebook: its prose once, or its outputs side by side."""
    if cells[0].cell_type == "markdown":
        return f'<div class="prose">{render_markdown(cells[0].source)}</div>'
    alt_text = cells[0].metadata.get("mystnb", {}).get("image", {}).get("alt", "The page's figure")
    outputs = ["".join(_render_output(output, alt_text) for output in cell.get("outputs", [])) for cell in cells]
    if not any(outputs):
        return ""
    headings = [f"<h3>{escape(label)}</h3>" if label else "" for label in labels]
    columns = (f"<div>{heading}{output}</div>" for heading, output in zip(headings, outputs, strict=True))
    return f'<div class="row">{"".join(columns)}</div>'


def _render_output(output: NotebookNode, alt_text: str) -> str:
    if output.output_type == "error":
        return f'<pre class="error">{escape(f"{output.ename}: {output.evalue}")}</pre>'
    data = output.get("data", {})
    if "image/png" in data:
        return _render_image(data["image/png"], alt_text)
    if "text/html" in data:
        # pandas has escaped the text in its tables, and the document's policy lets nothing here run or load.
        return data["text/html"]
    for mime_type in ("text/markdown", "text/latex"):
        if mime_type in data:
            return render_markdown(data[mime_type])
    return f"<pre>{escape(output.get('text') or data.get('text/plain', ''))}</pre>"


def _render_image(base64_png: str, alt_text: str) -> str:
    return f'<img alt="{escape(alt_text)}" src="data:image/png;base64,{escape(base64_png)}">'
