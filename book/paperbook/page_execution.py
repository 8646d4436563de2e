"""Execute pages at given parameters through papermill."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import nbformat
import papermill
from nbformat import NotebookNode
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

from paperbook.parameter_grid import Point, format_point
from paperlib.errors import PaperlibError
from paperlib.jobs.executor import TaskExecutor
from paperlib.storage.directories import get_home_directory
from paperlib.utils.progress import create_progress_bar, print_notice

_ERROR_BANNER_TAG = "papermill-error-cell-tag"


def execute_pages(reruns: Sequence[tuple[Path, Point]], executor: TaskExecutor) -> list[NotebookNode]:
    """Execute each page at its parameters, and return the notebooks in the same order.

    A page that fails does not raise: its notebook holds the error, which `find_error` returns. The pages themselves
    reuse stored runs.
    """
    home_directory = get_home_directory()  # Slurm's nodes can see it.
    try:
        home_directory.mkdir(parents=True, exist_ok=True)
        temporary_directory = tempfile.TemporaryDirectory(prefix=".rerun-", dir=home_directory)
    except OSError as error:
        raise PaperlibError(f"cannot write to {home_directory}: {error.strerror}") from error
    with temporary_directory as directory:
        output_paths = [Path(directory) / f"{index}.ipynb" for index in range(len(reruns))]
        tasks = [
            partial(_execute_page, page.absolute(), point, output_path)
            for (page, point), output_path in zip(reruns, output_paths, strict=True)
        ]
        with create_progress_bar("Pages", len(reruns), show=not executor.in_process) as progress_bar:

            def update_progress() -> None:
                progress_bar.update(sum(path.exists() for path in output_paths) - progress_bar.n)

            executor.run(tasks, home_directory, update_progress)
        return [_read_result(path) for path in output_paths]


def find_error(notebook: NotebookNode) -> str | None:
    """Return the first error in the outputs of `notebook`, as its type and message."""
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.output_type == "error":
                return f"{output.ename}: {output.evalue or 'a check on the page failed'}"
    return None


def _execute_page(page: Path, point: Point, output_path: Path) -> None:
    print_notice(f"Running {page.stem} with {format_point(point) or 'its defaults'}.")
    partial_path = output_path.with_suffix(".partial.ipynb")
    try:
        papermill.execute_notebook(page, partial_path, point, progress_bar=False, request_save_on_cell_execute=False)
    except papermill.PapermillExecutionError:
        pass  # The notebook holds the error.
    except (RuntimeError, KeyError, ValueError) as error:  # The kernel died, or there is none of that name.
        nbformat.write(_create_failed_notebook(page, point, error), output_path)
        return
    # papermill catches KeyboardInterrupt, and returns as if every cell had run.
    notebook = nbformat.read(partial_path, 4)
    statuses = {cell.metadata.papermill.status for cell in notebook.cells if cell.cell_type == "code"}
    if statuses & {"pending", "running"} and not find_error(notebook):
        raise KeyboardInterrupt
    partial_path.rename(output_path)


def _create_failed_notebook(page: Path, point: Point, error: Exception) -> NotebookNode:
    """Return the notebook that papermill would have written, with `error` as its only output."""
    notebook = load_notebook_node(str(page))
    if point:
        notebook = parameterize_notebook(notebook, point)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in code_cells:
        cell.outputs = []
    error_output = nbformat.v4.new_output("error", ename=type(error).__name__, evalue=str(error), traceback=[])
    code_cells[0].outputs = [error_output]
    return notebook


def _read_result(path: Path) -> NotebookNode:
    """Read an executed notebook, without papermill's error banners or the progress bars on stderr."""
    notebook = nbformat.read(path, 4)
    notebook.cells = [cell for cell in notebook.cells if _ERROR_BANNER_TAG not in cell.metadata.get("tags", [])]
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook
