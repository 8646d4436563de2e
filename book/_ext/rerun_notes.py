"""Adapt the site to `paperlib rerun --site`, which alone loads this extension.

Each page gets a note of the changed values. Statements keep the numbers that they
have in the whole book, and a reference to an omitted page becomes plain text.
paperbook.rerun_site writes the manifest.
"""

import json
from pathlib import Path

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment


class RerunManifest:
    def __init__(self, path: Path) -> None:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        self.notes: dict[str, str] = manifest["notes"]
        self.errors: dict[str, str | None] = manifest["errors"]
        self.omitted_labels: dict[str, str] = manifest["omitted_labels"]
        self.statement_numbers: dict[str, dict[str, list[int]]]
        self.statement_numbers = manifest["statement_numbers"]

    def add_notes(self, app: Sphinx, doctree: nodes.document) -> None:
        """Insert the note, and any error, below the page's title."""
        page = app.env.docname
        section = doctree.next_node(nodes.section)
        if section is None:
            return
        if error := self.errors.get(page):
            text = f"{error}. The cells after the error did not run."
            section.insert(1, create_admonition("This rerun failed", text, "error"))
        section.insert(1, create_admonition("Rerun", self.notes[page], "important"))

    def replace_omitted_labels(self, app: Sphinx, doctree: nodes.document) -> None:
        for reference in list(doctree.findall(pending_xref)):
            label = reference["reftarget"]
            if label not in self.omitted_labels:
                continue
            if reference.get("refexplicit"):
                reference.replace_self(reference[0].children)
            else:
                reference.replace_self(
                    nodes.inline(text=self.omitted_labels[label])
                )

    def restore_statement_numbers(
        self, app: Sphinx, env: BuildEnvironment
    ) -> list[str]:
        """Undo Sphinx's count from 1, under which Lemma 3 alone would be Lemma 1."""
        for page, assigned_numbers in env.toc_fignumbers.items():
            for statement_type, numbers in self.statement_numbers[page].items():
                by_id = assigned_numbers.get(statement_type, {})
                for node_id, number in zip(list(by_id), numbers, strict=False):
                    by_id[node_id] = (number,)
        return []  # No further page is out of date.


def create_admonition(title: str, text: str, style: str) -> nodes.admonition:
    """Create an admonition whose `text`, with the user's values, is never markup."""
    paragraph = nodes.paragraph(
        text=text, classes=["mathjax_ignore"], support_smartquotes=False
    )
    return nodes.admonition(
        "", nodes.title(text=title), paragraph, classes=[style, "rerun-note"]
    )


def unlink_missing_targets(app: Sphinx, doctree: nodes.document, page: str) -> None:
    """Remove the links to a missing anchor that MyST makes of unresolved references."""
    anchors = {
        anchor for node in doctree.findall(nodes.Element) for anchor in node["ids"]
    }
    for reference in list(doctree.findall(nodes.reference)):
        if reference.get("refid") and reference["refid"] not in anchors:
            reference.replace_self(nodes.inline("", "", *reference.children))


def setup(app: Sphinx) -> dict[str, bool]:
    manifest = RerunManifest(Path(app.srcdir) / "rerun.json")
    app.connect("doctree-read", manifest.add_notes)
    app.connect("doctree-read", manifest.replace_omitted_labels)
    # After Sphinx has assigned the numbers.
    app.connect("env-get-updated", manifest.restore_statement_numbers, priority=900)
    app.connect("doctree-resolved", unlink_missing_targets)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
