"""Converting a page's MyST to plain Markdown, and back."""

import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from paperbook.book_index import read_book_index
from paperbook.notebooks import convert_to_plain_markdown, restore_myst
from paperbook.plain_markdown import MarkdownConverter

LEMMA = "```{prf:lemma} Second\n:label: lem-second\nIt holds.\n```"
EQUATION = "$$a\n  - b$$ (eq-difference)"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    book = tmp_path_factory.mktemp("book")
    (book / "part").mkdir()
    (book / "_toc.yml").write_text("root: index\nchapters: [{file: part/first}, {file: part/second}]")
    (book / "index.md").write_text("# Home\n\n(setup)=\n## Setting up\n")
    (book / "part/first.py").write_text(
        "# %% [markdown]\n# # First\n# ```{prf:lemma}\n# :label: lem-first\n# Text.\n# ```\n"
        "# ```{prf:theorem} 5.1, a bound\n# :nonumber:\n# :label: thm-bound\n# Text.\n# ```\n"
    )
    (book / "part/second.md").write_text(f"# Second\n\n{LEMMA}\n\n{EQUATION}\n")
    (book / "references.bib").write_text(
        r"@misc{one, author={L{\'e}vy, P. and Doe, J.}, title={On {X}}, year={1925}, url={https://example.org}}"
        r"@misc{many, author={Roe, A. and Poe, B. and Moe, C.}, title={On Y}, year={2019}}"
    )
    return read_book_index(book)


@pytest.mark.parametrize(
    ("myst", "expected"),
    [
        (LEMMA, "> **Lemma 2 (Second).** It holds."),
        ("```{prf:theorem} 5.1, a bound\n:nonumber:\n1. Step.\n```", "> **Theorem 5.1, a bound.**\n>\n> 1. Step."),
        ("```{prf:proof}\nBy {prf:ref}`lem-first`.\n```", "**Proof.** By [Lemma 1](first.ipynb). ∎"),
        (
            "````{admonition} Solution\n:class: dropdown\n```{math}\nx\n```\n````",
            "<details>\n<summary><b>Solution</b></summary>\n\n$$x$$\n\n</details>",
        ),
        (":::{note}\nText.\n:::", "> **Note.** Text."),
        (f"So\n{EQUATION}\nby {{eq}}`eq-difference`.", "So\n\n$$a - b \\tag{1}$$\n\nby (1)."),
        ("1. So\n   $$x$$\n   holds.\n2. $a\n+ b$", "1. So\n\n   $$x$$\n\n   holds.\n2. $a + b$"),
        ("{prf:ref}`thm-bound`, {prf:ref}`it <thm-bound>`", "[Theorem 5.1](first.ipynb), [it](first.ipynb)"),
        (
            "[$[0, 1]$](first), [](../index), {ref}`setup`",
            "[$[0, 1]$](first.ipynb), [Home](../index.md), [Setting up](../index.md)",
        ),
        ("{cite:t}`one` {cite:p}`one,many`", "Lévy and Doe (1925) (Lévy and Doe, 1925; Roe et al., 2019)"),
        ("(label)=\n## On {term}`radii <radius>` and {class}`~a.B`", "## On radii and `B`"),
    ],
)
def test_converter_given_myst_returns_plain_markdown(index, myst, expected):
    assert MarkdownConverter(index, "part/second").convert(myst) == expected


@pytest.mark.parametrize("text", ["`[a](first)` and $[a](first)$", "```sh\n[a](first) $x\n$y\n```", "[a](https://a.b)"])
def test_converter_given_code_math_or_a_url_changes_nothing(index, text):
    assert MarkdownConverter(index, "part/second").convert(text) == text


def test_converter_given_an_unknown_citation_raises(index):
    with pytest.raises(ValueError, match="part/second cites missing"):
        MarkdownConverter(index, "part/second").convert("{cite:t}`missing`")


def test_restore_myst_after_conversion_returns_the_original(index):
    notebook = new_notebook(cells=[new_markdown_cell(f"{{cite:t}}`one`\n\n{LEMMA}"), new_code_cell("1")])
    plain_notebook = convert_to_plain_markdown(notebook, index, "part/second")
    assert plain_notebook.cells[-1].source == "## References\n\n- Lévy, Doe (1925). [On X](https://example.org)."
    assert restore_myst(plain_notebook) == notebook
