"""Write each page's notebook from its Jupytext source.

The notebook's prose is plain Markdown, which any viewer renders. It keeps its text
outputs, which nbval compares. Images would only swell the repository, and so would
the output of a cell tagged `nbval-ignore-output`, such as a slider's grid.
"""

import argparse
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

from paperbook.book_index import BookIndex, read_book_index
from paperbook.notebooks import convert_to_plain_markdown

BOOK_DIRECTORY = Path(__file__).resolve().parent


def list_code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def copy_stored_outputs(notebook: NotebookNode, stored_path: Path) -> bool:
    """Copy the stored outputs and return True, unless the code has changed."""
    if not stored_path.exists():
        return False
    cells = list_code_cells(notebook)
    stored_cells = list_code_cells(nbformat.read(stored_path, 4))
    if [cell.source for cell in cells] != [cell.source for cell in stored_cells]:
        return False
    for cell, stored_cell in zip(cells, stored_cells, strict=True):
        cell.outputs = stored_cell.outputs
        cell.execution_count = stored_cell.execution_count
    return True


def remove_large_outputs(cell: NotebookNode) -> None:
    if "nbval-ignore-output" in cell.metadata.get("tags", []):
        cell.outputs = []
    for output in cell.outputs:
        if "data" in output:
            output.data = {
                mime_type: content
                for mime_type, content in output.data.items()
                if mime_type.startswith("text/")
            }
            output.metadata = {}


def write_notebook(source_path: Path, index: BookIndex, keep_outputs: bool) -> None:
    notebook_path = source_path.with_suffix(".ipynb")
    notebook = jupytext.read(source_path)
    if not (keep_outputs and copy_stored_outputs(notebook, notebook_path)):
        NotebookClient(
            notebook, record_timing=False, coalesce_streams=True
        ).execute()
    # With Jupytext's pairing metadata, JupyterLab would show the source's MyST instead.
    notebook.metadata = {
        "kernelspec": notebook.metadata.kernelspec,
        "language_info": {"name": "python"},
    }
    for cell_index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{cell_index}"
    for cell in list_code_cells(notebook):
        remove_large_outputs(cell)
    page = f"{source_path.resolve().parent.name}/{source_path.stem}"
    nbformat.write(convert_to_plain_markdown(notebook, index, page), notebook_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, help="default: every page")
    parser.add_argument(
        "--keep-outputs",
        action="store_true",
        help="execute only the pages whose code differs from their notebook's",
    )
    arguments = parser.parse_args()
    index = read_book_index(BOOK_DIRECTORY)
    all_sources = [BOOK_DIRECTORY / f"{page}.py" for page in index.notebook_pages]
    for source_path in arguments.sources or all_sources:
        print(source_path)
        write_notebook(source_path, index, arguments.keep_outputs)


if __name__ == "__main__":
    main()
