"""The examples in the README and the manual run as typed."""

import glob
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer
from conftest import ROOT

from paperlib.cli import app

MANUAL = sorted((ROOT / "book/manual").glob("*.md"))


def find_code_blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / path).read_text("utf-8"), re.DOTALL)


def find_commands(path, language):
    return [
        shlex.split(line, comments=True) for block in find_code_blocks(path, language) for line in block.splitlines()
    ]


@pytest.mark.parametrize("path", ["README.md", "book/manual/python.md"])
def test_python_example_certifies_every_image(path):
    [code] = find_code_blocks(path, "python")
    namespace = {}
    exec(code, namespace)
    assert len(namespace["cert"]) == len(namespace["images"])


@pytest.mark.parametrize(
    "path", [path for path in MANUAL if find_code_blocks(path, "bash")], ids=lambda path: path.stem
)
def test_manual_page_examples_run_in_order(path, run_cli, project_directory):
    namespace = {}
    for code in find_code_blocks(path, "python"):
        if filename_match := re.match(r"# (\w+\.py)\n", code):
            Path(filename_match[1]).write_text(code)
        else:
            exec(code, namespace)
    if "knn" in namespace:
        assert namespace["knn"].score(namespace["queries"], namespace["truth"]) > 0.9
        np.savez("features.npz", features=namespace["features"], labels=namespace["labels"])
    for program, *words in find_commands(path, "bash"):
        assert program == "paperlib"
        assert run_cli(*(match for word in words for match in glob.glob(word) or [word]))  # noqa: PTH207


def test_download_and_cluster_commands_parse():
    command_lines = [words for path in [ROOT / "README.md", *MANUAL] for words in find_commands(path, "sh")]
    cli_commands = typer.main.get_command(app).commands
    parsed = [
        cli_commands[words[1]].make_context(words[1], words[2:]) for words in command_lines if words[0] == "paperlib"
    ]
    assert len(parsed) >= 5
