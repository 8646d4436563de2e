"""`paperlib rerun`: the report on a grid of parameters, and the site."""

import re
import shutil
from pathlib import Path

import jupytext
import matplotlib
import nbformat
import pytest
from conftest import ROOT
from nbformat.v4 import new_code_cell, new_notebook

from paperbook import page_lookup, pages
from paperbook.book_index import read_book_index
from paperbook.notebooks import convert_to_plain_markdown
from paperbook.page_lookup import find_pages, get_page_name
from paperbook.parameter_grid import parse_grid
from paperlib import PaperlibError

pytestmark = pytest.mark.usefixtures("project_directory")

KERNEL_SPEC = {"name": "python3", "display_name": "Python 3", "language": "python"}
FIRST_PAGE = """# %% [markdown]
# # First
# ```{prf:lemma}
# :label: lem-first
# Text.
# ```

# %% tags=["parameters"]
size = 1

# %%
assert size < 10, "too " + "large"
"""
SECOND_PAGE = r"""# %% [markdown]
# # Second
# {cite:t}`cohen2019` use {prf:ref}`lem-first`, from [the first page](first) and [the guide](../guide.md).
# ```{prf:lemma} Doubling
# :label: lem-second
# $x + x = 2x$.
# ```
# ```{prf:proof}
# By counting.
# ```

# %% tags=["parameters"]
sigma = 0.5
label = None

# %%
from IPython.display import display

print("twice sigma is", 2 * sigma, label)
pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
display({"image/png": pixel}, raw=True)
"""


@pytest.fixture
def small_book(tmp_path, monkeypatch):
    """Replace the book by two quick pages and a guide, with the real configuration and extensions."""
    book = tmp_path / "book"
    for name in ("_ext", "_static"):
        shutil.copytree(ROOT / "book" / name, book / name)
    for name in ("_config.yml", "references.bib", "references.md"):
        shutil.copy(ROOT / "book" / name, book)
    (book / "_toc.yml").write_text(
        "format: jb-book\nroot: index\nparts:\n- caption: Part\n"
        "  chapters: [{file: guide}, {file: part/first}, {file: part/second}, {file: references}]"
    )
    (book / "index.md").write_text("# Home\n")
    (book / "guide.md").write_text("# Guide\n")
    (book / "part").mkdir()
    (book / "part/first.py").write_text(FIRST_PAGE)
    (book / "part/second.py").write_text(SECOND_PAGE)
    index = read_book_index(book)
    for page in index.notebook_pages:
        notebook = jupytext.read(book / f"{page}.py")
        notebook.metadata = {"kernelspec": KERNEL_SPEC}
        nbformat.write(convert_to_plain_markdown(notebook, index, page), book / f"{page}.ipynb")
    monkeypatch.setattr(page_lookup, "find_repository_root", lambda: tmp_path)


def read_article(path):
    return re.search(r"<article.*</article>", Path(path).read_text("utf-8"), re.DOTALL)[0]


def strip_tags(html):
    return " ".join(re.sub("<[^>]*>", "", html).split())


def test_find_pages_given_a_directory_and_one_of_its_pages_returns_each_once(small_book):
    assert list(map(get_page_name, find_pages(["second", "part"]))) == ["part/second", "part/first"]


def test_parse_grid_returns_every_combination():
    settings = ["n=1e3, 20", "betas=[0,3],6", "early_stop=false", "n=20"]
    expected = [{"n": n, "betas": betas, "early_stop": False} for n in (1000.0, 20) for betas in ([0, 3], 6)]
    assert parse_grid(find_pages(["smoothing/table_1"]), settings) == expected


@pytest.mark.parametrize(
    ("page", "setting", "message"),
    [
        ("table_1", "n=1", "abstention/table_1 or smoothing/table_1"),
        ("table_9", "n=1", "neither a file nor a page"),
        ("lemma_1", "sigman=1", "Did you mean sigma_n"),
        ("lemma_1", "sigma_n", "must be like"),
        ("lemma_1", "sigma_n=" + "1" * 60 + "[", "must be like"),
        ("lemma_1", "sigma_n=" + ",".join(map(str, range(201))), "more than the limit"),
    ],
)
def test_parse_grid_given_an_invalid_page_or_setting_raises(page, setting, message):
    with pytest.raises(PaperlibError, match=message):
        parse_grid(find_pages([page]), [setting])


def test_report_of_concurrent_reruns_shares_their_training(run_cli):
    settings = ["profile=quick", "betas=0", "n=300", "images=20", "cert_sigma_n=0.3,0.4"]
    Path("table_1.html").write_text("existing")
    assert run_cli("rerun", "smoothing/table_1", *settings, "--jobs", 2).strip() == "table_1-2.html"
    report = Path("table_1-2.html").read_text("utf-8").partition("<script>")[0]
    assert all(f"<td>cert_sigma_n = {sigma}; NU(0.5, 0.433)</td>" in report for sigma in (0.3, 0.4))
    assert report.count("<img") == 7
    assert "% ±&nbsp;" in report
    assert "% [" not in report  # Each accuracy has one interval.
    assert sorted(run.name[:5] for run in Path("home/runs").iterdir()) == ["certi", "certi", "train"]
    assert Path("table_1.html").read_text() == "existing"


