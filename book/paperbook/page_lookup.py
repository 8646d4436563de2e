"""Find the notebooks that a command line names."""

from collections.abc import Sequence
from pathlib import Path

from paperlib.errors import PaperlibError
from paperlib.storage.directories import find_repository_root

ALL_PAGES = "all"


def get_page_name(path: Path) -> str:
    """Return the name that _toc.yml gives a page, such as smoothing/table_1."""
    return f"{path.resolve().parent.name}/{path.stem}"


def find_pages(names: Sequence[str]) -> list[Path]:
    """Return the notebooks that `names` select, each once.

    A name is a notebook's path, a page (smoothing/table_1, or lemma_1 if that is unique), one of the book's
    directories (smoothing), or "all".
    """
    return list(dict.fromkeys(path.resolve() for name in names for path in _match_name(name)))


def _match_name(name: str) -> list[Path]:
    path = Path(name)
    if path.is_file() and path.suffix:
        return [path.with_suffix(".ipynb") if path.suffix == ".py" else path]
    book_directory = (find_repository_root() or Path()) / "book"
    if not book_directory.is_dir():
        raise PaperlibError(f"{name} does not exist. The book's pages are in a clone: give the path of one there")
    pages = sorted(book_directory.glob("[!_.]*/*.ipynb"))
    if name == ALL_PAGES:
        return pages
    relative_name = name.removeprefix("book/").removesuffix(".ipynb").removesuffix("/")
    if directory_pages := [page for page in pages if page.parent.name == relative_name]:
        return directory_pages
    matches = [page for page in pages if relative_name in (get_page_name(page), page.stem)]
    if not matches:
        raise PaperlibError(f"{name} is neither a file nor a page with code, nor a setting like sigma_n=0.25")
    if len(matches) > 1:
        raise PaperlibError(f"{name} could be {' or '.join(map(get_page_name, matches))}")
    return matches
