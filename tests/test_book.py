"""The pages as files, under papermill, under nbval and in the build."""

import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import jupytext
import nbformat
import papermill
import pytest
import yaml
from conftest import ROOT
from jupyter_client import AsyncKernelClient
from jupyter_client.manager import start_new_kernel

from paperbook import pages
from paperbook.book_index import read_book_index
from paperbook.notebooks import convert_to_plain_markdown, restore_myst
from paperbook.page_lookup import get_page_name
from paperlib import PaperlibError

BOOK = ROOT / "book"
SOURCES = sorted(path for path in BOOK.glob("[!_]*/*.py") if path.parent.name != "paperbook")
for_each_page = pytest.mark.parametrize("source", SOURCES, ids=get_page_name)
SMALL_TABLE = {"profile": "quick", "n": 1000, "images": 50}
ONE_ENCODER = {"profile": "quick", "encoders": "supervised"}

# For each page, parameters other than its defaults, and text that its output must then contain.
RERUNS = {
    "smoothing/theorem_1": ({"sigma": 1.0, "margin": 0.7, "n": 7000}, "R = 0.700000"),
    "smoothing/theorem_2": ({"sigma": 0.25, "margin": 2.0}, "R = 0.433013"),
    "smoothing/algorithms": ({"sigma": 1.0, "margin": 0.4, "n": 300, "trials": 100}, "P(radius > 0.4) = 0.04"),
    "smoothing/lemma_1": ({"sigma_n": 0.05}, "f(0.5) = 0.6667"),
    "smoothing/lemma_2": ({"sigma_u": 1.5}, "F(0.5) = 0.5962"),
    "smoothing/lemma_3": ({"sigma_u": 1.155}, "corrected -0.3920"),
    "smoothing/kurtosis": ({"sigma": 3.0, "draws": 10_000}, "± 0.0"),
    "smoothing/figure_1": ({"left_sigma_u": 0.433}, "NormalUniform(0.5, 0.433)"),
    "smoothing/figure_2": ({"right_sigma_u": "3,1"}, "NormalUniform(1, 3)"),
    "smoothing/figure_3": ({"kurtoses": [-1.19]}, "K = -1.1900"),
    "smoothing/equation_2": ({"weight": 0, "eta": 0}, "L = 0.569717"),
    "smoothing/similarity": ({"classes": 2, "seed": 7}, "R_S = 0.426312"),
    "smoothing/hybrid": ({"profile": "quick"}, "Profile quick"),
    "beyond/early_stopping": ({"profile": "quick", "trials": 4000}, "Profile quick"),
    "smoothing/table_1": (
        {"profile": "quick", "sigma_n": 0.25},
        "sigma_n = 0.25, sigma_u = 0.2165, cert_sigma_n = 0.3, cert_sigma_u = 0.325",
    ),
    "smoothing/method": ({"profile": "quick"}, "Profile quick; 250 test images"),
    "smoothing/table_2": (SMALL_TABLE | {"sigma_n": 0.25}, "At σ_N = 0.25, R_S beats R_N in mean ACR"),
    "smoothing/table_3": (SMALL_TABLE | {"sigma_n": 0.25, "kurtoses": -1.2}, "K = -0.22 beats K = -1.20"),
    "smoothing/table_4": (SMALL_TABLE | {"sigma": 0.3}, "At σ = 0.3, Gaussian training transfers better"),
    "smoothing/headline": (SMALL_TABLE | {"sigma_n": "0.1,0.45"}, "From σ_N = 0.1 to 0.45, accuracy falls"),
    "smoothing/playground": ({"sigma_n": 1.0, "sigma_u": 1.155, "n": 7000}, "K = -0.392"),
    "smoothing/gallery": ({"sigma_n": 0.25, "n": 100}, "Gaussian(0.25): "),
    "beyond/flagships": ({"sigma": 0.5, "margin": 1.1}, "radius over σ 2.20"),
    "beyond/two_class_bound": ({"top": 0.6, "rival": 0.1, "trials": 2000}, "R = 0.3837, against 0.1267"),
    "beyond/box_constraint": ({"sigma": 0.7, "p": 0.94}, "plain 1.067, box 1.138"),
    "beyond/uniform_l2": ({"dim": 2, "p": 1.0}, "at the exact radius, 0.7174"),
    "beyond/pgd_attack": ({"images": 15, "sigma": 0.4, "n": 4000}, "Gaussian(0.4); n = 4,000"),
    "abstention/playground": ({"encoder": "self-supervised", "abstention": 0.1}, "start at τ = 1.77 and"),
    "abstention/threat_model": ({"n3": 1}, "E_adv = 0.1400"),
    "abstention/algorithm_1": ({"sigma": 1.5}, "4 of 60 points survive σ = 1.5"),
    "abstention/figure_1": ({"gain": 0.8}, "greatest stretch at x: 0.0636"),
    "abstention/figure_2": ({"angle": 10}, "τ_c = 0.424, so τ = 0.7 is fooled"),
    "abstention/theorem_4_1": ({"classes": 10}, "bound 0.800"),
    "abstention/figure_3": ({"opening": 10}, "(exactly 0.972)"),
    "abstention/equation_1": ({"temperature": 0.05}, "at T = 0.05 the loss is 19.6270"),
    "abstention/theorem_5_1": ({"tau": 0.05}, "Theorem 5.1     0.098"),
    "abstention/theorem_5_2": ({"kappa": 200}, "min(1, κp) = 1.0000"),
    "abstention/outlier_removal": ({"sigma": 1.2}, "σ = 1.20: 400 deleted"),
    "abstention/assumption_1": ({"tau": 0.1}, "25 of 32 balls are kept"),
    "abstention/theorem_5_3": ({"balls": 100, "m": 800}, "exact 0.031753"),
    "abstention/figure_4": ({"r": 3.0}, "formula 0.0234"),
    "abstention/theorem_6_1": ({"r": 1000.0}, "τ* = 0.1488"),
    "abstention/theorem_6_2": ({"tau_max": 5.0, "rounds": 200}, "over 200 rounds"),
    "abstention/corollary_6_3": ({"rounds": 1600}, "over 1600 rounds"),
    "abstention/remark_1": ({"kappa": 16.0}, "κ = 16: E_adv(0.5) = 1.000"),
    "abstention/remark_2": ({"sigma_max": 0.1}, "for σ in (0.000, 0.100]"),
    "abstention/table_1": (ONE_ENCODER | {"tau": 1.5, "sigma": 1, "n3": 4, "images": 50}, "features; n3 = 4"),
    "abstention/figure_5": (ONE_ENCODER | {"sigma": "0,999", "images": 50}, "σ = 999 deletes every point"),
    "beyond/subspace_dimension": (ONE_ENCODER | {"n3": "1,64", "tau": 2.5, "images": 20}, "τ = 2.5"),
    "beyond/learned_threshold": ({"encoders": "self-supervised", "cost": 2}, "best on validation"),
    "manual/tutorial": ({"sigma": 0.15, "seeds": 1, "epochs": 2, "n": 200, "images": 20}, "0.30 & Baseline"),
}


