"""Add names such as "Theorem 5.1" to the search index.

Sphinx's full-text search drops numbers from a query. It matches index entries
against the whole query, and ranks an exact match above every other result.
"""

import re

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

NUMBERED_NAME = re.compile(
    r"\b(?:algorithm|assumption|corollary|definition|equation|figure|lemma"
    r"|proposition|remark|section|table|theorem) \d+(?:\.\d+)*"
)


def find_page_names(docname: str, title: str) -> list[str]:
    """Return the numbered names in a page's title and in its file name."""
    kind, _, number = docname.rpartition("/")[2].partition("_")
    file_title = f"{kind} {number.replace('_', '.')}"
    return NUMBERED_NAME.findall(f"{title}; {file_title}".lower())


def find_block_names(
    app: Sphinx, doctree: nodes.document, docname: str
) -> dict[str, str]:
    """Map the name of each block that sphinx-proof numbered to the block's ID."""
    numbers = app.env.toc_fignumbers.get(docname, {})
    anchors = {}
    for block in doctree.findall(nodes.Element):
        if "countertype" not in block or not block["ids"]:
            continue
        anchor = block["ids"][0]
        number = numbers.get(block["countertype"], {}).get(anchor)
        if number:
            anchors[f"{block['realtype']} {'.'.join(map(str, number))}"] = anchor
    return anchors


def add_index_entries(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    anchors = find_block_names(app, doctree, docname)
    for name in find_page_names(docname, app.env.titles[docname].astext()):
        anchors[name] = ""  # The top of the page.
    entries = [
        ("single", name, anchor, "main", None) for name, anchor in anchors.items()
    ]
    doctree.append(addnodes.index(entries=entries))


def setup(app: Sphinx) -> dict[str, bool]:
    # Blocks are numbered only after every page is read.
    app.connect("doctree-resolved", add_index_entries)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
