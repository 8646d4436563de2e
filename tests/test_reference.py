"""The generated reference: its public names, its parser and its completeness."""

import importlib
import inspect
from pathlib import Path

import pytest

import paperlib

DOCSTRING = """Scale an input.

Args:
    x: The input: any
        array.
    low, high (float): The bounds.
    **options: Passed on.

Returns:
    The scaled input.

Raises:
    PaperlibError: If `low` exceeds `high`.
"""


@pytest.fixture(scope="module")
def import_extension():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(Path(__file__).parents[1] / "book/_ext")
        yield importlib.import_module


@pytest.fixture(scope="module")
def public_api(import_extension):
    return import_extension("public_api")


def get_entry(public_api, name):
    [entry] = [entry for entry in public_api.list_entries() if entry.name == name]
    return entry


def test_reference_every_argument_has_description(public_api):
    assert public_api.find_undocumented_arguments() == []


def test_reference_every_result_has_description(public_api):
    assert public_api.find_undocumented_results() == []


def test_members_every_public_class_has_entry(public_api):
    entries = public_api.describe_python_api()
    assert {entry.name for entry in entries} >= {f"paperlib.{name}" for name in paperlib.__all__}
    classes = [entry.implementation for entry in entries if inspect.isclass(entry.implementation)]
    assert [cls.__name__ for cls in classes if cls.__name__ not in public_api.MEMBERS] == []


def test_reference_unlisted_method_with_docstring_is_omitted(public_api, monkeypatch):
    def get_secret(self):
        """Return nothing."""

    monkeypatch.setattr(paperlib.Smoothed, "get_secret", get_secret, raising=False)
    method_names = [method.name for method in get_entry(public_api, "paperlib.Smoothed").methods]
    assert "Smoothed.certify" in method_names
    assert "Smoothed.get_secret" not in method_names


def test_reference_missing_member_raises(public_api, monkeypatch):
    monkeypatch.setitem(public_api.MEMBERS, "Smoothed", "certfy")
    with pytest.raises(AttributeError, match=r"Smoothed\.certfy"):
        public_api.describe_python_api()


def test_find_undocumented_incomplete_docstring_lists_omissions(public_api, monkeypatch):
    monkeypatch.setattr(paperlib.load_model, "__doc__", "Load a model.\n\nArgs:\n    model: A name.")
    arguments = public_api.find_undocumented_arguments()
    assert "paperlib.load_model(weights)" in arguments
    assert "paperlib.load_model(model)" not in arguments
    assert "paperlib.load_model()" in public_api.find_undocumented_results()


def test_parse_docstring_google_style_gives_each_section(import_extension):
    docstring = import_extension("docstrings").parse_docstring(DOCSTRING)
    assert docstring.description == "Scale an input."
    assert docstring.arguments == {
        "x": "The input: any\narray.",
        "low": "The bounds.",
        "high": "The bounds.",
        "options": "Passed on.",
    }
    assert docstring.returns == "The scaled input."
    assert docstring.raises == {"PaperlibError": "If `low` exceeds `high`."}


def test_reference_python_parameter_has_expanded_type_and_default(public_api):
    parameters = {parameter.name: parameter for parameter in get_entry(public_api, "Smoothed.certify").parameters}
    assert (parameters["alpha"].type_name, parameters["alpha"].default) == ("float", "0.001")
    assert (parameters["inputs"].type_name, parameters["inputs"].default) == ("Tensor | ArrayLike", None)


def test_reference_only_required_options_lack_default(public_api):
    defaults = {option.name: option.default for option in get_entry(public_api, "paperlib certify").parameters}
    assert [name for name, default in defaults.items() if default is None] == ["MODEL"]
    assert defaults["--alpha"] == "`0.001`"
    assert defaults["--early-stop, --no-early-stop"] == "--early-stop"
    assert "profile" in defaults["--images"]  # From the help text.


def test_render_inline_flag_becomes_literal(import_extension):
    children = import_extension("reference").render_inline("With --early-stop, see `n`.")
    assert [child.astext() for child in children if child.tagname == "literal"] == ["--early-stop", "n"]