@pytest.fixture(autouse=True)
def require_stored_runs(isolated_home, monkeypatch):
    monkeypatch.setenv("PAPERLIB_FROZEN", "1")


def list_cell_contents(notebook):
    return [
        (cell.cell_type, cell.source, cell.metadata.get("tags"), cell.metadata.get("mystnb")) for cell in notebook.cells
    ]


@pytest.fixture(scope="module")
def kernel():
    """One kernel for all the pages, since importing torch takes longer than most of them. nbval starts fresh ones."""
    manager, client = start_new_kernel(stderr=subprocess.DEVNULL)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def execute_page(kernel, tmp_path_factory, monkeypatch):
    """Return a function that gives all the text that a page outputs under papermill. Pages share their quick runs."""
    manager, client = kernel
    environment = {"PAPERLIB_HOME": str(tmp_path_factory.getbasetemp() / "pages_home"), "PAPERLIB_FROZEN": "1"}
    reset_code = f"""
        import os
        os.environ.update({environment!r})
        os.environ.pop("PAPERLIB_DATA", None)
        get_ipython().reset()
    """
    reply = client.execute_interactive(reset_code, store_history=False, output_hook=lambda _: None, timeout=60)
    assert reply["content"]["status"] == "ok"

    def execute(page, **parameters):
        manager.session.session = str(uuid.uuid4())  # The kernel routes replies by this, so each client needs its own.
        page_client = AsyncKernelClient(parent=manager, **manager.get_connection_info(session=True))
        monkeypatch.setattr(manager, "client", lambda: page_client)
        try:
            notebook = papermill.execute_notebook(
                page.with_suffix(".ipynb"), None, parameters, progress_bar=False, km=manager
            )
        finally:
            page_client.stop_channels()  # papermill leaves the client of a borrowed kernel open.
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return "\n".join(output.get("text") or output.data["text/plain"] for output in outputs)

    return execute


@pytest.fixture(scope="module")
def book_index():
    return read_book_index(BOOK)


@for_each_page
def test_notebook_matches_its_source(source, book_index):
    notebook = nbformat.read(source.with_suffix(".ipynb"), 4)
    myst_notebook = jupytext.read(source)
    plain_notebook = convert_to_plain_markdown(myst_notebook, book_index, get_page_name(source))
    assert list_cell_contents(notebook) == list_cell_contents(plain_notebook), "run `make pages`"
    assert list_cell_contents(restore_myst(notebook)) == list_cell_contents(myst_notebook), "run `make pages`"
    assert notebook.metadata.kernelspec.name == "python3"


@for_each_page
def test_notebook_prose_has_no_myst_and_no_broken_link(source):
    cells = nbformat.read(source.with_suffix(".ipynb"), 4).cells
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    prose = re.sub(r"\$\$.+?\$\$|\$.+?\$", "", prose)
    assert not re.findall(r"(?:```|:::)\{.*|\{[a-z:]+\}`.*|^[> ]*:[a-z]+:.*|^\(.*\)=$", prose, re.MULTILINE)
    link_paths = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [path for path in link_paths if not (source.parent / path).is_file()] == []


