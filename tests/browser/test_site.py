"""The built site in Chromium, at phone and desktop widths, with no network."""

import json
import re
import socket
import subprocess
import sys
from functools import cache
from html import unescape
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from pypdf import PdfReader
from site_client import SITE, WIDE, SiteClient, launch_chromium, list_page_names, serve_directory

PAGES = list_page_names()
INSPECT_PAGE = Path(__file__).with_name("inspect_page.js").read_text()
INSPECT_LAYOUT = Path(__file__).with_name("inspect_layout.js").read_text()
MAX_PAGE_BYTES = 1_500_000  # A page with its images. The scripts and fonts that all pages share are not counted.
SLIDER_COUNTS = {"smoothing/playground": 5, "abstention/playground": 2}
PAGE_WITH_PUBLISHED_VALUES = re.compile(r"\w+/(table_\d|headline)")


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def client(browser):
    with serve_directory(SITE) as base_url:
        yield SiteClient(browser, base_url)


@cache
def read_anchors(path):
    return {unescape(anchor) for anchor in re.findall(r'\sid="([^"]*)"', path.read_text("utf-8"))}


def find_faults(client, directory, name):
    """Visit a page once, and return its faults at both widths. Each begins with its category."""

    def resolve_local_urls(urls):
        parsed_urls = [urlsplit(url) for url in set(urls) if url.startswith(client.base_url)]
        return [(directory / (unquote(url.path[1:]) or "index.html"), unquote(url.fragment)) for url in parsed_urls]

    page = client.open_page(f"{name}.html")
    inspection = page.evaluate(INSPECT_PAGE)
    narrow_layout = page.evaluate(INSPECT_LAYOUT, {"allowScrolling": True})
    faults = inspection["faults"] + narrow_layout["faults"]
    if PAGE_WITH_PUBLISHED_VALUES.fullmatch(name) and not narrow_layout["publishedTableCount"]:
        faults.append("published values: no table has any")
    if narrow_layout["elementCount"]:
        client.resize(WIDE)
        faults += page.evaluate(INSPECT_LAYOUT, {"allowScrolling": False})["faults"]
    faults += client.errors

    for path, anchor in resolve_local_urls(inspection["links"]):
        if not path.is_file():
            faults.append(f"link: {path.relative_to(directory)}")
        elif anchor and anchor not in read_anchors(path):
            faults.append(f"anchor: {path.relative_to(directory)}#{anchor}")
    image_paths = [path for path, _ in resolve_local_urls(inspection["images"]) if path.is_file()]
    byte_count = sum(path.stat().st_size for path in [directory / f"{name}.html", *image_paths])
    if byte_count > MAX_PAGE_BYTES:
        faults.append(f"size: {byte_count:,} bytes")
    return faults


@pytest.mark.parametrize("name", PAGES)
def test_page_at_both_widths_has_no_faults(client, name):
    faults = find_faults(client, SITE, name)
    assert not faults, "\n".join(faults)


def test_find_faults_faulty_page_reports_each_and_sends_no_external_request(browser, tmp_path):
    (tmp_path / "_static").symlink_to(SITE / "_static")
    with socket.create_server(("127.0.0.1", 0)) as external_server, serve_directory(tmp_path) as base_url:
        (tmp_path / "bad.html").write_text(rf"""<!doctype html>
            <script src="_static/mathjax/tex-chtml.js"></script>
            <script src="http://127.0.0.1:{external_server.getsockname()[1]}/external.js"></script>
            <script>throw Error("injected")</script>
            <article style="overflow: hidden">
              <p class="math">\(x^1^2\)</p> <p class="math">\(\nonsense\)</p> <p class="math">bare</p>
              <a href="missing.html">link</a> <a href="#missing">anchor</a> <img src="missing.png" alt="missing.png">
              <details><p style="width: 500px">collapsed</p></details>
              <div class="math" style="overflow: auto">\[x \hspace{{200em}} y\]</div>
              <div style="overflow: auto"><table style="width: 2000px"><tr><th>row<td>1<td>published</table></div>
            </article><!-- {" " * MAX_PAGE_BYTES} -->""")
        faults = "\n".join(find_faults(SiteClient(browser, base_url), tmp_path, "bad"))
        external_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            external_server.accept()
    for expected in [
        "console: .*external.js",
        "script: injected",
        "math: <mjx-merror>",
        "math: .*nonsense",
        "math: unrendered",
        "link: missing.html",
        "anchor: bad.html#missing",
        "alt: missing.png",
        "image: missing.png",
        "overflow: .*collapsed",
        "size: ",
        "clipped: at 1280 px, <table>",
        "clipped: at 1280 px, <mjx-math>",
        "no cue: at 390 px, <table>",
        "no cue: at 390 px, <mjx-math>",
        "published values: at 390 px",
        "row labels: at 390 px",
    ]:
        assert re.search(expected, faults)


@pytest.mark.parametrize("header", ["measured", "published"])
def test_table_too_wide_to_compact_keeps_row_labels_in_view(client, header):
    page = client.open_page("references.html")
    table = f"<thead><tr><th>{f'<th>{header}' * 20}<tbody><tr><th>label{'<td>0.123' * 20}"
    page.evaluate("html => document.querySelector('article').innerHTML = html", f"<table>{table}</table>")
    page.evaluate("bookLayout.fitContent()")
    assert page.evaluate(INSPECT_LAYOUT, {"allowScrolling": True})["faults"] == []
    is_clipped = bool(page.evaluate(INSPECT_LAYOUT, {"allowScrolling": False})["faults"])
    assert is_clipped == (header == "measured")


