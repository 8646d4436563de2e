"""Verdicts, and the claims ledger that is generated from them."""

import html
import io
import math
import re
from dataclasses import replace

import jupytext
import nbformat
import pytest
import yaml
from conftest import ROOT
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace

from paperbook import pages
from paperbook.display import report_claim
from paperbook.verdicts import Verdict, parse_verdicts
from paperlib import PaperlibError
from paperlib.utils.stats import FAILS, HOLDS, UNDECIDED, Estimate

BOOK = ROOT / "book"
SOURCES = sorted(path for path in BOOK.glob("[!_]*/*.py") if path.parent.name != "paperbook")
NUMBERED = re.compile(r"(theorem|lemma|corollary|remark|equation|algorithm|assumption|table|figure)_\d.*")
MARKUP = r"<script>alert(1)</script> *a* `b` $c$ [d](e) {ref}`f` \(g\) -- &amp;"
PAPER_CLAIM = {"source": "smoothing", "location": "§3.2, Table 2", "published": "+0.039"}


def get_page_name(source):
    return f"{source.parent.name}/{source.stem}"


@pytest.fixture
def ledger(monkeypatch):
    monkeypatch.syspath_prepend(BOOK / "_ext")
    import ledger

    return ledger


@pytest.fixture
def outputs(monkeypatch):
    """The cell outputs that `pages.verdict` displays."""
    recorded = []
    monkeypatch.setattr(pages, "display", lambda data, raw: recorded.append(new_output("display_data", data)))
    return recorded


def extract_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def test_verdict_with_every_field_round_trips_as_text(outputs):
    pages.verdict("not tested", "A claim\nnote: on two lines.", **PAPER_CLAIM, cause=MARKUP, note="a: b", main=True)
    outputs.append(new_output("stream", text="Verdict: reproduced\n"))
    expected = Verdict("not tested", "A claim note: on two lines.", **PAPER_CLAIM, cause=MARKUP, note="a: b", main=True)
    assert parse_verdicts(outputs) == [expected]
    assert extract_text(outputs[0].data["text/html"]) == (
        f"not tested Smoothing paper, §3.2, Table 2 {expected.claim} Paper: +0.039 Reason: {MARKUP} Note: a: b"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"status": "not reproduced"}, "status must be one of"),
        ({"source": "paper"}, "source must be one of"),
        ({"source": "book"}, "location must be empty"),
        ({"claim": " "}, "claim must not be empty"),
        ({"location": ""}, "location must not be empty"),
        ({"published": ""}, "published must not be empty"),
        ({"ours": ""}, "ours must not be empty"),
        ({"ours": 0.5}, "ours must be a string"),
        ({"status": "differs in our set-up"}, "cause must not be empty"),
        ({"status": "not tested"}, "cause must not be empty"),
    ],
)
def test_verdict_with_invalid_field_displays_nothing(outputs, changes, message):
    arguments = {"status": "reproduced", "claim": "A claim.", "ours": "+0.04"} | PAPER_CLAIM | changes
    with pytest.raises(PaperlibError, match=message):
        pages.verdict(**arguments)
    assert not outputs


def test_status_of_overlapping_interval_is_too_close_to_call():
    statuses = [pages.status_of(Estimate(2, 1, 3), above) for above in (0, 1, 2.5, 3, 4)]  # The bounds are strict.
    assert statuses == ["reproduced", *["too close to call"] * 2, *["differs in our set-up"] * 2]
    assert pages.status_of(Estimate(1, math.nan, math.nan)) == "too close to call"


def test_report_claim_shows_cause_only_if_unconfirmed(outputs):
    estimate = Estimate(2, 1, 3)
    outcomes = [report_claim("it rises", estimate, low, **PAPER_CLAIM, cause="Size.") for low in (0, 2, 4)]
    report_claim("β helps", estimate, source="book", cause="Size.", quantity="gain", number_format=".0f")
    assert outcomes == [HOLDS, UNDECIDED, FAILS]
    assert [(verdict.status, verdict.claim, verdict.cause) for verdict in parse_verdicts(outputs)] == [
        ("reproduced", "It rises", ""),
        ("too close to call", "It rises", "Size."),
        ("differs in our set-up", "It rises", "Size."),
        ("checked numerically", "β helps", ""),
    ]
    assert parse_verdicts(outputs)[-1].ours == "gain 2 (95% interval 1 to 3)"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("sigma", "high", "sigma must be a number, got 'high'.*-p sigma 0.5"),
        ("n", 2.5, "n must be.*2.5.*-p n 100"),
        ("early_stop", "false", "early_stop must be True or False, got 'false'.*-p early_stop True"),
    ],
)
def test_begin_with_wrong_type_gives_value_and_remedy(name, value, message):
    cells = ["sigma = 0.5\nn = 100\nearly_stop = True", f"# Parameters\n{name} = {value!r}"]
    with pytest.raises(PaperlibError, match=message):
        pages.begin({"In": cells, name: value})


