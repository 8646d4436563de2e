"""Parse Google-style docstrings."""

import inspect
import re
import textwrap
from dataclasses import dataclass, field

SECTION = re.compile(r"^([A-Z][A-Za-z ]*):\n((?:\n*[ ]+.*\n?)+)", re.MULTILINE)
# One or more names, an optional type in parentheses, a colon and the description.
ENTRY = re.compile(r"([\w*., ]+?)(?: \(.*?\))?:\s(.*)", re.DOTALL)


@dataclass
class Docstring:
    """A docstring's sections. Each dictionary maps a name to its description."""

    description: str = ""
    arguments: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)
    raises: dict[str, str] = field(default_factory=dict)
    returns: str = ""


def parse_entries(body: str) -> dict[str, str]:
    """Parse `name: description` entries, whose later lines are indented."""
    entries = {}
    for text in re.split(r"\n(?=\S)", body):
        match = ENTRY.fullmatch(text)
        if match:
            for name in match[1].split(","):
                entries[name.strip(" *")] = inspect.cleandoc(match[2]).strip()
    return entries


def parse_docstring(text: str | None) -> Docstring:
    """Split `text` into sections. An unknown section stays in the description."""
    docstring = Docstring()

    def extract_section(match: re.Match[str]) -> str:
        body = textwrap.dedent(match[2]).strip()
        match match[1]:
            case "Args" | "Keyword Args":
                docstring.arguments |= parse_entries(body)
            case "Attributes":
                docstring.attributes |= parse_entries(body)
            case "Raises":
                docstring.raises |= parse_entries(body)
            case "Returns" | "Yields":
                docstring.returns = body
            case _:
                return f"{match[1]}:\n\n{match[2]}"
        return ""

    remainder = SECTION.sub(extract_section, inspect.cleandoc(text or ""))
    docstring.description = remainder.strip()
    return docstring


def merge_docstrings(docstrings: list[Docstring]) -> Docstring:
    """Combine an override's docstring with those of its bases. The first wins."""
    merged = Docstring()
    for docstring in docstrings:
        merged.description = merged.description or docstring.description
        merged.returns = merged.returns or docstring.returns
        merged.arguments = docstring.arguments | merged.arguments
        merged.attributes = docstring.attributes | merged.attributes
        merged.raises = docstring.raises | merged.raises
    return merged