@for_each_page
def test_page_code_starts_with_parameters_and_their_guard_and_has_an_assertion(source):
    first, second, *rest = (cell for cell in jupytext.read(source).cells if cell.cell_type == "code")
    assert first.metadata.get("tags") == ["parameters"]
    assert "pages.begin(globals())" in second.source
    assert not any("parameters" in cell.metadata.get("tags", []) for cell in (second, *rest))
    assert any("assert " in cell.source for cell in rest)


def test_table_of_contents_lists_every_page():
    parts = yaml.safe_load((BOOK / "_toc.yml").read_text())["parts"]
    listed_pages = {BOOK / chapter["file"] for part in parts for chapter in part["chapters"]}
    paths = [path for path in BOOK.glob("[!_.]*/*") if path.parent.name != "paperbook"]
    existing_pages = {path.with_suffix("") for path in paths if path.suffix in (".py", ".ipynb", ".md")}
    assert existing_pages <= listed_pages


@for_each_page
def test_page_with_new_parameters_outputs_the_expected_text(source, execute_page):
    parameters, expected = RERUNS[get_page_name(source)]
    text = execute_page(source, **parameters)
    assert expected in text
    assert "published " not in text.replace("No published row", "")


def test_table_with_selected_rows_shows_them_beside_the_published_values(execute_page):
    text = " ".join(execute_page(BOOK / "smoothing/table_1", betas=3).split())
    assert re.search(r"β = 3 measured \S+% ± [^β]* published 59.0% 0.776 0.734", text)
    assert "β = 0" not in text


def test_page_with_a_mistyped_parameter_suggests_the_closest(execute_page):
    with pytest.raises(papermill.PapermillExecutionError, match=r"no parameter sigman\. Did you mean sigma_n"):
        execute_page(BOOK / "smoothing/table_1", profile="quick", sigman=0.25)


def test_parse_numbers_accepts_scalars_text_and_lists_and_rejects_the_rest():
    parsed = [pages.parse_numbers("betas", value) for value in (3, "0,3", "[0, 3]", [0, 3, 3])]
    assert parsed == [[3], [0, 3], [0, 3], [0, 3]]
    for invalid_value in ("zero", "", None, [[1]]):
        with pytest.raises(PaperlibError, match="betas must be"):
            pages.parse_numbers("betas", invalid_value)


def test_is_count_consistent_beyond_four_standard_errors_is_false():
    assert pages.is_count_consistent([5000, 5190], 10_000, 0.5)
    assert not pages.is_count_consistent([5000, 5210], 10_000, 0.5)
    assert not pages.is_count_consistent(4790, 10_000, 0.5)


def test_nbval_catches_a_changed_radius_but_not_a_changed_timing(tmp_path):
    notebook = nbformat.read(BOOK / "smoothing/theorem_1.ipynb", 4)
    for cell in notebook.cells:
        cell.metadata["execution"] = {"shell.execute_reply": "2001-01-01T00:00:00Z"}
    nbformat.write(notebook, tmp_path / "timing.ipynb")
    (tmp_path / "radius.ipynb").write_text(nbformat.writes(notebook).replace("R = 0.300000", "R = 0.600000"))
    command = [sys.executable, "-m", "pytest", "--nbval", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    [failure] = [line for line in process.stdout.splitlines() if line.startswith("FAILED")]
    assert "radius.ipynb" in failure


def test_make_executes_pages_on_each_build_and_fails_on_a_false_assertion(tmp_path):
    """The real Makefile and configuration, on a book of one page that loads a file."""
    book = tmp_path / "book"
    value_path = tmp_path / "value.txt"
    for directory in (book, tmp_path / "tests"):
        directory.mkdir()
    for name in ("_config.yml", "references.bib"):
        shutil.copy(BOOK / name, book)
    for name in ("_ext", "_static"):
        shutil.copytree(BOOK / name, book / name)
    (book / "_toc.yml").write_text("format: jb-book\nroot: page\n")
    code = (
        f"value = int(open({str(value_path)!r}).read())\nassert value < 100, 'claim' + ' is false'\nprint(1000 + value)"
    )
    page = jupytext.reads(f"# %% [markdown]\n# # A page\n\n# %%\n{code}", "py:percent")
    page.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(page, book / "page.ipynb")

    def run_make(target, number):
        value_path.write_text(str(number))
        command = [
            "make",
            "-f",
            ROOT / "Makefile",
            "-o",
            "env/.installed",
            "VENV=env",
            f"BIN={Path(sys.executable).parent}",
        ]
        return subprocess.run(
            [*command, target], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    for number in (42, 42, 57):
        process = run_make("book", number)
        assert process.returncode == 0, process.stdout
        assert f"<span></span>{1000 + number}\n" in (book / "_build/html/page.html").read_text()
        [download_path] = book.glob("_build/html/_downloads/*/page.ipynb")
        assert nbformat.read(download_path, 4).cells[1].outputs[0].text == f"{1000 + number}\n"
    for target in ("book", "test"):
        process = run_make(target, 100)
        assert process.returncode != 0
        assert "claim is false" in process.stdout
