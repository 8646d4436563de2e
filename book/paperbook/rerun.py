"""The two results of `paperlib rerun`: a report on one page's grid, and a site of several pages."""

from collections.abc import Sequence
from pathlib import Path

from nbformat import NotebookNode

from paperbook.book_index import read_book_index
from paperbook.grid_report import render_report
from paperbook.page_execution import execute_pages, find_error
from paperbook.page_lookup import find_pages, get_page_name
from paperbook.parameter_grid import Point, format_point, parse_grid, read_defaults
from paperbook.rerun_site import build_site
from paperlib.errors import PaperlibError
from paperlib.jobs.executor import TaskExecutor
from paperlib.storage.files import check_output_path, reserve_unique_path, write_atomically
from paperlib.utils.progress import print_notice


def rerun_as_report(
    page_names: Sequence[str], settings: Sequence[str], output_path: Path | None, executor: TaskExecutor
) -> None:
    """Execute one page at every point of a grid, write the report and print its path.

    Raises:
        PaperlibError: Before any work if an argument is invalid, and after the report is written if a point failed.
    """
    check_output_path(output_path, "--out")
    pages = find_pages(page_names)
    if len(pages) != 1:
        raise PaperlibError(f"a report takes one page, got {len(pages)}: add --site DIRECTORY to build several")
    [page] = pages
    points = parse_grid(pages, settings)
    default_path = Path(f"{page.stem}.html")
    if output_path is None:
        reserve_unique_path(default_path).unlink()  # An unwritable directory fails before the work.

    notebooks = execute_pages([(page, point) for point in points], executor)
    report = render_report(page, points, notebooks)
    output_path = output_path or reserve_unique_path(default_path)
    write_atomically(output_path, report.encode())
    print(output_path)
    _check_results([f"with {format_point(point) or 'the defaults'}" for point in points], notebooks)


def rerun_as_site(
    page_names: Sequence[str], settings: Sequence[str], site_directory: Path, executor: TaskExecutor
) -> None:
    """Execute each page at the settings that it has, build the site and print the path of its home page.

    Raises:
        PaperlibError: Before any work if an argument is invalid, and after the site is written if a page failed.
    """
    pages = find_pages(page_names)
    book_directory = pages[0].parent.parent
    if not (book_directory / "_toc.yml").is_file():
        raise PaperlibError(f"--site takes only pages of the book, got {pages[0]}")
    index = read_book_index(book_directory)
    for page in pages:
        if page.parent.parent != book_directory or get_page_name(page) not in index.notebook_pages:
            raise PaperlibError(f"--site takes only pages that {book_directory / '_toc.yml'} lists, got {page}")
    point = _get_only_point(parse_grid(pages, settings))
    check_output_path(site_directory, "--site")

    reruns = [(page, _select_declared_parameters(page, point)) for page in pages]
    notebooks = execute_pages(reruns, executor)
    print_notice("Building the site.")
    names = [get_page_name(page) for page in pages]
    build_site(book_directory, index, dict(zip(names, notebooks, strict=True)), point, site_directory)
    print(site_directory / "index.html")
    _check_results(names, notebooks)


def _get_only_point(points: Sequence[Point]) -> Point:
    for name in points[0]:
        values = dict.fromkeys(repr(point[name]) for point in points)
        if len(values) > 1:
            value_list = ",".join(values)
            raise PaperlibError(
                f"--site takes one value of {name}, got {value_list}: "
                f"write '{name}=[{value_list}]' for a list, or omit --site to compare them"
            )
    return points[0]


def _select_declared_parameters(page: Path, point: Point) -> Point:
    defaults = read_defaults(page)
    return {name: value for name, value in point.items() if name in defaults}


def _check_results(labels: Sequence[str], notebooks: Sequence[NotebookNode]) -> None:
    errors = zip(labels, map(find_error, notebooks), strict=True)
    if failures := [f"{label} ({error})" for label, error in errors if error]:
        raise PaperlibError(f"{len(failures)} of {len(notebooks)} reruns failed, first {failures[0]}")
