"""Split MyST text into prose, code blocks and directives."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

_OPENING_FENCE = re.compile(r"( *)(`{3,}|~{3,}|:{3,}) *(?:\{([\w:-]+)\}(.*)|[^`]*)")
_OPTION = re.compile(r":([\w-]+):(?: +(.*))?")


@dataclass(frozen=True)
class Prose:
    text: str


@dataclass(frozen=True)
class CodeBlock:
    text: str  # With its fences.


@dataclass(frozen=True)
class Directive:
    name: str
    argument: str
    options: dict[str, str]
    body: str
    indent: str  # Not empty inside a list item.


def split_blocks(text: str) -> Iterator[Prose | CodeBlock | Directive]:
    """Yield the top-level blocks of `text`. A directive's body is left unparsed."""
    lines = iter(text.split("\n"))
    prose_lines: list[str] = []
    for line in lines:
        opening = _OPENING_FENCE.fullmatch(line)
        if not opening:
            prose_lines.append(line)
            continue
        yield Prose("\n".join(prose_lines))
        prose_lines = []
        indent, fence, name, argument = opening.groups()
        body_lines = []
        for body_line in lines:
            if body_line.strip().startswith(fence) and not body_line.strip().strip(fence[0]):
                break
            body_lines.append(body_line)
        if name:
            options, body = _split_options(textwrap.dedent("\n".join(body_lines)))
            yield Directive(name, argument.strip(), options, body, indent)
        else:
            yield CodeBlock("\n".join([line, *body_lines, indent + fence]))
    yield Prose("\n".join(prose_lines))


def walk_blocks(text: str) -> Iterator[Prose | CodeBlock | Directive]:
    """Yield the blocks of `text` in document order, including those nested in directives."""
    for block in split_blocks(text):
        yield block
        if isinstance(block, Directive):
            yield from walk_blocks(block.body)


def _split_options(content: str) -> tuple[dict[str, str], str]:
    """Separate a directive's options, in either of MyST's two syntaxes, from its body."""
    if content.startswith("---\n"):
        header, _, body = content.removeprefix("---\n").partition("\n---")
        return {name: str(value) for name, value in yaml.safe_load(header).items()}, body.strip("\n")
    lines = content.split("\n")
    options = {}
    while lines and (option := _OPTION.fullmatch(lines[0])):
        options[option[1]] = (option[2] or "").strip()
        del lines[0]
    return options, "\n".join(lines).strip("\n")
