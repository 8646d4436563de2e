"""Execute the notebooks concurrently, one per core, while Sphinx reads them in order.

Sphinx receives each notebook with its MyST source restored. The site's downloads are
the executed notebooks in plain Markdown, with their plots.

Sphinx's own parallel reading is not used. It can drop a worker's exception, and
sphinx-proof cannot see a label that another worker has already taken.
"""

import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.errors import SphinxError

from paperbook.notebooks import restore_myst

MAX_KERNELS = 4  # Each may hold torch and a model.


class PageError(SphinxError):
    category = "A page failed"


def count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def execute_notebook(path: Path, timeout: int) -> NotebookNode:
    notebook = nbformat.read(path, 4)
    client = NotebookClient(
        notebook, timeout=timeout, record_timing=False, coalesce_streams=True
    )
    client.execute(cwd=path.parent, env={"OMP_NUM_THREADS": "1", **os.environ})
    return notebook


def get_download_path(app: Sphinx, page: str) -> Path:
    """Return where a page's download is kept, which outlasts an incremental build."""
    return Path(app.doctreedir) / "notebooks" / f"{page}.ipynb"


class NotebookRunner:
    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(min(count_cores(), MAX_KERNELS))
        self.futures: dict[str, Future[NotebookNode]] = {}

    def submit_pages(
        self, app: Sphinx, env: BuildEnvironment, pages: list[str]
    ) -> None:
        if app.config.nb_execution_mode != "force":
            return
        timeout = app.config.nb_execution_timeout
        for page in pages:
            path = Path(env.doc2path(page))
            if path.suffix == ".ipynb":
                self.futures[page] = self.pool.submit(
                    execute_notebook, path, timeout
                )

    def replace_source(self, app: Sphinx, page: str, source: list[str]) -> None:
        """Replace a notebook's text by its executed MyST form, and save its download."""
        if Path(app.env.doc2path(page)).suffix != ".ipynb":
            return
        if page in self.futures:
            try:
                notebook = self.futures.pop(page).result()
            except Exception as error:
                raise PageError(f"{page}: {error}") from error
        else:
            notebook = nbformat.reads(source[0], 4)
        download_path = get_download_path(app, page)
        download_path.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, download_path)

        notebook = restore_myst(notebook)
        # MyST-NB must not execute it again.
        notebook.metadata.setdefault("mystnb", {})["execution_mode"] = "off"
        source[0] = nbformat.writes(notebook)

    def shut_down(self, app: Sphinx, error: Exception | None) -> None:
        self.pool.shutdown(cancel_futures=True)


def copy_downloads(app: Sphinx, error: Exception | None) -> None:
    """Overwrite Sphinx's copies of the committed notebooks, which have no plots."""
    if error or app.builder.format != "html":
        return
    output_directory = Path(app.outdir)
    for page in app.env.found_docs:
        download_path = get_download_path(app, page)
        filename = f"{page}.ipynb"
        if not download_path.exists():
            continue
        copies = [output_directory / "_sources" / filename]  # The theme's button.
        if filename in app.env.dlfiles:
            copies.append(
                output_directory / "_downloads" / app.env.dlfiles[filename][1]
            )
        for copy_path in filter(Path.exists, copies):
            shutil.copyfile(download_path, copy_path)


def setup(app: Sphinx) -> dict[str, bool]:
    runner = NotebookRunner()
    # Other extensions may reorder the pages first, and then see the fresh outputs.
    app.connect("env-before-read-docs", runner.submit_pages, priority=900)
    app.connect("source-read", runner.replace_source, priority=100)
    app.connect("build-finished", runner.shut_down)
    app.connect("build-finished", copy_downloads)
    return {"parallel_read_safe": False, "parallel_write_safe": True}
