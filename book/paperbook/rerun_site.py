"""Build the book's site from pages that were executed at other parameters.

Jupyter Book runs on a temporary copy of the book. The extension _ext/rerun_notes.py reads the manifest written here.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import nbformat
import yaml
from nbformat import NotebookNode

from paperbook.book_index import BookIndex
from paperbook.page_execution import find_error
from paperbook.parameter_grid import Point, format_point, read_defaults
from paperlib.errors import PaperlibError

_RUN_JUPYTER_BOOK = "from jupyter_book.cli.main import main; main()"


def build_site(
    book_directory: Path, index: BookIndex, notebooks: Mapping[str, NotebookNode], point: Point, site_directory: Path
) -> None:
    """Write the site to `site_directory`, which must not exist.

    Args:
        book_directory: The book's sources, which are left unchanged.
        index: The index of those sources.
        notebooks: The executed notebook of each page, by name. With all of them, the site is the whole book.
            Otherwise it has only these pages, a home page, the glossary and the bibliography.
        point: The parameters that were set. Each page received those that it declares.
        site_directory: The output directory.
    """
    with tempfile.TemporaryDirectory(prefix="paperlib-site-") as temporary_directory:
        source_directory = Path(temporary_directory) / "book"
        shutil.copytree(book_directory, source_directory, ignore=shutil.ignore_patterns("_build", "__pycache__", ".*"))
        for page, notebook in notebooks.items():
            nbformat.write(notebook, source_directory / f"{page}.ipynb")
        if notebooks.keys() >= set(index.notebook_pages):
            included_pages = list(index.titles)
        else:
            included_pages = _write_partial_contents(source_directory, index, notebooks)
        _write_config(source_directory)
        manifest = {
            "notes": {page: _create_note(book_directory, page, notebooks.get(page), point) for page in included_pages},
            "errors": {page: find_error(notebook) for page, notebook in notebooks.items()},
            "omitted_labels": {
                label: target.text for label, target in index.targets.items() if target.page not in included_pages
            },
            "statement_numbers": index.statement_numbers,
        }
        (source_directory / "rerun.json").write_text(json.dumps(manifest), encoding="utf-8")
        _run_jupyter_book(source_directory)
        try:
            shutil.copytree(source_directory / "_build" / "html", site_directory)
        except OSError as error:
            raise PaperlibError(f"cannot write {site_directory}: {error.strerror or error}") from error


def _create_note(book_directory: Path, page: str, notebook: NotebookNode | None, point: Point) -> str:
    """Return the plain text that tells the reader of `page` which values it shows."""
    site_values = format_point(point) or "the defaults"
    if notebook is None:
        return f"This site is a rerun of the book with {site_values}. Numbers in the text refer to the defaults."
    defaults = read_defaults(book_directory / f"{page}.ipynb")
    changes = [
        f"{name} = {value} (default: {'unset' if defaults[name] == 'None' else defaults[name]})"
        for name, value in point.items()
        if name in defaults
    ]
    if changes:
        return (
            f"This page was rerun with {', '.join(changes)}. "
            "Its outputs, plots and verdicts are recomputed. Numbers in the text refer to the defaults."
        )
    if point:
        return f"This page was rerun with its defaults, since it has no parameter {' or '.join(point)}."
    return "This page was rerun with its defaults."


def _write_partial_contents(source_directory: Path, index: BookIndex, rerun_pages: Collection[str]) -> list[str]:
    """Reduce _toc.yml to `rerun_pages` and the definitions, write a home page, and return the pages that remain."""
    contents = _read_yaml(source_directory / "_toc.yml")
    pages = [page for page in index.titles if page in rerun_pages or page in index.definition_pages]
    for part in contents["parts"]:
        part["chapters"] = [chapter for chapter in part["chapters"] if chapter["file"] in pages]
    contents["parts"] = [part for part in contents["parts"] if part["chapters"]]
    (source_directory / "_toc.yml").write_text(yaml.safe_dump(contents), encoding="utf-8")

    links = "".join(f"- [{index.titles[page]}]({page})\n" for page in pages if page in rerun_pages)
    home_page = f"# Rerun pages\n\n{links}\nA reference to any other page of the book appears as plain text.\n"
    (source_directory / f"{contents['root']}.md").write_text(home_page, encoding="utf-8")
    return [contents["root"], *pages]


def _write_config(source_directory: Path) -> None:
    config = _read_yaml(source_directory / "_config.yml")
    config["execute"]["execute_notebooks"] = "off"
    config["sphinx"]["local_extensions"]["rerun_notes"] = "_ext"
    # Extensions load in the order given.
    (source_directory / "_config.yml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")


def _read_yaml(path: Path) -> dict[str, Any]:
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def _run_jupyter_book(source_directory: Path) -> None:
    # Warnings are not errors here: every reference to an omitted page raises one.
    command = [sys.executable, "-P", "-c", _RUN_JUPYTER_BOOK, "build", str(source_directory), "-qq"]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if process.returncode:
        print(process.stderr, file=sys.stderr)
        raise PaperlibError(f"Jupyter Book exited with status {process.returncode}: its log is above")
