"""Escaping text for LaTeX, with no package."""

import re
import unicodedata
from collections.abc import Iterable

from paperlib.errors import PaperlibError, sanitize_text

_TEXT_COMMANDS = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After \\, a bracket or a star would be read as its argument.
    "*": "{*}",
}
_MATH_COMMANDS = r"""
α \alpha  β \beta  γ \gamma  δ \delta  ε \varepsilon  ϵ \epsilon  ζ \zeta  η \eta  θ \theta  ϑ \vartheta  ι \iota
κ \kappa  λ \lambda  μ \mu  µ \mu  ν \nu  ξ \xi  ο o  π \pi  ρ \rho  σ \sigma  ς \varsigma  τ \tau  υ \upsilon
φ \varphi  ϕ \phi  χ \chi  ψ \psi  ω \omega  Γ \Gamma  Δ \Delta  ∆ \Delta  Θ \Theta  Λ \Lambda  Ξ \Xi  Π \Pi
Σ \Sigma  Υ \Upsilon  Φ \Phi  Ψ \Psi  Ω \Omega  ℓ \ell  ≤ \leq  ≥ \geq  ≠ \neq  ≈ \approx  ∼ \sim  ± \pm  × \times
· \cdot  − -  ∞ \infty  √ \surd  ∈ \in  → \rightarrow  ← \leftarrow  ↑ \uparrow  ↓ \downarrow  ‖ \|  ′ '
"""
_COMMANDS = _TEXT_COMMANDS | {symbol: f"${command}$" for symbol, command in re.findall(r"(\S) (\S+)", _MATH_COMMANDS)}
# In decomposed form: the characters that LaTeX's default font encoding typesets from UTF-8.
_NATIVE = re.compile("[ -~ßæœøłıÆŒØŁ–—‘’“”…°†‡§][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]?")


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally. Raise PaperlibError for a character that needs a package."""
    return "".join(map(_escape_character, unicodedata.normalize("NFC", text)))


def format_latex_name(name: str, is_latex: bool) -> str:
    """Return a user's `name` for a table cell: typeset literally, unless `is_latex`."""
    if is_latex:
        return f"{{{sanitize_text(name)}}}"  # The braces limit a declaration such as \bfseries to the name.
    return escape_latex(sanitize_text(name))


def _escape_character(character: str) -> str:
    if character in _COMMANDS:
        return _COMMANDS[character]
    if _NATIVE.fullmatch(unicodedata.normalize("NFD", character)):
        return character
    for tag, command in (("<super>", "textsuperscript"), ("<sub>", "textsubscript")):
        if unicodedata.decomposition(character).startswith(tag):
            return rf"\{command}{{{escape_latex(unicodedata.normalize('NFKC', character))}}}"
    raise PaperlibError(
        f"LaTeX needs a package for {character!r} (U+{ord(character):04X}): rename it, or write it in LaTeX"
    )


def format_latex_comment(text: str) -> str:
    """Return `text` as a one-line comment. TeX converts ^^M to a line break even there, so carets are removed."""
    return f"% {sanitize_text(text).replace('^', ' ')}"


def format_latex_row(escaped_cells: Iterable[str]) -> str:
    return " & ".join(escaped_cells) + r" \\"