def test_report_with_a_failed_point_shows_the_proof_both_points_and_values_as_text(run_cli, small_book):
    with pytest.raises(SystemExit, match="1 of 2 reruns failed, first with sigma = None, label = <u>"):
        run_cli("rerun", "second", "sigma=none,0.25", "label=<u>", "--out", "out.html")
    report, _, scripts = Path("out.html").read_text("utf-8").partition("<script>")
    assert "<u>" not in report
    assert "Failed: sigma = None. TypeError" in report
    assert "twice sigma is 0.5 &lt;u&gt;" in report
    assert r"Lemma 2 (Doubling). \(x + x = 2x\). Proof. By counting. ∎" in strip_tags(report)
    assert "MathJax" in scripts
    assert not re.findall(r'(?:href|src)="(?!data:|https://)', report)


def test_report_with_a_dead_kernel_has_one_failed_point(run_cli):
    cells = [
        new_code_cell("should_exit = False", metadata={"tags": ["parameters"]}),
        new_code_cell("import os\nos._exit(1) if should_exit else 6 * 7"),
    ]
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": KERNEL_SPEC}), "custom.ipynb")
    with pytest.raises(SystemExit, match=r"1 of 2 reruns failed.*DeadKernelError"):
        run_cli("rerun", "custom.ipynb", "should_exit=true,false")
    assert "<pre>42</pre>" in Path("custom.html").read_text()


def test_site_of_one_page_keeps_its_numbering_and_unlinks_omitted_pages(run_cli, small_book):
    output = run_cli("rerun", "second", "sigma=0.25", "label=<u>*x*", "--site", "out")
    assert output.strip() == str(Path("out/index.html"))
    article = read_article("out/part/second.html")
    text = strip_tags(article)
    assert "rerun with sigma = 0.25 (default: 0.5), label = &lt;u&gt;*x* (default: unset)" in text
    assert "use Lemma 1, from the first page and the guide. Lemma 2 (Doubling)" in text
    assert "twice sigma is 0.5" in text
    assert 'class="proof lemma' in article
    assert not Path("out/part/first.html").exists()
    for path, anchor in re.findall(r'<a [^>]*href="([^"#]*)#?([^"]*)"', article):
        target = Path("out/part", path or "second.html").read_text("utf-8")
        assert not anchor or f'id="{anchor}"' in target
    [download_path] = Path("out/_downloads").glob("*/second.ipynb")
    cells = nbformat.read(download_path, 4).cells
    assert "**Lemma 2 (Doubling).**" in cells[0].source
    assert "image/png" in cells[-2].outputs[-1].data


def test_site_of_all_pages_routes_each_parameter_and_shows_a_failure(run_cli, small_book):
    with pytest.raises(SystemExit, match=r"1 of 2 reruns failed, first part/first \(AssertionError: too large\)"):
        run_cli("rerun", "all", "sigma=2", "size=20", "--site", "out")
    first_text = strip_tags(read_article("out/part/first.html"))
    assert "rerun with size = 20 (default: 1). " in first_text
    assert "This rerun failed AssertionError: too large" in first_text
    second_article = read_article("out/part/second.html")
    assert "rerun with sigma = 2 (default: 0.5). " in second_article
    assert 'href="first.html#lem-first"' in second_article
    assert "rerun of the book with sigma = 2, size = 20" in read_article("out/guide.html")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("all sigmas=1 --site out", r"none of the 2 pages has a parameter sigmas\. Did you mean sigma"),
        ("all sigma=1,2 --site out", "one value of sigma, got 1,2"),
        ("all --site book", "book exists already"),
        ("all --site book/index.md/out", "cannot write"),
        ("all --site out --out out.html", "not both"),
        ("first second", "a report takes one page, got 2"),
        ("custom.ipynb --site out", "only pages of the book"),
        ("first custom.ipynb --site out", "only pages that .* lists"),
    ],
)
def test_rerun_given_invalid_arguments_fails_before_executing(run_cli, small_book, arguments, message):
    shutil.copy("book/part/first.ipynb", "custom.ipynb")
    with pytest.raises(SystemExit, match=message):
        run_cli("rerun", *arguments.split())
    assert {path.name for path in Path().iterdir()} == {"book", "custom.ipynb"}  # Executing creates home/.


def test_begin_given_papermills_injected_paths_accepts_them():
    injected = "# Parameters\nPAPERMILL_INPUT_PATH = 'in.ipynb'\nPAPERMILL_OUTPUT_PATH = 'out.ipynb'\nn = 1e3\n"
    namespace = {"In": ["n = 10", injected], "n": 1e3}
    with matplotlib.rc_context():
        pages.begin(namespace)
    assert namespace["n"] == 1000