def test_begin_in_kernel_hides_traceback_of_paperlib_errors_only():
    sources = [
        "sigma = 0.5",
        "# Parameters\nsigam = 1",
        "from paperbook import pages\npages.begin(globals())",
        "pages.parse_numbers('betas', 'x')",
        "pages.verdict('clarification', 'A claim.', source='book', ours='1')\nassert sigma > 1",
    ]
    notebook = new_notebook(cells=[new_code_cell(source) for source in sources])
    replies = []
    NotebookClient(
        notebook,
        allow_errors=True,
        on_cell_executed=lambda execute_reply, **_: replies.append(execute_reply["content"]),
    ).execute()
    assert [reply.get("ename") for reply in replies] == [None, None, "PaperlibError", "PaperlibError", "AssertionError"]
    unknown_name, bad_value, assertion = ("".join(reply["traceback"]) for reply in replies[2:])
    assert "sigam" in unknown_name
    assert "betas" in bad_value
    assert "Traceback" not in unknown_name + bad_value
    assert "Traceback" in assertion
    assert parse_verdicts(notebook.cells[-1].outputs) == [Verdict("clarification", "A claim.", "book", ours="1")]


@pytest.mark.parametrize("source", [path for path in SOURCES if NUMBERED.fullmatch(path.stem)], ids=get_page_name)
def test_numbered_page_has_a_verdict(ledger, source):
    assert get_page_name(source) in ledger.list_notebook_pages(BOOK)
    assert ledger.read_entries(BOOK, get_page_name(source))


def test_symbolic_verdict_follows_assertion_and_sympy_import():
    for source in SOURCES:
        for cell in jupytext.read(source).cells:
            before, separator, _ = cell.source.partition('"proved symbolically"')
            if separator:
                assert "assert " in before, source
                assert "import sympy" in source.read_text(), source


def test_exercise_has_dropdown_solution_and_assertion():
    exercise_count = 0
    for source in SOURCES:
        cells = jupytext.read(source).cells
        for index, cell in enumerate(cells):
            if "{admonition} Exercise" in cell.source:
                assert "{admonition} Solution\n:class: dropdown" in cell.source, source
                assert "hide-cell" in cells[index + 1].metadata.get("tags", []), source
                assert "assert " in cells[index + 1].source, source
                exercise_count += 1
    assert exercise_count


def build_site(directory, verdicts_by_page):
    """Build a book with these verdicts. Return the HTML of each page, and the warnings."""
    for page, verdicts in verdicts_by_page.items():
        bundles = [{"text/plain": verdict.format_text(), "text/html": verdict.format_html()} for verdict in verdicts]
        cells = [
            new_markdown_cell(f"# {page.title()}: a subtitle"),
            new_code_cell("verdict()", outputs=[new_output("display_data", bundle) for bundle in bundles]),
        ]
        nbformat.write(new_notebook(cells=cells), directory / f"{page}.ipynb")
    for page, directive in {"index": "ledger", "main": "ledger-main", "counts": "ledger-counts"}.items():
        (directory / f"{page}.md").write_text(f"# Title\n\n```{{{directive}}}\n```\n")
    parts = [{"caption": "Pages", "chapters": [{"file": page} for page in ["main", "counts", *verdicts_by_page]]}]
    (directory / "_toc.yml").write_text(yaml.safe_dump({"format": "jb-book", "root": "index", "parts": parts}))
    settings = {"extensions": ["myst_nb", "sphinx_external_toc", "ledger"], "nb_execution_mode": "off"}
    settings |= {"exclude_patterns": ["_build"], "suppress_warnings": ["myst-nb.lexer"], "html_theme": "basic"}
    output_directory = directory / "_build/html"
    doctree_directory = directory / "_build/doctrees"
    warnings = io.StringIO()
    with docutils_namespace():
        Sphinx(
            directory, None, output_directory, doctree_directory, "html", settings, status=None, warning=warnings
        ).build()
    return {path.stem: path.read_text() for path in output_directory.glob("*.html")}, warnings.getvalue()


def test_directives_group_count_link_and_escape_verdicts(ledger, tmp_path):
    own = Verdict("checked numerically", "Our own.", "book", ours="3 cases")
    first = Verdict("reproduced", MARKUP, **PAPER_CLAIM, ours=MARKUP, main=True)
    second = Verdict("differs in our set-up", "Comes second.", **PAPER_CLAIM, ours="0", cause="Size.")
    site, warnings = build_site(tmp_path, {"zebra": [own, first], "cat": [], "ant": [second]})
    assert not warnings

    attribution = "Smoothing paper, §3.2, Table 2"
    first_text = f"reproduced {attribution} · Zebra {MARKUP} Paper: +0.039 Ours: {MARKUP}"
    second_text = f"differs in our set-up {attribution} · Ant Comes second. Paper: +0.039 Ours: 0 Likely cause: Size."
    own_text = "checked numerically This book's own claim · Zebra Our own. Ours: 3 cases"
    assert f"{first_text} {second_text} This book’s claims ¶ {own_text}" in extract_text(site["index"])
    assert first_text in extract_text(site["main"])
    assert site["main"].count("ledger-entry") == 1
    assert "checked numerically 0 0 1 reproduced 1 0 0 too close to call 0 0 0" in extract_text(site["counts"])
    assert "in all 2 0 1" in extract_text(site["counts"])
    assert not any("<script>alert" in page for page in site.values())

    links = re.findall(r'href="(\w+)\.html#(verdict-\w+)"', site["index"])
    assert links == [("zebra", first.anchor), ("ant", second.anchor), ("zebra", own.anchor)]
    assert all(f'id="{anchor}"' in site[page] for page, anchor in links)


def test_ledger_with_repeated_claim_warns(ledger, tmp_path):
    verdict = Verdict("checked numerically", "They dig.", "book", ours="1")
    _, warnings = build_site(tmp_path, {"ant": [verdict, replace(verdict, ours="2")]})
    assert f"ant#{verdict.anchor}" in warnings
