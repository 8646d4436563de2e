"""A page's notebook, whose Markdown cells show plain Markdown and keep their MyST source in their metadata."""

import copy

from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell

from paperbook.book_index import BookIndex
from paperbook.plain_markdown import MarkdownConverter

_MYST_SOURCE_KEY = "myst_source"
_REFERENCES_TAG = "references"


def convert_to_plain_markdown(notebook: NotebookNode, index: BookIndex, page: str) -> NotebookNode:
    """Return a copy of a MyST `notebook` that any viewer can render, with a last cell for the works that it cites.

    `restore_myst` is the inverse. `page` is the notebook's name in `index`.
    """
    notebook = copy.deepcopy(notebook)
    converter = MarkdownConverter(index, page)
    for cell in notebook.cells:
        if cell.cell_type != "markdown":
            continue
        plain_source = converter.convert(cell.source)
        if plain_source != cell.source:
            cell.metadata[_MYST_SOURCE_KEY] = cell.source.split("\n")  # A list gives line-by-line diffs.
            cell.source = plain_source
    if converter.cited_keys:
        references = converter.format_references()
        notebook.cells.append(new_markdown_cell(references, id=_REFERENCES_TAG, metadata={"tags": [_REFERENCES_TAG]}))
    return notebook


def restore_myst(notebook: NotebookNode) -> NotebookNode:
    """Return a copy of `notebook` with the MyST source in its Markdown cells, as the site's build needs."""
    notebook = copy.deepcopy(notebook)
    notebook.cells = [cell for cell in notebook.cells if _REFERENCES_TAG not in cell.metadata.get("tags", [])]
    for cell in notebook.cells:
        if _MYST_SOURCE_KEY in cell.metadata:
            cell.source = "\n".join(cell.metadata.pop(_MYST_SOURCE_KEY))
    return notebook
