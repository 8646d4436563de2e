"""Directives that list the pages' verdicts, in the book's order.

- `ledger`: every verdict, with one section for each paper and one for the book's own claims.
- `ledger-main`: only the verdicts with `main=True`, without sections.
- `ledger-counts`: a table of the number of verdicts, by status and source.

They read the notebooks' stored outputs, which nbval compares with a fresh run.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nbformat
import yaml
from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util.docutils import SphinxDirective
from sphinx.util.nodes import make_refnode

from paperbook.verdicts import (
    SOURCE_NAMES,
    STATUS_COLORS,
    STATUSES,
    Verdict,
    parse_verdicts,
)

_TITLE = re.compile(r"^# (.+)$", re.MULTILINE)
_ANCHOR = re.compile(r'<div id="(verdict-\w+)"')
# Bootstrap's text-break wraps a long word. MathJax skips the other two classes.
_ENTRY_CLASSES = ["ledger-entry", "text-break", "tex2jax_ignore", "mathjax_ignore"]


@dataclass(frozen=True)
class Entry:
    """A verdict and the page that displays it."""

    page: str  # As in _toc.yml.
    page_title: str  # Up to its colon.
    verdict: Verdict


def list_notebook_pages(book_directory: Path) -> list[str]:
    """Return the pages of the table of contents that are notebooks."""
    toc = yaml.safe_load((book_directory / "_toc.yml").read_text(encoding="utf-8"))
    pages = [
        chapter["file"]
        for part in toc.get("parts", [toc])
        for chapter in part.get("chapters", [])
    ]
    return [page for page in pages if (book_directory / f"{page}.ipynb").exists()]


def read_entries(book_directory: Path, page: str) -> list[Entry]:
    """Return the verdicts in the stored outputs of `page`."""
    cells = nbformat.read(book_directory / f"{page}.ipynb", 4).cells
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    match = _TITLE.search(prose)
    title = match[1].partition(":")[0] if match else page
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return [Entry(page, title, verdict) for verdict in parse_verdicts(outputs)]


class _LedgerDirective(SphinxDirective):
    def group_entries(self) -> dict[str, list[Entry]]:
        """Return the entries of every page, by source."""
        self.env.note_reread()  # Any notebook may have changed, or be new.
        book_directory = Path(self.env.srcdir)
        groups: dict[str, list[Entry]] = {source: [] for source in SOURCE_NAMES}
        for page in list_notebook_pages(book_directory):
            for entry in read_entries(book_directory, page):
                groups[entry.verdict.source].append(entry)
        return groups

    def render_entry(self, entry: Entry) -> nodes.container:
        """Render one entry as stacked paragraphs, which fit any screen width."""
        verdict = entry.verdict
        link = pending_xref(
            "",
            nodes.inline(text=entry.page_title),
            refdomain="",
            reftype="ledger",
            reftarget=f"{entry.page}#{verdict.anchor}",
            refdoc=self.env.docname,
            refwarn=True,
        )
        self.set_source_info(link)
        header = _create_paragraph(
            _create_badge(verdict.status), f" {verdict.attribution} · ", link
        )
        header["classes"].append("small")
        paragraphs = [header, _create_paragraph(verdict.claim)]
        for label, text in verdict.list_details():
            detail = _create_paragraph(nodes.strong(text=f"{label}:"), f" {text}")
            detail["classes"].append("small")
            paragraphs.append(detail)
        for paragraph in paragraphs:
            paragraph["classes"].append("mb-1")
        classes = [*_ENTRY_CLASSES, "border-top", "py-2"]
        # is_div omits the class "container", to which Bootstrap gives side margins.
        return nodes.container("", *paragraphs, classes=classes, is_div=True)


class Ledger(_LedgerDirective):
    """Every verdict, in one section for each source that has any."""

    def run(self) -> list[nodes.Node]:
        sections: list[nodes.Node] = []
        for source, entries in self.group_entries().items():
            if not entries:
                continue
            title = f"{SOURCE_NAMES[source]}'s claims"
            section = nodes.section(names=[nodes.fully_normalize_name(title)])
            self.state.document.note_implicit_target(section)
            section += nodes.title(text=title)
            section += [self.render_entry(entry) for entry in entries]
            sections.append(section)
        return sections


class MainClaims(_LedgerDirective):
    """The verdicts on the main claims: the papers' first, then the book's own."""

    def run(self) -> list[nodes.Node]:
        return [
            self.render_entry(entry)
            for entries in self.group_entries().values()
            for entry in entries
            if entry.verdict.main
        ]


class VerdictCounts(_LedgerDirective):
    """The number of verdicts, by status and source."""

    def run(self) -> list[nodes.Node]:
        counters = [
            Counter(entry.verdict.status for entry in entries)
            for entries in self.group_entries().values()
        ]
        rows = [
            [status, *(str(counter[status]) for counter in counters)]
            for status in STATUSES
        ]
        rows.append(["in all", *(str(counter.total()) for counter in counters)])
        return [_create_table(["Verdict", *SOURCE_NAMES.values()], rows)]


def _create_paragraph(*children: nodes.Node | str) -> nodes.paragraph:
    """Create a paragraph whose strings are never parsed as markup."""
    paragraph = nodes.paragraph(support_smartquotes=False)
    for child in children:
        paragraph += child if isinstance(child, nodes.Node) else nodes.Text(child)
    return paragraph


def _create_badge(status: str) -> nodes.inline:
    color = STATUS_COLORS[status]
    classes = ["sd-badge", f"sd-bg-{color}", f"sd-bg-text-{color}"]
    return nodes.inline(text=status, classes=classes)


def _create_row(texts: Sequence[str]) -> nodes.row:
    cells = [nodes.entry("", _create_paragraph(text)) for text in texts]
    return nodes.row("", *cells)


def _create_table(header: list[str], rows: list[list[str]]) -> nodes.table:
    group = nodes.tgroup(cols=len(header))
    group += [nodes.colspec(colwidth=1) for _ in header]
    header_row = _create_row(header)
    for paragraph in header_row.findall(nodes.paragraph):
        paragraph["classes"].append("fw-normal")  # Bold would overflow 390 px.
    group += nodes.thead("", header_row)
    group += nodes.tbody("", *map(_create_row, rows))
    classes = ["colwidths-auto", "ledger", "table-sm", "small"]
    return nodes.table("", group, classes=classes)


def _record_anchors(app: Sphinx, doctree: nodes.document) -> None:
    """Record the ids of the verdicts that a page displays in this build."""
    html = "".join(node.astext() for node in doctree.findall(nodes.raw))
    app.env.metadata[app.env.docname]["verdict_anchors"] = _ANCHOR.findall(html)


def _resolve_link(
    app: Sphinx, env: BuildEnvironment, link: pending_xref, text: nodes.Element
) -> nodes.reference | None:
    """Resolve a ledger link. Sphinx warns if its verdict is missing or repeated."""
    if link["reftype"] != "ledger":
        return None
    page, _, anchor = link["reftarget"].partition("#")
    if env.metadata[page].get("verdict_anchors", []).count(anchor) != 1:
        return None
    return make_refnode(app.builder, link["refdoc"], page, anchor, text)


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("ledger", Ledger)
    app.add_directive("ledger-main", MainClaims)
    app.add_directive("ledger-counts", VerdictCounts)
    app.connect("doctree-read", _record_anchors)
    app.connect("missing-reference", _resolve_link)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
