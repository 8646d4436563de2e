"""The book's pages, labels and bibliography, read from its sources without running Sphinx."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jupytext
import latexcodec  # noqa: F401  Registers the "ulatex" codec.
import yaml
from pybtex.database import Entry, parse_file

from paperbook.myst_blocks import Directive, Prose, walk_blocks

_HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
_SECTION_LABEL = re.compile(r"^\(([\w:.-]+)\)=\n+(?:#+ (.+))?", re.MULTILINE)
EQUATION_LABEL = re.compile(r"\$\$ *\(([\w:.-]+)\) *$", re.MULTILINE)


@dataclass(frozen=True)
class Target:
    """What a label refers to."""

    page: str
    text: str  # The default link text, such as "Lemma 1".


@dataclass(frozen=True)
class Citation:
    authors: str  # Abbreviated, such as "Cohen et al."
    year: str
    full_text: str  # The bibliography entry, in Markdown.


@dataclass
class BookIndex:
    """Everything that a cross-reference can name. A page's name is its path in _toc.yml, with no suffix."""

    titles: dict[str, str] = field(default_factory=dict)  # By page, in the book's order.
    notebook_pages: list[str] = field(default_factory=list)
    definition_pages: list[str] = field(default_factory=list)  # Those with a glossary or a bibliography.
    targets: dict[str, Target] = field(default_factory=dict)  # By label.
    # By page and statement type: the numbers that sphinx-proof gives in a build of the whole book.
    statement_numbers: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    citations: dict[str, Citation] = field(default_factory=dict)  # By BibTeX key.


def read_book_index(book_directory: Path) -> BookIndex:
    """Index the pages that _toc.yml lists, and references.bib."""
    index = BookIndex()
    statement_counts: Counter[str] = Counter()
    contents = yaml.safe_load((book_directory / "_toc.yml").read_text(encoding="utf-8"))
    for page in _list_pages(contents):
        source_path = book_directory / f"{page}.py"
        if source_path.is_file():
            index.notebook_pages.append(page)
            cells = jupytext.read(source_path).cells
            text = "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
        else:
            text = (book_directory / f"{page}.md").read_text(encoding="utf-8")
        _index_page(index, page, text, statement_counts)
    bibliography = parse_file(book_directory / "references.bib")
    index.citations = {key: _create_citation(entry) for key, entry in bibliography.entries.items()}
    return index


def is_numbered_statement(directive: Directive) -> bool:
    return directive.name.startswith("prf:") and directive.name != "prf:proof" and "nonumber" not in directive.options


def _list_pages(entry: dict[str, Any]) -> Iterator[str]:
    """Yield the pages of an entry of _toc.yml, depth first."""
    for key in ("root", "file"):
        if key in entry:
            yield entry[key].removesuffix(".md").removesuffix(".ipynb")
    for key in ("parts", "chapters", "sections"):
        for child in entry.get(key, []):
            yield from _list_pages(child)


def _index_page(index: BookIndex, page: str, text: str, statement_counts: Counter[str]) -> None:
    """Add a page's title and labels. `statement_counts` runs through the book, as sphinx-proof's numbers do."""
    heading = _HEADING.search(text)
    index.titles[page] = heading[1] if heading else page
    index.statement_numbers[page] = {}
    equation_labels = []
    for block in walk_blocks(text):
        if isinstance(block, Prose):
            equation_labels += EQUATION_LABEL.findall(block.text)
            for label, title in _SECTION_LABEL.findall(block.text):
                index.targets[label] = Target(page, title or index.titles[page])
        elif isinstance(block, Directive) and block.name in ("glossary", "bibliography"):
            index.definition_pages.append(page)
        elif isinstance(block, Directive):
            label = block.options.get("label") or block.options.get("name")
            statement_type = block.name.removeprefix("prf:")
            link_text = block.argument or index.titles[page]
            if is_numbered_statement(block):
                statement_counts[statement_type] += 1
                index.statement_numbers[page].setdefault(statement_type, []).append(statement_counts[statement_type])
                link_text = f"{statement_type.title()} {statement_counts[statement_type]}"
            elif block.name.startswith("prf:"):
                number = re.match(r"\d[\d.]*", block.argument)  # A paper's own number starts the title.
                link_text = f"{statement_type.title()} {number[0]}" if number else statement_type.title()
            if label and block.name == "math":
                equation_labels.append(label)
            elif label:
                index.targets[label] = Target(page, link_text)
    for equation_number, label in enumerate(equation_labels, 1):
        index.targets[label] = Target(page, f"({equation_number})")


def _create_citation(entry: Entry) -> Citation:
    persons = entry.persons.get("author") or entry.persons.get("editor", [])
    surnames = [_decode_latex(" ".join(person.prelast_names + person.last_names)) for person in persons]
    authors = f"{surnames[0]} et al." if len(surnames) > 2 else " and ".join(surnames)
    year = entry.fields.get("year", "")
    title = _decode_latex(entry.fields["title"])
    if "url" in entry.fields:
        title = f"[{title}]({entry.fields['url']})"
    full_text = f"{', '.join(surnames)} ({year}). {title}."
    if venue := entry.fields.get("booktitle") or entry.fields.get("journal"):
        full_text += f" *{_decode_latex(venue)}*."
    return Citation(authors, year, full_text)


def _decode_latex(text: str) -> str:
    return re.sub("[{}]", "", codecs.decode(text, "ulatex"))  # type: ignore[call-overload]
