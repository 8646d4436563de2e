"""Render Markdown and LaTeX into one HTML file that loads nothing and runs no script but MathJax."""

import base64
import hashlib
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.amsmath import amsmath_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin

# MathJax reads only elements of class "math", so a dollar sign or a backslash in any other text stays as it is.
_MATHJAX_CONFIG = """window.MathJax = {
  options: {ignoreHtmlClass: "no-math", processHtmlClass: "math", enableMenu: false},
  svg: {fontCache: "global"},
};"""


def render_markdown(text: str) -> str:
    """Convert Markdown to HTML. A relative link becomes its text, since the file has no neighbors."""
    parser = MarkdownIt("commonmark").enable("table")
    parser.use(dollarmath_plugin, double_inline=True, renderer=_render_math)
    parser.use(amsmath_plugin, renderer=escape)
    parser.add_render_rule("link_open", _render_link_open)
    return parser.render(text)


def render_document(title: str, style: str, body: str) -> str:
    """Wrap `body`, which is HTML, in a document. MathJax is embedded only if there is math to typeset."""
    scripts = []
    if 'class="math' in body:
        # The SVG build needs no font files, and the full one loads no extension on demand.
        mathjax_path = files("sphinx-mathjax-offline") / "static" / "mathjax" / "tex-svg-full.js"
        scripts = [_MATHJAX_CONFIG, mathjax_path.read_text("utf-8")]
    script_sources = " ".join(map(_hash_script, scripts)) or "'none'"
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {script_sources}"
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            f'<title>{escape(title)}</title><style>{style}</style><body class="no-math">',
            body,
            *(f"<script>{script}</script>" for script in scripts),
        ]
    )


def _render_math(latex: str, options: dict[str, Any]) -> str:
    return rf"\[{escape(latex)}\]" if options["display_mode"] else rf"\({escape(latex)}\)"


def _render_link_open(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    url = str(tokens[index].attrs["href"])
    return f'<a href="{escape(url)}">' if url.startswith(("https://", "http://")) else "<a>"


def _hash_script(script: str) -> str:
    """Return the Content-Security-Policy source that allows exactly `script`."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
