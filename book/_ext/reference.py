"""Directives that render the manual's reference from `public_api`."""

import re
import textwrap

from docutils import nodes
from public_api import Entry, Field, describe_commands, describe_python_api
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

# Text in backticks, or a flag: smart quotes would turn its two hyphens into a dash.
LITERAL = re.compile(r"`+([^`]+)`+|(?<![\w-])(--[a-z][\w-]*)")


def render_inline(text: str) -> list[nodes.Node]:
    children: list[nodes.Node] = []
    position = 0
    for match in LITERAL.finditer(text):
        children.append(nodes.Text(text[position : match.start()]))
        children.append(nodes.literal(text=match[1] or match[2]))
        position = match.end()
    return [*children, nodes.Text(text[position:])]


def render_code(text: str, *classes: str) -> nodes.Element:
    return nodes.literal_block(text, text, language="text", classes=list(classes))


def render_text(text: str) -> list[nodes.Element]:
    """Render paragraphs, bullet lists and indented code blocks."""
    blocks: list[nodes.Element] = []
    for block in filter(str.strip, re.split(r"\n\n+", text)):
        if block.startswith(("    ", ">>>")):
            blocks.append(render_code(textwrap.dedent(block)))
            continue
        paragraph, *bullets = re.split(r"^- ", block, flags=re.MULTILINE)
        if paragraph:
            blocks.append(nodes.paragraph("", "", *render_inline(paragraph)))
        if bullets:
            items = [nodes.list_item("", *render_text(item)) for item in bullets]
            blocks.append(nodes.bullet_list("", *items))
    return blocks


def render_field(field: Field, default: str = "") -> nodes.Element:
    """Render the name, type and `default` of `field`, above its description."""
    term = nodes.term()
    if field.name:
        term += [nodes.literal(text=field.name), nodes.Text(" ")]
    details = " · ".join(filter(None, [field.type_name, default]))
    term += nodes.inline("", "", *render_inline(details), classes=["field-type"])
    definition = nodes.definition("", *render_text(field.description))
    return nodes.definition_list_item("", term, definition)


def format_default(parameter: Field, template: str) -> str:
    if parameter.name.startswith("*"):
        return "optional"
    if parameter.default is None:
        return "required"
    return template.format(parameter.default)


def render_body(entry: Entry, default_template: str) -> list[nodes.Element]:
    """Render the signature, description and fields of `entry`, but no methods."""
    groups = {
        "Parameters": [
            render_field(parameter, format_default(parameter, default_template))
            for parameter in entry.parameters
        ],
        "Attributes": [render_field(attribute) for attribute in entry.attributes],
        "Returns": [render_field(entry.returns)] if entry.returns else [],
        "Raises": [
            render_field(Field(name, "", description))
            for name, description in entry.raises.items()
        ],
    }
    body = [
        render_code(entry.signature, "signature"),
        *render_text(entry.description),
    ]
    for title, items in groups.items():
        if items:
            body.append(nodes.paragraph("", "", nodes.strong(text=title)))
            body.append(nodes.definition_list("", *items, classes=["fields"]))
    return body


def render_section(title: str, body: list[nodes.Element]) -> nodes.section:
    return nodes.section(
        "", nodes.title(text=title), *body, ids=[nodes.make_id(title)]
    )


class CommandReference(SphinxDirective):
    """One section for each command."""

    def run(self) -> list[nodes.Node]:
        return [
            render_section(entry.name, render_body(entry, "default: {}"))
            for entry in describe_commands()
        ]


class PythonReference(SphinxDirective):
    """One section for each public name, and a subsection for each method."""

    def run(self) -> list[nodes.Node]:
        self.first_names: dict[object, str] = {}
        sections = []
        for entry in describe_python_api():
            body = render_body(entry, "default: `{}`")
            body += [self.render_method(method) for method in entry.methods]
            sections.append(render_section(entry.name.rpartition(".")[2], body))
        return sections

    def render_method(self, method: Entry) -> nodes.section:
        """Render `method`, or a link if another class already shows the same one."""
        first_name = self.first_names.setdefault(method.implementation, method.name)
        if first_name == method.name:
            return render_section(method.name, render_body(method, "default: `{}`"))
        link = nodes.reference(text=first_name, refid=nodes.make_id(first_name))
        paragraph = nodes.paragraph("", "The same as ", link, nodes.Text("."))
        return render_section(method.name, [paragraph])


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("command-reference", CommandReference)
    app.add_directive("python-reference", PythonReference)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
