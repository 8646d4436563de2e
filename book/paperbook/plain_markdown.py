"""Convert a page's MyST to the Markdown that JupyterLab, GitHub and nbconvert all render."""

import posixpath
import re
import textwrap

from paperbook.book_index import BookIndex, is_numbered_statement
from paperbook.myst_blocks import CodeBlock, Directive, Prose, split_blocks

# One pass over prose, so that nothing inside code or math is taken for a role or a link.
_INLINE_MARKUP = re.compile(
    r"""
    \{(?P<role>[a-z][\w:-]*)\}`(?P<role_content>[^`]+)`
    | (?P<ticks>`+).+?(?P=ticks)
    | \\\$
    | (?P<leading_space>\s*)(?:
        \$\$(?P<display_math>.+?)\$\$(?:\ *\((?P<equation_label>[\w:.-]+)\)(?=\ *$))?
        | (?P<environment>\\begin\{(?P<environment_name>[a-z]+\*?)\}.+?\\end\{(?P=environment_name)\})
      )(?P<trailing_space>\s*)
    | \$(?P<inline_math>[^$]+)\$
    | \[(?P<link_text>(?:[^][$]|\$[^$]*\$)*)\]\((?P<link_target>[^()\s]+)\)
    | (?P<section_label>^\([\w:.-]+\)=\n?)
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_EXPLICIT_TITLE = re.compile(r"(.+?)\s*<([^<>]+)>", re.DOTALL)
_CITATION_KEYS = re.compile(r"(?:\{(.*?)\})?([^{}]+)(?:\{(.*?)\})?", re.DOTALL)
_STARTS_BLOCK = re.compile(r"\$\$|\\begin|[-*>|#<]\s|\d+\. |```|<details")
_LAYOUT_DIRECTIVES = ("container", "div", "grid", "grid-item", "margin", "only", "tab-set", "table")


class MarkdownConverter:
    """Convert the Markdown cells of one page. Pass them in order, because statements are numbered as they come.

    Args:
        index: The book's labels and citations.
        page: The page's name in `index`.
    """

    def __init__(self, index: BookIndex, page: str) -> None:
        self.index = index
        self.page = page
        self.cited_keys: set[str] = set()
        self._statement_numbers = {
            statement_type: iter(numbers) for statement_type, numbers in index.statement_numbers.get(page, {}).items()
        }

    def convert(self, text: str) -> str:
        """Return `text` with no directive, role, label or citation key."""
        converted_blocks = []
        for block in split_blocks(text):
            match block:
                case Prose():
                    converted_blocks.append(self._convert_inline(block.text))
                case CodeBlock():
                    converted_blocks.append(block.text)
                case Directive():
                    converted_blocks.append(textwrap.indent(self._convert_directive(block), block.indent))
        return "\n\n".join(block.strip("\n") for block in converted_blocks if block.strip())

    def format_references(self) -> str:
        """Return a bibliography of the works that the converted cells cite."""
        entries = sorted(f"- {self.index.citations[key].full_text}" for key in self.cited_keys)
        return "\n".join(["## References", "", *entries])

    def _convert_directive(self, directive: Directive) -> str:
        name = directive.name
        if name == "math":
            return self._format_equation(directive.body or directive.argument, directive.options.get("label"))
        if name in ("code", "code-block"):
            return f"```{directive.argument}\n{directive.body}\n```"
        if name in ("image", "figure"):
            return f"![{directive.options.get('alt', '')}]({directive.argument})\n\n{self.convert(directive.body)}"

        title = self._convert_inline(directive.argument)
        if name.startswith("prf:") and name != "prf:proof":
            title = self._format_statement_title(directive, title)
        body = self.convert(directive.body)
        if name == "prf:proof":
            body = _prepend_heading("**Proof.**", f"{title} {body}" if title else body)
            ends_with_block = _STARTS_BLOCK.match(body.rpartition("\n\n")[2])
            body += "\n\n∎" if ends_with_block else " ∎"
        if name in ("dropdown", "toggle") or "dropdown" in directive.options.get("class", "").split():
            summary = title or name.removeprefix("prf:").title()
            return f"<details>\n<summary><b>{summary}</b></summary>\n\n{body}\n\n</details>"
        if name == "prf:proof" or name in _LAYOUT_DIRECTIVES:
            return body
        title = title or name.title()
        heading = f"**{title}**" if title.endswith((".", "?", "!")) else f"**{title}.**"
        return "\n".join(f"> {line}".rstrip() for line in _prepend_heading(heading, body).split("\n"))

    def _format_statement_title(self, directive: Directive, title: str) -> str:
        statement_type = directive.name.removeprefix("prf:")
        heading = statement_type.title()
        if is_numbered_statement(directive) and statement_type in self._statement_numbers:
            heading += f" {next(self._statement_numbers[statement_type])}"
        elif title[:1].isdigit():  # A paper's own number.
            return f"{heading} {title}"
        return f"{heading} ({title})" if title else heading

    def _format_equation(self, latex: str, label: str | None) -> str:
        # On one line, no part of the equation can be parsed as a list item or a block quote.
        latex = _join_lines(latex)
        if label in self.index.targets and r"\tag" not in latex:
            latex += rf" \tag{{{self.index.targets[label].text.strip('()')}}}"
        return f"$${latex}$$"

    def _convert_inline(self, text: str) -> str:
        return _INLINE_MARKUP.sub(self._convert_match, text)

    def _convert_match(self, match: re.Match[str]) -> str:
        if match["role"]:
            return self._convert_role(match["role"], match["role_content"])
        if match["display_math"] or match["environment"]:
            equation = self._format_equation(match["display_math"] or match["environment"], match["equation_label"])
            if "\n" not in match["leading_space"] + match["trailing_space"]:  # Perhaps in a table's cell.
                return match["leading_space"] + equation + match["trailing_space"]
            # GitHub renders display math only as a paragraph of its own. The indents keep it in its list item.
            indent = match["leading_space"].rpartition("\n")[2]
            next_indent = match["trailing_space"].rpartition("\n")[2]
            return f"\n\n{indent}{equation}\n\n{next_indent}"
        if match["inline_math"]:
            return f"${_join_lines(match['inline_math'])}$"
        if match["link_target"]:
            return self._format_link(self._convert_inline(match["link_text"]), match["link_target"])
        if match["section_label"]:
            return ""
        return match[0]

    def _convert_role(self, role: str, content: str) -> str:
        if role.startswith("cite"):
            return self._format_citation(role, content)
        if role == "math":
            return f"${_join_lines(content)}$"
        if role in ("sub", "sup"):
            return f"<{role}>{content}</{role}>"
        explicit_title = _EXPLICIT_TITLE.fullmatch(content)
        text, target = explicit_title.groups() if explicit_title else ("", content)
        if role in ("prf:ref", "ref", "numref", "eq", "doc", "download"):
            return self._format_link(text, target)
        if role in ("term", "abbr"):
            return text or target
        # What remains names a Python object or an option. A leading tilde keeps only the last component.
        return f"`{text or (target.rpartition('.')[2] if target.startswith('~') else target)}`"

    def _format_citation(self, role: str, content: str) -> str:
        parts = _CITATION_KEYS.fullmatch(content)
        prefix, key_list, suffix = parts.groups() if parts else (None, content, None)
        keys = [key.strip() for key in key_list.split(",")]
        if missing_keys := [key for key in keys if key not in self.index.citations]:
            raise ValueError(f"{self.page} cites {', '.join(missing_keys)}, which references.bib does not have")
        self.cited_keys.update(keys)
        citations = [self.index.citations[key] for key in keys]
        prefix = f"{prefix} " if prefix else ""
        suffix = f", {suffix}" if suffix else ""
        if role.startswith(("cite:t", "cite:ct")):
            return ", ".join(f"{citation.authors} ({prefix}{citation.year}{suffix})" for citation in citations)
        return f"({prefix}{'; '.join(f'{citation.authors}, {citation.year}' for citation in citations)}{suffix})"

    def _format_link(self, text: str, target: str) -> str:
        """Point a link at the file of the page that `target` names, directly or by a label."""
        directory = posixpath.dirname(self.page)
        path = re.sub(r"\.(md|ipynb)$", "", target.partition("#")[0])
        page = posixpath.normpath(posixpath.join(directory, path)).removeprefix("/")
        if page in self.index.titles:
            text = text or self.index.titles[page]
        elif label_target := self.index.targets.get(target.removeprefix("#")):
            page = label_target.page
            text = text or label_target.text
        else:
            return f"[{text or target}]({target})"
        if page == self.page:
            return text
        suffix = ".ipynb" if page in self.index.notebook_pages else ".md"
        return f"[{text}]({posixpath.relpath(page, directory or '.')}{suffix})"


def _join_lines(text: str) -> str:
    return re.sub(r"\s*\n\s*", " ", text.strip())


def _prepend_heading(heading: str, body: str) -> str:
    """Run `heading` into the first paragraph, unless `body` starts with another kind of block."""
    return f"{heading}\n\n{body}" if _STARTS_BLOCK.match(body) else f"{heading} {body}"
