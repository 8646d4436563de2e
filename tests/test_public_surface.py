"""What release 0.1.0 documents keeps its names, order and defaults. Additions are allowed."""

import inspect
import json
import pkgutil
import re
import typing
from pathlib import Path

import papermill
import pytest
import typer
from conftest import ROOT

from paperlib import cli

SNAPSHOT = json.loads((Path(__file__).with_name("fixtures") / "public_surface.json").read_text("utf-8"))


def describe_signature(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    return [
        f"{'*' if parameter.kind == parameter.KEYWORD_ONLY else ''}{parameter.replace(annotation=parameter.empty)}"
        for parameter in parameters
        if parameter.kind != parameter.VAR_KEYWORD and parameter.name != "self"
    ]


def describe_command(name):
    command = typer.main.get_command(cli.app).commands[name]
    annotations = typing.get_type_hints(command.callback.__wrapped__)
    descriptions = []
    for parameter in command.params:
        type_name = re.sub(r"pathlib[\w.]*\.|<class '|'>", "", str(annotations[parameter.name]))
        flags = parameter.opts + parameter.secondary_opts
        descriptions += [f"{flag}: {type_name} = {parameter.default}" for flag in flags]
    return descriptions


def describe_page(name):
    return list(papermill.inspect_notebook(ROOT / "book" / f"{name}.ipynb"))


@pytest.mark.parametrize(("name", "expected"), SNAPSHOT["python"].items())
def test_signature_is_compatible_with_snapshot(name, expected):
    actual = describe_signature(name)
    positional = [parameter for parameter in expected if not parameter.startswith("*")]
    assert actual[: len(positional)] == positional
    assert set(expected) <= set(actual)


@pytest.mark.parametrize(("name", "expected"), SNAPSHOT["commands"].items())
def test_command_keeps_snapshot_options(name, expected):
    assert set(expected) <= set(describe_command(name))


def test_pages_keep_snapshot_parameters():
    for name, expected in SNAPSHOT["pages"].items():
        assert set(expected.split()) <= set(describe_page(name)), name
