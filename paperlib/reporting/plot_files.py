"""Writing a command's plot to a file, with no pyplot figure and no change to the global style.

matplotlib and seaborn are optional, and Python before 3.15 ignores `__lazy_modules__`, so functions import them.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from paperlib.errors import PaperlibError
from paperlib.storage.files import check_output_path, write_atomically
from paperlib.utils.validation import check_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def require_plot_module(module: str) -> None:
    if not find_spec(module):
        raise PaperlibError(f"a plot needs {module}: install paperlib's extra [plot]")


def check_plot_path(path: Path | None) -> None:
    """Raise unless a plot can be written to `path`, the value of --plot. Call it before computing the figures."""
    if path is None:
        return
    check_output_path(path, "--plot")
    check_choice("the suffix of --plot", path.suffix.lower(), (".pdf", ".svg", ".png"))
    require_plot_module("matplotlib")
    require_plot_module("seaborn")


@contextmanager
def create_plot_file(path: Path) -> Iterator["Figure"]:
    """Yield an empty figure in the book's style, and then write it to `path` in the format of its suffix."""
    import matplotlib
    from matplotlib.figure import Figure

    from paperlib.reporting import plots

    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Many publishers reject the default, Type 3 fonts.
        plots.apply_style()
        figure = Figure()
        yield figure
        figure.savefig(buffer, format=path.suffix.lower()[1:], dpi=200)
    write_atomically(path, buffer.getvalue())
