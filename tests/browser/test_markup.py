"""The HTML that the build generates for a page's command and sliders. These tests need no browser."""

import runpy
import shlex
from pathlib import Path

import numpy as np
import papermill.cli
import pytest

from paperbook.sliders import Axis, Explorer, Frame, Slider
from paperlib import PaperlibError

PAGE_TOOLS = runpy.run_path(str(Path(__file__).parents[2] / "book/_ext/page_tools.py"))


def test_command_parsed_by_papermill_gives_defaults(monkeypatch):
    defaults = {"n": 100_000, "k": -0.22, "tiny": 1e-6, "data": None, "stop": False, "taus": [3, 1e-6, -2.5]}
    defaults |= {"text": "it's <b> $HOME; `x`", "digits": "10", "word": "None", "empty": "", "names": ["a b", "no"]}
    call_arguments = {}
    monkeypatch.setattr(papermill.cli, "execute_notebook", call_arguments.update)
    _, *arguments = shlex.split(PAGE_TOOLS["command"]("book/a page.ipynb", defaults).replace("\\\n", ""))
    papermill.cli.papermill.main(arguments, standalone_mode=False)
    assert call_arguments["input_path"] == "book/a page.ipynb"
    assert call_arguments["parameters"] == defaults


def create_explorer(compute_frame, label="x"):
    return Explorer([Slider(label, [1, 4], 2)], compute_frame, Axis(label, log=True), Axis(label), label)


def test_explorer_without_script_draws_first_frame_to_scale():
    explorer = create_explorer(lambda a: Frame([1, 10, 100], {"line": [0, a / 2, a]}, f"a = {a}", cursor=10))
    html = explorer._repr_html_()
    assert 'class="curve-0" d="M0 2000l1000-500 1000-500"' in html
    assert 'class="cursor" d="M1000 0v2000"' in html
    assert ">a = 2<" in html


def test_explorer_label_with_markup_is_escaped():
    label = '"</script><b>'
    assert "<b>" not in create_explorer(lambda a: Frame([1, 2], {label: [0, a]}, label), label)._repr_html_()


@pytest.mark.parametrize(
    ("compute_frame", "message"),
    [
        (lambda a: Frame([1, 2], {"y": [0, np.inf]}, ""), "must be finite"),
        (lambda a: Frame([0, 2], {"y": [0, 1]}, ""), "and positive"),
        (lambda a: Frame([1, 2], {str(a): [0, 1]}, ""), "the same curves"),
    ],
)
def test_explorer_invalid_frame_raises(compute_frame, message):
    with pytest.raises(PaperlibError, match=message):
        create_explorer(compute_frame)
