"""The command line. Each module lists its slow imports in `__lazy_modules__`, so that help loads no numpy or torch."""

import io
import sys
from typing import Annotated

import typer

from paperlib.cli import abstain, book, certify, report, runs, train
from paperlib.errors import PaperlibError, sanitize_text
from paperlib.utils.version import VERSION

app = typer.Typer(
    help="Train, certify by randomized smoothing, and choose when to abstain. A stopped job resumes when repeated.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    train.train,
    certify.certify,
    certify.predict,
    report.report,
    abstain.abstain,
    book.rerun,
    book.reproduce,
):
    app.command()(command)
app.command("runs")(runs.list_runs)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"paperlib {VERSION}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. Bad input prints one line and exits with status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Windows would pipe in a code page that has no ℓ or σ.
    try:
        app(prog_name="paperlib")
    except PaperlibError as error:
        sys.exit(f"paperlib: {sanitize_text(str(error))}")