def test_search_box_finds_lemma_and_shows_excerpt(client):
    page = client.open_page("search.html")
    search_box = page.locator("input[name=q]:visible").first
    search_box.fill("Lemma 3")
    search_box.press("Enter")
    first_result = page.locator("#search-results li").first
    assert "\\" not in first_result.locator(".context").text_content()
    first_result.locator('a[href*="smoothing/lemma_3.html"]').click()
    page.wait_for_url("**/smoothing/lemma_3.html")
    assert not client.errors


def list_numbered_results():
    """Return (name, page) for each numbered page, such as theorem_5_1, and each numbered statement."""
    results = set()
    for page_name in PAGES:
        if match := re.fullmatch(r"\w+/([a-z]+)_([\d_]+)", page_name):
            results.add((f"{match[1].title()} {match[2].replace('_', '.')}", page_name))
        html = (SITE / f"{page_name}.html").read_text("utf-8")
        results |= {(name, page_name) for name in re.findall(r'"caption-number">([A-Z]\w+ [\d.]+) <', html)}
    return sorted(results)


def test_search_numbered_result_ranks_its_page_in_first_three(client):
    results = list_numbered_results()
    assert {"Theorem 5.1", "Lemma 3", "Table 4", "Figure 2"} <= {name for name, _ in results}
    # Sphinx sorts its results with the best last.
    rank_pages = """names => names.map((name) =>
        Search._performSearch(...Search._parseQuery(name)).slice(-3).map(([page]) => page))"""
    rankings = client.open_page("search.html").evaluate(rank_pages, [name for name, _ in results])
    assert [(name, page) for (name, page), ranking in zip(results, rankings, strict=True) if page not in ranking] == []


def test_search_excerpt_text_has_no_tex(client):
    extract_text = """names => Promise.all(names.map(async (name) =>
        Search.htmlToText(await (await fetch(`${name}.html`)).text())))"""
    texts = dict(zip(PAGES, client.open_page("search.html").evaluate(extract_text, PAGES), strict=True))
    assert "σ" in texts["smoothing/lemma_3"]
    matches = {name: re.search(r"\\[A-Za-z(\[].{0,40}", text) for name, text in texts.items()}
    pages_with_latex_code = {"manual/results", "manual/tutorial"}
    assert {name for name, match in matches.items() if match} == pages_with_latex_code


def read_explorer_state(explorer, slider):
    plot = explorer.locator(".plot").inner_html()
    readout = explorer.get_by_role("status").text_content()
    return plot, readout, slider.get_attribute("aria-valuetext")


@pytest.mark.parametrize(("name", "slider_count"), SLIDER_COUNTS.items())
def test_slider_arrow_key_changes_figure(client, name, slider_count):
    page = client.open_page(f"{name}.html")
    assert page.get_by_role("slider", name=re.compile(r"\w")).count() == slider_count
    for explorer in page.locator(".explorer").all():
        for slider in explorer.get_by_role("slider").all():
            initial_state = read_explorer_state(explorer, slider)
            slider.press("ArrowRight")
            new_state = read_explorer_state(explorer, slider)
            assert all(new != old for new, old in zip(new_state, initial_state, strict=True))
            slider.press("ArrowLeft")
            assert read_explorer_state(explorer, slider) == initial_state
    assert not client.errors


def test_sliders_at_extremes_show_closed_form_bound(client):
    page = client.open_page("smoothing/playground.html")
    for name, key in [("Top-class fraction", "End"), ("Samples n", "Home"), ("Failure probability α", "End")]:
        page.get_by_role("slider", name=name).press(key)
    assert f"100 votes of 100 give p ≥ {0.1 ** (1 / 100):.5f}" in page.get_by_role("status").last.text_content()


def test_download_link_gives_parameterized_notebook(client):
    page = client.open_page("smoothing/theorem_1.html")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the notebook").click()
    assert download.value.suggested_filename == "theorem_1.ipynb"
    assert "parameters" in json.loads(download.value.path().read_text("utf-8"))["cells"][1]["metadata"]["tags"]


def test_notebook_page_shows_its_papermill_command():
    notebook_names = [name for name in PAGES if (SITE / "_sources" / f"{name}.ipynb").is_file()]
    assert notebook_names
    for name in notebook_names:
        section = (SITE / f"{name}.html").read_text("utf-8").partition('id="rerun-this-page"')[2]
        assert f"papermill book/{name}.ipynb out.ipynb" in re.sub("<[^>]*>", "", section)


def test_pdf_contents_give_each_chapters_page_number(tmp_path):
    script = Path(__file__).parents[2] / "book/_ext/print_pdf.py"
    output_path = tmp_path / "book.pdf"
    subprocess.run([sys.executable, script, SITE, output_path, "smoothing/lemma_3", "references"], check=True)
    texts = [page.extract_text() for page in PdfReader(output_path).pages]
    for title in ("Lemma 3", "References"):
        page_number = int(re.search(rf"{title}.*?(\d+)$", texts[1], re.MULTILINE)[1])
        assert re.match(rf"{page_number}\n(.*\n)*{title}", texts[page_number - 1])  # The footer is extracted first.
    assert "\\(" not in "".join(texts)
    assert b"file:" not in output_path.read_bytes()
