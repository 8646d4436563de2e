"""End each notebook page with its papermill command and a link to its notebook."""

import ast
import shlex
from pathlib import Path

import nbformat
import yaml
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

MAX_COMMAND_WIDTH = 76


def read_defaults(path: Path) -> dict[str, object]:
    """Return each parameter's default, which must be a literal."""
    return {
        ast.unparse(statement.targets[0]): ast.literal_eval(statement.value)
        for cell in nbformat.read(path, 4).cells
        if "parameters" in cell.metadata.get("tags", [])
        for statement in ast.parse(cell.source).body
        if isinstance(statement, ast.Assign)
    }


def format_option(name: str, value: object) -> str:
    """Return the shell arguments from which papermill parses exactly `value`."""
    if isinstance(value, list | tuple | dict):
        text = yaml.safe_dump({name: value}, default_flow_style=True, width=10**6)
        return shlex.join(["-y", text.strip()[1:-1]])
    is_raw = isinstance(value, str) and is_parsed_as_literal(value)
    return shlex.join(["-r" if is_raw else "-p", name, str(value)])


def is_parsed_as_literal(text: str) -> bool:
    """Return whether papermill's -p would convert `text` to another type."""
    try:
        float(text)
    except ValueError:
        return text in ("True", "False", "None")
    return True


def command(notebook: str, defaults: dict[str, object]) -> str:
    """Return the papermill command that sets every parameter to its default."""
    lines = [shlex.join(["papermill", notebook, "out.ipynb"])]
    for option in map(format_option, defaults, defaults.values()):
        if len(lines) > 1 and len(lines[-1]) + len(option) < MAX_COMMAND_WIDTH:
            lines[-1] += f" {option}"
        else:
            lines.append(f"  {option}")
    return " \\\n".join(lines)


def add_rerun_section(app: Sphinx, doctree: nodes.document) -> None:
    path = Path(app.env.doc2path(app.env.docname))
    page_section = doctree.next_node(nodes.section)
    if path.suffix != ".ipynb" or page_section is None:
        return
    notebook = path.relative_to(Path(app.srcdir).parent).as_posix()
    text = command(notebook, read_defaults(path))
    link = addnodes.download_reference(
        "", "", nodes.inline(text="Download the notebook"), reftarget=path.name
    )
    instructions = (
        ", or run this from the repository’s root. "
        "The values are the defaults: change any, and leave out the rest."
    )
    section = nodes.section(
        "",
        nodes.title(text="Rerun this page"),
        nodes.paragraph("", "", link, nodes.Text(instructions)),
        nodes.literal_block(text, text, language="bash"),
        names=["rerun this page"],
        classes=["rerun"],
    )
    doctree.set_id(section)
    page_section.append(section)


def remove_duplicate_scripts(
    app: Sphinx, page: str, template: str, context: dict, doctree: object
) -> None:
    """Keep one of each script: declaring sphinx-thebe's constants twice is an error."""
    scripts = context.get("script_files", [])
    unique_scripts = {
        (script.filename or "", script.attributes.get("body")): script
        for script in scripts
    }
    scripts[:] = unique_scripts.values()


def setup(app: Sphinx) -> dict[str, bool]:
    # Before Sphinx collects the page's contents and downloads.
    app.connect("doctree-read", add_rerun_section, priority=400)
    app.connect("html-page-context", remove_duplicate_scripts)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
